"""Norms whose scale and shift depend on the sample, as in diffusion transformers.

The layer norm of a sum is here too, since it runs on the same kernels.
"""

# mypy: no-warn-return-any

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch import binary
from fused_ops._dispatch.checks import Checks, widened
from fused_ops._dispatch.layout import empty_like
from fused_ops._dispatch.operator import Gradients, Named, RowOperator
from fused_ops._dispatch.registration import register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops.norms import (
    BothGrads,
    NormSample,
    centred,
    check_options,
    check_parameters,
    layer_formula,
    over_rms,
    through_norm_of_sum,
)

NORMS = ("rms", "layer")


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The `layer_norm` of `x + residual`, then that sum, which is all that it saves of the two."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.add_layer_norm(x, residual, weight, bias, eps)
    return _add_layer_norm(x, residual, weight, bias, eps)


def modulated_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    norm: str = "layer",
    eps: float = 1e-6,
    offset: float = 1.0,
) -> Tensor:
    """`norm(x) * (offset + scale) + shift`, with a norm over the last dimension.

    Args:
        x: The input. The result has its dtype and layout.
        scale: It broadcasts to `x`, and may have any floating dtype.
        shift: The same, or None.
        norm: "layer" or "rms". Neither has parameters.
        eps: Added to the variance, or to the mean square.
        offset: Added to the scale, before any rounding.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.modulated_norm(x, scale, shift, norm, eps, offset)
    return _modulated_norm(x, scale, shift, norm, eps, offset)


def add_modulated_norm(
    x: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    norm: str = "layer",
    eps: float = 1e-6,
    offset: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The `modulated_norm` of `residual + gate * x`, then that sum.

    `residual` and `gate` broadcast to `x`. Both results have the layout of `x`, and its dtype
    unless that of `residual` is wider.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.add_modulated_norm(
            x, residual, gate, scale, shift, norm, eps, offset
        )
    return _add_modulated_norm(x, residual, gate, scale, shift, norm, eps, offset)


def _check_modulators(checks: Checks, x: Tensor, **given: Tensor | None) -> None:
    for name, tensor in given.items():
        if tensor is not None:
            checks.floating(name, tensor)
            checks.same_device(name, tensor, "x", x)
            checks.broadcasts_to(name, tensor, x.shape)


def _check_residual(checks: Checks, x: Tensor, residual: Tensor) -> None:
    checks.rows("x", x)
    checks.rows("residual", residual)
    _check_modulators(checks, x, residual=residual)


def _modulated(
    x: Tensor, scale: Tensor, shift: Tensor | None, norm: str, eps: float, offset: float
) -> Tensor:
    wide = x.to(widened(x.dtype))
    result = over_rms(centred(wide) if norm == "layer" else wide, eps)
    result = result * (offset + scale.to(wide.dtype))
    return (result if shift is None else result + shift.to(wide.dtype)).to(x.dtype)


def _gated_sum(x: Tensor, residual: Tensor, gate: Tensor | None) -> Tensor:
    dtype = torch.promote_types(x.dtype, residual.dtype)
    wide = x.to(widened(dtype))
    return ((wide if gate is None else wide * gate.to(wide.dtype)) + residual).to(dtype)


def _empty_sum(x: Tensor, residual: Tensor) -> Tensor:
    return empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))


def _through_gate(needs: Named, total: Tensor, x: Tensor, gate: Tensor | None) -> Gradients:
    """In steps that have derivatives. Autograd sums the gate's gradient before it rounds that."""
    if gate is None:
        return {"x": total, "residual": total}
    wide = total.to(widened(total.dtype))
    return {"x": wide * gate, "residual": total, "gate": wide * x if needs.gate else None}


@dataclass(frozen=True)
class _ModulationSample(Sample):
    def companions(self, x: Tensor) -> list[Tensor]:
        """The gate and the scale are vectors, and the others have a row for each token."""
        is_full = (name in ("residual", "shift") for name in self.tensors[1:])
        return [torch.randn_like(x) if f else x.new_empty(x.shape[-1]).normal_() for f in is_full]


