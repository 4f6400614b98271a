"""Rewrites the helpers that a method calls, and leaves the method's own code as it is.

The method gets a copy, which sees its module's globals as they are at each moment, but finds a
stand-in in place of a rewritten function. No global changes, so other models notice nothing.
"""

import builtins
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from fused_ops._runtime.overrides import is_from_torch
from fused_ops.patching._tracing import bytecode
from fused_ops.patching._tracing.guards import makes_no_graph
from fused_ops.patching._tracing.swappable import function_inside, unless_swapped
from fused_ops.patching._tracing.writer import Writer

_BUILTINS = vars(builtins)
_DEEPEST = 3  # Of helpers that call helpers.

_StandIns = Mapping[Any, Callable[..., Any]]

# Equal code gets one function, so that the modules that use it share a class.
_functions: "weakref.WeakValueDictionary[Any, FunctionType]" = weakref.WeakValueDictionary()


def is_helper(value: Any) -> bool:
    return type(value) is FunctionType and not is_from_torch(value)


def code_of(function: Any) -> types.CodeType:
    """Beneath its decorators."""
    code: types.CodeType = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return code


def _called(function: Any) -> list[Any]:
    """The globals that are helpers, or wrappers of one."""
    inner = inspect.unwrap(function)
    if type(inner) is not FunctionType:
        return []
    values = map(inner.__globals__.get, bytecode.globals_read(inner.__code__))
    return [value for value in values if is_helper(function_inside(value))]


def helpers_of(function: Any) -> list[FunctionType]:
    return [function_inside(value) for value in _called(function)]


def mentions(function: FunctionType, names: frozenset[str], depth: int = _DEEPEST) -> bool:
    """Whether its code or its helpers' has one of these names."""
    parts = bytecode.with_nested(code_of(function))
    return any(not names.isdisjoint(part.co_names) for part in parts) or (
        depth > 0 and any(mentions(helper, names, depth - 1) for helper in helpers_of(function))
    )


class _LiveGlobals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], stand_ins: _StandIns) -> None:
        # The interpreter reads these without asking `__missing__`.
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self.real, self.originals = real, list(stand_ins)
        self.stand_ins = {id(original): stand_in for original, stand_in in stand_ins.items()}

    def __missing__(self, name: str) -> Any:
        value = (self.real if name in self.real else _BUILTINS)[name]
        return self.stand_ins.get(id(value), value)


def _copy(
    function: FunctionType, code: types.CodeType, names: dict[str, Any], cells: Sequence[Any]
) -> FunctionType:
    copy = FunctionType(code, names, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    return copy


def _holds(cell: types.CellType, value: Any) -> bool:
    return cell != types.CellType() and cell.cell_contents is value


def redirected(
    function: FunctionType,
    stand_ins: _StandIns,
    attributes: Mapping[str, str],
) -> FunctionType | None:
    """A copy that reads other `attributes` of its first argument. Decorators are copied too."""
    code, cells = function.__code__, function.__closure__ or ()
    if "__wrapped__" not in vars(function):
        if bytecode.writes_globals(code):
            return None
        names = tuple(attributes.get(name, name) for name in code.co_names)
        live = _LiveGlobals(function.__globals__, stand_ins)
        return _copy(function, code.replace(co_names=names), live, cells)
    wrapped = vars(function)["__wrapped__"]
    inner = type(wrapped) is FunctionType and redirected(wrapped, stand_ins, attributes)
    if not (inner and any(_holds(cell, wrapped) for cell in cells)):
        return None
    changed = [types.CellType(inner) if _holds(cell, wrapped) else cell for cell in cells]
    return _copy(function, code, function.__globals__, changed)


class _Delegate:
    """A callable attribute, such as a processor of diffusers, with another `__call__`."""

    __slots__ = ("__call__", "_fused_ops_target")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fused_ops_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fused_ops_target, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._fused_ops_target)


@functools.lru_cache(maxsize=256)
def _delegating(name: str, original: FunctionType, stand_in: FunctionType) -> property:
    def read(module: nn.Module) -> Any:
        target = getattr(module, name)
        if not callable(target) or type(target).__call__ is not original:
            return target
        delegate = _Delegate()
        object.__setattr__(delegate, "_fused_ops_target", target)
        object.__setattr__(delegate, "__call__", types.MethodType(stand_in, target))
        return delegate

    return property(read)


class Redirector:
    def __init__(self, rewrite: Callable[[FunctionType, Writer], str | None]) -> None:
        """`rewrite` gives a function's new source, under the name `stand_in`, or None."""
        self._rewrite = rewrite
        self.properties: dict[str, property] = {}
        """What the module's class needs, for the methods that have been written."""

    def write(self, module: nn.Module, base: type, name: str, writer: Writer) -> str | None:
        """The source of a method that calls stand-ins. None if there are none."""
        original, attributes = getattr(base, name), {}
        for attribute in bytecode.own_attributes(code_of(original)):
            call = inspect.getattr_static(type(vars(module).get(attribute)), "__call__", None)
            if is_helper(call) and (stand_in := self._calling_stand_ins(call, _DEEPEST, {})):
                attributes[attribute] = alias = f"_fused_ops_{attribute}"
                self.properties[alias] = _delegating(attribute, call, stand_in)
        if not (copy := self._calling_stand_ins(original, _DEEPEST, attributes)):
            return None
        inherited, arguments = f"{writer.source(base)}.{name}", "(self, *args, **kwargs)"
        return (
            f"def {name}(self, /, *args, **kwargs):\n"
            f"    if {writer.call(makes_no_graph)} and {inherited} is {writer.source(original)}:\n"
            f"        return {writer.source(copy)}{arguments}\n"
            f"    return {inherited}{arguments}\n"
        )

    def _calling_stand_ins(
        self, function: FunctionType, depth: int, attributes: Mapping[str, str]
    ) -> FunctionType | None:
        found = ((each, self._stand_in(function_inside(each), depth)) for each in _called(function))
        stand_ins = {called: stand_in for called, stand_in in found if stand_in}
        if not (stand_ins or attributes):
            return None
        key = function, *stand_ins.items(), *attributes
        guarded = {c: s if is_helper(c) else unless_swapped(c, s) for c, s in stand_ins.items()}
        copy = redirected(function, guarded, attributes)
        return copy and _functions.setdefault(key, copy)

    def _stand_in(self, helper: FunctionType, depth: int) -> FunctionType | None:
        writer = Writer()
        if source := self._rewrite(helper, writer):
            key = writer.identity(source)
            known = _functions.get(key)
            return known or _functions.setdefault(key, writer.compile(helper, "stand_in", source))
        return self._calling_stand_ins(helper, depth - 1, {}) if depth > 1 else None
