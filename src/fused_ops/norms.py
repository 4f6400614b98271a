"""RMS and layer norms, over the last dimension."""

# mypy: no-warn-return-any

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch import binary
from fused_ops._dispatch.checks import Checks, widened
from fused_ops._dispatch.layout import empty_like
from fused_ops._dispatch.operator import Gradients, Named, RowOperator, differentiate
from fused_ops._dispatch.recording import recorder
from fused_ops._dispatch.registration import quick_overload, register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._runtime import torch_private as private

BothGrads = tuple[Tensor | None, Tensor | None]


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x * rsqrt(mean(x²) + eps) * (offset + weight)`, over the last dimension.

    Args:
        x: The input.
        weight: A vector of any floating dtype. With None, nothing is multiplied.
        eps: Added to the mean square.
        offset: Added to the weight, before any rounding. Gemma has 1.
        dtype: The result's, by default that of `x`.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.rms_norm(x, weight, eps, offset, dtype)
    return _rms_norm(x, weight, eps, offset, dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of `x + residual`, then that sum, which is all that it saves of the two."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.add_rms_norm(x, residual, weight, eps, offset)
    return _add_rms_norm(x, residual, weight, eps, offset)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) * rsqrt(variance(x) + eps) * weight + bias`, over the last dimension.

    The parameters are vectors of any floating dtype, or None. The result has the dtype of `x`.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.layer_norm(x, weight, bias, eps)
    return _layer_norm(x, weight, bias, eps)


def check_options(checks: Checks, eps: float, offset: float = 0.0) -> None:
    if not 0 <= eps < math.inf:
        checks.fail(f"eps must be finite and not negative, but got {eps:g}")
    if not math.isfinite(offset):
        checks.fail(f"offset must be finite, but got {offset:g}")


def check_parameters(checks: Checks, x: Tensor, features: int, **given: Tensor | None) -> None:
    for name, vector in given.items():
        if vector is not None:
            checks.floating(name, vector)
            checks.same_device(name, vector, "x", x)
            checks.shape(name, vector, [features])


def scaled(
    normalized: Tensor, weight: Tensor | None, bias: Tensor | None = None, offset: float = 0.0
) -> Tensor:
    if weight is not None:
        weight = weight.to(normalized.dtype)
        normalized = normalized * (weight + offset if offset else weight)
    return normalized if bias is None else normalized + bias.to(normalized.dtype)


def over_rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def centred(x: Tensor) -> Tensor:
    for _ in range(2):  # The second mean is the first one's rounding error.
        x = x - x.mean(-1, keepdim=True)
    return x


