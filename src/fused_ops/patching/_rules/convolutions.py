"""Group norms, and the residual blocks that they form with convolutions.

A *chain* is one or more stages of `conv(activation(group_norm(x + addend)))`, and perhaps a
residual. No other code sees what lies between its ends, so the layout there is ours.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._rules.convolution_plans import plan_chain, plan_norm, plan_upsampled
from fused_ops.patching._rules.norms import other_operand, terms_of
from fused_ops.patching._tracing.steps import Step, steps_in

CHAIN = "convolutions"


def group_norm(norm: Step, activation: str | None, result: Step) -> Iterator[Match]:
    if norm.operation != "group_norm":
        return
    named: dict[str, Any] = {"weight": None, "bias": None, "eps": 1e-5}
    named |= norm.named("input", "num_groups", "weight", "bias", "eps")
    x, groups, weight, bias, eps = (
        named[n] for n in ("input", "num_groups", "weight", "bias", "eps")
    )
    if type(groups) is int and groups > 0 and type(eps) in (int, float) and 0 <= eps < 1e30:
        arguments = x, groups, weight, bias, float(eps), activation
        yield Match("group_norm", arguments, (result,), planner=plan_norm, is_own=True)


def parts_of_convolution(step: Step, is_grouped: bool = False) -> tuple[Any, ...]:
    """The input, the weight, the bias and the options of a 2-D one. Else nothing.

    It may have groups only with `is_grouped`, and then their number is the last option.
    """
    defaults = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    named = defaults | step.named("input", "weight", *defaults)
    if step.operation != "conv2d" or not (is_grouped or named["groups"] == 1):
        return ()
    options = named["stride"], named["padding"], named["dilation"], *[named["groups"]] * is_grouped
    return named["input"], named["weight"], named["bias"], options


def _chain(x: Step, stages: tuple[Any, ...], ending: Any, result: Step) -> Match:
    return Match(CHAIN, (x, stages, ending), (result,), planner=plan_chain, label="group_norm")


def stage(graph: Graph, norm: Match) -> Iterator[Match]:
    x, *options = norm.arguments
    for user in graph.users[norm.results[0]]:
        if (parts := parts_of_convolution(user)) and parts[0] in norm.results:
            yield _chain(x, ((None, tuple(options), parts[1:]),), None, user)


def joined_stages(graph: Graph, later: Match) -> Iterator[Match]:
    """What is added between two stages, such as a time embedding, goes into the second norm."""
    x, ((_, *first_stage), *stages), ending = later.arguments
    for source, addend in [(x, None), *itertools.permutations(terms_of(x, "add"), 2)]:
        if (earlier := graph.match_for(source, CHAIN)) and not earlier.arguments[2]:
            both = *earlier.arguments[1], (addend, *first_stage), *stages
            yield _chain(earlier.arguments[0], both, ending, later.results[0])


def residual(graph: Graph, chain: Match) -> Iterator[Match]:
    """It may have a convolution of its own, and the sum may be divided by a number."""
    (x, stages, ending), (result,) = chain.arguments, chain.results
    for total in () if ending else graph.users[result]:
        if not (other := other_operand(total, "add", result)):
            continue
        parts = parts_of_convolution(other)
        sources = [(parts[0], parts[1:])] if parts else []
        quotients = [
            (user, 1 / user.args[1])
            for user in graph.users[total]
            if user.operation == "truediv" and type(user.args[1]) in (int, float) and user.args[1]
        ]
        choices = itertools.product([*quotients, (total, 1.0)], [*sources, (other, None)])
        for (last, factor), (source, shortcut) in choices:
            yield _chain(x, stages, (source, shortcut, total.args[0] is not result, factor), last)


def upsampled(graph: Graph) -> Iterator[Match]:
    """A convolution of enlarged images, which are the largest tensors of a decoder."""
    for step in graph.steps():
        if (parts := parts_of_convolution(step)) and parts[0].operation == "interpolate":
            resizing = parts[0].named("input", "size", "scale_factor", "mode", "align_corners")
            arguments = resizing.pop("input"), resizing, parts[1:]
            if len(parts[0].args) <= 5 and not steps_in(resizing):
                yield Match("upsampled_convolution", arguments, (step,), planner=plan_upsampled)
