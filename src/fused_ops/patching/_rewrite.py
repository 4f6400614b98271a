"""Replaces a gated product with our operators, taking in as many steps around it as it can.

Each replacement is a choice at run time between an operator and the steps that it stands for. They
nest, so that a block falls back from gated_mlp to linear_act_mul, to act_mul, to its own code.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fused_ops._torch_private import PARAMETERS
from fused_ops.patching import _runtime as runtime
from fused_ops.patching._formula import Formula, Recogniser
from fused_ops.patching._program import Kind, Path, Step, Writer, walk
from fused_ops.patching._trace import Trace

_EVEN, _ODD = ((..., slice(start, None, 2)) for start in (None, 1))


@dataclass
class Fusion:
    """A call of an operator, which stands for these steps whenever the test passes."""

    operator: str
    arguments: tuple[Any, ...]
    steps: Sequence[Step]
    test: Callable[..., bool]
    test_arguments: tuple[Any, ...]
    in_training: Callable[..., torch.Tensor] | None = None
    """What makes the call, for a fusion that pays only in the backward."""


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
    if indices not in ((0, 1), (1, 0)) or whole.operation not in ("chunk", "split"):
        return None
    size = _option(whole, 1, ("chunks", "split_size", "split_size_or_sections"))
    dim = _option(whole, 2, ("dim",), 0)
    if type(size) in (list, tuple) and len(size) == 2 and size[0] == size[1]:
        size = size[0]
    if type(size) is not int or type(dim) is not int or (whole.operation == "chunk" and size != 2):
        return None
    if not whole.args or not isinstance(whole.args[0], Step):
        return None
    half = size if whole.operation == "split" else None
    return Halving(whole.args[0], [whole, *steps], dim, ("first", "second")[indices[0]], half)


def _input_of(step: Step, *kinds: type) -> Step | None:
    """The only argument of a call of a child, if that is or wraps one of these kinds."""
    if step.kind != Kind.CHILD or step.kwargs or list(step.args) != step.operands()[:1]:
        return None
    is_of_kind = any(isinstance(module, kinds) for module in step.child.modules())
    return step.operands()[0] if step.args and is_of_kind else None


def _parameters(layer: Step) -> list[Path]:
    return [
        Path(f"{layer.target.source}.{PARAMETERS}[{name!r}]", None) for name in ("weight", "bias")
    ]


class Rewriter:
    def __init__(self, trace: Trace, writer: Writer, training: bool) -> None:
        self.trace, self.writer = trace, writer
        self.recogniser = Recogniser(writer, training)
        self.operators: list[str] = []
        """The largest operator that stands for each product, in each mode."""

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

    def _replace(self, block: list[Step], fusion: Fusion) -> bool:
        """Turns the last of its steps into a choice, if the others can move there unnoticed."""
        steps = fusion.steps
        if not all(step in block for step in steps):
            return False
        *moved, last = sorted(steps, key=block.index)
        span = block[block.index([*moved, last][0]) : block.index(last)]
        passed = list(walk([step for step in span if step not in steps]))
        # Children with weights may draw random numbers or run hooks, so they keep their order.
        moves_layers = any(
            s.kind == Kind.CHILD and not self.recogniser.is_pointwise(s) for s in moved
        )
        if any(not step.only_looks if moves_layers else step.may_write for step in passed):
            return False
        if any(user not in steps for step in moved for user in self._users(step)):
            return False
        function = fusion.in_training or getattr(torch.ops.fused_ops, fusion.operator).default
        check = Step(self.writer.new_name(), Kind.FUNCTION, fusion.test, fusion.test_arguments)
        fused = Step(last.name, Kind.FUNCTION, function, fusion.arguments)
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
            is_shared = any(set(self._users(step)) - steps for step in made)
            if is_shared or not all(_input_of(source, nn.Linear) for source in sources):
                return False
        return bool(halving) or all(map(_is_projected, sources))

    def _fuse(self, block: list[Step], product: Step, formula: Formula) -> bool:
        gate, value = formula.gate, formula.value
        halving, guards = _find_halving(gate, value), self.recogniser.guards(formula)
        if not self._is_gated_block(formula, halving):
            return False
        first = Fusion(
            "act_mul",
            (gate, value, *formula.options),
            formula.steps,
            runtime.can_gate,
            (gate, value),
        )
        larger = (
            self._packed_fusions(product, formula, halving)
            if halving
            else self._separate_fusions(product, formula)
        )
        done = list(itertools.takewhile(functools.partial(self._replace, block), [first, *larger]))
        if done:
            self.trace.guards += guards
            in_eval = [fusion for fusion in done if not fusion.in_training]
            self.operators += [in_eval[-1].operator, done[-1].operator]
        return bool(done)

    def _separate_fusions(self, product: Step, formula: Formula) -> Iterator[Fusion]:
        gate, value, (activation, *clamp) = formula.gate, formula.value, formula.options
        x = _input_of(gate, nn.Linear)
        if clamp != [None, 0] or not x or x is not _input_of(value, nn.Linear):
            return
        weights, biases = zip(*map(_parameters, (gate, value)), strict=True)
        layers = (gate.target, value.target)
        yield Fusion(
            "linear_act_mul",
            (x, *weights, *biases, activation),
            [gate, value, product],
            runtime.can_project,
            (x, *layers),
        )

        if chain := self._chain_to_output(product):
            *between, out = (step.target for step in chain[1:])
            weight, bias = _parameters(chain[-1])
            yield Fusion(
                "gated_mlp",
                (x, *weights, weight, activation, *biases, bias),
                chain,
                runtime.can_run_mlp,
                (x, (*layers, out), tuple(between)),
            )

    def _packed_fusions(
        self, product: Step, formula: Formula, halving: Halving
    ) -> Iterator[Fusion]:
        (activation, *clamp), packed, dim = formula.options, halving.packed, halving.dim
        yield Fusion(
            "glu",
            (packed, activation, dim, halving.gate, *clamp),
            [*halving.steps, product],
            runtime.can_halve,
            (packed, dim, halving.half),
        )
        x = _input_of(packed, nn.Linear)
        if clamp != [None, 0] or dim != -1 or not x:
            return
        arguments = (x, *_parameters(packed), activation, halving.gate)
        yield Fusion(
            "linear_glu",
            arguments,
            [packed, product],
            runtime.can_project_packed,
            (x, packed.target, halving.half),
        )

        if halving.gate != "even" and (chain := self._chain_to_output(product)):
            *between, out = (step.target for step in chain[1:])
            yield Fusion(
                "gated_mlp in training",
                (*arguments, *_parameters(chain[-1])),
                chain,
                runtime.can_train_packed_mlp,
                (x, packed.target, halving.half, out, tuple(between)),
                in_training=runtime.packed_mlp,
            )

    def _chain_to_output(self, product: Step) -> list[Step]:
        """The steps from the product to a linear layer, if all between may do nothing."""
        chain = [product]
        while len(users := self._users(chain[-1])) == 1:
            chain.append(users[0])
            if _input_of(users[0], nn.Linear):
                return chain
            if not _input_of(users[0], nn.Dropout, nn.Identity):
                break
        return []


def _is_projected(step: Step) -> bool:
    """Whether it comes from a child, a weight or a packed tensor, with more than one feature."""
    if step.kind == Kind.CHILD:
        return getattr(step.child, "out_features", None) != 1
    return step.operation in ("linear", "matmul", "bmm", "chunk", "split") or any(
        map(_is_projected, step.operands())
    )
