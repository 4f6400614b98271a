"""An activation without a gate, which is fused with the linear layers or the norm beside it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.formulas import ACTIVATIONS
from fused_ops._dispatch.operator import Call
from fused_ops._dispatch.registration import quick_overload
from fused_ops._runtime.torch_private import saved_tensor_hooks
from fused_ops.linear._layers import are_plain_layers
from fused_ops.patching._fusing.formula import applied
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Fused, Match, Plan
from fused_ops.patching._fusing.probes import is_floating
from fused_ops.patching._fusing.recogniser import Pattern, Probes
from fused_ops.patching._rules import gates
from fused_ops.patching._rules.gate_plans import is_outside_autocast, saving_as_linear_does
from fused_ops.patching._tracing.steps import CURVES, WIDENED, Step

_linear_act = saving_as_linear_does(quick_overload("linear_act"))
_mlp = saving_as_linear_does(quick_overload("mlp"))


def _is_plausible(steps: Sequence[Step], inputs: Sequence[Step]) -> bool:
    follows_layer = inputs[0].operation in ("linear", "group_norm")
    return follows_layer and any(step.operation in CURVES for step in steps)


@functools.cache
def _probes(count: int) -> list[Probes]:
    return [[gates.PATTERN.probes(2)[0][0][:1]]]  # type: ignore[index]


def _agree(actual: Tensor, expected: Tensor, x: Tensor) -> bool:
    return gates.PATTERN.agree(actual, expected, x, torch.ones_like(x))


def _candidates(result: Step, inputs: Sequence[Step], numbers: Sequence[float]) -> Iterator[Match]:
    """A gate whose value is 1. A sigmoid alone belongs to a router or a mask, and stays."""
    for activation in (name for name in ACTIVATIONS if name != "sigmoid"):
        ones = applied(torch.ones_like, inputs[0])
        yield Match("act_mul", (inputs[0], ones, activation, None, 0.0), (result,))


PATTERN = Pattern("mlp", 1, gates.PATTERN.understands, _is_plausible, _probes, _candidates, _agree)


def linear_act(activation: Match) -> Iterator[Match]:
    if layer := gates.linear_parts(activation.arguments[0]):
        arguments = *layer, activation.arguments[2]
        yield Match("linear_act", arguments, activation.results, planner=_plan_linear_act)


def mlp(graph: Graph, first: Match) -> Iterator[Match]:
    x, weight, bias, activation = first.arguments
    for result, out_weight, out_bias in gates.output_layers(graph, first):
        arguments = x, weight, out_weight, activation, bias, out_bias
        yield Match("mlp", arguments, (result,), planner=_plan_mlp)


def _plan_linear_act(fused: Fused) -> Plan:
    autocast_may_widen = any(step.operation in WIDENED for step in fused.steps)

    def choose(x: Any, weight: Any, bias: Any) -> Call | None:
        is_plain = is_floating(x) and are_plain_layers([weight], [bias])
        return (
            _linear_act if is_plain and (not autocast_may_widen or is_outside_autocast(x)) else None
        )

    return Plan(choose, fused.match.arguments[:3], fused.match.arguments)


def _choose_mlp(x: Any, weight: Any, out_weight: Any, bias: Any, out_bias: Any) -> Call | None:
    """A checkpoint would recompute the last layer with the rest, which it else leaves out."""
    is_plain = is_floating(x) and are_plain_layers([weight, out_weight], [bias, out_bias])
    return _mlp if is_plain and not saved_tensor_hooks() else None


def _plan_mlp(fused: Fused) -> Plan:
    arguments = fused.match.arguments
    return Plan(_choose_mlp, [*arguments[:3], *arguments[4:]], arguments)
