"""Runs a method on symbols, to learn what it computes. No child runs, and nothing is changed.

A trace holds while its guards do: one for each option, flag or function that the method read. Both
sides of a branch on a symbol are followed. Anything else that could hide behaviour is refused.
"""

import builtins
import dis
import functools
import inspect
import keyword
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._torch_private import CHILDREN
from fused_ops.patching._program import (
    Kind,
    Path,
    Step,
    UnsupportedError,
    Writer,
    drop_unused_attributes,
    leaves,
    map_leaves,
)
from fused_ops.patching._runtime import is_same
from fused_ops.patching._symbols import StandIn, Symbol

_MOST_BRANCHES = 16
_PLAIN_VALUES = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)
_PURE_BUILTINS = (abs, bool, float, int, isinstance, len, max, min)
_LOOP_BUILTINS = (enumerate, list, range, tuple, zip)
_HIDING_INSTRUCTIONS = ("STORE_GLOBAL", "IMPORT", "MATCH", "SETUP", "PUSH_EXC_INFO", "YIELD")
# Symbols and stand-ins would answer these themselves.
_OWN_ATTRIBUTES = {"__class__", "__dict__", "_path", "_step", "_tracer"}


@dataclass
class Trace:
    guards: list[str]
    body: list[Step]


class _UndecidedError(Exception):
    """Carries the step that a new branch depends on."""


def is_from_torch(value: Any) -> bool:
    home = getattr(value, "__module__", None) or type(value).__module__
    return home.split(".")[0] == "torch"


@functools.lru_cache(maxsize=1024)
def _is_transparent(code: types.CodeType) -> bool:
    """False for `try`, `with`, writes to outer variables, introspection, and `is` but for None."""
    if not _OWN_ATTRIBUTES.isdisjoint(code.co_names):
        return False
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        name, before = instruction.opname, instructions[index - 1]
        if (
            name.startswith(_HIDING_INSTRUCTIONS)
            or (name == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None))
            or (name == "STORE_DEREF" and instruction.argval in code.co_freevars)
        ):
            return False
    return all(_is_transparent(c) for c in code.co_consts if isinstance(c, types.CodeType))


def _real(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.found if isinstance(leaf, Path) else leaf, value)


def tensor_arguments(function: Callable[..., Any]) -> list[str]:
    """The names of a method's required arguments. The trace holds for calls with just those."""
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[1:]
    return [
        p.name for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD
    ]


class _Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", real: Mapping[str, Any]) -> None:
        self.tracer, self.real = tracer, real

    def __missing__(self, name: str) -> Any:
        if name not in self.real:
            return self.tracer.follow_constant(getattr(builtins, name))
        source = f"{self.tracer.writer.constant(self.real)}[{name!r}]"
        return self.tracer.follow_outer(Path(source, self.real[name]))


