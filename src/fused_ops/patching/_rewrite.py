"""Replaces a gated product with our operators, taking in as many steps around it as it can.

Each replacement is a choice at run time between an operator and the steps that it stands for. They
nest, so that a block falls back from gated_mlp to linear_act_mul, to act_mul, to its own code.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fused_ops.patching import _runtime as runtime
from fused_ops.patching._formula import Formula, Recogniser
from fused_ops.patching._program import Kind, Path, Step, Writer, walk
from fused_ops.patching._trace import Trace

_ops = torch.ops.fused_ops
_EVEN, _ODD = ((..., slice(start, None, 2)) for start in (None, 1))


@dataclass
class Halving:
    packed: Step
    steps: list[Step]
    dim: int
    gate: str
    half: int | None = None  # Given where the code names it.


def _option(step: Step, position: int, names: Sequence[str], default: Any = None) -> Any:
    named = [step.kwargs[name] for name in names if name in step.kwargs]
    return [*step.args[position:], *named, default][0]


def _find_halving(gate: Step, value: Step) -> Halving | None:
    if not gate.operation == value.operation == "getitem" or gate.args[0] is not value.args[0]:
        return None
    whole, indices, steps = gate.args[0], (gate.args[1], value.args[1]), [gate, value]
    if indices in ((_EVEN, _ODD), ((..., slice(0, None, 2)), _ODD)):
        return Halving(whole, steps, -1, "even")
    if whole.operation == "unpacked" and whole.args[1] == 2:
        steps, whole = [whole, *steps], whole.args[0]
    if (
        indices not in ((0, 1), (1, 0))
        or whole.operation not in ("chunk", "split")
        or not whole.args
    ):
        return None
    size, dim = (
        _option(whole, 1, ("chunks", "split_size", "split_size_or_sections")),
        _option(whole, 2, ("dim",), 0),
    )
    if type(size) in (list, tuple) and len(size) == 2 and size[0] == size[1]:
        size = size[0]
    if type(size) is not int or type(dim) is not int or (whole.operation == "chunk" and size != 2):
        return None
    half = size if whole.operation == "split" else None
    return Halving(whole.args[0], [whole, *steps], dim, ("first", "second")[indices[0]], half)


def _input_of(step: Step, *kinds: type) -> Step | None:
    """The only argument of a call of a child, if that is or wraps one of these kinds."""
    if step.kind != Kind.CHILD or step.kwargs or list(step.args) != step.operands()[:1]:
        return None
    return (
        step.operands()[0]
        if step.args and any(isinstance(m, kinds) for m in step.child.modules())
        else None
    )


def _weight(layer: Step, name: str = "weight") -> Path:
    return Path(f"{layer.target.source}.{name}", None)


def _may_write(step: Step) -> bool:
    if step.kind == Kind.CHILD:
        return any(getattr(module, "inplace", False) for module in step.child.modules())
    name = step.operation
    is_augmented = getattr(step.target, "__module__", "") == "_operator" and name.startswith(
        ("i", "set")
    )
    in_place = name.endswith("_") or step.kwargs.get("inplace") or "out" in step.kwargs
    return bool(is_augmented or in_place or any(arg is True for arg in step.args))


class Rewriter:
    def __init__(self, trace: Trace, writer: Writer, training: bool) -> None:
        self.trace, self.writer = trace, writer
        self.recogniser = Recogniser(writer, training)
        self.operators: list[str] = []
        """The largest operator that stands for each product."""

    def run(self) -> None:
        branches = (step for step in walk(self.trace.body) if step.kind == Kind.BRANCH)
        for block in [self.trace.body, *(side for branch in branches for side in branch.blocks)]:
            for step in reversed(list(block)):  # An activation may hold products of its own.
                if step in block:
                    formulas = self.recogniser.formulas(block, step)
                    any(self._fuse(block, step, formula) for formula in formulas)

    def _users(self, step: Step) -> list[Step]:
        """The steps that read it. A choice counts for all that it holds."""

        def visit(block: Sequence[Step]) -> list[Step]:
            found = []
            for each in block:
                inner = walk([each]) if each.kind == Kind.CHOICE else [each]
                found += [each] * any(step in one.operands() for one in inner)
                if each.kind == Kind.BRANCH:
                    found += [user for side in each.blocks for user in visit(side)]
            return found

        return visit(self.trace.body)

    def _replace(
        self, block: list[Step], steps: Sequence[Step], test: tuple[Any, ...], call: tuple[Any, ...]
    ) -> bool:
        """Turns the last of the steps into a choice, if the others can move there unnoticed."""
        if not all(step in block for step in steps):
            return False
        *moved, last = sorted(steps, key=block.index)
        passed = block[block.index([*moved, last][0]) : block.index(last)]
        if any(user not in steps for step in moved for user in self._users(step)) or any(
            _may_write(each) for step in passed if step not in steps for each in walk([step])
        ):
            return False
        check = Step(self.writer.new_name(), Kind.FUNCTION, test[0], test[1:])
        fused = Step(last.name, Kind.FUNCTION, call[0], call[1:])
        last.blocks = [fused], [*moved, dataclasses.replace(last)]
        last.kind, last.target, last.args, last.kwargs = Kind.CHOICE, None, (check,), {}
        block[:] = [step for step in block if step not in moved]
        return True

    def _is_gated_block(self, formula: Formula, halving: Halving | None) -> bool:
        """Leaves out masks and scales, whose shapes differ, and writes that a caller could see."""
        sources = [halving.packed] if halving else [formula.gate, formula.value]
        if self.recogniser.works_in_place(formula):
            steps = {*formula.steps, *(halving.steps if halving else ())}
            made = [*sources, *(halving.steps if halving else ())]
            if not all(_input_of(s, nn.Linear) for s in sources) or any(
                set(self._users(s)) - steps for s in made
            ):
                return False
        return bool(halving) or all(map(_is_projected, sources))

    def _fuse(self, block: list[Step], product: Step, formula: Formula) -> bool:
        gate, value, (activation, limit, offset) = formula.gate, formula.value, formula.options
        halving, guards = _find_halving(gate, value), self.recogniser.guards(formula)

        def replace(steps: Sequence[Step], test: tuple[Any, ...], name: str, *args: Any) -> bool:
            done = self._replace(block, steps, test, (getattr(_ops, name).default, *args))
            if done:
                self.operators[-1] = name
            return done

        if not self._is_gated_block(formula, halving):
            return False
        self.operators.append("")
        if not replace(
            formula.steps, (runtime.can_gate, gate, value), "act_mul", gate, value, *formula.options
        ):
            self.operators.pop()
            return False
        self.trace.guards += guards

        is_plain = limit is None and offset == 0
        if halving:
            packed, dim, part = halving.packed, halving.dim, halving.gate
            test = (runtime.can_halve, packed, dim, halving.half)
            if replace(
                [*halving.steps, product], test, "glu", packed, activation, dim, part, limit, offset
            ):
                if is_plain and dim == -1 and (x := _input_of(packed, nn.Linear)):
                    replace(
                        [packed, product],
                        (runtime.can_project_packed, x, packed.target, halving.half),
                        "linear_glu",
                        x,
                        _weight(packed),
                        _weight(packed, "bias"),
                        activation,
                        part,
                    )
        elif is_plain and (x := _input_of(gate, nn.Linear)) and x is _input_of(value, nn.Linear):
            self._fuse_separate(x, gate, value, product, activation, replace)
        return True

    def _fuse_separate(
        self,
        x: Step,
        gate: Step,
        value: Step,
        product: Step,
        activation: str,
        replace: Callable[..., bool],
    ) -> None:
        weights, biases = (
            [_weight(layer, name) for layer in (gate, value)] for name in ("weight", "bias")
        )
        test = (runtime.can_project, x, gate.target, value.target)
        if not replace(
            [gate, value, product], test, "linear_act_mul", x, *weights, *biases, activation
        ):
            return
        chain = [product]
        while len(users := self._users(chain[-1])) == 1:
            chain += users
            if _input_of(out := users[0], nn.Linear):
                layers = (gate.target, value.target, out.target)
                test = (runtime.can_run_mlp, x, layers, tuple(step.target for step in chain[1:-1]))
                replace(
                    chain,
                    test,
                    "gated_mlp",
                    x,
                    *weights,
                    _weight(out),
                    activation,
                    *biases,
                    _weight(out, "bias"),
                )
                return
            if not _input_of(out, nn.Dropout, nn.Identity):
                return


def _is_projected(step: Step) -> bool:
    """Whether it comes from a child or a weight, with more than one feature."""
    if step.kind == Kind.CHILD:
        return getattr(step.child, "out_features", None) != 1
    return step.operation in ("linear", "matmul", "bmm") or any(map(_is_projected, step.operands()))
