"""The description of gated_rms_norm."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.formulas import ACTIVATIONS
from fused_ops._dispatch.layout import empty_like
from fused_ops._dispatch.operator import Gradients, Named, RowOperator
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.samples import Sample
from fused_ops.norms import (
    check_options,
    check_parameters,
    eager_rms_norm,
    empty_gradients,
    rms_formula,
)


def _backward_fake(grad: Tensor, x: Tensor, gate: Tensor, weight: Any, *others: Any) -> Any:
    needs_x, needs_gate, needs_weight = others[-3:]
    x_grad, weight_grad, _ = empty_gradients(x, weight, None, needs_x, needs_weight, False)
    return x_grad, empty_like(x, dtype=gate.dtype) if needs_gate else gate.new_empty(0), weight_grad


_backward = register_private("_gated_rms_norm_backward", _backward_fake)


@dataclass(frozen=True)
class _GatedNormSample(Sample):
    def companions(self, x: Tensor) -> list[Tensor]:
        return [torch.randn_like(x), x.new_empty(x.shape[-1]).normal_()]


def _eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (eager_rms_norm(x, weight) * F.silu(gate.float())).to(x.dtype)


class GatedRmsNorm(RowOperator):
    samples = (
        _GatedNormSample(
            "gated_rms_norm", "gated_rms_norm", ("x", "gate", "weight"), sums=True, eager=_eager
        ),
    )

    def check(self, x: Tensor, gate: Tensor, weight: Any, eps: float, activation: str) -> None:
        self.checks.rows("x", x)
        self.checks.floating("gate", gate)
        self.checks.same_device("gate", gate, "x", x)
        self.checks.shape("gate", gate, x.shape)
        check_options(self.checks, eps)
        check_parameters(self.checks, x, x.shape[-1], weight=weight)
        self.checks.choice("activation", activation, ACTIVATIONS)

    def reference(self, x: Tensor, gate: Tensor, weight: Any, eps: float, activation: str) -> Any:
        wide = widened(x.dtype)
        gated = rms_formula(x, weight, eps, 0.0, wide) * ACTIVATIONS[activation](gate.to(wide))
        return gated.to(x.dtype)

    def backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        x, gate, weight = _backward(grad, *args, needs.x, needs.gate, needs.weight)
        return {"x": x, "gate": gate, "weight": weight}
