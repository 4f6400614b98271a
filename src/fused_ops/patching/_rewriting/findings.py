"""What a rewrite found in a module."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType

from fused_ops.patching._fusing.match import Fused
from fused_ops.patching._syntax.cutting import assigned_name
from fused_ops.patching._syntax.errors import Line
from fused_ops.patching._tracing.steps import Step

KINDS = ("gate", "norm", "rotary", "loss", "experts", "lora", "mlp", "linear_attention")
NOTHING_FOUND = {
    "gate": "it has no gate that fused_ops can compute",
    "norm": "it has no norm that fused_ops can compute",
    "rotary": "it has no rotation that fused_ops can compute",
    "loss": "its loss is no cross-entropy that fused_ops can compute",
}
ROTATION = r"(\w*rotate\w*|\w*apply\w*_ro(t|pe)\w*|rope|rotary)"
# An instruction with these words is the likeliest place of what was not fused.
_WORDS = {
    "gate": r"(?i)(?<![a-z])act|glu|[gsr][ei]lu|sigmoid|mish|swish",
    "norm": r"mean|sqrt|norm|var\b",
    "rotary": rf"(?<![.\w]){ROTATION}\(",
    "loss": r"logits\b|_scores\b|loss|entropy",
}


@dataclass
class Findings:
    """What one rewrite found.

    It refers to no module, so that modules which are alike can share it.
    """

    children: dict[int, str] = field(default_factory=dict)
    """The names of the traced module's descendants, by their ids."""
    head: str | None = None
    """The name of its head, if the user gave one."""
    operators: dict[str, list[str]] = field(default_factory=dict)
    """By kind: what runs while nothing is attached to the module."""
    current: dict[str, list[str]] = field(default_factory=dict)
    """By kind: what runs with the adapters and hooks that it has now."""
    absorbed: dict[tuple[str, str | None], str] = field(default_factory=dict)
    """By a child's name and a kind, or None for any: the larger operator that does that work."""
    inlined: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By the name of a child, then by kind: the operators that run inside its inlined code."""
    places: dict[str, tuple[Line, str | None]] = field(default_factory=dict)
    """By kind: the likeliest line, and why it could not be followed, if so."""
    reasons: dict[str, str] = field(default_factory=dict)
    """By kind: why nothing is fused, or less than was asked."""
    multiplies: bool = False
    """Whether the code that runs with its present options multiplies by an activation."""
    sources: list[str] = field(default_factory=list)
    options: set[str] = field(default_factory=lambda: {"training", "out_features", "has_gate"})
    """The names of the attributes whose values affected the trace."""

    def add(self, node: Fused, is_first: bool, is_current: bool) -> None:
        label = node.match.label or node.match.operator
        if node.is_own or not node.callers:
            self.add_operator(node.kind, label, is_first, is_current)
        elif is_current:
            _add_once(
                self.inlined.setdefault(self._name_of(node.callers[-1]), {}), node.kind, label
            )
        # A child around the whole fusion may hold others too, so it keeps its own entries.
        around = [each for each in node.callers[:-1] if all(each in s.callers for s in node.steps)]
        for step in node.steps if is_current else ():
            for child in (each for each in step.callers if each not in around):
                self.absorbed[self._name_of(child), node.kind] = label
                if child is step.callers[-1] and child not in node.callers:
                    self.absorbed[self._name_of(child), None] = label

    def larger_operator(self, child: str, kind: str) -> str | None:
        """The operator that does the child's work of this kind, along with other work."""
        is_fused_alone = kind in self.inlined.get(child, {})
        of_any_kind = None if is_fused_alone else self.absorbed.get((child, None))
        return self.absorbed.get((child, kind), of_any_kind)

    def add_operator(self, kind: str, operator: str, is_first: bool, is_current: bool) -> None:
        for found, counts in ((self.operators, is_first), (self.current, is_current)):
            if counts:
                _add_once(found, kind, operator)

    def _name_of(self, child: Step) -> str:
        return self.children.get(id(child.example), "")

    def note(
        self, function: FunctionType, instructions: Sequence[ast.stmt], failures: Mapping[int, str]
    ) -> None:
        """Takes note of instructions that run with the module's present options."""
        activated: set[str | None] = set()
        for index, instruction in enumerate(instructions):
            text = "" if hasattr(instruction, "body") else ast.unparse(instruction)
            is_product = re.search(r" \*=? |\.mul_?\(", text)
            self.multiplies |= bool(is_product and activated.intersection(re.findall(r"\w+", text)))
            for inner in filter(assigned_name, ast.walk(instruction)):
                if re.search(_WORDS["gate"], ast.unparse(inner)):
                    activated.add(assigned_name(inner))
            for kind in (kind for kind, words in _WORDS.items() if re.search(words, text)):
                failure = failures.get(index)
                if kind not in self.places or (failure and not self.places[kind][1]):
                    self.places[kind] = Line.of(function, instruction), failure

    def located(self, kind: str, reason: str) -> str:
        line, failure = self.places.get(kind, (None, None))
        return f"{reason} ({line}{f', where {failure}' if failure else ''})" if line else reason


def _add_once(found: dict[str, list[str]], kind: str, operator: str) -> None:
    if operator not in found.setdefault(kind, []):
        found[kind].append(operator)
