"""Decides whether reading a module's weight and bias does all that calling it would."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn, strided
from torch.compiler import is_dynamo_compiling

from fused_ops._runtime.overrides import stock
from fused_ops._runtime.torch_private import (
    PARAMETERS,
    PLAIN_TENSORS,
    is_exporting,
    runs_only_forward,
    tracing_state,
)

_FORWARD, _FUNCTION = stock(nn.Linear.forward), stock(F.linear)
_MEMBERS = vars(nn.Linear)


def is_for_inductor(tensor: Tensor) -> bool:
    """Whether torch.compile will write GPU kernels for what is done to it."""
    return is_dynamo_compiling() and not is_exporting() and tensor.is_cuda


def plain_parameters(*layers: Any) -> list[Any]:
    """Each layer's weight and bias, or nothing unless all are plain `nn.Linear`s.

    That rules out adapters, quantised or sharded layers, parametrisations, hooks and offloading.
    The caller has asked `is_overridden`.
    """
    if nn.Linear.forward is not _FORWARD or F.linear is not _FUNCTION or "__call__" in _MEMBERS:
        return []
    found = []
    for layer in layers:
        if type(layer) is not nn.Linear or not runs_only_forward(layer):
            return []
        parameters = layer.__dict__[PARAMETERS]
        found += [parameters.get("weight"), parameters.get("bias", "kept elsewhere")]
    return found if are_plain_layers(found[::2], found[1::2]) else []


def are_plain_layers(weights: Sequence[Any], biases: Sequence[Any]) -> bool:
    """Whether our operators take these as `F.linear` would."""
    for weight, bias in zip(weights, biases, strict=True):
        if type(weight) not in PLAIN_TENSORS or weight.layout != strided or weight.ndim != 2:
            return False
        if bias is not None and not (
            type(bias) in PLAIN_TENSORS
            and bias.layout == strided
            and bias.ndim == 1
            # `F.linear` lets it broadcast. torch.jit.trace would warn of the comparison.
            and (tracing_state() or bias.shape[0] == weight.shape[0])
        ):
            return False
    # Inductor pads sizes that cuBLAS is slow at, but only in products that it can see.
    return not is_for_inductor(weights[0]) or all(
        size % 8 == 0 for w in weights for size in w.shape
    )
