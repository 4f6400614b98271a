"""Activations that are summed as they are computed, and never stored."""

# mypy: no-warn-return-any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.formulas import ACTIVATIONS, GELUS
from fused_ops._dispatch.layout import dense_strides, empty_like
from fused_ops._dispatch.operator import Gradients, Named, Operator
from fused_ops._dispatch.registration import register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule


def gelu_sum(x: Tensor, dim: int = 0, keepdim: bool = False, approximate: str = "none") -> Tensor:
    """`F.gelu(x, approximate=approximate).sum(dim, keepdim)`, in one pass over `x`."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.gelu_sum(x, dim, keepdim, approximate)
    return _gelu_sum(x, dim, keepdim, approximate)


class _GeluSum(Operator):
    widens_on = ("cuda",)  # As torch.sum does.
    samples = (
        Sample("gelu_sum", "gelu_sum", sums=True, eager=lambda x: F.gelu(x).sum(0)),
        Sample(
            "gelu_sum_last",
            "gelu_sum",
            options={"dim": -1, "keepdim": True, "approximate": "tanh"},
            sums=True,
        ),
    )

    def check(self, x: Tensor, dim: int, keepdim: bool, approximate: str) -> None:
        self.checks.choice("approximate", approximate, GELUS)
        self.checks.floating("x", x)
        self.checks.index("dim", dim, max(x.dim(), 1))

    def fake(self, x: Tensor, dim: int, keepdim: bool, approximate: str) -> Tensor:
        if x.dim() == 0:
            return x.new_empty(())
        shape = list(x.shape)
        shape[dim] = 1
        strides = list(dense_strides(shape, (shape, x.stride())))
        if not keepdim:
            del shape[dim], strides[dim]
        return x.new_empty_strided(shape, strides)

    def reference(self, x: Tensor, dim: int, keepdim: bool, approximate: str) -> Tensor:
        terms = ACTIVATIONS[GELUS[approximate]](x.to(widened(x.dtype)))
        return terms.sum(dim, keepdim).to(x.dtype)

    def backward(
        self, needs: Named, grad: Tensor, x: Tensor, dim: int, keepdim: bool, approximate: str
    ) -> Gradients:
        return {"x": _gelu_sum_backward(grad, x, dim, keepdim, approximate)}

    def batched(
        self, in_dims: Named, x: Tensor, dim: int, keepdim: bool, approximate: str
    ) -> Tensor:
        x = x.movedim(in_dims.x, 0)
        if x.dim() == 1:
            return gelu_sum(x[None], 0, False, approximate)
        return gelu_sum(x, dim + (dim >= 0), keepdim, approximate)

    def sharding(self, x: Tensor, dim: int, keepdim: bool, approximate: str) -> Rule:
        labels, summed = range(x.dim()), dim % max(x.dim(), 1)
        result = [None if d == summed else d for d in labels if keepdim or d != summed]
        return Rule({"x": labels}, [result])


_gelu_sum = register(_GeluSum("gelu_sum"))
_gelu_sum_backward = register_private("_gelu_sum_backward", lambda grad, x, *_: empty_like(x))
