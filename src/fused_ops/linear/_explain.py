"""Tells which path a call of a linear operator takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_ops import linear
from fused_ops._dispatch.autocast import narrowed
from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.formulas import halves
from fused_ops._dispatch.operator import OPERATORS
from fused_ops._runtime.library import has_kernels
from fused_ops.linear._backward import row_count

_NAMES = ("linear_glu", "linear_act_mul", "gated_mlp")


@dataclass(frozen=True)
class Path:
    obstacle: str
    """Why projection and gate do not run as one kernel. Empty if they do."""

    @property
    def fused(self) -> bool:
        return not self.obstacle

    def __str__(self) -> str:
        return "fused" if self.fused else f"not fused: {self.obstacle}"


@dataclass(frozen=True)
class Explanation:
    forward: Path
    backward: Path

    def __str__(self) -> str:
        return f"forward {self.forward}\nbackward {self.backward}"


def explain(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says whether `function(*args, **kwargs)` would run a fused kernel, and if not, why.

    `function` is `linear_glu`, `linear_act_mul` or `gated_mlp`. Autocast is taken into account.
    """
    name = getattr(function, "__name__", repr(function)).removesuffix(".default")
    Checks("explain").choice("function", name, _NAMES)
    bound = inspect.signature(getattr(linear, name)).bind(*args, **kwargs)
    bound.apply_defaults()
    with torch.no_grad():
        values = narrowed(bound.args, bound.args[0].device.type)
        OPERATORS[name].check(*values)
        return _paths(**dict(zip(bound.arguments, values, strict=True)))


def _paths(x: Tensor, out_weight: Tensor | None = None, **named: Any) -> Explanation:
    if x.is_meta or not has_kernels(x):
        path = Path(f"this build has no kernels for {x.device}")
        return Explanation(path, path)

    part = named.get("gate")
    if part is None:
        parameters = [named[f"{a}_{b}"] for b in ("weight", "bias") for a in ("gate", "value")]
    else:
        biases = (None, None) if named["bias"] is None else halves(named["bias"], 0, part)
        parameters = [*halves(named["weight"], 0, part), *biases]
    forward = Path(torch.ops.fused_ops._projection_obstacle(x, *parameters, part == "even"))
    if out_weight is None:
        return Explanation(forward, Path("only gated_mlp has a product to fuse there"))
    grad = x.new_empty(row_count(x), len(out_weight))
    return Explanation(forward, Path(torch.ops.fused_ops._backward_obstacle(grad, out_weight)))
