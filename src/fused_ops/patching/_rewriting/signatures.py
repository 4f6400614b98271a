"""Spares a method the time that `inspect` takes to list a function's parameters at each call.

diffusers' attention layers do that with their processors. It takes a tenth of a UNet's host time.
"""

import ast
import copy
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch.compiler import is_dynamo_compiling

from fused_ops.patching._syntax.names import Names

_SIGNATURE = inspect.signature
_known: "WeakKeyDictionary[FunctionType, tuple[Any, Any]]" = WeakKeyDictionary()


def parameter_names(signature: Callable[..., Any], method: Any) -> Any:
    """They follow from a plain function's code, unless an attribute of it says otherwise."""
    is_method = not is_dynamo_compiling() and type(method) is MethodType
    function = method.__func__ if is_method else None
    if type(function) is not FunctionType or function.__dict__ or signature is not _SIGNATURE:
        return signature(method).parameters.keys()
    code, names = _known.get(function, (None, None))
    if code is not function.__code__:
        names = signature(method).parameters.keys()
        _known[function] = function.__code__, names
    return names


class _Replacer(ast.NodeTransformer):
    def __init__(self, names: Names) -> None:
        self._names = names

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not (call := _signature_in(node)):
            return self.generic_visit(node)
        name = ast.Name(self._names.constant(parameter_names), ast.Load())
        return ast.Call(name, [call.func, *call.args], [])


def _signature_in(node: ast.AST) -> ast.Call | None:
    """The inner call of `inspect.signature(method).parameters.keys()`."""
    match node:
        case ast.Call(
            ast.Attribute(ast.Attribute(ast.Call() as call, "parameters"), "keys"), [], []
        ):
            has_one = len(call.args) == 1 and not call.keywords
            if has_one and type(call.args[0]) is not ast.Starred:
                return call if ast.unparse(call.func) == "inspect.signature" else None
    return None


def remembering_signatures(statements: Sequence[ast.stmt], names: Names) -> list[ast.stmt]:
    """Statements without such a call stay the same objects."""
    return [
        _Replacer(names).visit(copy.deepcopy(each))
        if any(map(_signature_in, ast.walk(each)))
        else each
        for each in statements
    ]
