"""The private PyTorch names that the package leans on. Check them after an upgrade."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

Overload = torch._ops.OpOverload
STAND_INS = (FakeTensor, FunctionalTensor)  # For plain tensors, while a graph is traced.

any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
in_func_transform = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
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


def fast_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its Python wrapper, which serves torch.func."""
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def defaults(op: Overload) -> tuple[Any, ...]:
    """The default of each argument; None where it has none."""
    return tuple(argument.default_value for argument in op._schema.arguments)


AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "xpu": "AutocastXPU",
    "mps": "AutocastMPS",
}
_AUTOCAST = functools.reduce(
    operator.or_,
    (torch._C.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in AUTOCAST_KEYS.values()),
)


def without_autocast() -> Any:
    """A context like `torch.autocast(enabled=False)` for every device, and far cheaper."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs more than its `forward`."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


# Module.__getattr__ takes microseconds, which a patched block would pay some thirty times a call.
CHILDREN, PARAMETERS = "_modules", "_parameters"


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters
