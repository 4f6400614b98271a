"""Rewrites the gated blocks of a model that someone else wrote. docs/patch.md has the design."""

import dis
import inspect
import types
from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from fused_ops._checks import Checks
from fused_ops.patching._install import gate_method, install, patch_of, uninstall
from fused_ops.patching._program import NoProductError, UnsupportedError
from fused_ops.patching._trace import is_from_torch

_GATE_WORDS = {
    "gelu",
    "silu",
    "sigmoid",
    "relu",
    "glu",
    "act",
    "act_fn",
    "activation",
    "activation_fn",
}


@dataclass
class PatchReport:
    """Modules go by the names that `named_modules()` gives them."""

    operators: dict[str, str] = field(default_factory=dict)
    """For each patched module, the operator that it runs while nothing is attached to it."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each module that looks like a gated block was left alone."""

    @property
    def patched(self) -> list[str]:
        return list(self.operators)

    def __str__(self) -> str:
        lines = [f"fused_ops patched {len(self.operators)} modules and skipped {len(self.skipped)}"]
        for verb, details in (("patched with", self.operators), ("skipped, since", self.skipped)):
            groups = defaultdict(list)
            for name, detail in details.items():
                groups[detail].append(name or "the model itself")
            for detail, names in groups.items():
                shown = names if len(names) <= 3 else [names[0], "...", names[-1]]
                lines.append(f"  {len(names)} {verb} {detail}: {', '.join(shown)}")
        return "\n".join(lines)


def patch(model: nn.Module) -> PatchReport:
    """Makes the model's gated blocks call fused operators, in place.

    A block is recognised by what it computes, and left alone when in doubt. Parameters, state dict
    keys and hooks stay as they are. Patching again changes nothing.
    """
    _check_model("patch", model)
    report = PatchReport()
    for name, module in model.named_modules():
        method = inspect.getattr_static(type(module), gate_method(module))
        if not isinstance(method, types.FunctionType) or is_from_torch(method):
            continue
        try:
            _check_experts(module)
            report.operators[name] = ", ".join((patch_of(module) or install(module)).operators)
        except NoProductError:
            pass
        except UnsupportedError as reason:
            if _looks_gated(module, method):
                report.skipped[name] = str(reason)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every patched block its own code back."""
    _check_model("unpatch", model)
    for module in model.modules():
        if applied := patch_of(module):
            uninstall(module, applied)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        got = type(model).__name__
        hint = "Of a pipeline, pass a part such as pipeline.unet"
        Checks(function).fail(f"model must be a torch.nn.Module, but got {got}. {hint}", TypeError)


def _check_experts(module: nn.Module) -> None:
    """transformers gives all experts an `_apply_gate`, even those that never call it."""
    if gate_method(module) == "forward" or patch_of(module):
        return
    if not getattr(module, "has_gate", True):
        raise UnsupportedError("its experts have no gate")
    mode = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if (
        mode == "eager"
        and "_apply_gate" not in inspect.unwrap(type(module).forward).__code__.co_names
    ):
        raise UnsupportedError('the "eager" experts mode has its gate inside a loop over data')


def _looks_gated(module: nn.Module, method: types.FunctionType) -> bool:
    """Only keeps the report short: it has weights, a product and something like an activation."""
    if gate_method(module) != "forward":
        return getattr(module, "has_gate", True)
    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
    multiplies = "mul" in code.co_names or any(
        i.opname.endswith("_MULTIPLY") or (i.opname == "BINARY_OP" and i.argrepr in ("*", "*="))
        for i in dis.get_instructions(code)
    )
    has_activation = not _GATE_WORDS.isdisjoint(code.co_names) or any(
        "activation" in type(child).__module__ for child in module.children()
    )
    has_weights = any(parameter.dim() > 1 for parameter in module.parameters())
    is_stack = any(isinstance(child, nn.ModuleList) for child in module.children())
    return multiplies and has_activation and has_weights and not is_stack
