"""Finds groups of pointwise steps, children's included, and evaluates them on real tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused_ops.patching._tracing.formula import cone
from fused_ops.patching._tracing.program import (
    WIDENED,
    Kind,
    Lookup,
    Step,
    Trace,
    leaves,
    map_leaves,
)
from fused_ops.patching._tracing.tracer import Tracer

CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
# Each is elementwise, continuous and without state. So values on a grid tell all about a formula
# made of them, but for its derivative at a kink.
_POINTWISE = {
    *("add", "sub", "mul", "neg", "erf", "erfc", "tanh", "sigmoid", "gelu", "silu", "relu"),
    *CLAMPS,
    *("div", "truediv", "pow", "square", "exp"),
}
_KEYWORDS = {"input", "other", "alpha", "exponent", "min", "max", "approximate", "inplace"}


@dataclass
class Inlined:
    """Pointwise steps, in which each child's own stand for its call."""

    steps: list[Step]
    guards: list[str]
    """On the children, which they name by their variables."""
    children: list[Lookup]

    @property
    def works_in_place(self) -> bool:
        """A bare True may be an `inplace` option."""
        return any(s.kwargs.get("inplace") or any(a is True for a in s.args) for s in self.steps)

    @property
    def autocast_may_widen(self) -> bool:
        return any(step.operation in WIDENED for step in self.steps)

    def numbers(self) -> list[float]:
        constants = (leaf for step in self.steps for leaf in leaves((step.args, step.kwargs)))
        return [float(number) for number in constants if type(number) in (int, float)]

    def evaluate(self, inputs: Mapping[Step, Tensor]) -> Any:
        values: dict[str, Any] = {step.name: tensor for step, tensor in inputs.items()}
        for step in self.steps:
            args, kwargs = map_leaves(
                lambda a: values[a.name] if isinstance(a, Step) else a, (step.args, step.kwargs)
            )
            function = getattr(Tensor, step.target) if step.kind == Kind.METHOD else step.target
            values[step.name] = function(*args, **kwargs)
        return values[self.steps[-1].name]


class Pointwise:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._children: dict[Step, Trace | None] = {}

    def __contains__(self, step: Step) -> bool:
        if step.kind == Kind.CHILD:
            return self._inside(step) is not None
        is_understood = not step.lookups() and _KEYWORDS.issuperset(step.kwargs)
        return is_understood and step.operation in _POINTWISE

    def _inside(self, call: Step) -> Trace | None:
        if call not in self._children:
            self._children[call] = self._trace_child(call)
        return self._children[call]

    def _trace_child(self, call: Step) -> Trace | None:
        if call.kwargs or list(call.args) != call.operands() or list(call.child.parameters()):
            return None
        trace = self._tracer.trace_child(Lookup(call.target.local, call.child), call)
        if trace is None:
            return None
        *steps, last = (step for step in trace.body if step.kind != Kind.LOOKUP)
        if not steps or last.kind != Kind.RETURN or last.args[0] is not steps[-1]:
            return None
        for step in steps:  # Its guards have shown which children it has.
            step.target = step.target.on_entry if step.kind == Kind.CHILD else step.target
        return Trace(trace.guards, steps) if all(step in self for step in steps) else None

    def inline(self, steps: Sequence[Step]) -> Inlined:
        """Each result keeps its variable."""
        whole = Inlined([], [], [])
        for step in steps:
            if step.kind == Kind.CHILD and (inside := self._inside(step)):
                part = self.inline(inside.body)
                whole.steps += [
                    *part.steps[:-1],
                    dataclasses.replace(part.steps[-1], name=step.name),
                ]
                whole.guards += [*inside.guards, *part.guards]
                whole.children.append(step.target)
            else:
                whole.steps.append(step)
        return whole

    def cone(
        self, block: Sequence[Step], last: Step, stops: Sequence[Step] = ()
    ) -> tuple[list[Step], list[Step]]:
        """The pointwise steps that lead to `last`, and their inputs."""
        return cone(block, last, self.__contains__, stops)
