"""Runs a syntax tree on steps in place of values. What it cannot follow for certain, it refuses."""

import ast
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.backends import mps

from fused_ops._runtime.overrides import is_from_torch, stock
from fused_ops.patching._syntax.cutting import is_bare_super, names_in
from fused_ops.patching._syntax.errors import Line, UnsupportedError
from fused_ops.patching._syntax.source import definition, function_from, parsed, with_nested
from fused_ops.patching._tracing.guards import inherits_forward
from fused_ops.patching._tracing.steps import (
    MEASURES,
    Form,
    Star,
    Step,
    before_casts,
    leaves,
    steps_in,
)
from fused_ops.patching._tracing.trace import Trace, is_constant
from fused_ops.patching._tracing.writer import BINARY

RESULT = "return"
"""The variable that holds what a function returns. No real one can have that name."""
_MEASURING_BUILTINS = {"all", "any", "enumerate", "len", "range", "str"}
_NORMS = [*filter(None, (stock(cls.forward) for cls in (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)))]
_UNDECIDED = "it branches on what is known only at run time"


def unpacked(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(items)}")
    return items


def cast_if(if_true: Any, if_false: Any, condition: Any) -> Any:
    return if_true if condition else if_false


def contiguous_if(tensor: Any, condition: Any) -> Any:
    return tensor.contiguous() if condition else tensor


def interleaved(evens: Any, odds: Any, model: Any) -> Any:
    result = torch.empty_like(model)
    result[..., 0::2], result[..., 1::2] = evens, odds
    return result


class Unfilled(NamedTuple):
    """A result of `torch.empty_like`. It becomes a step once all its features are assigned."""

    model: Step
    parts: dict[int, Step]
    """The assigned parts, by their first feature."""


