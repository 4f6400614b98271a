"""A span is a run of instructions that fused code can replace. This finds them, and writes that."""

import ast
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from fused_ops._runtime.torch_private import parameter
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Fused, Node
from fused_ops.patching._fusing.rehearsal import rehearsed
from fused_ops.patching._rules import fuse
from fused_ops.patching._syntax.cutting import joined, names_in
from fused_ops.patching._syntax.source import parsed
from fused_ops.patching._syntax.uses import Uses
from fused_ops.patching._tracing.interpreter import RESULT
from fused_ops.patching._tracing.steps import ADAPTED, Form, Step, steps_in
from fused_ops.patching._tracing.tracer import Tracer
from fused_ops.patching._tracing.writer import Writer


def fused_graph(tracer: Tracer, uses: Uses, kinds: Collection[str]) -> Graph:
    def held_by(names: Collection[str]) -> set[Any]:
        return {*steps_in([tracer.variables.get(name) for name in (*names, RESULT)])}

    graph = Graph(tracer.trace.steps, held_by(uses.read), held_by(uses.exposed))
    fuse(graph, kinds, bool(tracer.trace.dropping))
    return graph


def find(graph: Graph, instructions: Sequence[ast.stmt], unsure: Collection[int]) -> dict[int, int]:
    """Each span's start and end. A fusion inside one compound statement is found in there.

    The `unsure` instructions rest on a guess, so no span takes one in without need.
    """
    ranges, nodes = [], [node for node in graph.fusions if node.is_own]
    if nodes:  # Code that is rewritten anyway also saves the calls of its children with a fusion.
        nodes += [node for node in graph.fusions if len(node.callers) <= 1 and not node.is_own]
    for node in nodes:
        indices, first = {step.instruction for step in node.steps}, node.inputs[0]
        if len(indices) == 1 and isinstance(instructions[min(indices)], ast.If):
            continue
        # In a list of layers, a gate's own layer runs it with less work for the host.
        if isinstance(instructions[max(indices)], ast.For) and node.kind == "gate":
            continue
        # A span that also makes the operator's input can tell that nothing else has that tensor.
        origin = graph.origin(first)
        if graph.is_private(first) and origin.stretch == node.steps[-1].stretch:
            is_layer = origin.operation in ("linear", "head", ADAPTED)
            indices.update(
                [origin.instruction] if is_layer and origin.instruction not in unsure else []
            )
        # The trace knows a nested function only if the span defines it.
        for index, each in enumerate(instructions[: min(indices)]):
            read = (name.id for i in indices for name in names_in(instructions[i]))
            indices |= {index} if isinstance(each, ast.FunctionDef) and each.name in read else set()
        ranges.append((min(indices), max(indices) + 1))
    spans: dict[int, int] = {}
    for start, end in sorted(ranges):
        start = next((earlier for earlier, its_end in spans.items() if start < its_end), start)
        spans[start] = max(end, spans.get(start, 0))
    return spans


class SpanWriter(Writer):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer.trace.names)
        self._tracer = tracer
        self._inlined = {child for step in tracer.trace.steps for child in step.callers}
        lists = (child.args[0] for child in self._inlined if child.form == Form.ATTRIBUTE)
        self._inlined |= {
            each
            for each in lists
            if type(each.example) is nn.ModuleList and each.form == Form.ATTRIBUTE
        }

    def expression(self, step: Step) -> str:
        """A guard has found each inlined child, by a quicker way than `Module.__getattr__`."""
        if step.operation == "read" and (owner := step.args[0]) in self._inlined:
            is_usual = type(owner.example).__getattr__ is nn.Module.__getattr__
            return self.call(parameter if is_usual else getattr, owner, step.target)
        return step.path if step in self._inlined else super().expression(step)

    def statements(self, nodes: Sequence[Node], decide: str, run: str) -> list[ast.stmt]:
        """`decide` and `run` are names of variables."""
        written = []
        for node in nodes:
            if not isinstance(node, Fused):
                written.append(parsed(self.line(node)))
                continue
            plan = (node.match.planner or rehearsed)(node)
            results = [*map(self.variable, node.match.results)]
            self.names.constant(plan.choose, f"plan_{node.match.operator}")
            choice = parsed(
                f"if {run} := {decide}({self.call(plan.choose, *plan.checked)}):\n"
                f"    {', '.join(results)} = {run}({', '.join(map(self.source, plan.passed))})"
            )
            fallback = self.statements(node.fallback, decide, run)
            choice.orelse = joined(fallback, self.names.temporaries, results)
            written.append(choice)
        return written

    def ending(self, uses: Uses) -> list[ast.stmt]:
        """Leaves the variables as the instructions would have."""
        changed = _changed_variables(self._tracer)
        if RESULT in self._tracer.variables:
            return [parsed(f"return {self.source(changed.get(RESULT))}")]
        kept = {name: self.source(value) for name, value in changed.items() if name in uses.read}
        return [parsed(f"{', '.join(kept)} = {', '.join(kept.values())}")] if kept else []


def _changed_variables(tracer: Tracer) -> Mapping[str, Any]:
    return {n: value for n, value in tracer.variables.items() if value is not tracer.inputs.get(n)}


def is_sound(tracer: Tracer, shared: Collection[str]) -> bool:
    """Whether guards that are checked before the span say all that the trace took for granted.

    A child that is called may change any option, and nested functions see the `shared` variables.
    """
    trace = tracer.trace
    late = [g for g, stretch in trace.guards.items() if stretch != (0, 0) and not g.is_about_code]
    is_seen = trace.stretch[1] and not _changed_variables(tracer).keys().isdisjoint(shared)
    return not (late or is_seen or any(step.form == Form.OPAQUE for step in trace.steps))
