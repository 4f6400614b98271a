"""Every operator in plain PyTorch.

These functions are the specification. They also run on devices that have no kernels, under
`torch.func`, in forward-mode autograd and for second derivatives. They compute in at least float32
and round once.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fused_ops._checks import Checks

# Beyond this, every activation is exactly 0 or exactly linear, even in float64.
_SATURATION = 800.0


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rounded(number: float, dtype: torch.dtype) -> float:
    return number if abs(number) <= torch.finfo(dtype).max else math.copysign(math.inf, number)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Its derivative is 1 at the bounds, where that of `torch.clamp` depends on the release."""
    return torch.where(x > high, high, torch.where(x < low, low, x))


def _self_gated(cdf: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def activation(g: Tensor) -> Tensor:
        bounded = _clamp(g, -_SATURATION, _SATURATION)  # Keeps inf * 0 out, of derivatives too.
        return torch.where(g > _SATURATION, g, bounded * cdf(bounded))

    return activation


def _tanh_cdf(g: Tensor) -> Tensor:
    return torch.sigmoid(math.sqrt(8 / math.pi) * (g + 0.044715 * g * g * g))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _self_gated(lambda g: torch.erfc(-g * math.sqrt(0.5)) / 2),
    "gelu_tanh": _self_gated(_tanh_cdf),
    "silu": _self_gated(torch.sigmoid),
    "quick_gelu": _self_gated(lambda g: torch.sigmoid(1.702 * g)),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
}

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def act_mul(
    gate: Tensor, value: Tensor, activation: str, limit: float | None = None, offset: float = 0.0
) -> Tensor:
    checks = Checks("act_mul")
    checks.choice("activation", activation, ACTIVATIONS)
    checks.clamp(limit, offset)
    both = checks.combine("gate", gate, "value", value)

    dtype = torch.promote_types(both.exact, torch.float32)
    gate, value = gate.to(dtype), value.to(dtype)
    if limit is not None:
        limit = _rounded(limit, dtype)
        gate, value = _clamp(gate, -math.inf, limit), _clamp(value, -limit, limit)
    if offset != 0:
        value = value + _rounded(offset, dtype)
    return (ACTIVATIONS[activation](gate) * value).to(both.promoted)


def glu(
    x: Tensor,
    activation: str,
    dim: int = -1,
    gate: str = "second",
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    Checks("glu").packed(x, dim, gate)
    dim %= x.dim()
    half = x.shape[dim] // 2
    if gate == "even":
        g, value = x.unflatten(dim, (half, 2)).unbind(dim + 1)
    elif gate == "first":
        g, value = x.unflatten(dim, (2, half)).unbind(dim)
    else:
        value, g = x.unflatten(dim, (2, half)).unbind(dim)
    return act_mul(g, value, activation, limit, offset)


def geglu(x: Tensor, dim: int = -1, approximate: str = "none", gate: str = "second") -> Tensor:
    Checks("geglu").choice("approximate", approximate, GELUS)
    return glu(x, GELUS[approximate], dim, gate)


def swiglu(x: Tensor, dim: int = -1, gate: str = "second") -> Tensor:
    return glu(x, "silu", dim, gate)
