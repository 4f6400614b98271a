"""Logits that are not computed until something needs their values.

They remember the steps that made them. A cross-entropy then starts from the head's input, or from
the logits before they were widened. Any other use computes them, by those very steps.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch import autocast
from fused_ops._dispatch.checks import WIDEST_ROW, widened
from fused_ops._dispatch.operator import Named, differentiate
from fused_ops._runtime import torch_private as private
from fused_ops.losses import cross_entropy, linear_cross_entropy
from fused_ops.patching._tracing.guards import is_floating

_LARGEST_SCALE = 256  # The head's input takes the scale, and must stay in the range of float16.


@dataclass(frozen=True)
class Head:
    """`scale * F.linear(rows, weight, bias)`, or with a cap, `cap * tanh` of that."""

    rows: Tensor
    weight: Tensor | None = None
    """Without one, `rows` are the logits."""
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None


class Watch:
    """Follows the logits through one call of a model."""

    def __init__(self) -> None:
        self.state = _autograd_state()
        self.has_deferred = self.has_loss = False
        self.needed_by: str | None = None
        """What made it compute the logits. From then on it only passes calls on."""
        self._logits: list[weakref.ref[Logits]] = []

    def is_following(self) -> bool:
        """Not inside a checkpoint, whose recomputation it would miss, or a `Function`."""
        return self.needed_by is None and self.state == _autograd_state()

    def of_layer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.has_deferred, x = True, x.clone()  # The model may write to it.
        inputs = [x, weight] if bias is None else [x, weight, bias]
        shape = *x.shape[:-1], len(weight)
        return self.defer(F.linear, inputs, Head(x, weight, bias), shape, x.dtype)

    def of_values(self, logits: Tensor) -> Tensor:
        if not (is_floating(logits) and logits.dim() and 0 < logits.shape[-1] <= WIDEST_ROW):
            return logits
        return self.defer(lambda same: same, [logits], Head(logits), logits.shape, logits.dtype)

    def defer(
        self,
        function: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        head: Head,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        logits: Logits = _Link.apply(_Step(self, function, inputs, head), shape, dtype, *inputs)
        self._logits.append(weakref.ref(logits))
        return logits

    def settle(self, needed_by: str) -> None:
        """Computes all that are still in use, before anything can write to their inputs."""
        alive = [logits for each in self._logits if (logits := each()) is not None]
        self._logits.clear()
        if alive:
            self.needed_by = self.needed_by or needed_by
        for logits in alive:
            logits.step.compute()


def _autograd_state() -> tuple[bool, Any]:
    return torch.is_grad_enabled(), private.saved_tensor_hooks()


@dataclass
class _Step:
    watch: Watch
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    head: Head
    value: Tensor | None = None
    version: int = 0

    def compute(self) -> Tensor:
        """As it would have been when the model asked for it."""
        if self.value is None:
            is_recorded, hooks = self.watch.state
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(is_recorded))
                stack.enter_context(private.without_autocast())
                if hooks != private.saved_tensor_hooks():
                    own = hooks or (Tensor.detach, lambda saved: saved)
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*own))
                self.value = self.function(*computed(list(self.inputs)))
            self.version = private.count_writes(self.value)
        return self.value


class _Link(torch.autograd.Function):
    """Gives the logits a history, for a model's own `Function`, which takes them unannounced."""

    @staticmethod
    def forward(ctx: Any, step: _Step, shape: Sequence[int], dtype: torch.dtype, *_: Tensor) -> Any:
        logits = private.without_memory(Logits, shape, dtype, step.head.rows.device)
        ctx.step = logits.step = step
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step = ctx.step
        if step.value is not None and private.count_writes(step.value) != step.version:
            raise RuntimeError(
                "fused_ops.patch: the model changes its logits in place and gives them to an "
                'autograd.Function. Patch it without the "loss" kind'
            )
        inputs = {str(i): tensor for i, tensor in enumerate(computed(list(step.inputs)))}
        needs = Named(**dict(zip(inputs, ctx.needs_input_grad[3:], strict=True)))
        return (
            None,
            None,
            None,
            *map(differentiate(step.function, needs, grad, **inputs).get, inputs),
        )


