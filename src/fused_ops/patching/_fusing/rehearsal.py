"""Tries the original steps and the operator on miniatures of a call's tensors.

That shows whether they give the same values for such shapes. It also shows what the operator needs
around it to give the same dtypes and strides, and to save no tensor that the model may overwrite.
Each kind of call is tried once, on the CPU.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.operator import OPERATORS, Call, Operator, as_tuple
from fused_ops._dispatch.registration import AUTOGRADS
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.torch_private import is_any_autocast_enabled, is_ordinary_call
from fused_ops.patching._fusing import probes
from fused_ops.patching._fusing.choices import remembered
from fused_ops.patching._fusing.formula import Formula, formula_of, through, without_casts
from fused_ops.patching._fusing.match import Fused, Plan
from fused_ops.patching._fusing.probes import Miniature, layout_of, miniatures_of, saved_tensors
from fused_ops.patching._tracing.steps import WIDENED, Step


class _Rehearsal(NamedTuple):
    operator: Operator
    ours: Formula
    arguments: Formula
    exact: Formula
    as_written: Formula
    under_autocast: Formula
    under_cuda_autocast: Formula
    """Imitates CUDA's autocast, but widens only what that is sure to widen."""
    exposed_inputs: tuple[bool, ...]
    exposed_results: tuple[bool, ...]


def rehearsed(fused: Fused) -> Plan:
    inputs, match = fused.inputs, fused.match
    rehearsal = _Rehearsal(
        OPERATORS[match.operator],
        match.formula(inputs),
        formula_of(inputs, match.arguments),
        formula_of(inputs, match.results, without_casts),
        formula_of(inputs, match.results),
        formula_of(inputs, match.results, _as_autocast_may),
        formula_of(inputs, match.results, _as_cuda_autocast_does),
        tuple(step in fused.exposed for step in inputs),
        tuple(step in fused.exposed for step in match.results),
    )
    return Plan(
        remembered(functools.partial(_call_for, rehearsal, match.is_worthwhile)), inputs, inputs
    )


def _call_for(
    rehearsal: _Rehearsal, is_worthwhile: Callable[..., bool] | None, *tensors: Any
) -> Call | None:
    small = miniatures_of(tensors)
    if not small or (is_worthwhile and not is_worthwhile(*tensors)):
        return None
    if tensors[0].is_cuda and torch.is_autocast_enabled("cuda"):
        rehearsal = rehearsal._replace(as_written=rehearsal.under_cuda_autocast)
    return _rehearse(rehearsal, small, is_ordinary_call(), is_any_autocast_enabled())


def _on_widened(function: Call, *args: Any, **kwargs: Any) -> Any:
    return function(*(a.to(widened(a.dtype)) if torch.is_tensor(a) else a for a in args), **kwargs)


def _as_autocast_may(step: Step) -> Step:
    """Devices differ in what autocast widens, so the rehearsal tries both extremes."""
    return through(step, _on_widened) if step.operation in WIDENED and not step.is_measure else step


def _as_cuda_autocast_does(step: Step) -> Step:
    return through(step, _on_widened) if step.operation == "layer_norm" else step


