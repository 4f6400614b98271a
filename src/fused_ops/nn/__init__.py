"""The operators as modules. Pickles name the files that define them, so those keep their names."""

from fused_ops.nn._experts import GatedExperts
from fused_ops.nn._gated import GEGLU, GatedMLP, SwiGLU
from fused_ops.nn._losses import CrossEntropyLoss, LinearCrossEntropyLoss, WelschLoss
from fused_ops.nn._norms import GroupNorm, LayerNorm, RMSNorm
from fused_ops.nn._reductions import BroadcastMask, GeluSum

__all__ = [
    "GEGLU",
    "BroadcastMask",
    "CrossEntropyLoss",
    "GatedExperts",
    "GatedMLP",
    "GeluSum",
    "GroupNorm",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "SwiGLU",
    "WelschLoss",
]
