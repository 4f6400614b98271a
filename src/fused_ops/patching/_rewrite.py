"""Applies patterns to the methods of one module, and gives their new source."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType

from torch import nn

from fused_ops._runtime.torch_private import without_modes
from fused_ops.patching._patterns import PATTERNS, WRAPPERS
from fused_ops.patching._patterns.pattern import Findings
from fused_ops.patching._tracing.helpers import Redirector, code_of, is_helper, mentions
from fused_ops.patching._tracing.method import MethodWriter
from fused_ops.patching._tracing.program import UnsupportedError
from fused_ops.patching._tracing.rewriter import Rewriter
from fused_ops.patching._tracing.writer import Writer


@dataclass
class Rewritten:
    writer: Writer = field(default_factory=Writer)
    sources: dict[str, str] = field(default_factory=dict)
    """By method."""
    properties: dict[str, property] = field(default_factory=dict)
    findings: dict[str, Findings] = field(default_factory=dict)
    """By kind."""

    def refuse(self, kinds: Sequence[str], reason: UnsupportedError) -> None:
        self.findings |= {kind: Findings(refusal=str(reason)) for kind in kinds}


def rewrite(module: nn.Module, base: type, kinds: Sequence[str], keep_logits: bool) -> Rewritten:
    """`base` is the module's class without a patch."""
    whole, by_method = Rewritten(), defaultdict(list)
    for kind in filter(PATTERNS.__contains__, kinds):
        try:
            by_method[PATTERNS[kind].method(module)].append(kind)
        except UnsupportedError as reason:
            whole.refuse([kind], reason)
    for name, its_kinds in by_method.items():
        with without_modes():
            _rewrite_method(whole, module, base, name, its_kinds)
    for kind in filter(WRAPPERS.__contains__, kinds):
        source, whole.findings[kind] = WRAPPERS[kind].wrap(module, base, whole.writer, keep_logits)
        if source and whole.sources.setdefault("forward", source) is not source:
            whole.refuse([kind], UnsupportedError("its forward holds another kind of fusion"))
        elif source:
            whole.properties |= WRAPPERS[kind].properties
    return whole


def _rewrite_method(
    whole: Rewritten, module: nn.Module, base: type, name: str, kinds: Sequence[str]
) -> None:
    method = inspect.getattr_static(base, name)
    if type(method) is not FunctionType or not is_helper(inspect.unwrap(method)):
        return
    findings = {kind: Findings() for kind in kinds}
    if is_helper(method):  # Else a decorator of PyTorch's is around it.
        source, findings = _traced(MethodWriter(method, name, whole.writer, (module, base)), kinds)
        whole.sources |= {name: source} if source else {}
    whole.findings |= findings
    for kind in kinds:
        has_others = any(found.operators for other, found in findings.items() if other != kind)
        if PATTERNS[kind].helper_words and not has_others:
            _rewrite_helpers(whole, module, base, name, kind)


def _traced(method: MethodWriter, kinds: Sequence[str]) -> tuple[str | None, dict[str, Findings]]:
    usual, further = ({kind: Findings() for kind in kinds} for _ in range(2))

    def apply(rewriter: Rewriter, is_usual: bool) -> bool:
        found = {kind: PATTERNS[kind].rewrite(rewriter) for kind in kinds}
        for kind, findings in found.items():
            (usual if is_usual else further)[kind].add(findings)
        return any(findings.operators for findings in found.values())

    try:
        source = method.write(apply)
    except UnsupportedError as reason:
        return None, {kind: Findings(refusal=str(reason)) for kind in kinds}
    alone = [kind for kind in kinds if further[kind].operators and not usual[kind].operators]
    return source, usual | {kind: further[kind] for kind in alone}


def _rewrite_helpers(whole: Rewritten, module: nn.Module, base: type, name: str, kind: str) -> None:
    """That changes less than a trace of the whole method, so it takes the place of one."""
    words, findings = PATTERNS[kind].helper_words, Findings()

    def rewritten(
        helper: FunctionType,
        writer: Writer,
        name: str = "stand_in",
        of: tuple[nn.Module, type] | None = None,
    ) -> str | None:
        if not mentions(helper, words):
            return None
        source, found = _traced(MethodWriter(helper, name, writer, of), [kind])
        findings.add(found[kind])
        return source

    redirector = Redirector(rewritten)
    sources = {name: redirector.write(module, base, name, whole.writer)}
    for own_name in code_of(getattr(base, name)).co_names:
        if own_name != name and is_helper(own := inspect.getattr_static(base, own_name, None)):
            sources[own_name] = redirector.write(module, base, own_name, whole.writer) or rewritten(
                own, whole.writer, own_name, (module, base)
            )
    if any(sources.values()):
        whole.sources.pop(name, None)
        whole.sources |= {method: source for method, source in sources.items() if source}
        whole.properties |= redirector.properties
        whole.findings[kind] = findings
    elif findings.refusal and not whole.findings[kind].operators:
        whole.findings[kind] = Findings(refusal=findings.refusal)
