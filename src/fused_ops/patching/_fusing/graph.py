"""The steps of a trace in their order, some of which are replaced by fused nodes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from fused_ops.patching._fusing.formula import upstream
from fused_ops.patching._fusing.match import Fused, Match, Node, results_of
from fused_ops.patching._tracing.steps import (
    ADAPTED,
    ALLOCATING,
    CASTS,
    DROPPED,
    PURE,
    VIEWS,
    Form,
    Step,
    substituted,
)


def measures_for(steps: Collection[Step], stops: Collection[Step] = ()) -> list[Step]:
    """The steps that work out the sizes and dtypes which these use."""

    def measures(step: Step) -> list[Step]:
        return [each for each in step.operands() if each.is_measure]

    return upstream((each for step in steps for each in measures(step)), stops, measures)


def adapted_calls(nodes: Sequence[Node], *others: str) -> list[Step]:
    """In the order in which they run, along with the steps of those other operations."""
    parts = (adapted_calls(n.fallback, *others) if isinstance(n, Fused) else [n] for n in nodes)
    return [step for part in parts for step in part if step.operation in (ADAPTED, *others)]


def _may_alias(step: Step) -> bool:
    is_passing = step.operation in PURE and step.operation not in ALLOCATING
    return (is_passing or step.operation in ("snapshot", DROPPED)) and not step.is_measure


class Graph:
    def __init__(
        self, steps: Sequence[Step], live: Collection[Step], exposed: Collection[Step]
    ) -> None:
        """Later code reads the `live` steps, and may write to or pass on the `exposed` ones."""
        self.live, self._exposed = live, exposed
        self.users: dict[Step, list[Step]] = defaultdict(list)
        self.nodes: list[Node] = []
        for step in reversed(steps):
            is_idle = step.operation in ("load", "constant") or step.is_measure
            if step in live or self.users[step] or not is_idle or step.operation == "unpacked":
                self.nodes.append(step)
                for operand in step.operands():
                    self.users[operand].append(step)
        self.nodes.reverse()

    @property
    def fusions(self) -> list[Fused]:
        return [node for node in self.nodes if isinstance(node, Fused)]

    def steps(self) -> list[Step]:
        """The steps that no fusion has taken, starting with the last."""
        return [node for node in reversed(self.nodes) if isinstance(node, Step)]

    def casts_of(self, step: Step) -> list[Step]:
        """The casts that follow each other from a step, from the last, and then that step."""
        casts = (user for user in self.users[step] if user.is_cast and user.args[0] is step)
        return [*(each for cast in casts for each in self.casts_of(cast)), step]

    def before_own_casts(self, step: Step) -> Step:
        """Goes back through the casts that only one step uses."""
        while step.is_cast and step not in self.live:
            if sum(step in user.values() for user in self.users[step]) > 1 or self.escapes(step):
                break
            step = step.args[0]
        return step

    def users_after_casts(self, step: Step) -> list[tuple[Step, Step]]:
        """The step or one of its casts, with each user of that."""
        return [(each, user) for each in self.casts_of(step) for user in self.users[each]]

    def match_for(self, step: Any, operator: str) -> Match | None:
        """The match of the fused node that gives this step, if that node runs the operator."""
        matches = (node.match for node in self.fusions if node.match.operator == operator)
        return next((match for match in matches if step in match.results), None)

    def escapes(self, step: Step) -> bool:
        """Whether code that we cannot see gets the tensor, or a view of it."""
        return step in self._exposed or any(
            user.form in (Form.CHILD, Form.OPAQUE)
            or (_may_alias(user) and step in user.values() and self.escapes(user))
            for user in self.users[step]
        )

    def origin(self, step: Step) -> Step:
        """The step whose memory this one may share."""
        while _may_alias(step) and step.values():
            step = step.values()[0]
        return step

    def is_private(self, step: Step) -> bool:
        origin = self.origin(step)
        return origin.operation in ALLOCATING and not self.escapes(origin)

    def fuse(self, kind: str, match: Match, snapshot: Callable[..., Any] | None = None) -> bool:
        """Replaces the match's steps by one node, unless other code could tell the difference.

        With `snapshot(tensor, child)`, which protects a tensor, steps may move past a child's call.
        """
        ends = match.ends
        values = upstream(match.results, ends, Step.values)
        covered = {*values, *measures_for(values, ends)}
        nodes = [node for node in self.nodes if not covered.isdisjoint(results_of(node))]
        stretches = {step.stretch[: 1 if snapshot else 2] for step in values}
        are_whole = all(covered.issuperset(results_of(node)) for node in nodes)
        if len(stretches) > 1 or not are_whole or any(s.operation not in PURE for s in values):
            return False

        # A view or a cast that other steps use too is computed for them as before.
        used = {each for node in self.nodes if node not in nodes for each in node.operands()}
        shared = covered & {*used, *self.live, *ends} - {*match.results}
        kept = upstream(shared, match.results, lambda s: [o for o in s.operands() if o in covered])
        for step in kept:
            is_cheap = step.operation in VIEWS | CASTS and not self.escapes(step)
            if step not in self.nodes or not (is_cheap or step.is_measure):
                return False

        # The new node takes the last one's place, so the users of its other results must follow.
        last = self.nodes.index(nodes[-1])
        before, after, delayed = list[Node](), list[Node](), set(match.results)
        for node in self.nodes[:last]:
            if node not in nodes or node in kept:
                is_delayed = not delayed.isdisjoint(node.operands())
                (after if is_delayed else before).append(node)
                delayed.update(results_of(node) if is_delayed else ())
        orders = [*before, *nodes, *after], self.nodes[: last + 1]
        if adapted_calls(orders[0], DROPPED) != adapted_calls(orders[1], DROPPED):
            return False
        steps = upstream(match.results, (), lambda s: [o for o in s.operands() if o in covered])
        # Of the steps in a fused node, only the results have a value.
        computed = {step for node in self.nodes for step in results_of(node)}
        hidden = {step for node in self.fusions for step in node.steps} - computed
        if not (delayed | hidden).isdisjoint(_inputs(match, steps)):
            return False
        if snapshot:
            protected = self._protect(match, values, before, snapshot)
            if protected is None:
                return False
            match = protected

        inputs = _inputs(match, steps)
        exposed = [step for step in (*inputs, *match.results) if not self.is_private(step)]
        fallback = [node for node in nodes if node not in before]
        fused = Fused(kind, match, steps, inputs, exposed, fallback)
        self.nodes = [*before, fused, *after, *self.nodes[last + 1 :]]
        return True

    def _protect(
        self, match: Match, steps: list[Step], before: list[Node], snapshot: Callable[..., Any]
    ) -> Match | None:
        """Protects the inputs, since a child may write to a tensor that the steps would have read
        by then.
        """
        final = match.results[0].stretch
        calls = [node for node in before if isinstance(node, Step) and node.form == Form.CHILD]
        readers = {end: [step for step in steps if end in step.operands()] for end in match.ends}
        if any(len({step.stretch for step in each}) > 1 for each in readers.values()):
            return None
        for tensor, users in readers.items():
            for call in (each for each in calls if users[0].stretch <= each.stretch < final):
                copy = replace(call, operation="snapshot", form=Form.FUNCTION)
                copy.target, copy.args = snapshot, (tensor, call.args[0])
                before.insert(before.index(call), copy)
                for step in users:
                    step.args, step.kwargs = substituted((step.args, step.kwargs), tensor, copy)
                arguments = substituted(match.arguments, tensor, copy)
                match, tensor = replace(match, arguments=arguments), copy
        return match


def _inputs(match: Match, steps: Sequence[Step]) -> list[Step]:
    others = (each for step in steps for each in step.operands() if each not in steps)
    return list(dict.fromkeys([*match.ends, *others]))
