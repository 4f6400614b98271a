"""The descriptions of welsch_loss with a weight, or with a tensor for beta."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch import autocast, binary
from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.formulas import SATURATION, expm1
from fused_ops._dispatch.layout import is_known_true
from fused_ops._dispatch.operator import (
    Gradients,
    Named,
    batch_size,
    differentiate,
    on_meta,
)
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule, aligned
from fused_ops.welsch._plain import WelschOperator, check_options, empty_loss

Beta = float | Tensor
Weight = Tensor | None


def _total_weight(weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    sizes = zip_longest(reversed(shape), reversed(weight.shape), fillvalue=1)
    return weight.sum(dtype=dtype) * math.prod(
        size for size, own in sizes if is_known_true(own == 1)
    )


def _over_weight(total: Tensor, weight: Tensor) -> Tensor:
    """It is 0 where nothing has weight, and so is its gradient."""
    return torch.where(weight == 0, 0, total / torch.where(weight == 0, 1, weight))


@dataclass(frozen=True)
class _PositiveSample(Sample):
    """Its beta and its weight change along the last dimension, and stay away from 0."""

    def companions(self, x: Tensor) -> list[Tensor]:
        others = (x.new_empty(x.shape[-1:]).uniform_(1, 3) for _ in self.tensors[2:])
        return [2 * torch.randn_like(x), *others]


class WeightedWelschLoss(WelschOperator):
    samples = (
        _PositiveSample(
            "welsch_weighted",
            "welsch_loss",
            ("input", "target", "weight"),
            {"beta": 2.5},
            sums=True,
            suffix="weighted",
        ),
    )

    def check(
        self, input: Tensor, target: Tensor, beta: Beta, reduction: str, weight: Weight
    ) -> None:
        check_options(self.checks, 1 if isinstance(beta, Tensor) else beta, reduction)
        self.checks.broadcast("input", input, "target", target)
        both = binary.combined(input, target)
        for name, tensor in (("beta", beta), ("weight", weight)):
            if isinstance(tensor, Tensor):
                self.checks.floating(name, tensor)
                if tensor.dim() > 0:
                    self.checks.same_device(name, tensor, "input", input if input.dim() else target)
                self.checks.broadcasts_to(name, tensor, both.shape)

    def fake(
        self, input: Tensor, target: Tensor, beta: Beta, reduction: str, weight: Weight
    ) -> Tensor:
        return empty_loss(input, target, reduction)

    def reference(
        self, input: Tensor, target: Tensor, beta: Beta, reduction: str, weight: Weight
    ) -> Tensor:
        both = binary.combined(input, target)
        dtype = widened(both.exact)
        residual = input.to(dtype) - target.to(dtype)
        beta = beta.to(both.device, dtype) if isinstance(beta, Tensor) else beta
        if weight is not None:
            weight = weight.to(both.device, dtype)
            residual = torch.where((weight == 0) & residual.isnan(), 0, residual)
        # Masking the residual keeps inf * 0 out of beta's gradient.
        is_far = (residual / beta).abs() > SATURATION
        z = torch.where(is_far, SATURATION, torch.where(is_far, 0, residual) / beta)
        loss = -expm1(-z * z) if weight is None else -expm1(-z * z) * weight
        if reduction == "sum":
            loss = loss.sum()
        elif reduction == "mean" and weight is not None:
            loss = _over_weight(loss.sum(), _total_weight(weight, loss.shape, dtype))
        elif reduction == "mean":
            loss = loss.mean()
        return loss.to(both.promoted)

    def backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        input, target, beta, reduction, weight = args
        found: dict[str, Tensor] = {}
        if needs.weight:  # Weights are seldom trained.
            only = Named(**dict.fromkeys(self.schema.names, False) | {"weight": True})
            detached = (a.detach() if isinstance(a, Tensor) else a for a in (input, target, beta))
            named = self.named((*detached, reduction, weight.detach().requires_grad_()))
            found = differentiate(self.reference, only, grad, **vars(named))

        both = binary.combined(input, target)
        factors = grad.to(widened(both.exact))
        if reduction == "mean" and weight is None:
            factors = factors / math.prod(both.shape)
        elif reduction == "mean":
            factors = _over_weight(factors, _total_weight(weight, both.shape, factors.dtype))
        factors = factors if weight is None else factors * weight.to(both.device, factors.dtype)
        parts = (1.0, beta) if isinstance(beta, Tensor) else (beta, None)
        if needs.beta:
            of_beta = _gradient(factors, input, target, *parts, True)
            found["beta"] = of_beta.expand(beta.shape) if of_beta.dim() == 0 else of_beta
            found["beta"] = found["beta"].to(beta.device)
        if needs.input or needs.target:
            pair = binary.for_backward(input, target, needs.input, needs.target)
            found["input"] = _gradient(factors, *pair, *parts, False)
        return found | ({"target": -found["input"]} if needs.target else {})

    def batched(self, in_dims: Named, *args: Any) -> Tensor:
        dims = vars(in_dims).values()
        example = self.fake(*map(on_meta, args, dims))
        shape = binary.combined(*map(on_meta, args[:2], dims)).shape
        input, target, beta, reduction, weight = (
            binary.align_batch(arg, dim, len(shape)) for arg, dim in zip(args, dims, strict=True)
        )
        device = binary.combined(input, target).device
        whole = batch_size(in_dims, *args), *shape
        input = input.to(device, widened(torch.promote_types(input.dtype, target.dtype)))
        loss: Tensor = self.overload(input.expand(whole), target, beta, "none", weight)
        if reduction != "none":
            total = loss.unsqueeze(-1).flatten(1).sum(1)
            if reduction == "sum" or weight is None:
                loss = total if reduction == "sum" else total / math.prod(shape)
            else:
                weights = weight.to(device, total.dtype).expand(whole)
                loss = _over_weight(total, weights.unsqueeze(-1).flatten(1).sum(1))
        return loss.to(
            widened(example.dtype) if autocast.is_enabled(device.type) else example.dtype
        )

    def sharding(self, *args: Any) -> Rule:
        input, target, beta, reduction, weight = args
        shape = binary.combined(input, target).shape
        rule = binary.sharding(reduction == "none", input=input, target=target)
        others = {"beta": beta, "weight": weight}
        rule.arguments |= {n: aligned(t, shape) for n, t in others.items() if isinstance(t, Tensor)}
        if reduction != "mean":
            return rule

        def sum_and_weight(
            op: Callable[..., Tensor], a: Tensor, b: Tensor, beta: Beta, _: str, weight: Weight
        ) -> Tensor:
            both = binary.combined(a, b)
            dtype = widened(both.exact)
            total = op(a.to(dtype), b.to(dtype), beta, "sum", weight)
            weight = total.new_ones(()) if weight is None else weight
            return torch.stack([total, _total_weight(weight, both.shape, dtype)])

        def mean(sums: Any) -> Tensor:
            total, of_weights = sums.unbind()
            quotient = total / of_weights if weight is None else _over_weight(total, of_weights)
            result: Tensor = quotient.to(self.fake(*map(on_meta, args)).dtype)
            return result

        return Rule(rule.arguments, [[None]], sum_and_weight, [[2]], mean)


class WelschLossWithTensorBeta(WeightedWelschLoss):
    samples = (
        _PositiveSample(
            "welsch_tensor_beta",
            "welsch_loss",
            ("input", "target", "beta"),
            {"reduction": "none"},
            sums=True,
            suffix="tensor_beta",
        ),
    )


def _gradient_fake(
    factors: Tensor, input: Tensor, target: Tensor, beta: float, betas: Weight, of_beta: bool
) -> Tensor:
    both = binary.combined(input, target)
    dtype = widened(both.exact) if of_beta else both.exact
    if of_beta and betas is not None and is_known_true(betas.numel() == 1):
        return input.new_empty((), dtype=dtype, device=both.device)
    return binary.empty_result(input, target, dtype)


_gradient = register_private("_welsch_loss_gradient", _gradient_fake)
