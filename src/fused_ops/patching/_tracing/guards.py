"""When traced steps do what the instructions would. torch.compile traces these functions."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from fused_ops._runtime.torch_private import runs_only_forward

BASE = "_fused_ops_base"
"""The attribute in which a patched class and its `forward` name the class that they stand for."""
PATCH = "_fused_ops_patch"
"""The attribute in which a patched module keeps its patch."""


class Guard(NamedTuple):
    """A condition that the trace relies on. Equal guards are checked once."""

    source: str
    is_about_code: bool = False
    """Such a guard still holds after a child has run, since no child replaces a function or a
    class.
    """
    is_about_call: bool = False
    """Such a guard says nothing about what is attached to the module, so the report ignores it."""


def is_same(value: Any, traced: Any) -> bool:
    return type(value) is type(traced) and value == traced


def is_method(value: Any, function: Callable[..., Any], owner: Any) -> bool:
    return isinstance(value, MethodType) and value.__func__ is function and value.__self__ is owner


def inherits_forward(module: Any, cls: Any, forward: Callable[..., Any]) -> bool:
    """Whether `super().forward` is that function, in a method of the class."""
    return not is_dynamo_compiling() and super(cls, type(module)).forward is forward


def has_forward(module: Any, cls: Any, forward: Callable[..., Any] | None) -> bool:
    is_called_as_usual = is_dynamo_compiling() or cls.__call__ is nn.Module.__call__
    return type(module) is cls and cls.forward is forward and is_called_as_usual


def is_plain(module: Any, cls: Any, forward: Callable[..., Any] | None) -> bool:
    """Whether calling the module runs that function and nothing else, global hooks aside."""
    return (
        type(module) is cls
        and cls.forward is forward
        and runs_only_forward(module)
        and (is_dynamo_compiling() or cls.__call__ is nn.Module.__call__)
    )
