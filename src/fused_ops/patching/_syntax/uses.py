"""Tells from the code alone what happens to a variable later in its function."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fused_ops.patching._syntax.cutting import assigned_name, names_in

_MEASURES = ("shape", "dtype", "device", "ndim")


class Uses(NamedTuple):
    read: frozenset[str] = frozenset()
    """The variables whose present values later code may read."""
    exposed: frozenset[str] = frozenset()
    """Those among them that it may write to, or hand to other code."""

    def including(self, node: ast.AST) -> "Uses":
        harmless, names = set[int](), [*names_in(node), *names_in(node, ast.Del)]
        for part in ast.walk(node):
            if isinstance(part, ast.BinOp):
                harmless |= {id(part.left), id(part.right)}
            elif isinstance(part, ast.Attribute) and part.attr in _MEASURES:
                harmless.add(id(part.value))
            elif isinstance(part, ast.AugAssign) and isinstance(part.target, ast.Name):
                names.append(part.target)
        exposed = {name.id for name in names if id(name) not in harmless}
        return Uses(self.read | {name.id for name in names}, self.exposed | exposed)


def uses_after_each(instructions: Sequence[ast.stmt], at_end: Uses, always: Uses) -> list[Uses]:
    """No assignment ends the uses in `always`, such as those by a nested function."""
    found, later = [], at_end
    for instruction in reversed(instructions):
        found.append(Uses(later.read | always.read, later.exposed | always.exposed))
        if isinstance(instruction, ast.Return):
            later = Uses()
        elif isinstance(instruction, ast.Assign):
            stored = {n.id for each in instruction.targets for n in names_in(each, ast.Store)}
            later = Uses(later.read - stored, later.exposed - stored)
        later = later.including(instruction)
    return found[::-1]


def fields_that_return(
    variables: Iterable[str], later: Sequence[ast.stmt], is_record: Callable[[ast.expr], bool]
) -> set[str] | None:
    """None unless later code only returns these variables: alone, or in tuples, dicts and records.

    `is_record` says whether a callee only stores its arguments. The result has their keywords.
    """
    carriers, fields, carried = set(variables), set[str](), set[int]()
    nodes = [node for statement in later for node in ast.walk(statement)]
    # This repeats until every variable that may carry one of them is known.
    for _ in range(len(later) + 2):
        for node in nodes:
            if (name := assigned_name(node)) or isinstance(node, ast.Return):
                items = _items(vars(node)["value"], is_record)
                found = {id(each): keywords for each, keywords in items if each.id in carriers}
                carried.update(found)
                fields.update(*found.values())
                carriers |= {name} if name and found else set()
    updated = (node.target for node in nodes if isinstance(node, ast.AugAssign))
    reads = [*(n for each in later for n in names_in(each)), *updated]
    is_used = any(getattr(n, "id", None) in carriers and id(n) not in carried for n in reads)
    return None if is_used else fields


def _items(node: Any, is_record: Callable[[ast.expr], bool]) -> Iterator[tuple[ast.Name, set[str]]]:
    """The variables that an expression only packs up, each with the keywords that it is under."""
    parts: Sequence[ast.AST] = ()
    match node:
        case ast.Name():
            yield node, set()
        case ast.Tuple() | ast.List():
            parts = node.elts
        case ast.Dict():
            parts = node.values
        case ast.IfExp():
            parts = node.body, node.orelse
        case ast.BinOp() if _is_tuple(node):
            parts = node.left, node.right
        case ast.Call() if is_record(node.func):
            parts = [*node.args, *node.keywords]
        case ast.keyword(arg=str(field)):
            yield from ((name, {field, *inner}) for name, inner in _items(node.value, is_record))
    for part in parts:
        yield from _items(part, is_record)


def _is_tuple(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _is_tuple(node.left) or _is_tuple(node.right)
    return isinstance(node, ast.Tuple)
