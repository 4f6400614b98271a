"""The descriptions of linear_act and mlp. Both save the activation's input, as a matrix."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.formulas import ACTIVATIONS
from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.operator import Gradients, Named, differentiate
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.sharding import Rule
from fused_ops.linear._backward import like_rows_of, product_flops, row_count, through_layer
from fused_ops.linear._base import (
    BIAS_LABELS,
    WEIGHT_LABELS,
    Linear,
    empty_rows,
    plus,
    row_rule,
)
from fused_ops.linear._samples import LinearSample


def _activation_backward_fake(
    grad: Tensor,
    out_weight: Tensor | None,
    projection: Tensor,
    activation: str,
    needs_activated: bool,
    needs_sums: bool,
) -> tuple[Tensor, ...]:
    rows, width = projection.shape
    shapes = (
        (rows, width),
        (rows, width) if needs_activated else (0,),
        (width if needs_sums else 0,),
    )
    return tuple(map(projection.new_empty, shapes))


_activation_backward = register_private(
    "_activation_backward",
    _activation_backward_fake,
    flops=lambda grad, out_weight, *_: product_flops(grad, out_weight),
)


def _activated(projection: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](projection.to(widened(projection.dtype))).to(projection.dtype)


def _weight_grad(grad: Tensor, rows: Tensor, weight: Tensor | None) -> Tensor:
    """In the weight's layout, which spares autograd a copy. GPT-2 stores its weights by columns."""
    is_transposed = weight is not None and weight.stride(0) == 1 and weight.stride(1) != 1
    return rows.t().mm(grad).t() if is_transposed else grad.t().mm(rows)


def _through_first_layer(
    needs: Named, grad: Tensor, inner: Tensor, sums: Tensor, x: Tensor, weight: Tensor
) -> dict[str, Tensor | None]:
    return {
        "x": like_rows_of(grad, inner.mm(weight)) if needs.x else None,
        "weight": _weight_grad(inner, as_rows(x), weight) if needs.weight else None,
        "bias": sums,
    }


def _differentiate_first_layer(
    needs: Named, grads: Any, x: Tensor, weight: Tensor, activation: str, projection: Tensor
) -> dict[str, Any]:
    """`grads` are those of the activation's result and of its input."""
    grad, projection_grad = grads

    def activated(projection: Tensor) -> Tensor:
        return _activated(projection, activation).reshape(grad.shape)

    inner = differentiate(activated, Named(projection=True), grad, projection=projection)
    total = plus(inner["projection"], projection_grad).reshape(grad.shape)
    return through_layer(total, x, weight, needs.x, needs.weight, needs.bias)._asdict()


class LinearAct(Linear):
    intermediates = ("projection",)
    samples = (
        LinearSample(
            "linear_act",
            "linear_act",
            ("x", "weight", "bias"),
            eager=lambda x, weight, bias, _: F.gelu(F.linear(x, weight, bias)),
        ),
    )

    def check(self, *args: Any) -> None:
        given = self.named(args)
        self.check_input(given.x, given.activation)
        self.checks.layer("", given.x, given.x.shape[-1], given.weight, given.bias)

    def fake(self, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
        return empty_rows(x, weight.shape[0])

    def fake_intermediates(self, x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty((row_count(x), weight.shape[0]))]

    def composed(self, linear: Any, multiply: Any, *args: Any) -> Tensor:
        given = self.named(args)
        return _activated(linear(given.x, given.weight, given.bias), given.activation)

    def saves(self, needs: Named) -> tuple[str, ...]:
        return ("projection", *["x"] * needs.weight, *["weight"] * needs.x)

    def backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        x, weight, _, activation, projection = args
        inner, _, sums = _activation_backward(
            as_rows(grad), None, projection, activation, False, needs.bias
        )
        return _through_first_layer(needs, grad, inner, sums, x, weight)

    def differentiable_backward(self, needs: Named, grads: Any, *args: Any) -> Gradients:
        x, weight, _, activation, projection = args
        return _differentiate_first_layer(needs, grads, x, weight, activation, projection)

    def sharding(self, x: Tensor, *_: Any) -> Rule:
        return row_rule(x, {"weight": WEIGHT_LABELS, "bias": BIAS_LABELS}, "hidden")


def _reaches_first_layer(needs: Named) -> bool:
    return bool(needs.x or needs.weight or needs.bias)


class Mlp(LinearAct):
    samples = (
        LinearSample(
            "mlp",
            "mlp",
            ("x", "weight", "out_weight", "bias", "out_bias"),
            eager=lambda x, weight, out, _, bias, out_bias: F.linear(
                F.gelu(F.linear(x, weight, bias)), out, out_bias
            ),
        ),
    )

    def check(self, *args: Any) -> None:
        super().check(*args)
        x, weight, out_weight, _, _, out_bias = args
        self.checks.layer("out_", x, weight.shape[0], out_weight, out_bias)

    def fake(self, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
        return empty_rows(x, others[0].shape[0])

    def composed(self, linear: Any, multiply: Any, *args: Any) -> Tensor:
        result: Tensor = linear(super().composed(linear, multiply, *args), args[2], args[5])
        return result

    def saves(self, needs: Named) -> tuple[str, ...]:
        if _reaches_first_layer(needs):
            return (*super().saves(needs), "out_weight")
        return ("projection",) if needs.out_weight else ()

    def backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        x, weight, out_weight, activation, _, _, projection = args
        rows = as_rows(grad)
        found = {"out_bias": rows.sum(0) if needs.out_bias else None}
        if not _reaches_first_layer(needs):
            if needs.out_weight:
                found["out_weight"] = rows.t().mm(_activated(projection, activation))
            return found
        inner, activated, sums = _activation_backward(
            rows, out_weight, projection, activation, needs.out_weight, needs.bias
        )
        if needs.out_weight:
            found["out_weight"] = _weight_grad(rows, activated, out_weight)
        del activated  # This is freed before the other gradients take their memory.
        return found | _through_first_layer(needs, grad, inner, sums, x, weight)

    def differentiable_backward(self, needs: Named, grads: Any, *args: Any) -> Gradients:
        x, weight, out_weight, activation, _, _, projection = args
        activated: Any = _activated(projection, activation) if needs.out_weight else None
        wanted = _reaches_first_layer(needs), needs.out_weight, needs.out_bias
        out = through_layer(grads[0], activated, out_weight, *wanted)
        found = {"out_weight": out.weight, "out_bias": out.bias}
        if out.x is None:
            return found
        inner = out.x, grads[1]
        return found | _differentiate_first_layer(needs, inner, x, weight, activation, projection)

    def sharding(self, x: Tensor, *others: Any) -> Rule:
        labels = {"weight": WEIGHT_LABELS, "bias": BIAS_LABELS, "out_weight": (None, "hidden")}
        return self.adding_out_bias(row_rule(x, {**labels}, None), others[-1])
