"""Rewrites parts of a model that someone else wrote. docs/patch.md has the design."""

from collections.abc import Iterable

from torch import nn

from fused_ops._dispatch.checks import Checks
from fused_ops.patching._install import install, uninstall
from fused_ops.patching._patterns import PATTERNS
from fused_ops.patching._report import Fusion, PatchReport

__all__ = ["Fusion", "PatchReport", "patch", "unpatch"]


def patch(model: nn.Module, *, only: str | Iterable[str] | None = None) -> PatchReport:
    """Makes the model's gated blocks call fused operators, in place.

    A block is recognised by what it computes, and left alone when in doubt. Parameters, state dict
    keys and hooks stay as they are. Patching again is harmless.

    Args:
        model: Any module.
        only: The kinds of fusion to apply, by default all. There is one: "gate".
    """
    _check_model("patch", model)
    kinds = list(PATTERNS if only is None else [only] if isinstance(only, str) else only)
    for kind in kinds:
        Checks("patch").choice("only", kind, PATTERNS)

    report = PatchReport()
    for name, module in model.named_modules():
        for kind, found in install(module, kinds).items():
            if found.operators:
                report.fusions.append(Fusion(kind, name, ", ".join(found.current) or None))
            if kind != "gate":  # The other fields describe gated blocks alone.
                continue
            if found.operators:
                report.operators[name] = ", ".join(found.operators)
            elif found.refusal and PATTERNS[kind].resembles(module):
                report.skipped[name] = found.refusal
    return report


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
