"""Applies patterns to the methods of one module, and gives their new source."""

import inspect
import types
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from fused_ops._runtime.overrides import is_from_torch
from fused_ops._runtime.torch_private import without_modes
from fused_ops.patching._patterns import PATTERNS
from fused_ops.patching._patterns.pattern import Findings
from fused_ops.patching._tracing.method import MethodWriter
from fused_ops.patching._tracing.program import UnsupportedError
from fused_ops.patching._tracing.rewriter import Rewriter
from fused_ops.patching._tracing.writer import Writer


@dataclass
class Rewritten:
    writer: Writer = field(default_factory=Writer)
    sources: dict[str, str] = field(default_factory=dict)
    """By method."""
    findings: dict[str, Findings] = field(default_factory=dict)
    """By kind."""

    def refuse(self, kinds: Sequence[str], reason: UnsupportedError) -> None:
        self.findings |= {kind: Findings(refusal=str(reason)) for kind in kinds}


def rewrite(module: nn.Module, base: type, kinds: Sequence[str]) -> Rewritten:
    """`base` is the module's class without a patch."""
    whole, by_method = Rewritten(), defaultdict(list)
    for kind in kinds:
        try:
            by_method[PATTERNS[kind].method(module)].append(kind)
        except UnsupportedError as reason:
            whole.refuse([kind], reason)
    for name, its_kinds in by_method.items():
        method = inspect.getattr_static(base, name)
        if isinstance(method, types.FunctionType) and not is_from_torch(method):
            try:
                with without_modes():
                    _rewrite_method(
                        whole, MethodWriter(module, base, name, whole.writer), its_kinds
                    )
            except UnsupportedError as reason:
                whole.refuse(its_kinds, reason)
    return whole


def _rewrite_method(whole: Rewritten, method: MethodWriter, kinds: Sequence[str]) -> None:
    usual, further = ({kind: Findings() for kind in kinds} for _ in range(2))

    def apply(rewriter: Rewriter, is_usual: bool) -> bool:
        found = {kind: PATTERNS[kind].rewrite(rewriter) for kind in kinds}
        for kind, findings in found.items():
            (usual if is_usual else further)[kind].add(findings)
        return any(findings.operators for findings in found.values())

    if source := method.write(apply):
        whole.sources[method.name] = source
    for kind in kinds:
        is_further_alone = further[kind].operators and not usual[kind].operators
        whole.findings[kind] = further[kind] if is_further_alone else usual[kind]
