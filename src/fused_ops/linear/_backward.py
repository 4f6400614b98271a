"""The linear operators' backward: one kernel of ours, then PyTorch's matrix products."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.operator import Named
from fused_ops._dispatch.registration import register_private

# The elements of a weight's gradient from which its product alone has a tile for every
# multiprocessor. Below that, one product for two gradients is worth copying them apart.
_FILLS_THE_GPU = 2**22


def like_rows_of(grad: Tensor, rows: Tensor) -> Tensor:
    """Undoes `as_rows`."""
    return rows if grad.dim() == 2 else rows.view(*grad.shape[:-1], rows.shape[1])


def through_both(
    needs: Named,
    grad: Tensor,
    both: Tensor,
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    sums: Tensor,
) -> dict[str, Tensor | None]:
    """From the gradients of gate and value side by side, and their column sums."""
    found: dict[str, Tensor | None] = {}
    gate_grad, value_grad = both.chunk(2, 1)
    if needs.x:
        rows = gate_grad.mm(gate_weight)
        torch.addmm(rows, value_grad, value_weight, out=rows)  # FlopCounterMode misses `addmm_`.
        found["x"] = like_rows_of(grad, rows)
    trains_both, width = needs.gate_weight and needs.value_weight, gate_grad.shape[1]
    # cuBLAS is slow on halves that are not aligned to 16 bytes.
    if trains_both and (width * x.shape[-1] < _FILLS_THE_GPU or width % 8):
        found["gate_weight"], found["value_weight"] = _owned_halves(both.t().mm(as_rows(x)))
    else:
        found["gate_weight"] = gate_grad.t().mm(as_rows(x)) if needs.gate_weight else None
        found["value_weight"] = value_grad.t().mm(as_rows(x)) if needs.value_weight else None
    if needs.gate_bias or needs.value_bias:
        found["gate_bias"], found["value_bias"] = _owned_halves(sums)
    return found


def _owned_halves(both: Tensor) -> tuple[Tensor, Tensor]:
    """Savers and optimisers expect each gradient to have memory of its own."""
    first, second = both.chunk(2)
    return first.clamp(-math.inf), second.clamp(-math.inf)  # Inductor would drop a `clone`.


class LayerGradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def through_layer(
    grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool, needs_bias: bool
) -> LayerGradients:
    """`F.linear`'s backward in steps that have derivatives. `grad` has x's leading dimensions."""
    rows = grad.reshape(row_count(grad), grad.shape[-1])
    return LayerGradients(
        grad @ weight if needs_x else None,
        rows.t() @ x.reshape(len(rows), x.shape[-1]) if needs_weight else None,
        rows.sum(0) if needs_bias else None,
    )


def row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def _gate_gradients_fake(
    grad: Tensor,
    out_weight: Tensor | None,
    gate: Tensor,
    value: Tensor,
    activation: str,
    packing: str,
    needs_product: bool,
    needs_sums: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = gate.shape
    return (
        gate.new_empty((rows, 2 * width)),
        gate.new_empty((rows, width) if needs_product else (0,)),
        gate.new_empty((2 * width if needs_sums else 0,)),
    )


def product_flops(x: Tensor, *weights: Tensor | None) -> int:
    """Of one matrix product with each weight, for the rows of `x`."""
    return 2 * row_count(x) * sum(weight.numel() for weight in weights if weight is not None)


gate_gradients = register_private(
    "_gated_linear_backward",
    _gate_gradients_fake,
    flops=lambda grad, out_weight, *_: product_flops(grad, out_weight),
)
