"""The Welsch loss, which stops growing for large residuals and so ignores outliers."""

from typing import Any

import torch
from torch import Tensor

from fused_ops import _binary, reference
from fused_ops._autocast import register_widening
from fused_ops._checks import Checks, widened
from fused_ops._registration import BatchDims, Gradients, Operator, register, register_private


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
    result: Tensor = torch.ops.fused_ops.welsch_loss(input, target, beta, reduction)
    return result


def _fake(input: Tensor, target: Tensor, beta: float, reduction: str) -> Tensor:
    checks = Checks("welsch_loss")
    checks.welsch(beta, reduction)
    both = checks.combine("input", input, "target", target)
    if reduction == "none":
        return _binary.empty_result(input, target, both, both.promoted)
    return input.new_empty((), dtype=both.promoted, device=both.device)


def _backward_fake(grad: Tensor, input: Tensor, target: Tensor, *options: Any) -> Gradients:
    both = Checks("_welsch_loss_backward").combine("input", input, "target", target)
    as_they_are = both.exact == torch.float32 and torch.float32 in (input.dtype, target.dtype)
    return tuple(
        _binary.empty_gradient(input, target, both, x.dtype if as_they_are else both.exact, needed)
        for x, needed in zip((input, target), options[-2:], strict=True)
    )


def _batched(
    in_dims: BatchDims, input: Tensor, target: Tensor, beta: float, reduction: str
) -> Tensor:
    input, target, dtype = _binary.batch_first(in_dims, input, target)
    if torch.amp.is_autocast_available(input.device.type) and torch.is_autocast_enabled(
        input.device.type
    ):
        dtype = widened(dtype)
    loss: Tensor = torch.ops.fused_ops._welsch_loss_widened(input, target, beta, "none")
    if reduction != "none":
        terms = loss.unsqueeze(-1).flatten(1)
        loss = terms.mean(1) if reduction == "mean" else terms.sum(1)
    return loss.to(dtype)


_backward = _binary.backward_by(torch.ops.fused_ops._welsch_loss_backward.default)
_OPERATOR = Operator("welsch_loss", _fake, reference.welsch_loss, _backward, _batched)
register(_OPERATOR)
register_widening(_OPERATOR)
register_private("_welsch_loss_backward", _backward_fake)
