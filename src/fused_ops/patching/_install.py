"""Gives a module a subclass of its own class, whose one method is the rewritten trace.

Unlike a bound method or a new module, that keeps state dict keys, hooks and DataParallel replicas.
"""

import contextlib
import functools
import linecache
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fused_ops.patching._program import (
    Kind,
    NoProductError,
    Path,
    Step,
    UnsupportedError,
    Writer,
    walk,
)
from fused_ops.patching._rewrite import Rewriter
from fused_ops.patching._trace import Tracer, tensor_arguments

# Blocks of one kind share a class, so that torch.compile sees one function.
_classes: "weakref.WeakValueDictionary[tuple[Any, ...], type]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Patch:
    base: type
    method: str
    operators: tuple[str, ...]


def patch_of(module: nn.Module) -> Patch | None:
    return getattr(type(module), "_fused_ops_patch", None)


def gate_method(module: nn.Module) -> str:
    """transformers' experts hold their gate in a method that each of their forwards may call."""
    return "_apply_gate" if hasattr(type(module), "_apply_gate") else "forward"


def _write_method(module: nn.Module, method: str, writer: Writer) -> tuple[str, list[str]]:
    """The new method's source, and the operators in it."""
    original = getattr(type(module), method)
    names = tensor_arguments(original)
    arguments = [Step(name, Kind.ARGUMENT) for name in names]
    signature = ", ".join(["self", *names, "*_args", "**_kwargs"])
    inherited = f"{writer.source(type(module))}.{method}"
    fallback = f"{inherited}({signature})"
    usual = [
        "not _args",
        "not _kwargs",
        f"{inherited} is {writer.source(original)}",
        *(writer.call(isinstance, a, torch.Tensor) for a in arguments),
    ]

    lines: list[str] = []
    operators: list[str] = []
    multiplies = False
    for training in (False, True):
        try:
            trace = Tracer(writer, training).trace(Path("self", module), original, arguments)
        except UnsupportedError:
            if training and operators:
                break  # It keeps its own code in training.
            raise
        products = (step for step in walk(trace.body) if step.operation.strip("i_") == "mul")
        multiplies |= any(len(step.operands()) == 2 for step in products)
        rewriter = Rewriter(trace, writer, training)
        with torch.no_grad():
            rewriter.run()
        if rewriter.operators:
            operators += rewriter.operators
            lines.append(f"if {' and '.join(dict.fromkeys([*usual, *trace.guards]))}:")
            lines += (f"    {line}" for line in writer.lines(trace.body, fallback, set()))
        if not any(".training," in guard for guard in trace.guards):
            break
    if not operators:
        error = UnsupportedError if multiplies or method != "forward" else NoProductError
        raise error("it has no gate that fused_ops can compute")
    return "\n    ".join([f"def {method}({signature}):", *lines, f"return {fallback}\n"]), operators


def _make_class(patch: Patch, source: str, constants: dict[str, Any]) -> Any:
    original = getattr(patch.base, patch.method)
    filename = f"<fused_ops.patch of {patch.base.__qualname__} {hash(source):x}>"
    # So that tracebacks show the source.
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    # TorchScript compiles the original's source, with the names that it finds here.
    namespace = {k: v for k, v in original.__globals__.items() if not k.startswith("__")}
    namespace |= constants
    exec(compile(source, filename, "exec"), namespace)

    def reduce(module: nn.Module, protocol: int) -> Any:
        parts = super(patched, module).__reduce_ex__(protocol)
        return (restore, (patch.base,), *parts[2:]) if type(module) is patched else parts

    members = {
        patch.method: functools.wraps(original)(namespace[patch.method]),
        "_fused_ops_patch": patch,
        "__reduce_ex__": reduce,
        "__module__": patch.base.__module__,
    }
    # Device maps and wrapping policies know a block by its class's name.
    patched: Any = type(patch.base.__name__, (patch.base,), members)
    return patched


def _change_class(module: nn.Module, new: type, method: str) -> None:
    old = getattr(type(module), method)
    module.__class__ = new
    for name in _bindings(module, old):
        vars(module)[name] = types.MethodType(getattr(new, method), module)


def _bindings(module: nn.Module, function: Callable[..., Any]) -> list[str]:
    """The attributes that hold the method, as `_old_forward` does under a device map."""
    methods = ((k, v) for k, v in vars(module).items() if isinstance(v, types.MethodType))
    return [
        name for name, bound in methods if bound.__func__ is function and bound.__self__ is module
    ]


def install(module: nn.Module) -> Patch:
    base, method, writer = type(module), gate_method(module), Writer()
    if method in vars(module) and not _bindings(module, getattr(base, method)):
        raise UnsupportedError(f"its {method} has been replaced")
    source, operators = _write_method(module, method, writer)
    patch = Patch(base, method, tuple(dict.fromkeys(operators)))
    key = (base, source, *map(id, writer.constants.values()))
    patched = _classes[key] = _classes.get(key) or _make_class(patch, source, writer.constants)
    _change_class(module, patched, method)
    return patch


def _without_patch(cls: type) -> type:
    """FSDP and parametrisations may have put classes of their own on top of ours."""
    if "_fused_ops_patch" in vars(cls):
        return cls.__bases__[0]
    if not hasattr(cls, "_fused_ops_patch"):
        return cls
    return type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), dict(vars(cls)))


def uninstall(module: nn.Module, patch: Patch) -> None:
    _change_class(module, _without_patch(type(module)), patch.method)


def restore(base: type) -> Any:
    """Starts a copy of a patched module. Pickles name this function, so it must stay here.

    They hold no generated code: the module is traced again once it has its state.
    """

    def set_state(module: nn.Module, state: Any) -> None:
        module.__class__ = base
        module.__setstate__(state)
        with contextlib.suppress(UnsupportedError):
            install(module)

    return object.__new__(type(base.__name__, (base,), {"__setstate__": set_state}))
