"""Turns pure steps into a function, so that they can be tried on small tensors."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.patching._syntax.names import Names
from fused_ops.patching._tracing.steps import Form, Step, steps_in
from fused_ops.patching._tracing.writer import Writer

PROBE_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What a formula raises for tensors that do not suit it."""

Change = Callable[[Step], Step]


class Formula(NamedTuple):
    """It keeps nothing of the model alive, and is equal for equal code."""

    source: str
    constants: tuple[tuple[str, Any], ...]

    @property
    def function(self) -> Callable[..., Any]:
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


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def without_casts(step: Step) -> Step:
    return applied(_unchanged, step.args[0]) if step.is_cast else step


def through(step: Step, wrapper: Callable[..., Any]) -> Step:
    """The same step as `wrapper(function, *args, **kwargs)`, also if it calls a method."""
    function = getattr(Tensor, step.target) if step.form == Form.METHOD else step.target
    return dataclasses.replace(
        step, form=Form.FUNCTION, target=wrapper, args=(function, *step.args)
    )


def probe(*shape: int, seed: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Values with nothing special about them. No global generator is touched."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, dtype=dtype, device="cpu", generator=generator)


def agree(actual: Any, expected: Tensor, *_: Tensor) -> bool:
    """Row by row, to the precision of float64. A NaN agrees only with a NaN."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    gaps = (actual - expected).where(~(actual.isnan() & expected.isnan()), 0)
    return bool((gaps.norm(dim=-1) <= 1e-10 * expected.nan_to_num().norm(dim=-1)).all())


@contextlib.contextmanager
def saved_tensors() -> Iterator[list[Tensor]]:
    """Switches autograd on, and lists what it saves."""
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        yield saved
