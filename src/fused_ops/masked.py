"""Copies one row's values into every row, where a mask is set."""

# mypy: no-warn-return-any

from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.binary import align_batch
from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.layout import empty_like, is_known_true
from fused_ops._dispatch.operator import (
    Gradients,
    Named,
    Operator,
    anywhere_like,
    batch_first,
    batch_size,
)
from fused_ops._dispatch.registration import register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule, aligned


def broadcast_mask(x: Tensor, mask: Tensor, src: int = 0, dim: int = 0) -> Tensor:
    """`torch.where(mask, x.narrow(dim, src, 1), x)`.

    Args:
        x: A tensor of any dtype.
        mask: A bool tensor on the device of `x` that broadcasts to its shape.
        src: The slice whose values the others take.
        dim: The dimension that counts the slices. By default they are rows.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.broadcast_mask(x, mask, src, dim)
    if type(dim) is int and dim == 0:
        return _broadcast_mask(x, mask, src)
    return _broadcast_mask_dim(x, mask, src, dim)


def _check_mask(checks: Checks, mask: Tensor) -> None:
    checks.dense("mask", mask)
    if mask.dtype != torch.bool:
        checks.fail(f"mask must be torch.bool, but got {mask.dtype}. Pass mask.bool()")


def _stripes(x: Tensor) -> Tensor:
    """Every third position of the last dimension of a row."""
    if x.dim() == 1:
        return torch.ones((), dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[-1], device=x.device) % 3 == 0


def _diagonals(x: Tensor) -> Tensor:
    """A mask that changes along every dimension."""
    positions = [torch.arange(size, device=x.device) for size in x.shape]
    return torch.stack(torch.meshgrid(positions, indexing="ij")).sum(0) % 3 == 0


class _BroadcastMask(Operator):
    samples: tuple[Sample, ...] = (
        Sample(
            "broadcast_mask",
            "broadcast_mask",
            options={"mask": _stripes, "src": -1},
            sums=True,
            eager=lambda x, mask, src: torch.where(mask, x[src], x),
        ),
    )

    def check(self, x: Tensor, mask: Tensor, src: int, dim: int = 0) -> None:
        checks = self.checks
        checks.dense("x", x)
        checks.has_dimensions("x", x)
        _check_mask(checks, mask)
        if mask.device != x.device:
            devices = f"on {x.device} like x, but got {mask.device}"
            checks.fail(f"mask must be {devices}. Pass mask.to(x.device)")
        checks.broadcasts_to("mask", mask, x.shape)
        checks.index("dim", dim, x.dim())
        if not is_known_true(x.shape[dim] == 0):
            checks.index("src", src, x.shape[dim])

    def fake(self, x: Tensor, *_: Any) -> Tensor:
        return empty_like(x)

    def reference(self, x: Tensor, mask: Tensor, src: int, dim: int = 0) -> Tensor:
        if is_known_true(x.shape[dim] == 0):
            return x.clone()
        return torch.where(mask, x.select(dim, src).unsqueeze(dim), x)

    def saves(self, needs: Named) -> tuple[str, ...]:
        return ("mask",)

    def backward(
        self, needs: Named, grad: Tensor, x: None, mask: Tensor, src: int, dim: int = 0
    ) -> Gradients:
        dim %= grad.dim()
        if grad.is_complex():
            parts = torch.view_as_real(grad.resolve_conj()).contiguous()
            return {"x": torch.view_as_complex(_backward(parts, mask[..., None], src, dim))}
        return {"x": _backward(grad, mask, src, dim)}

    def differentiable_backward(self, needs: Named, grad: Tensor, x: None, *rest: Any) -> Gradients:
        return super().differentiable_backward(needs, grad, anywhere_like(grad), *rest)

    def batched(self, in_dims: Named, x: Tensor, mask: Tensor, src: int, dim: int = 0) -> Tensor:
        x = batch_first(x, in_dims.x, batch_size(in_dims, x, mask))
        return broadcast_mask(
            x, align_batch(mask, in_dims.mask, x.dim() - 1), src, dim + (dim >= 0)
        )

    def sharding(self, x: Tensor, mask: Tensor, src: int, dim: int = 0) -> Rule:
        def labels(tensor: Tensor) -> list[Any]:
            return [None if d == dim % x.dim() else d for d in aligned(tensor, x.shape)]

        return Rule({"x": labels(x), "mask": labels(mask)}, [labels(x)])


class _BroadcastMaskDim(_BroadcastMask):
    samples = (
        Sample(
            "broadcast_mask_dim",
            "broadcast_mask",
            options={"mask": _diagonals, "src": 0, "dim": -1},
            sums=True,
            suffix="dim",
        ),
    )


_broadcast_mask = register(_BroadcastMask("broadcast_mask"))
_broadcast_mask_dim = register(_BroadcastMaskDim("broadcast_mask.dim"))
_backward = register_private("_broadcast_mask_backward.dim", lambda grad, *_: empty_like(grad))
