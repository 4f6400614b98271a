"""The hooks with which FSDP2 and DeepSpeed's ZeRO-3 gather a module's parameters for its call."""

import inspect
from typing import Any

from torch import nn

from fused_ops._runtime.torch_private import hooks_of
from fused_ops.patching._tracing import guards

FSDP2, ZERO = "torch.distributed.fsdp", "deepspeed."


def has_only_hooks_of(module: nn.Module, *libraries: str) -> bool:
    """Whether calling it runs its class's `forward` and, at most, those libraries' hooks."""
    homes = (getattr(inspect.unwrap(hook), "__module__", "") for hook in hooks_of(module))
    return "forward" not in vars(module) and all(str(h).startswith(libraries) for h in homes)


def is_plain(module: Any, cls: Any, forward: Any) -> bool:
    """ZeRO-3 hooks every module, but has nothing to do for one without parameters."""
    if guards.is_plain(module, cls, forward):
        return True
    if not (guards.has_forward(module, cls, forward) and "ds_id" in module.__dict__):
        return False
    return has_only_hooks_of(module, ZERO) and next(module.parameters(), None) is None
