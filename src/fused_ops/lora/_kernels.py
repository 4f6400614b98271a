"""The private operators that are the steps of layers with adapters. csrc/ops describes each."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_ops._dispatch.registration import register_private
from fused_ops.linear._backward import gate_gradients_fake, product_flops, row_count
from fused_ops.linear._base import empty_rows

_RANK_STEP = 16


def padded_rank(a: Sequence[Tensor]) -> int:
    """The columns that these adapters take in `low`."""
    return sum((each.shape[0] + _RANK_STEP - 1) // _RANK_STEP * _RANK_STEP for each in a)


def _like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors]


def _reduce_fake(x: Tensor, a: Sequence[Tensor], *others: Any) -> tuple[Any, ...]:
    *_, counts, _, widths, copies = others
    starts = (sum(counts[:layer]) for layer in range(len(counts)))
    ranks = (padded_rank(a[start:][:count]) for start, count in zip(starts, counts, strict=True))
    ups = [x.new_empty(shape) for shape in zip(widths, ranks, strict=True)]
    return (
        x.new_empty(row_count(x), padded_rank(a)),
        x.new_empty(x.shape if copies else (0, 0)),
        ups,
    )


def _project_fake(x: Tensor, *others: Any) -> list[Tensor]:
    return [empty_rows(x, up.shape[0]) for up in others[-1]]


def _gate_fake(x: Tensor, weights: Sequence[Tensor], *others: Any) -> list[Tensor]:
    width, keeps = weights[0].shape[0], others[-1]
    return [empty_rows(x, width), *(x.new_empty(row_count(x), width) for _ in range(2 * keeps))]


def _b_backward_fake(
    grads: Sequence[Tensor], a: Sequence[Tensor], b: Sequence[Tensor], *others: Any
) -> tuple[Any, ...]:
    *_, low, trains_b = others
    down = low.new_empty(low.shape[1], a[0].shape[1])
    return low.new_empty(low.shape), down, _like(b) if trains_b else []


reduce = register_private("_lora_reduce", _reduce_fake)
project = register_private("_lora_project", _project_fake)
gate = register_private("_lora_gate", _gate_fake)
gate_backward = register_private("_lora_gate_backward", lambda *a: gate_gradients_fake(*a[:-2]))
b_backward = register_private(
    "_lora_b_backward",
    _b_backward_fake,
    flops=lambda grads, a, b, *others: product_flops(others[-2], *b) * (1 + others[-1]),
)
a_backward = register_private(
    "_lora_a_backward", lambda x, a, *_: _like(a), flops=lambda x, a, *_: product_flops(x, *a)
)
input_backward = register_private(
    "_lora_input_backward",
    lambda grads, weights, low_grad, down, *_: empty_rows(low_grad, down.shape[1]),
    flops=lambda grads, weights, low_grad, down, masks, a: product_flops(low_grad, *weights, *a),
)
