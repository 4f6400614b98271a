"""Translates steps back into Python."""

import functools
import itertools
import linecache
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fused_ops._runtime.decisions import decider
from fused_ops.patching._tracing.program import Kind, Lookup, Step, walk

STANDS_FOR = "_fused_ops_base"


def decided(condition: str) -> str:
    """For one that picks between paths. `Writer.decider` must come before it."""
    return f"_decide({condition})"


def _names_read(block: Sequence[Step]) -> set[str]:
    operands = (operand for step in walk(block) for operand in step.operands())
    return {operand.name for operand in operands if operand.kind != Kind.ARGUMENT}


class Writer:
    """Writes the source of one class's methods, and collects the objects that they refer to."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"_value{next(self._numbers)}"

    def source(self, value: Any) -> str:
        if isinstance(value, Step):
            return value.name
        if isinstance(value, Lookup):
            return value.local
        if type(value) in (tuple, list):
            items = "".join(f"{self.source(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is dict:
            pairs = (f"{self.source(key)}: {self.source(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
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

    def decider(self, owner: str) -> str:
        return f"_decide = {self.source(decider)}({owner})"

    def compile(self, original: Any, name: str, source: str, base: type | None = None) -> Any:
        """The function of that name in the source. It stands for a method of `base`, if given."""
        filename = f"<fused_ops.patch of {original.__qualname__} {hash(source):x}>"
        # So that tracebacks show the source.
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
        # TorchScript compiles the original's source, with the names that it finds here.
        namespace = {k: v for k, v in original.__globals__.items() if not k.startswith("__")}
        namespace |= self.constants
        exec(compile(source, filename, "exec"), namespace)
        function = functools.wraps(original)(namespace[name])
        vars(function)[STANDS_FOR] = base
        return function

    def identity(self, *sources: str) -> tuple[Any, ...]:
        """Equal for equal code, while that is alive."""
        return *sources, *map(id, self.constants.values())

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        named = (f"{key}={self.source(value)}" for key, value in kwargs.items())
        return f"({', '.join([*map(self.source, args), *named])})"

    def _expression(self, step: Step) -> str:
        if step.kind in (Kind.LOOKUP, Kind.READ):
            return str(step.target)
        if step.kind in (Kind.FUNCTION, Kind.CHILD):
            return self.call(step.target, *step.args, **step.kwargs)
        member = f"{self.source(step.args[0])}.{step.target}"
        if step.kind == Kind.ATTRIBUTE:
            return member
        return member + self._arguments(step.args[1:], step.kwargs)

    def lines(self, block: Sequence[Step], original: str, needed: set[str]) -> Iterator[str]:
        """`original` calls the original method. `needed` names what is read after the block."""
        for index, step in enumerate(block):
            later = needed | _names_read(block[index + 1 :])
            if step.kind in (Kind.RETURN, Kind.ORIGINAL):
                yield f"return {self.source(step.args[0]) if step.args else original}"
            elif step.blocks:
                test = decided(step.target) if step.kind == Kind.CHOICE else step.args[0].name
                for opening, inner in zip((f"if {test}:", "else:"), step.blocks, strict=True):
                    yield opening
                    yield from indented(self.lines(inner, original, later))
            else:
                yield f"{step.name} = {self._expression(step)}"
                # Tensors must not live longer than they did in the original.
                yield from (f"{name} = None" for name in sorted(_names_read([step]) - later))


def indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
