"""Shared by the operators whose two tensors broadcast together."""

import torch
from torch import Tensor

from fused_ops._checks import Combined
from fused_ops._layout import empty_like, same_shape
from fused_ops._registration import BatchDims


def empty_result(a: Tensor, b: Tensor, both: Combined, dtype: torch.dtype) -> Tensor:
    return empty_like(a, b, shape=both.shape, dtype=dtype, device=both.device)


def empty_gradient(
    a: Tensor, b: Tensor, both: Combined, dtype: torch.dtype, needed: bool
) -> Tensor:
    if needed:
        return empty_result(a, b, both, dtype)
    return a.new_empty(0, dtype=dtype, device=both.device)


def widen_if_summed(x: Tensor, other: Tensor, needs_grad: bool) -> Tensor:
    """Autograd sums the gradient of a broadcast tensor, so its terms must not be rounded first."""
    if not needs_grad or same_shape(x.shape[max(x.dim() - other.dim(), 0) :], other.shape):
        return x
    if same_shape(x.shape, torch.broadcast_shapes(x.shape, other.shape)):
        return x
    return x.to(torch.promote_types(x.dtype, torch.float32))


def batch_first(in_dims: BatchDims, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Under vmap, views that broadcast together with the batch as the first dimension."""
    rank = max(x.dim() - (dim is not None) for x, dim in zip((a, b), in_dims, strict=False))
    if rank == 0:  # Two scalars have an equal say in the dtype, although only one may be batched.
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)

    def align(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        x = x.movedim(dim, 0)
        return x[(slice(None), *[None] * (rank + 1 - x.dim()))]

    return align(a, in_dims[0]), align(b, in_dims[1])
