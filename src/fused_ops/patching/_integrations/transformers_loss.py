"""transformers' `loss_function`, and the records that its models return.

Its functions branch on keyword arguments that are known only at run time. So the tracer follows the
versions below instead, once they have given the same values and gradients.
"""

import dataclasses
import functools
import inspect
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._runtime.torch_private import uncompiled, without_autocast
from fused_ops.patching._fusing.probes import PROBE_ERRORS, probe, saved_tensors
from fused_ops.patching._tracing.calls import pure
from fused_ops.patching._tracing.steps import Form, Step
from fused_ops.patching._tracing.trace import Trace

_HOME = "transformers.loss.loss_utils"
_KNOWN_PARAMETERS = {
    *("logits", "source", "labels", "target", "vocab_size"),
    *("num_items_in_batch", "ignore_index", "shift_labels", "kwargs"),
}


@pure
def _next_tokens(labels: Any, ignore_index: int = -100, shift_labels: Any = None, **_: Any) -> Any:
    if shift_labels is not None:
        return shift_labels
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:].contiguous()


@pure
def _ignored(ignore_index: int = -100, **_: Any) -> int:
    return ignore_index


@pure
def _reduction(num_items_in_batch: Any = None, **_: Any) -> str:
    return "mean" if num_items_in_batch is None else "sum"


@pure
def _averaged(loss: Tensor, /, num_items_in_batch: Any = None, **_: Any) -> Any:
    if (count := num_items_in_batch) is None:
        return loss
    return loss / (count.to(loss.device) if torch.is_tensor(count) else count)


def _masked_loss(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Any:
    rows, target = logits.float().view(-1, vocab_size), labels.view(-1).to(logits.device)
    ignored, reduction = _ignored(**options), _reduction(**options)
    loss = F.cross_entropy(rows, target, ignore_index=ignored, reduction=reduction)
    return _averaged(loss, **options)


def _causal_loss(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Any:
    return _masked_loss(logits, _next_tokens(labels, **options), vocab_size, **options)


def _with_helpers(function: FunctionType) -> list[FunctionType]:
    found = map(function.__globals__.get, function.__code__.co_names)
    return [function, *(each for each in found if type(each) is FunctionType)]


def _agrees(theirs: Callable[..., Tensor], ours: Callable[..., Tensor]) -> bool:
    logits = probe(2, 5, 7, seed=0).bfloat16().requires_grad_()
    labels = torch.arange(10, device="cpu").view(2, 5) % 7
    choices = dict(num_items_in_batch=3, ignore_index=2, shift_labels=labels.flip(1), other=1)
    try:
        for count in range(len(choices) + 1):
            for options in map(dict, itertools.combinations(choices.items(), count)):
                with without_autocast(), saved_tensors():
                    losses = [each(logits, labels, 7, **options) for each in (theirs, ours)]
                    grads = [torch.autograd.grad(loss, logits)[0] for loss in losses]
                if not (torch.equal(*losses) and torch.equal(*grads)):
                    return False
    except PROBE_ERRORS:
        return False
    return True


@functools.lru_cache(maxsize=16)
def _our_version(*functions: Any) -> Callable[..., Any] | None:
    """The cache's key has the functions' code objects too, since a reloader replaces those."""
    for function in functions[::2]:
        reads_options = {"get", "pop"}.intersection(function.__code__.co_names)
        is_known = function.__globals__.get("__name__") == _HOME and not reads_options
        if not (is_known and _KNOWN_PARAMETERS.issuperset(inspect.signature(function).parameters)):
            return None
    agreeing = (ours for ours in (_causal_loss, _masked_loss) if _agrees(functions[0], ours))
    return next(agreeing, None)


def attribute(trace: Trace, owner: Step, name: str) -> Any:
    """The property only looks the function up."""
    getter = getattr(inspect.getattr_static(owner.example, name, None), "fget", None)
    home = getattr(getter, "__module__", None)
    if (name, home) != ("loss_function", "transformers.modeling_utils"):
        return None
    trace.options.update(["loss_type", "_loss_function"])
    step = trace.add("load", Form.ATTRIBUTE, name, owner)
    return trace.stored(step, getattr(owner.example, name), f"{owner.path}.{name}")


def getter(trace: Trace, owner: Step, name: str) -> Any:
    """These methods only find a part of a model or of its config."""
    home = getattr(inspect.getattr_static(owner.example, name, None), "__module__", "")
    if name not in ("get_text_config", "get_decoder") or not home.startswith("transformers."):
        return None
    step = trace.add("load", Form.METHOD, name, owner)
    return trace.stored(step, getattr(owner.example, name)(), f"{owner.path}.{name}()")


def callee(trace: Trace, step: Step) -> Any:
    """A compiled loss widens no logits, so only a fusion that never builds them gains on it."""
    function = uncompiled(step.example) if trace.dropping else step.example
    is_theirs = type(function) is FunctionType and function.__globals__.get("__name__") == _HOME
    if step.target != "loss_function" and not is_theirs:
        return None
    found = f"{trace.source(uncompiled)}({step.path})" if trace.dropping else step.path
    if is_theirs:
        parts = _with_helpers(function)
        if ours := _our_version(*(each for part in parts for each in (part, part.__code__))):
            trace.guard(f"{found} is {trace.source(function)}")
            for name in function.__code__.co_names:
                if function.__globals__.get(name) in parts:
                    trace.pin(trace.outer_variable(function, name))
            for part in parts:
                trace.check_code(part)
            return trace.constant(ours)
    if trace.dropping and type(function) is FunctionType:
        trace.guard(f"{found} is {trace.source(function)}")
        return trace.constant(function)
    return None


def is_record(cls: Any) -> bool:
    """Whether it is a dataclass or a named tuple that does nothing with its fields."""
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        return getattr(cls, "__bases__", None) == (tuple,) and hasattr(cls, "_fields")
    methods = (getattr(cls, name, None) for name in ("__init__", "__post_init__", "__setattr__"))
    files = {each.__code__.co_filename for each in methods if inspect.isfunction(each)}
    theirs = os.path.join("transformers", "utils", "generic.py")
    return all(file == "<string>" or file.endswith(theirs) for file in files)


def with_fields(output: Any, names: Collection[str]) -> Any:
    """A `ModelOutput` forgets a field that is None, which would shift the others in its tuple."""
    if isinstance(output, OrderedDict) and dataclasses.is_dataclass(output):
        for field in dataclasses.fields(output):
            if field.name in output or field.name in names:
                OrderedDict.setdefault(output, field.name, None)
                OrderedDict.move_to_end(output, field.name)
    return output
