"""Writes the source of a method or function that runs rewritten traces, and else the original."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from fused_ops._runtime.overrides import is_overridden
from fused_ops.patching._tracing import bytecode
from fused_ops.patching._tracing.guards import holds_tensors
from fused_ops.patching._tracing.program import Kind, Lookup, Step, UnsupportedError, walk
from fused_ops.patching._tracing.rewriter import Rewriter
from fused_ops.patching._tracing.tracer import PLAIN_VALUES, Tracer
from fused_ops.patching._tracing.writer import Writer, decided, indented

Rewrite = Callable[[Rewriter, bool], bool]
"""Says whether it changed the trace. The flag tells one of the usual call, without options."""

_PASSIVE_TYPES = (Tensor, *PLAIN_VALUES)
_REST = ("*_args", "**_kwargs")


class MethodWriter:
    """The method takes the required arguments, and passes any others to a second function."""

    def __init__(
        self, original: Any, name: str, writer: Writer, of: tuple[nn.Module, type] | None = None
    ) -> None:
        """A method is `of` a module, and of that module's class without a patch."""
        self.original, self.name, self.writer = original, name, writer
        self._module = of and Lookup("self", of[0])
        self._self = ["self"] if of else []
        self._inherited = f"{writer.source(of[1])}.{name}" if of else writer.source(original)
        self._decider = writer.decider("self" if of else self._inherited)
        self._refusals: list[UnsupportedError] = []

    def write(self, rewrite: Rewrite) -> str | None:
        """None if there was nothing to rewrite. Raises if the method could not be followed."""
        declared = inspect.signature(self.original, follow_wrapped=False).parameters.values()
        parameters = list(declared)[len(self._self) :]
        required = [
            p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
        ]
        signature = ", ".join([*self._self, *(p.name for p in required), *_REST])
        fallback = f"{self._inherited}({signature})"
        usual = self._traces(rewrite, required, fallback, is_usual=True)
        further = self._further(rewrite, parameters, required)
        if not usual and not further:
            if self._refusals:
                raise self._refusals[0]
            return None

        helper = f"_{self.name}_with_options"
        body = ["if not _args and not _kwargs:", *indented([*usual, f"return {fallback}"])]
        if further:
            body.append(f"return {helper}({signature})")
        is_current = f"{self._inherited} is {self.writer.source(self.original)}"
        lines = [
            f"def {self.name}({signature}):",
            f"    {self._decider}",
            f"    if {decided(f'{is_current} and not {self.writer.call(is_overridden)}')}:",
            *indented(indented(body)),
            f"    return {fallback}",
        ]
        if further:
            lines += [f"def {helper}{further[0]}:", *indented(further[1:])]
        return "\n".join([*lines, ""])

    def _further(
        self, rewrite: Rewrite, parameters: Sequence[Parameter], required: Sequence[Parameter]
    ) -> list[str]:
        """The signature and the body of a function that takes all that the original takes."""
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        rest = [p for p in parameters if p not in named]
        used = [p.name for p in rest if bytecode.uses_variable(self.original.__code__, p.name)]
        if len(named) == len(required) and len(used) == len(rest):
            return []
        prefixes: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*{}", Parameter.VAR_KEYWORD: "**{}"}
        forms: dict[Any, str] = {**prefixes, Parameter.KEYWORD_ONLY: "{0}={0}"}
        passed = [*self._self, *(forms.get(p.kind, "{}").format(p.name) for p in parameters)]
        fallback = f"{self._inherited}({', '.join(passed)})"
        lines = self._traces(rewrite, named, fallback, is_usual=False)
        if not lines:
            return []

        def declared(parameter: Parameter) -> Parameter:
            default = parameter.default
            default = (
                default if default is parameter.empty else _Source(self.writer.source(default))
            )
            return parameter.replace(default=default, annotation=parameter.empty)

        own = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in self._self]
        signature = inspect.Signature([*own, *map(declared, parameters)])
        early = [line for name in used for line in (f"if {name}:", f"    return {fallback}")]
        return [str(signature), self._decider, *early, *lines, f"return {fallback}"]

    def _traces(
        self, rewrite: Rewrite, parameters: Sequence[Parameter], fallback: str, is_usual: bool
    ) -> list[str]:
        """An `if` for evaluation, and one for training if the method asks which it is in."""
        lines = []
        for training in (False, True):
            try:
                rewriter, tracer = self._trace(parameters, training)
            except UnsupportedError as refusal:
                self._refusals.append(refusal)
                break
            guards = [*self._argument_guards(rewriter), *rewriter.trace.guards]
            if rewrite(rewriter, is_usual):
                body = list(self.writer.lines(rewriter.trace.body, fallback, set()))
                condition = decided(" and ".join(guards))
                lines += [f"if {condition}:", *indented(body)] if guards else body
            self._refusals += filter(None, [tracer.refusal])
            if not tracer.reads_training:
                break
        return lines

    def _trace(self, parameters: Sequence[Parameter], training: bool) -> tuple[Rewriter, Tracer]:
        """Starts again whenever it finds that the method asks whether an argument is None."""
        steps = {p: Step(p.name, Kind.ARGUMENT) for p in parameters}
        args = [step for p, step in steps.items() if p.kind != p.KEYWORD_ONLY]
        kwargs = {p.name: step for p, step in steps.items() if p.kind == p.KEYWORD_ONLY}
        nullable: list[Step] = []
        while True:
            tracer = Tracer(self.writer, training)
            trace = tracer.trace(self._module, self.original, args, kwargs, nullable)
            tested = [
                p for p, s in steps.items() if tracer.is_tested_for_none(s) and s not in nullable
            ]
            # A required one that no test names is hardly ever None, so a guard will do.
            found = [
                steps[p]
                for p in tested
                if p.default is not p.empty or steps[p] in tracer.tested_steps
            ]
            if not found:
                # It tries the guards without arguments.
                rewriter = Rewriter(trace, tracer, self._module)
                trace.guards += [f"{p.name} is not None" for p in tested]
                return rewriter, tracer
            nullable += found

    def _argument_guards(self, rewriter: Rewriter) -> list[str]:
        """An operation on any other object might change state."""
        passing_on = (Kind.CHILD, Kind.RETURN)
        steps = (s for s in walk(rewriter.trace.body) if s.kind not in passing_on)
        operands = {o: None for step in steps for o in step.operands() if o.kind == Kind.ARGUMENT}
        types = Lookup(self.writer.constant(_PASSIVE_TYPES), None)
        call = self.writer.call
        return [f"({call(isinstance, a, types)} or {call(holds_tensors, a)})" for a in operands]


class _Source(str):
    """Shows in a signature as it is."""

    def __repr__(self: Any) -> str:
        return str(self)
