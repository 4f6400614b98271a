"""Tells from names and shapes which fusions a user would expect in a module."""

import ast
import inspect
import re
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from fused_ops._runtime.overrides import is_from_torch
from fused_ops.patching._integrations.hub_kernels import function_inside
from fused_ops.patching._rewriting.findings import ROTATION
from fused_ops.patching._syntax.cutting import names_in
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.source import tree_of, with_nested
from fused_ops.patching._tracing.steps import COMPLEX_VIEWS, CURVES, JOINS, REDUCTIONS

_ACTIVATIONS = {"gelu", "silu", "sigmoid", "relu", "glu"}
_GATE_WORDS = {*_ACTIVATIONS, "act", "act_fn", "activation", "activation_fn"}


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def _names_in(function: Any) -> set[str]:
    code = _code_of(function)
    return {name for part in (with_nested(code) if code else ()) for name in part.co_names}


def helpers_of(function: Any) -> list[FunctionType]:
    home = getattr(inspect.unwrap(function), "__globals__", {})
    values = (function_inside(home.get(name)) for name in _names_in(function))
    return [each for each in values if type(each) is FunctionType and not is_from_torch(each)]


def _mentions(function: Any, words: Collection[str], depth: int = 2) -> bool:
    return not _names_in(function).isdisjoint(words) or (
        depth > 0 and any(_mentions(each, words, depth - 1) for each in helpers_of(function))
    )


def may_hold_a_pattern(helper: FunctionType, is_bound: bool) -> bool:
    """A quick test, which spares most helpers a trace.

    A child's `forward` has a patch of its own.
    """
    words = {*JOINS, *COMPLEX_VIEWS, *REDUCTIONS, *CURVES, "cross_entropy", "conv1d"}
    is_likely = helper.__name__ != "forward" if is_bound else _mentions(helper, words)
    return is_likely and not is_from_torch(helper)


def head_of(model: Any, name: str | None = None) -> nn.Module | None:
    """The module of that name, or the one that the model calls its output embeddings.

    Without either, it is the one linear child that has an output for each row of an embedding.
    """
    if name is None and not hasattr(model, "get_output_embeddings"):
        sizes = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
        found = [each for each in model.children() if getattr(each, "out_features", 0) in sizes]
        return found[0] if len(found) == 1 else None
    try:
        head = model.get_output_embeddings() if name is None else model.get_submodule(name)
    # Some models raise this to say that they have no head.
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def labels_of(module: nn.Module, forward: Any) -> str | None:
    """The parameter from which `forward` takes the targets of a cross-entropy, if it has one."""
    words = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
    has_loss = _mentions(forward, words) or nn.CrossEntropyLoss in map(type, module.children())
    if not (has_loss and _is_written(forward)):
        return None
    parameters = [*inspect.signature(forward).parameters][1:]
    if "labels" in parameters:
        return "labels"
    try:
        nodes = ast.walk(tree_of(inspect.unwrap(forward)))
    except UnsupportedError:
        return None
    calls = (node for node in nodes if isinstance(node, ast.Call))
    losses = (c for c in calls if re.search("(?i)entropy|loss|criterion", ast.unparse(c.func)))
    given = (name.id for c in losses for a in (*c.args[1:], *c.keywords) for name in names_in(a))
    return next((name for name in given if name in parameters), None)


def _is_written(forward: Any) -> bool:
    return type(forward) is FunctionType and not is_from_torch(inspect.unwrap(forward))


def resembles(module: nn.Module, forward: Any, kind: str, head: str | None = None) -> bool:
    """Whether the report should say why the module was left alone."""
    names = _names_in(forward)
    if kind in ("gate", "experts") and hasattr(type(module), "_apply_gate"):
        return getattr(module, "has_gate", True)
    if kind in ("experts", "mlp") or not _is_written(forward):
        return False
    if kind == "norm":
        is_named = "RMS" in type(module).__name__ or {"rsqrt", "mean"}.issubset(names)
        return is_named and not any(module.children())
    if kind == "rotary":
        return any(re.fullmatch(ROTATION, f.__name__) for f in helpers_of(forward))
    if kind == "loss":
        return bool(labels_of(module, forward)) and head_of(module, head) is not None
    classes = [*map(type, module.children())]
    has_activation = _GATE_WORDS & names or any("activation" in c.__module__ for c in classes)
    is_block = has_activation and not any(issubclass(cls, nn.ModuleList) for cls in classes)
    return bool(is_block) and any(parameter.dim() > 1 for parameter in module.parameters())
