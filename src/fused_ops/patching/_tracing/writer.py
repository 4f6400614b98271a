"""Translates steps back into Python."""

import ast
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from fused_ops.patching._syntax.names import Names
from fused_ops.patching._tracing.steps import Form, Star, Step

BINARY: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Pow: operator.pow, ast.Eq: operator.eq, ast.NotEq: operator.ne},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_SIGNS = ("+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=")
_TEMPLATES = {
    **{f: f"({{}}) {sign} ({{}})" for f, sign in zip(BINARY.values(), _SIGNS, strict=True)},
    operator.neg: "-({})",
}


class Writer:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.variables: dict[Step, str] = {}

    def variable(self, step: Step) -> str:
        if step not in self.variables:
            if step.form == Form.VARIABLE:
                return str(step.target)
            hint = step.target if step.form == Form.ATTRIBUTE else step.operation
            self.variables[step] = self.names.temporary(hint)
        return self.variables[step]

    def source(self, value: Any) -> str:
        if isinstance(value, Step):
            return self.variable(value)
        if type(value) is Star:
            return f"*{self.source(value.value)}"
        if type(value) in (tuple, list):
            items = "".join(f"{self.source(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is dict:
            return "{" + ", ".join(f"{k!r}: {self.source(v)}" for k, v in value.items()) + "}"
        if type(value) is slice:
            return self.call(slice, value.start, value.stop, value.step)
        is_finite = type(value) is float and math.isfinite(value)
        if is_finite or type(value) in (bool, int, str, type(None)):
            return repr(value)
        return "..." if value is ... else self.names.constant(value)

    def call(self, function: Any, /, *args: Any) -> str:
        return self.source(function) + self._arguments(args, {})

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        named = (f"{key}{'=' * (key != '**')}{self.source(v)}" for key, v in kwargs.items())
        return f"({', '.join([*map(self.source, args), *named])})"

    def _index(self, index: Any) -> str:
        if type(index) is slice:
            parts = index.start, index.stop, index.step
            return ":".join("" if part is None else self.source(part) for part in parts)
        if type(index) is tuple and index and Star not in map(type, index):
            return "".join(f"{self._index(part)}, " for part in index)
        return self.source(index)

    def expression(self, step: Step) -> str:
        if step.form == Form.SOURCE:
            return str(step.target)
        if step.form == Form.FUNCTION:
            if step.target is operator.getitem:
                return f"{self.source(step.args[0])}[{self._index(step.args[1])}]"
            if step.target in _TEMPLATES:
                return _TEMPLATES[step.target].format(*map(self.source, step.args))
            return self.source(step.target) + self._arguments(step.args, step.kwargs)
        first = self.source(step.args[0])
        member = first if step.form == Form.CHILD else f"{first}.{step.target}"
        if step.form == Form.ATTRIBUTE:
            is_name = step.target.isidentifier()
            return member if is_name else self.call(getattr, *step.args, step.target)
        return member + self._arguments(step.args[1:], step.kwargs)

    def line(self, step: Step) -> str:
        return f"{self.variable(step)} = {self.expression(step)}"
