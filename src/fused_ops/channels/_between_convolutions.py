"""What `patch` runs between convolutions. Each takes their biases, and may change the layout.

They are for plain tensors in eager code, so each is at most an autograd node.
"""

from typing import Any

from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.operator import Call, Named, differentiate
from fused_ops._dispatch.recording import function_of
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.errors import raise_as_torch_would
from fused_ops.channels._group_norm import Vector, by_channel, formula, gradients

_norm, _add = private.operator("_add_group_norm"), private.operator("_add_channels")
_NAMES = "x", "groups", "weight", "bias", "eps", "activation", "channel_addend", "addend"


def _is_plain_backward(grad: Tensor) -> bool:
    is_transformed = private.in_func_transform() or private.is_batched(grad)
    return not (is_grad_enabled() or is_transformed or private.has_tangent((grad,)))


def _norm_formula(x: Tensor, *others: Any) -> Tensor:
    *options, channel_addend, addend = others
    total = x.to(widened(x.dtype))
    for each in (by_channel(channel_addend, x), addend):
        total = total if each is None else total + each
    return formula(total, *options).to(x.dtype)


def _norm_forward(ctx: Any, *args: Any) -> Any:
    x, groups, weight, bias, eps, activation, channel_addend, addend, _ = args
    result, moments = _norm(*args)
    ctx.save_for_backward(moments, x, weight, bias, channel_addend, addend)
    ctx.options = groups, eps, activation
    return result


def _norm_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (moments, x, weight, bias, *addends), (groups, eps, activation) = ctx.saved_tensors, ctx.options
    args, needs = (x, groups, weight, bias, eps, activation, *addends), ctx.needs_input_grad
    if _is_plain_backward(grad):
        places = 0, 2, 3, 6, 7
        grads = gradients(grad, moments, *args, *(needs[place] for place in places))
        found = {
            _NAMES[place]: each for place, each in zip(places, grads, strict=True) if needs[place]
        }
    else:
        wanted = Named(**dict(zip(_NAMES, needs, strict=False)))
        found = differentiate(_norm_formula, wanted, grad, **dict(zip(_NAMES, args, strict=True)))
    return *map(found.get, _NAMES), None


def _add_forward(ctx: Any, x: Tensor, *others: Any) -> Any:
    ctx.factor, ctx.is_channels_last = others[-2], not x.is_contiguous()
    return _add(x, *others)


def _add_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    needs_x, needs_bias, _, needs_residual_bias, _, _ = ctx.needs_input_grad
    scaled = x_grad = grad if ctx.factor == 1 else grad * ctx.factor
    # A convolution's backward would change the layout itself, but more slowly.
    if needs_x and ctx.is_channels_last == grad.is_contiguous() and _is_plain_backward(grad):
        x_grad = _add(grad, None, None, None, ctx.factor, ctx.is_channels_last)
    sums: Vector = None
    if needs_bias or needs_residual_bias:
        sums = scaled.sum([0, *range(2, grad.dim())])
    # Savers and optimisers expect each gradient to have memory of its own.
    other_sums = sums.clone() if sums is not None and needs_bias and needs_residual_bias else sums
    grads = x_grad, sums, scaled, other_sums, None, None
    return tuple(g if n else None for g, n in zip(grads, ctx.needs_input_grad, strict=True))


def _recorded_if_needed(run: Call, record: Call | None = None) -> Call:
    def call(*args: Any) -> Any:
        try:
            if record and is_grad_enabled() and private.any_requires_grad(*args):
                return record(*args)
            with private.below_autograd():
                return run(*args)
        except RuntimeError as error:
            raise_as_torch_would(error)

    return call


add_group_norm = _recorded_if_needed(
    lambda *args: _norm(*args)[0], function_of("group_norm", _norm_forward, _norm_backward)
)
"""`group_norm` of `x + channel_addend + addend`. Those two and `is_channels_last` come last."""
add_channels = _recorded_if_needed(_add, function_of("add_channels", _add_forward, _add_backward))
"""Takes `x, bias, residual, residual_bias, factor, is_channels_last`. The factor scales the sum.

With None for the last, the result has the residual's layout.
"""
activate_channels = _recorded_if_needed(private.operator("_activate_channels"))
"""`activation(batch_norm(x) + residual)`, for tensors that need no gradient."""
channel_norm = _recorded_if_needed(private.operator("_channel_norm"))
"""A norm across the channels of each position, for tensors that need no gradient."""
