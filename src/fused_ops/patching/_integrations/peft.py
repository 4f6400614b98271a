"""peft's layers with adapters."""

from typing import Any

from torch import nn

from fused_ops._runtime.overrides import stock
from fused_ops._runtime.torch_private import children_of
from fused_ops.patching._integrations.sharding import ZERO, has_only_hooks_of

# These keep no tensor after a call, and write to none that they did not make.
_HARMLESS = {stock(cls.forward) for cls in (nn.Linear, nn.Dropout, nn.Identity, nn.ModuleDict)}
_HOME = "peft.tuners.lora.layer"


def _is_harmless(module: Any) -> bool:
    if not isinstance(module, nn.Module) or not has_only_hooks_of(module, ZERO):
        return False
    forward = type(module).forward
    is_known = forward in _HARMLESS or getattr(forward, "__module__", None) == _HOME
    return is_known and all(map(_is_harmless, children_of(module).values()))


def snapshot(tensor: Any, child: nn.Module) -> Any:
    """The tensor as it is now, even if the child that runs next writes to it."""
    return tensor if _is_harmless(child) or not hasattr(tensor, "clone") else tensor.clone()


def _is_theirs(module: nn.Module, name: str) -> bool:
    return any(
        c.__name__ == name and c.__module__.startswith("peft.") for c in type(module).__mro__
    )


def module_inside(wrapper: Any) -> nn.Module | None:
    """What a wrapper from `modules_to_save` would call now: the original, or an adapter's copy."""
    is_stock = getattr(type(wrapper).forward, "__module__", None) == "peft.utils.other"
    if not (is_stock and _is_theirs(wrapper, "ModulesToSaveWrapper")):
        return None
    active, copies = wrapper.active_adapters, wrapper.modules_to_save
    is_on = active and not wrapper.disable_adapters and all(name in copies for name in active)
    return copies[active[0]] if is_on else wrapper.original_module  # type: ignore[no-any-return]


def adapts_parameters(wrapper: Any) -> bool:
    """Whether it gives its child's weights a parametrisation for the time of each call."""
    return _is_theirs(wrapper, "ParamWrapper") and not (wrapper.disable_adapters or wrapper.merged)


def only_passes_on(wrapper: nn.Module) -> bool:
    """peft's models return the wrapped one's result. Only some kinds of prompt learning read it."""
    configs = getattr(wrapper, "peft_config", {}).values()
    is_theirs = type(wrapper).forward.__module__.startswith("peft.")
    return is_theirs and bool(configs) and not any(each.is_prompt_learning for each in configs)
