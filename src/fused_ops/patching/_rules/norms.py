"""RMS and layer norms over the last dimension, with their casts and parameters.

PyTorch's own modules stay. They are one call with a C++ backward, so a model that waits for
the host would lose more than our kernels gain.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.probes import probe
from fused_ops.patching._fusing.recogniser import Pattern, Probes
from fused_ops.patching._tracing.steps import ARITHMETIC, REDUCTIONS, Step


def _understands(step: Step) -> bool:
    """Each is smooth, and treats every row and feature alike."""
    if step.operation in REDUCTIONS:
        named = step.named("input", "dim")
        keywords = {"input", "dim", "keepdim", "keepdims", "unbiased", "correction"}
        return keywords.issuperset(named) and named.get("dim") in (-1, [-1], (-1,))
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


PATTERN = Pattern("norm", 3, _understands, _is_plausible, _probes, _candidates)


def add_rms_norm(graph: Graph, norm: Match) -> Iterator[Match]:
    total, weight, eps, offset, _ = norm.arguments
    if total.operation == "add" and len(total.values()) == 2 and not total.kwargs:
        yield Match("add_rms_norm", (*total.args, weight, eps, offset), (*norm.results, total))
