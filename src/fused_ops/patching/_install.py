"""Gives a module a patch, and a subclass of its own class whose methods look that patch up.

Unlike a bound method or a new module, that keeps state dict keys, hooks and DataParallel replicas.
The subclass holds no option, so a wrapper that has captured one of its methods follows later
patches.
"""

import abc
import dataclasses
import dis
import functools
import inspect
import weakref
from collections.abc import Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fused_ops._runtime.torch_private import without_modes
from fused_ops.patching._graphs import methods as graphs
from fused_ops.patching._graphs.replayer import GRAPHS, drop_graphs
from fused_ops.patching._rewriting.module import Options, Patch, Rewriter
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.source import function_from
from fused_ops.patching._tracing.guards import BASE, PATCH, is_method

_METHODS = "forward", "_apply_gate", "generate"
_DISPATCHER = """
def {name}(self, /, *args, **kwargs):
    _patch = self.__dict__.get("_fused_ops_patch")
    _choose = _patch and _patch.methods.get("{name}")
    if _rewritten := _choose and _choose(_base.{name}):
        return _rewritten(self, *args, **kwargs)
    return _inherited(self, "{name}")(*args, **kwargs)
""".strip()

_subclasses: "weakref.WeakValueDictionary[type, type]" = weakref.WeakValueDictionary()


def _our_class(module: nn.Module) -> Any:
    return next((cls for cls in type(module).__mro__ if BASE in vars(cls)), None)


def base_of(module: nn.Module) -> Any:
    """Parametrisations must keep their class on top, where they will look for it."""
    ours = _our_class(module)
    return getattr(ours, BASE) if ours else parametrize.type_before_parametrizations(module)


def install(module: nn.Module, rewriter: Rewriter, options: Options) -> Patch:
    """Patches the module with these kinds of fusion, and with those that it has already."""
    base = base_of(module)
    if before := vars(module).pop(PATCH, None):
        kinds = tuple(dict.fromkeys([*before.options.kinds, *options.kinds]))
        chosen = options if "loss" in options.kinds else before.options
        options = chosen._replace(kinds=kinds, graphs=options.graphs)
    drop_graphs(module)
    with without_modes():
        patch = rewriter.patch_for(module, base, options)
    replaced = [name for name in patch.methods if not _is_reached(module, base, name)]
    patch = patch.without(replaced, "its {} has been replaced")
    if options.graphs:
        patch = dataclasses.replace(patch, methods=graphs.added_to(patch.methods, module))
    try:
        if patch.methods:
            give_subclass(module)
            vars(module)[PATCH] = patch
    except UnsupportedError as reason:
        return patch.without(patch.methods, str(reason))
    return patch


def give_subclass(module: nn.Module) -> None:
    if not _our_class(module):
        _change_class(module, base_of(module), _subclass_of(base_of(module)))


def uninstall(module: nn.Module) -> None:
    """Removes the patch.

    The subclass stays while another class builds on it, or someone has put a method on it.
    """
    vars(module).pop(PATCH, None)
    drop_graphs(module)
    cls: Any = type(module)
    if cls is _our_class(module) and cls._fused_ops_methods.items() <= vars(cls).items():
        _change_class(module, cls, getattr(cls, BASE))


def restore(base: type, kinds: Sequence[str] = ("gate",), *others: Any) -> Any:
    """Starts a copy of a patched module. Pickles name this function, so it must stay here.

    They hold no generated code: the module is traced again once it has its state.
    """
    module: nn.Module = object.__new__(base)  # `weights_only` lets no other class take a state.

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if not vars(module).get(PATCH):  # A deep copy shares its original's.
            install(module, Rewriter(), Options(tuple(kinds), *others))
        if PATCH in vars(module) or not kinds:
            give_subclass(module)

    vars(module)["__setstate__"] = set_state
    return module


