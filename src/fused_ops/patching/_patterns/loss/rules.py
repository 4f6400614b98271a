"""The steps from a head to its loss that are understood, and what each makes of a `Head`."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch import autocast
from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.operator import Named
from fused_ops._runtime import torch_private as private
from fused_ops.losses import cross_entropy, linear_cross_entropy
from fused_ops.patching._patterns.loss.logits import Head, Logits, Rules
from fused_ops.patching._tracing.guards import is_floating

_LARGEST_SCALE = 256  # The head's input takes the scale, and must stay in the range of float16.


def _at_once(logits: Logits, call: Callable[[Tensor], Tensor]) -> Tensor:
    """The model may return the result, and then the loss's gradient must pass through it."""
    return logits.step.watch.of_values(call(logits.step.compute()))


def _derived(
    logits: Logits, head: Head, call: Callable[..., Tensor], *others: Tensor, like: Any = None
) -> Tensor:
    like = logits if like is None else like
    if head.weight is None and like.dtype == head.rows.dtype:
        return _at_once(logits, call)
    return logits.step.watch.defer(call, [logits, *others], head, like.shape, like.dtype)


def _twin(logits: Logits) -> Tensor:
    return torch.empty(logits.shape, dtype=logits.dtype, device="meta")


def _cast(function: Any, logits: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
    """To a dtype that the operators compute in anyway, on the same device."""
    given = [*args, *kwargs.values()]
    dtype = next((each for each in given if isinstance(each, torch.dtype)), logits.dtype)
    dtype = torch.float32 if function is Tensor.float else dtype
    if not all(isinstance(each, (torch.dtype, torch.device)) for each in given):
        return None
    if any(isinstance(each, torch.device) and each != logits.device for each in given):
        return None
    if dtype not in (logits.dtype, widened(logits.step.head.rows.dtype)):
        return None
    head, like = logits.step.head, Named(shape=logits.shape, dtype=dtype)
    caller = sys._getframe(2).f_code  # Of `__torch_function__`.
    if head.weight is None and caller is logits.step.watch.forward:
        return _at_once(logits, lambda x: function(x, *args, **kwargs))
    return _derived(logits, head, lambda x: function(x, *args, **kwargs), like=like)


def _regroup(function: Any, logits: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
    """The same rows, in other leading dimensions."""
    if not all(isinstance(size, (int, tuple, list)) for size in (*args, *kwargs.values())):
        return None
    like, head = function(_twin(logits), *args, **kwargs), logits.step.head
    if like.shape[-1:] != logits.shape[-1:]:
        return None
    head = replace(head, rows=head.rows.reshape(*like.shape[:-1], head.rows.shape[-1]))
    return _derived(logits, head, lambda x: function(x, *args, **kwargs), like=like)


def _is_plain_index(part: Any) -> bool:
    if type(part) is slice:
        return not any(map(torch.is_tensor, (part.start, part.stop, part.step)))
    return type(part) is int or part is ...


def _slice(function: Any, logits: Logits, index: Any) -> Tensor | None:
    """Some of the rows, or some of the classes."""
    parts, head = list(index) if type(index) is tuple else [index], logits.step.head
    if not all(map(_is_plain_index, parts)):
        return None
    like = _twin(logits)[index]
    reaches_classes = parts[-1] is not ... if ... in parts else len(parts) == logits.dim()
    classes = parts.pop() if reaches_classes else slice(None)
    if type(classes) is not slice or like.shape[-1] == 0:
        return None
    if head.weight is None:
        head = replace(head, rows=head.rows[index])
    else:
        head = replace(head, rows=head.rows[(*parts, slice(None)) if reaches_classes else index])
    if head.weight is not None and like.shape[-1] != logits.shape[-1]:
        bias = None if head.bias is None else head.bias[classes]
        head = replace(head, weight=head.weight[classes], bias=bias)
    return _derived(logits, head, lambda x: x[index], like=like)


def _elementwise(
    follow: Callable[[Head, Any], Head | None],
) -> Callable[..., Tensor | None]:
    """`follow` gives the head after a step with at most one other operand."""

    def rule(function: Any, logits: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
        head, other = logits.step.head, args[0] if args else None
        if kwargs or len(args) > 1 or type(other) is Logits:
            return None
        if head.weight is None:
            return _at_once(logits, lambda x: function(x, *args))
        if not (after := follow(head, other)):
            return None
        if not isinstance(other, Tensor):
            return _derived(logits, after, lambda x: function(x, *args))
        like = Named(shape=logits.shape, dtype=torch.promote_types(logits.dtype, other.dtype))
        is_alike = other.dim() <= logits.dim() and widened(like.dtype) == widened(logits.dtype)
        return _derived(logits, after, function, other, like=like) if is_alike else None

    return rule


def _times(head: Head, number: Any) -> Head | None:
    if type(number) not in (int, float) or not 0 < number < math.inf:
        return None
    if head.cap is None:
        return replace(head, scale=head.scale * number)
    return replace(head, cap=head.cap * number)


def _over(head: Head, number: Any) -> Head | None:
    return _times(head, 1 / number) if type(number) in (int, float) and number else None


def _tanh(head: Head, _: None) -> Head | None:
    return replace(head, cap=1.0) if head.cap is None else None


def _plus(head: Head, vector: Any) -> Head | None:
    assert head.weight is not None
    classes, rows = len(head.weight), head.rows
    if head.cap is not None or not (is_floating(vector) and vector.device == rows.device):
        return None
    if vector.shape[-1:] != (classes,) or vector.numel() != classes:
        return None
    added = vector.reshape(classes) / head.scale
    return replace(head, bias=(added if head.bias is None else head.bias + added).to(rows.dtype))


def _cross_entropy(
    function: Any,
    logits: Logits,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Tensor | None:
    head, watch = logits.step.head, logits.step.watch
    scale = head.scale * (head.cap or 1)
    is_understood = (
        all(option is None for option in (weight, size_average, reduce))
        and type(target) is Tensor
        and (target.dtype, target.layout) == (torch.int64, torch.strided)
        and (logits.dim(), target.shape, target.device) == (2, logits.shape[:1], logits.device)
        and type(ignore_index) is int
        and reduction in ("none", "mean", "sum")
        and type(label_smoothing) in (int, float)
        and 0 <= label_smoothing <= 1
        and 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE
        and 1e-18 <= (head.cap or 1) <= 1e18
    )
    if not is_understood:
        return None
    options = ignore_index, reduction, float(label_smoothing), head.cap
    dtype = widened(logits.dtype) if autocast.is_enabled(logits.device.type) else logits.dtype
    watch.has_loss = True
    with private.without_autocast():
        if head.weight is None:
            # The original saves none of the logits, so the caller is free to write to them.
            rows = head.rows.clone() if logits.requires_grad else head.rows
            return cross_entropy(rows, target, *options).to(dtype)
        x, bias = head.rows, head.bias
        if not math.isclose(scale, 1, rel_tol=1e-15):
            x, bias = x * scale, None if bias is None else bias * scale
        return linear_cross_entropy(x, head.weight, target, bias, *options).to(dtype)


RULES: Rules = {
    **dict.fromkeys([Tensor.float, Tensor.to, Tensor.contiguous], _cast),
    **dict.fromkeys([Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape], _regroup),
    Tensor.__getitem__: _slice,
    **dict.fromkeys([Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul], _elementwise(_times)),
    **dict.fromkeys([Tensor.div, Tensor.__truediv__, torch.div], _elementwise(_over)),
    **dict.fromkeys([Tensor.tanh, torch.tanh], _elementwise(_tanh)),
    **dict.fromkeys([Tensor.add, Tensor.__add__, torch.add], _elementwise(_plus)),
    F.cross_entropy: _cross_entropy,
}
