"""Gets the syntax tree of a live function, and makes a function from a changed tree."""

import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import itertools
import linecache
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.recording import recorded

_ANNOTATIONS = __future__.annotations.compiler_flag
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These depend on what else the compiler saw in the file, and never change what the code does.
_INCIDENTAL = {"PUSH_NULL", "NOP", "NOT_TAKEN", "EXTENDED_ARG"}


def parsed(statement: str) -> Any:
    return ast.parse(statement).body[0]


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def parameters_of(code: CodeType) -> tuple[str, ...]:
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]


def tree_of(function: FunctionType) -> ast.FunctionDef:
    """Its syntax tree, without decorators, defaults or annotations.

    The tree is shared, so it must not be changed.
    """
    code = function.__code__
    if code.co_flags & _SUSPENDS:
        raise UnsupportedError(f"{code.co_name} is a generator")
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _matching_tree(code, text) or recorded(function)


@functools.lru_cache(maxsize=16)
def _statements_in(text: str) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The file's import has shown them already.
        return ast.parse(text).body
    return []


def _definitions_at(line: int, nodes: Iterable[Any]) -> Iterator[ast.FunctionDef | ast.Lambda]:
    for node in nodes:
        first = getattr([*getattr(node, "decorator_list", ()), node][0], "lineno", line)
        if first <= line <= getattr(node, "end_lineno", line):
            if first == line and isinstance(node, ast.FunctionDef | ast.Lambda):
                yield node
            yield from _definitions_at(line, ast.iter_child_nodes(node))


@functools.lru_cache(maxsize=1024)
def _matching_tree(code: CodeType, text: str) -> ast.FunctionDef | None:
    """The file may have changed since its import, so the tree must compile to the live code."""
    for node in _definitions_at(code.co_firstlineno, _statements_in(text)):
        arguments = copy.deepcopy(node.args)
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        tree = definition(code.co_name.strip("<>").replace("lambda", "forward"), arguments, body)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            again = _code_of(ast.unparse(tree), code.co_freevars, code.co_flags & _ANNOTATIONS)
        if _behaviour(again) == _behaviour(code):
            return tree
    return None


def _single_steps(instruction: dis.Instruction) -> list[tuple[str, Any]]:
    """From Python 3.13 on, two accesses to variables on one line become one instruction."""
    name = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR").replace("_BORROW", "")
    if pair := re.fullmatch(r"(\w+_FAST)_(\w+_FAST)", name):
        return list(zip(pair.groups(), instruction.argval, strict=True))
    return [] if name in _INCIDENTAL else [(name, instruction.argval)]


def _behaviour(code: CodeType) -> list[Any]:
    """Its instructions, in a form that does not depend on where the source breaks its lines."""
    steps = [(each, *step) for each in dis.get_instructions(code) for step in _single_steps(each)]

    def argument(instruction: dis.Instruction, value: Any) -> Any:
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            return sum(each.offset < value for each, _, _ in steps)
        if isinstance(value, CodeType):
            return _behaviour(value)
        # Python 3.10 loads the qualified name of each nested function as a constant.
        is_qualified = type(value) is str and ".<locals>." in value
        return value.rpartition(".")[2] if is_qualified else (type(value), value)

    return [parameters_of(code), *((name, argument(each, value)) for each, name, value in steps)]


def definition(name: str, arguments: ast.arguments, body: Sequence[ast.stmt]) -> ast.FunctionDef:
    tree: ast.FunctionDef = parsed(f"def {name}(): pass")
    tree.args, tree.body = arguments, list(body)
    return ast.fix_missing_locations(tree)


def text_of(tree: ast.AST) -> str:
    """A long chain of guards gets a line for each."""

    def wrapped(found: re.Match[str]) -> str:
        indent, start, condition = found.groups()
        test = parsed(condition).value
        parts = test.values if isinstance(getattr(test, "op", None), ast.And) else [test]
        # After a `not`, each part gets the brackets that it also needs beside an `and`.
        texts = (ast.unparse(ast.UnaryOp(ast.Not(), part)).removeprefix("not ") for part in parts)
        guards = f"\n{indent}    and ".join(texts)
        return f"{indent}{start}\n{indent}    {guards}\n{indent}):"

    return re.sub(r"(?m)^( +)((?:el)?if _decide\()(.{70,})\):$", wrapped, ast.unparse(tree))


@functools.lru_cache(maxsize=1024)
def _code_of(source: str, enclosed: tuple[str, ...], flags: int, title: str = "") -> CodeType:
    """Equal source gives the same object, so that torch.compile compiles it only once."""
    tree, enclosing = parsed(source), parsed(f"def enclosing({', '.join(enclosed)}): pass")
    # A function that mentions its own name means a global, unless it encloses that name.
    enclosing.body = [parsed("pass" if tree.name in enclosed else f"global {tree.name}"), tree]
    outer = ast.Module([enclosing], [])
    filename = f"<fused_ops.patch of {title} {hash(source) % 2**24:06x}>"
    if title:  # So that tracebacks show the lines.
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    _, _, code, *_ = with_nested(compile(outer, filename, "exec", flags, dont_inherit=True))
    return code


def function_from(source: str, original: FunctionType, constants: Mapping[str, Any]) -> Any:
    """It shares the original's globals and enclosed variables, so it sees their later changes."""
    old = original.__code__
    cells = dict(zip(old.co_freevars, original.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in constants.items() if name in source}
    flags, title = old.co_flags & _ANNOTATIONS, original.__qualname__
    code = _code_of(source + "\n", tuple(cells), flags, title)
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, original.__globals__, None, None, closure)


def standing_for(original: FunctionType, function: FunctionType) -> FunctionType:
    function.__defaults__, function.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    functools.update_wrapper(function, original)
    return function


def beneath_decorators(function: Any) -> list[FunctionType]:
    """The function, and each that it wraps and encloses, down to the one that the user wrote."""
    if type(function) is not FunctionType:
        return []
    wrapped = vars(function).get("__wrapped__")
    is_enclosed = wrapped and any(_has(cell, wrapped) for cell in function.__closure__ or ())
    return [function, *(beneath_decorators(wrapped) if is_enclosed else ())]


def with_decorators(chain: Sequence[FunctionType], function: FunctionType) -> FunctionType:
    """Copies of the chain's decorators, around a function that takes the last one's place."""
    for outer, inner in reversed(list(itertools.pairwise(chain))):
        cells = (CellType(function) if _has(c, inner) else c for c in outer.__closure__ or ())
        twin = FunctionType(outer.__code__, outer.__globals__, None, None, tuple(cells))
        function = standing_for(outer, twin)
    return function


def _has(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False