def _subclass_of(base: Any) -> type:
    if known := _subclasses.get(base):
        return known
    _check_subclassing(base)

    def reduce(module: nn.Module, protocol: int) -> Any:
        parts, patch = super(cls, module).__reduce_ex__(protocol), vars(module).get(PATCH)
        start = restore, (base, *patch.options) if patch else (base, ())
        return (*start, *parts[2:]) if type(module) is cls else parts

    def inherited(module: nn.Module, name: str) -> Any:
        if isinstance(module, cls):
            return getattr(super(cls, module), name)
        return functools.partial(getattr(base, name), module)  # A wrapper has outlived `unpatch`.

    methods = {}
    for name in _METHODS:
        if type(original := inspect.getattr_static(base, name, None)) is FunctionType:
            # TorchScript compiles the original's source with the globals of this function.
            constants = {"_base": base, "_inherited": inherited}
            dispatcher = function_from(_DISPATCHER.format(name=name), original, constants)
            methods[name] = functools.update_wrapper(dispatcher, original)
            vars(dispatcher)[BASE] = base
    members = {
        **methods,
        BASE: base,
        "_fused_ops_methods": methods,
        "__reduce_ex__": reduce,
        "__jit_ignored_attributes__": [
            *getattr(base, "__jit_ignored_attributes__", ()),
            PATCH,
            GRAPHS,
        ],
        # Device maps, wrapping policies and output recorders know a block by its class's name.
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    cls: Any = _new_class(base.__name__, (base,), members)
    return _subclasses.setdefault(base, cls)


def _check_subclassing(base: type) -> None:
    if type(base) not in (type, abc.ABCMeta):
        raise UnsupportedError(f"its metaclass, {type(base).__name__}, might notice a subclass")
    for name, member in (item for cls in base.__mro__ for item in vars(cls).items()):
        code = getattr(getattr(member, "fget", member), "__code__", None)
        if isinstance(code, CodeType) and _calls_super_of_own_class(code):
            raise UnsupportedError(f"its {name} calls `super` in a way that allows no subclass")


@functools.lru_cache(maxsize=4096)
def _calls_super_of_own_class(code: CodeType) -> bool:
    """`super(self.__class__, self)` or `super(type(self), self)`."""
    if "super" not in code.co_names:
        return False
    names = [i.argval for i in dis.get_instructions(code) if i.opname.startswith("LOAD")]
    starts = (names[i + 1 : i + 3] for i, name in enumerate(names) if name == "super")
    return any(s[:1] == ["type"] or s == [*code.co_varnames[:1], "__class__"] for s in starts)


def _new_class(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    """A class that gets its bases afterwards, so that their `__init_subclass__` does not run."""
    metaclass: Any = abc.ABCMeta if any(type(base) is abc.ABCMeta for base in bases) else type
    cls = metaclass(name, (nn.Module,), members)
    try:
        cls.__bases__ = bases
    except TypeError as error:
        raise UnsupportedError("its class has slots") from error
    return cls


def _rebased(cls: type, old: type, new: type) -> Any:
    """Parametrisations put a class of their own on top."""
    if cls is old or not issubclass(cls, old):
        return new if cls is old else cls
    bases = tuple(_rebased(base, old, new) for base in cls.__bases__)
    return _new_class(cls.__name__, bases, dict(vars(cls)))


def _change_class(module: nn.Module, old: type, new: type) -> None:
    module.__class__ = _rebased(type(module), old, new)
    for method in (name for name in _METHODS if hasattr(old, name)):
        for name in _bindings(module, getattr(old, method)):
            vars(module)[name] = MethodType(getattr(new, method), module)


def _bindings(module: nn.Module, function: Any) -> list[str]:
    """The attributes that hold the method, as `_old_forward` does under a device map."""
    return [name for name, bound in vars(module).items() if is_method(bound, function, module)]


def _is_reached(module: nn.Module, base: type, name: str) -> bool:
    """Whether a call gets to the subclass's method, through any wrapper that the instance has."""
    ours = getattr(_subclasses.get(base), name, None)
    rebound = {*_bindings(module, getattr(base, name)), *_bindings(module, ours)}
    wrapper = vars(module).get(name)
    while wrapper is not None:
        function = getattr(wrapper, "__func__", wrapper)
        # A device map's wrapper calls `_old_forward`, which changes with the class.
        code = getattr(getattr(function, "func", function), "__code__", None)
        if function is ours or name in rebound or rebound & {*getattr(code, "co_names", ())}:
            return True
        wrapper = getattr(function, "__wrapped__", None)
    return name not in vars(module)
