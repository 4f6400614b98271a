"""What a rewrite found in a module, and which modules a user would expect something in."""

import inspect
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from fused_ops._runtime.overrides import is_from_torch
from fused_ops.patching._fusing.match import Fused
from fused_ops.patching._integrations.hub_kernels import function_inside
from fused_ops.patching._syntax.source import with_nested
from fused_ops.patching._tracing.steps import COMPLEX_VIEWS, CURVES, JOINS, REDUCTIONS

KINDS = ("gate", "norm", "rotary", "loss", "experts")
NOTHING_FOUND = {
    "gate": "it has no gate that fused_ops can compute",
    "norm": "it has no norm that fused_ops can compute",
    "rotary": "it has no rotation that fused_ops can compute",
    "loss": "its loss is no cross-entropy that fused_ops can compute",
}
_ACTIVATIONS = {"gelu", "silu", "sigmoid", "relu", "glu"}
_GATE_WORDS = {*_ACTIVATIONS, "act", "act_fn", "activation", "activation_fn"}


@dataclass
class Findings:
    """It refers to no module, so that modules which are alike can share it."""

    operators: dict[str, list[str]] = field(default_factory=dict)
    """By kind: what runs while nothing is attached to the module."""
    current: dict[str, list[str]] = field(default_factory=dict)
    """By kind: what runs with the adapters and hooks that it has now."""
    reasons: dict[str, str] = field(default_factory=dict)
    """By kind: why nothing is fused, or less than was asked."""
    multiplies: bool = False
    """Whether the code that runs with its present options has a product."""
    sources: list[str] = field(default_factory=list)
    options: set[str] = field(default_factory=lambda: {"training", "out_features", "has_gate"})
    """The names of the attributes whose values had a say."""

    def add(self, node: Fused, is_first: bool, is_current: bool) -> None:
        label = node.match.label or node.match.operator
        for found, counts in ((self.operators, is_first), (self.current, is_current)):
            if counts and label not in found.setdefault(node.kind, []):
                found[node.kind].append(label)


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def _names_in(function: Any) -> set[str]:
    code = _code_of(function)
    return {name for part in (with_nested(code) if code else ()) for name in part.co_names}


def _helpers_of(function: Any) -> list[FunctionType]:
    home = getattr(inspect.unwrap(function), "__globals__", {})
    values = (function_inside(home.get(name)) for name in _names_in(function))
    return [each for each in values if type(each) is FunctionType and not is_from_torch(each)]


def _mentions(function: Any, words: Collection[str], depth: int = 2) -> bool:
    return not _names_in(function).isdisjoint(words) or (
        depth > 0 and any(_mentions(each, words, depth - 1) for each in _helpers_of(function))
    )


def may_hold_a_pattern(helper: FunctionType, is_bound: bool) -> bool:
    """Spares most helpers a trace. A child's `forward` has a patch of its own."""
    words = {*JOINS, *COMPLEX_VIEWS, *REDUCTIONS, *CURVES, "cross_entropy"}
    is_likely = helper.__name__ != "forward" if is_bound else _mentions(helper, words)
    return is_likely and not is_from_torch(helper)


def head_of(model: Any) -> nn.Module | None:
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # Some models say so that they have none.
        return None
    return head if isinstance(head, nn.Module) else None


def resembles(module: nn.Module, forward: Any, kind: str) -> bool:
    """Whether the report should say why the module was left alone."""
    names, code = _names_in(forward), _code_of(forward)
    if kind in ("gate", "experts") and hasattr(type(module), "_apply_gate"):
        return getattr(module, "has_gate", True)
    is_written = code and inspect.isfunction(forward) and not is_from_torch(inspect.unwrap(forward))
    if kind == "experts" or not is_written:
        return False
    if kind == "norm":
        is_named = "RMS" in type(module).__name__ or {"rsqrt", "mean"}.issubset(names)
        return is_named and not any(module.children())
    if kind == "rotary":
        return any(re.search("rota(te|ry)|(^|_)rope", f.__name__) for f in _helpers_of(forward))
    if kind == "loss":
        words = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
        has_loss = _mentions(forward, words) or nn.CrossEntropyLoss in map(type, module.children())
        has_labels = "labels" in inspect.signature(forward).parameters
        return has_labels and has_loss and head_of(module) is not None
    classes = [*map(type, module.children())]
    has_activation = _GATE_WORDS & names or any("activation" in c.__module__ for c in classes)
    is_block = has_activation and not any(issubclass(cls, nn.ModuleList) for cls in classes)
    return bool(is_block) and any(parameter.dim() > 1 for parameter in module.parameters())
