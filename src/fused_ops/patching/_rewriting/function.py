"""Rewrites one function. Each span becomes `if guards: fused code, else: what stood there`."""

import ast
import contextlib
import copy
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from torch import nn

from fused_ops._runtime.decisions import decider
from fused_ops._runtime.overrides import is_overridden, runs_eagerly
from fused_ops.patching._fusing.match import Fused
from fused_ops.patching._integrations import (
    head_layers,
    hub_kernels,
    sharding,
    transformers_activations,
    transformers_conv1d,
    transformers_linear_attention,
    transformers_loss,
)
from fused_ops.patching._rewriting import spans
from fused_ops.patching._rewriting.expectations import helpers_of, may_hold_a_pattern
from fused_ops.patching._rewriting.findings import Findings
from fused_ops.patching._rewriting.logits import DroppedLogits
from fused_ops.patching._rewriting.signatures import remembering_signatures
from fused_ops.patching._syntax import source
from fused_ops.patching._syntax.cutting import Cutter, joined, names_in
from fused_ops.patching._syntax.errors import Line, UnsupportedError
from fused_ops.patching._syntax.names import Names
from fused_ops.patching._syntax.source import parsed
from fused_ops.patching._syntax.uses import Uses, uses_after_each
from fused_ops.patching._tracing.calls import (
    ADAPTERS,
    DROPOUT,
    EVALUATING,
    OMITTED,
    Calls,
    Integrations,
)
from fused_ops.patching._tracing.trace import Dropping, Trace
from fused_ops.patching._tracing.tracer import Tracer

INTEGRATIONS = Integrations(
    attributes=[transformers_loss.attribute],
    callees=[hub_kernels.callee, transformers_loss.callee],
    getters=[transformers_loss.getter],
    children=[head_layers.child],
    layers=[transformers_conv1d.child],
    items=[transformers_activations.item],
    is_plain_without_parameters=sharding.is_plain,
)
_DEEPEST = 3  # This limits how many helpers within helpers are rewritten.


@dataclass(frozen=True)
class _Place:
    """What is known about some instructions from the code around them."""

    examples: Mapping[str, Any]
    arguments: Collection[str]
    """The variables that still hold what the function was called with."""
    uses: Uses = field(default_factory=Uses)
    always: Uses = field(default_factory=Uses)
    later: Sequence[ast.stmt] | None = ()
    """All the code that may run afterwards. None inside a loop."""
    may_be_caught: bool = False
    """Whether a `try` is around them.

    Code that runs after an error then sees the variables as each statement left them.
    """
    dropping: Dropping | None = None
    distrusted: frozenset[int] | None = frozenset()
    """The ids of the children that are called rather than inlined. With None, nothing is fused."""
    is_first: bool = True
    """Whether it is reached while nothing is attached to the module."""
    is_current: bool = True
    """Whether it is reached with what is attached now."""


