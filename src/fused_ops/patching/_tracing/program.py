"""What a traced method does, as a tree of steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import nn

_MEASURES = {"size", "dim", "numel", "len", "isinstance", "is_"}
_QUERIES = {"getitem", "unpacked", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge"}
CASTS = {"to", "type_as", "float", "double"}
ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "neg"),
    *("pow", "square", "sqrt", "rsqrt", "reciprocal"),
}
REDUCTIONS = {"mean", "var"}
RESHAPES = {"view", "reshape", "chained", "flatten", "unflatten", "chunk", "split", "unbind"}
JOINS = {"cat", "concat", "stack"}
# Autocast runs these in float32 on some device. A number divided by a tensor is a `reciprocal`.
WIDENED = {"div", "truediv", "pow", "square", "exp", "rsqrt", "reciprocal"}
_PURE = {
    *(CASTS | ARITHMETIC | REDUCTIONS | RESHAPES | JOINS),
    *("unsqueeze", "transpose", "permute", "contiguous", "repeat_interleave"),
}


class UnsupportedError(Exception):
    """Its message says why a block is left alone."""


class Kind(Enum):
    ARGUMENT = auto()
    LOOKUP = auto()  # Of a child or another object that is stored. The target is its source.
    READ = auto()  # Of a tensor or a property, which may run code. The target is its source.
    ATTRIBUTE = auto()  # Of the first argument. The target is its name, as for a method.
    METHOD = auto()
    FUNCTION = auto()
    CHILD = auto()  # A call of the module that a Lookup finds.
    CHOICE = auto()  # The first block if the target, a condition's source, holds. Else the second.
    BRANCH = auto()  # The same on an earlier step's value. It ends a block.
    RETURN = auto()
    ORIGINAL = auto()  # Starts again with the original method.


@dataclass(frozen=True, eq=False)
class Lookup:
    """An object that exists before the call."""

    source: str
    """Finds it without side effects, for guards."""
    found: Any
    """What that found during the trace."""
    step: "Step | None" = None
    """Finds it at the moment at which the method did, for steps."""

    @property
    def local(self) -> str:
        return self.step.name if self.step else self.source

    @property
    def on_entry(self) -> "Lookup":
        return Lookup(self.source, self.found)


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
    def only_measures(self) -> bool:
        """Whether it tells something about a tensor, and gives no access to its memory."""
        if self.kind == Kind.ATTRIBUTE:
            return self.target not in ("T", "mT")
        return self.operation in _MEASURES

    @property
    def only_looks(self) -> bool:
        """Whether it writes to no tensor, and is cheap."""
        if self.kind in (Kind.LOOKUP, Kind.READ, Kind.ATTRIBUTE):
            return True
        return self.operation in _MEASURES | _QUERIES and not self.kwargs

    @property
    def is_pure(self) -> bool:
        """Whether it is known to have no effect but its result."""
        is_plain = not self.lookups() and "out" not in self.kwargs
        return self.only_looks or (self.operation in _PURE and is_plain)

    @property
    def is_product(self) -> bool:
        return self.operation in ("mul", "imul", "mul_") and len(self.operands()) == 2

    @property
    def child(self) -> nn.Module:
        module: nn.Module = self.target.found
        return module

    def operands(self) -> list["Step"]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Step)]

    def lookups(self) -> list[Lookup]:
        parts = leaves((self.target, self.args, self.kwargs))
        return [leaf for leaf in parts if isinstance(leaf, Lookup)]

    def inputs(self) -> list["Step"]:
        """All the steps that must run before it."""
        return [*self.operands(), *(lookup.step for lookup in self.lookups() if lookup.step)]


@dataclass
class Trace:
    guards: list[str]
    """In order, since one may rely on those before it."""
    body: list[Step]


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


def drop_unused_looks(block: list[Step], read_later: set[Step]) -> None:
    """A look at a tensor's device, say, would keep that tensor from being fused away."""
    for step in reversed(list(block)):
        for inner in step.blocks:
            drop_unused_looks(inner, read_later)
        if step.kind in (Kind.LOOKUP, Kind.ATTRIBUTE) and step not in read_later:
            block.remove(step)
        else:
            read_later.update(step.inputs())
