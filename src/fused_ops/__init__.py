"""Fused PyTorch operators. Importing this package registers them under `torch.ops.fused_ops`."""

# First, so that an old torch gets our message before another import trips over it.
from fused_ops._library import build_info

# isort: split
from fused_ops import nn, reference
from fused_ops._after_import import import_after as _import_after
from fused_ops._explain import explain
from fused_ops.gated import act_mul, geglu, glu, swiglu
from fused_ops.linear import gated_mlp, linear_act_mul, linear_glu
from fused_ops.masked import broadcast_mask
from fused_ops.patching import PatchReport, patch, unpatch
from fused_ops.reductions import gelu_sum
from fused_ops.welsch import welsch_loss

_import_after("torch.distributed.tensor", "fused_ops._sharding")

__version__ = "0.1.0"
__all__ = [
    "PatchReport",
    "act_mul",
    "broadcast_mask",
    "build_info",
    "explain",
    "gated_mlp",
    "geglu",
    "gelu_sum",
    "glu",
    "linear_act_mul",
    "linear_glu",
    "nn",
    "patch",
    "reference",
    "swiglu",
    "unpatch",
    "welsch_loss",
]
