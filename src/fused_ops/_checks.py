"""Argument checks for fake tensors and the references. csrc/ops raises the same errors."""

import math
from collections.abc import Collection
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from fused_ops._layout import holds

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_GATE_PARTS = ("second", "first", "even")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic."""
    return torch.promote_types(dtype, torch.float32)


class Combined(NamedTuple):
    """What two floating-point tensors broadcast and promote to."""

    shape: torch.Size
    device: torch.device
    exact: torch.dtype  # Holds the values of both.
    promoted: torch.dtype  # PyTorch's result type, in which a 0-dim tensor has no say.


class Checks:
    """Knows the operator's name, for its messages."""

    def __init__(self, op: str) -> None:
        self.op = op

    def fail(self, message: str, error: type[Exception] = ValueError) -> NoReturn:
        raise error(f"fused_ops.{self.op}: {message}")

    def choice(self, name: str, value: str, choices: Collection[str]) -> None:
        if value not in choices:
            listed = ", ".join(f"'{choice}'" for choice in choices)
            self.fail(f"{name} must be one of {listed}, but got '{value}'")

    def index(self, name: str, index: int, count: int) -> None:
        if holds(index < -count) or holds(index >= count):
            self.fail(f"{name} must be in [{-count}, {count - 1}], but got {index}", IndexError)

    def dense(self, name: str, tensor: Tensor) -> None:
        if tensor.layout != torch.strided:
            self.fail(f"{name} must have layout torch.strided, but got {tensor.layout}")

    def floating(self, name: str, tensor: Tensor) -> None:
        self.dense(name, tensor)
        if tensor.dtype not in FLOAT_DTYPES:
            self.fail(
                f"{name} must be float16, bfloat16, float32 or float64, but got {tensor.dtype}"
            )

    def has_dimensions(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() == 0:
            self.fail(f"{name} must have at least one dimension, but got a scalar")

    def clamp(self, limit: float | None, offset: float) -> None:
        if limit is not None and not limit > 0:
            self.fail(f"limit must be positive or None, but got {limit:g}")
        if not math.isfinite(offset):
            self.fail(f"offset must be finite, but got {offset:g}")

    def packed(self, x: Tensor, dim: int, gate: str) -> None:
        self.choice("gate", gate, _GATE_PARTS)
        self.floating("x", x)
        self.has_dimensions("x", x)
        self.index("dim", dim, x.dim())
        if holds(x.shape[dim] % 2 != 0):
            self.fail(f"x must have an even size along dim {dim}, but got {x.shape[dim]}")

    def like_x(self, name: str, tensor: Tensor, x: Tensor) -> None:
        self.dense(name, tensor)
        if tensor.dtype != x.dtype:
            self.fail(f"{name} must be {x.dtype} like x, but got {tensor.dtype}")
        if tensor.device != x.device:
            self.fail(f"{name} must be on {x.device} like x, but got {tensor.device}")

    def layer(
        self, prefix: str, x: Tensor, inputs: int, weight: Tensor, bias: Tensor | None
    ) -> int:
        """Checks an `nn.Linear`'s parameters, and returns its number of outputs."""
        self.like_x(f"{prefix}weight", weight, x)
        if weight.dim() != 2 or holds(weight.shape[1] != inputs):
            shapes = f"[out_features, {inputs}], but got {list(weight.shape)}"
            self.fail(f"{prefix}weight must have shape {shapes}")
        outputs = weight.shape[0]
        if bias is not None:
            self.like_x(f"{prefix}bias", bias, x)
            if bias.dim() != 1 or holds(bias.shape[0] != outputs):
                self.fail(f"{prefix}bias must have shape [{outputs}], but got {list(bias.shape)}")
        return outputs

    def packed_layer(self, x: Tensor, weight: Tensor, bias: Tensor | None, gate: str) -> int:
        """Returns the width of the gate."""
        self.floating("x", x)
        self.has_dimensions("x", x)
        self.choice("gate", gate, _GATE_PARTS)
        outputs = self.layer("", x, x.shape[-1], weight, bias)
        if holds(outputs % 2 != 0):
            self.fail(f"weight must have an even number of rows, but got {outputs}")
        return outputs // 2

    def separate_layers(
        self,
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        gate_bias: Tensor | None,
        value_bias: Tensor | None,
    ) -> int:
        """Returns the width of the gate."""
        self.floating("x", x)
        self.has_dimensions("x", x)
        width = self.layer("gate_", x, x.shape[-1], gate_weight, gate_bias)
        if holds(self.layer("value_", x, x.shape[-1], value_weight, value_bias) != width):
            wanted, got = list(gate_weight.shape), list(value_weight.shape)
            self.fail(f"value_weight must have shape {wanted} like gate_weight, but got {got}")
        return width

    def welsch(self, beta: float, reduction: str) -> None:
        if not 1e-18 <= beta <= 1e18:
            self.fail(f"beta must be in [1e-18, 1e18], but got {beta:g}")
        self.choice("reduction", reduction, ("none", "mean", "sum"))

    def approximation(self, approximate: str) -> None:
        self.choice("approximate", approximate, ("none", "tanh"))

    def summed(self, x: Tensor, dim: int) -> None:
        self.floating("x", x)
        self.index("dim", dim, max(x.dim(), 1))

    def boolean(self, mask: Tensor) -> None:
        self.dense("mask", mask)
        if mask.dtype != torch.bool:
            self.fail(f"mask must be torch.bool, but got {mask.dtype}. Pass mask.bool()")

    def masked(self, x: Tensor, mask: Tensor, src: int) -> None:
        self.dense("x", x)
        self.has_dimensions("x", x)
        self.boolean(mask)
        if mask.device != x.device:
            devices = f"on {x.device} like x, but got {mask.device}"
            self.fail(f"mask must be {devices}. Pass mask.to(x.device)")
        sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
        if mask.dim() >= x.dim() or any(holds(m != n) and holds(m != 1) for m, n in sizes):
            shapes = f"shape {list(x.shape[1:])}, but got {list(mask.shape)}"
            self.fail(f"mask must broadcast to one row of x, {shapes}")
        if not holds(x.shape[0] == 0):
            self.index("src", src, x.shape[0])

    def combine(self, first_name: str, first: Tensor, second_name: str, second: Tensor) -> Combined:
        self.floating(first_name, first)
        self.floating(second_name, second)
        both = f"{first_name} and {second_name}"
        devices = [t.device for t in (first, second) if t.dim() > 0 or t.device.type != "cpu"]
        if len(set(devices)) > 1:
            self.fail(f"{both} must be on one device, but got {first.device} and {second.device}")
        for a, b in zip(reversed(first.shape), reversed(second.shape), strict=False):
            if holds(a != b) and holds(a != 1) and holds(b != 1):
                shapes = f"{list(first.shape)} and {list(second.shape)}"
                self.fail(f"{both} must broadcast together, but got shapes {shapes}")
        exact = torch.promote_types(first.dtype, second.dtype)
        sized = [t.dtype for t in (first, second) if t.dim() > 0]
        return Combined(
            torch.broadcast_shapes(first.shape, second.shape),
            devices[0] if devices else first.device,
            exact,
            sized[0] if len(sized) == 1 else exact,
        )
