"""Works out the report from the modules' patches."""

import inspect
from collections.abc import Iterator, Mapping

from torch import nn

from fused_ops.patching._install import base_of
from fused_ops.patching._integrations import peft
from fused_ops.patching._report import Fusion, PatchReport, Refusal
from fused_ops.patching._rewriting.expectations import resembles
from fused_ops.patching._rewriting.findings import NOTHING_FOUND
from fused_ops.patching._rewriting.module import Patch


def ancestors(name: str) -> Iterator[tuple[str, str]]:
    """The name of each, from the outermost, and the module's name within it."""
    path = name.split(".") if name else []
    return ((".".join(path[:depth]), ".".join(path[depth:])) for depth in range(len(path)))


def report_of(
    modules: Mapping[str, nn.Module], patches: Mapping[str, Patch], readers: Mapping[str, str]
) -> PatchReport:
    """`readers` says for some modules why they must keep their logits."""
    report = PatchReport()
    for name, module in modules.items():
        if not (patch := patches.get(name)):
            continue
        found = patch.findings
        if patch.methods and (found.sources or not patch.options.graphs):
            report.sources[name] = "\n".join(found.sources)
        report.fusions += (fusions := [*_fusions(name, modules, patches)])
        for kind in patch.options.kinds:
            reason = (kind == "loss" and readers.get(name)) or found.reasons.get(kind)
            if kind not in (each.kind for each in fusions) and kind not in found.operators:
                if not _is_expected(module, patch, kind):
                    continue
                reason = reason or found.located(kind, NOTHING_FOUND[kind])
            report.refusals += [Refusal(kind, name, reason)] if reason else []
    return report


def _fusions(
    name: str, modules: Mapping[str, nn.Module], patches: Mapping[str, Patch]
) -> Iterator[Fusion]:
    found, outer = patches[name].findings, [*ancestors(name)]
    owners = [(p.findings, own) for each, own in outer if (p := patches.get(each)) and p.methods]
    # A parent may know enough about this module's arguments to fuse more than the module could.
    inlined = {k: v for owner, own in owners for k, v in owner.inlined.get(own, {}).items()}
    operators, current = inlined | found.operators, inlined | found.current
    if outer and peft.adapts_parameters(modules.get(outer[-1][0])):
        current.pop("experts", None)
    for kind in filter(operators.__contains__, patches[name].options.kinds):
        larger = next(
            filter(None, (owner.larger_operator(own, kind) for owner, own in owners)), None
        )
        if not (kind == "gate" and "experts" in current):  # That operator has the gate inside it.
            running = larger or ", ".join(current.get(kind, ())) or None
            yield Fusion(kind, name, running, larger or ", ".join(operators[kind]))


def _is_expected(module: nn.Module, patch: Patch, kind: str) -> bool:
    found = patch.findings
    if kind in ("lora", "linear_attention"):
        return kind in found.reasons
    if kind == "gate" and not (found.multiplies or kind in found.reasons):
        return False
    if kind == "rotary" and kind in found.places:  # That may be in its attention processor.
        return True
    forward = inspect.getattr_static(base_of(module), "forward")
    return resembles(module, forward, kind, patch.options.head)
