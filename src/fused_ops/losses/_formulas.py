"""The losses in plain PyTorch. Cross-entropy sums up each row first, as csrc/math/losses.h does."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ops._dispatch.checks import Checks, widened


def check_softcap(checks: Checks, softcap: float | None) -> None:
    if softcap is not None and not 1e-18 <= softcap <= 1e18:
        checks.fail(f"softcap must be in [1e-18, 1e18], but got {softcap:g}")


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    z_loss: float

    def check(self, checks: Checks) -> None:
        checks.choice("reduction", self.reduction, ("none", "mean", "sum"))
        if not 0 <= self.label_smoothing <= 1:
            checks.fail(f"label_smoothing must be in [0, 1], but got {self.label_smoothing:g}")
        check_softcap(checks, self.softcap)
        if not 0 <= self.z_loss < math.inf:
            checks.fail(f"z_loss must be finite and not negative, but got {self.z_loss:g}")


class Summary(NamedTuple):
    """What the loss needs to know of the logits `z` in a row, or in a part of a row."""

    peak: Tensor
    """The largest `z`. It counts as a constant, since any number would give the same loss."""
    mass: Tensor
    """The sum of `exp(z - peak)`."""
    picked: Tensor
    """The target's `z`, or 0."""
    spread: Tensor
    """The sum of `z - peak`."""


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    logits = logits.to(widened(logits.dtype))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def is_class(target: Tensor, classes: int) -> Tensor:
    # Below autograd, DTensor takes `&` for an in-place operator.
    return torch.logical_and(target >= 0, target < classes)


def picked(logits: Tensor, target: Tensor) -> Tensor:
    has_target = is_class(target, logits.shape[-1])
    columns = torch.where(has_target, target.long(), 0).unsqueeze(-1)
    return torch.where(has_target, logits.gather(-1, columns).squeeze(-1), 0.0)


def summarize(logits: Tensor, target: Tensor, softcap: float | None) -> Summary:
    logits = capped(logits, softcap)
    peak = logits.detach().amax(-1).clamp(min=torch.finfo(logits.dtype).min)
    below = logits - peak.unsqueeze(-1)
    return Summary(peak, below.exp().sum(-1), picked(logits, target), below.sum(-1))


def loss(row: Summary, target: Tensor, classes: int, options: Options) -> Tensor:
    log_mass, smoothing = row.mass.log(), options.label_smoothing
    losses = (1 - smoothing) * (row.peak - row.picked) + log_mass
    if smoothing:
        losses = losses - smoothing * row.spread / classes
    if options.z_loss:
        losses = losses + options.z_loss * (row.peak + log_mass).square()
    counts = target != options.ignore_index
    losses = torch.where(counts, torch.where(is_class(target, classes), losses, math.nan), 0.0)
    if options.reduction == "none":
        return losses
    return losses.sum() if options.reduction == "sum" else mean(losses.sum(), counts.sum())


def mean(total: Tensor, count: Tensor) -> Tensor:
    """The mean loss. Without any counted row it is NaN, with gradients of zero."""
    return torch.where(count > 0, total / count.clamp(min=1), math.nan)


def cross_entropy(logits: Tensor, target: Tensor, options: Options) -> Tensor:
    return loss(summarize(logits, target, options.softcap), target, logits.shape[-1], options)


def log_probs(
    logits: Tensor, target: Tensor, ignore_index: int, temperature: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, and the entropies."""
    every = (capped(logits, softcap) / temperature).log_softmax(-1)
    entropy = -(every.exp() * every.clamp(min=torch.finfo(every.dtype).min)).sum(-1)
    counts, is_valid = target != ignore_index, is_class(target, logits.shape[-1])
    terms = (torch.where(is_valid, term, math.nan) for term in (picked(every, target), entropy))
    return torch.where(counts, next(terms), 0.0), torch.where(counts, next(terms), 0.0)
