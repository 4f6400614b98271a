"""Decides whether reading a module's weight and bias does all that calling it would."""

from typing import Any

import torch
from torch import Tensor, nn

from fused_ops import _torch_private as private


def is_plain_tensor(tensor: Any) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) or isinstance(tensor, private.STAND_INS)


def is_undisturbed(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward`, and nothing else."""
    return "forward" not in module.__dict__ and not private.has_hooks(module)


def _is_plain_linear(module: nn.Module) -> bool:
    """False for adapters, quantised or sharded layers, parametrisations, hooks and offloading."""
    if type(module) is not nn.Linear or not is_undisturbed(module):
        return False
    parameters = private.parameters_of(module)
    bias = parameters.get("bias", "kept elsewhere")
    return is_plain_tensor(parameters.get("weight")) and (bias is None or is_plain_tensor(bias))


def suit_fusion(*layers: nn.Linear) -> bool:
    if not all(map(_is_plain_linear, layers)):
        return False
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        # Inductor pads sizes that cuBLAS is slow at, but only in products that it can see.
        sizes = [size for layer in layers for size in layer.weight.shape]
        return not layers[0].weight.is_cuda or all(size % 8 == 0 for size in sizes)
    return True
