"""Reads from a function's instructions what it would do without the tracer seeing it."""

import dis
import functools
import itertools
import linecache
import re
from collections.abc import Iterator
from types import CodeType, FrameType

_HIDING_INSTRUCTIONS = {
    ("SETUP_WITH", "WITH_EXCEPT_START"): "has a `with` statement",
    ("SETUP_FINALLY", "PUSH_EXC_INFO"): "has a `try` statement",
    ("STORE_GLOBAL", "DELETE_GLOBAL"): "assigns to a global variable",
    ("IMPORT",): "has an `import` statement",
    ("MATCH",): "has a `match` statement",
}
# Symbols and stand-ins would answer these themselves.
_OWN_ATTRIBUTES = ("__class__", "__dict__", "_lookup", "_step", "_tracer")


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _is_none(instruction: dis.Instruction) -> bool:
    return (instruction.opname, instruction.argval) == ("LOAD_CONST", None)


@functools.lru_cache(maxsize=1024)
def hidden_behaviour(code: CodeType) -> str | None:
    """Completes a sentence that starts with the function's name."""
    for part in with_nested(code):
        instructions = list(dis.get_instructions(part))
        for names, behaviour in _HIDING_INSTRUCTIONS.items():
            if any(instruction.opname.startswith(names) for instruction in instructions):
                return behaviour
        for name in _OWN_ATTRIBUTES:
            if name in part.co_names:
                return f"reads `{name}`"
        for before, instruction in itertools.pairwise(instructions):
            if instruction.opname == "IS_OP" and not _is_none(before):
                return "uses `is` on something other than None"
            if instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars:
                return "assigns to an enclosing variable"
    return None


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may name two."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)


@functools.lru_cache(maxsize=1024)
def tested_for_none(code: CodeType) -> frozenset[str] | None:
    """The attributes, globals and parameters in its `is None` tests. None if it tests others."""
    names = set()
    for part in with_nested(code):
        instructions = list(dis.get_instructions(part))
        stores = (i for i in instructions if "STORE_FAST" in i.opname)
        reassigned = {name for store in stores for name in _variables(store)}
        for index, test in enumerate(instructions):
            if test.opname != "IS_OP" and not test.opname.endswith("_NONE"):
                continue
            tested, *rest = instructions[index - 1 - (test.opname == "IS_OP") : index + 1]
            is_parameter = (
                part is code
                and tested.opname.startswith("LOAD_FAST")
                and reassigned.isdisjoint(_variables(tested))
            )
            is_named = is_parameter or tested.opname in ("LOAD_ATTR", "LOAD_GLOBAL")
            if not is_named or any(instruction.is_jump_target for instruction in rest):
                return None
            names.add(_variables(tested)[-1])
    return frozenset(names)


def may_be_reassigned(code: CodeType, name: str) -> bool:
    """Whether a call might assign to its enclosing variable, which takes a `nonlocal` statement."""
    source = "".join(linecache.getlines(code.co_filename))
    declarations = re.findall(r"\bnonlocal\b(?:.*\\\n)*.*", source)
    return not source or any(name in re.findall(r"\w+", each) for each in declarations)


def uses_variable(code: CodeType, name: str) -> bool:
    local = (i for i in dis.get_instructions(code) if "FAST" in i.opname)
    return name in code.co_cellvars or any(name in _variables(i) for i in local)


@functools.lru_cache(maxsize=4096)
def calls_super_of_own_class(code: CodeType) -> bool:
    """`super(self.__class__, self)` or `super(type(self), self)`, which a subclass would break."""
    if "super" not in code.co_names:
        return False
    names = [i.argval for i in dis.get_instructions(code) if i.opname.startswith("LOAD")]
    starts = (names[i + 1 : i + 3] for i, name in enumerate(names) if name == "super")
    return any(
        start[:1] == ["type"] or start == [*code.co_varnames[:1], "__class__"] for start in starts
    )


def count_unpacked(frame: FrameType) -> int | None:
    """The number of targets, if the frame is in the middle of `a, b = value`."""
    current = [i for i in dis.get_instructions(frame.f_code) if i.offset <= frame.f_lasti][-1]
    return current.argval if current.opname == "UNPACK_SEQUENCE" else None
