"""Finds `act(gate) * (value + offset)` among traced steps, by evaluating them in float64."""

import functools
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_ops import reference
from fused_ops.patching._program import (
    Kind,
    Path,
    Step,
    UnsupportedError,
    Writer,
    leaves,
    map_leaves,
)
from fused_ops.patching._runtime import is_unchanged
from fused_ops.patching._trace import Tracer

# Each is elementwise, continuous and without state, and has the derivative of its values. So values
# on a grid tell all about a formula made of them.
_POINTWISE = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square"),
    *("exp", "erf", "erfc", "tanh", "sigmoid", "gelu", "silu", "relu"),
    *("clamp", "clip", "clamp_min", "clamp_max"),
}


@dataclass
class Formula:
    gate: Step
    value: Step
    steps: list[Step]  # From those two to the product.
    options: tuple[str, float | None, float]  # As act_mul takes them.


class Recogniser:
    def __init__(self, writer: Writer, training: bool) -> None:
        self.writer, self.training = writer, training
        self._bodies: dict[Step, tuple[list[Step], list[str]] | None] = {}

    def _inside(self, step: Step) -> tuple[list[Step], list[str]] | None:
        """The steps and guards of a call of a child, if it is pointwise."""
        if step not in self._bodies:
            self._bodies[step] = self._trace_child(step)
        return self._bodies[step]

    def _trace_child(self, step: Step) -> tuple[list[Step], list[str]] | None:
        child = step.child
        if type(child).__call__ is not torch.nn.Module.__call__:
            return None
        if (
            step.kwargs
            or list(step.args) != step.operands()
            or any(True for _ in child.parameters())
        ):
            return None
        try:
            trace = Tracer(self.writer, self.training).trace(
                step.target, inspect.getattr_static(type(child), "forward"), step.args
            )
        except UnsupportedError:
            return None
        *steps, last = trace.body
        if (
            last.kind != Kind.RETURN
            or not isinstance(last.args[0], Step)
            or not all(map(self.is_pointwise, steps))
        ):
            return None
        return trace.body, [self.writer.call(is_unchanged, step.target, type(child)), *trace.guards]

    def is_pointwise(self, step: Step) -> bool:
        if step.kind == Kind.CHILD:
            return self._inside(step) is not None
        takes_objects = any(isinstance(leaf, Path) for leaf in leaves((step.args, step.kwargs)))
        return step.operation in _POINTWISE and not takes_objects and "out" not in step.kwargs

    def _flattened(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            yield step
            if step.kind == Kind.CHILD and (inside := self._inside(step)):
                yield from self._flattened(inside[0])

    def guards(self, formula: Formula) -> list[str]:
        insides = (self._inside(s) for s in self._flattened(formula.steps) if s.kind == Kind.CHILD)
        return [guard for inside in insides if inside for guard in inside[1]]

    def works_in_place(self, formula: Formula) -> bool:
        return any(step.may_write for step in self._flattened(formula.steps))

    def _evaluate(self, steps: Sequence[Step], values: dict[Step, Any]) -> Any:
        for step in steps:
            args, kwargs = map_leaves(
                lambda a: values[a] if isinstance(a, Step) else a, (step.args, step.kwargs)
            )
            if step.kind == Kind.RETURN:
                return args[0]
            if step.kind == Kind.CHILD and (inside := self._inside(step)):
                values[step] = self._evaluate(inside[0], values)
            else:
                function = getattr(Tensor, step.target) if step.kind == Kind.METHOD else step.target
                values[step] = function(*args, **kwargs)
        return values[steps[-1]]

    def formulas(self, block: Sequence[Step], product: Step) -> Iterator[Formula]:
        """Each way to read a step as a gated product, from the one that covers the most."""
        if product.operation != "mul" or len(product.operands()) != 2:
            return
        cone, ends = self._cone(block, product, ())
        pairs = itertools.permutations([*ends, *cone[:-1]], 2)
        readings = [(pair, *self._cone(block, product, pair)) for pair in pairs]
        for (gate, value), steps, inputs in sorted(readings, key=lambda reading: -len(reading[1])):
            if set(inputs) == {gate, value} and (options := self._identify(steps, gate, value)):
                yield Formula(gate, value, steps, options)

    def _cone(
        self, block: Sequence[Step], last: Step, stops: Sequence[Step]
    ) -> tuple[list[Step], list[Step]]:
        """The pointwise steps that lead to `last`, and their inputs."""
        wanted, steps = {last: None}, []
        for step in reversed(block):
            if step in wanted and step not in stops and self.is_pointwise(step):
                del wanted[step]
                wanted |= dict.fromkeys(step.operands())
                steps.append(step)
        return steps[::-1], list(wanted)

    def _identify(
        self, steps: Sequence[Step], gate: Step, value: Step
    ) -> tuple[str, float | None, float] | None:
        gates, values = _grid()
        try:
            actual = self._evaluate(steps, {gate: gates.clone(), value: values.clone()})
        except (ArithmeticError, RuntimeError, TypeError, ValueError):  # Not a formula of tensors.
            return None
        # Whatever the options, a product vanishes where the gate is far below zero.
        if actual[gates == gates.min()].ne(0).any():
            return None
        constants = (leaf for s in self._flattened(steps) for leaf in leaves((s.args, s.kwargs)))
        numbers = {float(n) for n in constants if type(n) in (int, float) and math.isfinite(n)}
        limits = [None, *sorted(number for number in numbers if number > 0)]
        offsets = [0.0, *sorted({sign * number for number in numbers for sign in (1, -1)})]
        # Clamps and offsets are rare, and the offset shows at value 0 alone.
        if not any(s.operation.startswith("cl") for s in self._flattened(steps)):
            limits = [None]
        if not actual[values == 0].any():
            offsets = [0.0]
        for limit, offset, activation in itertools.product(limits, offsets, reference.ACTIVATIONS):
            expected, tolerance = _expected(activation, limit, offset)
            if ((actual - expected).abs() <= tolerance).all():
                return activation, limit, offset
        return None


@functools.lru_cache(maxsize=128)
def _expected(activation: str, limit: float | None, offset: float) -> tuple[Tensor, Tensor]:
    """Values on the grid, and a tolerance that admits constants of eight digits."""
    gates, values = _grid()
    expected = reference.act_mul(gates, values, activation, limit, offset)
    factor = reference.act_mul(torch.ones_like(gates), values, "relu", limit, offset)
    return expected, 1e-7 * (expected.abs() + factor.abs())


@functools.cache
def _grid() -> tuple[Tensor, Tensor]:
    """Dense where activations bend, and far enough out to show any clamp."""
    far = [10 ** (power / 2) for power in range(-8, 78, 3)]
    gates = [0, *(i / 7.3 for i in range(1, 100)), *far]
    axes = [
        torch.tensor([*half, *(-x for x in half)], dtype=torch.float64, device="cpu")
        for half in (gates, [0, 0.3, 1.7, 9, *far[::4]])
    ]
    first, second = torch.meshgrid(*axes, indexing="ij")
    return first.contiguous(), second.contiguous()
