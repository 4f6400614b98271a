"""Tells whether PyTorch's own code has been overridden, which a fused operator would ignore."""

import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from fused_ops._runtime import torch_private as private
from fused_ops._runtime.torch_private import (
    MISSING_GUARDS,
    count_dispatch_modes,
    has_function_modes,
    has_global_hooks,
    tracing_state,
)


def is_from_torch(value: Any) -> bool:
    if isinstance(value, types.FunctionType):  # `functools.wraps` copies `__module__`.
        home = value.__globals__.get("__name__", "")
    else:
        home = getattr(value, "__module__", None) or type(value).__module__
    return bool(home.partition(".")[0] == "torch")


def stock(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function to compare with later, or None if someone has replaced it already."""
    return function if is_from_torch(function) else None


_MODULE_CALL = stock(nn.Module.__call__)


def is_overridden() -> bool:
    """Whether a global hook or a mode from outside PyTorch has a say in every module's call.

    The ONNX exporters count too: their runtimes know best how to fuse the original code.
    """
    if MISSING_GUARDS or has_global_hooks():
        return True
    if is_dynamo_compiling():
        return _any_foreign(private.function_modes())
    if nn.Module.__call__ is not _MODULE_CALL and not is_exporting():
        return True
    if has_function_modes() or count_dispatch_modes() or tracing_state():
        modes = private.function_modes() + private.dispatch_modes()
        return _any_foreign(modes) or private.is_exporting_to_onnx()
    return False


def runs_eagerly() -> bool:
    """Whether nothing is overridden, and no compiler or tracer is making a graph.

    A compiler fuses plain steps with their neighbours, and any runtime knows them.
    """
    if is_compiling() or tracing_state():
        return False
    is_plain = not (MISSING_GUARDS or has_global_hooks() or nn.Module.__call__ is not _MODULE_CALL)
    return is_plain and not ((has_function_modes() or count_dispatch_modes()) and is_overridden())


def _any_foreign(modes: list[Any]) -> bool:
    return any(
        not type(mode).__module__.startswith(("torch.", "fused_ops.patching.")) for mode in modes
    )
