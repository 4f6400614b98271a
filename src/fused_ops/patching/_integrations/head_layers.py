"""Finds the linear layer behind a model's head, which FSDP2 or peft may have wrapped."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fused_ops._runtime.overrides import stock
from fused_ops._runtime.torch_private import call_with_forward
from fused_ops.patching._integrations import peft, sharding
from fused_ops.patching._tracing.steps import Form, Step
from fused_ops.patching._tracing.trace import Trace

NOT_PLAIN = "its head has an adapter or a hook, or is no plain nn.Linear"
_FORWARD, _FUNCTION = stock(nn.Linear.forward), stock(F.linear)


def layers_of(head: Any) -> list[nn.Module]:
    """The modules from the head inwards, if its call only passes the input on to an `nn.Linear`.

    Otherwise there are none.
    """
    if not (isinstance(head, nn.Module) and sharding.has_only_hooks_of(head, sharding.FSDP2)):
        return []
    if type(head).__call__ is not nn.Module.__call__:
        return []
    if (inner := peft.module_inside(head)) is not None:
        return (rest := layers_of(inner)) and [head, *rest]
    own = (cls for cls in type(head).__mro__ if not cls.__module__.startswith(sharding.FSDP2))
    is_linear = next(own) is nn.Linear and type(head).forward is _FORWARD and F.linear is _FUNCTION
    return [head] if is_linear else []


def inside_hooks(layers: Sequence[nn.Module], run: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Calls `run` where the last layer's `forward` would be called, with its weights gathered."""
    if not layers:
        return run(x)
    return call_with_forward(layers[0], lambda x: inside_hooks(layers[1:], run, x), x)


def _logits(head: nn.Module, x: Tensor) -> Any:
    return head(x)


def child(trace: Trace, step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Where the logits are to be dropped, the head's call is one step."""
    if not trace.dropping or step.example is not trace.dropping.head or kwargs or len(args) != 1:
        return None
    trace.check(layers_of, step)
    return trace.add("head", Form.FUNCTION, _logits, step, *args)
