"""Activations that are summed as they are computed, and never stored."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops import reference
from fused_ops._autocast import register_widening
from fused_ops._checks import Checks
from fused_ops._layout import dense_strides, empty_like
from fused_ops._registration import Gradients, Operator, register, register_private


def gelu_sum(x: Tensor, dim: int = 0, keepdim: bool = False, approximate: str = "none") -> Tensor:
    """`F.gelu(x, approximate=approximate).sum(dim, keepdim)`, in one pass over `x`."""
    result: Tensor = torch.ops.fused_ops.gelu_sum(x, dim, keepdim, approximate)
    return result


def _fake(x: Tensor, dim: int, keepdim: bool, approximate: str) -> Tensor:
    checks = Checks("gelu_sum")
    checks.approximation(approximate)
    checks.summed(x, dim)
    if x.dim() == 0:
        return x.new_empty(())
    shape = list(x.shape)
    shape[dim] = 1
    strides = list(dense_strides(shape, (shape, x.stride())))
    if not keepdim:
        del shape[dim], strides[dim]
    return x.new_empty_strided(shape, strides)


def _backward(needs: Sequence[bool], grad: Tensor, x: Tensor, *options: Any) -> Gradients:
    return [torch.ops.fused_ops._gelu_sum_backward.default(grad, x, *options)]


def _batched(
    in_dims: Sequence[Any], x: Tensor, dim: int, keepdim: bool, approximate: str
) -> Tensor:
    x = x.movedim(in_dims[0], 0)
    if x.dim() == 1:
        return gelu_sum(x[None], 0, False, approximate)
    return gelu_sum(x, dim + (dim >= 0), keepdim, approximate)


_OPERATOR = Operator("gelu_sum", _fake, reference.gelu_sum, _backward, _batched)
register(_OPERATOR)
register_widening(_OPERATOR, ["cuda"])  # As for torch.sum.
register_private("_gelu_sum_backward", lambda grad, x, *options: empty_like(x))
