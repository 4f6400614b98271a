"""Small tensors that are laid out like a call's, and broadcast like them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, strided

from fused_ops._dispatch.checks import FLOAT_DTYPES, WIDEST_ROW
from fused_ops._runtime.library import has_kernels
from fused_ops._runtime.torch_private import PLAIN_TENSORS
from fused_ops.patching._fusing.formula import probe
from fused_ops.patching._tracing.steps import SMALL


def is_floating(tensor: Any, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> bool:
    """Whether it is a tensor that our kernels take."""
    return (
        type(tensor) in PLAIN_TENSORS
        and tensor.dtype in dtypes
        and tensor.layout == strided
        and not tensor.is_nested
        and has_kernels(tensor)
    )


class Miniature(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def tensor(self, seed: int, is_exact: bool = False) -> Tensor:
        widest = torch.promote_types(self.dtype, torch.float64)
        extent = 1 + sum(
            max(n - 1, 0) * step for n, step in zip(self.shape, self.strides, strict=True)
        )
        values = probe(extent, seed=seed, dtype=widest).to(widest if is_exact else self.dtype)
        return values.as_strided(self.shape, self.strides).requires_grad_(
            self.requires_grad and not is_exact
        )


def miniatures_of(tensors: Sequence[Tensor]) -> tuple[Miniature, ...]:
    """None at all if one does not suit our kernels. Each keeps the size of its last dimension."""
    dtypes = *FLOAT_DTYPES, torch.complex64, torch.complex128
    for tensor in tensors:
        if not is_floating(tensor, dtypes) or tensor.device != tensors[0].device:
            return ()
        steps = [
            step
            for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            if size > 1 and step
        ]
        if len(set(steps)) < len(steps) or max(tensor.shape[-1:], default=0) > WIDEST_ROW:
            return ()
    large = sorted({size for tensor in tensors for size in tensor.shape[:-1] if size > SMALL})
    shrunk = {size: SMALL + 1 + index for index, size in enumerate(large)}
    return tuple(_miniature(tensor, shrunk) for tensor in tensors)


def _miniature(tensor: Tensor, shrunk: dict[int, int]) -> Miniature:
    shape = *(shrunk.get(size, size) for size in tensor.shape[:-1]), *tensor.shape[-1:]
    strides, step, real_step = [0] * len(shape), 1, 1
    for real_stride, size, dim in sorted(
        zip(tensor.stride(), tensor.shape, range(len(shape)), strict=True)
    ):
        if real_stride:
            has_gap = size > 1 and real_stride != real_step
            strides[dim] = step = step * (2 if has_gap else 1)
            if size > 1:
                step, real_step = step * shape[dim], real_stride * size
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    return Miniature(shape, tuple(strides), tensor.dtype, is_trained)
