"""Moves transformers' `DynamicCache` to fixed addresses, and keeps it as it would have been."""

import copy
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops.patching._graphs.calls import EagerError, is_plain
from fused_ops.patching._graphs.decoding import append_to_cache

_SMALLEST_STEP = 256  # Any multiple of it also keeps each layer aligned in the shared memory.


def _library() -> Any:
    return sys.modules["transformers.cache_utils"]


def name_among(kwargs: Mapping[str, Any]) -> str:
    """Of the cache. Releases of transformers differ in that."""
    cache = _library().Cache
    return next((name for name, value in kwargs.items() if isinstance(value, cache)), "")


def capacity_for(length: int) -> int:
    """It grows by at most a quarter, since attention reads the unused part too."""
    step = max(_SMALLEST_STEP, 1 << max(length.bit_length() - 3, 0))
    return (length // step + 1) * step


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def checked_length(cache: Any) -> int:
    """Raises EagerError unless each layer has only the keys and values of the same tokens."""
    library = _library()
    if type(cache) is not library.DynamicCache or cache.offloading:
        raise EagerError(f"its cache is a {type(cache).__name__}, or is offloaded")
    extras = (value for name, value in vars(cache).items() if name != "layers")
    if not all(is_plain(each) or isinstance(each, type) for each in extras):
        raise EagerError("its cache holds more than keys and values")
    for layer in cache.layers:
        if type(layer) not in (library.DynamicLayer, library.DynamicSlidingWindowLayer):
            raise EagerError(f"its cache has a {type(layer).__name__}")
    if not (length := cache.get_seq_length()):
        raise EagerError("it is the prefill")
    for layer in cache.layers:
        held = min(length, (window_of(layer) or math.inf) - 1)
        tensors = layer.keys, layer.values
        if getattr(layer, "record_past", False) or not (
            layer.get_seq_length() == length
            and all(type(t) is Tensor and t.dim() == 4 and t.shape[2] == held for t in tensors)
            and layer.keys.device == layer.values.device == cache.layers[0].keys.device
        ):
            raise EagerError("its cache's layers differ in their tokens or devices")
    return int(length)


def layout_of(cache: Any) -> tuple[Any, ...]:
    """For each layer's keys and then its values: the sizes but for the length, and the dtype."""
    tensors = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
    return tuple((*t.shape[:2], t.shape[3], t.dtype) for t in tensors)


def bytes_for(layout: Sequence[Any], capacity: int) -> int:
    return capacity * sum(math.prod(sizes) * dtype.itemsize for *sizes, dtype in layout)


class StaticCopy:
    """Each token lies at its own position, also in a layer with a sliding window."""

    def __init__(self, cache: Any, length: int, memory: Tensor, unused_value: float = 0) -> None:
        """Loads the cache, which must not lie in `memory` already."""
        self.length, self.capacity = length, capacity_for(length)
        self.layout, self._windows = layout_of(cache), [*map(window_of, cache.layers)]
        # Tensors that are alike form one stack, from which a single call makes all their views.
        places: dict[Any, list[int]] = {}
        for place, kind in enumerate(self.layout):
            places.setdefault((kind, self._windows[place // 2]), []).append(place)
        sizes = [bytes_for([kind] * len(own), self.capacity) for (kind, _), own in places.items()]
        self._stacks = []
        with torch.inference_mode(False):  # A capture writes to these views outside that mode.
            parts = memory[: sum(sizes)].zero_().split(sizes)
            for part, ((kind, window), own) in zip(parts, places.items(), strict=True):
                batch, heads, width, dtype = kind
                stack = part.view(dtype).view(len(own), batch, heads, self.capacity, width)
                self._stacks.append((stack, window, own))
        for _, values in self._views(is_whole=True) if unused_value else ():
            values.fill_(unused_value)
        for layer, (keys, values) in zip(cache.layers, self._views(), strict=True):
            keys.copy_(layer.keys)
            values.copy_(layer.values)
        self._published: list[tuple[Tensor, Tensor]] = []

    def _views(self, is_whole: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values: the tokens that it holds, or its whole capacity."""
        views: dict[int, Tensor] = {}
        for stack, window, places in self._stacks:
            count = min(self.length, window - 1) if window else self.length
            held = stack if is_whole else stack.narrow(3, self.length - count, count)
            views.update(zip(places, held.unbind(), strict=True))
        return [(views[place], views[place + 1]) for place in range(0, len(views), 2)]

    def advance(self, cache: Any) -> None:
        """After a replay has written one more token."""
        self.length += 1
        self._published = self._views()
        for layer, (keys, values) in zip(cache.layers, self._published, strict=True):
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = self.length

    def is_behind(self, cache: Any) -> bool:
        """Whether the cache is as `advance` left it. Beam search, for one, reorders it."""
        layers = getattr(cache, "layers", ())
        return len(layers) == len(self._published) > 0 and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(layers, self._published, strict=True)
        )

    def for_capture(self, cache: Any) -> Any:
        """A cache whose layers write at their `position`, which is still to be set."""
        twin = copy.copy(cache)
        with torch.inference_mode(False), torch.no_grad():
            pairs = zip(self._views(is_whole=True), self._windows, strict=True)
            twin.layers = [
                _layer_class()(k.detach(), v.detach(), window) for (k, v), window in pairs
            ]
        return twin


def release(cache: Any, memory: Tensor) -> None:
    """Gives the cache tensors of its own, in place of any that lie in `memory`."""
    for layer in cache.layers:
        for name in ("keys", "values"):
            tensor = getattr(layer, name, None)
            if type(tensor) is Tensor and tensor.untyped_storage().data_ptr() == memory.data_ptr():
                setattr(layer, name, tensor.clone())


@functools.cache
def _layer_class() -> Any:
    class FixedLayer(_library().StaticLayer):  # type: ignore[misc]
        """For one step. Unlike transformers' own, all layers share the position."""

        _layer_type = None  # So that transformers does not register it for its own use.

        def __init__(self, keys: Tensor, values: Tensor, window: int | None) -> None:
            self.keys, self.values, self.max_cache_len = keys, values, keys.shape[2]
            self.is_initialized, self.is_sliding, self.sliding_window = True, bool(window), window
            self.position: Any = None
            self.updates = 0

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            self.updates += 1
            append_to_cache(self.keys, self.values, keys, values, self.position)
            return self.keys, self.values

        def get_seq_length(self) -> Any:
            return self.position + self.updates if self.updates else self.position

    return FixedLayer
