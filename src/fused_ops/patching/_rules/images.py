"""What stands between convolutions besides group norms. These fusions are for inference.

They are a batch norm or a convolution's bias with the activation after it, and a norm across the
channels of each position, as the autoencoders of video models have it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import Any

import torch

from fused_ops.patching._fusing.formula import applied
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.probes import probe
from fused_ops.patching._fusing.recogniser import Probes, matches
from fused_ops.patching._rules import image_plans, norms
from fused_ops.patching._rules.convolutions import parts_of_convolution
from fused_ops.patching._tracing.steps import REDUCTIONS, Step, before_casts

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _activations_of(graph: Graph, step: Step) -> Iterator[tuple[Step, str]]:
    """The users that are activations of PyTorch's own, with our names for them."""
    for user in graph.users[step]:
        options = user.named("input", "approximate")
        if user.operation in ("relu", "silu"):
            yield user, user.operation
        elif user.operation == "gelu" and options.get("approximate", "none") in _GELUS:
            yield user, _GELUS[options.get("approximate", "none")]


def batch_norms(graph: Graph) -> Iterator[Match]:
    """Finds batch norms with running statistics and an activation.

    Without an activation, PyTorch's kernel makes one pass too.
    """
    for step in (each for each in graph.steps() if each.operation == "batch_norm"):
        x, mean, variance, weight, bias, _, _, eps = step.args
        sums = [
            (total, residual)
            for total in graph.users[step]
            if (residual := norms.other_operand(total, "add", step))
            or (residual := norms.other_operand(total, "iadd", step))
        ]
        for last, residual in [*sums, (step, None)]:
            for result, activation in _activations_of(graph, last):
                arguments = x, mean, variance, weight, bias, eps, residual, activation
                planner = image_plans.plan_batch_norm
                yield Match("activate_channels", arguments, (result,), planner=planner, is_own=True)


def activated_convolutions(graph: Graph) -> Iterator[Match]:
    """On a GPU, PyTorch adds a convolution's bias in a pass of its own."""
    for step in graph.steps():
        parts = parts_of_convolution(step, is_grouped=True)
        for result, activation in _activations_of(graph, step) if parts and parts[2] else ():
            planner = image_plans.plan_activated_convolution
            yield Match(
                "activate_channels", (*parts, activation), (result,), planner=planner, is_own=True
            )


def _reduces_channels(step: Step) -> bool:
    return step.operation in REDUCTIONS and norms.understands(step, dim=1)


@functools.cache
def _probes(count: int) -> list[Probes]:
    rows = [x for (x,) in norms.PATTERN.probes(1)[0]]  # type: ignore[index]
    images = rows[0].mT, rows[1].mT[..., None] * probe(2, 3, seed=1)
    return [[(x,) for x in images]]


def _candidates(result: Step, inputs: Sequence[Step], numbers: Sequence[float]) -> Iterator[Match]:
    rows = applied(torch.movedim, inputs[0], 1, -1)
    for match in norms.PATTERN.candidates(result, [rows], numbers):
        yield dataclasses.replace(match, finish=methodcaller("movedim", -1, 1))


_PATTERN = dataclasses.replace(
    norms.PATTERN,
    most_inputs=1,
    understands=functools.partial(norms.understands, dim=1),
    probes=_probes,
    candidates=_candidates,
)


def channel_norms(graph: Graph) -> Iterator[Match]:
    for found in matches(graph, _PATTERN) if any(map(_reduces_channels, graph.steps())) else ():
        is_centred = found.operator == "layer_norm"
        norm = image_plans.ChannelNorm(is_centred, eps=found.arguments[3 if is_centred else 2])
        yield from _with_what_follows(graph, found.arguments[0].args[0], norm, found.results[0])
    for step in (each for each in graph.steps() if each.operation == "normalize"):
        named: dict[str, Any] = {"p": 2, "dim": 1, "eps": 1e-12}
        named |= step.named("input", "p", "dim", "eps", "out")
        is_usual = len(named) == 4 and named["p"] == 2 and named["dim"] == 1
        if is_usual and type(named["eps"]) is float and named["eps"] >= 1e-15:
            norm = image_plans.ChannelNorm(is_centred=False, least_length=named["eps"])
            yield from _with_what_follows(graph, before_casts(named["input"]), norm, step)


def _with_what_follows(
    graph: Graph,
    x: Step,
    norm: image_plans.ChannelNorm,
    last: Step,
    weight: Step | None = None,
    bias: Step | None = None,
) -> Iterator[Match]:
    """The norm's matches with its casts, factors, bias and activation, from the largest."""
    for user in graph.users[last]:
        others = [each for each in user.args if each is not last]
        other = others[0] if len(others) == 1 and not user.kwargs else None
        number = other if type(other) in (int, float) else None
        is_parameter = isinstance(other, Step) and graph.origin(other).operation == "read"
        is_factor = user.operation == "mul" and not bias
        if (user.is_cast and user.args[0] is last) or (user.operation == "add" and number == 0):
            yield from _with_what_follows(graph, x, norm, user, weight, bias)
        elif is_factor and number is not None:
            scaled = norm._replace(factor=norm.factor * number)
            yield from _with_what_follows(graph, x, scaled, user, weight)
        elif is_factor and is_parameter and not weight:
            yield from _with_what_follows(graph, x, norm, user, other)
        elif user.operation == "add" and is_parameter and not bias:
            yield from _with_what_follows(graph, x, norm, user, weight, other)
    for result, activation in [*_activations_of(graph, last), (last, None)]:
        arguments = x, weight, bias, (*norm,), activation
        yield Match("channel_norm", arguments, (result,), planner=image_plans.plan_channel_norm)
