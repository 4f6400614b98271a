"""The description of linear_glu, whose one layer holds gate and value."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.formulas import (
    GATE_PARTS,
    gated_product,
    halves,
)
from fused_ops._dispatch.layout import as_rows, is_known_true
from fused_ops._dispatch.operator import Gradients, Named, differentiate
from fused_ops._dispatch.sharding import Rule
from fused_ops.gated import glu
from fused_ops.linear._backward import (
    gate_gradients,
    like_rows_of,
    row_count,
    through_layer,
)
from fused_ops.linear._base import (
    BIAS_LABELS,
    WEIGHT_LABELS,
    Bias,
    Linear,
    empty_rows,
    plus,
    row_rule,
)
from fused_ops.linear._samples import LinearSample


def _eager_linear_glu(x: Tensor, weight: Tensor, bias: Bias, *_: str) -> Tensor:
    value, gate = F.linear(x, weight, bias).chunk(2, -1)
    return value * F.gelu(gate)


class LinearGlu(Linear):
    intermediates = ("packed",)
    samples = (
        LinearSample("linear_glu", "linear_glu", ("x", "weight", "bias"), eager=_eager_linear_glu),
        LinearSample(
            "linear_glu_even", "linear_glu", ("x", "weight"), activation="quick_gelu", gate="even"
        ),
    )

    def check(self, x: Tensor, weight: Tensor, bias: Bias, activation: str, gate: str) -> None:
        self.check_input(x, activation)
        self.checks.choice("gate", gate, GATE_PARTS)
        self.checks.layer("", x, x.shape[-1], weight, bias)
        if is_known_true(weight.shape[0] % 2 != 0):
            self.checks.fail(f"weight must have an even number of rows, but got {weight.shape[0]}")

    def fake(self, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
        return empty_rows(x, weight.shape[0] // 2)

    def fake_intermediates(self, x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty((row_count(x), weight.shape[0]))]

    def composed(
        self,
        linear: Any,
        multiply: Any,
        x: Tensor,
        weight: Tensor,
        bias: Bias,
        activation: str,
        gate: str,
    ) -> Tensor:
        packed = linear(x, weight, bias)
        result: Tensor = multiply(*halves(packed, packed.dim() - 1, gate), activation)
        return result

    def saves(self, needs: Named) -> tuple[str, ...]:
        return ("packed", *["x"] * needs.weight, *["weight"] * needs.x)

    def backward(
        self,
        needs: Named,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: None,
        activation: str,
        gate: str,
        packed: Tensor,
    ) -> Gradients:
        both, _, sums = gate_gradients(
            as_rows(grad), None, *halves(packed, 1, gate), activation, gate, False, needs.bias
        )
        return {
            "x": like_rows_of(grad, both.mm(weight)) if needs.x else None,
            "weight": both.t().mm(as_rows(x)) if needs.weight else None,
            "bias": sums,
        }

    def differentiable_backward(
        self,
        needs: Named,
        grads: tuple[Tensor, Tensor | None],
        x: Tensor,
        weight: Tensor,
        bias: None,
        activation: str,
        gate: str,
        packed: Tensor,
    ) -> Gradients:
        grad, packed_grad = grads

        def product(packed: Tensor) -> Tensor:
            return gated_product(*halves(packed, 1, gate), activation).reshape(grad.shape)

        both = differentiate(product, Named(packed=True), grad, packed=packed)["packed"]
        both = plus(both, packed_grad).reshape(*grad.shape[:-1], packed.shape[1])
        return through_layer(both, x, weight, needs.x, needs.weight, needs.bias)._asdict()

    def sharding(self, x: Tensor, weight: Any, bias: Bias, activation: str, gate: str) -> Rule:
        if all(placement.is_replicate() for placement in getattr(weight, "placements", ())):
            return row_rule(x, {"weight": (None, None), "bias": (None,)}, None)
        # The ranks still share the product. Only its result is gathered.
        rule = row_rule(x, {"weight": WEIGHT_LABELS, "bias": BIAS_LABELS}, "hidden")
        rule.local = lambda op, x, weight, bias, *_: F.linear(x, weight, bias)
        rule.shapes = [[*x.shape[:-1], weight.shape[0]]]
        rule.finish = lambda packed: glu(packed, activation, -1, gate)
        return rule
