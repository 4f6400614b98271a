"""The gradients of a head, added up over chunks of rows in at least float32."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.registration import register_private
from fused_ops.losses import _kernels as kernels
from fused_ops.losses._formulas import Options

# The bias is treated as a weight whose inputs are ones. This many ones make an aligned row.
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
    """The summed gradients of `x`, the weight and the bias.

    One that is not needed has no elements.
    """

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


def gain(x: Tensor, z_loss: float = 0.0) -> float:
    """What the logits' gradient is multiplied by, while the result's own gradient is not known.

    In float16 it keeps small probabilities from underflowing, and leaves room for the z-loss.
    """
    return 2.0 ** (10 - math.ceil(math.log2(1 + 512 * z_loss))) if x.dtype == torch.float16 else 1.0


def gradients(totals: Sequence[Tensor], factor: Tensor, x: Tensor) -> dict[str, Tensor]:
    """Each needed total times the factor, rounded once."""
    named = zip(("x", "weight", "bias"), totals, strict=False)
    found = {name: kernels.scale_rows(t, factor, x.dtype) for name, t in named if t.dim() == 2}
    if "x" in found:
        found["x"] = found["x"].view(x.shape)
    if "bias" in found:
        found["bias"] = found["bias"][:, 0].clone()
    return found


def _terms_and_totals(
    grads: Sequence[Tensor | None],
    layer: Sequence[Any],
    options: Sequence[Any],
    needs: Sequence[bool],
) -> tuple[Tensor, list[Tensor]]:
    """`grads` are those of each row's two terms, and `layer` is x, weight, target and bias."""
    x, weight, target, bias = layer
    x, target = as_rows(x), target.long().flatten().contiguous()
    grads = [g.flatten().contiguous() if g is not None and g.dim() else g for g in grads]
    totals, terms = Totals(x, weight, needs), [x.new_empty(2, 0, dtype=widened(x.dtype))]
    arguments, first = (*grads, x, weight, target, bias, *options), 0
    while first < len(x):
        own_terms, logits_grad, scales = kernels.chunk_from(first, *arguments)
        end = first + len(logits_grad)
        totals.add(first, logits_grad, (scales, target[first:end]) if len(scales) else None)
        terms.append(own_terms)
        first = end
        del logits_grad  # This is freed before the next chunk's is made.
    return torch.cat(terms, 1), totals.tensors


def _run_loss(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    layer, options, needs = args[:4], Options(*args[4:-3]), args[-3:]
    of_chunks = options.ignore_index, *options[2:], None
    terms, totals = _terms_and_totals((grad, None), layer, of_chunks, needs)
    loss, sums = kernels.reduce_terms(terms, options.reduction)
    return loss.view(layer[2].shape) if options.reduction == "none" else loss, sums, *totals


def _fake_loss(
    grad: Tensor, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    reduction, dtype = Options(*rest[:-3]).reduction, widened(x.dtype)
    loss = x.new_empty(target.shape if reduction == "none" else (), dtype=dtype)
    sums = x.new_empty(2 if reduction == "mean" else 0, dtype=dtype)
    return loss, sums, *_empty_totals(x, weight, rest[-3:])


def _run_log_probs(grad: Tensor, entropy_grad: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    layer, (ignore_index, temperature, softcap), needs = args[:4], args[4:-3], args[-3:]
    of_chunks = ignore_index, 0.0, softcap, 0.0, temperature
    terms, totals = _terms_and_totals((grad, entropy_grad), layer, of_chunks, needs)
    return *(term.view(layer[2].shape).clone() for term in terms), *totals


def _fake_log_probs(
    grad: Tensor, entropy_grad: Tensor | None, x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    terms = (x.new_empty(x.shape[:-1], dtype=widened(x.dtype)) for _ in range(2))
    return *terms, *_empty_totals(x, weight, rest[-3:])


def _flops(x: Tensor, weight: Tensor, *rest: Any) -> int:
    needs_x, needs_weight, _ = rest[-3:]
    return int(2 * x.numel() * weight.shape[0] * (1 + needs_x + needs_weight))


_DEFINITIONS = torch.library.Library("fused_ops", "FRAGMENT")


def _define(
    name: str, grads: str, options: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Defines an operator. As one node of a graph, it lets the number of rows be dynamic."""
    _DEFINITIONS.define(
        f"{name}({grads}, Tensor x, Tensor weight, Tensor target, Tensor? bias, int ignore_index, "
        f"{options}, bool needs_x, bool needs_weight, bool needs_bias) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    _DEFINITIONS.impl(name, run, "CompositeExplicitAutograd")
    return register_private(name, fake, lambda *args: _flops(*args[grads.count("Tensor") :]))


loss_and_totals = _define(
    "_linear_cross_entropy_totals",
    "Tensor grad",
    "str reduction, float label_smoothing, float? softcap, float z_loss",
    _run_loss,
    _fake_loss,
)
"""The loss, a mean's sums, and `Totals` where `grad` is the gradient of every row's loss."""
log_probs_and_totals = _define(
    "_linear_log_probs_totals",
    "Tensor grad, Tensor? entropy_grad",
    "float temperature, float? softcap",
    _run_log_probs,
    _fake_log_probs,
)
"""Both results, and `Totals` for these gradients of them."""