@functools.lru_cache(maxsize=4096)
def _rehearse(
    rehearsal: _Rehearsal, small: Sequence[Miniature], is_ordinary: bool, autocasts: bool
) -> Call | None:
    operator, ours = rehearsal.operator, rehearsal.ours.function
    is_direct, autograd = is_ordinary and not operator.has_autocast_rule, AUTOGRADS[operator]
    call = (autograd.directly if is_direct else autograd.short_path)(operator.overload)
    try:
        with private.without_modes(), private.without_autocast(), saved_tensors():
            exact = [each.tensor(seed, is_exact=True) for seed, each in enumerate(small)]
            actual = as_tuple(ours(operator.checked_reference, *exact))
            if not all(map(probes.agree, actual, rehearsal.exact.function(*exact))):
                return None
            return _adapted(rehearsal, call, [each.tensor(0) for each in small], autocasts)
    except probes.PROBE_ERRORS:
        return None


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _adapted(
    rehearsal: _Rehearsal, call: Call, tensors: Sequence[Tensor], autocasts: bool
) -> Call | None:
    operator, ours = rehearsal.operator, rehearsal.ours.function
    with saved_tensors() as saved:
        expected = rehearsal.as_written.function(*tensors)
    exposed = {*map(_memory, itertools.compress(tensors, rehearsal.exposed_inputs))}
    writable = exposed - {*map(_memory, saved)}
    are_kept = [_memory(each) in map(_memory, saved) for each in expected]
    if autocasts:
        with saved_tensors() as saved:
            widest = rehearsal.under_autocast.function(*tensors)
        writable |= exposed - {*map(_memory, saved)}
        are_kept = [
            k and _memory(w) in map(_memory, saved) for k, w in zip(are_kept, widest, strict=True)
        ]
        if [each.dtype for each in widest] != [each.dtype for each in expected]:
            return None

    args = list(rehearsal.arguments.function(*tensors))
    before = _casts_of_arguments(operator, args, expected)
    needs = operator.named(getattr(arg, "requires_grad", False) for arg in args)
    is_trained = any(vars(needs).values())
    if before is None or any(each.requires_grad != is_trained for each in expected):
        return None
    if is_trained:
        for index, (name, arg) in enumerate(zip(operator.schema.names, args, strict=True)):
            is_saved = name in operator.saves(needs) and arg is not None and index not in before
            if is_saved and _memory(arg) in writable:
                if index == 0 and operator.saving_copy and not before:
                    call = operator.saving_copy
                else:
                    before[index] = Tensor.clone

    after: dict[int, Call] = {}
    actual = as_tuple(ours(_around(operator.fake, before, {}), *tensors))
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if layout_of(got) != layout_of(wanted):
            if not wanted.is_contiguous():
                return None
            after[index] = functools.partial(_contiguous, dtype=wanted.dtype)
        elif got.dtype != wanted.dtype:
            after[index] = methodcaller("to", wanted.dtype)
        elif is_trained and rehearsal.exposed_results[index] and not are_kept[index]:
            is_saved = index >= len(expected) - len(operator.saved_results)
            after.update({index: Tensor.clone} if is_saved else {})
    return _around(functools.partial(ours, _around(call, before, {})), {}, after)


def _casts_of_arguments(
    operator: Operator, args: list[Any], expected: Sequence[Tensor]
) -> dict[int, Call] | None:
    """The casts that give the operator and its results at least the original's precision."""
    dtype, casts = expected[0].dtype, dict[int, Call]()
    if operator.schema.names[-1] == "dtype" and dtype != args[0].dtype:
        args[-1], casts[len(args) - 1] = dtype, lambda _: dtype
    has_doubles = any(getattr(arg, "dtype", None) == torch.float64 for arg in args)
    for index, got in enumerate(as_tuple(operator.fake(*args))):
        wide = torch.promote_types(
            got.dtype, torch.float64 if has_doubles else expected[index].dtype
        )
        if wide not in (got.dtype, args[index].dtype):  # Each result follows one leading argument.
            casts[index] = methodcaller("to", wide)
    return None if casts and len({each.dtype for each in expected}) > 1 else casts


def _contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.contiguous().to(dtype)


def _around(call: Call, before: dict[int, Call], after: dict[int, Callable[..., Any]]) -> Call:
    """Changes some arguments and some results, by their positions."""

    def adapted(*args: Any) -> Any:
        found = call(*(before[i](arg) if i in before else arg for i, arg in enumerate(args)))
        if type(found) is not tuple:
            return after[0](found) if after else found
        return tuple(after[i](each) if i in after else each for i, each in enumerate(found))

    return adapted if before or after else call
