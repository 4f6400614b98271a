"""The Welsch loss, which stops growing for large residuals and so ignores outliers."""

# mypy: no-warn-return-any

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fused_ops._dispatch import autocast, binary
from fused_ops._dispatch.checks import Checks, widened
from fused_ops._dispatch.formulas import SATURATION, clamp, expm1
from fused_ops._dispatch.operator import Gradients, Named, Operator
from fused_ops._dispatch.registration import register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule


def welsch_loss(
    input: Tensor, target: Tensor, beta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """`1 - exp(-((input - target) / beta)²)`, differentiable in both tensors.

    Args:
        input: The predictions.
        target: A tensor that broadcasts with `input`.
        beta: The residual at which the loss reaches 63% of its maximum. In [1e-18, 1e18].
        reduction: "none", "mean" or "sum".
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.welsch_loss(input, target, beta, reduction)
    return _welsch_loss(input, target, beta, reduction)


def _check_options(checks: Checks, beta: float, reduction: str) -> None:
    if not 1e-18 <= beta <= 1e18:
        checks.fail(f"beta must be in [1e-18, 1e18], but got {beta:g}")
    checks.choice("reduction", reduction, ("none", "mean", "sum"))


class _WelschLoss(Operator):
    widens_on = autocast.EVERY_DEVICE
    samples = (
        Sample(
            "welsch_mean",
            "welsch_loss",
            ("input", "target"),
            sums=True,
            eager=lambda input, target: (1 - torch.exp(-((input - target) ** 2))).mean(),
        ),
        Sample(
            "welsch_none", "welsch_loss", ("input", "target"), {"beta": 2.5, "reduction": "none"}
        ),
    )

    def check(self, input: Tensor, target: Tensor, beta: float, reduction: str) -> None:
        _check_options(self.checks, beta, reduction)
        self.checks.broadcast("input", input, "target", target)

    def fake(self, input: Tensor, target: Tensor, beta: float, reduction: str) -> Tensor:
        both = binary.combined(input, target)
        if reduction == "none":
            return binary.empty_result(input, target, both.promoted)
        return input.new_empty((), dtype=both.promoted, device=both.device)

    def reference(self, input: Tensor, target: Tensor, beta: float, reduction: str) -> Tensor:
        both = binary.combined(input, target)
        dtype = widened(both.exact)
        z = clamp((input.to(dtype) - target.to(dtype)) / beta, -SATURATION, SATURATION)
        loss = -expm1(-z * z)
        if reduction != "none":
            loss = loss.mean() if reduction == "mean" else loss.sum()
        return loss.to(both.promoted)

    def backward(
        self, needs: Named, grad: Tensor, input: Tensor, target: Tensor, beta: float, reduction: str
    ) -> Gradients:
        input, target = binary.for_backward(input, target, needs.input, needs.target)
        grads = _backward(grad, input, target, beta, reduction, needs.input, needs.target)
        return {"input": grads[0], "target": grads[1]}

    def batched(
        self, in_dims: Named, input: Tensor, target: Tensor, beta: float, reduction: str
    ) -> Tensor:
        input, target, dtype = binary.batch_first(input, in_dims.input, target, in_dims.target)
        if autocast.is_enabled(input.device.type):
            dtype = widened(dtype)
        loss: Tensor = torch.ops.fused_ops._welsch_loss_widened(input, target, beta, "none")
        if reduction != "none":
            terms = loss.unsqueeze(-1).flatten(1)
            loss = terms.mean(1) if reduction == "mean" else terms.sum(1)
        return loss.to(dtype)

    def sharding(self, input: Tensor, target: Tensor, beta: float, reduction: str) -> Rule:
        count = math.prod(binary.combined(input, target).shape)

        def share_of_mean(op: Callable[..., Tensor], a: Tensor, b: Tensor, *_: object) -> Tensor:
            own = math.prod(binary.combined(a, b).shape)
            return op(a, b, beta, "mean") * (own / count) if own else op(a, b, beta, "sum")

        rule = binary.sharding(reduction == "none", input=input, target=target)
        rule.local = share_of_mean if reduction == "mean" and count else None
        return rule


def _backward_fake(
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    beta: float,
    reduction: str,
    needs_input: bool,
    needs_target: bool,
) -> tuple[Tensor, ...]:
    exact = binary.combined(input, target).exact
    as_they_are = exact == torch.float32 and torch.float32 in (input.dtype, target.dtype)
    return tuple(
        binary.empty_gradient(input, target, x.dtype if as_they_are else exact, needed)
        for x, needed in ((input, needs_input), (target, needs_target))
    )


_welsch_loss = register(_WelschLoss("welsch_loss"))
_backward = register_private("_welsch_loss_backward", _backward_fake)
