"""A projection and its gate in one operator. On Hopper, the projection never reaches memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops import _linear_backward, reference
from fused_ops._autocast import register_narrowing
from fused_ops._checks import Checks
from fused_ops._registration import BatchDims, Operator, register, register_private
from fused_ops.gated import act_mul, glu


def linear_glu(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gate: str = "second"
) -> Tensor:
    """`glu(F.linear(x, weight, bias), activation, gate=gate)`.

    Args:
        x: Any shape, with the input features last.
        weight: An `nn.Linear`'s weight, with twice as many rows as the result has features.
        bias: Its bias, or None.
        activation: "gelu", "gelu_tanh", "silu", "quick_gelu", "relu" or "sigmoid".
        gate: The rows that are activated: the "second" half, the "first", or the "even" ones.
    """
    result: Tensor = torch.ops.fused_ops.linear_glu(x, weight, bias, activation, gate)
    return result


def linear_act_mul(
    x: Tensor,
    gate_weight: Tensor,
    value_weight: Tensor,
    gate_bias: Tensor | None,
    value_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """`activation(F.linear(x, gate_weight, gate_bias)) * F.linear(x, value_weight, value_bias)`."""
    result: Tensor = torch.ops.fused_ops.linear_act_mul(
        x, gate_weight, value_weight, gate_bias, value_bias, activation
    )
    return result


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
    result: Tensor = torch.ops.fused_ops.gated_mlp(
        x, gate_weight, value_weight, out_weight, activation, gate_bias, value_bias, out_bias
    )
    return result


def _empty_rows(x: Tensor, columns: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns))


def _empty_projection(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((_linear_backward.row_count(x), weight.shape[0]))


def _linear_glu_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gate: str
) -> Tensor:
    checks = Checks("linear_glu")
    checks.choice("activation", activation, reference.ACTIVATIONS)
    return _empty_rows(x, checks.packed_layer(x, weight, bias, gate))


def _linear_act_mul_fake(x: Tensor, *args: Any) -> Tensor:
    *parameters, activation = args
    checks = Checks("linear_act_mul")
    checks.choice("activation", activation, reference.ACTIVATIONS)
    return _empty_rows(x, checks.separate_layers(x, *parameters))


def _gated_mlp_fake(x: Tensor, *args: Any) -> Tensor:
    gate_weight, value_weight, out_weight, activation, gate_bias, value_bias, out_bias = args
    checks = Checks("gated_mlp")
    checks.choice("activation", activation, reference.ACTIVATIONS)
    width = checks.separate_layers(x, gate_weight, value_weight, gate_bias, value_bias)
    return _empty_rows(x, checks.layer("out_", x, width, out_weight, out_bias))


def _stacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` where x is a stack of matrices, and the weight and the bias may be stacks too."""
    result = x @ weight.mT
    return result if bias is None else result + bias.unsqueeze(-2)


def _stacked_glu(x: Tensor, *args: Any) -> Tensor:
    weight, bias, activation, gate = args
    return glu(_stacked_linear(x, weight, bias), activation, -1, gate)


def _stacked_act_mul(x: Tensor, *args: Any) -> Tensor:
    gate_weight, value_weight, gate_bias, value_bias, activation = args
    gate = _stacked_linear(x, gate_weight, gate_bias)
    return act_mul(gate, _stacked_linear(x, value_weight, value_bias), activation)


def _stacked_mlp(x: Tensor, *args: Any) -> Tensor:
    gate_weight, value_weight, out_weight, activation, gate_bias, value_bias, out_bias = args
    product = _stacked_act_mul(x, gate_weight, value_weight, gate_bias, value_bias, activation)
    return _stacked_linear(product, out_weight, out_bias)


def _register(
    name: str, fake: Callable[..., Tensor], stacked: Callable[..., Tensor], projections: int
) -> None:
    """`projections` counts the weights after x, each of which leaves a tensor for the backward."""

    def training_fake(x: Tensor, *args: Any) -> Sequence[Tensor]:
        return fake(x, *args), *(_empty_projection(x, weight) for weight in args[:projections])

    def batched(in_dims: BatchDims, x: Tensor, *args: Any) -> Tensor:
        x = x[None] if in_dims[0] is None else x.movedim(in_dims[0], 0)
        if all(dim is None for dim in in_dims[1:]):
            result: Tensor = getattr(torch.ops.fused_ops, name)(x, *args)
            return result
        stacks = [
            a if d is None else a.movedim(d, 0) for a, d in zip(args, in_dims[1:], strict=True)
        ]
        rows = x.shape[1:-1]
        result = stacked(x.reshape(x.shape[0], math.prod(rows), x.shape[-1]), *stacks)
        return result.reshape(result.shape[0], *rows, result.shape[-1])

    training = f"_{name}_training"
    register_private(training, training_fake)
    operator = Operator(
        name,
        fake,
        getattr(reference, name),
        getattr(_linear_backward, name),
        batched,
        training=getattr(torch.ops.fused_ops, training).default,
    )
    register(operator)
    register_narrowing(operator)


_register("linear_glu", _linear_glu_fake, _stacked_glu, projections=1)
_register("linear_act_mul", _linear_act_mul_fake, _stacked_act_mul, projections=2)
_register("gated_mlp", _gated_mlp_fake, _stacked_mlp, projections=2)
