"""Gated blocks: `act(gate) * (value + offset)`, and as many steps around it as can be taken."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.formulas import ACTIVATIONS
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.recogniser import Pattern, Probes
from fused_ops.patching._rules.gate_plans import planner
from fused_ops.patching._rules.halving import find_halving
from fused_ops.patching._tracing.steps import ADAPTED, CLAMPS, CURVES, Form, Step

# Each is elementwise, continuous and without state. So values on a grid tell all about a formula
# made of them, but for its derivative at a kink.
_POINTWISE = {*CLAMPS, *CURVES, "add", "sub", "mul", "neg", "div", "truediv", "pow", "square"}
_KEYWORDS = {"input", "other", "alpha", "exponent", "min", "max", "approximate"}


def _understands(step: Step) -> bool:
    is_plain = _KEYWORDS.issuperset(step.kwargs) and step.operands() == step.values()
    return is_plain and step.operation in _POINTWISE


def _is_plausible(steps: Sequence[Step], inputs: Sequence[Step]) -> bool:
    bends = any(step.operation in CLAMPS | CURVES for step in steps)
    return bends and len(inputs) == 2 and steps[-1].is_product


@functools.cache
def _probes(count: int) -> list[Probes]:
    """A grid that is dense where activations bend, and reaches far enough to show any clamp."""
    far = [10 ** (power / 2) for power in range(-8, 78, 3)]
    axes = [
        torch.tensor([*half, *(-x for x in half)], dtype=torch.float64, device="cpu")
        for half in ([0, *(i / 7.3 for i in range(1, 100)), *far], [0, 0.3, 1.7, 9, *far[::4]])
    ]
    gates, values = torch.meshgrid(*axes, indexing="ij")
    return [[(gates.clone().requires_grad_(), values.clone())]]


def _agree(actual: Tensor, expected: Tensor, gates: Tensor, values: Tensor) -> bool:
    """The tolerance admits constants of eight digits. `clamp(min=0)` is no ReLU at its kink."""
    tolerance = 1e-7 * (expected.abs() + values.abs() + 1)
    if not ((actual - expected).abs() <= tolerance).all():
        return False
    slopes = (torch.autograd.grad(y[0, 1], gates, retain_graph=True)[0] for y in (actual, expected))
    return math.isclose(*(slope[0, 1].item() for slope in slopes), abs_tol=1e-6)


def _candidates(result: Step, inputs: Sequence[Step], numbers: Sequence[float]) -> Iterator[Match]:
    finite = [number for number in numbers if math.isfinite(number)]
    limits = [None, *(number for number in finite if number > 0)]
    offsets = [0.0, *(sign * number for number in finite for sign in (1, -1))]
    for offset, limit, activation in itertools.product(offsets, limits, ACTIVATIONS):
        yield Match("act_mul", (*inputs, activation, limit, offset), (result,), planner=planner)


PATTERN = Pattern("gate", 2, _understands, _is_plausible, _probes, _candidates, _agree)


def _is_projected(step: Step) -> bool:
    """Whether it may come from a layer or a packed tensor, with more than one feature."""
    if step.form == Form.CHILD or step.operation in ("linear", ADAPTED):
        layers = step.args[:1] if step.form == Form.CHILD else step.callers[-1:]
        return all(vars(layer.example).get("out_features") != 1 for layer in layers)
    is_source = step.operation in ("variable", "chunk", "split")
    return is_source or any(map(_is_projected, step.values()))


def is_gated_block(product: Match) -> bool:
    """Excludes a mask or a scale, whose shapes would rarely suit the operator."""
    inputs = product.arguments[:2]
    return bool(find_halving(*inputs)) or all(map(_is_projected, inputs))


def linear_parts(step: Step) -> tuple[Any, Any, Any] | None:
    """The input, the weight and the bias of a linear layer."""
    named = step.named("input", "weight", "bias")
    is_linear = step.operation == "linear"
    return (named["input"], named["weight"], named.get("bias")) if is_linear else None


def output_layers(graph: Graph, product: Match) -> Iterator[tuple[Step, Any, Any]]:
    for user in graph.users[product.results[0]]:
        if (layer := linear_parts(user)) and layer[0] in product.results:
            yield user, *layer[1:]


def glu(graph: Graph, product: Match) -> Iterator[Match]:
    gate, value, activation, *clamp = product.arguments
    if halving := find_halving(gate, value):
        arguments = halving.packed, activation, halving.dim, halving.gate, *clamp
        yield Match("glu", arguments, product.results, planner=planner, sizes=halving.sizes)


def linear_act_mul(graph: Graph, product: Match) -> Iterator[Match]:
    gate, value, activation, *clamp = product.arguments
    first, second = linear_parts(gate), linear_parts(value)
    if first and second and first[0] is second[0] and clamp == [None, 0]:
        arguments = first[0], first[1], second[1], first[2], second[2], activation
        yield Match("linear_act_mul", arguments, product.results, planner=planner)


def linear_glu(graph: Graph, product: Match) -> Iterator[Match]:
    packed, activation, dim, gate, *clamp = product.arguments
    if (layer := linear_parts(packed)) and dim == -1 and clamp == [None, 0]:
        arguments = *layer, activation, gate
        yield Match("linear_glu", arguments, product.results, planner=planner, sizes=product.sizes)


def gated_mlp(graph: Graph, product: Match) -> Iterator[Match]:
    x, gate_weight, value_weight, *biases, activation = product.arguments
    for result, weight, bias in output_layers(graph, product):
        arguments = x, gate_weight, value_weight, weight, activation, *biases, bias
        yield Match("gated_mlp", arguments, (result,), planner=planner)


def packed_gated_mlp(graph: Graph, product: Match) -> Iterator[Match]:
    """It does not keep the product for the backward, but costs the host more than `linear_glu`."""
    *layer, activation, gate = product.arguments
    for result, *output in output_layers(graph, product) if gate != "even" else ():
        for module in result.callers[-1:]:
            # The grad mode would not do: it differs between torch.jit.trace and its check.
            arguments = *layer, activation, gate, *output, module
            label = "linear_glu, gated_mlp in training"
            yield Match("packed_mlp", arguments, (result,), None, planner, product.sizes, label)
