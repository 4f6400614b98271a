"""Traces a function's instructions one by one. One that cannot be followed becomes an opaque step.

No child runs and no weight's values are read, so meta and offloaded models can be traced too.
"""

import ast
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from fused_ops.patching._syntax.cutting import assigned_name, names_in
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.uses import Uses
from fused_ops.patching._tracing.calls import OMITTED, Calls
from fused_ops.patching._tracing.interpreter import RESULT, Interpreter
from fused_ops.patching._tracing.steps import UNKNOWN, Form, Step, steps_in

# The interpreter does to its own tuples and constants what the code says, and that may fail too.
FAILURES = (UnsupportedError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_MOST_LAYERS = 8


class Tracer:
    def __init__(
        self,
        calls: Calls,
        variables: Collection[str],
        examples: Mapping[str, Any],
        arguments: Collection[str] = (),
    ) -> None:
        """The `arguments` are the variables that still hold what the function was called with."""
        self.calls, self.trace = calls, calls.trace
        self.variables: dict[str, Any] = {}
        for name in variables:
            step = Step("argument" if name in arguments else "variable", Form.VARIABLE, name)
            self.variables[name] = step
            if name in examples:
                self.trace.stored(step, examples[name], name)
        self.inputs = dict(self.variables)
        self.examples: list[dict[str, Any]] = []
        """Before each instruction, the example of each variable that has one."""
        self.failures: dict[int, str] = {}
        """For each instruction that was not followed, or only for some calls, the reason."""

    def run(self, instructions: Sequence[ast.stmt]) -> None:
        for index, instruction in enumerate(instructions):
            if RESULT in self.variables:  # Guards decide that return, so go on as if they failed.
                self._add_opaque(ast.Pass(), self.variables.pop(RESULT))
            self.trace.instruction = index
            values = ((n, v.example if type(v) is Step else v) for n, v in self.variables.items())
            self.examples.append({n: v for n, v in values if _is_example(v)})
            with self._attempt():
                if isinstance(instruction, ast.For) and not self._has_few_layers(instruction):
                    raise UnsupportedError("it has a loop")
                first = len(self.calls.inlined)
                self._interpreter().run([instruction])
                self._refuse_hidden_sharing()
                if OMITTED in self.calls.inlined[first:]:
                    self.failures[index] = "it depends on an optional argument"
                continue
            with self._attempt():
                self._call_child(instruction)
                continue
            self._add_opaque(instruction)

    def _has_few_layers(self, loop: ast.For) -> bool:
        """As a feed-forward's list has. A loop over blocks would inline the whole model."""
        layers = self._interpreter().evaluate(loop.iter)
        is_list = isinstance(layers, Step) and isinstance(
            layers.example, nn.ModuleList | nn.Sequential
        )
        return is_list and len(loop.body) == 1 and len([*layers.example.modules()]) <= _MOST_LAYERS

    def _interpreter(self) -> Interpreter:
        return Interpreter(self.trace.function, self.variables, self.calls)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """Undoes what an instruction has added, if it cannot be followed to its end."""
        trace, calls = self.trace, self.calls
        before = dict(self.variables), dict(trace.guards)
        counts = [(each, len(each)) for each in (trace.steps, calls.inlined, calls.overwritten)]
        try:
            yield
        except FAILURES as error:
            # From Python 3.12 on, it would form a cycle that keeps the model's weights alive.
            error.__traceback__ = None
            reason, line = "it cannot be followed", getattr(error, "line", None)
            reason = str(error) if isinstance(error, UnsupportedError) else reason
            self.failures.setdefault(trace.instruction, f"{reason} at {line}" if line else reason)
            self.variables, trace.guards = before
            for items, count in counts:
                del items[count:]

    def _refuse_hidden_sharing(self) -> None:
        is_last = RESULT in self.variables and not self.trace.function.__code__.co_cellvars
        overwritten = [] if is_last else self.calls.overwritten
        for name, value in self.variables.items():
            # New code would make a list anew for each variable that holds it.
            may_change = _has_list(value) or (overwritten and {*overwritten} & {*steps_in(value)})
            if may_change and name not in self.trace.names.temporaries:
                raise UnsupportedError(f"its `{name}` may change later")

    def _call_child(self, instruction: Any) -> None:
        name, call = assigned_name(instruction), instruction.value
        if name not in self.variables or not isinstance(call, ast.Call) or call.keywords:
            raise UnsupportedError("it calls no child")
        first = len(self.trace.steps)
        child, *args = map(self._interpreter().evaluate, (call.func, *call.args))
        only_loads = all(step.operation == "load" for step in self.trace.steps[first:])
        if not (isinstance(child.example, nn.Module) and only_loads):
            raise UnsupportedError("it calls no child")
        self.variables[name] = self.trace.add("child", Form.CHILD, None, child, *args)
        self.trace.stretch = self.trace.stretch[0], self.trace.stretch[1] + 1

    def _add_opaque(self, instruction: ast.stmt, *others: Any) -> None:
        read = (self.variables.get(name) for name in Uses().including(instruction).read)
        step = self.trace.add("opaque", Form.OPAQUE, None, *read, *others)
        self.trace.stretch = self.trace.stretch[0] + 1, self.trace.stretch[1]
        for name in self.variables.keys() & {n.id for n in names_in(instruction, ast.Store)}:
            self.variables[name] = Step("variable", Form.VARIABLE, name, stretch=step.stretch)

    def truth_of(self, test: ast.expr) -> bool | None:
        """None unless the module's present options decide it."""
        with self._attempt():
            return self._interpreter().decide(test)
        return None

    def value_of(self, node: ast.expr) -> Any:
        """The step for an expression that only looks something up. Else None."""
        with self._attempt():
            value = self._interpreter().evaluate(node)
            return value if isinstance(value, Step) and value.is_known else None
        return None


def _has_list(value: Any) -> bool:
    return type(value) is list or (type(value) is tuple and any(map(_has_list, value)))


def _is_example(value: Any) -> bool:
    return value is not UNKNOWN and not steps_in(value)
