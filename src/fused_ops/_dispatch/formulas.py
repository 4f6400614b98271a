"""The pieces of plain PyTorch that several operators' references share."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.binary import combined
from fused_ops._dispatch.checks import widened

# Beyond this, every activation is exactly 0 or exactly linear, even in float64.
SATURATION = 800.0


class _Style(threading.local):
    is_portable = False


_style = _Style()


@contextlib.contextmanager
def portably() -> Iterator[None]:
    """Formulas use the common operations that eager code has, and are only as precise as those."""
    before, _style.is_portable = _style.is_portable, True
    try:
        yield
    finally:
        _style.is_portable = before


def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`, for x <= 0."""
    if not _style.is_portable:
        return torch.expm1(x)
    half = torch.tanh(x / 2)
    return 2 * half / (1 - half)


def _rounded(number: float, dtype: torch.dtype) -> float:
    return number if abs(number) <= torch.finfo(dtype).max else math.copysign(math.inf, number)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Its derivative is 1 at the bounds, where that of `torch.clamp` depends on the release."""
    return torch.where(x > high, high, torch.where(x < low, low, x))


Activation = Callable[[Tensor], Tensor]


def _self_gated(cdf: Activation, common: Activation) -> Activation:
    def activation(g: Tensor) -> Tensor:
        if _style.is_portable:
            return common(g)
        bounded = clamp(g, -SATURATION, SATURATION)  # Keeps inf * 0 out, of derivatives too.
        return torch.where(g > SATURATION, g, bounded * cdf(bounded))

    return activation


def _tanh_cdf(g: Tensor) -> Tensor:
    return torch.sigmoid(math.sqrt(8 / math.pi) * (g + 0.044715 * g * g * g))


def _quick_cdf(g: Tensor) -> Tensor:
    return torch.sigmoid(1.702 * g)


ACTIVATIONS: dict[str, Activation] = {
    "gelu": _self_gated(lambda g: torch.erfc(-g * math.sqrt(0.5)) / 2, F.gelu),
    "gelu_tanh": _self_gated(_tanh_cdf, lambda g: F.gelu(g, approximate="tanh")),
    "silu": _self_gated(torch.sigmoid, F.silu),
    "quick_gelu": _self_gated(_quick_cdf, lambda g: g * _quick_cdf(g)),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "relu2": lambda g: torch.relu(g) * torch.relu(g),
}

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
GATE_PARTS = ("second", "first", "even")


def gated_product(
    gate: Tensor, value: Tensor, activation: str, limit: float | None = None, offset: float = 0.0
) -> Tensor:
    both = combined(gate, value)
    dtype = widened(both.exact)
    gate, value = gate.to(dtype), value.to(dtype)
    if limit is not None:
        limit = _rounded(limit, dtype)
        gate, value = clamp(gate, -math.inf, limit), clamp(value, -limit, limit)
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


def stacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` where x is a stack of matrices, and the weight and the bias may be stacks too."""
    result = x @ weight.transpose(-2, -1)  # The older ONNX exporter lacks `mT`.
    return result if bias is None else result + bias.unsqueeze(-2)
