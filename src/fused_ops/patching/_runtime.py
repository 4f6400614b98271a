"""What a patched block calls at run time, mostly checks. torch.compile traces it."""

from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._checks import FLOAT_DTYPES
from fused_ops._plain_linear import is_plain_tensor, is_undisturbed, suit_fusion
from fused_ops._registration import has_kernels
from fused_ops._torch_private import parameters_of
from fused_ops.reference import halves


def is_same(value: Any, traced: Any) -> bool:
    return type(value) is type(traced) and value == traced


def is_unchanged(module: nn.Module, traced: type) -> bool:
    return type(module) is traced and is_undisturbed(module)


def is_floating(tensor: Any) -> bool:
    return (
        is_plain_tensor(tensor)
        and tensor.dtype in FLOAT_DTYPES
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and has_kernels(tensor)
    )


def can_gate(gate: Any, value: Any) -> bool:
    return (
        is_floating(gate)
        and is_floating(value)
        and (gate.dtype, gate.device) == (value.dtype, value.device)
        and gate.shape == value.shape
    )


def can_halve(packed: Any, dim: int, half: int | None) -> bool:
    if not is_floating(packed) or not -packed.dim() <= dim < packed.dim():
        return False
    return bool(packed.shape[dim] % 2 == 0 if half is None else packed.shape[dim] == 2 * half)


def can_project_packed(x: Tensor, layer: nn.Linear, half: int | None) -> bool:
    return (
        is_floating(x) and suit_fusion(layer) and can_halve(parameters_of(layer)["weight"], 0, half)
    )


def can_project(x: Tensor, gate: nn.Linear, value: nn.Linear, *others: nn.Linear) -> bool:
    return (
        is_floating(x)
        and suit_fusion(gate, value, *others)
        and parameters_of(gate)["weight"].shape == parameters_of(value)["weight"].shape
    )


def can_run_mlp(x: Tensor, layers: tuple[nn.Linear, ...], between: tuple[nn.Module, ...]) -> bool:
    return all(map(_passes_through, between)) and can_project(x, *layers)


def can_train_packed_mlp(
    x: Tensor, layer: nn.Linear, half: int | None, out: nn.Linear, between: tuple[nn.Module, ...]
) -> bool:
    # Not the grad mode, which differs between a trace and its check.
    return (
        layer.training
        and all(map(_passes_through, between))
        and suit_fusion(out)
        and can_project_packed(x, layer, half)
    )


def packed_mlp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    gate: str,
    out_weight: Tensor,
    out_bias: Tensor | None,
) -> Tensor:
    """Unlike `linear_glu` and a layer, it does not keep the product for the backward."""
    weights = halves(weight, 0, gate)
    biases = (None, None) if bias is None else halves(bias, 0, gate)
    result: Tensor = torch.ops.fused_ops.gated_mlp(
        x, *weights, out_weight, activation, *biases, out_bias
    )
    return result


def _passes_through(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return is_unchanged(module, nn.Dropout) and (not module.training or module.p == 0)
    return is_unchanged(module, nn.Identity)