def _eager_modulated_norm(x: Tensor, scale: Tensor, shift: Tensor, _: str, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift


class _AddLayerNorm(RowOperator):
    saved_results = ("sum",)
    takes_missing_grads = True
    samples = (
        NormSample(
            "add_layer_norm",
            "add_layer_norm",
            ("x", "residual", "weight", "bias"),
            sums=True,
            eager=lambda x, residual, w, b: F.layer_norm(x + residual, w.shape, w, b),
        ),
    )

    def check(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> None:
        self.checks.rows("x", x)
        self.checks.rows("residual", residual)
        self.checks.same_device("residual", residual, "x", x)
        self.checks.broadcast("x", x, "residual", residual)
        check_options(self.checks, eps)
        features = binary.combined(x, residual).shape[-1]
        check_parameters(self.checks, x, features, weight=weight, bias=bias)

    def fake(self, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        result = binary.empty_result(x, others[0], binary.combined(x, others[0]).promoted)
        return result, empty_like(result)

    def reference(self, x: Tensor, residual: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        sum = x + residual
        return layer_formula(sum, *others), sum

    def saves(self, needs: Named) -> tuple[str, ...]:
        return "weight", "sum", *["bias"] * needs.bias

    def backward(
        self,
        needs: Named,
        grad: BothGrads,
        x: None,
        residual: None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        sum: Tensor,
    ) -> Gradients:
        if grad[0] is None:
            return {"x": grad[1], "residual": grad[1]}
        options = "layer", eps, float(weight is None)
        wanted = needs.x or needs.residual, False, False, needs.weight, needs.bias
        total, _, _, *found = _backward(*grad, sum, None, None, weight, bias, *options, *wanted)
        return {"x": total, "residual": total, "weight": found[0], "bias": found[1]}

    def differentiable_backward(self, needs: Named, grad: BothGrads, *args: Any) -> Gradients:
        _, _, weight, bias, eps, sum = args
        total, found = through_norm_of_sum(
            layer_formula, needs, grad, sum, weight=weight, bias=bias, eps=eps
        )
        return {**found, "x": total, "residual": total}


class _ModulatedNorm(RowOperator):
    samples = (
        _ModulationSample(
            "modulated_norm",
            "modulated_norm",
            ("x", "scale", "shift"),
            {"eps": 0.01},
            sums=True,
            eager=_eager_modulated_norm,
        ),
    )

    def check(
        self, x: Tensor, scale: Tensor, shift: Tensor | None, norm: str, eps: float, offset: float
    ) -> None:
        self.checks.rows("x", x)
        self.checks.choice("norm", norm, NORMS)
        check_options(self.checks, eps, offset)
        _check_modulators(self.checks, x, scale=scale, shift=shift)

    def reference(self, *args: Any) -> Tensor:
        return _modulated(*args)

    def saves(self, needs: Named) -> tuple[str, ...]:
        return "x", "scale", *["shift"] * needs.shift

    def backward(self, needs: Named, grad: Tensor, x: Tensor, *others: Any) -> Gradients:
        wanted = needs.x, False, False, needs.scale, needs.shift
        x_grad, _, _, scale, shift = _backward(grad, None, x, None, None, *others, *wanted)
        return {"x": x_grad, "scale": scale, "shift": shift}


class _AddModulatedNorm(RowOperator):
    saved_results = ("sum",)
    takes_missing_grads = True
    samples = (
        _ModulationSample(
            "add_modulated_norm",
            "add_modulated_norm",
            ("x", "residual", "gate", "scale", "shift"),
            {"norm": "rms"},
            sums=True,
            eager=lambda x, residual, gate, scale, shift, _: (
                F.rms_norm(residual + gate * x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift
            ),
        ),
    )

    def check(self, x: Tensor, residual: Tensor, *others: Any) -> None:
        gate, scale, shift, norm, eps, offset = others
        _check_residual(self.checks, x, residual)
        self.checks.choice("norm", norm, NORMS)
        check_options(self.checks, eps, offset)
        _check_modulators(self.checks, x, gate=gate, scale=scale, shift=shift)

    def fake(self, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        return _empty_sum(x, others[0]), _empty_sum(x, others[0])

    def reference(
        self, x: Tensor, residual: Tensor, gate: Tensor | None, *others: Any
    ) -> tuple[Tensor, Tensor]:
        sum = _gated_sum(x, residual, gate)
        return _modulated(sum, *others), sum

    def saves(self, needs: Named) -> tuple[str, ...]:
        return "gate", "scale", "sum", *["x"] * needs.gate, *["shift"] * needs.shift

    def backward(self, needs: Named, grad: BothGrads, *args: Any) -> Gradients:
        x, _, gate, *others, sum = args
        is_used = grad[0] is not None
        needs_total = needs.residual or (needs.x and gate is None)
        wanted = needs_total, needs.x, needs.gate, needs.scale and is_used, needs.shift and is_used
        total, x_grad, gate_grad, scale, shift = _backward(*grad, sum, x, gate, *others, *wanted)
        found = {"x": total if gate is None else x_grad, "residual": total, "gate": gate_grad}
        return found | {"scale": scale, "shift": shift} if is_used else found

    def differentiable_backward(self, needs: Named, grad: BothGrads, *args: Any) -> Gradients:
        x, _, gate, *others, sum = args
        arguments = dict(zip(self.schema.names[3:], others, strict=True))
        total, found = through_norm_of_sum(_modulated, needs, grad, sum, **arguments)
        return {**found, **_through_gate(needs, total, x, gate)}


class _GatedAdd(RowOperator):
    """`residual + gate * x`. `patch` uses it for a gated residual that no norm follows."""

    def check(self, x: Tensor, residual: Tensor, gate: Tensor) -> None:
        _check_residual(self.checks, x, residual)
        _check_modulators(self.checks, x, gate=gate)

    def fake(self, x: Tensor, *others: Any) -> Tensor:
        return _empty_sum(x, others[0])

    def reference(self, x: Tensor, residual: Tensor, gate: Tensor) -> Tensor:
        return _gated_sum(x, residual, gate)

    def saves(self, needs: Named) -> tuple[str, ...]:
        return "gate", *["x"] * needs.gate

    def backward(
        self, needs: Named, grad: Tensor, x: Tensor | None, residual: None, gate: Tensor
    ) -> Gradients:
        if not (needs.x or needs.gate):
            return {"residual": grad}
        no_norm, wanted = (None, None, "rms", 0.0, 0.0), (False, needs.x, needs.gate, False, False)
        _, x_grad, gate_grad, _, _ = _backward(None, grad, None, x, gate, *no_norm, *wanted)
        return {"x": x_grad, "residual": grad, "gate": gate_grad}

    def differentiable_backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        return _through_gate(needs, grad, args[0], args[2])


def _backward_fake(
    grad: Tensor | None, sum_grad: Any, input: Any, x: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    model, modulators = sum_grad if grad is None else input, others[:3]
    needs_input, needs_x, *needs = others[-5:]
    rows = needs_input, needs_x and modulators[0] is not None
    return (
        *(empty_like(model) if needed else model.new_empty(0) for needed in rows),
        *(
            model.new_empty(0) if each is None else each.new_empty(each.shape if needed else 0)
            for each, needed in zip(modulators, needs, strict=True)
        ),
    )


_add_layer_norm = register(_AddLayerNorm("add_layer_norm"))
_modulated_norm = register(_ModulatedNorm("modulated_norm"))
_add_modulated_norm = register(_AddModulatedNorm("add_modulated_norm"))
register(_GatedAdd("_gated_add"))
_backward = register_private("_modulated_norm_backward", _backward_fake)
