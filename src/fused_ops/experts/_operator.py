"""The description of gated_experts. `rest` is what `Experts` holds."""

from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.formulas import GATE_PARTS
from fused_ops._dispatch.layout import is_known_true
from fused_ops._dispatch.operator import Gradients, Named, Operator, batch_first, batch_size
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.sharding import Labels, Rule
from fused_ops.experts._formula import Experts, mixture
from fused_ops.experts._samples import SAMPLES
from fused_ops.gated import check_gate

_SPARE_ROWS = 128  # As in csrc/core/routing.h.
_STACKS = "weight", "out_weight", "bias", "out_bias"
_DIFFERENTIABLE = "x", "scores", *_STACKS


def _is_too_large(size: int) -> bool:
    """A dynamic size is left to the kernel's check, so that a graph needs no bound for it."""
    return isinstance(size, int) and size > 2**30


def _product_flops(index: Tensor, weight: Tensor) -> int:
    """The FLOPs of one product with this weight, if every token is routed to all its choices."""
    return 2 * index.numel() * weight.shape[1] * weight.shape[2]


class GatedExperts(Operator):
    casts_like_linear = True
    intermediates = ("projections",)
    samples = SAMPLES

    def check(self, x: Tensor, index: Tensor, scores: Tensor, *rest: Any) -> None:
        checks, experts = self.checks, Experts(*rest)
        check_gate(checks, experts.activation, experts.limit, experts.offset)
        checks.choice("gate", experts.gate, GATE_PARTS)
        checks.rows("x", x)
        weight, features = experts.weight, x.shape[-1]
        checks.like_x("weight", weight, x)
        if (
            weight.dim() != 3
            or is_known_true(weight.shape[1] % 2 != 0)
            or is_known_true(weight.shape[2] != features)
        ):
            shapes = f"[experts, 2 * width, {features}], but got {list(weight.shape)}"
            checks.fail(f"weight must have shape {shapes}")
        count, packed, _ = weight.shape
        if _is_too_large(count) or _is_too_large(packed):
            checks.fail("weight has a size above 2^30")
        others = (count, features, packed // 2), (count, packed), (count, features)
        for name, shape in zip(_STACKS[1:], others, strict=True):
            if (tensor := getattr(experts, name)) is not None:
                checks.like_x(name, tensor, x)
                checks.shape(name, tensor, shape)

        checks.integer("index", index)
        checks.same_device("index", index, "x", x)
        checks.has_dimensions("index", index)
        checks.shape("index", index, (*x.shape[:-1], index.shape[-1]))
        if _is_too_large(index.numel()):
            checks.fail("index has more than 2^30 elements")
        checks.floating("scores", scores)
        checks.same_device("scores", scores, "x", x)
        checks.shape("scores", scores, index.shape)

    def fake(self, x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(x.shape)

    def fake_intermediates(
        self, x: Tensor, index: Tensor, scores: Tensor, weight: Tensor, *_: Any
    ) -> list[Tensor]:
        return [x.new_empty(_SPARE_ROWS + index.numel(), weight.shape[1])]

    def reference(self, x: Tensor, index: Tensor, scores: Tensor, *rest: Any) -> Tensor:
        return mixture(x, index, scores, Experts(*rest))

    def is_cast_by_autocast(self, name: str, argument: Any) -> bool:
        return name != "scores"

    def flops(
        self, x: Tensor, index: Tensor, scores: Tensor, weight: Tensor, out_weight: Tensor, *_: Any
    ) -> int:
        return _product_flops(index, weight) + _product_flops(index, out_weight)

    def backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        wanted = (getattr(needs, name) for name in _DIFFERENTIABLE)
        grads = _backward(grad, args[-1], *args[:-1], *wanted)
        return dict(zip(_DIFFERENTIABLE, grads, strict=True))

    def batched(self, in_dims: Named, *args: Any) -> Tensor:
        """Where the examples have weights of their own, those become further experts."""
        size, given, dims = batch_size(in_dims, *args), vars(self.named(args)), vars(in_dims)
        has_own = any(dims[name] is not None for name in _STACKS)
        for name in ("x", "index", "scores", *_STACKS * has_own):
            if given[name] is not None:
                given[name] = batch_first(given[name], dims[name], size)
        if has_own:
            index, count = given["index"], given["weight"].shape[1]
            firsts = count * torch.arange(size, device=index.device)
            moved = index + firsts.view(size, *[1] * (index.dim() - 1))
            given["index"] = torch.where((index >= 0) & (index < count), moved, -1)
            given |= {n: given[n].flatten(0, 1) for n in _STACKS if given[n] is not None}
        result: Tensor = self.overload(*given.values())
        return result

    def sharding(self, x: Tensor, *_: Any) -> Rule:
        tokens = [*range(x.dim() - 1), None]
        weights, biases = ("experts", None, None), ("experts", None)
        labels: dict[str, Labels] = dict(
            zip(_STACKS, (weights, weights, biases, biases), strict=True)
        )
        labels |= dict.fromkeys(("x", "index", "scores"), tokens)

        def by_expert(first: int, shards: int) -> Rule:
            return Rule(labels, [tokens], lambda op, x, index, *rest: op(x, index - first, *rest))

        return Rule(labels, [tokens], in_parts=("experts", by_expert))


def _empty_gradient(tensor: Tensor, is_weight: bool) -> Tensor:
    if (
        is_weight
        and is_known_true(tensor.stride(1) == 1)
        and not is_known_true(tensor.stride(2) == 1)
    ):
        return tensor.new_empty(tensor.mT.shape).mT
    return tensor.new_empty(tensor.shape)


def _backward_fake(
    grad: Tensor, projections: Tensor, x: Tensor, index: Tensor, scores: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    experts, needs = Experts(*rest[: -len(_DIFFERENTIABLE)]), rest[-len(_DIFFERENTIABLE) :]
    tensors = x, scores, *(getattr(experts, name) for name in _STACKS)
    return tuple(
        _empty_gradient(tensor, name.endswith("weight"))
        if needed and tensor is not None
        else (x if tensor is None else tensor).new_empty(0)
        for name, tensor, needed in zip(_DIFFERENTIABLE, tensors, needs, strict=True)
    )


def _backward_flops(
    grad: Tensor, projections: Tensor, x: Tensor, index: Tensor, scores: Tensor, *rest: Any
) -> int:
    needs_x, _, needs_weight, needs_out_weight, *_ = rest[-len(_DIFFERENTIABLE) :]
    first, last = (_product_flops(index, weight) for weight in rest[:2])
    return int((needs_x + needs_weight) * first + (1 + needs_out_weight) * last)


_backward = register_private("_gated_experts_backward", _backward_fake, _backward_flops)
