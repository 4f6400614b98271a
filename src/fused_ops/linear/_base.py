"""What the descriptions of the linear operators share.

The gated ones save gate and value, from which every gradient starts. So `x` is saved only for a
weight's gradient, and no bias is.
"""

import math
from abc import abstractmethod
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.formulas import (
    ACTIVATIONS,
    gated_product,
    stacked_linear,
)
from fused_ops._dispatch.operator import Call, Named, Operator
from fused_ops._dispatch.sharding import Labels, Rule
from fused_ops._runtime.torch_private import in_func_transform, is_recomputation_selective
from fused_ops.gated import act_mul
from fused_ops.linear._backward import (
    product_flops,
)

Bias = Tensor | None
WEIGHT_LABELS, BIAS_LABELS = ("hidden", None), ("hidden",)


def empty_rows(x: Tensor, columns: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns))


def row_rule(x: Tensor, parameters: dict[str, Labels], features: str | None) -> Rule:
    rows = range(x.dim() - 1)
    return Rule({**parameters, "x": [*rows, None]}, [[*rows, features]])


def plus(grad: Tensor, other: Tensor | None) -> Tensor:
    return grad if other is None else grad + other.reshape(grad.shape)


class Linear(Operator):
    casts_like_linear = True

    def check_input(self, x: Tensor, activation: str) -> None:
        self.checks.choice("activation", activation, ACTIVATIONS)
        self.checks.floating("x", x)
        self.checks.has_dimensions("x", x)

    @abstractmethod
    def composed(self, linear: Any, multiply: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Computes the result with separate functions, such as `F.linear` and `act_mul`."""

    def reference(self, *args: Any) -> Tensor:
        return self.composed(F.linear, gated_product, *args)

    def around_kernel(self, call: Call) -> Call:
        """A selective checkpoint can keep a product's result only if PyTorch computes it."""

        @self.with_defaults
        def unfused(*args: Any) -> Tensor:
            self.check(*args)
            return self.composed(F.linear, act_mul, *args)

        def choose(*args: Any) -> Any:
            if not is_recomputation_selective():
                return call(*args)
            is_special = in_func_transform() or not self.subclass_rules.keys().isdisjoint(
                map(type, args)
            )
            return (call if is_special else unfused)(*args)

        return choose

    def adding_out_bias(self, rule: Rule, out_bias: Bias) -> Rule:
        """The last layer's bias is added once, and not to each rank's partial sum."""
        if out_bias is not None:
            rule.local = lambda op, *local: op(**vars(self.named(local)) | {"out_bias": None})
            rule.finish = lambda result: result.add(out_bias)
        return rule

    def flops(self, x: Tensor, *args: Any) -> int:
        named = vars(self.named((x, *args)))
        return product_flops(x, *(arg for name, arg in named.items() if name.endswith("weight")))

    def batched(self, in_dims: Named, x: Tensor, *args: Any) -> Tensor:
        x_dim, *dims = vars(in_dims).values()
        x = x[None] if x_dim is None else x.movedim(x_dim, 0)
        if all(dim is None for dim in dims):
            result: Tensor = self.overload(x, *args)
            return result
        stacks = [a if d is None else a.movedim(d, 0) for a, d in zip(args, dims, strict=True)]
        rows = x.shape[1:-1]
        x = x.reshape(x.shape[0], math.prod(rows), x.shape[-1])
        result = self.composed(stacked_linear, act_mul, x, *stacks)
        return result.reshape(result.shape[0], *rows, result.shape[-1])
