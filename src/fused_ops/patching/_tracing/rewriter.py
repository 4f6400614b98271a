"""Replaces steps of a trace, where nothing could tell the difference.

A replacement is a choice at run time. Its other side holds the original steps in their order, and
smaller replacements nest there.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused_ops.patching._tracing.guards import is_floating, is_outside_autocast, snapshot
from fused_ops.patching._tracing.pointwise import Pointwise
from fused_ops.patching._tracing.program import CASTS, Kind, Lookup, Step, Trace, map_leaves, walk
from fused_ops.patching._tracing.tracer import Tracer
from fused_ops.patching._tracing.writer import decided


@dataclass
class Condition:
    sources: list[str]
    """All must be true."""
    reads: list[Any]
    """The steps and lookups that they name."""

    def __and__(self, other: "Condition") -> "Condition":
        return Condition([*self.sources, *other.sources], [*self.reads, *other.reads])


@dataclass
class Replacement:
    steps: Sequence[Step]
    condition: Condition
    """It must show that the children among the steps have no effects."""
    chosen: list[Step]
    """What runs instead. The last has the variable of the last of the steps."""


def _choice(condition: Condition, chosen: list[Step], otherwise: list[Step]) -> Step:
    source = " and ".join(dict.fromkeys(condition.sources))
    return Step("", Kind.CHOICE, source, tuple(condition.reads), blocks=(chosen, otherwise))


class Rewriter:
    def __init__(self, trace: Trace, tracer: Tracer, module: Lookup | None) -> None:
        self.trace, self.writer, self.pointwise = trace, tracer.writer, Pointwise(tracer)
        self._guards = Condition(list(trace.guards), [module] if module else [])

    def blocks(self) -> list[list[Step]]:
        branches = (step for step in walk(self.trace.body) if step.kind == Kind.BRANCH)
        return [self.trace.body, *(side for branch in branches for side in branch.blocks)]

    def users(self, step: Step) -> list[Step]:
        return [other for other in walk(self.trace.body) if step in other.operands()]

    def is_exposed(self, tensor: Step, steps: Sequence[Step]) -> bool:
        """Whether a step other than these might write to it, or hand it on."""

        def only_reads(user: Step) -> bool:
            if user.kind == Kind.CHILD or user not in self.pointwise:
                return user.only_measures
            return not self.pointwise.inline([user]).works_in_place

        return not all(user in steps or only_reads(user) for user in self.users(tensor))

    def step(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> Step:
        return Step(name or self.writer.new_name(), Kind.FUNCTION, function, args)

    def test(self, function: Callable[..., Any], *args: Any, into: str | None = None) -> Condition:
        """`into` names a variable for what the function returns. Such a test must come first."""
        call = self.writer.call(function, *args)
        return Condition([f"({into} := {decided(call)})" if into else call], list(args))

    def unchanged(self, steps: Sequence[Step], x: Step | None = None) -> Condition:
        """That pointwise steps compute what they did when evaluated, in the dtype of `x`."""
        inlined = self.pointwise.inline(steps)
        methods = [
            f"{self.writer.source(Tensor)}.{name} is {self.writer.source(getattr(Tensor, name))}"
            for name in _tensor_methods(inlined.steps)
        ]
        condition = Condition([*inlined.guards, *methods], list(inlined.children))
        if x and inlined.autocast_may_widen:
            return condition & self.test(is_outside_autocast, x)
        return condition

    def holds_now(self, condition: Condition) -> bool:
        """Tries the trace's guards, and a condition that needs no tensor."""
        whole = self._guards & condition
        names = self.writer.constants | {lookup.local: lookup.found for lookup in whole.reads}
        return all(eval(source, names) for source in whole.sources)

    def _span(self, block: Sequence[Step], steps: Sequence[Step]) -> slice | None:
        """Where they lie, if only the last one's result is used by others."""
        if not all(step in block for step in steps):
            return None
        *inner, last = sorted(steps, key=block.index)
        if any(user not in steps for step in inner for user in self.users(step)):
            return None
        return slice(min(map(block.index, steps)), block.index(last) + 1)

    def replace(self, block: list[Step], replacement: Replacement) -> list[Step] | None:
        """Returns the choice's other side, or None if a step between them might have an effect."""
        if not (span := self._span(block, replacement.steps)):
            return None
        original = block[span]
        passed = [step for step in original if step not in replacement.steps]
        if not all(step.only_looks for step in passed):
            return None
        choice = _choice(replacement.condition, [], original)
        needed = _needed_by(choice, passed)
        early = [step for step in passed if step in needed]
        if any(step.kind == Kind.READ for step in early):  # The other side would read it again.
            return None
        choice.blocks[0].extend([*(s for s in passed if s not in needed), *replacement.chosen])
        block[span] = [*early, choice]
        return original

    def replace_pure(
        self, block: list[Step], replacement: Replacement, results: Sequence[Step]
    ) -> bool:
        """For pure steps among pure ones, whose order is free. The chosen steps set all `results`.

        A look or a cast that others use too stays where it is.
        """
        steps = replacement.steps
        if not all(step in block for step in steps):
            return False
        span = slice(min(map(block.index, steps)), max(map(block.index, steps)) + 1)
        replaced: list[Step] = []
        for step in sorted(steps, key=block.index, reverse=True):
            if step in results or all(user in replaced for user in self.users(step)):
                replaced.insert(0, step)
            elif not (step.only_looks or step.operation in CASTS):
                return False
        others = [step for step in block[span] if step not in replaced]
        late = _dependents(others, results)
        choice = _choice(replacement.condition, replacement.chosen, replaced)
        needed = {each for step in (choice, *replaced) for each in step.inputs()}
        if not all(step.is_pure for step in others) or not needed.isdisjoint([*late, *results]):
            return False
        block[span] = [*(step for step in others if step not in late), choice, *late]
        return True

    def sink_into_branch(self, block: list[Step]) -> None:
        """Moves the pure steps before a branch into both sides, where a formula may go on."""
        *before, branch = block
        if branch.kind != Kind.BRANCH:
            return
        pure = list(itertools.takewhile(lambda step: step.is_pure, reversed(before)))[::-1]
        needed = _needed_by(branch, pure)
        free = [step for step in pure if step not in needed]
        work = [step for step in free if not step.only_looks]
        work += _dependents(free, work)
        moved = [step for step in free if step in work]
        block[:] = [step for step in block if step not in moved]
        for side in branch.blocks:
            if side[0].kind != Kind.ORIGINAL:
                copies = {step: dataclasses.replace(step) for step in moved}
                side[:0] = copies.values()
                for step in walk(side):
                    step.args, step.kwargs = _substituted((step.args, step.kwargs), copies)

    def replace_later(
        self,
        block: list[Step],
        steps: Sequence[Step],
        inputs: Sequence[Step],
        replacement: Callable[[Sequence[Step], Sequence[Step]], Replacement],
    ) -> bool:
        """For pointwise steps that have others between them, as `b(x)` is in `act(a(x)) * b(x)`.

        Those before wait, on a snapshot of their input. `replacement` gets the inputs as they are
        afterwards, and the steps that did not have to wait.
        """
        if not (span := self._span(block, steps)):
            return False
        original = block[span]
        others = [step for step in original if step not in steps]
        between = [original.index(step) for step in others if step in inputs or not step.only_looks]
        if not between:
            return False
        before, after = original[: between[0]], original[between[-1] :]
        early, late = ([step for step in part if step in steps] for part in (before, after))
        source, *more = (x for x in inputs if any(x in step.operands() for step in early))
        if more or len(early) + len(late) < len(steps) or self.is_exposed(source, early):
            return False

        copy = self.step(snapshot, source)

        def on_copy(value: Any) -> Any:
            return _substituted(value, {source: copy})

        waiting = [
            dataclasses.replace(step, args=on_copy(step.args), kwargs=on_copy(step.kwargs))
            for step in self.pointwise.inline(early).steps
        ]
        made = replacement(on_copy(list(inputs)), late)
        lookups = [step for step in before if step.kind == Kind.LOOKUP]
        chosen = [
            copy,
            *(step for step in others if step not in lookups),
            _choice(made.condition, made.chosen, [*waiting, *late]),
        ]
        can_wait = self.test(is_floating, source) & self.unchanged(early, source)
        block[span] = [*lookups, _choice(can_wait, chosen, original)]
        return True


def _substituted(value: Any, steps: Mapping[Step, Step]) -> Any:
    return map_leaves(lambda leaf: steps.get(leaf, leaf) if type(leaf) is Step else leaf, value)


def _needed_by(last: Step, earlier: Sequence[Step]) -> set[Step]:
    needed = set(last.inputs())
    for step in reversed(earlier):
        needed.update(step.inputs() if step in needed else ())
    return needed


def _dependents(steps: Sequence[Step], sources: Sequence[Step]) -> list[Step]:
    found: list[Step] = []
    for step in steps:
        if any(each in sources or each in found for each in step.inputs()):
            found.append(step)
    return found


def _tensor_methods(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        if step.kind == Kind.METHOD:
            yield step.target
        elif step.target is getattr(operator, step.operation, None):
            yield f"__{step.operation}__"
