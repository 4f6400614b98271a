"""The gradients of `linear_cross_entropy`, added up over chunks of rows in at least float32."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.registration import register_private
from fused_ops._runtime.library import LIBRARY
from fused_ops.losses import _kernels as kernels
from fused_ops.losses._formulas import Options

# The bias is a weight whose inputs are ones. So many make an aligned row.
_BIAS_INPUTS = 8


def _multiplies_into_float32(x: Tensor) -> bool:
    if x.is_cuda and x.dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(x.device) >= (8, 0)
    is_half = x.is_cuda and x.dtype == torch.float16
    return is_half and not torch.backends.cuda.matmul.allow_fp16_accumulation


def _empty_totals(x: Tensor, weight: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    shapes = as_rows(x).shape, weight.shape, (weight.shape[0], _BIAS_INPUTS)
    return [
        x.new_empty(shape if needed else 0, dtype=widened(x.dtype))
        for shape, needed in zip(shapes, needs, strict=True)
    ]


class Totals:
    """Of the matrix `x`, the weight and the bias. One that is not needed has no elements."""

    def __init__(self, x: Tensor, weight: Tensor, needs: Sequence[bool]) -> None:
        self.tensors = _empty_totals(x, weight, needs)
        if len(x) == 0:
            self.tensors = [total.zero_() for total in self.tensors]
        as_they_are = _multiplies_into_float32(x)
        self._dtype = x.dtype if as_they_are else widened(x.dtype)
        self._options: dict[str, Any] = {"out_dtype": torch.float32} if as_they_are else {}
        self._x, self._weight = x, weight.to(self._dtype) if needs[0] else weight
        # cuBLAS is several times slower unless sizes are multiples of 8, so the rest goes apart.
        ends = 0, len(weight) - len(weight) % (8 if as_they_are else 1), len(weight)
        self._parts = [slice(*pair) for pair in pairwise(ends) if pair[0] < pair[1]]

    def add(self, first: int, grad: Tensor, scaled: tuple[Tensor, Tensor] | None = None) -> None:
        """`grad` is that of the logits from row `first` on. The chunks must come in order.

        With `scaled`, each of its rows is still to be multiplied. That has the factors and targets.
        """
        rows, grad = slice(first, first + len(grad)), grad.to(self._dtype)
        of_x, of_weight, of_bias = self.tensors
        if of_x.numel():
            for classes in self._parts:
                self._multiply(of_x[rows], grad[:, classes], self._weight[classes], classes.start)
            if scaled:
                of_x[rows].mul_(scaled[0])
        if of_weight.numel():
            self._add_product(of_weight, first, grad, self._x[rows].to(self._dtype), scaled)
        if of_bias.numel():
            self._add_product(of_bias, first, grad, grad.new_ones(len(grad), _BIAS_INPUTS), scaled)

    def _add_product(
        self,
        total: Tensor,
        first: int,
        grad: Tensor,
        x: Tensor,
        scaled: tuple[Tensor, Tensor] | None,
    ) -> None:
        right = kernels.scale_rows(x, scaled[0][:, 0], None) if scaled else x
        for classes in self._parts:
            self._multiply(total[classes], grad[:, classes].T, right, first)
        if scaled:
            kernels.restore_target_terms(total, grad, scaled[0], x, scaled[1])

    def _multiply(self, total: Tensor, left: Tensor, right: Tensor, terms_so_far: int) -> None:
        if terms_so_far == 0:
            torch.mm(left, right, out=total, **self._options)
        else:
            torch.addmm(total, left, right, out=total, **self._options)


def gradients(totals: Sequence[Tensor], factor: Tensor, x: Tensor) -> dict[str, Tensor]:
    """Each needed total times the factor, rounded once."""
    named = zip(("x", "weight", "bias"), totals, strict=True)
    found = {name: kernels.scale_rows(t, factor, x.dtype) for name, t in named if t.dim() == 2}
    if "x" in found:
        found["x"] = found["x"].view(x.shape)
    if "bias" in found:
        found["bias"] = found["bias"][:, 0].clone()
    return found


def _run(
    grad: Tensor, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    options, shape = Options(*rest[:-3]), target.shape
    x, target = as_rows(x), target.long().flatten().contiguous()
    grad = grad.flatten().contiguous() if grad.dim() else grad
    totals, terms = Totals(x, weight, rest[-3:]), [x.new_empty(2, 0, dtype=widened(x.dtype))]
    arguments = x, weight, target, bias, options.ignore_index, *options[2:]
    first = 0
    while first < len(x):
        own_terms, logits_grad, scales = kernels.chunk_from(grad, first, *arguments)
        end = first + len(logits_grad)
        totals.add(first, logits_grad, (scales, target[first:end]) if len(scales) else None)
        terms.append(own_terms)
        first = end
        del logits_grad  # Before the next chunk's is made.
    loss, sums = kernels.reduce_terms(torch.cat(terms, 1), options.reduction)
    return loss.view(shape) if options.reduction == "none" else loss, sums, *totals.tensors


def _fake(
    grad: Tensor, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    reduction, dtype = Options(*rest[:-3]).reduction, widened(x.dtype)
    loss = x.new_empty(target.shape if reduction == "none" else (), dtype=dtype)
    sums = x.new_empty(2 if reduction == "mean" else 0, dtype=dtype)
    return loss, sums, *_empty_totals(x, weight, rest[-3:])


def _flops(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> int:
    needs_x, needs_weight, _ = rest[-3:]
    return int(2 * x.numel() * weight.shape[0] * (1 + needs_x + needs_weight))


# One node in a graph, so that the number of rows may be dynamic.
_DEFINITIONS = torch.library.Library("fused_ops", "FRAGMENT")
_DEFINITIONS.define(
    "_linear_cross_entropy_totals(Tensor grad, Tensor x, Tensor weight, Tensor target, "
    "Tensor? bias, int ignore_index, str reduction, float label_smoothing, float? softcap, "
    "float z_loss, bool needs_x, bool needs_weight, bool needs_bias) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
LIBRARY.impl("_linear_cross_entropy_totals", _run, "CompositeExplicitAutograd")
loss_and_totals = register_private("_linear_cross_entropy_totals", _fake, _flops)
"""The loss, a mean's sums, and `Totals` where `grad` is the gradient of every row's loss."""
