"""Finds an operator among steps by what they compute. Names play no part."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused_ops._dispatch.operator import OPERATORS
from fused_ops.patching._fusing.formula import Formula, formula_of, upstream, without_casts
from fused_ops.patching._fusing.graph import Graph, measures_for
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._fusing.probes import PROBE_ERRORS, agree
from fused_ops.patching._tracing.steps import Form, Step, leaves

Probes = Sequence[Sequence[Tensor]]
"""Several sets of inputs, all of which must give the operator's result."""


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: str
    most_inputs: int
    understands: Callable[[Step], bool]
    """Whether the probes tell all about a formula that has such a step."""
    is_plausible: Callable[[Sequence[Step], Sequence[Step]], bool]
    """A quick look at the steps and the inputs, which spares most formulas the probes."""
    probes: Callable[[int], Iterable[Probes]]
    """Makes the probes for a number of inputs. It is enough that one of these sets agrees."""
    candidates: Callable[[Step, Sequence[Step], Sequence[float]], Iterable[Match]]
    """The operator's calls to try, given a result, its inputs, and the numbers in the code."""
    agree: Callable[..., bool] = agree
    """Compares the code's result with the operator's. It also gets the inputs."""


def matches(graph: Graph, pattern: Pattern) -> Iterator[Match]:
    """Yields the pattern's matches, later steps and larger matches first.

    The caller may fuse meanwhile.
    """
    for last in reversed(list(graph.nodes)):
        if not (isinstance(last, Step) and _is_understood(graph, pattern, last)):
            continue
        covers = [(upstream([last], cut, Step.values), cut) for cut in _cuts(graph, pattern, last)]
        for steps, cut in sorted(covers, key=lambda cover: -len(cover[0])):
            inputs = {each: None for step in steps for each in step.values() if each in cut}
            for order in itertools.permutations(inputs):
                is_open = last in graph.nodes and len(order) == len(cut)
                if is_open and pattern.is_plausible(steps, order):
                    yield from _identified(pattern, steps, order)


def _is_understood(graph: Graph, pattern: Pattern, step: Step) -> bool:
    if step.is_measure or not pattern.understands(step) or step not in graph.nodes:
        return False
    others = [each for each in step.operands() if not each.is_measure]
    has_only_tensors = step.operation in ("type_as", "interleaved") or others == step.values()
    return has_only_tensors and all(m.stretch[0] == step.stretch[0] for m in measures_for([step]))


def _cuts(graph: Graph, pattern: Pattern, last: Step) -> list[frozenset[Step]]:
    """Each small set of steps from which understood steps compute the last one."""

    def inside(step: Step) -> list[Step]:
        return step.values() if _is_understood(graph, pattern, step) else []

    cuts: dict[Step, list[frozenset[Step]]] = {}
    for step in upstream([last], (), inside):
        choices = [cuts[each] for each in dict.fromkeys(inside(step))]
        unions = (frozenset[Step]().union(*parts) for parts in itertools.product(*choices))
        small = (cut for cut in unions if 0 < len(cut) <= pattern.most_inputs)
        cuts[step] = [frozenset([step]), *dict.fromkeys(small)]
    return cuts[last][1:]


def _identified(pattern: Pattern, steps: Sequence[Step], inputs: Sequence[Step]) -> list[Match]:
    covered = {*steps, *measures_for(steps), *inputs}
    measured = {each: None for step in covered - {*inputs} for each in step.operands()}
    others = [step for step in measured if step not in covered]
    constants = leaves([(step.args, step.kwargs) for step in steps])
    numbers = tuple(sorted({float(each) for each in constants if type(each) in (int, float)}))
    formula = formula_of([*inputs, *others], steps[-1], without_casts)
    index = _index_of_candidate(pattern, formula, len(inputs), len(others), numbers)
    return [] if index is None else [[*pattern.candidates(steps[-1], inputs, numbers)][index]]


@functools.lru_cache(maxsize=4096)
def _index_of_candidate(
    pattern: Pattern, formula: Formula, count: int, others: int, numbers: tuple[float, ...]
) -> int | None:
    """Finds the candidate that agrees, in float64. The `others` only give a size or a dtype."""
    last, *inputs = (Step("argument", Form.VARIABLE) for _ in range(1 + count))
    for probes in pattern.probes(count):
        results = [_attempt(formula, *each, *[each[0]] * others) for each in probes]
        if not all(isinstance(result, Tensor) for result in results):
            continue
        for index, match in enumerate(pattern.candidates(last, inputs, numbers)):
            ours, reference = match.formula(inputs), OPERATORS[match.operator].checked_reference
            if all(
                (expected := _attempt(ours, reference, *tensors)) is not None
                and pattern.agree(result, expected, *tensors)
                for result, tensors in zip(results, probes, strict=True)
            ):
                return index
    return None


def _attempt(formula: Formula, *args: Any) -> Any:
    try:
        return formula.function(*args)
    except PROBE_ERRORS:
        return None
