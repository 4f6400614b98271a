"""Gives a module a subclass of its own class, which has the rewritten methods.

Unlike a bound method or a new module, that keeps state dict keys, hooks and DataParallel replicas.
"""

import abc
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fused_ops.patching._patterns.pattern import Findings
from fused_ops.patching._rewrite import Rewritten, rewrite
from fused_ops.patching._tracing.bytecode import calls_super_of_own_class
from fused_ops.patching._tracing.program import UnsupportedError

# Blocks of one kind share a class, so that torch.compile sees one function.
_classes: "weakref.WeakValueDictionary[tuple[Any, ...], type]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Patch:
    base: type
    methods: tuple[str, ...]
    operators: dict[str, list[str]]  # By kind.
    keep_logits: bool = True


def _patched_class(module: nn.Module) -> Any:
    return next((cls for cls in type(module).__mro__ if "_fused_ops_patch" in vars(cls)), None)


def install(module: nn.Module, kinds: Sequence[str], keep_logits: bool) -> dict[str, Findings]:
    """Patches with these kinds and those that it has already. A patch that is there never goes."""
    patched = _patched_class(module)
    # Parametrisations must keep their class on top, where they will look for it.
    old = patched or parametrize.type_before_parametrizations(module)
    before = patched._fused_ops_patch if patched else _Patch(old, (), {})
    keep_logits = keep_logits if "loss" in kinds else before.keep_logits
    every_kind = list(dict.fromkeys([*before.operators, *kinds]))
    rewritten = rewrite(module, before.base, every_kind, keep_logits)
    operators = {kind: f.operators for kind, f in rewritten.findings.items() if f.operators}
    if operators and operators.keys() >= before.operators.keys():
        try:
            _check_subclassing(module, before.base, set(rewritten.sources) - set(before.methods))
            patch = _Patch(before.base, tuple(rewritten.sources), operators, keep_logits)
            new = _class_for(patch, rewritten)
            _change_class(module, old, new, {*before.methods, *rewritten.sources})
            return rewritten.findings
        except UnsupportedError as reason:
            rewritten.refuse(list(operators), reason)
    unchanged = {kind: Findings(refusal=f.refusal) for kind, f in rewritten.findings.items()}
    return unchanged | {kind: Findings(names) for kind, names in before.operators.items()}


def uninstall(module: nn.Module) -> None:
    if patched := _patched_class(module):
        patch = patched._fused_ops_patch
        _change_class(module, patched, patch.base, patch.methods)


def restore(base: type, kinds: Sequence[str] = ("gate",), keep_logits: bool = True) -> Any:
    """Starts a copy of a patched module. Pickles name this function, so it must stay here.

    They hold no generated code: the module is traced again once it has its state.
    """
    module: nn.Module = object.__new__(base)  # `weights_only` lets no other class take a state.

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        install(module, kinds, keep_logits)

    vars(module)["__setstate__"] = set_state
    return module


def _check_subclassing(module: nn.Module, base: type, methods: Iterable[str]) -> None:
    for method in methods:
        if method in vars(module) and not _bindings(module, getattr(base, method)):
            raise UnsupportedError(f"its {method} has been replaced")
    if type(base) not in (type, abc.ABCMeta):
        raise UnsupportedError(f"its metaclass, {type(base).__name__}, might notice a subclass")
    for name, member in (item for cls in base.__mro__ for item in vars(cls).items()):
        code = getattr(getattr(member, "fget", member), "__code__", None)
        if (
            name != "__init__"
            and isinstance(code, types.CodeType)
            and calls_super_of_own_class(code)
        ):
            raise UnsupportedError(f"its {name} calls `super` in a way that allows no subclass")


def _subclass(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    """Gets its bases afterwards, so that their `__init_subclass__` does not run."""
    metaclass: Any = abc.ABCMeta if any(type(base) is abc.ABCMeta for base in bases) else type
    cls = metaclass(name, (nn.Module,), members)
    try:
        cls.__bases__ = bases
    except TypeError as error:
        raise UnsupportedError("its class has slots") from error
    return cls


def _class_for(patch: _Patch, rewritten: Rewritten) -> type:
    base, writer, sources = patch.base, rewritten.writer, rewritten.sources
    key = (base, *writer.identity(*sources.values()), *rewritten.properties.values())
    if known := _classes.get(key):
        return known

    def reduce(module: nn.Module, protocol: int) -> Any:
        parts = super(patched, module).__reduce_ex__(protocol)
        start = restore, (base, tuple(patch.operators), patch.keep_logits)
        return (*start, *parts[2:]) if type(module) is patched else parts

    members = {
        "_fused_ops_patch": patch,
        "__reduce_ex__": reduce,
        "__module__": base.__module__,
        **{name: writer.compile(getattr(base, name), name, s, base) for name, s in sources.items()},
        **rewritten.properties,
    }
    # Device maps and wrapping policies know a block by its class's name.
    patched: Any = _subclass(base.__name__, (base,), members)
    return _classes.setdefault(key, patched)


def _rebased(cls: type, old: type, new: type) -> Any:
    """FSDP and parametrisations put classes of their own on top."""
    if cls is old or not issubclass(cls, old):
        return new if cls is old else cls
    bases = tuple(_rebased(base, old, new) for base in cls.__bases__)
    return _subclass(cls.__name__, bases, dict(vars(cls)))


def _change_class(module: nn.Module, old: type, new: type, methods: Iterable[str]) -> None:
    if new is old:
        return
    module.__class__ = _rebased(type(module), old, new)
    for method in methods:
        for name in _bindings(module, getattr(old, method)):
            vars(module)[name] = types.MethodType(getattr(new, method), module)


def _bindings(module: nn.Module, function: Callable[..., Any]) -> list[str]:
    """The attributes that hold the method, as `_old_forward` does under a device map."""
    methods = ((k, v) for k, v in vars(module).items() if isinstance(v, types.MethodType))
    return [
        name for name, bound in methods if bound.__func__ is function and bound.__self__ is module
    ]
