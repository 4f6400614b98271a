"""`F.cross_entropy` of logits, and of the linear layer that makes them."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.autocast import narrowed_dtype
from fused_ops._dispatch.operator import Call
from fused_ops._runtime.overrides import runs_eagerly
from fused_ops._runtime.torch_private import count_dispatch_modes, in_func_transform
from fused_ops.patching._fusing.formula import formula_of, through, upstream
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Fused, Match, Plan
from fused_ops.patching._fusing.probes import PROBE_ERRORS
from fused_ops.patching._integrations.head_layers import NOT_PLAIN, inside_hooks, layers_of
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
    """Tries the earliest form of the logits first.

    The graph refuses a match if the model keeps a later form.
    """
    for loss in [n for n in graph.nodes if isinstance(n, Step) and n.operation == "cross_entropy"]:
        chain = _chain(loss, [*heads.MOVES])
        for end in range(len(chain), 0, -1):
            if loss in graph.nodes:
                yield _match("cross_entropy", loss, chain[:end])


def linear_cross_entropy(graph: Graph, kept: Match) -> Iterator[Match]:
    """Its further results are the logits, as None. Later code must do no more than return them."""
    chain = _chain(kept.results[0], [*heads.MOVES, *heads.ELEMENTWISE])
    if chain[-1].operation in ("linear", "head"):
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

    def with_followers(followers: Mapping[str, Any]) -> Any:
        def change(step: Step) -> Step:
            follower = step in chain and followers.get(step.operation)
            return through(step, follower) if follower else step

        return formula_of(fused.inputs, chain[0], change).function

    follow = with_followers(heads.FOLLOWERS)
    try_out = with_followers({**heads.FOLLOWERS, "head": heads.head_before_hooks})
    dropped = (None,) * (len(fused.match.results) - 1)
    keeps = fused.match.operator == "cross_entropy"
    is_exposed = fused.inputs[0] in fused.exposed or not keeps

    def run(first: Any, *others: Any) -> Any:
        loss = follow(heads.Head.of_logits(first) if keeps else first, *others).compute(is_exposed)
        return (loss, *dropped) if dropped else loss

    if chain[-1].operation == "head":
        positions = [*map(fused.inputs.index, chain[-1].args)]
        as_written = with_followers({"head": lambda _, head, x: layers_of(head)[-1].forward(x)})
        run = functools.partial(_run_in_head, follow, as_written, positions, dropped)

    def choose(first: Any, *others: Any) -> Call | None:
        if not runs_eagerly() or count_dispatch_modes() or in_func_transform():
            return None
        try:
            with torch.no_grad():
                try_out(heads.Head.of_logits(first) if keeps else first, *others)
        except PROBE_ERRORS:
            return None
        return run

    return Plan(choose, fused.inputs, fused.inputs)


def _run_in_head(
    follow: Call, as_written: Call, positions: Sequence[int], dropped: Sequence[None], *inputs: Any
) -> Any:
    """The head's hooks get the loss in place of the logits. `positions` are of the head and x."""
    head, x = (inputs[position] for position in positions)
    wider: list[Tensor] = []

    def loss_of(x: Tensor) -> Tensor:
        given = *inputs[: positions[1]], x, *inputs[positions[1] + 1 :]
        try:
            described = follow(*given)
        except PROBE_ERRORS:  # The gathered weights are of a kind that nobody could foresee.
            warnings.warn(f"fused_ops.patch: the logits are built, since {NOT_PLAIN}", stacklevel=1)
            loss = as_written(*given)
        else:
            loss = described.compute(is_exposed=True)
        # A hook may cast its module's result, which must not narrow a loss that the model widened.
        wider.extend([loss] if loss.dtype != narrowed_dtype(x) else [])
        return loss  # type: ignore[no-any-return]

    loss = inside_hooks(layers_of(head), loss_of, x)
    return wider[0] if wider else loss, *dropped
