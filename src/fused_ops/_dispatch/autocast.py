"""Autocast rules: return float32 without a float32 copy of the inputs, or cast as F.linear does."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.operator import Operator, map_results
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.library import LIBRARY

EVERY_DEVICE = tuple(private.AUTOCAST_KEYS)
_HALVES = (torch.float16, torch.bfloat16)


def _widen(args: Sequence[Any]) -> list[Any]:
    return [a.float() if isinstance(a, Tensor) and a.dtype in _HALVES else a for a in args]


def widened_twin(operator: Operator) -> Operator:
    """`_<name>_widened`, which reads 16-bit inputs as they are, and returns float32."""

    def widen(result: Tensor) -> Tensor:
        return result.new_empty_strided(result.shape, result.stride(), dtype=widened(result.dtype))

    twin, batched = copy.copy(operator), operator.batched
    Operator.__init__(
        twin, "_" + operator.full_name.replace(operator.name, f"{operator.name}_widened", 1)
    )
    vars(twin).update(
        checks=operator.checks,
        fake=lambda *args: map_results(widen, operator.fake(*args)),
        reference=lambda *args: operator.reference(*_widen(args)),
        batched=batched and (lambda in_dims, *args: batched(in_dims, *_widen(args))),
    )
    return twin


def register_widening(operator: Operator, twin: Operator) -> None:
    def kernel(*args: Any) -> Any:
        with private.without_autocast():
            if not any(isinstance(arg, Tensor) and arg.dtype in _HALVES for arg in args):
                return operator.overload(*args)
            if private.tracing_state() or torch.compiler.is_exporting():
                # A saved graph names public operators only.
                return operator.overload(*_widen(args))
            return twin.overload(*args)

    for device in operator.widens_on:
        LIBRARY.impl(
            operator.overload, operator.with_defaults(kernel), private.AUTOCAST_KEYS[device]
        )


def is_enabled(device: str) -> bool:
    return device in private.AUTOCAST_KEYS and torch.is_autocast_enabled(device)


def narrowed(args: Sequence[Any], device: str) -> list[Any]:
    """The arguments as autocast would give them to `F.linear`."""
    if not is_enabled(device):
        return list(args)
    dtype = torch.get_autocast_dtype(device)
    return [_cast(arg, dtype) if _is_eligible(arg, device) else arg for arg in args]


def narrowed_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    is_cast = is_enabled(device) and _is_eligible(tensor, device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def _is_eligible(arg: Any, device: str) -> bool:
    is_float = isinstance(arg, Tensor) and arg.is_floating_point()
    return is_float and arg.dtype != torch.float64 and arg.device.type == device


def narrowed_arguments(operator: Operator, args: Sequence[Any], device: str) -> list[Any]:
    pairs = zip(operator.schema.names, args, strict=False)
    return [narrowed([a], device)[0] if operator.is_cast_by_autocast(n, a) else a for n, a in pairs]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast casts a trained weight once in a region, and keeps that in a cache.

    No function reads the cache. So multiply the weight with no rows, and take what autograd saves.
    """
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dim() in (1, 2)
    if not (is_weight and tensor.dtype == torch.float32 and _can_reach_cache(tensor)):
        return tensor.to(dtype)
    no_rows = torch.empty(0, len(tensor), dtype=dtype, device=tensor.device, requires_grad=True)
    saved: list[Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, saved.pop):
        torch.matmul(no_rows, tensor)
    return next(each for each in saved if each.shape == tensor.shape)


def _can_reach_cache(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and not torch.compiler.is_compiling()
        and tensor.layout == torch.strided
        and tensor.numel() > 0
        and not (torch.is_inference_mode_enabled() or tensor.is_inference())
        and not (private.tracing_state() or private.in_func_transform())
    )


def register_narrowing(operator: Operator) -> None:
    op = operator.overload

    def kernel(device: str, *args: Any) -> Any:
        cast = narrowed_arguments(operator, args, device)
        with private.without_autocast():
            return op(*cast)

    for device, key in private.AUTOCAST_KEYS.items():
        LIBRARY.impl(op, partial(kernel, device), key)
