"""The linear operators' backward: one kernel of ours, then PyTorch's matrix products.

Each takes which gradients are needed, the result's gradient, the operator's arguments, and what its
training form saved.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._registration import Gradients, register_private
from fused_ops._torch_private import fast_call
from fused_ops.gated import act_mul
from fused_ops.reference import halves

_gate_gradients = fast_call(torch.ops.fused_ops._gated_linear_backward.default)


def row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def _bias_grads(sums: Tensor, needed: bool) -> Gradients:
    return sums.chunk(2) if needed else (None, None)


def linear_glu(needs: Sequence[bool], grad: Tensor, x: Tensor, *args: Any) -> Gradients:
    weight, _, activation, part, packed = args
    needs_x, needs_weight, needs_bias = needs[:3]
    gate, value = halves(packed, 1, part)
    grads, _, sums = _gate_gradients(
        _rows(grad), None, gate, value, activation, part, False, needs_bias
    )
    return (
        grads.mm(weight).view(x.shape) if needs_x else None,
        grads.t().mm(_rows(x)) if needs_weight else None,
        sums,
    )


def linear_act_mul(needs: Sequence[bool], grad: Tensor, x: Tensor, *args: Any) -> Gradients:
    gate_weight, value_weight, _, _, activation, gate, value = args
    needs_sums = any(needs[3:5])
    grads, _, sums = _gate_gradients(
        _rows(grad), None, gate, value, activation, "first", False, needs_sums
    )
    inner = _through_both(needs, grads, x, gate_weight, value_weight)
    return *inner, *_bias_grads(sums, needs_sums)


def gated_mlp(needs: Sequence[bool], grad: Tensor, x: Tensor, *args: Any) -> Gradients:
    gate_weight, value_weight, out_weight, activation, *_, gate, value = args
    needs_out_weight, needs_sums, needs_out_bias = needs[3], any(needs[5:7]), needs[7]
    grad = _rows(grad)
    out_bias_grad = grad.sum(0) if needs_out_bias else None
    if not (any(needs[:3]) or needs_sums):
        out_grad = grad.t().mm(act_mul(gate, value, activation)) if needs_out_weight else None
        return None, None, None, out_grad, None, None, None, out_bias_grad

    grads, product, sums = _gate_gradients(
        grad, out_weight, gate, value, activation, "first", needs_out_weight, needs_sums
    )
    out_grad = grad.t().mm(product) if needs_out_weight else None
    del product  # Before the other gradients take their memory.
    inner = _through_both(needs, grads, x, gate_weight, value_weight)
    return *inner, out_grad, None, *_bias_grads(sums, needs_sums), out_bias_grad


def _through_both(
    needs: Sequence[bool], grads: Tensor, x: Tensor, gate_weight: Tensor, value_weight: Tensor
) -> Gradients:
    """The gradients of x and of both weights, from those of gate and value side by side."""
    gate_grad, value_grad = grads.chunk(2, 1)
    x_grad = None
    if needs[0]:
        x_grad = gate_grad.mm(gate_weight).addmm_(value_grad, value_weight).view(x.shape)
    if needs[1] and needs[2]:  # One product fills the GPU better than two.
        return x_grad, *grads.t().mm(_rows(x)).chunk(2)
    return (
        x_grad,
        gate_grad.t().mm(_rows(x)) if needs[1] else None,
        value_grad.t().mm(_rows(x)) if needs[2] else None,
    )


def _gate_gradients_fake(grad: Tensor, out_weight: Any, gate: Tensor, *args: Any) -> Gradients:
    (rows, width), (needs_product, needs_sums) = gate.shape, args[-2:]
    return (
        gate.new_empty((rows, 2 * width)),
        gate.new_empty((rows, width) if needs_product else (0,)),
        gate.new_empty((2 * width if needs_sums else 0,)),
    )


register_private("_gated_linear_backward", _gate_gradients_fake)
