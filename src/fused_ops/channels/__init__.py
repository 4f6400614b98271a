"""The group norm of images, videos and sounds, with the activation that follows it."""

# mypy: no-warn-return-any

import torch
from torch import Tensor

from fused_ops._dispatch.registration import quick_overload, register
from fused_ops.channels._group_norm import GroupNorm


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    """`activation(F.group_norm(x, groups, weight, bias, eps))`, in the dtype and layout of `x`.

    Args:
        x: `[samples, channels, ...]`. It is fastest if contiguous or channels-last.
        groups: It divides the channels.
        weight: A value for each channel, of any floating dtype, or None.
        bias: The same.
        eps: Added to the variance.
        activation: One that `glu` takes, or None.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.group_norm(x, groups, weight, bias, eps, activation)
    return _group_norm(x, groups, weight, bias, eps, activation)


register(GroupNorm("group_norm"))
_group_norm = quick_overload("group_norm")
