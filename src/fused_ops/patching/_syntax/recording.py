"""Writes the source of a function that has none, by running it on objects that take notes.

That shows all of a function only if it has no branch or loop.
"""

import ast
import dis
import inspect
import re
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, NoReturn

from fused_ops.patching._syntax.errors import UnsupportedError

# With any other instruction, the function could act without the notes showing it.
_VISIBLE = re.compile(
    r"RESUME|NOP|PRECALL|KW_NAMES|CALL(_KW|_METHOD|_FUNCTION|_FUNCTION_KW)?|RETURN_(VALUE|CONST)"
    r"|PUSH_NULL|POP_TOP|COPY(_FREE_VARS)?|SWAP|DUP_TOP|ROT_\w+|EXTENDED_ARG|UNARY_NEGATIVE"
    r"|LOAD_(FAST\w*|CONST|SMALL_INT|GLOBAL|DEREF|ATTR|METHOD)|STORE_FAST\w*"
    r"|BINARY_\w+|INPLACE_\w+|BUILD_(TUPLE|LIST|SLICE)|UNPACK_SEQUENCE"
)
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "pow": "**"}


def recorded(function: FunctionType) -> ast.FunctionDef:
    code = function.__code__
    instructions = list(dis.get_instructions(code))
    counts = {each.argval for each in instructions if each.opname == "UNPACK_SEQUENCE"}
    names = code.co_varnames[: code.co_argcount]
    refusal = UnsupportedError(f"{code.co_name} has no source, and is not one straight run")
    is_straight = all(_VISIBLE.fullmatch(each.opname) for each in instructions)
    has_stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if not is_straight or len(counts) > 1 or has_stars or code.co_kwonlyargcount:
        raise refusal

    notes = _Notes(max(counts, default=0))
    cells = tuple(CellType(notes.note(name)) for name in code.co_freevars)
    try:
        result = FunctionType(code, notes, None, None, cells)(*(_Noted(notes, n) for n in names))
        lines = [*notes.lines, f"return {_text(result)}"]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise refusal from None
    # Each value goes after its last use, as it would have in an expression.
    last_use = {n: i for i, line in enumerate(lines) for n in re.findall(r"\bnoted\d+", line)}
    body = [
        "; ".join([line, *(f"{n} = None" for n, at in last_use.items() if at == i)])
        for i, line in enumerate(lines[:-1])
    ]
    text = "\n    ".join([f"def forward({', '.join(names)}):", *body, lines[-1]])
    return ast.parse(text).body[0]  # type: ignore[return-value]


class _Notes(dict[str, Any]):
    """Also serves as the function's globals."""

    def __init__(self, unpacked: int) -> None:
        self.unpacked = unpacked
        self.lines: list[str] = []

    def __missing__(self, name: str) -> "_Noted":
        return self.note(name)

    def note(self, expression: str) -> "_Noted":
        self.lines.append(f"{(name := f'noted{len(self.lines)}')} = {expression}")
        return _Noted(self, name, expression)


def _parts(noted: "_Noted") -> tuple[_Notes, str, str]:
    return object.__getattribute__(noted, "parts")  # type: ignore[no-any-return]


def _text(value: Any, takes_lists: bool = False) -> str:
    if type(value) is _Noted:
        return _parts(value)[1]
    if type(value) is tuple or (type(value) is list and takes_lists):
        items = "".join(f"{_text(item)}, " for item in value)
        return f"({items})" if type(value) is tuple else f"[{items}]"
    if type(value) is slice:
        return f"slice{_text((value.start, value.stop, value.step))}"
    if type(value) not in (bool, int, float, str, type(None), type(...)):
        raise TypeError(value)
    return ast.unparse(ast.Constant(value)).join("()")


class _Noted:
    def __init__(self, notes: _Notes, name: str, expression: str = "") -> None:
        self.parts = notes, name, expression

    def __getattribute__(self, name: str) -> Any:
        return _parts(self)[0].note(f"{_text(self)}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        notes, callee, origin = _parts(self)
        if notes.lines[-1:] == [f"{callee} = {origin}"]:  # A method is called where it is read.
            callee = notes.lines.pop().partition(" = ")[2]
        joins = origin.endswith((".cat", ".stack"))  # Any other callee might change a list.
        named = (f"{key}={_text(value)}" for key, value in kwargs.items())
        return notes.note(f"{callee}({', '.join([*(_text(a, joins) for a in args), *named])})")

    def __getitem__(self, index: Any) -> Any:
        return _parts(self)[0].note(f"{_text(self)}[{_text(index)}]")

    def __neg__(self) -> Any:
        return _parts(self)[0].note(f"-{_text(self)}")

    def __iter__(self) -> Iterator[Any]:
        notes = _parts(self)[0]
        names = [f"noted{len(notes.lines)}0000{i}" for i in range(notes.unpacked)]
        notes.lines.append(f"[{', '.join(names)}] = {_text(self)}")
        return (_Noted(notes, name) for name in names)

    def _refuse(self, *args: Any) -> NoReturn:
        raise TypeError

    __bool__ = __str__ = __repr__ = __format__ = __eq__ = __hash__ = _refuse


def _noting(template: str, in_place: bool = False) -> Callable[[_Noted, Any], _Noted]:
    def method(self: _Noted, other: Any) -> _Noted:
        notes = _parts(self)[0]
        if not in_place:
            return notes.note(template.format(_text(self), _text(other)))
        result = notes.note(_text(self))
        notes.lines.append(template.format(_text(result), _text(other)))
        return result

    return method


for _name, _sign in _SIGNS.items():
    setattr(_Noted, f"__{_name}__", _noting(f"{{0}} {_sign} {{1}}"))
    setattr(_Noted, f"__r{_name}__", _noting(f"{{1}} {_sign} {{0}}"))
    setattr(_Noted, f"__i{_name}__", _noting(f"{{0}} {_sign}= {{1}}", in_place=True))
