"""The small tensors on which formulas are tried, and what is observed of that."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, strided

from fused_ops._dispatch.checks import FLOAT_DTYPES, WIDEST_ROW
from fused_ops._runtime.library import has_kernels
from fused_ops._runtime.torch_private import PLAIN_TENSORS
from fused_ops.patching._tracing.steps import SMALL

PROBE_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What a formula raises for tensors that do not suit it."""


def probe(*shape: int, seed: int, dtype: torch.dtype = torch.float64) -> Tensor:
    """Values with nothing special about them. No global generator is touched."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, dtype=dtype, device="cpu", generator=generator)


def agree(actual: Any, expected: Tensor, *_: Tensor) -> bool:
    """Compares row by row, to the precision of float64. A NaN agrees only with a NaN."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    gaps = (actual - expected).where(~(actual.isnan() & expected.isnan()), 0)
    return bool((gaps.norm(dim=-1) <= 1e-10 * expected.nan_to_num().norm(dim=-1)).all())


@contextlib.contextmanager
def saved_tensors() -> Iterator[list[Tensor]]:
    """Switches autograd on, and lists what it saves."""
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        yield saved


def is_floating(tensor: Any, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> bool:
    """Whether it is a tensor that our kernels take."""
    return (
        type(tensor) in PLAIN_TENSORS
        and tensor.dtype in dtypes
        and tensor.layout == strided
        and not tensor.is_nested
        and has_kernels(tensor)
    )


def layout_of(tensor: Tensor) -> list[int]:
    """The strides that have an effect."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [step for size, step in axes if size > 1 and tensor.numel()]


class Miniature(NamedTuple):
    """A small tensor that is laid out like one of a call's, and broadcasts like it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def tensor(self, seed: int, is_exact: bool = False) -> Tensor:
        widest = torch.promote_types(self.dtype, torch.float64)
        axes = zip(self.shape, self.strides, strict=True)
        extent = 1 + sum(max(size - 1, 0) * step for size, step in axes)
        values = probe(extent, seed=seed, dtype=widest).to(widest if is_exact else self.dtype)
        is_trained = self.requires_grad and not is_exact
        return values.as_strided(self.shape, self.strides).requires_grad_(is_trained)


def miniatures_of(tensors: Sequence[Tensor]) -> tuple[Miniature, ...]:
    """A miniature of each tensor, with the same last size.

    None if any tensor does not suit our kernels.
    """
    dtypes = *FLOAT_DTYPES, torch.complex64, torch.complex128
    for tensor in tensors:
        if not is_floating(tensor, dtypes) or tensor.device != tensors[0].device:
            return ()
        steps = [*filter(None, layout_of(tensor))]
        if len(set(steps)) < len(steps) or max(tensor.shape[-1:], default=0) > WIDEST_ROW:
            return ()
    large = sorted({size for tensor in tensors for size in tensor.shape[:-1] if size > SMALL})
    shrunk = {size: SMALL + 1 + index for index, size in enumerate(large)}
    return tuple(_miniature(tensor, shrunk) for tensor in tensors)


def _miniature(tensor: Tensor, shrunk: dict[int, int]) -> Miniature:
    shape = *(shrunk.get(size, size) for size in tensor.shape[:-1]), *tensor.shape[-1:]
    strides, step, real_step = [0] * len(shape), 1, 1
    axes = zip(tensor.stride(), tensor.shape, range(len(shape)), strict=True)
    for real_stride, size, dim in sorted(axes):
        if real_stride:
            has_gap = size > 1 and real_stride != real_step
            strides[dim] = step = step * (2 if has_gap else 1)
            if size > 1:
                step, real_step = step * shape[dim], real_stride * size
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    return Miniature(shape, tuple(strides), tensor.dtype, is_trained)
