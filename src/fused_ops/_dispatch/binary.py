"""Shared by the operators whose two tensors broadcast together."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.layout import empty_like, same_shape
from fused_ops._dispatch.sharding import Rule, aligned


class Combined(NamedTuple):
    """What two floating-point tensors broadcast and promote to."""

    shape: torch.Size
    device: torch.device
    exact: torch.dtype  # This dtype can hold the values of both tensors.
    promoted: torch.dtype  # PyTorch's result type, in which a 0-dim tensor has no say.


def combined(a: Tensor, b: Tensor) -> Combined:
    exact = torch.promote_types(a.dtype, b.dtype)
    sized = [t.dtype for t in (a, b) if t.dim() > 0]
    return Combined(
        torch.broadcast_shapes(a.shape, b.shape),
        b.device if a.dim() == 0 and a.device.type == "cpu" else a.device,
        exact,
        sized[0] if len(sized) == 1 else exact,
    )


def empty_result(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    both = combined(a, b)
    return empty_like(a, b, shape=both.shape, dtype=dtype, device=both.device)


def empty_gradient(a: Tensor, b: Tensor, dtype: torch.dtype, needed: bool) -> Tensor:
    if needed:
        return empty_result(a, b, dtype)
    return a.new_empty(0, dtype=dtype, device=combined(a, b).device)


def for_backward(a: Tensor, b: Tensor, needs_a: bool, needs_b: bool) -> tuple[Tensor, Tensor]:
    """Autograd sums the gradient of a broadcast tensor, so its terms must not be rounded first."""
    if same_shape(a.shape, b.shape):
        return a, b
    shape = torch.broadcast_shapes(a.shape, b.shape)

    def widen_if_summed(x: Tensor, needed: bool) -> Tensor:
        return x.to(widened(x.dtype)) if needed and not same_shape(x.shape, shape) else x

    return widen_if_summed(a, needs_a), widen_if_summed(b, needs_b)


def batch_first(
    a: Tensor, a_dim: int | None, b: Tensor, b_dim: int | None
) -> tuple[Tensor, Tensor, torch.dtype]:
    """For vmap: views that broadcast with the batch first, and one example's result dtype."""
    ranks = a.dim() - (a_dim is not None), b.dim() - (b_dim is not None)
    rank, dtype = max(ranks), torch.promote_types(a.dtype, b.dtype)
    if rank == 0:  # Two scalars have an equal say in the dtype, although only one may be batched.
        a, b = a.to(dtype), b.to(dtype)
    elif min(ranks) == 0:
        dtype = a.dtype if ranks[0] else b.dtype

    return align_batch(a, a_dim, rank), align_batch(b, b_dim, rank), dtype


def align_batch(x: Tensor, dim: int | None, rank: int) -> Tensor:
    """A view that broadcasts with a batch, first, of examples that have this rank."""
    if dim is None:
        return x
    x = x.movedim(dim, 0)
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def sharding(keeps_shape: bool = True, **tensors: Tensor) -> Rule:
    shape = combined(*tensors.values()).shape
    labels = {name: aligned(tensor, shape) for name, tensor in tensors.items()}
    return Rule(labels, [range(len(shape) if keeps_shape else 0)])
