"""Every operator in plain PyTorch.

These functions are the specification. They also run on devices that have no kernels, under
`torch.func`, in forward-mode autograd and for second derivatives. They compute in at least float32
and round once; the linear ones also round after each `F.linear`.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._checks import Checks, widened
from fused_ops._layout import holds

# Beyond this, every activation is exactly 0 or exactly linear, even in float64.
_SATURATION = 800.0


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

    dtype = widened(both.exact)
    gate, value = gate.to(dtype), value.to(dtype)
    if limit is not None:
        limit = _rounded(limit, dtype)
        gate, value = _clamp(gate, -math.inf, limit), _clamp(value, -limit, limit)
    if offset != 0:
        value = value + _rounded(offset, dtype)
    return (ACTIVATIONS[activation](gate) * value).to(both.promoted)


def halves(x: Tensor, dim: int, gate: str) -> tuple[Tensor, Tensor]:
    """The gate and the value in `x`, as views. `dim` counts from the start."""
    half = x.shape[dim] // 2
    if gate == "even":
        first, second = x.unflatten(dim, (half, 2)).unbind(dim + 1)
    else:
        first, second = x.split_with_sizes((half, half), dim)
    return (second, first) if gate == "second" else (first, second)


def glu(
    x: Tensor,
    activation: str,
    dim: int = -1,
    gate: str = "second",
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    Checks("glu").packed(x, dim, gate)
    return act_mul(*halves(x, dim % x.dim(), gate), activation, limit, offset)


def geglu(x: Tensor, dim: int = -1, approximate: str = "none", gate: str = "second") -> Tensor:
    Checks("geglu").approximation(approximate)
    return glu(x, GELUS[approximate], dim, gate)


def swiglu(x: Tensor, dim: int = -1, gate: str = "second") -> Tensor:
    return glu(x, "silu", dim, gate)


def welsch_loss(
    input: Tensor, target: Tensor, beta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    checks = Checks("welsch_loss")
    checks.welsch(beta, reduction)
    both = checks.combine("input", input, "target", target)

    dtype = widened(both.exact)
    z = _clamp((input.to(dtype) - target.to(dtype)) / beta, -_SATURATION, _SATURATION)
    loss = -torch.expm1(-z * z)
    if reduction != "none":
        loss = loss.mean() if reduction == "mean" else loss.sum()
    return loss.to(both.promoted)


def gelu_sum(x: Tensor, dim: int = 0, keepdim: bool = False, approximate: str = "none") -> Tensor:
    checks = Checks("gelu_sum")
    checks.approximation(approximate)
    checks.summed(x, dim)
    return ACTIVATIONS[GELUS[approximate]](x.to(widened(x.dtype))).sum(dim, keepdim).to(x.dtype)


def broadcast_mask(x: Tensor, mask: Tensor, src: int = 0) -> Tensor:
    Checks("broadcast_mask").masked(x, mask, src)
    return x.clone() if holds(x.shape[0] == 0) else torch.where(mask, x[src], x)


def linear_glu(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gate: str = "second"
) -> Tensor:
    Checks("linear_glu").packed_layer(x, weight, bias, gate)
    return glu(F.linear(x, weight, bias), activation, -1, gate)


def linear_act_mul(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    gate_bias: Tensor | None,
    value_bias: Tensor | None,
    activation: str,
) -> Tensor:
    Checks("linear_act_mul").separate_layers(x, gate_weight, value_weight, gate_bias, value_bias)
    gate, value = F.linear(x, gate_weight, gate_bias), F.linear(x, value_weight, value_bias)
    return act_mul(gate, value, activation)


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    out_weight: Tensor,
    activation: str,
    gate_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    out_bias: Tensor | None = None,
) -> Tensor:
    product = linear_act_mul(x, gate_weight, value_weight, gate_bias, value_bias, activation)
    Checks("gated_mlp").layer("out_", x, product.shape[-1], out_weight, out_bias)
    return F.linear(product, out_weight, out_bias)
