"""The linear operators' backward: one kernel of ours, then PyTorch's matrix products."""

import math
from typing import NamedTuple

from torch import Tensor

from fused_ops._dispatch.operator import Named
from fused_ops._dispatch.registration import register_private


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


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
        rows = gate_grad.mm(gate_weight).addmm_(value_grad, value_weight)
        found["x"] = like_rows_of(grad, rows)
    if needs.gate_weight and needs.value_weight:  # One product fills the GPU better than two.
        found["gate_weight"], found["value_weight"] = both.t().mm(as_rows(x)).chunk(2)
    elif needs.gate_weight:
        found["gate_weight"] = gate_grad.t().mm(as_rows(x))
    elif needs.value_weight:
        found["value_weight"] = value_grad.t().mm(as_rows(x))
    if needs.gate_bias or needs.value_bias:
        found["gate_bias"], found["value_bias"] = sums.chunk(2)
    return found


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


gate_gradients = register_private("_gated_linear_backward", _gate_gradients_fake)
