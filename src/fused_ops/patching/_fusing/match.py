"""What a rule finds, and what takes the place of the steps that it covers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fused_ops.patching._fusing.formula import Formula, applied, formula_of, upstream
from fused_ops.patching._tracing.steps import Form, Step, steps_in
from fused_ops.patching._tracing.trace import is_sequential


class Plan(NamedTuple):
    """How a fused node runs.

    It is written as `if run := choose(*checked): results = run(*passed)`.
    """

    choose: Callable[..., Callable[..., Any] | None]
    """Decides for one call.

    A checkpoint keeps its answer for the recomputation, so that must hold no tensor.
    """
    checked: Sequence[Any]
    passed: Sequence[Any]


@dataclass(frozen=True)
class Match:
    """Says that `operator(*arguments)` gives the `results`. It covers all steps in between."""

    operator: str
    arguments: tuple[Any, ...]
    """Constants, steps of the trace, and new steps on those."""
    results: tuple[Step, ...]
    finish: Callable[[Any], Any] | None = None
    """What is still to be done to the operator's results."""
    planner: Callable[["Fused"], Plan] | None = None
    """Makes the node's plan. By default, a rehearsal on small tensors checks each kind of call."""
    sizes: tuple[Any, ...] = ()
    """What the planner must check besides the arguments."""
    label: str = ""
    """The name in the report, if that is not the operator's name."""
    is_own: bool | None = None
    """Whether it alone is a reason to rewrite a method. By default, see `Fused.is_own`."""
    is_worthwhile: Callable[..., bool] | None = None
    """Whether fusing a rehearsed call saves time.

    It gets the inputs, once for each kind of call.
    """

    @property
    def ends(self) -> list[Step]:
        """The steps of the trace from which the arguments come."""

        def is_inside(step: Step) -> bool:  # A rehearsal works out sizes from its own tensors.
            return step.operation == "new" or (step.is_measure and not self.planner)

        given = steps_in((self.arguments, self.sizes))
        steps = upstream(given, (), lambda step: step.operands() if is_inside(step) else [])
        return [step for step in steps if not is_inside(step)]

    def formula(self, inputs: Sequence[Step]) -> Formula:
        """Of a function that stands for the operator, and then of the inputs."""
        operator = Step("argument", Form.VARIABLE, "operator")
        call = Step("new", Form.CHILD, None, (operator, *self.arguments))
        return formula_of([operator, *inputs], applied(self.finish, call) if self.finish else call)


@dataclass(eq=False)
class Fused:
    """A node of the graph. Later steps go on using the steps in its `match.results`."""

    kind: str
    match: Match
    steps: list[Step]
    """All the steps that the node covers."""
    inputs: list[Step]
    """The steps outside the node that those use."""
    exposed: list[Step]
    """The inputs and results to whose memory other code may write."""
    fallback: list["Node"]
    """What runs if the plan declines a call."""

    @property
    def result(self) -> Any:
        """The results as an operator returns them: one alone, or several in a tuple."""
        return self.match.results if len(self.match.results) > 1 else self.match.results[0]

    @property
    def is_own(self) -> bool:
        """Whether it belongs to the traced method, and does not lie inside one call of a child."""
        if self.match.is_own is not None:
            # A Sequential gets no patch of its own, so its layers count as its parent's.
            owners = [each for each in self.callers if not is_sequential(each.example)]
            return self.match.is_own and len(owners) <= 1
        calls = {(step.instruction, *step.callers[:1]) for step in self.steps}
        return len(calls) > 1 or not self.steps[0].callers

    @property
    def callers(self) -> tuple[Step, ...]:
        """The inlined children around its outermost step, from the outside in."""
        return min((step.callers for step in self.steps), key=len)

    def operands(self) -> list[Step]:
        """The fallback may also use covered steps that stay in the graph for other users."""
        own = {step for node in self.fallback for step in results_of(node)}
        used = (step for node in self.fallback for step in node.operands())
        return [*self.inputs, *(step for step in used if step not in own)]


Node = Step | Fused


def results_of(node: Node) -> Sequence[Step]:
    return node.match.results if isinstance(node, Fused) else [node]
