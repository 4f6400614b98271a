"""Moves transformers' `DynamicCache` to fixed addresses, and keeps it as it would have been."""

import copy
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops.patching._graphs import recurrent_states
from fused_ops.patching._graphs.calls import EagerError, is_plain
from fused_ops.patching._graphs.decoding import append_to_cache
from fused_ops.patching._graphs.recurrent_states import FixedStates, is_recurrent

_SMALLEST_STEP = 256  # Any multiple of it also keeps each layer aligned in the shared memory.
_KNOWN_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)


def _library() -> Any:
    return sys.modules["transformers.cache_utils"]


def name_among(kwargs: Mapping[str, Any]) -> str:
    """The name of the argument that takes the cache.

    It differs between releases of transformers.
    """
    cache = _library().Cache
    return next((name for name, value in kwargs.items() if isinstance(value, cache)), "")


def capacity_for(length: int) -> int:
    """The room for a cache of that length.

    It grows by at most a quarter, since attention reads the unused part too.
    """
    step = max(_SMALLEST_STEP, 1 << max(length.bit_length() - 3, 0))
    return (length // step + 1) * step


def attention_layers(cache: Any) -> list[Any]:
    """The layers that have keys and values. A hybrid model has others too."""
    return [layer for layer in cache.layers if isinstance(layer, _library().CacheLayerMixin)]


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def checked_length(cache: Any) -> int:
    """Raises EagerError unless each layer has states, or keys and values of the same tokens."""
    library = _library()
    if type(cache) is not library.DynamicCache or cache.offloading:
        raise EagerError(f"its cache is a {type(cache).__name__}, or is offloaded")
    extras = (value for name, value in vars(cache).items() if name != "layers")
    if not all(is_plain(each) or isinstance(each, type) for each in extras):
        raise EagerError("its cache holds more than keys and values")
    for layer in cache.layers:
        if type(layer) not in (getattr(library, name, None) for name in _KNOWN_LAYERS):
            raise EagerError(f"its cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise EagerError("its cache records its past")
    if not (layers := attention_layers(cache)) and cache.layers:
        raise EagerError("its cache has no keys and values")
    if not (length := layers and layers[0].get_seq_length()):
        raise EagerError("it is the prefill")
    for layer in layers:
        held = min(length, (window_of(layer) or math.inf) - 1)
        tensors = layer.keys, layer.values
        if not (
            layer.get_seq_length() == length
            and all(type(t) is Tensor and t.dim() == 4 and t.shape[2] == held for t in tensors)
            and layer.keys.device == layer.values.device == layers[0].keys.device
        ):
            raise EagerError("its cache's layers differ in their tokens or devices")
    return int(length)


class Layout(NamedTuple):
    attention: tuple[Any, ...]
    """For each layer's keys and then its values: the sizes but for the length, and the dtype."""
    states: tuple[Any, ...]

    def bytes_for(self, capacity: int) -> int:
        return _bytes_for(self.attention, capacity) + recurrent_states.bytes_for(self.states)


def layout_of(cache: Any) -> Layout:
    tensors = [t for layer in attention_layers(cache) for t in (layer.keys, layer.values)]
    attention = tuple((*t.shape[:2], t.shape[3], t.dtype) for t in tensors)
    return Layout(attention, recurrent_states.layout_of(cache, tensors[0].device))


def _bytes_for(kinds: Sequence[Any], capacity: int) -> int:
    return capacity * sum(math.prod(sizes) * dtype.itemsize for *sizes, dtype in kinds)


class StaticCopy:
    """A cache's copy at fixed addresses.

    Each token lies at its own position, also in a layer with a sliding window.
    """

    def __init__(self, cache: Any, length: int, memory: Tensor, unused_value: float = 0) -> None:
        """Loads the cache, which must not lie in `memory` already."""
        self.length, self.capacity = length, capacity_for(length)
        self._all_layers, self._layers = [*cache.layers], attention_layers(cache)
        self.layout, self._windows = layout_of(cache), [*map(window_of, self._layers)]
        # Tensors that are alike form one stack, from which a single call makes all their views.
        places: dict[Any, list[int]] = {}
        for place, kind in enumerate(self.layout.attention):
            places.setdefault((kind, self._windows[place // 2]), []).append(place)
        sizes = [_bytes_for([kind] * len(own), self.capacity) for (kind, _), own in places.items()]
        self._stacks = []
        with torch.inference_mode(False):  # A capture writes to these views outside that mode.
            parts = memory[: sum(sizes)].zero_().split(sizes)
            for part, ((kind, window), own) in zip(parts, places.items(), strict=True):
                batch, heads, width, dtype = kind
                stack = part.view(dtype).view(len(own), batch, heads, self.capacity, width)
                self._stacks.append((stack, window, own))
        for _, values in self._views(is_whole=True) if unused_value else ():
            values.fill_(unused_value)
        for layer, (keys, values) in zip(self._layers, self._views(), strict=True):
            keys.copy_(layer.keys)
            values.copy_(layer.values)
        self.states = FixedStates(cache, memory, sum(sizes))
        self._published: list[tuple[Tensor, Tensor]] = []

    def _views(self, is_whole: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values: the tokens that it holds, or its whole capacity."""
        views: dict[int, Tensor] = {}
        for stack, window, places in self._stacks:
            count = min(self.length, window - 1) if window else self.length
            held = stack if is_whole else stack.narrow(3, self.length - count, count)
            views.update(zip(places, held.unbind(), strict=True))
        return [(views[place], views[place + 1]) for place in range(0, len(views), 2)]

    def advance(self) -> None:
        """Updates the cache after a replay has written one more token."""
        self.length += 1
        self._published = self._views()
        self.states.publish()
        for layer, (keys, values) in zip(self._layers, self._published, strict=True):
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = self.length

    def is_behind(self, cache: Any) -> bool:
        """Whether the cache is as `advance` left it. Beam search, for one, reorders it."""
        if not self._published or getattr(cache, "layers", None) != self._all_layers:
            return False
        return self.states.are_published() and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(self._layers, self._published, strict=True)
        )

    def for_capture(self, cache: Any) -> Any:
        """A cache whose attention layers write at their `position`, which is still to be set."""
        twin = copy.copy(cache)
        with torch.inference_mode(False), torch.no_grad():
            views = zip(self._views(is_whole=True), self._windows, strict=True)
            members = iter(self.states.members_for_capture(cache))

            def twin_of(layer: Any) -> Any:
                if not (is_recurrent(layer) or layer in self._layers):
                    return layer  # It holds nothing.
                cls = _layer_class(is_recurrent(layer)) if layer in self._layers else type(layer)
                fixed = object.__new__(cls)
                vars(fixed).update(next(members) if is_recurrent(layer) else {})
                if layer in self._layers:
                    (keys, values), window = next(views)
                    cls.__init__(fixed, keys.detach(), values.detach(), window)
                return fixed

            twin.layers = [*map(twin_of, cache.layers)]
        return twin


def release(cache: Any, memory: Tensor) -> None:
    """Gives the cache tensors of its own, in place of any that lie in `memory`."""
    recurrent_states.release(cache, memory)
    for layer in cache.layers:
        for name in ("keys", "values"):
            tensor = getattr(layer, name, None)
            if type(tensor) is Tensor and tensor.untyped_storage().data_ptr() == memory.data_ptr():
                setattr(layer, name, tensor.clone())


@functools.cache
def _layer_class(has_states: bool) -> Any:
    others = [_library().LinearAttentionLayer] if has_states else []

    class FixedLayer(_library().StaticLayer, *others):  # type: ignore[misc]
        """A cache's layer for one captured step.

        Unlike transformers' own, all layers share the position.
        """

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
