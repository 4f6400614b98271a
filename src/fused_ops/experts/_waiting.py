"""Tells whether `gated_experts` makes the host wait at a cost. torch.compile traces this."""

import torch
from torch import Tensor

from fused_ops._runtime import torch_private as private


def waits_at_a_cost(
    pairs: int, weight: Tensor, out_weight: Tensor, bias: Tensor | None, is_trained: bool
) -> bool:
    """No graph can hold a wait for the routing, and for a few pairs it takes longest."""
    if torch.compiler.is_compiling():
        is_aligned = out_weight.shape[1] % 8 == 0 and out_weight.shape[2] % 8 == 0
        return not (is_aligned and _has_grouped_products(weight.dtype, weight.device))
    is_captured = torch.cuda.is_current_stream_capturing()
    if pairs > weight.shape[0] and not is_captured:
        return False
    # The kernel for few rows has no backward, which may be captured too.
    passes = (False, True) if is_captured and is_trained else (False,)
    return any(_path(pairs, weight, out_weight, bias, each) == "each" for each in passes)


def _path(
    pairs: int, weight: Tensor, out_weight: Tensor, bias: Tensor | None, is_backward: bool
) -> str:
    return str(private.operator("_experts_path")(pairs, weight, out_weight, bias, is_backward)[0])


@private.constant_in_graphs
def _has_grouped_products(dtype: torch.dtype, device: torch.device) -> bool:
    with private.without_modes():
        weight = torch.empty(1, 16, 8, dtype=dtype, device=device)
        return _path(1, weight, weight[:, :8], None, is_backward=True) != "each"
