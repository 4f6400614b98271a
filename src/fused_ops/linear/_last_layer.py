"""Splits an MLP's autograd node in two, so that a checkpoint does not recompute its last layer.

A checkpoint recomputes until the last tensor is saved, and a node saves when it ends. So the first
node stops before the last layer, and returns a placeholder for the result. The second node runs
that layer, and hands the gradient to the placeholder. The first node does the whole backward.
"""

from typing import Any

from torch import Tensor

from fused_ops._dispatch.operator import Call
from fused_ops._dispatch.recording import function_of
from fused_ops._runtime import torch_private as private


def placeholder_for(product: Tensor, out_weight: Tensor) -> Tensor:
    """A tensor that has the result's shape, but no memory."""
    shape = *product.shape[:-1], out_weight.shape[0]
    return product.new_empty_strided(shape, [0] * len(shape))


def last_layer_node(name: str) -> Call:
    """The second node. It takes the placeholder, and a function that gives the result."""

    def finish(ctx: Any, placeholder: Tensor, last_layer: Call) -> Any:
        with private.below_autograd():
            return last_layer()

    return function_of(f"{name}_last_layer", finish, lambda ctx, grad: (grad, None))
