"""The description of lora_linear."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.layout import as_rows, is_known_true
from fused_ops._dispatch.operator import Gradients, Named
from fused_ops._dispatch.sharding import Rule
from fused_ops.linear._backward import product_flops, row_count, through_layer
from fused_ops.linear._base import BIAS_LABELS, WEIGHT_LABELS, Bias, Linear, empty_rows, row_rule
from fused_ops.linear._samples import LinearSample
from fused_ops.lora import _kernels as kernels


@dataclass(frozen=True)
class LoraSample(LinearSample):
    rank: int = 3

    def named_options(self, x: Tensor) -> dict[str, Any]:
        return {"scale": 0.75}

    def companions(self, x: Tensor) -> list[Tensor]:
        inputs, outputs, rank = x.shape[-1], 2 * self.width, self.rank
        shapes = (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank)
        return [x.new_empty(each).normal_(std=max(each[-1], 1) ** -0.5) for each in shapes]


class LoraLinear(Linear):
    intermediates = ("low",)
    """`x @ a.T` as a matrix, with zeros up to the padded rank."""
    samples = (
        LoraSample(
            "lora_linear",
            "lora_linear",
            ("x", "weight", "bias", "a", "b"),
            eager=lambda x, weight, bias, a, b, scale: (
                F.linear(x, weight, bias) + F.linear(F.linear(x, a), b) * scale
            ),
        ),
    )

    def check(
        self, x: Tensor, weight: Tensor, bias: Bias, a: Tensor, b: Tensor, scale: float
    ) -> None:
        checks = self.checks
        checks.floating("x", x)
        checks.has_dimensions("x", x)
        checks.layer("", x, x.shape[-1], weight, bias)
        self._check_factor("a", a, x)
        if a.dim() != 2 or is_known_true(a.shape[1] != x.shape[-1]):
            checks.fail(f"a must have shape [rank, {x.shape[-1]}], but got {list(a.shape)}")
        self._check_factor("b", b, x)
        if b.dim() != 2 or is_known_true(b.shape[1] != a.shape[0]):
            checks.fail(f"b must have shape [out_features, {a.shape[0]}], but got {list(b.shape)}")
        checks.shape("b", b, (weight.shape[0], a.shape[0]))

    def _check_factor(self, name: str, factor: Tensor, x: Tensor) -> None:
        self.checks.dense(name, factor)
        if factor.dtype not in (x.dtype, widened(x.dtype)):
            wanted = f"{x.dtype} like x" + ", or torch.float32" * (x.dtype.itemsize == 2)
            self.checks.fail(f"{name} must be {wanted}, but got {factor.dtype}")
        self.checks.same_device(name, factor, "x", x)

    def is_cast_by_autocast(self, name: str, argument: Any) -> bool:
        """The kernels round a float32 adapter as they read it."""
        return not (name in ("a", "b") and getattr(argument, "dtype", None) == torch.float32)

    def fake(self, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
        return empty_rows(x, weight.shape[0])

    def fake_intermediates(
        self, x: Tensor, weight: Tensor, bias: Bias, a: Tensor, *_: Any
    ) -> list[Tensor]:
        return [x.new_empty((row_count(x), kernels.padded_rank([a])))]

    def composed(
        self,
        linear: Any,
        multiply: Any,
        x: Tensor,
        weight: Tensor,
        bias: Bias,
        a: Tensor,
        b: Tensor,
        scale: float,
    ) -> Tensor:
        term = linear(linear(x, a.to(x.dtype), None), b.to(x.dtype), None)
        result: Tensor = linear(x, weight, bias) + scale * term
        return result

    def flops(self, x: Tensor, *args: Any) -> int:
        weight, _, a, b, _ = args
        return product_flops(x, weight, a, b)

    def saves(self, needs: Named) -> tuple[str, ...]:
        adapter = ("low", "a", "b") * (needs.x or needs.a or needs.b)
        return (*adapter, *["x"] * (needs.weight or needs.a), *["weight"] * needs.x)

    def backward(
        self,
        needs: Named,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: None,
        a: Tensor,
        b: Tensor,
        scale: float,
        low: Tensor | None,
    ) -> Gradients:
        found = {
            "weight": as_rows(grad).t().mm(as_rows(x)) if needs.weight else None,
            "bias": as_rows(grad).sum(0) if needs.bias else None,
        }
        if low is not None:
            layer = [weight], [a], [b], [None], [scale], [1.0], [1]
            found["x"], a_grads, b_grads = kernels.backward(
                [grad], x if needs.a else None, *layer, low, needs.b, needs.x
            )
            found["a"], found["b"] = next(iter(a_grads), None), next(iter(b_grads), None)
        return found

    def differentiable_backward(
        self,
        needs: Named,
        grads: tuple[Tensor, Tensor | None],
        x: Tensor,
        weight: Tensor,
        bias: None,
        a: Tensor,
        b: Tensor,
        scale: float,
        low: Tensor | None,
    ) -> Gradients:
        grad, low_grad = grads
        base = through_layer(grad, x, weight, needs.x, needs.weight, needs.bias)
        found = {"weight": base.weight, "bias": base.bias}
        if low is None:
            return found
        rank = a.shape[0]
        up: Any = through_layer(scale * grad, low[:, :rank], b.to(grad.dtype), True, needs.b, False)
        inner = up.x if low_grad is None else up.x + low_grad[:, :rank].reshape(up.x.shape)
        down: Any = through_layer(inner, x, a.to(grad.dtype), needs.x, needs.a, False)
        return found | {"x": base.x + down.x if needs.x else None, "a": down.weight, "b": up.weight}

    def sharding(self, x: Tensor, *_: Any) -> Rule:
        labels = {"weight": WEIGHT_LABELS, "bias": BIAS_LABELS, "b": WEIGHT_LABELS}
        return row_rule(x, {**labels, "a": (None, None)}, "hidden")
