"""With Hugging Face's `kernels` installed, transformers wraps some functions in modules.

`kernelize` may give such a module, or one model's twin of it, another forward. That then stays.
"""

from typing import Any

from torch import nn

from fused_ops._runtime.torch_private import runs_only_forward
from fused_ops.patching._tracing.steps import Step
from fused_ops.patching._tracing.trace import Trace

_TWINS = "_ACTIVE_KERNEL_FUNCS"
# A release whose wrapper does anything else is left alone.
_KNOWN_NAMES = {_TWINS, "get", "id", "type", "forward", "compiler", "is_compiling"}


def function_inside(value: Any) -> Any:
    """The function inside such a wrapper. Anything else is returned as it is."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        forward: Any = type(value).forward
        code = getattr(forward, "__code__", None)
        if code and code.co_freevars[:1] == ("func",) and _KNOWN_NAMES.issuperset(code.co_names):
            return forward.__closure__[0].cell_contents
    return value


def _is_unswapped(wrapper: nn.Module, forward: Any) -> bool:
    twins = forward.__globals__.get(_TWINS)
    twin, *_ = ((twins and twins.get()) or {}).get(id(wrapper), [wrapper])
    is_same = type(wrapper).forward is forward
    return is_same and runs_only_forward(wrapper) and runs_only_forward(twin)


def callee(trace: Trace, step: Step) -> Any:
    if (function := function_inside(step.example)) is step.example:
        return None
    trace.check(_is_unswapped, step, type(trace.pin(step)).forward)
    return trace.constant(function)
