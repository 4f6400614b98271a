"""`F.cross_entropy` of logits, and of the linear layer that makes them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fused_ops._dispatch.operator import Call
from fused_ops._runtime.overrides import runs_eagerly
from fused_ops._runtime.torch_private import count_dispatch_modes, in_func_transform
from fused_ops.patching._fusing.formula import formula_of, through, upstream
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Fused, Match, Plan
from fused_ops.patching._fusing.probes import PROBE_ERRORS
from fused_ops.patching._rules import heads
from fused_ops.patching._tracing.steps import Form, Step


def _logits_of(step: Step) -> Step | None:
    """The operand that leads back to the head. Of a sum, that is the one which is not stored."""
    if step.operation == "cross_entropy":
        return step.named(*heads.CROSS_ENTROPY)["input"]  # type: ignore[no-any-return]
    values = step.values()
    values = [each for each in values if not _is_stored(each)] if len(values) > 1 else values
    return values[0] if len(values) == 1 else None


def _is_stored(step: Step) -> bool:
    return step.operation == "read" or (step.operation == "to" and _is_stored(step.args[0]))


def _chain(loss: Step, operations: Sequence[str]) -> list[Step]:
    """The steps with these operations that lead to the loss, last first, and the one before."""
    chain = [_logits_of(loss)]
    while chain[-1] and chain[-1].operation in operations:
        chain.append(_logits_of(chain[-1]))
    return [step for step in chain if step]


def _match(operator: str, loss: Step, chain: Sequence[Step], dropped: Sequence[Step] = ()) -> Match:
    """It also covers the steps that only ask the logits for their shape or device."""
    first, inside = chain[-1], {loss, *chain}
    for step in upstream([loss], [first]):
        inside.update([step] if inside.intersection(step.operands()) else [])
    starts = [] if operator == "linear_cross_entropy" else [first]
    steps = upstream([loss], starts, lambda step: [s for s in step.operands() if s in inside])
    ends = {each: None for step in steps for each in step.operands() if each not in steps}
    planner = functools.partial(_planner, [loss, *(step for step in chain if step not in starts)])
    return Match(operator, (*starts, *ends), (loss, *dropped), planner=planner)


def cross_entropy(graph: Graph) -> Iterator[Match]:
    """From the earliest logits. The graph refuses those whose later forms the model keeps."""
    for loss in [n for n in graph.nodes if isinstance(n, Step) and n.operation == "cross_entropy"]:
        chain = _chain(loss, [*heads.MOVES])
        for end in range(len(chain), 0, -1):
            if loss in graph.nodes:
                yield _match("cross_entropy", loss, chain[:end])


def linear_cross_entropy(graph: Graph, kept: Match) -> Iterator[Match]:
    """Its further results are the logits, as None. Later code must do no more than return them."""
    chain = _chain(kept.results[0], [*heads.MOVES, *heads.ELEMENTWISE])
    if chain[-1].operation == "linear":
        handed_on = [s for s in chain if Form.OPAQUE in (user.form for user in graph.users[s])]
        outlive = [step for step in chain if step in graph.live or step in handed_on]
        dropped = list(dict.fromkeys([chain[-1], *outlive]))
        match = _match("linear_cross_entropy", kept.results[0], chain, dropped)
        covered = upstream(match.results, match.ends)
        users = (user for step in dropped for user in graph.users[step])
        if all(user in covered or user.form == Form.OPAQUE for user in users):
            yield match


def _planner(chain: Sequence[Step], fused: Fused) -> Plan:
    """The steps run on a `Head`, which computes nothing until it is asked for the loss."""

    def on_head(step: Step) -> Step:
        return through(step, heads.FOLLOWERS[step.operation]) if step in chain else step

    follow = formula_of(fused.inputs, chain[0], on_head).function
    dropped = (None,) * (len(fused.match.results) - 1)
    keeps = fused.match.operator == "cross_entropy"
    is_exposed = fused.inputs[0] in fused.exposed or not keeps

    def describe(first: Any, *others: Any) -> Any:
        return follow(heads.Head.of_logits(first) if keeps else first, *others)

    def run(*inputs: Any) -> Any:
        loss = describe(*inputs).compute(is_exposed)
        return (loss, *dropped) if dropped else loss

    def choose(*inputs: Any) -> Call | None:
        if not runs_eagerly() or count_dispatch_modes() or in_func_transform():
            return None
        try:
            with torch.no_grad():
                describe(*inputs)
        except PROBE_ERRORS:
            return None
        return run

    return Plan(choose, fused.inputs, fused.inputs)
