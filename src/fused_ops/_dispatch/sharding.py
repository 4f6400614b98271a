"""Says along which dimensions an operator's work can be split, as einsum would: by labelling them.

Each dimension of a device mesh splits one label. An argument that lacks it is replicated, and its
gradient is a partial sum. So is a result that lacks it. A dimension labelled None is never split.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Labels = Sequence[Hashable | None]


@dataclass
class Rule:
    arguments: dict[str, Labels]
    """Each argument's labels.

    The first argument that is sharded along a label decides the split.
    """
    results: Sequence[Labels]
    local: Callable[..., Any] | None = None
    """What each rank calls instead, with the operator and then its arguments."""
    shapes: Sequence[Sequence[int]] | None = None
    """The whole shapes of the results of `local`, if those are not yet the operator's results."""
    finish: Callable[..., Any] | None = None
    """Turns the results of `local` into the operator's."""
    instead: Callable[..., Any] | None = None
    """Runs on the whole arguments in the operator's place, and calls others."""
    in_parts: "tuple[Hashable, Callable[[int, int], Rule]] | None" = None
    """A label, and the rule for when that is split, from this rank's first index and the number of
    shards. There, `local` sums up its part of that dimension, and `finish` gets every rank's."""


def aligned(tensor: Tensor, shape: Sequence[int]) -> Labels:
    """The labels of a tensor that broadcasts to `shape`, whose dimensions go by their numbers."""
    first = len(shape) - tensor.dim()
    return [d if size == shape[d] else None for d, size in enumerate(tensor.shape, first)]


def aligned_rows(tensor: Tensor, shape: Sequence[int]) -> Labels:
    """The same for work on whole rows, which never splits the last dimension."""
    return [*aligned(tensor, shape)[:-1], None]
