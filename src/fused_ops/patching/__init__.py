"""Rewrites parts of a model that someone else wrote. docs/architecture.md has the design."""

import inspect
from collections.abc import Iterable, Mapping

from torch import nn

from fused_ops._dispatch.checks import Checks
from fused_ops.patching._install import PATCH, base_of, give_subclass, install, uninstall
from fused_ops.patching._report import Fusion, PatchReport, Refusal
from fused_ops.patching._rewriting.findings import KINDS, NOTHING_FOUND, resembles
from fused_ops.patching._rewriting.logits import only_passes_on
from fused_ops.patching._rewriting.module import Rewriter

__all__ = ["Fusion", "PatchReport", "Refusal", "patch", "unpatch"]


def patch(
    model: nn.Module, *, only: str | Iterable[str] | None = None, keep_logits: bool = True
) -> PatchReport:
    """Makes a model's gated blocks, experts, norms, rotary embeddings and loss use our operators.

    It works in place. Each part is recognised by what it computes, and left alone when in doubt.
    Parameters, state dict keys and hooks stay as they are. Patching again is harmless.

    Args:
        model: Any module.
        only: The kinds of fusion to apply, by default all. They are "gate", "norm", "rotary",
            "loss" and "experts".
        keep_logits: If False, a language model that is called with labels in training mode never
            builds its logits, and returns None in their place.
    """
    _check_model("patch", model)
    kinds = list(KINDS if only is None else [only] if isinstance(only, str) else only)
    for kind in kinds:
        Checks("patch").choice("only", kind, KINDS)
    if not isinstance(keep_logits, bool):
        Checks("patch").fail(f"keep_logits must be a bool, but got {keep_logits!r}", TypeError)
    if not keep_logits and "loss" not in kinds:
        Checks("patch").fail("keep_logits=False needs 'loss' among the kinds in only")

    modules, rewriter = dict(model.named_modules()), Rewriter()
    readers = {} if keep_logits else _readers_of_logits(modules)
    # Children come first, since a parent's guards name their classes.
    patches = {
        name: install(module, rewriter, kinds, keep_logits or name in readers)
        for name, module in reversed(modules.items())
    }
    # A search for all modules of one class must find those without a patch too.
    classes = {base_of(module) for module in modules.values() if PATCH in vars(module)}
    for module in modules.values():
        if base_of(module) in classes:
            give_subclass(module)

    report = PatchReport()
    for name, module in modules.items():
        found = patches[name].findings
        if patches[name].methods:
            report.sources[name] = "\n".join(found.sources)
        for kind in patches[name].kinds:
            reason = (kind == "loss" and readers.get(name)) or found.reasons.get(kind)
            if kind in found.operators:
                current = ", ".join(found.current.get(kind, ())) or None
                report.fusions.append(Fusion(kind, name, current, ", ".join(found.operators[kind])))
            elif (kind != "gate" or reason or found.multiplies) and _resembles(module, kind):
                reason = reason or NOTHING_FOUND[kind]
            else:
                continue
            report.refusals += [Refusal(kind, name, reason)] if reason else []
    return report


def _resembles(module: nn.Module, kind: str) -> bool:
    return resembles(module, inspect.getattr_static(base_of(module), "forward"), kind)


def _readers_of_logits(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each language model whose result an outer module may read, why it keeps its logits."""
    reasons = {}
    for name in (name for name, module in modules.items() if name and _resembles(module, "loss")):
        path = name.split(".")
        for depth in range(len(path)):
            if not only_passes_on(outer := modules[".".join(path[:depth])], path[depth:]):
                reader = type(outer).__name__
                reasons[name] = f"{reader} may read its result, so it keeps its logits"
    return reasons


def unpatch(model: nn.Module) -> None:
    """Gives every patched block its own code back."""
    _check_model("unpatch", model)
    for module in model.modules():
        uninstall(module)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        got = type(model).__name__
        hint = "Of a pipeline, pass a part such as pipeline.unet"
        Checks(function).fail(f"model must be a torch.nn.Module, but got {got}. {hint}", TypeError)
