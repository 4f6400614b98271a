"""Autocast rules: return float32 without a float32 copy of the inputs, or cast as F.linear does."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_ops import _torch_private as private
from fused_ops._checks import widened
from fused_ops._registration import LIBRARY, Operator, register

_HALVES = (torch.float16, torch.bfloat16)


def _widen(args: Sequence[Any]) -> list[Any]:
    return [a.float() if isinstance(a, Tensor) and a.dtype in _HALVES else a for a in args]


def register_widening(operator: Operator, devices: Iterable[str] = private.AUTOCAST_KEYS) -> None:
    """Autocast on these devices calls the operator's twin, `_<name>_widened`, for 16-bit inputs."""

    def fake(*args: Any) -> Tensor:
        result = operator.fake(*args)
        return result.new_empty_strided(result.shape, result.stride(), dtype=widened(result.dtype))

    twin = replace(
        operator,
        name=f"_{operator.name}_widened",
        fake=fake,
        reference=lambda *args: operator.reference(*_widen(args)),
        batched=lambda in_dims, *args: operator.batched(in_dims, *_widen(args)),
    )
    register(twin)
    ops = [getattr(torch.ops.fused_ops, each.name).default for each in (operator, twin)]
    for device in devices:
        LIBRARY.impl(ops[0], _widening_kernel(*ops), private.AUTOCAST_KEYS[device])


def _widening_kernel(op: private.Overload, twin: private.Overload) -> Callable[..., Any]:
    defaults = private.defaults(op)

    def kernel(*args: Any) -> Any:
        with private.without_autocast():
            if not any(isinstance(arg, Tensor) and arg.dtype in _HALVES for arg in args):
                return op(*args)
            if private.is_tracing() or torch.compiler.is_exporting():
                return op(*_widen(args))  # A saved graph names public operators only.
            return twin(*args, *defaults[len(args) :])

    return kernel


def narrowed(args: Sequence[Any], device: str) -> list[Any]:
    """The arguments as autocast would give them to `F.linear`."""
    if device not in private.AUTOCAST_KEYS or not torch.is_autocast_enabled(device):
        return list(args)
    dtype = torch.get_autocast_dtype(device)

    def is_eligible(arg: Any) -> bool:
        is_float = isinstance(arg, Tensor) and arg.is_floating_point()
        return is_float and arg.dtype != torch.float64 and arg.device.type == device

    return [arg.to(dtype) if is_eligible(arg) else arg for arg in args]


def register_narrowing(operator: Operator) -> None:
    op = getattr(torch.ops.fused_ops, operator.name).default

    def kernel(device: str, *args: Any) -> Any:
        cast = narrowed(args, device)
        with private.without_autocast():
            return op(*cast)

    for device, key in private.AUTOCAST_KEYS.items():
        LIBRARY.impl(op, partial(kernel, device), key)
