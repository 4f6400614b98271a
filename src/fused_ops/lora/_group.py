"""Linear layers that share an input, with their adapters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fused_ops.lora import _kernels as kernels


class Group(NamedTuple):
    """Each adapter adds `scale * ((x * mask * boost) @ a.T) @ b.T` to the result of its layer.

    The same form holds each tensor's gradient, or whether it needs one. The fields from `a` on are
    in the order in which the kernels take them.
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

    def refilled(self, values: Sequence[Any]) -> "Group":
        """Undoes `flat`, with the first of the values."""
        layers, adapters = len(self.counts), len(self.scales)
        a, b, masks = 2 * layers, 2 * layers + adapters, 2 * layers + 2 * adapters
        parts = values[:layers], values[layers:a], values[a:b], values[b:masks]
        return Group(*parts, values[masks : masks + adapters], *self[5:])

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

    def reduce(self, x: Tensor, copies: bool = False) -> Any:
        """`x @ a.T` for all adapters; a copy of x if it `copies`; each layer's scaled `b`."""
        widths = [(self.b[0] if weight is None else weight).shape[0] for weight in self.weights]
        return kernels.reduce(x, *self[2:], widths, copies)
