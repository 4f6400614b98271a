"""Runs a group of pure steps on small tensors, to learn its values, dtypes and what it saves."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops._dispatch.checks import FLOAT_DTYPES, widened
from fused_ops._runtime.torch_private import is_any_autocast_enabled, without_autocast
from fused_ops.patching._tracing.program import CASTS, WIDENED, Kind, Step, leaves, map_leaves

PROBE_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What steps raise that are no formula of such tensors."""


def _is_dtype(value: Any) -> bool:
    return isinstance(value, Step) and (value.kind, value.target) == (Kind.ATTRIBUTE, "dtype")


def is_cast(step: Step) -> bool:
    """To a wide dtype or another tensor's. A cast to 16 bits by name may be meant to round."""
    if step.kind != Kind.METHOD or step.operation not in CASTS or set(step.kwargs) - {"dtype"}:
        return False
    given = [*step.args[1:], *step.kwargs.values()]
    if step.operation != "to":
        return len(given) == len(step.operands()) - 1 == (step.operation == "type_as")
    return len(given) == 1 and (_is_dtype(given[0]) or given[0] in (torch.float32, torch.float64))


def value_operands(step: Step) -> list[Step]:
    """Without those of which a cast takes only the dtype."""
    return step.operands()[: 1 if is_cast(step) else None]


def before_casts(step: Step) -> list[Step]:
    """The step and those of which it is a cast, the earliest first."""
    return [*before_casts(step.args[0]), step] if is_cast(step) else [step]


def cone(
    block: Sequence[Step], last: Step, is_inside: Callable[[Step], bool], stops: Sequence[Step] = ()
) -> tuple[list[Step], list[Step]]:
    """The steps inside that lead to the value of `last`, and their inputs."""
    wanted, steps = {last: None}, []
    for step in reversed(block):
        if step in wanted and step not in stops and is_inside(step):
            del wanted[step]
            wanted |= dict.fromkeys(value_operands(step))
            steps.append(step)
    return steps[::-1], list(wanted)


class _Variable(NamedTuple):
    number: int


class _DtypeOf(NamedTuple):
    number: int


@dataclass(frozen=True)
class Formula:
    """It keeps nothing of the model alive, and is equal for equal code."""

    text: str
    targets: tuple[Any, ...]
    arity: int
    calls: Sequence[tuple[Kind, str, Any, Any]] = field(compare=False)

    def numbers(self) -> list[float]:
        constants = leaves([arguments for *_, arguments in self.calls])
        return sorted({float(each) for each in constants if type(each) in (int, float)})

    def exactly(self, *tensors: Tensor) -> Any:
        """In the tensors' own dtype, without any cast."""
        return self._run(tensors, lambda operation: operation in CASTS, lambda _, tensor: tensor)

    def as_written(self, *tensors: Tensor, widening: bool = False) -> Any:
        """With `widening`, as if autocast did all that it does on any device."""

        def prepared(operation: str, tensor: Tensor) -> Tensor:
            return tensor.to(widened(tensor.dtype)) if widening and operation in WIDENED else tensor

        return self._run(tensors, lambda _: False, prepared)

    def _run(
        self,
        tensors: Sequence[Tensor],
        is_skipped: Callable[[str], bool],
        prepared: Callable[[str, Tensor], Tensor],
    ) -> Any:
        values: list[Any] = [*tensors, *[tensors[0]] * (self.arity - len(tensors))]
        for kind, operation, target, arguments in self.calls:

            def resolved(leaf: Any, operation: str = operation) -> Any:
                if type(leaf) is _DtypeOf:
                    return values[leaf.number].dtype
                value = values[leaf.number] if type(leaf) is _Variable else leaf
                return prepared(operation, value) if isinstance(value, Tensor) else value

            args, kwargs = map_leaves(resolved, arguments)
            if is_skipped(operation):
                values.append(args[0])
            elif kind == Kind.FUNCTION:
                values.append(target(*args, **kwargs))
            else:
                member = getattr(args[0], target)
                values.append(member if kind == Kind.ATTRIBUTE else member(*args[1:], **kwargs))
        return values[-1]


def formula_of(steps: Sequence[Step], inputs: Sequence[Step]) -> tuple[Formula, list[Step]]:
    """Also the other tensors whose dtypes its casts take. They follow the inputs as arguments."""
    given = (each for step in steps if is_cast(step) for each in step.operands()[1:])
    sources = {each.args[0] if _is_dtype(each) else each: None for each in given}
    lenders = [source for source in sources if source not in (*inputs, *steps)]
    variables = [*inputs, *lenders, *steps]

    def numbered(leaf: Any) -> Any:
        if _is_dtype(leaf):
            return _DtypeOf(variables.index(leaf.args[0]))
        return _Variable(variables.index(leaf)) if isinstance(leaf, Step) else leaf

    calls = [
        (s.kind, s.operation, s.target, map_leaves(numbered, (s.args, s.kwargs))) for s in steps
    ]
    targets = tuple(step.target for step in steps)
    return Formula(repr(calls), targets, len(inputs) + len(lenders), calls), lenders


class Outcome(NamedTuple):
    dtype: torch.dtype
    saved: tuple[bool, ...]
    """For each input, whether autograd keeps that very tensor if all need gradients."""


class Outcomes:
    """What a formula gives for each mix of dtypes, worked out beforehand."""

    def __init__(self, formula: Formula, shapes: Sequence[Sequence[int]]) -> None:
        self._plain, self._under_autocast = {}, {}
        shapes = [*shapes, *[(1,)] * (formula.arity - len(shapes))]
        for dtypes in itertools.product(FLOAT_DTYPES, repeat=formula.arity):
            plain, wide = (
                _outcome(formula, zip(shapes, dtypes, strict=True), w) for w in (False, True)
            )
            self._plain[dtypes] = plain
            if plain and wide and plain.dtype == wide.dtype:
                saved = tuple(map(min, plain.saved, wide.saved))
                self._under_autocast[dtypes] = Outcome(plain.dtype, saved)

    def of(self, *tensors: Tensor) -> Outcome | None:
        """None unless all are floating-point tensors on one device."""
        if len({tensor.device for tensor in tensors}) > 1:
            return None
        known = self._under_autocast if is_any_autocast_enabled() else self._plain
        return known.get(tuple(tensor.dtype for tensor in tensors))


def _outcome(
    formula: Formula, inputs: Iterable[tuple[Sequence[int], torch.dtype]], widening: bool
) -> Outcome | None:
    tensors = [
        torch.ones(shape, dtype=dtype, device="cpu", requires_grad=True) for shape, dtype in inputs
    ]
    try:
        with without_autocast(), saved_tensors() as saved:
            result = formula.as_written(*tensors, widening=widening)
    except PROBE_ERRORS:
        return None
    return Outcome(result.dtype, tuple(any(each is t for each in saved) for t in tensors))


@contextlib.contextmanager
def saved_tensors() -> Iterator[list[Tensor]]:
    """Switches autograd on, and lists what it saves."""
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        yield saved


def probe(*shape: int, seed: int) -> Tensor:
    """Float64 values with nothing special about them. No global generator is touched."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, device="cpu", generator=generator)


def agree(actual: Any, expected: Tensor) -> bool:
    """Row by row."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= 1e-10 * expected.norm(dim=-1)).all())