def layer_formula(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return scaled(over_rms(centred(x.to(widened(x.dtype))), eps), weight, bias).to(x.dtype)


def rms_formula(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype | None = None
) -> Tensor:
    arithmetic = widened(torch.promote_types(x.dtype, dtype or x.dtype))
    return scaled(over_rms(x.to(arithmetic), eps), weight, None, offset).to(dtype or x.dtype)


def through_norm_of_sum(
    formula: Any, needs: Named, grads: BothGrads, sum: Tensor, **arguments: Any
) -> tuple[Any, dict[str, Tensor]]:
    """The whole gradient of the saved sum, and those of the norm's other arguments."""
    norm_grad, total = grads
    if norm_grad is None:
        return total, {}
    found = differentiate(formula, Named(sum=True, **vars(needs)), norm_grad, sum=sum, **arguments)
    return found["sum"] if total is None else found["sum"] + total, found


def _aligned(vector: Tensor | None, dim: int | None, rank: int) -> Tensor | None:
    return None if vector is None else binary.align_batch(vector, dim, rank)


@dataclass(frozen=True)
class NormSample(Sample):
    def companions(self, x: Tensor) -> list[Tensor]:
        def make(name: str) -> Tensor:
            return torch.randn_like(x) if name == "residual" else x.new_empty(x.shape[-1]).normal_()

        return [make(name) for name in self.tensors[1:]]


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * over_rms(x.float(), 1e-6).to(x.dtype)


class _RmsNorm(RowOperator):
    samples = (
        NormSample("rms_norm", "rms_norm", ("x", "weight"), sums=True, eager=eager_rms_norm),
        NormSample("rms_norm_alone", "rms_norm", options={"eps": 0.25}, sums=True),
    )

    def check(
        self, x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype | None
    ) -> None:
        self.checks.rows("x", x)
        if dtype is not None:
            self.checks.floating_dtype("dtype", dtype)
        check_options(self.checks, eps, offset)
        check_parameters(self.checks, x, x.shape[-1], weight=weight)

    def fake(self, x: Tensor, *others: Any) -> Tensor:
        return empty_like(x, dtype=others[-1])

    def reference(
        self, x: Tensor, weight: Tensor | None, eps: float, offset: float, dtype: torch.dtype | None
    ) -> Tensor:
        return rms_formula(x, weight, eps, offset, dtype)

    def backward(
        self,
        needs: Named,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        offset: float,
        dtype: torch.dtype | None,
    ) -> Gradients:
        grads = _backward(
            grad, None, x, weight, None, eps, offset, False, needs.x, needs.weight, False
        )
        return {"x": grads[0], "weight": grads[1]}

    def saving_copy(self, x: Tensor, *others: Any) -> Tensor:
        if private.has_tangent((x, others[0])):
            return _rms_norm(x.clone(), *others)
        return _record_saving_copy(x, *others)

    def batched(
        self,
        in_dims: Named,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        offset: float,
        dtype: torch.dtype | None,
    ) -> Tensor:
        rank = x.dim() - (in_dims.x is not None)
        x = binary.align_batch(x, in_dims.x, rank)
        if in_dims.weight is None:
            return rms_norm(x, weight, eps, offset, dtype)
        return rms_formula(x, _aligned(weight, in_dims.weight, rank), eps, offset, dtype)


class _RmsNormSavingCopy(_RmsNorm):
    """The kernel writes what the backward needs of `x`, so that the caller may overwrite `x`."""

    intermediates = ("copy",)

    def training(self, needs: Named, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        return _rms_norm_and_copy(x, *others[:-1])

    def saves(self, needs: Named) -> tuple[str, ...]:
        return "weight", "copy"

    def backward(self, needs: Named, grad: Tensor, x: Any, *others: Any) -> Gradients:
        return super().backward(needs, grad, others[-1], *others[:-1])

    def differentiable_backward(self, needs: Named, grad: Any, x: None, *others: Any) -> Gradients:
        found = super().differentiable_backward(needs, grad[0], others[-1], *others[:-1])
        return {**found, "x": found["x"] + grad[1]} if needs.x and grad[1] is not None else found


class _AddRmsNorm(RowOperator):
    saved_results = ("sum",)
    takes_missing_grads = True
    samples = (
        NormSample(
            "add_rms_norm",
            "add_rms_norm",
            ("x", "residual", "weight"),
            sums=True,
            eager=lambda x, residual, weight: eager_rms_norm(x + residual, weight),
        ),
    )

    def check(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float
    ) -> None:
        self.checks.rows("x", x)
        self.checks.rows("residual", residual)
        self.checks.same_device("residual", residual, "x", x)
        self.checks.broadcast("x", x, "residual", residual)
        check_options(self.checks, eps, offset)
        check_parameters(self.checks, x, binary.combined(x, residual).shape[-1], weight=weight)

    def fake(self, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        residual = others[0]
        dtype = binary.combined(x, residual).promoted
        return binary.empty_result(x, residual, dtype), binary.empty_result(x, residual, dtype)

    def reference(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        sum = x + residual
        return rms_formula(sum, weight, eps, offset), sum

    def saves(self, needs: Named) -> tuple[str, ...]:
        return "weight", "sum"

    def backward(
        self,
        needs: Named,
        grad: tuple[Tensor | None, Tensor | None],
        x: None,
        residual: None,
        weight: Tensor | None,
        eps: float,
        offset: float,
        sum: Tensor,
    ) -> Gradients:
        if grad[0] is None:
            return {"x": grad[1], "residual": grad[1]}
        needs_sum = needs.x or needs.residual
        grads = _backward(
            *grad, sum, weight, None, eps, offset, False, needs_sum, needs.weight, False
        )
        return {"x": grads[0], "residual": grads[0], "weight": grads[1]}

    def differentiable_backward(
        self,
        needs: Named,
        grad: tuple[Tensor | None, Tensor | None],
        x: None,
        residual: None,
        weight: Tensor | None,
        eps: float,
        offset: float,
        sum: Tensor,
    ) -> Gradients:
        total, found = through_norm_of_sum(
            rms_formula, needs, grad, sum, weight=weight, eps=eps, offset=offset
        )
        return {**found, "x": total, "residual": total}

    def batched(
        self,
        in_dims: Named,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        eps: float,
        offset: float,
    ) -> tuple[Tensor, Tensor]:
        rank = max(
            x.dim() - (in_dims.x is not None), residual.dim() - (in_dims.residual is not None)
        )
        x, residual, _ = binary.batch_first(x, in_dims.x, residual, in_dims.residual)
        if in_dims.weight is None:
            return add_rms_norm(x, residual, weight, eps, offset)
        norm, sum = self.reference(x, residual, _aligned(weight, in_dims.weight, rank), eps, offset)
        return norm, sum.expand_as(norm)


class _LayerNorm(RowOperator):
    samples = (
        NormSample(
            "layer_norm",
            "layer_norm",
            ("x", "weight", "bias"),
            sums=True,
            eager=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        ),
    )

    def check(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
        self.checks.rows("x", x)
        check_options(self.checks, eps)
        check_parameters(self.checks, x, x.shape[-1], weight=weight, bias=bias)

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        return layer_formula(x, weight, bias, eps)

    def backward(
        self,
        needs: Named,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> Gradients:
        grads = _backward(
            grad, None, x, weight, bias, eps, 0.0, True, needs.x, needs.weight, needs.bias
        )
        return {"x": grads[0], "weight": grads[1], "bias": grads[2]}

    def batched(
        self, in_dims: Named, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        rank = x.dim() - (in_dims.x is not None)
        x = binary.align_batch(x, in_dims.x, rank)
        weight, bias = _aligned(weight, in_dims.weight, rank), _aligned(bias, in_dims.bias, rank)
        has_one_set = in_dims.weight is None and in_dims.bias is None
        return (layer_norm if has_one_set else self.reference)(x, weight, bias, eps)


def _backward_fake(
    grad: Tensor,
    sum_grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    is_centred: bool,
    *needs: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_gradients(x, weight, bias, *needs)


def empty_gradients(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *needs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """As the kernels return them: one that is not needed has no elements."""
    needs_x, needs_weight, needs_bias = needs

    def of(vector: Tensor | None, needed: bool) -> Tensor:
        if vector is None:
            return x.new_empty(0, dtype=torch.float32)
        return vector.new_empty(vector.shape if needed else 0)

    x_grad = empty_like(x) if needs_x else x.new_empty(0)
    return x_grad, of(weight, needs_weight), of(bias, needs_bias)


register(_RmsNorm("rms_norm"))
# In a compiled graph, a jagged tensor would mistake the name without its overload for PyTorch's.
_rms_norm = quick_overload("rms_norm")
_add_rms_norm = register(_AddRmsNorm("add_rms_norm"))
_layer_norm = register(_LayerNorm("layer_norm"))
_backward = register_private("_norm_backward", _backward_fake)
_rms_norm_and_copy = register_private(
    "_rms_norm_training", lambda x, *_: (empty_like(x), empty_like(x))
)
_record_saving_copy = recorder(_RmsNormSavingCopy("rms_norm"))
