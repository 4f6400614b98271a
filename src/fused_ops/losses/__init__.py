"""Cross-entropy over the last dimension, alone and with the layer that makes its logits."""

# mypy: no-warn-return-any

import torch
from torch import Tensor

from fused_ops._dispatch.registration import register
from fused_ops.losses._log_probs import LinearLogProbs
from fused_ops.losses._operators import CrossEntropy, LinearCrossEntropy

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_log_probs"]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` of the widened logits, in float32 (float64 for float64).

    Args:
        logits: With the classes in the last dimension.
        target: A class for each row, as int64 or int32.
        ignore_index: A row with this target does not count.
        reduction: "none", "mean" or "sum".
        label_smoothing: The share of the target that is spread over all classes.
        softcap: First maps the logits to `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * logsumexp²` to each counted row.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.cross_entropy(
            logits, target, ignore_index, reduction, label_smoothing, softcap, z_loss
        )
    return _cross_entropy(logits, target, ignore_index, reduction, label_smoothing, softcap, z_loss)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy` of `F.linear(x, weight, bias)`, which holds at most 1 GiB of logits.

    A mean or a sum finds its gradients at once, so use `no_grad` where no backward follows.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.linear_cross_entropy(
            x, weight, target, bias, ignore_index, reduction, label_smoothing, softcap, z_loss
        )
    return _linear_cross_entropy(
        x, weight, target, bias, ignore_index, reduction, label_smoothing, softcap, z_loss
    )


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its target, and its entropy, for `F.linear(x, weight, bias)`.

    The logits are capped, and then divided by `temperature`. Both results are float32 (float64 for
    float64), differentiable, and 0 in an ignored row. It holds at most 1 GiB of logits.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.linear_log_probs(
            x, weight, target, bias, ignore_index, temperature, softcap
        )
    return _linear_log_probs(x, weight, target, bias, ignore_index, temperature, softcap)


_cross_entropy = register(CrossEntropy("cross_entropy"))
_linear_cross_entropy = register(LinearCrossEntropy("linear_cross_entropy"))
_linear_log_probs = register(LinearLogProbs("linear_log_probs"))
