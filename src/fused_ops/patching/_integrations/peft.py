"""peft's layers with adapters."""

from typing import Any

from torch import nn

from fused_ops._runtime.overrides import stock
from fused_ops._runtime.torch_private import children_of, runs_only_forward

# These keep no tensor after a call, and write to none that they did not make.
_HARMLESS = {stock(cls.forward) for cls in (nn.Linear, nn.Dropout, nn.Identity, nn.ModuleDict)}
_HOME = "peft.tuners.lora.layer"


def _is_harmless(module: Any) -> bool:
    if not isinstance(module, nn.Module) or not runs_only_forward(module):
        return False
    forward = type(module).forward
    is_known = forward in _HARMLESS or getattr(forward, "__module__", None) == _HOME
    return is_known and all(map(_is_harmless, children_of(module).values()))


def snapshot(tensor: Any, child: nn.Module) -> Any:
    """The tensor as it is now, even if the child that runs next writes to it."""
    return tensor if _is_harmless(child) or not hasattr(tensor, "clone") else tensor.clone()


def only_passes_on(wrapper: nn.Module) -> bool:
    """peft's models return the wrapped one's result. Only some kinds of prompt learning read it."""
    configs = getattr(wrapper, "peft_config", {}).values()
    is_theirs = type(wrapper).forward.__module__.startswith("peft.")
    return is_theirs and bool(configs) and not any(each.is_prompt_learning for each in configs)
