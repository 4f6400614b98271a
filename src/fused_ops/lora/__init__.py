"""A linear layer with a low-rank adapter (LoRA), at nearly the cost of the layer alone."""

# mypy: no-warn-return-any

import torch
from torch import Tensor

from fused_ops._dispatch.registration import register
from fused_ops.lora._operator import LoraLinear


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    """`F.linear(x, weight, bias) + scale * F.linear(F.linear(x, a), b)`, in the dtype of `x`.

    Args:
        x: Any shape, with the input features last.
        weight: An `nn.Linear`'s weight. If it is frozen, nothing is saved or computed for it.
        bias: Its bias, or None.
        a: `[rank, in_features]`. Beside a 16-bit `x` it may be float32. It is then multiplied in
            16 bits, as under autocast, and gets a float32 gradient.
        b: `[out_features, rank]`, likewise.
        scale: Usually `alpha / rank`.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.lora_linear(x, weight, bias, a, b, scale)
    return _lora_linear(x, weight, bias, a, b, scale)


_lora_linear = register(LoraLinear("lora_linear"))
