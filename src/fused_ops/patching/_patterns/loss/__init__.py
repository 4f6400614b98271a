"""The cross-entropy of a language model's head, in any model that transformers' interface fits.

The model's `forward` runs as it is. During a call with labels, its head gives `Logits`.
"""

import inspect
import threading
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from types import FunctionType, MappingProxyType
from typing import Any

from torch import Tensor, nn

from fused_ops._dispatch import autocast
from fused_ops._dispatch.checks import WIDEST_ROW
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.decisions import decider
from fused_ops._runtime.overrides import is_overridden
from fused_ops.linear._layers import plain_parameters
from fused_ops.patching._patterns.loss.logits import Watch, computed, replaced
from fused_ops.patching._patterns.loss.rules import RULES
from fused_ops.patching._patterns.pattern import Findings, Wrapper
from fused_ops.patching._tracing.bytecode import own_attributes
from fused_ops.patching._tracing.guards import is_floating, makes_no_graph
from fused_ops.patching._tracing.helpers import code_of, mentions, redirected
from fused_ops.patching._tracing.writer import Writer

_WORDS = frozenset({"loss_function", "CrossEntropyLoss", "cross_entropy"})
_NOT_PLAIN = "its head has an adapter or a hook, or is no plain nn.Linear"
_HIDDEN = "a global hook, a mode, a transform or a compiler would notice"
_ALIAS = "_fused_ops_loss_function"


class LossPattern(Wrapper):
    properties = MappingProxyType({_ALIAS: property(lambda m: private.uncompiled(m.loss_function))})

    def wrap(
        self, module: nn.Module, base: type, writer: Writer, keep_logits: bool
    ) -> tuple[str | None, Findings]:
        if not self.resembles(module):
            return None, Findings()
        forward = inspect.getattr_static(base, "forward")
        position = [*inspect.signature(forward).parameters].index("labels") - 1
        call = f"{writer.source(_call)}({writer.source(base)}.forward, {keep_logits}, {position}"
        source = f"def forward(self, /, *args, **kwargs):\n    return {call}, self, args, kwargs)\n"
        if keep_logits:
            return source, Findings(["cross_entropy"], ["cross_entropy"])
        if plain_parameters(_head_of(module)):
            return source, Findings(["linear_cross_entropy"], ["linear_cross_entropy"])
        caveat = f"{_NOT_PLAIN}, so it keeps its logits"
        return source, Findings(["linear_cross_entropy"], ["cross_entropy"], caveat=caveat)

    def resembles(self, module: nn.Module) -> bool:
        forward = inspect.getattr_static(type(module), "forward")
        return (
            hasattr(type(module), "get_output_embeddings")
            and inspect.isfunction(forward)
            and "labels" in inspect.signature(forward).parameters
            and (mentions(forward, _WORDS) or nn.CrossEntropyLoss in map(type, module.children()))
            and _head_of(module) is not None
        )


def _head_of(model: Any) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # Some models say so that they have none.
        return None
    return head if isinstance(head, nn.Module) else None


# At run time


def _call(
    forward: Callable[..., Any],
    keep_logits: bool,
    labels_position: int,
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    labels = args[labels_position] if len(args) > labels_position else kwargs.get("labels")
    if labels is None or not makes_no_graph():
        return forward(model, *args, **kwargs)
    drops, head, decide = model.training and not keep_logits, _head_of(model), decider(model)
    is_hidden = is_overridden() or private.count_dispatch_modes() or private.in_func_transform()
    defers = decide(drops and bool(plain_parameters(head)))
    watched: Any = forward
    if _has_compiled_loss(model, forward):  # It widens nothing, but it needs real tensors.
        watched = defers and _with_uncompiled_loss(forward)
    if decide(head is None or is_hidden or not watched):
        if drops:
            _say_why(model, _HIDDEN if defers else _NOT_PLAIN)
        return forward(model, *args, **kwargs)

    assert head is not None
    watch = Watch(RULES, code_of(forward))
    with private.around_call(head, partial(_call_head, head, watch, defers, threading.get_ident())):
        outputs = watched(model, *args, **kwargs)
    reason: str | None
    if defers and watch.has_deferred and watch.has_loss and not watch.needed_by:
        outputs = replaced(outputs, lambda _: None)
        watch.settle("it stores them")
        reason = watch.needed_by
    else:
        unknown = "its loss is no cross-entropy of its head's own result"
        reason = (watch.needed_by or unknown) if defers else _NOT_PLAIN
        outputs = computed(outputs)
        watch.settle(reason)
    if drops and reason:
        _say_why(model, reason)
    return outputs


def _has_compiled_loss(model: nn.Module, forward: Callable[..., Any]) -> bool:
    function = getattr(model, "loss_function", None) if _reads_loss_function(forward) else None
    return private.uncompiled(function) is not function


@lru_cache(maxsize=256)
def _reads_loss_function(forward: FunctionType) -> bool:
    """transformers warns if a model that has no use for it is asked."""
    return mentions(forward, frozenset({"loss_function"}))


@lru_cache(maxsize=256)
def _with_uncompiled_loss(forward: FunctionType) -> FunctionType | None:
    is_own = "loss_function" in own_attributes(code_of(forward))
    return redirected(forward, {}, {"loss_function": _ALIAS}) if is_own else None


def _call_head(
    head: nn.Module,
    watch: Watch,
    defers: bool,
    thread: int,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if threading.get_ident() != thread or not watch.is_following():
        return call(*args, **kwargs)
    if defers and len(args) == 1 and not kwargs and (found := _operands(head, args[0])):
        return watch.of_layer(*found)
    result = call(*args, **kwargs)
    return result if private.has_tangent((result,)) else watch.of_values(result)


def _operands(head: nn.Module, x: Tensor) -> list[Any] | None:
    """As `F.linear` would multiply them, if it could."""
    parameters = plain_parameters(head)
    if not (parameters and is_floating(x)) or private.has_tangent((x, *parameters)):
        return None
    x, weight, _ = found = autocast.narrowed([x, *parameters], x.device.type)
    kinds = {(tensor.dtype, tensor.device) for tensor in found if tensor is not None}
    fits = x.shape[-1:] == weight.shape[1:] and min(weight.shape) > 0
    return found if fits and len(kinds) == 1 and max(weight.shape) <= WIDEST_ROW else None


def _say_why(model: nn.Module, reason: str) -> None:
    name = type(model).__name__
    warnings.warn(f"fused_ops.patch: {name} builds its logits, since {reason}", stacklevel=1)
