"""The private operators that are the steps of layers with adapters. csrc/ops describes each."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_ops._dispatch.registration import register_private
from fused_ops._runtime.torch_private import operator
from fused_ops.linear._backward import product_flops
from fused_ops.linear._base import empty_rows

_RANK_STEP = 16


def padded_rank(a: Sequence[Tensor]) -> int:
    """The columns that these adapters take in `low`."""
    return sum((each.shape[0] + _RANK_STEP - 1) // _RANK_STEP * _RANK_STEP for each in a)


def _like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors]


def _backward_fake(
    grads: Sequence[Tensor],
    x: Tensor | None,
    weights: Sequence[Tensor],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    *others: Any,
) -> tuple[Any, ...]:
    *_, low, trains_b, needs_x = others
    x_grad = empty_rows(grads[0], (a or weights)[0].shape[1]) if needs_x else low.new_empty(0, 0)
    return x_grad, [] if x is None else _like(a), _like(b) if trains_b else []


def _backward_flops(
    grads: Sequence[Tensor],
    x: Tensor | None,
    weights: list[Tensor],
    a: list[Tensor],
    b: list[Tensor],
    *others: Any,
) -> int:
    *_, low, trains_b, needs_x = others
    return product_flops(low, *b * (1 + trains_b), *a * (x is not None), *(weights + a) * needs_x)


# Only patched models call the first four, and never on fake tensors.
reduce = operator("_lora_reduce")
project = operator("_lora_project")
gate = operator("_lora_gate")
mlp_backward = operator("_lora_mlp_backward")
backward = register_private("_lora_backward", _backward_fake, _backward_flops)
