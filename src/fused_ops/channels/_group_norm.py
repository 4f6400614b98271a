"""The description of group_norm."""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, float64

from fused_ops._dispatch.checks import WIDEST_ROW, Checks, widened
from fused_ops._dispatch.formulas import ACTIVATIONS
from fused_ops._dispatch.layout import empty_like, is_known_true
from fused_ops._dispatch.operator import Gradients, Named, Operator
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule
from fused_ops.norms import centred, check_options, check_parameters, over_rms, scaled

Vector = Tensor | None


def by_channel(vector: Vector, x: Tensor) -> Vector:
    """A view that broadcasts along the channels of `x`."""
    return None if vector is None else vector.reshape(*vector.shape, *[1] * (x.dim() - 2))


def formula(
    x: Tensor, groups: int, weight: Vector, bias: Vector, eps: float, activation: str | None
) -> Tensor:
    """The group norm in plain PyTorch, before its result is rounded."""
    size = math.prod(x.shape[1:]) // groups
    rows = x.to(widened(x.dtype)).reshape(x.shape[0], groups, size)
    normalized = over_rms(centred(rows), eps).reshape(x.shape)
    result = scaled(normalized, by_channel(weight, x), by_channel(bias, x))
    return result if activation is None else ACTIVATIONS[activation](result)


def check_group_options(
    checks: Checks, channels: int, groups: int, eps: float, activation: str | None
) -> None:
    if groups < 1 or is_known_true(channels % groups != 0):
        checks.fail(f"groups must be positive and divide the {channels} channels, but got {groups}")
    check_options(checks, eps)
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)


def _backward_fake(grad: Tensor, moments: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, weight, bias, _, _, channel_addend, addend, needs_x, *needs = others
    pairs = zip((weight, bias, channel_addend, addend), needs, strict=True)
    return (
        empty_like(x) if needs_x else x.new_empty(0),
        *(x.new_empty(0) if t is None else t.new_empty(t.shape if n else 0) for t, n in pairs),
    )


gradients = register_private("_group_norm_backward", _backward_fake)


@dataclass(frozen=True)
class GroupNormSample(Sample):
    """As in the other samples, the features come last. They become the channels."""

    def named_arguments(self, *tensors: Tensor) -> dict[str, Any]:
        x, *others = tensors
        images = x[(None,) * (3 - x.dim())].transpose(1, -1)
        return super().named_arguments(images, *others)

    def companions(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape[-1]).normal_() for _ in self.tensors[1:]]


def _eager(x: Tensor, *arguments: Any) -> Tensor:
    return F.silu(F.group_norm(x, *arguments[:-1]))


class GroupNorm(Operator):
    intermediates = ("moments",)
    samples = (
        GroupNormSample(
            "group_norm",
            "group_norm",
            ("x", "weight", "bias"),
            {"groups": 2, "activation": "silu"},
            sums=True,
            eager=_eager,
        ),
    )

    def check(
        self, x: Tensor, groups: int, weight: Vector, bias: Vector, eps: float, activation: Any
    ) -> None:
        self.checks.floating("x", x)
        if x.dim() < 2:
            self.checks.fail(f"x must have shape [samples, channels, ...], but got {[*x.shape]}")
        if is_known_true(x.shape[1] > WIDEST_ROW):
            self.checks.fail(f"x must have at most {WIDEST_ROW} channels, but got {x.shape[1]}")
        check_group_options(self.checks, x.shape[1], groups, eps, activation)
        check_parameters(self.checks, x, x.shape[1], weight=weight, bias=bias)

    def fake(self, x: Tensor, *_: Any) -> Tensor:
        return empty_like(x)

    def fake_intermediates(self, x: Tensor, groups: int, *_: Any) -> list[Tensor]:
        return [x.new_empty((x.shape[0], groups, 2), dtype=float64)]

    def reference(self, x: Tensor, *others: Any) -> Tensor:
        return formula(x, *others).to(x.dtype)

    def backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        wanted = needs.x, needs.weight, needs.bias, False, False
        x, weight, bias, _, _ = gradients(grad, args[-1], *args[:-1], None, None, *wanted)
        return {"x": x, "weight": weight, "bias": bias}

    def sharding(self, x: Tensor, *_: Any) -> Rule:
        labels = [0, *[None] * (x.dim() - 1)]
        return Rule({"x": labels, "weight": [None], "bias": [None]}, [labels])
