"""The description of welsch_loss with a number for beta, and no weight."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch import autocast, binary
from fused_ops._dispatch.checks import Checks, widened
from fused_ops._dispatch.formulas import SATURATION, clamp, expm1
from fused_ops._dispatch.layout import is_known_true
from fused_ops._dispatch.operator import Call, Gradients, Named, Operator
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule


def check_options(checks: Checks, beta: float, reduction: str) -> None:
    if not 1e-18 <= beta <= 1e18:
        checks.fail(f"beta must be in [1e-18, 1e18], but got {beta:g}")
    checks.choice("reduction", reduction, ("none", "mean", "sum"))


def empty_loss(input: Tensor, target: Tensor, reduction: str) -> Tensor:
    both = binary.combined(input, target)
    if reduction == "none":
        return binary.empty_result(input, target, both.promoted)
    return input.new_empty((), dtype=both.promoted, device=both.device)


def warn_of_all_pairs(input: Tensor, target: Tensor, *_: object) -> None:
    """Such as from shapes (N, 1) and (N,). With as many dimensions in both, it is meant."""
    if input.dim() == target.dim() or input.is_nested or target.is_nested:
        return
    short, long = sorted((input.shape, target.shape), key=len)
    lost = zip(reversed(short), reversed(long), strict=False)
    grows = any(is_known_true(n == 1) and is_known_true(m != 1) for m, n in lost)
    if grows and any(is_known_true(size != 1) for size in long[: -len(short)]):
        warnings.warn(
            f"fused_ops.welsch_loss: input has shape {list(input.shape)} and target "
            f"{list(target.shape)}, so each element of one meets several of the other. "
            "If you mean that, give them as many dimensions",
            stacklevel=1,
        )


class WelschOperator(Operator):
    widens_on = autocast.EVERY_DEVICE

    def around_kernel(self, call: Call) -> Call:
        def warning_first(*args: Any) -> Any:
            warn_of_all_pairs(*args)
            return call(*args)

        return warning_first


class WelschLoss(WelschOperator):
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
        check_options(self.checks, beta, reduction)
        self.checks.broadcast("input", input, "target", target)

    def fake(self, input: Tensor, target: Tensor, beta: float, reduction: str) -> Tensor:
        return empty_loss(input, target, reduction)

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


_backward = register_private("_welsch_loss_backward", _backward_fake)