class Tracer:
    def __init__(self, writer: Writer, training: bool) -> None:
        self.writer = writer
        self.training = training  # What every module's flag of that name reads as.
        self.guards: dict[str, None] = {}  # In order, since one may rely on those before it.
        self._branches = 0
        self._steps: list[Step] = []
        self._position = 0
        self._decisions: list[bool] = []

    def trace(self, module: Path, function: Callable[..., Any], arguments: Sequence[Step]) -> Trace:
        def run() -> Any:
            return self._followed(function)(
                StandIn(self, module), *(Symbol(self, a) for a in arguments)
            )

        body = self._explore(run, [], [])
        drop_unused_attributes(body, set())
        return Trace(list(self.guards), body)

    def _explore(
        self, run: Callable[[], Any], earlier: list[Step], decisions: list[bool]
    ) -> list[Step]:
        """The steps after `earlier`, which are those up to the last of these decisions."""
        steps = self._steps = list(earlier)
        self._position, self._decisions = 0, list(decisions)
        try:
            last = Step("", Kind.RETURN, args=(self._freeze(run()),))
        except _UndecidedError as undecided:
            self._branches += 1
            if self._branches > _MOST_BRANCHES:
                raise UnsupportedError("it has too many branches") from None
            sides = [self._explore(run, steps, [*decisions, side]) for side in (True, False)]
            last = Step("", Kind.BRANCH, args=undecided.args, blocks=sides)
        except Exception as error:
            # A rare side, such as an error message, can start again if nothing has happened yet.
            if decisions and all(step.only_looks for step in earlier):
                return [Step("", Kind.ORIGINAL)]
            if isinstance(error, UnsupportedError):
                raise
            raise UnsupportedError(f"tracing it raised {type(error).__name__}: {error}") from error
        return [*steps[len(earlier) :], last]

    def record(self, kind: Kind, target: Any, /, *args: Any, **kwargs: Any) -> Symbol:
        if self._position == len(self._steps):
            frozen = self._freeze(args), self._freeze(kwargs)
            self._steps.append(Step(self.writer.new_name(), kind, target, *frozen))
        self._position += 1
        return Symbol(self, self._steps[self._position - 1])

    def decide(self, condition: Step) -> bool:
        if not self._decisions:
            raise _UndecidedError(condition)
        return self._decisions.pop(0)

    def _freeze(self, value: Any) -> Any:
        def leaf(item: Any) -> Any:
            if isinstance(item, Symbol | StandIn):
                return item._step if isinstance(item, Symbol) else item._path
            if type(item) not in _PLAIN_VALUES:
                raise UnsupportedError(f"it passes on a {type(item).__name__}")
            return item

        return map_leaves(leaf, value)

    def _guard(self, source: str) -> None:
        self.guards[source] = None

    def ask(self, question: Callable[..., Any], path: Path, *args: Any) -> Any:
        """`question(found, *args)`, whose answer becomes a guard."""
        answer = question(path.found, *_real(args))
        return self.follow(Path(self.writer.call(question, path, *args), answer))

    def follow(self, path: Path) -> Any:
        """What the traced method gets in place of an object."""
        if type(path.found) in _PLAIN_VALUES:
            self._guard(self.writer.call(is_same, path, path.found))
            return path.found
        self._guard(f"{path.source} is not None")
        return (
            self.record(Kind.READ, path) if isinstance(path.found, Tensor) else StandIn(self, path)
        )

    def follow_constant(self, value: Any) -> Any:
        if type(value) in _PLAIN_VALUES:
            return value
        if isinstance(value, Tensor | dict | list | tuple):
            raise UnsupportedError(f"it reads a shared {type(value).__name__}")
        return StandIn(self, Path(self.writer.source(value), value))

    def follow_outer(self, path: Path) -> Any:
        """A global or enclosed variable. Imports and classes are taken not to be reassigned."""
        found = path.found
        is_fixed = isinstance(found, types.ModuleType | type) or (
            inspect.isroutine(found) and is_from_torch(found)
        )
        return self.follow_constant(found) if is_fixed else self.follow(path)

    def member(self, owner: Path, name: str) -> Any:
        found, is_module = getattr(owner.found, name), isinstance(owner.found, nn.Module)
        if (
            is_module
            and isinstance(found, nn.Module)
            and getattr(owner.found, CHILDREN).get(name) is found
        ):
            source = f"{owner.source}.{CHILDREN}.get({name!r})"
        elif name.isidentifier() and not keyword.iskeyword(name):
            source = f"{owner.source}.{name}"
        else:
            source = self.writer.call(getattr, owner, name)
        path = Path(source, self.training if is_module and name == "training" else found)
        return (
            self.follow_outer(path)
            if isinstance(owner.found, types.ModuleType)
            else self.follow(path)
        )

    def call(self, path: Path, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        callee = path.found
        if isinstance(callee, nn.Module):
            return self.record(Kind.CHILD, path, *args, **kwargs)
        if isinstance(callee, functools.partial):
            self.ask(len, Path(f"{path.source}.keywords", callee.keywords))
            partial = StandIn(self, path)
            named = {key: partial.keywords[key] for key in callee.keywords}
            return partial.func(*partial.args, *args, **{**named, **kwargs})
        if isinstance(callee, types.MethodType) and not is_from_torch(callee.__func__):
            method = StandIn(self, path)
            return method.__func__(method.__self__, *args, **kwargs)

        if path.source not in self.writer.constants:
            self._guard(f"{path.source} is {self.writer.source(callee)}")
        if inspect.isroutine(callee) and is_from_torch(callee):
            return self.record(Kind.FUNCTION, callee, *args, **kwargs)
        if isinstance(callee, types.FunctionType):
            return self._followed(callee)(*args, **kwargs)
        return self._call_builtin(callee, *args, **kwargs)

    def _call_builtin(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if callee in (hasattr, getattr) and isinstance(args[0], StandIn):
            exists = self.ask(hasattr, args[0]._path, args[1])
            if callee is hasattr:
                return exists
            return self.member(args[0]._path, args[1]) if exists else args[2]
        if callee in _LOOP_BUILTINS:
            return callee(*args, **kwargs)
        if callee not in _PURE_BUILTINS and getattr(callee, "__module__", "") != "math":
            raise UnsupportedError(f"it calls {getattr(callee, '__name__', type(callee).__name__)}")
        frozen = self._freeze(args)
        if kwargs or any(isinstance(leaf, Step) for leaf in leaves(frozen)):
            return self.record(Kind.FUNCTION, callee, *args, **kwargs)
        if isinstance(frozen[0], Path):
            return self.ask(callee, *frozen)
        return callee(*_real(frozen))

    def _followed(self, function: Any) -> Callable[..., Any]:
        """A copy of a function that shows the tracer every outer variable that it reads."""
        code = function.__code__
        if not _is_transparent(code):
            raise UnsupportedError(f"{code.co_name} has a statement such as `with`, `try` or `is`")
        cells = [
            self.follow_outer(Path(f"{self.writer.source(cell)}.cell_contents", cell.cell_contents))
            for cell in function.__closure__ or ()
        ]
        defaults = tuple(map(self.follow_constant, function.__defaults__ or ()))
        copy = types.FunctionType(
            code,
            _Globals(self, function.__globals__),
            None,
            defaults,
            tuple(map(types.CellType, cells)),
        )
        copy.__kwdefaults__ = {
            k: self.follow_constant(v) for k, v in (function.__kwdefaults__ or {}).items()
        }
        return copy
