"""Shared by the operators whose two tensors broadcast together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._checks import Combined, widened
from fused_ops._layout import empty_like, same_shape
from fused_ops._registration import BatchDims, Gradients


def empty_result(a: Tensor, b: Tensor, both: Combined, dtype: torch.dtype) -> Tensor:
    return empty_like(a, b, shape=both.shape, dtype=dtype, device=both.device)


def empty_gradient(
    a: Tensor, b: Tensor, both: Combined, dtype: torch.dtype, needed: bool
) -> Tensor:
    if needed:
        return empty_result(a, b, both, dtype)
    return a.new_empty(0, dtype=dtype, device=both.device)


def _widen_if_summed(x: Tensor, other: Tensor, needs_grad: bool) -> Tensor:
    """Autograd sums the gradient of a broadcast tensor, so its terms must not be rounded first."""
    if not needs_grad or same_shape(x.shape[max(x.dim() - other.dim(), 0) :], other.shape):
        return x
    if same_shape(x.shape, torch.broadcast_shapes(x.shape, other.shape)):
        return x
    return x.to(widened(x.dtype))


def backward_by(kernel: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """`kernel` takes the gradient, the operator's arguments, and which gradients are needed."""

    def backward(
        needs: Sequence[bool], grad: Tensor, a: Tensor, b: Tensor, *options: Any
    ) -> Gradients:
        a, b = _widen_if_summed(a, b, needs[0]), _widen_if_summed(b, a, needs[1])
        return kernel(grad, a, b, *options, *needs[:2])

    return backward


def batch_first(in_dims: BatchDims, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """For vmap: views that broadcast with the batch first, and one example's result dtype."""
    ranks = a.dim() - (in_dims[0] is not None), b.dim() - (in_dims[1] is not None)
    rank, dtype = max(ranks), torch.promote_types(a.dtype, b.dtype)
    if rank == 0:  # Two scalars have an equal say in the dtype, although only one may be batched.
        a, b = a.to(dtype), b.to(dtype)
    elif min(ranks) == 0:
        dtype = a.dtype if ranks[0] else b.dtype

    def align(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        x = x.movedim(dim, 0)
        return x[(slice(None), *[None] * (rank + 1 - x.dim()))]

    return align(a, in_dims[0]), align(b, in_dims[1]), dtype
