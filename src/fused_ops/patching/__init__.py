"""Rewrites parts of a model that someone else wrote. docs/architecture.md has the design."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from fused_ops._dispatch.checks import Checks
from fused_ops.patching._graphs.methods import generates
from fused_ops.patching._install import base_of, give_subclass, install, uninstall
from fused_ops.patching._integrations.pipelines import named_modules
from fused_ops.patching._report import Fusion, PatchReport, Refusal
from fused_ops.patching._reporting import ancestors, report_of
from fused_ops.patching._rewriting.expectations import resembles
from fused_ops.patching._rewriting.findings import KINDS
from fused_ops.patching._rewriting.logits import only_passes_on
from fused_ops.patching._rewriting.module import Options, Rewriter
from fused_ops.patching._tracing.guards import PATCH

__all__ = ["Fusion", "PatchReport", "Refusal", "patch", "unpatch"]

_NO_HEAD = (
    "no module has both a known head and a cross-entropy of its own, so any logits are built. "
    "Name the output layer with head="
)


def patch(
    model: Any,
    *,
    only: str | Iterable[str] | None = None,
    keep_logits: bool = True,
    head: str | None = None,
    graphs: bool = False,
) -> PatchReport:
    """Fuses a model's MLPs, experts, adapters, norms, rotations, linear attention and loss.

    It works in place. Each part is recognised by what it computes, and left alone when in doubt.
    Parameters, state dict keys and hooks stay as they are. Patching again is harmless.

    Args:
        model: Any module, or a pipeline of diffusers or transformers.
        only: The kinds of fusion to apply, by default all. They are "gate", "norm", "rotary",
            "loss", "experts", "lora", "mlp" and "linear_attention".
        keep_logits: If False, a language model that is called with labels in training mode never
            builds its logits, and returns None in their place.
        head: The name of the output layer, as in `named_modules()`, if the model does not say it.
        graphs: Whether repeated calls without gradients, and the steps of `generate`, are replayed
            as CUDA graphs. A replay cannot see a global variable that the model's code reads.
    """
    modules, rewriter = named_modules("patch", model), Rewriter()
    kinds = tuple(KINDS if only is None else [only] if isinstance(only, str) else only)
    for kind in kinds:
        Checks("patch").choice("only", kind, KINDS)
    for name, flag in (("keep_logits", keep_logits), ("graphs", graphs)):
        if not isinstance(flag, bool):
            Checks("patch").fail(f"{name} must be a bool, but got {flag!r}", TypeError)
    if not keep_logits and "loss" not in kinds:
        Checks("patch").fail("keep_logits=False needs 'loss' among the kinds in only")
    if head is not None and not (isinstance(head, str) and head and head in modules):
        Checks("patch").fail(f"head must name a module inside the model, but got {head!r}")

    heads = dict(ancestors(head or ""))
    language_models = [name for name in modules if _has_loss(modules[name], heads.get(name))]
    readers = {} if keep_logits else _readers_of_logits(modules, language_models)

    def options_for(name: str) -> Options:
        is_outermost = not any(outer in modules for outer, _ in ancestors(name))
        replays = graphs and (is_outermost or generates(modules[name]))
        return Options(kinds, keep_logits or name in readers, heads.get(name), replays)

    # Children come first, since a parent's guards name their classes.
    patches = {
        name: install(module, rewriter, options_for(name))
        for name, module in reversed(modules.items())
    }
    # A search for all modules of one class must find those without a patch too.
    classes = {base_of(module) for module in modules.values() if PATCH in vars(module)}
    for module in modules.values():
        if base_of(module) in classes:
            give_subclass(module)

    report = report_of(modules, patches, readers)
    if not (keep_logits or language_models):
        report.refusals.append(Refusal("loss", "", _NO_HEAD))
        warnings.warn(f"fused_ops.patch: {_NO_HEAD}", stacklevel=2)
    return report


def _has_loss(module: nn.Module, head: str | None) -> bool:
    return resembles(module, inspect.getattr_static(base_of(module), "forward"), "loss", head)


def _readers_of_logits(modules: Mapping[str, nn.Module], names: Iterable[str]) -> dict[str, str]:
    """For each language model whose result an outer module may read, why it keeps its logits."""
    return {
        name: f"{type(modules[outer]).__name__} may read its result, so it keeps its logits"
        for name in names
        for outer, path in ancestors(name)
        if outer in modules and not only_passes_on(modules[outer], path.split("."))
    }


def unpatch(model: Any) -> None:
    """Gives every patched block its own code back."""
    for module in named_modules("unpatch", model).values():
        uninstall(module)
