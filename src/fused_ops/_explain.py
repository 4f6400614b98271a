"""Tells which path a call of an operator with weights takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_ops import experts, linear, lora
from fused_ops._dispatch.autocast import narrowed_arguments
from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.formulas import halves
from fused_ops._dispatch.operator import OPERATORS
from fused_ops._runtime.library import has_kernels
from fused_ops.linear._backward import row_count
from fused_ops.linear._mlp import GatedMlp

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "linear_glu": linear.linear_glu,
    "linear_act_mul": linear.linear_act_mul,
    "gated_mlp": linear.gated_mlp,
    "linear_act": linear.linear_act,
    "mlp": linear.mlp,
    "gated_experts": experts.gated_experts,
    "lora_linear": lora.lora_linear,
}
_PRODUCTS = {
    "few_rows": "our kernel for few rows",
    "hopper": "our grouped products",
    "grouped_mm": "PyTorch's grouped product",
    "each": "PyTorch's product for each expert, once the host has counted its rows",
}


@dataclass(frozen=True)
class Path:
    obstacle: str
    """Why the product and what follows it do not run as one kernel. Empty if they do."""
    products: str = ""
    """What multiplies for `gated_experts`: "few_rows", "hopper", "grouped_mm" or "each"."""

    @property
    def fused(self) -> bool:
        return not self.obstacle

    def __str__(self) -> str:
        by = f" (by {_PRODUCTS[self.products]})" if self.products else ""
        return f"fused{by}" if self.fused else f"not fused{by}: {self.obstacle}"


@dataclass(frozen=True)
class Explanation:
    forward: Path
    backward: Path

    def __str__(self) -> str:
        return f"forward {self.forward}\nbackward {self.backward}"


def explain(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says whether `function(*args, **kwargs)` would run a fused kernel, and if not, why.

    `function` is `linear_glu`, `linear_act_mul`, `gated_mlp`, `linear_act`, `mlp`,
    `gated_experts` or `lora_linear`. Autocast is taken into account.
    """
    name = getattr(function, "__name__", repr(function)).removesuffix(".default")
    Checks("explain").choice("function", name, _FUNCTIONS)
    bound = inspect.signature(_FUNCTIONS[name]).bind(*args, **kwargs)
    bound.apply_defaults()
    operator, x = OPERATORS[name], bound.args[0]
    with torch.no_grad():
        values = narrowed_arguments(operator, bound.args, x.device.type)
        operator.check(*values)
        if x.is_meta or not has_kernels(x):
            path = Path(f"this build has no kernels for {x.device}")
            return Explanation(path, path)
        values = [*operator.prepared(*values)] if isinstance(operator, GatedMlp) else values
        special: dict[str, Any] = {"gated_experts": _experts_paths, "lora_linear": _lora_paths}
        special |= dict.fromkeys(("linear_act", "mlp"), _ungated_paths)
        paths: Callable[..., Explanation] = special.get(name, _linear_paths)
        return paths(**vars(operator.named(values)))


def _experts_paths(
    index: Tensor, weight: Tensor, out_weight: Tensor, bias: Tensor | None, **_: Any
) -> Explanation:
    arguments = index.numel(), weight, out_weight, bias
    found = (torch.ops.fused_ops._experts_path(*arguments, backward) for backward in (False, True))
    return Explanation(*(Path(obstacle, products) for products, obstacle in found))


def _lora_paths(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, **_: Any) -> Explanation:
    grad = x.new_empty(row_count(x), len(weight))
    products = (x, weight, bias), (grad, weight.t(), None)
    return Explanation(*(Path(torch.ops.fused_ops._lora_obstacle(*p, len(a))) for p in products))


def _ungated_paths(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_weight: Tensor | None = None, **_: Any
) -> Explanation:
    return Explanation(*map(Path, torch.ops.fused_ops._mlp_obstacles(x, weight, bias, out_weight)))


def _linear_paths(x: Tensor, out_weight: Tensor | None = None, **named: Any) -> Explanation:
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
