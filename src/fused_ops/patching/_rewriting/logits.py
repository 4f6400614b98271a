"""Logits are dropped only where the code shows that nothing but a caller of the model gets them."""

import ast
import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_compiling

from fused_ops._runtime.overrides import is_from_torch
from fused_ops._runtime.torch_private import tracing_state
from fused_ops.patching._fusing.match import Fused
from fused_ops.patching._integrations import peft
from fused_ops.patching._integrations.head_layers import NOT_PLAIN, layers_of
from fused_ops.patching._integrations.transformers_loss import is_record, with_fields
from fused_ops.patching._rewriting.expectations import head_of
from fused_ops.patching._rewriting.findings import Findings
from fused_ops.patching._syntax.cutting import assigned_name, names_in
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.names import Names
from fused_ops.patching._syntax.source import parsed, tree_of
from fused_ops.patching._syntax.uses import fields_that_return
from fused_ops.patching._tracing.guards import Guard
from fused_ops.patching._tracing.steps import steps_in
from fused_ops.patching._tracing.tracer import Tracer
from fused_ops.patching._tracing.writer import Writer

_NOT_FOLLOWED = "it does more with them than a loss that fused_ops can follow"
_NO_LABELS = (
    "it is trained without labels, so its loss is computed outside it, as with Trainer's "
    "label_smoothing_factor or compute_loss_func"
)
_DECLINED = "a hook, a mode, a changed option or this call's tensors need the original steps"


class DroppedLogits:
    """Drops the logits of one `forward`.

    A variable in the new code says whether they were dropped, and is None if that is not wanted.
    """

    def __init__(self, receiver: str, labels: str, names: Names) -> None:
        self._labels, self._has_labels = labels, names.variable("has_labels")
        self._receiver, self._names, self._flag = receiver, names, names.variable("is_dropped")
        self._fields: set[str] = set()

    def may_drop(
        self, nodes: Sequence[Fused], tracer: Tracer, later: Sequence[ast.stmt] | None
    ) -> bool:
        """Whether the logits may be dropped. If so, the trace gets the guards that this needs."""

        def only_stores(callee: ast.expr) -> bool:
            step = tracer.value_of(callee)
            return bool(step and is_record(step.example) and tracer.trace.pin(step))

        dropped = {step for node in nodes for step in node.match.results[1:]}
        holders = {name for name, held in tracer.variables.items() if dropped & {*steps_in(held)}}
        if later is None or holders.intersection(tracer.trace.function.__code__.co_cellvars):
            return False
        fields = fields_that_return(holders, later, only_stores)
        self._fields |= fields or set()
        is_wanted = Guard(f"{self._flag} is not None", is_about_call=True)
        tracer.trace.guards = {is_wanted: (0, 0), **tracer.trace.guards}
        return fields is not None

    def note(self, writer: Writer, node: Fused) -> Any:
        return parsed(f"{self._flag} = {writer.variable(node.match.results[1])} is None")

    def around(self, body: Sequence[ast.stmt], findings: Findings) -> list[ast.stmt]:
        """Each result gets back the fields that it lost, or the user hears why it has logits."""
        can_drop = "linear_cross_entropy" in findings.operators.get("loss", ())
        reason = _DECLINED if can_drop else findings.located("loss", _NOT_FOLLOWED)
        if "linear_cross_entropy" not in findings.current.get("loss", ()):
            findings.reasons["loss"] = (
                f"{NOT_PLAIN if can_drop else reason}, so it keeps its logits"
            )
        finish = self._names.constant(_finisher(frozenset(self._fields), reason, findings.head))
        call = f"{finish}({self._receiver}, {self._flag}, {self._has_labels})"
        body = copy.deepcopy(body)
        for node in _returns(body):
            node.value, value = parsed(call).value, node.value
            node.value.args.append(value or ast.Constant(None))
        is_wanted = parsed(f"{self._flag} = False if {self._receiver}.training else None")
        return [is_wanted, parsed(f"{self._has_labels} = {self._labels} is not None"), *body]


def _returns(nodes: Any) -> Iterator[Any]:
    for node in nodes:
        if isinstance(node, ast.Return):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield from _returns(ast.iter_child_nodes(node))


def _finisher(fields: frozenset[str], reason: str, head: str | None) -> Callable[..., Any]:
    def finish(model: nn.Module, is_dropped: bool | None, has_labels: bool, output: Any) -> Any:
        is_trained = is_dropped is False and (has_labels or is_grad_enabled())
        if is_trained and not (is_compiling() or tracing_state()):
            why = reason if layers_of(head_of(model, head)) else NOT_PLAIN
            message = f"{type(model).__name__} builds its logits, since "
            message += why if has_labels else _NO_LABELS
            warnings.warn(f"fused_ops.patch: {message}", stacklevel=1)
        return with_fields(output, fields) if is_dropped else output

    return finish


def only_passes_on(outer: nn.Module, path: Sequence[str]) -> bool:
    """Whether a module only returns the result of the one at that path, or reads its loss."""
    forward = inspect.unwrap(inspect.getattr_static(type(outer), "forward"))
    if is_from_torch(forward) or peft.only_passes_on(outer):
        return not isinstance(outer, nn.Sequential) or outer[-1] is getattr(outer, path[0])
    try:
        trees = {"forward": tree_of(forward)}
        for name in forward.__code__.co_names:
            if type(method := inspect.getattr_static(type(outer), name, None)) is FunctionType:
                trees[name] = tree_of(inspect.unwrap(method))
    except (AttributeError, UnsupportedError):
        return False

    def calls_in(tree: ast.AST, child: str, ends: Sequence[str]) -> Iterator[ast.Call]:
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            names = [node.attr for node in ast.walk(call.func) if isinstance(node, ast.Attribute)]
            if child in names and names[0] in (*ends, "forward"):
                yield call

    found = {name: [*calls_in(tree, path[0], path)] for name, tree in trees.items()}
    for helper in [name for name, calls in found.items() if calls and name != "forward"]:
        found["forward"] += calls_in(trees["forward"], helper, [helper])
    are_passed_on = (_is_passed_on(c, trees[name]) for name, calls in found.items() for c in calls)
    return bool(found["forward"]) and all(are_passed_on)


def _is_passed_on(node: ast.AST, tree: ast.AST, may_assign: bool = True) -> bool:
    match parent := next(each for each in ast.walk(tree) if node in ast.iter_child_nodes(each)):
        case ast.Return() | ast.Attribute(attr="loss") | ast.Subscript(slice=ast.Constant("loss")):
            return True
    name = may_assign and assigned_name(parent)
    return bool(name) and all(_is_passed_on(n, tree, False) for n in names_in(tree) if n.id == name)
