"""Fused PyTorch operators. Importing this package registers them under `torch.ops.fused_ops`."""

from fused_ops import reference
from fused_ops._library import build_info
from fused_ops.gated import act_mul, geglu, glu, swiglu

__version__ = "0.1.0"
__all__ = ["act_mul", "build_info", "geglu", "glu", "reference", "swiglu"]
