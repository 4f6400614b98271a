"""The description of gated_mlp: linear_act_mul, then a last layer."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.formulas import (
    gated_product,
)
from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.operator import Call, Gradients, Named
from fused_ops._dispatch.recording import function_of, passes_of
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.sharding import Rule
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.library import has_kernels
from fused_ops.gated import act_mul
from fused_ops.linear._backward import (
    gate_gradients,
    product_flops,
    through_both,
    through_layer,
)
from fused_ops.linear._base import Bias, empty_rows, row_rule
from fused_ops.linear._last_layer import last_layer_node, placeholder_for
from fused_ops.linear._padding import padded, pays_to_pad
from fused_ops.linear._samples import LinearSample
from fused_ops.linear._separate import BOTH_LAYERS, TwoLayers, differentiate_both

_last_layer = register_private(
    "_gated_mlp_last_layer",
    lambda product, weight, bias: empty_rows(product, weight.shape[0]),
    flops=lambda product, weight, bias: product_flops(product, weight),
)


def _reaches_gate(needs: Named) -> bool:
    return bool(
        needs.x or needs.gate_weight or needs.value_weight or needs.gate_bias or needs.value_bias
    )


class GatedMlp(TwoLayers):
    samples = (
        LinearSample(
            "gated_mlp",
            "gated_mlp",
            (
                *("x", "gate_weight", "value_weight", "out_weight"),
                *("gate_bias", "value_bias", "out_bias"),
            ),
            eager=lambda x, a, b, out, _, a_bias, b_bias, out_bias: F.linear(
                F.gelu(F.linear(x, a, a_bias)) * F.linear(x, b, b_bias), out, out_bias
            ),
        ),
    )

    def check(self, *args: Any) -> None:
        super().check(*args)
        given = self.named(args)
        width = given.gate_weight.shape[0]
        self.checks.layer("out_", given.x, width, given.out_weight, given.out_bias)

    def fake(
        self, x: Tensor, gate_weight: Tensor, value_weight: Tensor, out_weight: Tensor, *_: Any
    ) -> Tensor:
        return empty_rows(x, out_weight.shape[0])

    def composed(
        self,
        linear: Any,
        multiply: Any,
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        out_weight: Tensor,
        activation: str,
        gate_bias: Bias,
        value_bias: Bias,
        out_bias: Bias,
    ) -> Tensor:
        gate, value = linear(x, gate_weight, gate_bias), linear(x, value_weight, value_bias)
        result: Tensor = linear(multiply(gate, value, activation), out_weight, out_bias)
        return result

    def around_recording(self, record: Call) -> Call:
        in_two_nodes = self._in_two_nodes()

        def choose(*args: Any) -> Any:
            if not has_kernels(args[0]):
                return record(*args)
            may_be_recomputed = private.saved_tensor_hooks() or private.count_dispatch_modes()
            return (in_two_nodes if may_be_recomputed else record)(*self.prepared(*args))

        return choose

    def _in_two_nodes(self) -> Call:
        forward, backward = passes_of(self, self._before_last_layer)

        def start(ctx: Any, *args: Any) -> Any:
            last_layer, *intermediates = forward(ctx, *args)
            product, weight, _ = last_layer.args
            return placeholder_for(product, weight), *intermediates, last_layer

        first = function_of(self.name, start, lambda ctx, *grads: backward(ctx, *grads[:-1]))
        second = last_layer_node(self.name)

        def record(*args: Any) -> Any:
            self.check(*args)
            placeholder, *_, last_layer = first(*args)
            return second(placeholder, last_layer)

        return record

    def prepared(self, *args: Any) -> tuple[Any, ...]:
        if not pays_to_pad(args[0], args[1]):
            return args
        self.check(*args)
        return padded(*args)

    def _before_last_layer(
        self,
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        out_weight: Tensor,
        activation: str,
        gate_bias: Bias,
        value_bias: Bias,
        out_bias: Bias,
    ) -> tuple[Any, ...]:
        product, gate, value = torch.ops.fused_ops._linear_act_mul_training.default(
            x, gate_weight, value_weight, gate_bias, value_bias, activation
        )
        return partial(_last_layer, product, out_weight, out_bias), gate, value

    def saves(self, needs: Named) -> tuple[str, ...]:
        if _reaches_gate(needs):
            return (*super().saves(needs), "out_weight")
        return ("gate", "value") if needs.out_weight else ()

    def backward(
        self,
        needs: Named,
        grad: Tensor,
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        out_weight: Tensor,
        activation: str,
        gate_bias: None,
        value_bias: None,
        out_bias: None,
        gate: Tensor,
        value: Tensor,
    ) -> Gradients:
        rows = as_rows(grad)
        found = {"out_bias": rows.sum(0) if needs.out_bias else None}
        if not _reaches_gate(needs):
            if needs.out_weight:
                found["out_weight"] = rows.t().mm(act_mul(gate, value, activation))
            return found

        needs_sums = needs.gate_bias or needs.value_bias
        both, product, sums = gate_gradients(
            rows, out_weight, gate, value, activation, "first", needs.out_weight, needs_sums
        )
        found["out_weight"] = rows.t().mm(product) if needs.out_weight else None
        del product  # This is freed before the other gradients take their memory.
        return found | through_both(needs, grad, both, x, gate_weight, value_weight, sums)

    def differentiable_backward(
        self,
        needs: Named,
        grads: tuple[Tensor, Tensor | None, Tensor | None],
        x: Tensor,
        gate_weight: Tensor,
        value_weight: Tensor,
        out_weight: Tensor,
        activation: str,
        gate_bias: None,
        value_bias: None,
        out_bias: None,
        gate: Tensor,
        value: Tensor,
    ) -> Gradients:
        grad, *inner_grads = grads
        product: Any = gated_product(gate, value, activation) if needs.out_weight else None
        out = through_layer(
            grad, product, out_weight, _reaches_gate(needs), needs.out_weight, needs.out_bias
        )
        found = {"out_weight": out.weight, "out_bias": out.bias}
        if out.x is None:
            return found
        grads = out.x, inner_grads[0], inner_grads[1]
        return found | differentiate_both(
            needs, grads, x, gate_weight, value_weight, activation, gate, value
        )

    def sharding(self, *args: Any) -> Rule:
        given = self.named(args)
        rule = row_rule(given.x, BOTH_LAYERS | {"out_weight": (None, "hidden")}, None)
        return self.adding_out_bias(rule, given.out_bias)
