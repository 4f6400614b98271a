"""The Welsch loss, which stops growing for large residuals and so ignores outliers."""

# mypy: no-warn-return-any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_ops._dispatch.registration import register
from fused_ops._dispatch.tensor_options import is_more_than_a_number
from fused_ops.welsch._plain import WelschLoss, warn_of_all_pairs
from fused_ops.welsch._weighted import WeightedWelschLoss, WelschLossWithTensorBeta


def welsch_loss(
    input: Tensor,
    target: Tensor,
    beta: int | float | Tensor = 1.0,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`weight * (1 - exp(-((input - target) / beta)²))`, differentiable in every tensor.

    Args:
        input: The predictions.
        target: A tensor that broadcasts with `input`.
        beta: The residual at which the loss reaches 63% of its maximum. A number in [1e-18, 1e18],
            or a tensor that broadcasts to the residuals.
        reduction: "none", "mean" or "sum". A mean divides by the sum of the terms' weights.
        weight: A tensor that broadcasts to the residuals. Where it is 0, they may be NaN.
    """
    if torch.jit.is_scripting():
        if isinstance(beta, Tensor):
            return torch.ops.fused_ops.welsch_loss(input, target, beta, reduction, weight)
        number = float(beta) if isinstance(beta, int) else beta
        if weight is None:
            return torch.ops.fused_ops.welsch_loss(input, target, number, reduction)
        return torch.ops.fused_ops.welsch_loss(input, target, number, reduction, weight)
    if isinstance(input, Tensor) and isinstance(target, Tensor) and not is_dynamo_compiling():
        warn_of_all_pairs(input, target)  # The short path and inference mode skip the kernel.
    if type(beta) is not float and is_more_than_a_number(beta):
        return _with_tensor_beta(input, target, beta, reduction, weight)
    if weight is None:
        return _plain_loss(input, target, beta, reduction)
    return _weighted_loss(input, target, beta, reduction, weight)


_plain_loss = register(WelschLoss("welsch_loss"))
_weighted_loss = register(WeightedWelschLoss("welsch_loss.weighted"))
_with_tensor_beta = register(WelschLossWithTensorBeta("welsch_loss.tensor_beta"))
