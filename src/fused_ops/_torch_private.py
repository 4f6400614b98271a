"""The private PyTorch names that the package leans on. Check them after an upgrade."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

Overload = torch._ops.OpOverload

any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
in_func_transform = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd
is_tracing = torch._C._is_tracing
is_batched = torch._C._functorch.is_legacy_batchedtensor  # From `is_grads_batched=True`.

_traced_a_tangent = False


def has_tangent(args: tuple[Any, ...]) -> bool:
    """Whether forward-mode autograd tracks any argument. The first is a tensor."""
    global _traced_a_tangent
    # Looking costs microseconds, so look only inside a dual level. torch.compile opens levels
    # without recording them, but it first traces with tensor subclasses: once that has shown us a
    # tangent, always look.
    subclass = type(args[0]) is not torch.Tensor
    if not (subclass or _traced_a_tangent or forward_ad._current_level >= 0):
        return False
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.layout == torch.strided]
    found = any(torch._unpack_dual(tensor, 0)[1] is not None for tensor in tensors)
    if found and subclass:
        _traced_a_tangent = True
    return found


def fast_call(op: Overload) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return op._op


def defaults(op: Overload) -> tuple[Any, ...]:
    """The default of each argument; None where it has none."""
    return tuple(argument.default_value for argument in op._schema.arguments)


def without_autocast(key: str) -> Any:
    """A context in which operators skip one autocast dispatch key."""
    return torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(getattr(torch.DispatchKey, key))
    )
