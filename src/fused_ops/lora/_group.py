"""Linear layers that share an input, with their adapters, and the steps that compute them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fused_ops.lora import _kernels as kernels


class LowGradient(NamedTuple):
    """What the backward has after its step through the adapters' `b`."""

    low_grad: Tensor
    down: Tensor
    """The adapters' `a` below each other, in the dtype of the gradients."""
    b_grads: Sequence[Tensor | None]


class Group(NamedTuple):
    """Each adapter adds `scale * ((x * mask * boost) @ a.T) @ b.T` to the result of its layer.

    The same form holds each tensor's gradient, or whether it needs one.
    """

    weights: Sequence[Any]
    """None for a layer that has run already. Its result may then stand in place of its bias."""
    biases: Sequence[Any]
    a: Sequence[Any]
    b: Sequence[Any]
    masks: Sequence[Any]
    """Of dropout, as matrices, or None."""
    scales: Sequence[float]
    boosts: Sequence[float]
    counts: Sequence[int]
    """For each layer: how many of the adapters, in order, are its own."""

    def flat(self) -> list[Any]:
        return [*self.weights, *self.biases, *self.a, *self.b, *self.masks]

    def refilled(self, values: Iterator[Any]) -> "Group":
        """Undoes `flat`, with the next values."""
        weights, biases, a, b, masks = ([*islice(values, len(each))] for each in self[:5])
        return Group(weights, biases, a, b, masks, self.scales, self.boosts, self.counts)

    def owners(self) -> list[int]:
        """The layer of each adapter."""
        return [layer for layer, count in enumerate(self.counts) for _ in range(count)]

    def formula(self, x: Tensor) -> list[Tensor]:
        """The results in plain PyTorch, without those of layers that have run already."""
        layers = zip(self.weights, self.biases, strict=True)
        results: list[Any] = [0 if w is None else F.linear(x, w, bias) for w, bias in layers]
        for layer, a, b, mask, scale, boost in zip(self.owners(), *self[2:7], strict=True):
            low = F.linear(x if mask is None else x * mask.view(x.shape) * boost, a.to(x.dtype))
            results[layer] = results[layer] + scale * F.linear(low, b.to(x.dtype))
        return results

    def reduce(self, x: Tensor, copies: bool = False) -> tuple[Tensor, Tensor, list[Tensor]]:
        """`x @ a.T` for all adapters; a copy of x if it `copies`; each layer's scaled `b`."""
        widths = [(self.b[0] if w is None else w).shape[0] for w in self.weights]
        options = self.scales, self.boosts, self.counts, self.masks, widths, copies
        found: tuple[Tensor, Tensor, list[Tensor]] = kernels.reduce(x, self.a, self.b, *options)
        return found

    def through_b(self, grads: Sequence[Tensor], low: Tensor, trains_b: bool) -> LowGradient:
        """Here and below, the layers' `grads` are matrices."""
        if not self.a:
            return LowGradient(low, low.new_empty(0, self.weights[0].shape[1]), ())
        options = self.scales, self.boosts, self.counts
        low_grad, down, b_grads = kernels.b_backward(grads, self.a, self.b, *options, low, trains_b)
        return LowGradient(low_grad, down, b_grads or [None] * len(self.b))

    def through_a(self, rows: Tensor, reached: LowGradient, trains_a: bool) -> Sequence[Any]:
        """`rows` is the input as a matrix."""
        if not trains_a:
            return [None] * len(self.a)
        a_grads: list[Tensor] = kernels.a_backward(rows, self.a, self.masks, reached.low_grad)
        return a_grads

    def input_gradient(self, grads: Sequence[Tensor], reached: LowGradient) -> Tensor:
        bases = ([], []) if self.weights[0] is None else (grads, self.weights)
        low_grad, down, _ = reached
        grad: Tensor = kernels.input_backward(*bases, low_grad, down, self.masks, self.a)
        return grad