class FunctionRewriter:
    def __init__(
        self,
        function: FunctionType,
        kinds: Collection[str],
        findings: Findings,
        callers: Sequence[FunctionType] = (),
    ) -> None:
        """For a helper, the `callers` lead to it, starting with the module's method."""
        self._function, self._kinds, self._findings = function, kinds, findings
        self._stack = (*callers, function)
        code, self._tree = function.__code__, source.tree_of(function)
        self._names = Names(function)
        self._variables = {*code.co_varnames, *code.co_cellvars}
        self._parameters = source.parameters_of(code)
        self._cutter = Cutter(self._variables, next(iter(self._parameters), ""), self._names)
        self._decide, self._run = self._names.variable("decide"), self._names.variable("fused")
        self._logits: DroppedLogits | None = None
        for node in filter(_reaches_variables, ast.walk(self._tree)):
            raise UnsupportedError(f"it reaches its own variables ({Line.of(function, node)})")

    def rewrite(
        self,
        examples: Mapping[str, Any],
        dropping: Dropping | None = None,
        within: _Place | None = None,
    ) -> FunctionType | None:
        """The new function, or None if nothing is fused.

        For a helper, `within` is the place of its call.
        """
        function, names = self._function, self._names
        captured = frozenset(function.__code__.co_cellvars)
        place = _Place(examples, self._parameters, always=Uses(captured, captured))
        place = replace(place, uses=place.always, dropping=dropping)
        if within:
            place = replace(place, is_first=within.is_first, is_current=within.is_current)
        self._logits = dropping and DroppedLogits(self._parameters[0], dropping.labels, names)
        original = self._tree.body[bool(ast.get_docstring(self._tree)) :]
        body = self._block(remembering_signatures(original, names), place)
        if self._logits:
            body = self._logits.around(body, self._findings)
        if body == original:
            return None
        owner = names.constant(function) if within else self._parameters[0]
        start = parsed(f"{self._decide} = {names.constant(decider)}({owner})")
        text = source.text_of(source.definition(self._tree.name, self._tree.args, [start, *body]))
        self._findings.sources.insert(0, f"# In place of {function.__qualname__}\n{text}\n")
        return source.standing_for(function, source.function_from(text, function, names.constants))

    def _block(self, statements: Sequence[ast.stmt], place: _Place) -> list[ast.stmt]:
        if place.may_be_caught and len(statements) > 1:
            alone = replace(place, later=None)
            return [new for each in statements for new in self._block([each], alone)]
        instructions = [part for each in statements for part in self._cutter.cut(each)]
        rewritten = self._instructions(instructions, place)
        if rewritten == instructions:
            return list(statements)
        return joined(rewritten, self._names.temporaries, place.uses.read)

    def _traced(self, instructions: Sequence[ast.stmt], place: _Place) -> Tracer:
        trace = Trace(self._function, self._names, self._findings.options, place.dropping)
        unwanted = () if "lora" in self._kinds else [id(ADAPTERS)]
        calls = Calls(trace, INTEGRATIONS, {*(place.distrusted or ()), *unwanted})
        variables = self._variables | self._names.temporaries
        tracer = Tracer(calls, variables, place.examples, place.arguments)
        tracer.run(instructions)
        return tracer

    def _instructions(self, instructions: Sequence[ast.stmt], place: _Place) -> list[ast.stmt]:
        tracer, ends = self._traced(instructions, place), {}
        if place.distrusted is not None:
            graph = spans.fused_graph(tracer, place.uses, self._kinds)
            ends = spans.find(graph, instructions, tracer.failures)
        if place.is_first:
            self._findings.note(self._function, instructions, tracer.failures)
        uses = uses_after_each(instructions, place.uses, place.always)
        rewritten, start = list[ast.stmt](), 0
        while start < len(instructions):
            end = ends.get(start, start + 1)
            inner = replace(
                place,
                examples=tracer.examples[start],
                arguments=_unassigned(place.arguments, instructions[:start]),
                uses=uses[end - 1],
                later=None if place.later is None else [*instructions[end:], *place.later],
            )
            if start in ends:
                rewritten += self._span(instructions[start:end], inner)
            elif (
                start in tracer.failures
                and len(self._stack) <= _DEEPEST
                and _is_call(instructions[start])
            ):
                rewritten.append(self._call(instructions[start], inner))
            else:
                rewritten.append(self._compound(instructions[start], inner))
            start = end
        return rewritten

    def _span(self, instructions: Sequence[ast.stmt], place: _Place) -> list[ast.stmt]:
        tracer = self._traced(instructions, place)
        graph, writer = spans.fused_graph(tracer, place.uses, self._kinds), spans.SpanWriter(tracer)
        own, trace = [node for node in graph.fusions if node.is_own], tracer.trace
        safer = _with_less_trust(place, own, tracer.calls.inlined)
        shared = () if place.may_be_caught else place.always.read
        if not (graph.fusions and spans.is_sound(tracer, shared)):
            return self._instructions(instructions, safer)
        drops = [node for node in own if node.match.operator == "linear_cross_entropy"]
        if drops and not (self._logits and self._logits.may_drop(drops, tracer, place.later)):
            return self._instructions(instructions, safer)

        body = writer.statements(graph.nodes, self._decide, self._run)
        body += [self._logits.note(writer, node) for node in drops if self._logits]
        holds = bool(trace.checker(place.examples)(**place.examples))
        for node in graph.fusions:
            self._findings.add(node, place.is_first, place.is_current and holds)
        # Only a gate, with its layers, gains on what a compiler makes of the original steps.
        has_gate = any(node.kind == "gate" for node in own) and ADAPTERS not in tracer.calls.inlined
        is_wanted = f"not {writer.call(is_overridden)}" if has_gate else writer.call(runs_eagerly)
        conditions = [is_wanted, *(each.source for each in trace.guards)]
        choice = parsed(f"if {self._decide}({' and '.join(conditions)}): pass")
        temporaries, kept = self._names.temporaries, place.uses.read
        choice.body = joined([*body, *writer.ending(place.uses)], temporaries, kept)
        safer = replace(safer, is_first=False, is_current=place.is_current and not holds)
        choice.orelse = joined(self._instructions(instructions, safer), temporaries, kept)
        return [choice]

    def _compound(self, statement: ast.stmt, place: _Place) -> ast.stmt:
        """Rewrites the blocks inside it."""
        if not isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
            return statement
        if place.distrusted is None:
            place = replace(place, distrusted=frozenset())
        if isinstance(statement, ast.With | ast.Try):
            always = place.uses.including(self._tree).including(statement)
            place = replace(place, uses=always, always=always, may_be_caught=True)
        elif not isinstance(statement, ast.If):  # A loop's next round comes after its body too.
            always = place.uses.including(statement)
            place = replace(place, uses=always, always=always)
        if not isinstance(statement, ast.If):
            place = replace(place, later=None, arguments=_unassigned(place.arguments, [statement]))
        blocks = {name: getattr(statement, name, []) for name in ("body", "orelse")}
        places = dict.fromkeys(blocks, place)
        if isinstance(statement, ast.If):  # The report leaves out a branch that does not run.
            tracer = self._traced([], replace(place, dropping=None, arguments=()))
            if (truth := tracer.truth_of(statement.test)) is not None:
                idle = "orelse" if truth else "body"
                places[idle] = replace(place, is_first=False, is_current=False)
        rewritten = {name: self._block(each, places[name]) for name, each in blocks.items() if each}
        if all(block == blocks[name] for name, block in rewritten.items()):
            return statement
        vars(statement := copy.copy(statement)).update(rewritten)
        return statement

    def _call(self, instruction: Any, place: _Place) -> Any:
        """A helper that cannot be inlined is rewritten by itself, and called in its place."""
        call, tracer = instruction.value, self._traced([], replace(place, dropping=None))
        trace = tracer.trace
        new: Any = None
        with contextlib.suppress(UnsupportedError):
            callee = tracer.calls.integrated(tracer.value_of(call.func))
            function, bound = tracer.calls.function_behind(callee)
            chain = source.beneath_decorators(function)
            if chain and not bound and transformers_linear_attention.resembles(chain[-1]):
                new = self._replacement(chain, trace, place)
            elif chain and may_hold_a_pattern(chain[-1], bool(bound)):
                given = [*bound, *map(self._traced([], place).value_of, call.args)]
                pairs = zip(inspect.getargs(chain[-1].__code__).args, given, strict=False)
                examples = {name: step.example for name, step in pairs if step}
                examples |= _flags_of(chain[-1], call, len(bound))
                rewriter = FunctionRewriter(chain[-1], self._kinds, self._findings, self._stack)
                if rewritten := rewriter.rewrite(examples, within=place):
                    new = source.with_decorators(chain, rewritten)
        if not new:
            return instruction
        for each in chain:
            trace.check_code(each)
        name = self._names.constant(new, f"fused_{chain[-1].__name__}")
        name = f"{trace.source(functools.partial)}({name}, {bound[0].path})" if bound else name
        guards = " and ".join(guard.source for guard in trace.guards)
        instruction, call = copy.copy(instruction), copy.copy(call)
        choice = parsed(f"{name} if {self._decide}({guards}) else {ast.unparse(call.func)}")
        instruction.value, call.func = call, choice.value
        return instruction

    def _replacement(self, chain: Sequence[FunctionType], trace: Trace, place: _Place) -> Any:
        """For a helper that is tried by value as a whole. A compiler gains from it too."""
        kind, function = "linear_attention", chain[-1]
        if kind not in self._kinds:
            return None
        helpers, neighbours = helpers_of(function), helpers_of(self._stack[0])
        try:
            found = transformers_linear_attention.replacement_for(chain, helpers, neighbours)
        except UnsupportedError as reason:
            code = function.__code__
            self._findings.reasons[kind] = f"{reason} ({code.co_filename}:{code.co_firstlineno})"
            return None
        for name in function.__code__.co_names:
            if any(function.__globals__.get(name) is each for each in helpers):
                trace.check_code(trace.pin(trace.outer_variable(function, name)))
        trace.guard(f"not {trace.source(is_overridden)}()")
        self._findings.add_operator(kind, found.operator, place.is_first, place.is_current)
        return found.call


