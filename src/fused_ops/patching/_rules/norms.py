"""RMS and layer norms over the last dimension, with their casts and parameters."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.probes import probe
from fused_ops.patching._fusing.recogniser import Pattern, Probes
from fused_ops.patching._rules.sizes import is_worth_a_node
from fused_ops.patching._tracing.steps import ARITHMETIC, REDUCTIONS, Step, before_casts


def understands(step: Step, dim: int = -1) -> bool:
    """The steps that probes can judge: each is smooth, and treats every row and feature alike."""
    if step.operation in REDUCTIONS:
        named = step.named("input", "dim")
        keywords = {"input", "dim", "keepdim", "keepdims", "unbiased", "correction"}
        return keywords.issuperset(named) and named.get("dim") in (dim, [dim], (dim,))
    return step.is_cast or (step.operation in ARITHMETIC and not step.kwargs)


def _is_plausible(steps: Sequence[Step], inputs: Sequence[Step]) -> bool:
    are_parameters = all(s.operation == "read" or torch.is_tensor(s.example) for s in inputs[1:])
    return are_parameters and any(step.operation in REDUCTIONS for step in steps)


@functools.cache
def _probes(count: int) -> list[Probes]:
    """Rows of two widths, from zero and far below any eps to far above."""
    sizes = [0.0, *(10.0**power for power in range(-40, 19, 2))]
    scales = torch.tensor(sizes, dtype=torch.float64, device="cpu")[:, None, None]
    rows = {width: scales * probe(len(sizes), 2, width, seed=0) for width in (5, 8)}
    return [[(x, *(probe(width, seed=i) for i in range(1, count))) for width, x in rows.items()]]


def _candidates(result: Step, inputs: Sequence[Step], numbers: Sequence[float]) -> Iterator[Match]:
    x, weight, bias = (*inputs, None, None)[:3]
    options = [0.0, *(number for number in numbers if abs(number) < 1e30)]
    for eps in (number for number in options if number >= 0):
        for offset in () if bias else options if weight else [0.0]:
            yield Match("rms_norm", (x, weight, eps, offset, None), (result,))
        yield Match("layer_norm", (x, weight, bias, eps), (result,))


PATTERN = Pattern("norm", 3, understands, _is_plausible, _probes, _candidates)


def terms_of(step: Step, operation: str) -> Sequence[Step]:
    """Both operands of a plain sum or product of two tensors. Else none."""
    is_plain = step.operation == operation and len(step.values()) == 2 == len(step.args)
    return step.args if is_plain and not step.kwargs else ()


def other_operand(step: Step, operation: str, known: Step) -> Step | None:
    others = [each for each in terms_of(step, operation) if each is not known]
    return others[0] if len(others) == 1 else None


def of_torch(graph: Graph) -> Iterator[Match]:
    """PyTorch's own functions.

    No method is rewritten for its layer norm alone, except for one of an image's channels:
    PyTorch's kernel is slow for such narrow rows.
    """
    for step in graph.steps():
        is_layer = step.operation == "layer_norm"
        if not is_layer and step.operation != "rms_norm":
            continue
        named = step.named("input", "normalized_shape", "weight", *["bias"] * is_layer, "eps")
        weight, bias = (before_casts(named.get(name)) for name in ("weight", "bias"))
        shape = named["normalized_shape"]
        eps: Any = named.get("eps", 1e-5 if is_layer else None)
        if type(eps) not in (int, float) or (type(shape) in (tuple, list) and len(shape) != 1):
            continue
        others = (bias, float(eps)) if is_layer else (float(eps), 0.0, None)
        for source in dict.fromkeys([graph.before_own_casts(named["input"]), named["input"]]):
            for result in graph.casts_of(step):
                is_bare = result is step and source is named["input"]
                is_own = not is_layer or source.operation == "permute"
                options: Any = {"is_own": is_own, "is_worthwhile": is_worth_a_node}
                arguments = source, weight, *others
                yield Match(step.operation, arguments, (result,), **options if is_bare else {})


def add_rms_norm(graph: Graph, norm: Match) -> Iterator[Match]:
    total, weight, eps, offset, _ = norm.arguments
    if terms := terms_of(total, "add"):
        yield Match("add_rms_norm", (*terms, weight, eps, offset), (*norm.results, total))


def add_layer_norm(graph: Graph, norm: Match) -> Iterator[Match]:
    total, *others = norm.arguments
    if terms := terms_of(total, "add"):
        arguments, results = (*terms, *others), (*norm.results, total)
        yield Match("add_layer_norm", arguments, results, is_worthwhile=norm.is_worthwhile)


def gated_rms_norm(graph: Graph, product: Match) -> Iterator[Match]:
    """`product` is a gate's, and not yet in the graph."""
    gate, value, activation, *clamp = product.arguments
    if clamp == [None, 0] and (norm := graph.match_for(value, "rms_norm")):
        x, weight, eps, offset, _ = norm.arguments
        arguments = x, graph.before_own_casts(gate), weight, eps, activation
        for result in graph.casts_of(product.results[0]) if offset == 0 else ():
            yield Match("gated_rms_norm", arguments, (result,))
