"""Decides whether reading a module's weight and bias does all that calling it would."""

from torch import Tensor, nn

from fused_ops import _torch_private as private


def is_plain_linear(module: nn.Module) -> bool:
    """False for adapters, quantised or sharded layers, parametrisations, hooks and offloading."""
    return (
        type(module) is nn.Linear
        and "forward" not in module.__dict__
        and not private.has_hooks(module)
        and _is_plain(module.weight)
        and (module.bias is None or _is_plain(module.bias))
    )


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) or isinstance(tensor, private.STAND_INS)
