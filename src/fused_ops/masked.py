"""Copies one row's values into every row, where a mask is set."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_ops import reference
from fused_ops._checks import Checks
from fused_ops._layout import empty_like
from fused_ops._registration import BatchDims, Gradients, Operator, register, register_private


def broadcast_mask(x: Tensor, mask: Tensor, src: int = 0) -> Tensor:
    """`torch.where(mask, x[src], x)`.

    Args:
        x: A tensor of any dtype. Its first dimension counts the rows.
        mask: A bool tensor on the device of `x` that broadcasts to `x.shape[1:]`.
        src: The row whose values the others take.
    """
    result: Tensor = torch.ops.fused_ops.broadcast_mask(x, mask, src)
    return result


def _fake(x: Tensor, mask: Tensor, src: int) -> Tensor:
    Checks("broadcast_mask").masked(x, mask, src)
    return empty_like(x)


def _backward(needs: Sequence[bool], grad: Tensor, x: None, mask: Tensor, src: int) -> Gradients:
    kernel = torch.ops.fused_ops._broadcast_mask_backward.default
    if grad.is_complex():
        parts = torch.view_as_real(grad.resolve_conj()).contiguous()
        return [torch.view_as_complex(kernel(parts, mask[..., None], src))]
    return [kernel(grad, mask, src)]


def _batched(in_dims: BatchDims, x: Tensor, mask: Tensor, src: int) -> Tensor:
    """The batch becomes the first dimension of a row."""
    x = x.unsqueeze(1) if in_dims[0] is None else x.movedim(in_dims[0], 1)
    if in_dims[1] is not None:
        mask = mask.movedim(in_dims[1], 0)
        mask = mask[(slice(None), *[None] * (x.dim() - 1 - mask.dim()))]
        x = x.expand(-1, mask.shape[0], *x.shape[2:])
    return broadcast_mask(x, mask, src).movedim(1, 0)


register(
    Operator("broadcast_mask", _fake, reference.broadcast_mask, _backward, _batched, linear=True)
)
register_private("_broadcast_mask_backward", lambda grad, mask, src: empty_like(grad))
