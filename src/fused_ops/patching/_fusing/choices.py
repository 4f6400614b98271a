"""Remembers what a plan chose for each kind of call, so that it decides only once."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from fused_ops._dispatch.operator import Call
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.torch_private import is_any_autocast_enabled, is_ordinary_call
from fused_ops.patching._fusing.probes import is_floating

_TRAITS = attrgetter("__class__", "dtype", "shape", "device", "layout", "requires_grad")
_STRIDES = Tensor.stride
_MOST_CALLS = 1024


def _autocast_dtypes() -> list[Any]:
    return [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cuda", "cpu")]


def remembered(decide: Callable[..., Call | None]) -> Callable[..., Call | None]:
    """`decide` takes tensors, and may look at anything of theirs but their values and addresses."""
    known: dict[Any, tuple[Any, Any, Call | None]] = {}
    latest: tuple[Any, Any, Call | None] = None, None, None

    def choose(*tensors: Tensor) -> Call | None:
        nonlocal latest
        if is_compiling():
            return None
        autocasts = is_any_autocast_enabled() and (*_autocast_dtypes(),)
        state = is_ordinary_call(), autocasts, is_grad_enabled()
        if not state[0] and (private.tracing_state() or private.in_func_transform()):
            return None
        # Reading the tensors' traits would take as long as the operator's whole call.
        latest_state, are_alike, call = latest
        if state == latest_state and are_alike(*tensors):
            return call
        try:
            found = known.get(key := (*state, *map(_TRAITS, tensors), *map(_STRIDES, tensors)))
        except (AttributeError, RuntimeError, TypeError):  # One of them is no plain tensor.
            return None
        if not found:
            if len(known) >= _MOST_CALLS:
                known.clear()
            call = decide(*tensors)
            is_testable = call or all(map(is_floating, tensors))
            found = known[key] = state, is_testable and private.likeness_test(*tensors), call
        latest = found if found[1] else latest
        return found[2]

    return choose
