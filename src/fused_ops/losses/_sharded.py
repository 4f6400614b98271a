"""The losses on DTensors. With sharded classes, ranks exchange five numbers a row, never logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.operator import Named, differentiate
from fused_ops._dispatch.sharding import Labels, Rule
from fused_ops._runtime.library import has_kernels
from fused_ops.losses import _formulas as formulas
from fused_ops.losses import _kernels as kernels
from fused_ops.losses._chunks import Totals, gradients
from fused_ops.losses._formulas import Options, Summary

CLASSES = "classes"
_CHUNK_BYTES = 2**28  # A chunk's gradient lives beside its logits, and may be widened.


def rule(arguments: dict[str, Labels], target: Tensor, classes: int, options: Options) -> Rule:
    """`arguments` are labelled by row and by `CLASSES`."""
    rows, is_mean = range(target.dim()), options.reduction == "mean"
    arguments = {**arguments, "target": rows}

    def summed(op: Callable[..., Tensor], *args: Any) -> Tensor:
        return op(*args[: -len(options)], *options._replace(reduction="sum"))

    def divided(total: Tensor) -> Tensor:
        return formulas.mean(total, (target != options.ignore_index).sum())

    def merged(parts: Tensor) -> Tensor:
        peaks, masses, picked, spreads, counts = (parts[..., i] for i in range(parts.shape[-1]))
        peak = peaks.detach().amax(-1)
        drops = peaks.detach() - peak.unsqueeze(-1)
        mass, spread = (masses * drops.exp()).sum(-1), (spreads + counts * drops).sum(-1)
        return formulas.loss(Summary(peak, mass, picked.sum(-1), spread), target, classes, options)

    def by_class(first: int, shards: int) -> Rule:
        def summarized(op: object, x: Tensor, *args: Any) -> Tensor:
            weight, own, bias = args[:3] if "weight" in arguments else (None, args[0], None)
            return _summarize(x, weight, bias, own.long() - first, options.softcap).unsqueeze(-2)

        shape = *target.shape, shards, len(Summary._fields) + 1
        return Rule(arguments, [[*rows, CLASSES, None]], summarized, [shape], merged)

    results = [rows if options.reduction == "none" else []]
    local, finish = (summed, divided) if is_mean else (None, None)
    return Rule(arguments, results, local, finish=finish, in_parts=(CLASSES, by_class))


def _summarize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, target: Tensor, softcap: float | None
) -> Tensor:
    """Each row's `Summary`, and then its number of classes. Without a weight, `x` is the logits."""
    classes = x.shape[-1] if weight is None else len(weight)
    if classes == 0:
        nothing = _logits(x, weight, bias).sum(-1, dtype=widened(x.dtype))
        lowest = nothing + torch.finfo(nothing.dtype).min
        return torch.stack([lowest, *[nothing] * len(Summary._fields)], -1)
    summarize = _Summarize.apply if has_kernels(x) else _plain_summary
    summary = summarize(x, weight, bias, target, softcap)
    return F.pad(summary, (0, 1), value=classes)


def _logits(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return x if weight is None else F.linear(x, weight, bias)


def _plain_summary(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, target: Tensor, softcap: float | None
) -> Tensor:
    return torch.stack(formulas.summarize(_logits(x, weight, bias), target, softcap), -1)


def _summary(logits: Tensor, target: Tensor, softcap: float | None) -> Tensor:
    # With nothing but smoothing, the loss is the logsumexp less the mean logit.
    first_class = torch.zeros_like(target)
    smoothed, slopes, _ = kernels.loss_and_slopes(logits, first_class, -1, "none", 1, softcap, 0)
    peak, inverse_mass = slopes.view(*target.shape, 4).unbind(-1)[:2]
    picked = formulas.capped(formulas.picked(logits, target), softcap)
    spread = -(smoothed + inverse_mass.log()) * logits.shape[-1]
    return torch.stack([peak, inverse_mass.reciprocal(), picked, spread], -1)


def _chunks(weight: Tensor, *tensors: Tensor) -> list[Sequence[Tensor]]:
    rows = max(_CHUNK_BYTES // (len(weight) * weight.element_size()), 1)
    return [*zip(*(tensor.split(rows) for tensor in tensors), strict=True)]


class _Summarize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        target: Tensor,
        softcap: float | None,
    ) -> Tensor:
        if weight is None:
            summary = _summary(x, target, softcap)
        else:
            chunks = _chunks(weight, as_rows(x), target.flatten())
            parts = [_summary(F.linear(rows, weight, bias), own, softcap) for rows, own in chunks]
            summary = torch.cat(parts).view(*target.shape, len(Summary._fields))
        ctx.save_for_backward(x, weight, bias, target, summary[..., :1].clone())
        ctx.softcap = softcap
        return summary

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, peak = ctx.saved_tensors
        arguments = {"x": x, "weight": weight, "bias": bias, "target": target, "cap": ctx.softcap}
        # The gradients of the mass, the picked logit and the spread are the kernel's slopes.
        slopes, one = as_rows(torch.cat([peak, grad[..., 1:]], -1)), grad.new_ones(())
        if torch.is_grad_enabled():
            needs = Named(**dict(zip(arguments, ctx.needs_input_grad, strict=True)))
            found = differentiate(_plain_summary, needs, grad, **arguments)
        elif weight is None:
            found = {"x": kernels.logits_gradient(one, x, target, slopes, ctx.softcap)}
        else:
            totals, first = Totals(as_rows(x), weight, ctx.needs_input_grad[:3]), 0
            for rows, *own in _chunks(weight, as_rows(x), target.flatten(), slopes):
                logits = F.linear(rows, weight, bias)
                totals.add(first, kernels.logits_gradient(one, logits, *own, ctx.softcap))
                first += len(rows)
            found = gradients(totals.tensors, one, x)
        return tuple(map(found.get, arguments))
