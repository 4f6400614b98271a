"""Fused PyTorch operators. Importing this package registers them under `torch.ops.fused_ops`."""

from typing import Any as _Any

# First, so that an old torch gets our message before another import trips over it.
from fused_ops._runtime.library import build_info

# isort: split
from fused_ops import nn, reference
from fused_ops._dispatch.export import decompositions
from fused_ops._explain import explain
from fused_ops._runtime import late_imports as _late_imports
from fused_ops.channels import group_norm
from fused_ops.comparison import Comparison, compare
from fused_ops.experts import gated_experts
from fused_ops.gated import act_mul, geglu, glu, swiglu
from fused_ops.linear import gated_mlp, linear_act, linear_act_mul, linear_glu, mlp
from fused_ops.linear_attention import causal_conv1d, gated_delta_rule, gated_rms_norm
from fused_ops.lora import lora_linear
from fused_ops.losses import cross_entropy, linear_cross_entropy, linear_log_probs
from fused_ops.masked import broadcast_mask
from fused_ops.modulation import add_layer_norm, add_modulated_norm, modulated_norm
from fused_ops.norms import add_rms_norm, layer_norm, rms_norm
from fused_ops.patching import Fusion, PatchReport, Refusal, patch, unpatch
from fused_ops.reductions import gelu_sum
from fused_ops.rotations import rms_rotary, rotary, rotary_qk
from fused_ops.welsch import welsch_loss

_late_imports.import_after("torch.distributed.tensor", "fused_ops._dispatch.dtensor")
_late_imports.import_after("torch.nested._internal.nested_tensor", "fused_ops._dispatch.jagged")

__version__ = "0.3.0"


def _tag_compiled_graphs(config: _Any) -> None:
    """Cached graphs hold our formulas and private operators, which change between releases."""
    config.cache_key_tag += f" fused_ops {__version__}"


_late_imports.after_import("torch.compiler.config", _tag_compiled_graphs)

__all__ = [
    "Comparison",
    "Fusion",
    "PatchReport",
    "Refusal",
    "act_mul",
    "add_layer_norm",
    "add_modulated_norm",
    "add_rms_norm",
    "broadcast_mask",
    "build_info",
    "causal_conv1d",
    "compare",
    "cross_entropy",
    "decompositions",
    "explain",
    "gated_delta_rule",
    "gated_experts",
    "gated_mlp",
    "gated_rms_norm",
    "geglu",
    "gelu_sum",
    "glu",
    "group_norm",
    "layer_norm",
    "linear_act",
    "linear_act_mul",
    "linear_cross_entropy",
    "linear_glu",
    "linear_log_probs",
    "lora_linear",
    "mlp",
    "modulated_norm",
    "nn",
    "patch",
    "reference",
    "rms_norm",
    "rms_rotary",
    "rotary",
    "rotary_qk",
    "swiglu",
    "unpatch",
    "welsch_loss",
]
