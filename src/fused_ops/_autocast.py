"""Makes an operator return float32 under autocast, without a float32 copy of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_ops import _torch_private as private
from fused_ops._checks import widened
from fused_ops._registration import LIBRARY, Operator, register

_HALVES = (torch.float16, torch.bfloat16)


def _widen(args: Sequence[Any]) -> list[Any]:
    return [a.float() if isinstance(a, Tensor) and a.dtype in _HALVES else a for a in args]


def register_widening(operator: Operator, devices: Sequence[str]) -> None:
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
    for key in (f"Autocast{device}" for device in devices):
        LIBRARY.impl(ops[0], _kernel(ops[0], ops[1], key), key)


def _kernel(op: private.Overload, twin: private.Overload, key: str) -> Callable[..., Any]:
    defaults = private.defaults(op)

    def kernel(*args: Any) -> Any:
        with private.without_autocast(key):
            if not any(isinstance(arg, Tensor) and arg.dtype in _HALVES for arg in args):
                return op(*args)
            if private.is_tracing() or torch.compiler.is_exporting():
                return op(*_widen(args))  # A saved graph names public operators only.
            return twin(*args, *defaults[len(args) :])

    return kernel
