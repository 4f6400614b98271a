"""Connects a compiled operator to autograd, vmap, fake tensors and the devices without kernels."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_ops import _torch_private as private
from fused_ops._library import HAS_CUDA_KERNELS

LIBRARY = torch.library.Library("fused_ops", "IMPL")

Gradients = Sequence[Tensor | None]
BatchDims = Sequence[int | None]


@dataclass(frozen=True)
class Operator:
    """Each callable takes all of the operator's arguments, by position, after those named here."""

    name: str
    fake: Callable[..., Tensor]
    """Checks the arguments, and returns an empty tensor like the kernel's result."""
    reference: Callable[..., Tensor]
    backward: Callable[..., Gradients]
    """(needs_input_grad, grad) to the gradients of the leading arguments, by our kernels."""
    batched: Callable[..., Tensor]
    """(in_dims) to the result under vmap, with the batch as its first dimension."""
    linear: bool = False
    """Whether it is linear in its first argument, whose values the backward then does not get."""
    training: private.Overload | None = None
    """Returns the result, then tensors that `backward` gets after the operator's arguments."""


OPERATORS: dict[str, Operator] = {}
SUBCLASS_RULES: dict[str, dict[type, Callable[..., Tensor]]] = {}
"""For each operator, what autograd records in its place when a tensor has one of these types."""


def register(operator: Operator) -> None:
    OPERATORS[operator.name] = operator
    op = getattr(torch.ops.fused_ops, operator.name).default
    defaults = private.defaults(op)

    def with_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
        # The dispatcher drops trailing arguments that equal their defaults.
        return lambda *args: function(operator, *args, *defaults[len(args) :])

    def batched(info: Any, in_dims: BatchDims, *args: Any) -> tuple[Tensor, int]:
        unbatched = [None] * (len(defaults) - len(args))
        return _batched(operator, [*in_dims, *unbatched], *args, *defaults[len(args) :]), 0

    torch.library.register_fake(op, with_defaults(lambda _, *a: operator.fake(*a)), lib=LIBRARY)
    torch.library.register_vmap(op, batched, lib=LIBRARY)
    LIBRARY.impl(op, with_defaults(_without_kernel), "CompositeExplicitAutograd")
    apply = private.fast_apply(_make_function(operator, op))
    rules = SUBCLASS_RULES.setdefault(operator.name, {})

    def record(_: Operator, *args: Any) -> Any:
        for arg in args if rules else ():
            if type(arg) in rules:
                return rules[type(arg)](*args)
        return apply(*args)

    kernel = _autograd_kernel(
        private.fast_call(op),
        traceable=with_defaults(_checked_reference),
        recorded=with_defaults(record),
    )
    LIBRARY.impl(op, kernel, "Autograd")


def register_private(name: str, fake: Callable[..., Any]) -> None:
    """For helper operators, which only run on our kernels and are never differentiated."""
    torch.library.register_fake(f"fused_ops::{name}", fake, lib=LIBRARY)


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_meta or (tensor.is_cuda and HAS_CUDA_KERNELS)


def _autograd_kernel(
    call: Callable[..., Any], traceable: Callable[..., Any], recorded: Callable[..., Any]
) -> Callable[..., Any]:
    """`torch.library.register_autograd` is slower, and makes `jvp` return zeros."""
    # Every call outside inference mode comes through here, so names are looked up once.
    in_func_transform, has_tangent = private.in_func_transform, private.has_tangent
    any_requires_grad, below_autograd = private.any_requires_grad, private.below_autograd
    is_grad_enabled = torch.is_grad_enabled

    def kernel(*args: Any) -> Any:
        if in_func_transform() or has_tangent(args):
            return traceable(*args)
        try:
            if any_requires_grad(*args) and is_grad_enabled():
                return recorded(*args)
            with below_autograd():
                return call(*args)
        except RuntimeError as error:
            # torch 2.16 no longer turns the failed checks of csrc/ops into ValueErrors.
            if str(error).startswith("fused_ops."):
                raise ValueError(str(error)) from None
            raise

    return kernel