def _is_call(instruction: ast.stmt) -> bool:
    return isinstance(getattr(instruction, "value", None), ast.Call)


def _flags_of(helper: FunctionType, call: ast.Call, bound: int) -> dict[str, bool]:
    """The bools that the call spells out or leaves to their defaults. They choose branches."""
    parameters = inspect.signature(helper, follow_wrapped=False).parameters
    given: dict[str | None, Any] = dict(zip([*parameters][bound:], call.args, strict=False))
    given |= {each.arg: each.value for each in call.keywords}
    if None in given or ast.Starred in map(type, call.args):
        return {}
    values = {name: given.get(name, ast.Constant(p.default)) for name, p in parameters.items()}
    constants = {name: each.value for name, each in values.items() if type(each) is ast.Constant}
    return {name: value for name, value in constants.items() if type(value) is bool}


def _reaches_variables(node: Any) -> bool:
    if isinstance(node, ast.Call) and not node.args:
        return getattr(node.func, "id", None) in ("vars", "dir")
    return isinstance(node, ast.Nonlocal) or getattr(node, "id", None) in ("locals", "eval", "exec")


def _unassigned(variables: Collection[str], statements: Sequence[ast.stmt]) -> set[str]:
    return {*variables} - {name.id for each in statements for name in names_in(each, ast.Store)}


