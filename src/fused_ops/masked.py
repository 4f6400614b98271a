"""Copies one row's values into every row, where a mask is set."""

# mypy: no-warn-return-any

import torch
from torch import Tensor

from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.layout import empty_like, holds
from fused_ops._dispatch.operator import Gradients, Named, Operator, anywhere_like
from fused_ops._dispatch.registration import register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule, aligned


def broadcast_mask(x: Tensor, mask: Tensor, src: int = 0) -> Tensor:
    """`torch.where(mask, x[src], x)`.

    Args:
        x: A tensor of any dtype. Its first dimension counts the rows.
        mask: A bool tensor on the device of `x` that broadcasts to `x.shape[1:]`.
        src: The row whose values the others take.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.broadcast_mask(x, mask, src)
    return _broadcast_mask(x, mask, src)


def _check_mask(checks: Checks, mask: Tensor) -> None:
    checks.dense("mask", mask)
    if mask.dtype != torch.bool:
        checks.fail(f"mask must be torch.bool, but got {mask.dtype}. Pass mask.bool()")


def _stripes(x: Tensor) -> Tensor:
    """Every third position of the last dimension of a row."""
    if x.dim() == 1:
        return torch.ones((), dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[-1], device=x.device) % 3 == 0


class _BroadcastMask(Operator):
    samples = (
        Sample(
            "broadcast_mask",
            "broadcast_mask",
            options={"mask": _stripes, "src": -1},
            sums=True,
            eager=lambda x, mask, src: torch.where(mask, x[src], x),
        ),
    )

    def check(self, x: Tensor, mask: Tensor, src: int) -> None:
        checks = self.checks
        checks.dense("x", x)
        checks.has_dimensions("x", x)
        _check_mask(checks, mask)
        if mask.device != x.device:
            devices = f"on {x.device} like x, but got {mask.device}"
            checks.fail(f"mask must be {devices}. Pass mask.to(x.device)")
        sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
        if mask.dim() >= x.dim() or any(holds(m != n) and holds(m != 1) for m, n in sizes):
            shapes = f"shape {list(x.shape[1:])}, but got {list(mask.shape)}"
            checks.fail(f"mask must broadcast to one row of x, {shapes}")
        if not holds(x.shape[0] == 0):
            checks.index("src", src, x.shape[0])

    def fake(self, x: Tensor, mask: Tensor, src: int) -> Tensor:
        return empty_like(x)

    def reference(self, x: Tensor, mask: Tensor, src: int) -> Tensor:
        return x.clone() if holds(x.shape[0] == 0) else torch.where(mask, x[src], x)

    def saves(self, needs: Named) -> tuple[str, ...]:
        return ("mask",)

    def backward(self, needs: Named, grad: Tensor, x: None, mask: Tensor, src: int) -> Gradients:
        if grad.is_complex():
            parts = torch.view_as_real(grad.resolve_conj()).contiguous()
            return {"x": torch.view_as_complex(_backward(parts, mask[..., None], src))}
        return {"x": _backward(grad, mask, src)}

    def differentiable_backward(
        self, needs: Named, grad: Tensor, x: None, mask: Tensor, src: int
    ) -> Gradients:
        return super().differentiable_backward(needs, grad, anywhere_like(grad), mask, src)

    def batched(self, in_dims: Named, x: Tensor, mask: Tensor, src: int) -> Tensor:
        """The batch becomes the first dimension of a row."""
        x = x.unsqueeze(1) if in_dims.x is None else x.movedim(in_dims.x, 1)
        if in_dims.mask is not None:
            mask = mask.movedim(in_dims.mask, 0)
            mask = mask[(slice(None), *[None] * (x.dim() - 1 - mask.dim()))]
            x = x.expand(-1, mask.shape[0], *x.shape[2:])
        return broadcast_mask(x, mask, src).movedim(1, 0)

    def sharding(self, x: Tensor, mask: Tensor, src: int) -> Rule:
        labels = [None, *range(1, x.dim())]
        return Rule({"x": labels, "mask": aligned(mask, x.shape)}, [labels])


_broadcast_mask = register(_BroadcastMask("broadcast_mask"))
_backward = register_private("_broadcast_mask_backward", lambda grad, mask, src: empty_like(grad))
