"""The description of linear_act_mul, which has a layer for the gate and one for the value."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.formulas import (
    gated_product,
)
from fused_ops._dispatch.layout import as_rows, is_known_true
from fused_ops._dispatch.operator import Gradients, Named, differentiate
from fused_ops._dispatch.sharding import Labels, Rule
from fused_ops.linear._backward import (
    gate_gradients,
    row_count,
    through_both,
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

BOTH_LAYERS: dict[str, Labels] = {
    "gate_weight": WEIGHT_LABELS,
    "value_weight": WEIGHT_LABELS,
    "gate_bias": BIAS_LABELS,
    "value_bias": BIAS_LABELS,
}


class TwoLayers(Linear):
    intermediates = ("gate", "value")

    def check(self, *args: Any) -> None:
        given = self.named(args)
        x, gate_weight, value_weight = given.x, given.gate_weight, given.value_weight
        self.check_input(x, given.activation)
        self.checks.layer("gate_", x, x.shape[-1], gate_weight, given.gate_bias)
        self.checks.layer("value_", x, x.shape[-1], value_weight, given.value_bias)
        if is_known_true(value_weight.shape[0] != gate_weight.shape[0]):
            wanted, got = list(gate_weight.shape), list(value_weight.shape)
            self.checks.fail(
                f"value_weight must have shape {wanted} like gate_weight, but got {got}"
            )

    def fake_intermediates(self, x: Tensor, gate_weight: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty((row_count(x), gate_weight.shape[0])) for _ in self.intermediates]

    def saves(self, needs: Named) -> tuple[str, ...]:
        trains = needs.gate_weight or needs.value_weight
        return ("gate", "value", *["x"] * trains, *["gate_weight", "value_weight"] * needs.x)


def differentiate_both(
    needs: Named,
    grads: tuple[Tensor, Tensor | None, Tensor | None],
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    activation: str,
    gate: Tensor,
    value: Tensor,
) -> dict[str, Tensor | None]:
    """`grads` are those of the product, and of gate and value themselves."""
    shape = grads[0].shape
    inner = differentiate(
        lambda gate, value: gated_product(gate, value, activation).reshape(shape),
        Named(gate=True, value=True),
        grads[0],
        gate=gate,
        value=value,
    )
    gate_grad = plus(inner["gate"], grads[1]).reshape(shape)
    value_grad = plus(inner["value"], grads[2]).reshape(shape)
    a = through_layer(gate_grad, x, gate_weight, needs.x, needs.gate_weight, needs.gate_bias)
    b = through_layer(value_grad, x, value_weight, needs.x, needs.value_weight, needs.value_bias)
    return {
        "x": None if a.x is None else plus(a.x, b.x),
        "gate_weight": a.weight,
        "value_weight": b.weight,
        "gate_bias": a.bias,
        "value_bias": b.bias,
    }


class LinearActMul(TwoLayers):
    samples = (
        LinearSample(
            "linear_act_mul",
            "linear_act_mul",
            ("x", "gate_weight", "value_weight", "value_bias"),
            activation="silu",
            eager=lambda x, a, b, _, bias, __: F.silu(F.linear(x, a)) * F.linear(x, b, bias),
        ),
    )

    def fake(self, x: Tensor, gate_weight: Tensor, *_: Any) -> Tensor:
        return empty_rows(x, gate_weight.shape[0])

    def composed(
        self,
        linear: Any,
        multiply: Any,
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        gate_bias: Bias,
        value_bias: Bias,
        activation: str,
    ) -> Tensor:
        gate, value = linear(x, gate_weight, gate_bias), linear(x, value_weight, value_bias)
        result: Tensor = multiply(gate, value, activation)
        return result

    def backward(
        self,
        needs: Named,
        grad: Tensor,
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        gate_bias: None,
        value_bias: None,
        activation: str,
        gate: Tensor,
        value: Tensor,
    ) -> Gradients:
        needs_sums = needs.gate_bias or needs.value_bias
        both, _, sums = gate_gradients(
            as_rows(grad), None, gate, value, activation, "first", False, needs_sums
        )
        return through_both(needs, grad, both, x, gate_weight, value_weight, sums)

    def differentiable_backward(
        self,
        needs: Named,
        grads: tuple[Tensor, Tensor | None, Tensor | None],
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        gate_bias: None,
        value_bias: None,
        activation: str,
        gate: Tensor,
        value: Tensor,
    ) -> Gradients:
        return differentiate_both(
            needs, grads, x, gate_weight, value_weight, activation, gate, value
        )

    def sharding(self, x: Tensor, *_: Any) -> Rule:
        return row_rule(x, BOTH_LAYERS, "hidden")
