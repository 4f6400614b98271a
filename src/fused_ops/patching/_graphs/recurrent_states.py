"""Moves the states of a hybrid model's convolutions and recurrences to fixed addresses.

transformers updates them in place, so a captured step runs its own code on them.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._runtime.torch_private import flatten_tree, versions_of
from fused_ops.patching._graphs.calls import EagerError, is_plain

_ALIGNMENT = 256
Members = dict[str, Any]


def is_recurrent(layer: Any) -> bool:
    library = sys.modules["transformers.cache_utils"]
    return isinstance(layer, getattr(library, "LinearAttentionLayer", ()))


def _places(members: Members) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where a layer keeps things: the dict and the key of each attribute, and of each item in
    those. Keys and values are left out.
    """
    for name, member in members.items():
        if type(member) is dict:
            yield from ((member, key) for key in member)
        elif name not in ("keys", "values"):
            yield members, name


def places_of_states(layers: Sequence[Members], device: torch.device) -> list[tuple[Any, Any]]:
    """Where the states on that device are. A tensor elsewhere is a counter that was never used."""
    places = (place for members in layers for place in _places(members))
    return [(d, key) for d, key in places if type(d[key]) is Tensor and d[key].device == device]


def _members_of(cache: Any) -> list[Members]:
    return [vars(layer) for layer in cache.layers if is_recurrent(layer)]


def layout_of(cache: Any, device: torch.device) -> tuple[Any, ...]:
    """The states' sizes and dtypes, then the flags that tell a step what to do with them."""
    states = [holder[key] for holder, key in places_of_states(_members_of(cache), device)]
    flags = []
    for members in _members_of(cache):
        for holder, key in _places(members):
            if type(holder[key]) is not Tensor and key != "cumulative_length":
                flags.append(holder[key])
    if not all(map(is_plain, flags)) or not all(each.is_contiguous() for each in states):
        raise EagerError("its cache's layers hold more than states of fixed size")
    return tuple((each.shape, each.dtype) for each in states), tuple(flags)


def _aligned_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def bytes_for(layout: tuple[Any, ...]) -> int:
    return sum(_aligned_bytes(*kind) for kind in layout[0])


class FixedStates:
    def __init__(self, cache: Any, memory: Tensor, start: int) -> None:
        """It uses `memory` from `start` on. The cache's states must not lie there already."""
        self._device, self._fixed = memory.device, list[Tensor]()
        self._places = places_of_states(_members_of(cache), self._device)
        with torch.inference_mode(False):  # A capture writes to these views outside that mode.
            for state in (holder[key] for holder, key in self._places):
                part = memory[start : start + state.nbytes]
                self._fixed.append(part.view(state.dtype).view(state.shape))
                start += _aligned_bytes(state.shape, state.dtype)
        self.load()

    def load(self) -> None:
        for fixed, (holder, key) in zip(self._fixed, self._places, strict=True):
            fixed.copy_(holder[key])

    def publish(self) -> None:
        for fixed, (holder, key) in zip(self._fixed, self._places, strict=True):
            holder[key] = fixed

    def are_published(self) -> bool:
        pairs = zip(self._fixed, self._places, strict=True)
        return all(holder[key] is fixed for fixed, (holder, key) in pairs)

    def members_for_capture(self, cache: Any) -> list[Members]:
        """The attributes for a copy of each recurrent layer.

        They share no dict or tensor with the cache.
        """
        twins = [
            {name: dict(each) if type(each) is dict else each for name, each in members.items()}
            for members in _members_of(cache)
        ]
        for holder, key in (place for members in twins for place in _places(members)):
            if type(holder[key]) is Tensor and holder[key].device != self._device:
                holder[key] = holder[key].clone()
        places = places_of_states(twins, self._device)
        for fixed, (holder, key) in zip(self._fixed, places, strict=True):
            holder[key] = fixed.detach()
        return twins


def snapshot(cache: Any, device: torch.device) -> list[Any]:
    """A value that stays equal while a step changes only the states' contents on that device."""
    found = []
    for members in _members_of(cache):
        own = {name: each for name, each in members.items() if name not in ("position", "updates")}
        for leaf in flatten_tree(own)[0]:
            is_elsewhere = type(leaf) is Tensor and leaf.device != device
            found.append(
                leaf if is_plain(leaf) else (id(leaf), is_elsewhere and versions_of([leaf]))
            )
    return found


def release(cache: Any, memory: Tensor) -> None:
    for holder, key in places_of_states(_members_of(cache), memory.device):
        if holder[key].untyped_storage().data_ptr() == memory.data_ptr():
            holder[key] = holder[key].clone()
