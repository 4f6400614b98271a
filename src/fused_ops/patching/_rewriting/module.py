"""Rewrites the methods of a module. Modules that are alike share the result."""

import copy
import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fused_ops._runtime import torch_private as private
from fused_ops._runtime.overrides import is_from_torch
from fused_ops.patching._integrations import peft_lora, transformers_experts
from fused_ops.patching._rewriting import adapted_layers
from fused_ops.patching._rewriting.expectations import head_of, labels_of, resembles
from fused_ops.patching._rewriting.findings import Findings
from fused_ops.patching._rewriting.function import FunctionRewriter
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.source import beneath_decorators, parameters_of, with_decorators
from fused_ops.patching._tracing.adapters import Reader, reader_of
from fused_ops.patching._tracing.trace import Dropping, is_constant


class Options(NamedTuple):
    """What the user has asked for one module."""

    kinds: tuple[str, ...]
    keep_logits: bool = True
    head: str | None = None
    """The head's name within the module."""
    graphs: bool = False


@dataclass
class Patch:
    """What a patched module keeps in its `__dict__`."""

    options: Options
    findings: Findings = field(default_factory=Findings)
    methods: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Each gets the class's present function, and gives the one to run in its place, or None."""
    reader: Reader | None = None
    """For a layer with adapters, what reads their present state."""

    def without(self, methods: Collection[str], reason: str) -> "Patch":
        """`reason` may have a place for the method's name."""
        if not methods:
            return self
        findings = copy.deepcopy(self.findings)
        for name, kind in itertools.product(methods, self.options.kinds):
            is_in_gate = kind == "gate" and "_apply_gate" in self.methods
            if is_in_gate == (name == "_apply_gate") and findings.operators.pop(kind, []):
                findings.reasons[kind] = reason.replace("{}", name)
        left = {name: each for name, each in self.methods.items() if name not in methods}
        return Patch(self.options, findings, left)

    def __deepcopy__(self, memo: Any) -> "Patch":
        return self

    def __reduce__(self) -> Any:
        """A pickle holds no generated code. An empty set needs no permission to be loaded."""
        return set, ()


class Rewriter:
    """Rewrites all the modules in one call of `patch`."""

    def __init__(self) -> None:
        self._known: dict[Any, list[tuple[Any, Patch]]] = {}

    def patch_for(self, module: nn.Module, base: type, options: Options) -> Patch:
        """`base` is the module's class without a patch."""
        known = self._known.setdefault((base, options), [])
        for likeness, patch in known:
            if likeness == _likeness(module, patch.findings.options):
                return patch
        patch = Patch(options, Findings(head=options.head))
        if _rewrite_all(patch, module, base):
            known.append((_likeness(module, patch.findings.options), patch))
        return patch


def _rewrite_all(patch: Patch, module: nn.Module, base: type) -> bool:
    """Returns whether that took a trace, which modules that are alike can share."""
    forward, kinds = inspect.getattr_static(base, "forward"), set(patch.options.kinds) - {"experts"}
    findings, (_, keep_logits, head, _) = patch.findings, patch.options

    def rewritten(chain: Sequence[FunctionType], kinds: Collection[str]) -> FunctionType | None:
        if hasattr(base, "_apply_gate"):
            transformers_experts.check_that_gate_runs(module, base, findings)
        parameters = parameters_of(chain[-1].__code__)
        labels = labels_of(module, forward) if "loss" in kinds and not keep_logits else None
        dropping = (
            Dropping(head_of(module, head), labels) if labels and labels in parameters else None
        )
        if not chain[-1].__code__.co_argcount:
            return None
        findings.children = {id(child): name for name, child in module.named_modules()}
        rewriter = FunctionRewriter(chain[-1], kinds, findings)
        new = rewriter.rewrite({parameters[0]: module}, dropping)
        return new and with_decorators(chain, new)

    def attempt(name: str, kinds: Collection[str], rewrite: Callable[..., Any]) -> None:
        chain = beneath_decorators(inspect.getattr_static(base, name))
        try:
            if missing := private.MISSING_GUARDS:
                raise UnsupportedError(f"this version of torch has no {missing[0]}")
            if chain and kinds and (new := rewrite(chain, kinds)):
                patch.methods[name] = _while_unchanged(chain, new)
        except Exception as error:  # Reading another library's objects can raise anything.
            for kind in kinds:
                findings.operators.pop(kind, None)
                # Adapters are reported by their own layers. Most modules have no MLP or linear
                # attention, so a reason for those would only be noise.
                if kind not in ("lora", "mlp", "linear_attention"):
                    findings.reasons[kind] = _reason(error, chain)

    if hasattr(base, "_apply_gate"):
        if "experts" in patch.options.kinds and resembles(module, forward, "experts"):
            rewrite = transformers_experts.rewrite
            attempt(
                "forward", ["experts"], lambda chain, _: rewrite(chain[0], findings, module, base)
            )
        attempt("_apply_gate", kinds & {"gate"}, rewritten)
        return True
    if type(forward) is not FunctionType or is_from_torch(inspect.unwrap(forward)):
        return False
    if "lora" in kinds and not private.MISSING_GUARDS:
        patch.reader = adapted_layers.reader_for(module, base, forward, findings)
    if patch.reader:
        new = adapted_layers.fused_forward(forward, patch.reader, findings)
        patch.methods["forward"] = _while_unchanged([forward], new)
    if patch.reader or peft_lora.is_lora_layer(base):
        return not peft_lora.is_lora_layer(base)
    has_loss = resembles(module, forward, "loss", head)
    attempt("forward", kinds if has_loss else kinds - {"loss"}, rewritten)
    return True


def _reason(error: Exception, chain: Sequence[FunctionType]) -> str:
    reason = str(error) if isinstance(error, UnsupportedError) else f"reading it raised {error!r}"
    code = chain[-1].__code__ if chain else None
    if not code or code.co_filename in reason:
        return reason
    return f"{reason} ({code.co_filename}:{code.co_firstlineno})"


def _while_unchanged(chain: Sequence[FunctionType], new: FunctionType) -> Callable[[Any], Any]:
    original, codes = chain[0], [(each, each.__code__) for each in chain]

    def choose(function: Any) -> Any:
        for each, code in codes:
            if each.__code__ is not code:
                return None
        return new if function is original else None

    return choose


def _likeness(value: Any, options: Collection[str], depth: int = 3) -> Any:
    """A key that is equal for objects with equal traces. Guards check each object anyway."""
    if isinstance(value, Tensor):
        return type(value)
    if is_constant(value):
        return type(value), value
    is_code = inspect.isroutine(value) or isinstance(value, type)
    if is_code or not depth or not hasattr(value, "__dict__"):
        return id(getattr(value, "__func__", value))
    members = vars(value)
    found = {n: _likeness(members[n], options, depth - 1) for n in options if n in members}
    if not isinstance(value, nn.Module):
        return type(value), found
    for store in (private.PARAMETERS, private.BUFFERS, private.CHILDREN):
        found[store] = {n: _likeness(each, options, depth) for n, each in members[store].items()}
    return type(value), found, private.runs_only_forward(value), reader_of(value)
