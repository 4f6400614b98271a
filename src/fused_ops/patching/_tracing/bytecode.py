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


def _from_current(frame: FrameType) -> list[dis.Instruction]:
    instructions = list(dis.get_instructions(frame.f_code))
    return instructions[sum(i.offset <= frame.f_lasti for i in instructions) - 1 :]


def count_unpacked(frame: FrameType) -> int | None:
    """The number of targets, if the frame is in the middle of `a, b = value`."""
    current = _from_current(frame)[0]
    return current.argval if current.opname == "UNPACK_SEQUENCE" else None


def spreads_into_call(frame: FrameType) -> bool:
    """Whether the frame is at the `*value` of a call's arguments, which nothing else can see."""
    names = [instruction.opname for instruction in _from_current(frame)]
    if names[0] != "LIST_EXTEND":
        return names[0] == "CALL_FUNCTION_EX"
    further = ("LIST_APPEND", "LOAD_", "BINARY_", "UNARY_")
    after = list(itertools.dropwhile(lambda name: name.startswith(further), names[1:]))
    ending = [name for name in after[:3] if name != "PUSH_NULL"][:2]
    return ending in (
        ["LIST_TO_TUPLE", "CALL_FUNCTION_EX"],
        ["CALL_INTRINSIC_1", "CALL_FUNCTION_EX"],
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (i for part in with_nested(code) for i in dis.get_instructions(part))


@functools.lru_cache(maxsize=4096)
def globals_read(code: CodeType) -> tuple[str, ...]:
    return tuple({i.argval: None for i in _instructions(code) if i.opname == "LOAD_GLOBAL"})


def writes_globals(code: CodeType) -> bool:
    written = any(i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for i in _instructions(code))
    return written or not {"globals", "eval", "exec"}.isdisjoint(globals_read(code))


@functools.lru_cache(maxsize=4096)
def own_attributes(code: CodeType) -> tuple[str, ...]:
    """The names that it uses in no other way than to read them from its first argument."""
    own: dict[str, None] = {}
    others = set()
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if "STORE_FAST" in instruction.opname and code.co_varnames[0] in _variables(instruction):
            return ()
        if instruction.opcode in dis.hasname:
            follows_self = before.opname.startswith("LOAD_FAST") and not instruction.is_jump_target
            is_own = follows_self and _variables(before)[-1:] == code.co_varnames[:1]
            if is_own and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                own[instruction.argval] = None
            else:
                others.add(instruction.argval)
    return tuple(name for name in own if name not in others)
