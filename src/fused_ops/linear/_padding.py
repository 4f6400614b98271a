"""Pads gated_mlp's hidden width to a multiple of 8, at which the matrix kernels are fast."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._runtime import torch_private as private

_MANY_ROWS = 2**40


def pays_to_pad(x: Tensor, weight: Tensor) -> bool:
    """Asks the library, which pads by itself in inference. Dynamic rows count as many rows."""
    if x.is_nested or weight.is_nested or weight.dim() != 2 or weight.shape[0] % 8 == 0:
        return False
    if not x.is_cuda or x.dtype not in (torch.float16, torch.bfloat16):
        return False
    rows, (width, features) = math.prod(x.shape[:-1]), map(int, weight.shape)
    with private.without_modes():  # The answer is no part of a traced graph.
        rule = torch.ops.fused_ops._pays_to_pad
        return bool(rule(rows if isinstance(rows, int) else _MANY_ROWS, features, width))


def padded(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    out_weight: Tensor,
    activation: str,
    gate_bias: Tensor | None,
    value_bias: Tensor | None,
    out_bias: Tensor | None,
) -> tuple[Any, ...]:
    """The arguments of a call with the same result. Each further product is `act(0) * 0`."""
    more = -gate_weight.shape[0] % 8
    weights = (F.pad(weight, (0, 0, 0, more)) for weight in (gate_weight, value_weight))
    biases = (None if bias is None else F.pad(bias, (0, more)) for bias in (gate_bias, value_bias))
    return x, *weights, F.pad(out_weight, (0, more)), activation, *biases, out_bias