def _make_function(operator: Operator, op: private.Overload) -> Any:
    # In a model this code runs from cold caches, where even a generator costs microseconds.
    call = private.fast_call(op)
    training = operator.training and private.fast_call(operator.training)

    def forward(ctx: Any, *args: Any) -> Any:
        with private.below_autograd():
            if training and has_kernels(args[0]):
                result, *extras = training(*args)
            else:
                result, extras = call(*args), []
        options = [None if operator.linear else args[0], *args[1:], *extras]
        tensors: list[Tensor | None] = [None] * len(options)
        for i, arg in enumerate(options):
            if isinstance(arg, Tensor):
                tensors[i], options[i] = arg, None
        ctx.save_for_backward(*tensors)
        ctx.options = options
        return result

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args, needs = list(ctx.options), ctx.needs_input_grad
        for i, tensor in enumerate(ctx.saved_tensors):
            if tensor is not None:
                args[i] = tensor
        # The forward has settled the dtypes, so autocast must stay out.
        if torch.is_grad_enabled() or _is_transformed(grad, *args) or not has_kernels(grad):
            if operator.linear:  # Any point will do. Its gradient has the result's shape.
                args[0] = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
                args[0].requires_grad = True
            # What `training` saved has no history, so derivatives start again from the arguments.
            with private.without_autocast():
                return _differentiate(operator.reference, needs, grad, args[: len(needs)])
        if private.is_any_autocast_enabled():
            with private.without_autocast():
                grads = operator.backward(needs, grad, *args)
        else:
            grads = operator.backward(needs, grad, *args)
        return tuple([grads[i] if needed else None for i, needed in enumerate(needs)])

    # The class's name shows in `grad_fn` and in profiles.
    name = operator.name.title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def _is_transformed(*args: Any) -> bool:
    return private.in_func_transform() or private.is_batched(args[0]) or private.has_tangent(args)


def _differentiate(
    reference: Callable[..., Tensor], needs: Sequence[bool], grad: Tensor, args: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """Gradients that can be differentiated again, since they come from the reference."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the gradients apart where one argument was computed from another.
        args = [
            arg.view_as(arg) if needed else arg for arg, needed in zip(args, needs, strict=True)
        ]
        inputs = [arg for arg, needed in zip(args, needs, strict=True) if needed]
        grads = iter(torch.autograd.grad(reference(*args), inputs, grad, create_graph=create_graph))
    return tuple(next(grads) if needed else None for needed in needs)


def on_meta(arg: Any, dropped_dim: int | None = None) -> Any:
    """A tensor's shape and dtype alone, for a fake kernel to check. Other arguments pass."""
    if not isinstance(arg, Tensor):
        return arg
    shape = [size for d, size in enumerate(arg.shape) if d != dropped_dim]
    return torch.empty(shape, dtype=arg.dtype, device="meta")


def _batched(operator: Operator, in_dims: BatchDims, *args: Any) -> Tensor:
    operator.fake(*map(on_meta, args, in_dims))  # Errors speak of one example, as the caller does.
    return operator.batched(in_dims, *args)


def _checked_reference(operator: Operator, *args: Any) -> Tensor:
    try:
        return operator.reference(*args)
    except (ValueError, IndexError):
        operator.fake(*args)  # References call each other; this names the operator that was called.
        raise


def _without_kernel(operator: Operator, *args: Any) -> Tensor:
    result = operator.fake(*args)  # Compiled graphs rely on its strides.
    if result.is_cuda:
        _warn_of_missing_cuda()
    return result.copy_(operator.reference(*args))


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        "fused_ops was built without CUDA, so GPU tensors take the slower plain PyTorch path. "
        "Reinstall it with nvcc on the PATH.",
        stacklevel=2,
    )
