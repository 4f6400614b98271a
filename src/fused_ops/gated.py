"""Gated activations: `act(gate) * (value + offset)` in one pass over memory."""

# mypy: no-warn-return-any

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch import binary
from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.formulas import ACTIVATIONS, GATE_PARTS, GELUS, gated_product, halves
from fused_ops._dispatch.layout import dense_strides, empty_like, is_known_true, same_shape
from fused_ops._dispatch.operator import Call, Gradients, Named, Operator, anywhere_like
from fused_ops._dispatch.recording import recorder
from fused_ops._dispatch.registration import register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule


def geglu(x: Tensor, dim: int = -1, approximate: str = "none", gate: str = "second") -> Tensor:
    """GELU of one half of `x`, times the other half.

    By default this is `a, g = x.chunk(2, -1); a * F.gelu(g)`.

    Args:
        x: A floating-point tensor whose size along `dim` is even.
        dim: The dimension to halve.
        approximate: "none" for the exact GELU or "tanh", as in `F.gelu`.
        gate: The part that is activated: the "second" half, the "first", or the "even" positions.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.geglu(x, dim, approximate, gate)
    return _geglu(x, dim, approximate, gate)


def swiglu(x: Tensor, dim: int = -1, gate: str = "second") -> Tensor:
    """SiLU of one half of `x`, times the other half. The arguments are those of `geglu`."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.swiglu(x, dim, gate)
    return _swiglu(x, dim, gate)


def glu(
    x: Tensor,
    activation: str,
    dim: int = -1,
    gate: str = "second",
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """`act_mul` of the two halves of `x`, which `dim` and `gate` choose as in `geglu`."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.glu(x, activation, dim, gate, limit, offset)
    return _glu(x, activation, dim, gate, limit, offset)


def act_mul(
    gate: Tensor, value: Tensor, activation: str, limit: float | None = None, offset: float = 0.0
) -> Tensor:
    """`activation(gate) * (value + offset)`.

    Args:
        gate: The tensor that is activated.
        value: A tensor that broadcasts with `gate`.
        activation: "gelu", "gelu_tanh", "silu", "quick_gelu", "relu", "relu2" or "sigmoid".
        limit: If given, `gate` is first clamped to at most `limit`, and `value` to ±`limit`.
        offset: Added to `value`, after the clamp.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.act_mul(gate, value, activation, limit, offset)
    return _act_mul(gate, value, activation, limit, offset)


def check_gate(checks: Checks, activation: str, limit: float | None, offset: float) -> None:
    checks.choice("activation", activation, ACTIVATIONS)
    if limit is not None and not limit > 0:
        checks.fail(f"limit must be positive or None, but got {limit:g}")
    if not math.isfinite(offset):
        checks.fail(f"offset must be finite, but got {offset:g}")


def _eager_glu(activation: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def eager(x: Tensor, *_: object) -> Tensor:
        value, gate = x.chunk(2, -1)
        return value * activation(gate)

    return eager


GluOptions = tuple[str, int, str, float | None, float]


class _Glu(Operator):
    """Also the base of its short forms, whose options `as_glu` spells out."""

    samples: tuple[Sample, ...] = (
        Sample("glu", "glu", options={"activation": "relu"}, eager=_eager_glu(F.relu)),
        Sample(
            "glu_even",
            "glu",
            options={"activation": "quick_gelu", "gate": "even", "limit": 1.5, "offset": 1.0},
        ),
    )

    def as_glu(self, *options: Any, **kwargs: Any) -> GluOptions:
        return options

    def check(self, x: Tensor, *options: Any) -> None:
        activation, dim, gate, limit, offset = self.as_glu(*options)
        check_gate(self.checks, activation, limit, offset)
        self.checks.choice("gate", gate, GATE_PARTS)
        self.checks.floating("x", x)
        self.checks.has_dimensions("x", x)
        self.checks.index("dim", dim, x.dim())
        if is_known_true(x.shape[dim] % 2 != 0):
            self.checks.fail(f"x must have an even size along dim {dim}, but got {x.shape[dim]}")

    def fake(self, x: Tensor, *options: Any) -> Tensor:
        _, dim, *_ = self.as_glu(*options)
        shape = list(x.shape)
        shape[dim] //= 2
        return x.new_empty_strided(shape, dense_strides(shape, (shape, x.stride())))

    def reference(self, x: Tensor, *options: Any) -> Tensor:
        activation, dim, gate, limit, offset = self.as_glu(*options)
        return gated_product(*halves(x, dim % x.dim(), gate), activation, limit, offset)

    def backward(self, needs: Named, grad: Tensor, x: Tensor, *options: Any) -> Gradients:
        return {"x": _glu_backward(grad, x, *self.as_glu(*options))}

    def batched(self, in_dims: Named, x: Tensor, *options: Any) -> Tensor:
        activation, dim, gate, limit, offset = self.as_glu(*options)
        return glu(x.movedim(in_dims.x, 0), activation, dim + (dim >= 0), gate, limit, offset)

    def sharding(self, x: Tensor, *options: Any) -> Rule:
        # Gate and value lie on different ranks, so a shard of the packed dimension is gathered.
        _, dim, *_ = self.as_glu(*options)
        labels = [None if d == dim % x.dim() else d for d in range(x.dim())]
        return Rule({"x": labels}, [labels])


class _Geglu(_Glu):
    samples = (
        Sample("geglu", "geglu", eager=_eager_glu(F.gelu)),
        Sample(
            "geglu_tanh_dim0", "geglu", options={"dim": 0, "approximate": "tanh", "gate": "first"}
        ),
    )

    def as_glu(self, dim: int, approximate: str, gate: str) -> GluOptions:
        self.checks.choice("approximate", approximate, GELUS)
        return GELUS[approximate], dim, gate, None, 0.0


class _Swiglu(_Glu):
    samples = (Sample("swiglu", "swiglu", eager=_eager_glu(F.silu)),)

    def as_glu(self, dim: int, gate: str) -> GluOptions:
        return "silu", dim, gate, None, 0.0


class _ActMul(Operator):
    samples = (
        Sample(
            "act_mul",
            "act_mul",
            ("gate", "value"),
            {"activation": "gelu"},
            eager=lambda gate, value, activation: F.gelu(gate) * value,
        ),
        Sample(
            "act_mul_clamped",
            "act_mul",
            ("gate", "value"),
            {"activation": "silu", "limit": 1.5, "offset": 0.5},
        ),
    )

    def check(
        self, gate: Tensor, value: Tensor, activation: str, limit: float | None, offset: float
    ) -> None:
        check_gate(self.checks, activation, limit, offset)
        self.checks.broadcast("gate", gate, "value", value)

    def fake(self, gate: Tensor, value: Tensor, *_: Any) -> Tensor:
        return binary.empty_result(gate, value, binary.combined(gate, value).promoted)

    def reference(
        self, gate: Tensor, value: Tensor, activation: str, limit: float | None, offset: float
    ) -> Tensor:
        return gated_product(gate, value, activation, limit, offset)

    def around_recording(self, record: Call) -> Call:
        """Unclamped, the value's gradient takes only a shape and a dtype from the value."""
        record_gate_alone = recorder(_ActMulOfFrozenGate(self.full_name))

        def choose(gate: Tensor, value: Tensor, activation: str, limit: Any, offset: float) -> Any:
            needs_value = gate.requires_grad or limit is not None or gate.dtype != value.dtype
            if (
                needs_value
                or not same_shape(gate.shape, value.shape)
                or gate.device != value.device
            ):
                return record(gate, value, activation, limit, offset)
            return record_gate_alone(gate, value, activation, limit, offset)

        return choose

    def backward(
        self, needs: Named, grad: Tensor, gate: Tensor, value: Tensor | None, *options: Any
    ) -> Gradients:
        value = gate if value is None else value
        gate, value = binary.for_backward(gate, value, needs.gate, needs.value)
        grads = _act_mul_backward(grad, gate, value, *options, needs.gate, needs.value)
        return {"gate": grads[0], "value": grads[1]}

    def differentiable_backward(
        self, needs: Named, grad: Tensor, gate: Tensor, value: Tensor | None, *options: Any
    ) -> Gradients:
        value = anywhere_like(gate) if value is None else value
        return super().differentiable_backward(needs, grad, gate, value, *options)

    def batched(self, in_dims: Named, gate: Tensor, value: Tensor, *options: Any) -> Tensor:
        gate, value, dtype = binary.batch_first(gate, in_dims.gate, value, in_dims.value)
        return act_mul(gate, value, *options).to(dtype)

    def sharding(self, gate: Tensor, value: Tensor, *_: Any) -> Rule:
        return binary.sharding(gate=gate, value=value)


class _ActMulOfFrozenGate(_ActMul):
    def saves(self, needs: Named) -> tuple[str, ...]:
        return ("gate",)


def _act_mul_backward_fake(
    grad: Tensor,
    gate: Tensor,
    value: Tensor,
    activation: str,
    limit: float | None,
    offset: float,
    needs_gate: bool,
    needs_value: bool,
) -> tuple[Tensor, ...]:
    dtype = binary.combined(gate, value).exact
    return tuple(binary.empty_gradient(gate, value, dtype, n) for n in (needs_gate, needs_value))


_geglu = register(_Geglu("geglu"))
_swiglu = register(_Swiglu("swiglu"))
_glu = register(_Glu("glu"))
_act_mul = register(_ActMul("act_mul"))
_glu_backward = register_private("_glu_backward", lambda grad, x, *_: empty_like(x))
_act_mul_backward = register_private("_act_mul_backward", _act_mul_backward_fake)
