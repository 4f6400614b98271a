"""Logits that are not computed until something needs their values.

They remember the steps that made them. A cross-entropy then starts from the head's input, or from
the logits before they were widened. Any other use computes them, by those very steps.
"""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import WIDEST_ROW
from fused_ops._dispatch.operator import Named, differentiate
from fused_ops._runtime import torch_private as private
from fused_ops.patching._tracing.guards import is_floating

_TRAITS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("is_cuda", "is_nested", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}

Rules = Mapping[Any, Callable[..., Tensor | None]]
"""By function. A rule takes that and its arguments, and gives None unless it understands them."""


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

    def __init__(self, rules: Rules, forward: CodeType) -> None:
        self.rules, self.forward, self.state = rules, forward, _autograd_state()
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
        watch = args[0].step.watch if args and type(args[0]) is Logits else None
        if watch and watch.needed_by is None:
            if function in _TRAITS:
                with private.without_subclass_functions():
                    return function(*args, **kwargs)
            rule = watch.is_following() and watch.rules.get(function)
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
