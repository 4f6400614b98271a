"""Rotary embeddings: `x * cos + turn(x) * sin`, however the pairs are taken apart and joined."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.operator import map_results
from fused_ops.patching._fusing.formula import after_moves, applied
from fused_ops.patching._fusing.graph import Graph, measures_for
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.probes import probe
from fused_ops.patching._fusing.recogniser import Pattern, Probes
from fused_ops.patching._tracing.steps import (
    COMPLEX_VIEWS,
    JOINS,
    RESHAPES,
    SMALL,
    Step,
    leaves,
    steps_in,
)
from fused_ops.rotations import PAIRS

_MOVES = {*JOINS, *RESHAPES, *COMPLEX_VIEWS, "getitem", "unpacked", "add", "sub", "mul", "neg"}


def _understands(step: Step) -> bool:
    """The steps that probes can judge: each only moves, adds or multiplies.

    A large number is refused, since it may be a bound beyond the probes.
    """
    constants = (leaf for leaf in leaves((step.args, step.kwargs)) if not isinstance(leaf, Step))
    are_small = all(c in (None, ...) or (type(c) is int and abs(c) <= SMALL) for c in constants)
    return step.is_cast or (step.operation in _MOVES and are_small)


def _is_plausible(steps: Sequence[Step], inputs: Sequence[Step]) -> bool:
    """The tables are factors and nothing else, and each product has one of them."""
    tables = inputs[1:]
    for step in steps:
        if sum(each in tables for each in step.values()) != step.is_product:
            return False
    # A slice whose size comes from a table would take all features of the probes.
    sizes = measures_for([step for step in steps if not step.is_cast])
    if not {inputs[0], *steps, *sizes}.issuperset(o for size in sizes for o in size.operands()):
        return False
    joins = {2: COMPLEX_VIEWS, 3: JOINS}.get(len(inputs), ())
    return any(step.operation in joins for step in steps)


@functools.cache
def _probes(count: int) -> list[Probes]:
    """With tables that broadcast and that do not. Code may suit only one number of dimensions."""

    def inputs(rank: int, per_entry: int) -> Iterator[Sequence[Tensor]]:
        leading, dtype = (7, 5, 3, 6)[: rank - 1], torch.float64 if count == 3 else torch.complex128
        for features, of_tables in ((6, leading), (8, ()), (22, leading[1:])):
            tables = probe(count - 1, *of_tables, features // per_entry, seed=1, dtype=dtype)
            yield probe(*leading, features, seed=0), *tables

    return [[*inputs(*sizes)] for sizes in itertools.product((4, 3, 2, 5), (1, 2))]


def _evens_first(results: Any) -> Any:
    return map_results(lambda x: torch.cat((x[..., 0::2], x[..., 1::2]), -1), results)


def _candidates(result: Step, inputs: Sequence[Step], numbers: Sequence[float]) -> Iterator[Match]:
    if len(inputs) == 2:
        parts = (applied(part, inputs[1]) for part in (torch.real, torch.imag))
        yield Match("rotary", (inputs[0], *parts, "adjacent", None), (result,))
        return
    x, cos, sin = inputs
    for signed, pairs in itertools.product((sin, applied(operator.neg, sin)), PAIRS):
        yield Match("rotary", (x, cos, signed, pairs, None), (result,))
    yield Match("rotary", (x, cos, sin, "adjacent", None), (result,), _evens_first)


PATTERN = Pattern("rotary", 3, _understands, _is_plausible, _probes, _candidates)


def _features_of(step: Step) -> slice | None:
    """The slice in `x[..., slice]`, if its bounds are constants or sizes."""
    index = step.args[1] if step.operation == "getitem" else None
    if type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice:
        return index[1] if all(each.is_measure for each in steps_in(index)) else None
    return None


def _width(x: Tensor, end: int) -> int:
    return len(range(x.shape[-1])[:end])


def partial_rotary(graph: Graph, rotation: Match) -> Iterator[Match]:
    """`cat([rotary(x[..., :n]), x[..., n:]], -1)`."""
    part, *others, _ = rotation.arguments
    for join in graph.users[rotation.results[0]]:
        turned, rest = join.values() if len(join.values()) == 2 else (part, part)
        ends = _features_of(part), _features_of(rest)
        is_join = join.operation in ("cat", "concat") and turned in rotation.results
        if is_join and ends[0] and ends[1] and rest.args[0] is part.args[0] and not rotation.finish:
            x, end = part.args[0], ends[0].stop
            if ends == (slice(None, end), slice(end, None)):
                yield Match("rotary", (x, *others, applied(_width, x, end)), (join,))


def rms_rotary(graph: Graph, rotation: Match) -> Iterator[Match]:
    """Attention layers transpose between the two, which may as well come first."""
    x, cos, sin, pairs, width = rotation.arguments
    moves: list[Step] = []
    while x.operation in ("transpose", "permute") and x.operands() == [*x.args[:1]]:
        moves, x = [*moves, x], x.args[0]
    if norm := graph.match_for(x, "rms_norm"):
        x, weight, eps, offset, _ = norm.arguments
        width = width and applied(_width, x, width.args[1])
        arguments = after_moves(moves, x), weight, cos, sin, eps, offset, pairs, width
        yield Match("rms_rotary", arguments, rotation.results, rotation.finish)


def _key(argument: Any) -> Any:
    """Equal for arguments that are computed alike. The rehearsal tells widths apart."""
    is_new = isinstance(argument, Step) and argument.operation == "new"
    return (argument.target, argument.args[-1]) if is_new else argument


def rotary_qk(graph: Graph, first: Match) -> Iterator[Match]:
    q, *others = first.arguments
    for second in (node.match for node in graph.fusions if node.match.operator == "rotary"):
        k, *its_others = second.arguments
        is_alike = [*map(_key, others), first.finish] == [*map(_key, its_others), second.finish]
        if second is not first and is_alike:
            yield Match("rotary_qk", (q, k, *others), first.results + second.results, first.finish)
