"""Joins layers with adapters: those that share an input, and those around a gate."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fused_ops.patching._fusing.graph import Graph, adapted_calls
from fused_ops.patching._fusing.match import Fused, Match, Plan
from fused_ops.patching._rules.adapter_plans import Shape, choose
from fused_ops.patching._rules.gates import linear_parts
from fused_ops.patching._tracing.adapters import Layer
from fused_ops.patching._tracing.steps import ADAPTED, Step


def _input_and_layer(step: Step) -> tuple[Any, Any]:
    """A plain layer is its weight and its bias. Both are None for any other step."""
    if step.operation == ADAPTED:
        return step.args[1], step.args[0]
    x, *parameters = linear_parts(step) or (None,)
    return x, tuple(parameters) or None


def _match(
    name: str, steps: Sequence[Step], results: Sequence[Step], activation: str | None = None
) -> Iterator[Match]:
    """The match for these layers, or nothing if none of them has adapters."""
    inputs, layers = zip(*map(_input_and_layer, steps), strict=True)
    if any(step.operation == ADAPTED for step in steps):
        planner = functools.partial(_plan, activation)
        yield Match(name, (inputs[0], *layers), tuple(results), planner=planner)


def _plan(activation: str | None, fused: Fused) -> Plan:
    arguments = fused.match.arguments
    called = [step.args[0] for step in adapted_calls(fused.fallback)]
    shape = Shape(activation, bool(activation) and called[:2] == [arguments[2], arguments[1]])

    def as_layers(layers: Sequence[Any]) -> list[Layer]:
        return [each if type(each) is Layer else Layer(*each) for each in layers]

    def plan(x: Any, *layers: Any) -> Any:
        run = choose(shape, x, *as_layers(layers))
        return run and (lambda x, *layers: run(x, *as_layers(layers)))

    has_plain = any(type(each) is tuple for each in arguments)
    return Plan(plan if has_plain else functools.partial(choose, shape), arguments, arguments)


def gated(graph: Graph, product: Match) -> Iterator[Match]:
    """The whole MLP if it can, and else the gate with its two layers."""
    gate, value, activation, *clamp = product.arguments
    x = _input_and_layer(gate)[0]
    if x is None or x is not _input_and_layer(value)[0] or gate is value or clamp != [None, 0]:
        return
    for user in graph.users[product.results[0]]:
        if _input_and_layer(user)[0] in product.results:
            yield from _match("lora_mlp", (gate, value, user), [user], activation)
    yield from _match("lora_gate", (gate, value), product.results, activation)


def shared_inputs(graph: Graph) -> Iterator[Match]:
    groups = defaultdict(list)
    for step in graph.nodes:
        if isinstance(step, Step) and isinstance(x := _input_and_layer(step)[0], Step):
            groups[x, step.stretch].append(step)
    for steps in groups.values():
        yield from _match("lora_linear", steps, steps) if len(steps) > 1 else ()
