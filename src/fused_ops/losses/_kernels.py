"""The private operators of csrc/ops that the losses' backwards are made of."""

import torch
from torch import Tensor

from fused_ops._dispatch.layout import empty_like
from fused_ops._dispatch.registration import register_private
from fused_ops._runtime import torch_private as private


def _backward_fake(grad: Tensor, logits: Tensor, *_: object) -> Tensor:
    return empty_like(logits)


def _scale_rows_fake(x: Tensor, factors: Tensor, dtype: torch.dtype | None) -> Tensor:
    return empty_like(x, dtype=dtype)


loss_and_slopes = private.operator("_cross_entropy_training")
logits_gradient = register_private("_cross_entropy_backward", _backward_fake)
scale_rows = register_private("_scale_rows", _scale_rows_fake)

# These run only inside the operators of _chunks.py, so no graph has them.
chunk_from = private.operator("_head_chunk")
reduce_terms = private.operator("_reduce_loss_terms")
restore_target_terms = private.operator("_restore_target_terms")
