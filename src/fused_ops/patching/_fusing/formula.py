"""Turns pure steps into a function, so that they can be tried on small tensors."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from fused_ops.patching._syntax.names import Names
from fused_ops.patching._tracing.steps import Form, Step, steps_in
from fused_ops.patching._tracing.writer import Writer

Change = Callable[[Step], Step]


class Formula(NamedTuple):
    """Some steps as a function.

    It keeps nothing of the model alive, and is equal for equal code.
    """

    source: str
    constants: tuple[tuple[str, Any], ...]

    @property
    def function(self) -> Any:
        return _compiled(self)


@functools.lru_cache(maxsize=1024)
def _compiled(formula: Formula) -> Any:
    namespace = dict(formula.constants)
    exec(compile(formula.source, "<a formula of fused_ops.patch>", "exec"), namespace)
    return namespace["formula"]


def upstream(
    ends: Iterable[Step],
    stops: Collection[Step],
    follow: Callable[[Step], list[Step]] = Step.operands,
) -> list[Step]:
    """The steps that lead from the `stops` to the `ends`, each after its operands."""
    found: dict[Step, None] = {}
    pending = [(step, False) for step in reversed(list(ends))]
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            found[step] = None
        elif step not in found and step not in stops:
            pending += [(step, True), *((each, False) for each in reversed(follow(step)))]
    return list(found)


def formula_of(inputs: Sequence[Step], result: Any, change: Change = lambda step: step) -> Formula:
    """`change` may give another step to run in each one's place."""
    writer = Writer(Names())
    writer.variables |= {step: f"input_{index}" for index, step in enumerate(inputs)}
    lines = [f"def formula({', '.join(map(writer.variable, inputs))}):"]
    for step in upstream(steps_in(result), inputs):
        lines.append(f"{writer.variable(step)} = {writer.expression(change(step))}")
    lines.append(f"return {writer.source(result)}")
    return Formula("\n    ".join(lines), tuple(writer.names.constants.items()))


def applied(function: Callable[..., Any], *args: Any) -> Step:
    """A new step, which belongs to no trace."""
    return Step("new", Form.FUNCTION, function, args)


def after_moves(moves: Sequence[Step], x: Step) -> Step:
    """New steps that do to `x` what these views, from the last to the first, did to another."""
    for move in reversed(moves):
        x = replace(move, operation="new", args=(x, *move.args[1:]))
    return x


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def without_casts(step: Step) -> Step:
    return applied(_unchanged, step.args[0]) if step.is_cast else step


def through(step: Step, wrapper: Callable[..., Any]) -> Step:
    """The same step as `wrapper(function, *args, **kwargs)`, also if it calls a method."""
    function = getattr(Tensor, step.target) if step.form == Form.METHOD else step.target
    return replace(step, form=Form.FUNCTION, target=wrapper, args=(function, *step.args))