class Logits(Tensor):
    step: _Step

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is Logits and args[0].step.watch.needed_by is None:
            if function in _TRAITS:
                with private.without_subclass_functions():
                    return function(*args, **kwargs)
            rule = args[0].step.watch.is_following() and _RULES.get(function)
            if rule and (result := rule(function, *args, **kwargs)) is not None:
                return result
        return _on_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _on_values(function, args, kwargs or {})


def replaced(value: Any, change: Callable[[Logits], Any]) -> Any:
    """Looks into tuples, lists and dicts. A dict, such as a model's output, is changed in place."""
    if type(value) is Logits:
        return change(value)
    if isinstance(value, dict):
        for key, item in list(value.items()):
            if (new := replaced(item, change)) is not item:
                value[key] = new
    elif isinstance(value, (tuple, list)):
        items = [replaced(item, change) for item in value]
        if any(new is not item for new, item in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value


def computed(value: Any) -> Any:
    return replaced(value, lambda logits: logits.step.compute())


def _on_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def settled(logits: Logits) -> Tensor:
        logits.step.watch.settle(f"it calls `{getattr(function, '__name__', function)}` on them")
        return logits.step.compute()

    return function(*replaced(args, settled), **replaced(dict(kwargs), settled))


# What is understood. Each rule takes the function and its arguments, and may give None.


def _derived(
    logits: Logits, head: Head, call: Callable[..., Tensor], *others: Tensor, like: Any = None
) -> Tensor:
    like = logits if like is None else like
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
    like = Named(shape=logits.shape, dtype=dtype)
    return _derived(logits, logits.step.head, lambda x: function(x, *args, **kwargs), like=like)


def _regroup(function: Any, logits: Logits, *args: Any, **kwargs: Any) -> Tensor | None:
    """The same rows, in other leading dimensions."""
    if not all(isinstance(size, (int, tuple, list)) for size in (*args, *kwargs.values())):
        return None
    like, head = function(_twin(logits), *args, **kwargs), logits.step.head
    if like.shape[-1:] != logits.shape[-1:]:
        return None
    head = replace(head, rows=head.rows.reshape(*like.shape[:-1], head.rows.shape[-1]))
    return _derived(logits, head, lambda x: function(x, *args, **kwargs), like=like)


def _slice(function: Any, logits: Logits, index: Any) -> Tensor | None:
    """Some of the rows, or some of the classes."""
    parts, head = list(index) if type(index) is tuple else [index], logits.step.head
    bounds = (b for p in parts if type(p) is slice for b in (p.start, p.stop, p.step))
    if not all(type(p) in (slice, int) or p is ... for p in parts) or any(
        map(torch.is_tensor, bounds)
    ):
        return None
    like = _twin(logits)[index]
    has_last = parts and (... in parts[:-1] or (len(parts) >= logits.dim() and ... not in parts))
    classes = parts[-1] if has_last else slice(None)
    if type(classes) is not slice or like.shape[-1] == 0:
        return None
    if head.weight is None:
        head = replace(head, rows=head.rows[index])
    else:
        head = replace(head, rows=head.rows[(*parts[:-1], slice(None)) if has_last else index])
        if like.shape[-1] != logits.shape[-1] and head.weight is not None:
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
            return logits.step.watch.of_values(function(logits.step.compute(), *args))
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
            return cross_entropy(head.rows, target, *options).to(dtype)
        x, bias = head.rows, head.bias
        if not math.isclose(scale, 1, rel_tol=1e-15):
            x, bias = x * scale, None if bias is None else bias * scale
        return linear_cross_entropy(x, head.weight, target, bias, *options).to(dtype)


_TRAITS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("is_cuda", "is_nested", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys([Tensor.float, Tensor.to, Tensor.contiguous], _cast),
    **dict.fromkeys([Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape], _regroup),
    Tensor.__getitem__: _slice,
    **dict.fromkeys([Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul], _elementwise(_times)),
    **dict.fromkeys([Tensor.div, Tensor.__truediv__, torch.div], _elementwise(_over)),
    **dict.fromkeys([Tensor.tanh, torch.tanh], _elementwise(_tanh)),
    **dict.fromkeys([Tensor.add, Tensor.__add__, torch.add], _elementwise(_plus)),
    F.cross_entropy: _cross_entropy,
}