class Calls(Protocol):
    trace: Trace
    vocabulary: Collection[str]

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def method(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def inline(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def attribute(self, owner: Any, name: str) -> Any: ...
    def apply(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def is_none(self, value: Any) -> bool: ...
    def item(self, container: Step, key: Any) -> Any: ...
    def add_in_place(self, total: Any, term: Any) -> Any: ...


class Interpreter:
    """Follows one call of one function."""

    def __init__(self, function: FunctionType, variables: dict[str, Any], calls: Calls) -> None:
        self.function, self.variables, self.calls = function, variables, calls
        self.trace = calls.trace

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                if RESULT not in self.variables:
                    self._execute(statement)
            except UnsupportedError as error:
                is_inlined = self.function is not self.trace.function
                if is_inlined and not (error.line or is_from_torch(self.function)):
                    error.line = Line.of(self.function, statement)
                raise

    def _execute(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.AnnAssign(value=ast.expr() as given):
                self._assign(node.target, self.evaluate(given))
            case ast.AugAssign(target=ast.Name(), op=ast.Add()):
                total, term = self.evaluate(node.target), self.evaluate(node.value)
                self._assign(node.target, self.calls.add_in_place(total, term))
            case ast.Return():
                self.variables[RESULT] = self.evaluate(node.value) if node.value else None
            case ast.If():
                self._branch(node)
            case ast.For(orelse=[]):
                for item in self.items(self.evaluate(node.iter)):
                    self._assign(node.target, item)
                    self.run(node.body)
            case ast.Assert():
                self._keep_check(node)
            case ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef(decorator_list=[], args=ast.arguments(defaults=[], kwonlyargs=[])):
                self._define(node)
            case ast.Expr(value=ast.Call()) if is_from_torch(self.function):  # It checks an input.
                self.evaluate(node.value)
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                raise UnsupportedError(f"it runs `{ast.unparse(node).splitlines()[0]}`")

    def _import(self, node: ast.ImportFrom) -> None:
        package = self.function.__globals__.get("__package__") or ""
        parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
        if not (module := sys.modules.get(".".join(filter(None, [*parents, node.module])))):
            raise UnsupportedError("it imports a module for the first time")
        for each in node.names:
            value = self.trace.attribute(self.trace.constant(module), each.name)
            self._assign(ast.Name(each.asname or each.name), value)

    def _define(self, node: ast.FunctionDef) -> None:
        """A nested function that uses none of the variables around it is like a global one."""
        codes = with_nested(self.function.__code__)
        if any(code.co_name == node.name and code.co_freevars for code in [*codes][1:]):
            raise UnsupportedError(f"its `{node.name}` uses the variables around it")
        names = ", ".join(each.arg for each in (*node.args.posonlyargs, *node.args.args))
        if node.args.vararg or node.args.kwarg:
            raise UnsupportedError(f"its `{node.name}` takes any number of arguments")
        plain = definition(node.name, parsed(f"def _({names}): pass").args, node.body)
        function = function_from(ast.unparse(plain), self.function, {})
        self._assign(ast.Name(node.name), self.trace.constant(function))

    def _fill(self, name: str, index: Any, value: Any) -> None:
        """`out[..., 0::2] = a` and `out[..., 1::2] = b`, as some rotations write their result."""
        model, parts = self.variables[name]
        starts = {0: (..., slice(0, None, 2)), 1: (..., slice(1, None, 2))}
        first = next((k for k, each in starts.items() if each == index), None)
        if first is None or not isinstance(value, Step):
            raise UnsupportedError(f"it assigns to a part of `{name}`")
        self.variables[name] = filled = Unfilled(model, parts | {first: value})
        if len(filled.parts) == 2:
            parts = filled.parts
            self.variables[name] = self.calls.apply(interleaved, parts[0], parts[1], model)

    def _assign(self, target: ast.expr, value: Any) -> None:
        code = self.function.__code__
        if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
            if type(self.variables.get(target.value.id)) is Unfilled:
                return self._fill(target.value.id, self.evaluate(target.slice), value)
        elif type(value) is Unfilled and self.function is self.trace.function:
            raise UnsupportedError("it fills a new tensor")  # No span could end in between.
        if isinstance(target, ast.Name):
            # Python 3.11 and earlier do not list the variables of a comprehension.
            is_outer = target.id in code.co_freevars or target.id in code.co_names
            if is_outer and target.id not in (*code.co_varnames, *code.co_cellvars):
                raise UnsupportedError(f"it assigns to `{target.id}`")
            self.variables[target.id] = value
            return
        if not isinstance(target, ast.Tuple | ast.List):
            raise UnsupportedError(f"it assigns to `{ast.unparse(target)}`")
        count = len(target.elts)
        if isinstance(value, Step) and not value.is_known:
            whole = self.calls.apply(unpacked, value, count)
            value = [self.calls.apply(operator.getitem, whole, i) for i in range(count)]
        for each, item in zip(target.elts, self.items(value), strict=True):
            self._assign(each, item)

    def _branch(self, node: ast.If) -> None:
        if type(node.body[0]) is ast.Raise and not node.orelse:
            return self._keep_check(node)
        condition = self._condition(node.test)
        if not isinstance(condition, Step):
            return self.run(node.body if condition else node.orelse)
        # Both sides are taken at once if they only cast, as T5's norm does for its weight's dtype.
        first, sides = len(self.trace.steps), []
        for block in (node.body, node.orelse):
            sides.append(Interpreter(self.function, dict(self.variables), self.calls))
            sides[-1].run(block)
        if_true, if_false = (side.variables for side in sides)
        new = self.trace.steps[first:]
        if self._only_makes_contiguous(condition, new, if_true, if_false):
            return
        only_casts = all(s.is_cast or s.is_measure or s.operation in ("load", "read") for s in new)
        if not (condition.is_measure and only_casts and if_true.keys() == if_false.keys()):
            raise UnsupportedError(_UNDECIDED)
        for name, value in if_true.items():
            if value is not if_false[name]:
                if before_casts(value) is not before_casts(if_false[name]):
                    raise UnsupportedError(_UNDECIDED)
                self.variables[name] = self.calls.apply(cast_if, value, if_false[name], condition)

    def _only_makes_contiguous(
        self,
        condition: Step,
        new: Sequence[Step],
        if_true: dict[str, Any],
        if_false: dict[str, Any],
    ) -> bool:
        """Takes `if self.training: x = x.contiguous()`, or the same for a size, as one step."""
        changed = [name for name, value in if_true.items() if value is not if_false.get(name)]
        is_plain = condition.is_measure or condition.target == "training"
        if not (is_plain and len(new) == 1 == len(changed) and if_false == self.variables):
            return False
        (step,), (name,) = new, changed
        if step.operation != "contiguous" or step.args != (if_false[name],) or step.kwargs:
            return False
        step.form, step.target, step.args = Form.FUNCTION, contiguous_if, (*step.args, condition)
        self.variables[name] = step
        return True

    def _keep_check(self, node: ast.Assert | ast.If) -> None:
        """A statement that may only raise an error goes on as it is, in a function of its own."""
        if any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
            raise UnsupportedError("it assigns to a variable inside a check")
        first = len(self.trace.steps)
        if self._condition(node.test) is not isinstance(node, ast.Assert):
            del self.trace.steps[first:]
            self._as_function(node, "check")

    def _as_function(self, node: ast.stmt, operation: str) -> Step:
        names = [*{each.id: 0 for each in names_in(node) if each.id in self.variables}]
        body = ast.unparse(node).replace("\n", "\n    ")
        source = f"def {operation}({', '.join(names)}):\n    {body}"
        function = function_from(source, self.function, {})
        return self.trace.add(operation, Form.FUNCTION, function, *map(self.variables.get, names))

    def _condition(self, node: ast.expr) -> Any:
        """The condition's value: a bool if it is known, and otherwise a step."""
        value = self.trace.plain(self.evaluate(node))
        has_star = type(value) in (tuple, list) and Star in map(type, value)
        if has_star or (type(value) is dict and "**" in value):
            raise UnsupportedError(_UNDECIDED)
        return value if isinstance(value, Step) else bool(value)

    def decide(self, node: ast.expr) -> bool:
        return self._truth(self._condition(node))

    def _truth(self, value: Any) -> bool:
        if not is_constant(value):
            raise UnsupportedError(_UNDECIDED)
        return bool(value)

    def items(self, value: Any) -> list[Any]:
        if isinstance(value, Step) and value.is_known:
            return self.trace.items(value)
        if type(value) not in (tuple, list) or Star in map(type, value):
            raise UnsupportedError("it loops over what is known only at run time")
        return list(value)

    def _spread(self, nodes: Sequence[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if not isinstance(node, ast.Starred):
                yield self.evaluate(node)
            elif type(value := self.trace.plain(self.evaluate(node.value))) in (tuple, list):
                yield from value
            else:
                yield Star(value)

    def evaluate(self, node: ast.expr | None) -> Any:
        calls = self.calls
        match node:
            case None | ast.Constant():
                return node and node.value
            case ast.Name():
                code = self.function.__code__
                if node.id in self.variables or node.id in (*code.co_varnames, *code.co_cellvars):
                    if type(self.variables[node.id]) is Unfilled:
                        raise UnsupportedError(f"it uses `{node.id}` before that is filled")
                    return self.variables[node.id]
                return self.trace.outer_variable(self.function, node.id)
            case ast.Attribute():
                return calls.attribute(self.evaluate(node.value), node.attr)
            case ast.Tuple() | ast.List():
                return (tuple if isinstance(node, ast.Tuple) else list)(self._spread(node.elts))
            case ast.Slice():
                return slice(*map(self.evaluate, (node.lower, node.upper, node.step)))
            case ast.Subscript():
                return self._item(self.evaluate(node.value), self.evaluate(node.slice))
            case ast.BinOp() if type(node.op) in BINARY:
                left, right = self.evaluate(node.left), self.evaluate(node.right)
                return calls.apply(BINARY[type(node.op)], left, right)
            case ast.BinOp(op=ast.MatMult()) if "matmul" in calls.vocabulary:
                left, right = self.evaluate(node.left), self.evaluate(node.right)
                return calls.method(left, "matmul", [right], {})
            case ast.UnaryOp(op=ast.USub()):
                return calls.apply(operator.neg, self.evaluate(node.operand))
            case ast.UnaryOp(op=ast.Not()):
                return calls.apply(operator.not_, self._condition(node.operand))
            case ast.BoolOp():
                for each in node.values[:-1]:
                    value = self.trace.plain(self.evaluate(each))
                    if _is_measure(value) and self._only_measures(node):
                        return self._as_function(ast.Return(node), "measure")
                    if self._truth(value) is isinstance(node.op, ast.Or):
                        return value
                return self.evaluate(node.values[-1])
            case ast.IfExp():
                return self._choose(node)
            case ast.NamedExpr():
                self._assign(node.target, value := self.evaluate(node.value))
                return value
            case ast.Compare():
                return self._compare(node)
            case ast.Call():
                return self._call(node)
            case ast.ListComp(generators=[loop]) | ast.GeneratorExp(generators=[loop]):
                return self._comprehension(node, loop)
        raise UnsupportedError(f"it computes `{ast.unparse(node)}`")

    def _choose(self, node: ast.IfExp) -> Any:
        """Both sides are taken at once if they only cast, as in `_branch`."""
        condition = self._condition(node.test)
        if not _is_measure(condition):
            return self.evaluate(node.body if self._truth(condition) else node.orelse)
        first = len(self.trace.steps)
        if_true, if_false = self.evaluate(node.body), self.evaluate(node.orelse)
        only_casts = all(step.is_cast or step.is_measure for step in self.trace.steps[first:])
        source = before_casts(if_true)
        if not (only_casts and isinstance(source, Step) and source is before_casts(if_false)):
            raise UnsupportedError(_UNDECIDED)
        return self.calls.apply(cast_if, if_true, if_false, condition)

    def _item(self, container: Any, index: Any) -> Any:
        if isinstance(container, Step) and not container.is_known:
            return self.calls.apply(operator.getitem, container, index)
        if isinstance(container, Step) and (found := self.calls.item(container, index)):
            return found
        items = self.items(container)
        return (items if type(container) is list else tuple(items))[self.trace.plain(index)]

    def _compare(self, node: ast.Compare) -> Any:
        values = [*map(self.evaluate, (node.left, *node.comparators))]
        result: Any = True
        for sign, left, right in zip(node.ops, values, values[1:], strict=False):
            if isinstance(sign, ast.Is | ast.IsNot) and right is None:
                holds = self.calls.is_none(left) is isinstance(sign, ast.Is)
            elif isinstance(sign, ast.In | ast.NotIn):
                holds = self.calls.apply(operator.contains, right, left)
                holds = self.calls.apply(operator.not_, holds) if type(sign) is ast.NotIn else holds
            elif right == "mps" and _is_device_type(left) and not mps.is_built():
                holds = BINARY[type(sign)]("another", right)  # Only macOS has that device.
            else:
                holds = self.calls.apply(BINARY[type(sign)], left, right)
            result = holds if result is True else self.calls.apply(operator.and_, result, holds)
        return result

    def _call(self, node: ast.Call) -> Any:
        member = node.func if isinstance(node.func, ast.Attribute) else None
        if member and member.attr == "forward" and is_bare_super(member.value):
            forward, module = self._inherited_norm()
            args, kwargs = self._arguments(node)
            return self.calls.inline(forward, [module, *args], kwargs)
        callee = self.evaluate(member.value if member else node.func)
        args, kwargs = self._arguments(node)
        if not member:
            return self.calls.call(callee, args, kwargs)
        if type(callee) is dict and not callee and member.attr == "get" and args:
            return (*args, None)[1]  # Of further keywords, where there are none.
        return self.calls.method(callee, member.attr, args, kwargs)

    def _arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(self._spread(node.args)), dict[str, Any]()
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            given = {keyword.arg: value} if keyword.arg else value
            given = given if type(given) is dict else {"**": given}
            if given.keys() & kwargs.keys():
                raise UnsupportedError("it gives an argument twice")
            kwargs |= given
        return args, kwargs

    def _inherited_norm(self) -> tuple[Callable[..., Any], Step]:
        """The function and the module behind `super().forward`, in a subclass of a torch norm."""
        code, trace = self.function.__code__, self.trace
        module = self.variables[code.co_varnames[0]] if code.co_argcount else None
        is_builtin = trace.pin(self.evaluate(ast.Name("super"))) is super
        if is_builtin and "__class__" in code.co_freevars and isinstance(module, Step):
            cls = trace.outer_variable(self.function, "__class__").example
            for forward in _NORMS if isinstance(module.example, cls) else ():
                if inherits_forward(module.example, cls, forward):
                    trace.check(inherits_forward, module, cls, forward)
                    return forward, module
        raise UnsupportedError("it calls an inherited `forward`")

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, loop: ast.comprehension) -> Any:
        if isinstance(node, ast.ListComp) and self._only_measures(node):
            return self._as_function(ast.Return(node), "measure")
        inner, results = Interpreter(self.function, dict(self.variables), self.calls), []
        for item in self.items(self.evaluate(loop.iter)):
            inner._assign(loop.target, item)
            if all(map(inner.decide, loop.ifs)):
                results.append(inner.evaluate(node.elt))
        return results

    def _only_measures(self, node: ast.expr) -> bool:
        """Such as `[size if i == 1 else 1 for i, size in enumerate(x.shape)]`."""
        attributes = [part for part in ast.walk(node) if isinstance(part, ast.Attribute)]
        measured = {id(part.value) for part in attributes}
        attributes = [part for part in attributes if not self._names_a_dtype(part)]
        own = {name.id for name in names_in(node, ast.Store)} | _MEASURING_BUILTINS
        others = [n.id for n in names_in(node) if id(n) not in measured and n.id not in own]
        values = leaves([self.variables.get(name, object()) for name in others])
        return all(part.attr in MEASURES for part in attributes) and all(
            is_constant(value) or any(s.is_measure for s in steps_in(value)) for value in values
        )

    def _names_a_dtype(self, node: ast.Attribute) -> bool:
        is_of_torch = self.function.__globals__.get(getattr(node.value, "id", "")) is torch
        return is_of_torch and type(vars(torch).get(node.attr)) is torch.dtype


def _is_measure(value: Any) -> bool:
    return isinstance(value, Step) and value.is_measure


def _is_device_type(value: Any) -> bool:
    return isinstance(value, Step) and (value.form, value.target) == (Form.ATTRIBUTE, "type")
