"""Gated activations: `act(gate) * (value + offset)` in one pass over memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops import _binary, reference
from fused_ops._checks import Checks
from fused_ops._layout import dense_strides, empty_like
from fused_ops._registration import BatchDims, Gradients, Operator, register, register_private


def geglu(x: Tensor, dim: int = -1, approximate: str = "none", gate: str = "second") -> Tensor:
    """GELU of one half of `x`, times the other half.

    By default this is `a, g = x.chunk(2, -1); a * F.gelu(g)`.

    Args:
        x: A floating-point tensor whose size along `dim` is even.
        dim: The dimension to halve.
        approximate: "none" for the exact GELU or "tanh", as in `F.gelu`.
        gate: The part that is activated: the "second" half, the "first", or the "even" positions.
    """
    result: Tensor = torch.ops.fused_ops.geglu(x, dim, approximate, gate)
    return result


def swiglu(x: Tensor, dim: int = -1, gate: str = "second") -> Tensor:
    """SiLU of one half of `x`, times the other half. The arguments are those of `geglu`."""
    result: Tensor = torch.ops.fused_ops.swiglu(x, dim, gate)
    return result


def glu(
    x: Tensor,
    activation: str,
    dim: int = -1,
    gate: str = "second",
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """`act_mul` of the two halves of `x`, which `dim` and `gate` choose as in `geglu`."""
    result: Tensor = torch.ops.fused_ops.glu(x, activation, dim, gate, limit, offset)
    return result


def act_mul(
    gate: Tensor, value: Tensor, activation: str, limit: float | None = None, offset: float = 0.0
) -> Tensor:
    """`activation(gate) * (value + offset)`.

    Args:
        gate: The tensor that is activated.
        value: A tensor that broadcasts with `gate`.
        activation: "gelu", "gelu_tanh", "silu", "quick_gelu", "relu" or "sigmoid".
        limit: If given, `gate` is first clamped to at most `limit`, and `value` to ±`limit`.
        offset: Added to `value`, after the clamp.
    """
    result: Tensor = torch.ops.fused_ops.act_mul(gate, value, activation, limit, offset)
    return result


GluOptions = tuple[str, int, str, float | None, float]


def _register_packed(name: str, as_glu: Callable[..., GluOptions]) -> None:
    """Registers a form of `glu`. `as_glu` turns its options into those of `glu`."""
    checks = Checks(name)

    def fake(x: Tensor, *options: Any) -> Tensor:
        activation, dim, gate, limit, offset = as_glu(*options)
        checks.choice("activation", activation, reference.ACTIVATIONS)
        checks.clamp(limit, offset)
        checks.packed(x, dim, gate)
        shape = list(x.shape)
        shape[dim] //= 2
        return x.new_empty_strided(shape, dense_strides(shape, (shape, x.stride())))

    def backward(needs: Sequence[bool], grad: Tensor, x: Tensor, *options: Any) -> Gradients:
        return [torch.ops.fused_ops._glu_backward.default(grad, x, *as_glu(*options))]

    def batched(in_dims: Sequence[int], x: Tensor, *options: Any) -> Tensor:
        activation, dim, gate, limit, offset = as_glu(*options)
        x = x.movedim(in_dims[0], 0)
        return glu(x, activation, dim + (dim >= 0), gate, limit, offset)

    register(Operator(name, fake, getattr(reference, name), backward, batched))


def _geglu_options(dim: int, approximate: str, gate: str) -> GluOptions:
    Checks("geglu").approximation(approximate)
    return reference.GELUS[approximate], dim, gate, None, 0.0


def _act_mul_fake(
    gate: Tensor, value: Tensor, activation: str, limit: float | None, offset: float
) -> Tensor:
    checks = Checks("act_mul")
    checks.choice("activation", activation, reference.ACTIVATIONS)
    checks.clamp(limit, offset)
    both = checks.combine("gate", gate, "value", value)
    return _binary.empty_result(gate, value, both, both.promoted)


def _act_mul_backward_fake(grad: Tensor, gate: Tensor, value: Tensor, *options: Any) -> Gradients:
    both = Checks("_act_mul_backward").combine("gate", gate, "value", value)
    return tuple(_binary.empty_gradient(gate, value, both, both.exact, n) for n in options[-2:])


def _act_mul_batched(in_dims: BatchDims, gate: Tensor, value: Tensor, *options: Any) -> Tensor:
    gate, value, dtype = _binary.batch_first(in_dims, gate, value)
    return act_mul(gate, value, *options).to(dtype)


_register_packed("geglu", _geglu_options)
_register_packed("swiglu", lambda dim, gate: ("silu", dim, gate, None, 0.0))
_register_packed("glu", lambda *options: options)
_act_mul_backward = _binary.backward_by(torch.ops.fused_ops._act_mul_backward.default)
register(Operator("act_mul", _act_mul_fake, reference.act_mul, _act_mul_backward, _act_mul_batched))
register_private("_glu_backward", lambda grad, x, *options: empty_like(x))
register_private("_act_mul_backward", _act_mul_backward_fake)
