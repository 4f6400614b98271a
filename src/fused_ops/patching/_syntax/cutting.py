"""Cuts statements into instructions, which do one thing each, and joins them again.

`y = f(g(x)) * 2` becomes `a = g(x)`, `b = f(a)` and `y = b * 2`. A fusion can then start or end in
the middle of a statement. Compound statements, such as `if`, stay whole.
"""

import ast
import copy
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from fused_ops.patching._syntax.names import Names


def assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value, lineno=0)


def assigned_name(statement: ast.AST) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def names_in(node: ast.AST, context: type = ast.Load) -> Iterator[ast.Name]:
    """The names in the order of the source, which for an instruction is that of evaluation."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, context):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from names_in(child, context)


def is_bare_super(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="super"), args=[], keywords=[]):
            return True
    return False


def _has(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in ast.walk(node))


class Cutter:
    def __init__(self, variables: Collection[str], receiver: str, names: Names) -> None:
        """`receiver` is the function's first parameter, which in a method is no tensor."""
        self._variables, self._receiver, self._names = variables, receiver, names

    def cut(self, statement: ast.stmt) -> list[ast.stmt]:
        value = getattr(statement, "value", None)
        is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr)
        if isinstance(statement, ast.AugAssign):  # Any other target is read before the value.
            is_simple = self._is_variable(statement.target)
        if not is_simple or value is None or _has(statement, ast.NamedExpr):
            return [statement]
        earlier: list[ast.stmt] = []
        last: Any = copy.copy(statement)
        last.value = self._flat(value, earlier)
        return [*earlier, last]

    def _is_variable(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in (
            *self._variables,
            *self._names.temporaries,
        )

    def _flat(self, node: Any, earlier: list[ast.stmt]) -> Any:
        """The same expression, whose parts have been computed by `earlier` instructions."""
        if isinstance(node, ast.IfExp) and _has(node, ast.Call):
            name = self._names.temporary("choice")
            sides = ([assignment(name, side)] for side in (node.body, node.orelse))
            earlier.append(ast.If(node.test, *sides))
            return ast.Name(name, ast.Load())
        is_call = isinstance(node, ast.Call)
        parts = [*node.args, *node.keywords] if is_call else getattr(node, "elts", [])
        stars = [isinstance(p, ast.Starred) or getattr(p, "arg", "") is None for p in parts]
        # A star reads its items at once, so no later part may run before that.
        if any(stars) and any(_has(part, ast.Call) for part in parts[stars.index(True) + 1 :]):
            return node
        node = copy.copy(node)
        match node:
            case ast.Call():
                has_calls = any(_has(part, ast.Call) for part in parts)
                node.func = self._callee(node.func, has_calls, earlier)
                node.args = [self._operand(each, earlier) for each in node.args]
                node.keywords = [self._operand(each, earlier) for each in node.keywords]
            case ast.BinOp():
                node.left = self._operand(node.left, earlier)
                node.right = self._operand(node.right, earlier)
            case ast.UnaryOp():
                node.operand = self._operand(node.operand, earlier)
            case ast.Tuple() | ast.List():
                node.elts = [self._operand(each, earlier) for each in node.elts]
            case ast.Dict() if all(isinstance(key, ast.Constant) for key in node.keys):
                node.values = [self._operand(each, earlier) for each in node.values]
            case ast.Attribute() | ast.Subscript() | ast.Starred() | ast.keyword():
                node.value = self._operand(node.value, earlier)
        return node

    def _callee(self, node: Any, precedes_calls: bool, earlier: list[ast.stmt]) -> Any:
        """A call among the arguments may replace a child, but no global function or method."""
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if is_bare_super(root) or (isinstance(root, ast.Name) and not self._is_variable(root)):
            return node
        if isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", None) == self._receiver
            if not precedes_calls or (hasattr(Tensor, node.attr) and not is_own):
                return self._flat(node, earlier)
        return self._operand(node, earlier)

    def _operand(self, node: Any, earlier: list[ast.stmt]) -> Any:
        if self._is_variable(node) or not _has(node, ast.Name):
            return node
        flat = self._flat(node, earlier)
        if self._is_variable(flat) or isinstance(node, ast.Starred | ast.keyword | ast.Tuple):
            return flat
        named = getattr(node, "func", node)
        suffix = "_result" if isinstance(node, ast.Call) else ""
        name = self._names.temporary(getattr(named, "attr", getattr(named, "id", "term")) + suffix)
        earlier.append(assignment(name, flat))
        return ast.Name(name, ast.Load())


class _Substituter(ast.NodeTransformer):
    def __init__(self, name: str, value: ast.expr) -> None:
        self._name, self._value = name, value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._value if node.id == self._name else node


def joined(
    statements: Sequence[ast.stmt], temporaries: Collection[str], kept: Collection[str]
) -> list[ast.stmt]:
    """Puts temporaries back into their expressions, and deletes the others after their last use.

    So no tensor lives longer than it did in the original. Later code reads the `kept` names.
    """
    uses = Counter(name.id for statement in statements for name in names_in(statement))
    folded: list[ast.stmt] = []
    for statement in statements:
        value = getattr(statement, "value", None)
        for name in reversed([each.id for each in names_in(value)] if value else []):
            is_single = name in temporaries and uses[name] == 1 and name not in kept
            if is_single and folded and assigned_name(folded[-1]) == name:
                earlier = folded.pop().value  # type: ignore[attr-defined]
                statement = _Substituter(name, earlier).visit(copy.deepcopy(statement))
        folded.append(statement)

    defined: set[str] = set()
    last_use: dict[str, int] = {}
    for index, statement in enumerate(folded):
        last_use |= {each.id: index for each in names_in(statement) if each.id in defined}
        stored = (each.id for each in names_in(statement, ast.Store))
        defined.update(name for name in stored if name in temporaries and name not in kept)
    result: list[ast.stmt] = []
    for index, statement in enumerate(folded):
        result.append(statement)
        done: list[ast.expr] = [ast.Name(n, ast.Del()) for n, at in last_use.items() if at == index]
        if done and not isinstance(statement, ast.Return):
            result.append(ast.Delete(done))
    return result
