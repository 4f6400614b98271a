"""With Hugging Face's `kernels` installed, transformers wraps some functions in modules.

`kernelize` may give such a module, or one model's twin of it, another forward. That then stays.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from fused_ops._runtime.decisions import decider
from fused_ops._runtime.overrides import is_overridden
from fused_ops._runtime.torch_private import runs_only_forward

_TWINS = "_ACTIVE_KERNEL_FUNCS"
# A release whose wrapper does anything else is left alone.
_KNOWN_NAMES = {_TWINS, "get", "id", "type", "forward", "compiler", "is_compiling"}


def function_inside(value: Any) -> Any:
    """Of such a wrapper. Anything else is returned as it is."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        forward: Any = type(value).forward
        code = getattr(forward, "__code__", None)
        if code and code.co_freevars[:1] == ("func",) and _KNOWN_NAMES.issuperset(code.co_names):
            return forward.__closure__[0].cell_contents
    return value


def unless_swapped(wrapper: nn.Module, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    cls = type(wrapper)
    forward, twins = cls.forward, cls.forward.__globals__.get(_TWINS)

    def call(*args: Any, **kwargs: Any) -> Any:
        twin, *_ = ((twins and twins.get()) or {}).get(id(wrapper), [wrapper])
        is_plain = cls.forward is forward and runs_only_forward(wrapper) and runs_only_forward(twin)
        is_fused = decider(wrapper)(is_plain and not is_overridden())
        return (stand_in if is_fused else wrapper)(*args, **kwargs)

    return call
