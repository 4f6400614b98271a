"""Decides whether reading a module's weight and bias does all that calling it would."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, strided
from torch.compiler import is_compiling, is_exporting

from fused_ops._runtime.overrides import stock
from fused_ops._runtime.torch_private import PLAIN_TENSORS, parameters_of, runs_only_forward

_FORWARD, _FUNCTION, _CALL = stock(nn.Linear.forward), stock(F.linear), "__call__"
_MEMBERS = vars(nn.Linear)


def plain_parameters(*layers: Any) -> list[Any]:
    """Each layer's weight and bias, or nothing unless all are plain `nn.Linear`s.

    That rules out adapters, quantised or sharded layers, parametrisations, hooks and offloading.
    The caller has asked `is_overridden`.
    """
    if nn.Linear.forward is not _FORWARD or F.linear is not _FUNCTION or _CALL in _MEMBERS:
        return []
    found = []
    for layer in layers:
        if type(layer) is not nn.Linear or not runs_only_forward(layer):
            return []
        parameters = parameters_of(layer)
        weight: Any = parameters.get("weight")
        bias = parameters.get("bias", "kept elsewhere")
        if type(weight) not in PLAIN_TENSORS or weight.layout != strided or weight.ndim != 2:
            return []
        if bias is not None and not _is_plain_bias(bias, weight):
            return []
        found += [weight, bias]
    if is_compiling() and not is_exporting() and found[0].is_cuda:
        # Inductor pads sizes that cuBLAS is slow at, but only in products that it can see.
        return found if all(size % 8 == 0 for w in found[::2] for size in w.shape) else []
    return found


def _is_plain_bias(bias: Any, weight: torch.Tensor) -> bool:
    """`F.linear` also takes one that broadcasts."""
    is_dense = type(bias) in PLAIN_TENSORS and bias.layout == strided
    # torch.jit.trace warns of every comparison of sizes.
    return (
        is_dense and bias.ndim == 1 and (torch.jit.is_tracing() or bias.shape[0] == weight.shape[0])
    )
