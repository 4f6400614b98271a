"""An activation without a gate, which is fused with the linear layers or the norm beside it."""

import functools
from collections.abc import Callable, Iterator, Sequence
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
from fused_ops.patching._rules.sizes import SMALLEST_TRAINED, pays_for
from fused_ops.patching._tracing.steps import ARITHMETIC, CURVES, WIDENED, Step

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
    """The activations to try, each as a gate whose value is 1.

    A sigmoid alone belongs to a router or a mask, and stays as it is.
    """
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


def _pays(fused: Fused) -> Callable[..., bool]:
    """An activation that is written out in several steps makes the fusion pay at any size."""
    if sum(step.operation in CURVES | ARITHMETIC for step in fused.steps) > 1:
        return lambda *_: True

    def pays(x: Tensor, weight: Tensor) -> bool:
        """On a CPU the gain is only a tensor less, so that needs a large one in inference too."""
        hidden = x.shape[:-1].numel() * weight.shape[0]
        return pays_for(hidden, x, weight) if x.is_cuda else hidden >= SMALLEST_TRAINED["cpu"]

    return pays


def _plan_linear_act(fused: Fused) -> Plan:
    autocast_may_widen, pays = any(step.operation in WIDENED for step in fused.steps), _pays(fused)

    def choose(x: Any, weight: Any, bias: Any) -> Call | None:
        is_taken = is_floating(x) and are_plain_layers([weight], [bias]) and pays(x, weight)
        keeps_dtype = is_taken and (not autocast_may_widen or is_outside_autocast(x))
        return _linear_act if keeps_dtype else None

    return Plan(choose, fused.match.arguments[:3], fused.match.arguments)


def _plan_mlp(fused: Fused) -> Plan:
    arguments, pays = fused.match.arguments, _pays(fused)

    def choose(x: Any, weight: Any, out_weight: Any, bias: Any, out_bias: Any) -> Call | None:
        """A checkpoint would recompute the last layer with the rest, which it else leaves out."""
        is_plain = is_floating(x) and are_plain_layers([weight, out_weight], [bias, out_bias])
        return _mlp if is_plain and not saved_tensor_hooks() and pays(x, weight) else None

    return Plan(choose, [*arguments[:3], *arguments[4:]], arguments)
