"""A projection and its gate or activation in one operator. On Hopper, that is one kernel."""

# mypy: no-warn-return-any

import torch
from torch import Tensor

from fused_ops._dispatch.registration import register
from fused_ops.linear._mlp import GatedMlp
from fused_ops.linear._packed import LinearGlu
from fused_ops.linear._separate import LinearActMul
from fused_ops.linear._ungated import LinearAct, Mlp


def linear_glu(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gate: str = "second"
) -> Tensor:
    """`glu(F.linear(x, weight, bias), activation, gate=gate)`.

    Args:
        x: Any shape, with the input features last.
        weight: An `nn.Linear`'s weight, with twice as many rows as the result has features.
        bias: Its bias, or None.
        activation: "gelu", "gelu_tanh", "silu", "quick_gelu", "relu", "relu2" or "sigmoid".
        gate: The rows that are activated: the "second" half, the "first", or the "even" ones.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.linear_glu(x, weight, bias, activation, gate)
    return _linear_glu(x, weight, bias, activation, gate)


def linear_act_mul(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    gate_bias: Tensor | None,
    value_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """`activation(F.linear(x, gate_weight, gate_bias)) * F.linear(x, value_weight, value_bias)`."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.linear_act_mul(
            x, gate_weight, value_weight, gate_bias, value_bias, activation
        )
    return _linear_act_mul(x, gate_weight, value_weight, gate_bias, value_bias, activation)


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    out_weight: Tensor,
    activation: str,
    gate_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    out_bias: Tensor | None = None,
) -> Tensor:
    """`F.linear(linear_act_mul(x, ...), out_weight, out_bias)`.

    It saves two tensors of the hidden width for its backward, where eager PyTorch saves four.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.gated_mlp(
            x, gate_weight, value_weight, out_weight, activation, gate_bias, value_bias, out_bias
        )
    return _gated_mlp(
        x, gate_weight, value_weight, out_weight, activation, gate_bias, value_bias, out_bias
    )


def linear_act(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`activation(F.linear(x, weight, bias))`, with an activation that `linear_glu` takes."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.linear_act(x, weight, bias, activation)
    return _linear_act(x, weight, bias, activation)


def mlp(
    x: Tensor,
    weight: Tensor,
    out_weight: Tensor,
    activation: str,
    bias: Tensor | None = None,
    out_bias: Tensor | None = None,
) -> Tensor:
    """`F.linear(linear_act(x, weight, bias, activation), out_weight, out_bias)`.

    It saves one tensor of the hidden width for its backward, where eager PyTorch saves two.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.mlp(x, weight, out_weight, activation, bias, out_bias)
    return _mlp_with_activation(x, weight, out_weight, activation, bias, out_bias)


_linear_act = register(LinearAct("linear_act"))
_mlp_with_activation = register(Mlp("mlp"))
_linear_glu = register(LinearGlu("linear_glu"))
_linear_act_mul = register(LinearActMul("linear_act_mul"))
_gated_mlp = register(GatedMlp("gated_mlp"))
