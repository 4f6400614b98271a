"""What a rewritten method calls at run time, whatever its pattern. torch.compile traces it."""

import sys
from collections.abc import Callable
from operator import attrgetter
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.compiler import is_compiling

from fused_ops._dispatch import autocast
from fused_ops._dispatch.checks import FLOAT_DTYPES
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.library import has_kernels
from fused_ops._runtime.torch_private import (
    PLAIN_TENSORS,
    is_any_autocast_enabled,
    runs_only_forward,
    tracing_state,
)

Plan = TypeVar("Plan")

_TRAITS = attrgetter("__class__", "dtype", "shape", "device", "layout", "requires_grad")
_STRIDES = Tensor.stride
_MOST_PLANS = 1024


def is_same(value: Any, traced: Any) -> bool:
    return type(value) is type(traced) and value == traced


def is_method(value: Any, function: Callable[..., Any], owner: Any) -> bool:
    return isinstance(value, MethodType) and value.__func__ is function and value.__self__ is owner


def is_unchanged(module: Any, traced: Any, forward: Callable[..., Any] | None) -> bool:
    return type(module) is traced and traced.forward is forward and runs_only_forward(module)


def is_floating(tensor: Any) -> bool:
    return (
        type(tensor) in PLAIN_TENSORS
        and tensor.dtype in FLOAT_DTYPES
        and tensor.layout == strided
        and not tensor.is_nested
        and has_kernels(tensor)
    )


def has_order(tensor: Tensor) -> bool:
    """Eager lays out its result in another way if an input repeats elements."""
    if tensor.is_contiguous():
        return True
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return all(step not in (0, *steps[:index]) for index, step in enumerate(steps))


def holds_tensors(value: Any) -> bool:
    return type(value) in (tuple, list) and all(isinstance(item, Tensor) for item in value)


def makes_no_graph() -> bool:
    """A compiler fuses plain steps with their neighbours, and any runtime knows them."""
    return not (is_compiling() or tracing_state())


def remembered(plan: Callable[..., Plan | None]) -> Callable[..., Plan | None]:
    """For `plan(subject, *tensors)`, which may look at autocast, the grad mode and all but values.

    In a model, looking its answer up costs the host far less. The answer is None in a graph.
    """
    known: dict[Any, Plan | None] = {}

    def look_up(subject: Any, *tensors: Any) -> Plan | None:
        if is_compiling() or tracing_state():
            return None
        try:
            state = subject, is_any_autocast_enabled(), is_grad_enabled()
            key = state, *map(_TRAITS, tensors), *map(_STRIDES, tensors)
            return known[key]
        except (AttributeError, RuntimeError, TypeError):  # No plain tensor.
            return None
        except KeyError:
            if len(known) >= _MOST_PLANS:
                known.clear()
            return known.setdefault(key, plan(subject, *tensors))

    return look_up


def is_outside_autocast(tensor: Tensor) -> bool:
    return not (is_any_autocast_enabled() and autocast.is_enabled(tensor.device.type))


def snapshot(tensor: Tensor, is_wanted: bool = True, is_exposed: bool = False) -> Tensor:
    """The tensor as it is now, which no later write can reach.

    That takes a copy only if something other than the caller's one variable leads to its memory.
    """
    if not is_wanted:
        return tensor
    if is_exposed or is_compiling() or type(tensor) is not Tensor or private.in_func_transform():
        return tensor.clone()
    if (sys.getrefcount(tensor), private.count_owners(tensor)) == _UNSHARED:
        return tensor
    return tensor.clone()


def _count_as_snapshot_does(tensor: Tensor) -> tuple[int, tuple[int, int]]:
    return sys.getrefcount(tensor), private.count_owners(tensor)


def _count_unshared() -> tuple[int, tuple[int, int]]:
    """The counts depend on the releases of Python and PyTorch."""
    with private.without_modes():
        tensor = torch.empty(1, device="cpu")
        return _count_as_snapshot_does(tensor)


_UNSHARED = _count_unshared()
