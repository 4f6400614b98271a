"""What a traced method does, as a tree of steps, and its translation back into Python."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import nn

_QUERIES = {
    *("size", "dim", "numel", "len", "isinstance", "getitem", "unpacked"),
    *("mod", "eq", "ne", "lt", "le", "gt", "ge"),
}


class UnsupportedError(Exception):
    """Its message says why a block is left alone."""


class NoProductError(UnsupportedError):
    """It never multiplies two tensors, so nobody would take it for a gated block."""


class Kind(Enum):
    ARGUMENT = auto()
    READ = auto()  # Of a tensor that the module holds. The target is its Path.
    ATTRIBUTE = auto()  # Of the first argument. The target is its name, as for a method.
    METHOD = auto()
    FUNCTION = auto()
    CHILD = auto()  # A call of the module at a Path.
    CHOICE = (
        auto()
    )  # Runs its argument, a call, and if that is true its first block, else its second.
    BRANCH = auto()  # The same on an earlier step's value. It ends a block.
    RETURN = auto()
    ORIGINAL = auto()  # Starts again with the original method.


@dataclass(frozen=True, eq=False)
class Path:
    """Python source that finds an object, and what it found during the trace."""

    source: str
    found: Any


@dataclass(eq=False)
class Step:
    name: str
    kind: Kind
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    blocks: Sequence[list["Step"]] = ()

    @property
    def operation(self) -> str:
        """A function's or method's name, so that `torch.mul(a, b)` and `a.mul(b)` look alike."""
        if self.kind == Kind.FUNCTION:
            return getattr(self.target, "__name__", "")
        return str(self.target) if self.kind == Kind.METHOD else ""

    @property
    def only_looks(self) -> bool:
        """Whether it surely has no effect, and is cheap to repeat."""
        return self.kind in (Kind.READ, Kind.ATTRIBUTE) or self.operation in _QUERIES

    @property
    def may_write(self) -> bool:
        """Whether it looks like it works in place. A bare True may be an `inplace` option."""
        if self.kind == Kind.CHILD:
            return any(getattr(module, "inplace", False) for module in self.child.modules())
        is_operator = getattr(self.target, "__module__", "") == "_operator"
        return bool(
            (is_operator and self.operation.startswith(("i", "set")))
            or self.operation.endswith("_")
            or self.kwargs.get("inplace")
            or "out" in self.kwargs
            or any(arg is True for arg in self.args)
        )

    @property
    def child(self) -> nn.Module:
        module: nn.Module = self.target.found
        return module

    def operands(self) -> list["Step"]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Step)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def walk(block: Sequence[Step]) -> Iterator[Step]:
    for step in block:
        yield step
        for inner in step.blocks:
            yield from walk(inner)


def drop_unused_attributes(block: list[Step], read_later: set[Step]) -> None:
    """A look at a tensor's device, say, would keep that tensor from being fused away."""
    for step in reversed(list(block)):
        for inner in step.blocks:
            drop_unused_attributes(inner, read_later)
        if step.kind == Kind.ATTRIBUTE and step not in read_later:
            block.remove(step)
        else:
            read_later.update(step.operands())


def _names_read(block: Sequence[Step]) -> set[str]:
    operands = (operand for step in walk(block) for operand in step.operands())
    return {operand.name for operand in operands if operand.kind != Kind.ARGUMENT}


class Writer:
    """Writes the source of one function, and collects the objects that it refers to."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"_value{next(self._numbers)}"

    def source(self, value: Any) -> str:
        if isinstance(value, Step):
            return value.name
        if isinstance(value, Path):
            return value.source
        if type(value) in (tuple, list):
            items = "".join(f"{self.source(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is dict:
            return (
                "{"
                + ", ".join(f"{self.source(k)}: {self.source(v)}" for k, v in value.items())
                + "}"
            )
        if type(value) is slice:
            return self.call(slice, value.start, value.stop, value.step)
        if type(value) in (bool, int, str, type(None)) or (
            type(value) is float and math.isfinite(value)
        ):
            return repr(value)
        return self.constant(value)

    def constant(self, value: Any) -> str:
        for name, known in self.constants.items():
            if known is value:
                return name
        self.constants[name := f"_constant{len(self.constants)}"] = value
        return name

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> str:
        return self.source(function) + self._arguments(args, kwargs)

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        named = (f"{key}={self.source(value)}" for key, value in kwargs.items())
        return f"({', '.join([*map(self.source, args), *named])})"

    def _expression(self, step: Step) -> str:
        if step.kind == Kind.READ:
            return self.source(step.target)
        if step.kind in (Kind.FUNCTION, Kind.CHILD):
            return self.call(step.target, *step.args, **step.kwargs)
        member = f"{self.source(step.args[0])}.{step.target}"
        return (
            member
            if step.kind == Kind.ATTRIBUTE
            else member + self._arguments(step.args[1:], step.kwargs)
        )

    def lines(self, block: Sequence[Step], original: str, needed: set[str]) -> Iterator[str]:
        """`original` calls the original method. `needed` names what is read after the block."""
        for index, step in enumerate(block):
            later = needed | _names_read(block[index + 1 :])
            if step.kind in (Kind.RETURN, Kind.ORIGINAL):
                yield f"return {self.source(step.args[0]) if step.args else original}"
                continue
            if step.blocks:
                test = (
                    self._expression(step.args[0])
                    if step.kind == Kind.CHOICE
                    else step.args[0].name
                )
                for opening, inner in zip((f"if {test}:", "else:"), step.blocks, strict=True):
                    yield opening
                    yield from (f"    {line}" for line in self.lines(inner, original, later))
            else:
                yield f"{step.name} = {self._expression(step)}"
                # Tensors must not live longer than they did in the original.
                yield from (f"{name} = None" for name in sorted(_names_read([step]) - later))
