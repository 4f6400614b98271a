"""Recognises a hand-written layer with one adapter, by what its whole `forward` computes."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_ops.patching._fusing.formula import Change, formula_of, upstream, without_casts
from fused_ops.patching._fusing.probes import PROBE_ERRORS, agree, probe
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.names import Names
from fused_ops.patching._tracing.adapters import Adapter, Layer, Original, Reader
from fused_ops.patching._tracing.calls import DROPOUT, Calls, Integrations
from fused_ops.patching._tracing.steps import ALLOCATING, PURE, Form, Step, leaves, map_leaves
from fused_ops.patching._tracing.trace import Trace

# With only these, a formula is a polynomial, which random values tell from any other.
_TRANSPOSES = {"t", "T", "mT", "transpose"}
_PRODUCTS = {"linear", "matmul", "mul", "add", "add_", "dropout"}
_NO_ADAPTER = "it computes no adapter that fused_ops can compute"


class _AdapterCalls(Calls):
    """It also follows `@`, `+=`, transposes and a dropout that is on."""

    vocabulary = PURE | _TRANSPOSES | _PRODUCTS

    def is_linear(self, module: nn.Module) -> bool:
        return type(module) is nn.Linear

    def attribute(self, owner: Any, name: str) -> Any:
        if name in ("T", "mT") and isinstance(owner, Step) and not owner.is_known:
            return self._record(name, Form.ATTRIBUTE, name, [owner], {})
        return super().attribute(owner, name)

    def method(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name != "add_":
            return super().method(owner, name, args, kwargs)
        is_new = isinstance(owner, Step) and owner.operation in ALLOCATING | _PRODUCTS - {"dropout"}
        if not is_new or any(owner in step.values() for step in self.trace.steps):
            raise UnsupportedError("it writes to a tensor that other code reads")
        step = super().method(owner, name, args, kwargs)
        self.overwritten.append(owner)
        return step

    def _call_torch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is not DROPOUT:
            return super()._call_torch(function, args, kwargs)
        given = inspect.signature(F.dropout).bind(*args, **kwargs)
        given.apply_defaults()
        x, p, training, is_in_place = self.trace.plain(given.args)
        if is_in_place is not False:
            raise UnsupportedError("its dropout works in place")
        return self._record("dropout", Form.FUNCTION, function, [x, p, training], {})


def may_be_adapted(module: nn.Module) -> bool:
    """Whether it has a weight, perhaps a bias, and two narrow matrices of their sizes."""
    parameters = [*itertools.islice(module.parameters(), 5)]
    if len(parameters) > 4 or any(map(nn.parameter.is_lazy, parameters)):
        return False
    shapes = [sorted(each.shape) for each in parameters if each.dim() == 2]
    orders = itertools.permutations(shapes) if len(shapes) == 3 else ()
    return any(a[0] == b[0] < min(base) and [a[1], b[1]] == base for base, a, b in orders)


def reader_for(module: nn.Module, forward: FunctionType, options: set[str]) -> Reader:
    """`options` gets the names of the attributes whose values mattered."""
    trace, (owner, x) = Trace(forward, Names(forward), options, None), _variables("self", "x")
    calls = _AdapterCalls(trace, Integrations(), ())
    result = calls.inline(forward, [trace.stored(owner, module, "self"), x], {})
    steps = upstream([result] if isinstance(result, Step) else [], (), _computed_from)
    dropouts = [step for step in trace.steps if step.operation == "dropout"]
    has_checks = any(step.operation == "check" for step in trace.steps)
    if has_checks or dropouts[1:] or {*dropouts} - {*steps} or not all(map(_is_understood, steps)):
        raise UnsupportedError(_NO_ADAPTER)

    reads = [step for step in steps if step.operation == "read"]
    tensors = {_place(step): step for step in reads if _value(step) is not None}
    for step in (each for each in reads if _place(each) not in tensors):
        trace.guard(f"getattr({step.args[0].path}, {step.target!r}) is None")
    for roles in _assignments([*tensors.values()]):
        for turns in itertools.product((False, True), repeat=3):
            exact = _original(result, x, reads, roles, turns, without_casts)
            if (scale := _scale_of(exact, roles[1] is not None, bool(dropouts))) is not None:
                original = _original(result, x, reads, roles, turns, lambda step: step)
                state = (*roles, *(dropouts[0].args[1:] if dropouts else (0, False)))
                fetch = formula_of([owner], state).function
                return _reader(trace.checker(["self"]), fetch, turns, scale, original)
    raise UnsupportedError(_NO_ADAPTER)


def _variables(*names: str) -> list[Step]:
    return [Step("argument", Form.VARIABLE, name) for name in names]


def _computed_from(step: Step) -> list[Step]:
    if step.operation == "dropout":
        return [step.args[0]]
    return [] if step.operation == "read" else step.operands()


def _is_understood(step: Step) -> bool:
    """A cast to float32 asks for a precision that the operator would not give."""
    constants = leaves((step.args, step.kwargs))
    if step.is_cast:
        return step.operation != "float" and torch.float32 not in constants
    if step.operation in _TRANSPOSES:
        return bool(step.args[0].operation == "read")
    is_scaling = step.operation in ("div", "truediv") and len(step.operands()) == 1
    return is_scaling or step.operation in {*_PRODUCTS, "read", "argument", "dtype"}


def _place(read: Step) -> tuple[str, str]:
    """Equal for all steps that read one attribute."""
    return read.args[0].path, read.target


def _value(read: Step) -> Any:
    return getattr(read.args[0].example, read.target)


def _assignments(reads: Sequence[Step]) -> Iterator[tuple[Any, ...]]:
    """Each way to take them as the weight, the bias or None, `a` and `b`."""
    matrices, others = (
        [r for r in reads if (_value(r).dim() == 2) is flag] for flag in (True, False)
    )
    if len(matrices) == 3 and [_value(each).dim() for each in others] in ([], [1]):
        for weight, a, b in itertools.permutations(matrices):
            yield weight, next(iter(others), None), a, b


def _turned(matrices: Sequence[Tensor], turns: Sequence[bool]) -> list[Tensor]:
    return [each.t() if turn else each for each, turn in zip(matrices, turns, strict=True)]


def _original(
    result: Step,
    x: Step,
    reads: Sequence[Step],
    roles: Sequence[Step | None],
    turns: Sequence[bool],
    change: Change,
) -> Original:
    """`turns` says whether the module stores the weight, `a` and `b` transposed."""
    (dropout,), places = _variables("dropout"), [role and _place(role) for role in roles]
    indices = [places.index(_place(each)) if _place(each) in places else 4 for each in reads]

    # The steps of the original dropout's options are no inputs, so the copies leave them out.
    copies: dict[Step, Step] = {}
    for step in upstream([result], [x, *reads], _computed_from):
        args, kwargs = map_leaves(
            lambda leaf: copies.get(leaf, leaf) if isinstance(leaf, Step) else leaf,
            (step.args, step.kwargs),
        )
        is_dropout = step.operation == "dropout"
        copies[step] = (
            Step("new", Form.CHILD, None, (dropout, args[0]))
            if is_dropout
            else replace(step, args=args, kwargs=kwargs)
        )
    formula = formula_of([x, dropout, *reads], copies[result], change).function

    def original(x: Tensor, weight: Any, bias: Any, a: Tensor, b: Tensor, dropout: Any) -> Any:
        weight, a, b = _turned((weight, a, b), turns)
        return formula(x, dropout, *((weight, bias, a, b, None)[index] for index in indices))

    return original


def _scale_of(exact: Original, has_bias: bool, has_dropout: bool) -> float | None:
    """None unless it is a layer with an adapter, for inputs of any number of dimensions."""
    weight, bias = probe(5, 7, seed=1), probe(5, seed=2) if has_bias else None
    a, b, scale = probe(3, 7, seed=3), probe(5, 3, seed=4), None
    for shape in (2, 4, 7), (6, 7), (7,):
        x = probe(*shape, seed=0)
        dropout = probe(*shape, seed=5).mul if has_dropout else torch.clone
        term = F.linear(F.linear(dropout(x), a), b)
        try:
            if scale is None:
                alone = exact(x, 0 * weight, bias if bias is None else 0 * bias, a, b, dropout)
                scale = float(f"{(alone * term).sum() / term.square().sum():.14g}")
            actual = exact(x, weight, bias, a, b, dropout)
        except PROBE_ERRORS:
            return None
        if not agree(actual, F.linear(x, weight, bias) + scale * term):
            return None
    return scale


def _reader(
    holds: Any, fetch: Any, turns: Sequence[bool], scale: float, original: Original
) -> Reader:
    def obstacle(module: nn.Module) -> str | None:
        return None if holds(module) else "a child has a hook, or is no plain nn.Linear"

    def read(module: nn.Module) -> Layer:
        weight, bias, a, b, p, training = fetch(module)
        weight, a, b = _turned((weight, a, b), turns)
        adapter = Adapter(a, b, scale, p if training else 0)
        return Layer(weight, bias, [adapter], module, None, original)

    return Reader(obstacle, read)