def _is_layer(module: Any) -> bool:
    """A linear layer or a convolution, which is what adapters and layerwise casting wrap."""
    is_convolution = isinstance(module, nn.Conv2d) or transformers_conv1d.is_conv1d(module)
    return is_convolution or hasattr(module, "in_features")


def _with_less_trust(place: _Place, fusions: Sequence[Fused], inlined: Sequence[Any]) -> _Place:
    """For the code that runs if a span's guards fail. The likeliest causes are given up first."""
    if any(node.match.operator == "linear_cross_entropy" for node in fusions):
        return replace(place, dropping=None)
    whole = [node for node in fusions if node.match.operator in ("gated_mlp", "packed_mlp", "mlp")]
    outputs = [layer.example for node in whole for layer in node.match.results[0].callers[-1:]]
    layers = [each for each in inlined if _is_layer(each)]
    guesses = [each for each in (DROPOUT, OMITTED) if each in inlined]
    adapters = (guesses or [ADAPTERS]) if ADAPTERS in inlined else []
    modes = [EVALUATING] if EVALUATING in inlined else []
    for group in (modes, adapters, guesses, outputs, layers, inlined):
        if group and place.distrusted is not None:
            return replace(place, distrusted=place.distrusted | {*map(id, group)})
    return replace(place, distrusted=None)
