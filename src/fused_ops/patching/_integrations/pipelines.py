"""The pipelines of diffusers and transformers, which hold modules without being one."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fused_ops._dispatch.checks import Checks


def named_modules(function: str, model: Any) -> dict[str, nn.Module]:
    """In a pipeline, each name starts with that of a part, such as "unet" or "model"."""
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    parts = getattr(model, "components", None)
    parts = parts if isinstance(parts, Mapping) else {"model": getattr(model, "model", None)}
    seen: set[nn.Module] = set()
    roots = ((name, part) for name, part in parts.items() if isinstance(part, nn.Module))
    found = dict(pair for name, part in roots for pair in part.named_modules(seen, name))
    if not found:
        got = type(model).__name__
        Checks(function).fail(
            f"model must be a torch.nn.Module or a pipeline, but got {got}", TypeError
        )
    return found
