"""Replays the decoding steps of one call of transformers' `generate`."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._runtime import torch_private as private
from fused_ops.patching._graphs import cuda, recurrent_states, static_cache
from fused_ops.patching._graphs.calls import Arguments, EagerError, check_context, settings
from fused_ops.patching._graphs.decoding import DecodingKernels
from fused_ops.patching._graphs.graph import Graph
from fused_ops.patching._graphs.replayer import REPLAYED, Replayer
from fused_ops.patching._graphs.static_cache import StaticCopy, attention_layers, window_of

_MASK = "attention_mask"
_CHECKED = "it checked a new graph against the eager step"
# During that check, the unused part of the cache has this value. Any attention to it shows.
_POISON = 1000.0
_SMALLEST_MEMORY = 64 << 20


class Generation:
    """The state of one call of `generate`. Whoever owns it must hold the replayer's lock."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer, self._has_looked = replayer, False
        self._cache: Callable[[], Any] = lambda: None
        """The one cache that is served. It is weak, since `generate` usually drops it."""
        self._copy: StaticCopy | None = None
        self._latest: tuple[Hashable, int, Graph] | None = None
        """Of the last replay: the arguments' key, the length at which its graph stops serving, and
        that graph.
        """
        self._waits_for_credit = False
        """Set while no capture can be afforded. Steps then skip the work of finding their key."""

    def close(self) -> None:
        if (cache := self._cache()) is not None and self._replayer.cache_memory is not None:
            static_cache.release(cache, self._replayer.cache_memory)
        self._copy = self._latest = None

    def step(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = static_cache.name_among(kwargs)
        replayer, cache, trial = self._replayer, kwargs.get(name), None
        try:
            if self._waits_for_credit:
                replayer.check_affordable()
            check_context()
            if args or cache is None:
                raise EagerError("it has no cache of keys and values")
            if self._cache() is not None and self._cache() is not cache:
                raise EagerError("it has a second cache")
            copy = self._copy if self._copy and self._copy.is_behind(cache) else None
            length = copy.length if copy else static_cache.checked_length(cache)
            arguments = _arguments_of({k: v for k, v in kwargs.items() if k != name}, length)
            # Most steps are like the one before, and the GPU waits while the host finds that out.
            if copy and (graph := self._latest_graph(arguments, length)):
                return self._replay(graph, arguments, copy, cache)
            cuda.check_device(arguments.device)
            key = self._key(arguments, cache, copy, length)
            self._waits_for_credit = not (replayer.can_afford_capture or replayer.has_graph(key))
            replayer.check_repeats(key)
            if not self._has_looked:  # The prefill may have changed the model.
                replayer.look_at(model)
                self._has_looked = True
            if graph := replayer.known_graph(key):
                if not copy or length >= copy.capacity:
                    copy = self._load(cache, length)
                ends = (w for w in map(window_of, attention_layers(cache)) if w and w > length)
                self._latest = arguments.key, min([copy.capacity, *ends]), graph
                return self._replay(graph, arguments, copy, cache)
            replayer.check_affordable()
            replayer.look_at(model)

            def with_cache(own: Any, **others: Any) -> Any:
                return forward(model, **others, **{name: own})

            trial = self._try_new_graph(model, with_cache, cache, length, key, arguments)
        except EagerError as reason:
            replayer.count(str(reason))

        result = forward(model, *args, **kwargs)
        if trial is not None:
            replayer.count(_CHECKED)
            # Another attention kernel rounds in another way, and a deep model magnifies that.
            is_narrow = attention_layers(cache)[0].values.itemsize == 2
            is_narrow = is_narrow or private.is_any_autocast_enabled()
            if not _agree(trial, result, 0.1 if is_narrow else 1e-3):
                replayer.refuse(key, "its result changes with a cache of fixed size")
        return result

    def _latest_graph(self, arguments: Arguments, length: int) -> Graph | None:
        if not self._latest:
            return None
        key, end, graph = self._latest
        return graph if length < end and key == arguments.key else None

    def _replay(self, graph: Graph, arguments: Arguments, copy: StaticCopy, cache: Any) -> Any:
        result = graph.replay(arguments.tensors, cache)
        copy.advance()  # The GPU works meanwhile.
        self._replayer.count(REPLAYED)
        return result

    def _key(
        self, arguments: Arguments, cache: Any, copy: StaticCopy | None, length: int
    ) -> Hashable:
        """Includes whether a window has begun to slide, so that a graph is checked again from then
        on.
        """
        layout = copy.layout if copy else static_cache.layout_of(cache)
        windows = map(window_of, attention_layers(cache))
        sliding = tuple(window and (window, length >= window) for window in windows)
        return arguments.key, settings(), layout, static_cache.capacity_for(length), sliding

    def _load(self, cache: Any, length: int, unused_value: float = 0) -> StaticCopy:
        replayer, device = self._replayer, attention_layers(cache)[0].keys.device
        needed = static_cache.layout_of(cache).bytes_for(static_cache.capacity_for(length))
        if needed > (most := cuda.most_cache_bytes(device)):
            raise EagerError("its cache takes over an eighth of the GPU's memory")
        self._cache = weakref.ref(cache)
        try:
            self.close()
            memory = replayer.cache_memory
            if memory is None or memory.device != device or len(memory) < needed:
                # Each graph has the old addresses. So the memory grows seldom, and then by much.
                replayer.graphs.clear()
                replayer.cache_memory = memory = None
                size = min(max(2 * needed, _SMALLEST_MEMORY), most)
                with torch.inference_mode(False):  # Calls in any mode must be able to write to it.
                    replayer.cache_memory = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise EagerError("there was no memory for its cache") from None
        self._copy = StaticCopy(cache, length, replayer.cache_memory, unused_value)
        return self._copy

    def _try_new_graph(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        cache: Any,
        length: int,
        key: Hashable,
        arguments: Arguments,
    ) -> Any:
        """Captures the step, and gives its result. The cache and the generator stay as they are."""
        copy, device = self._load(cache, length, _POISON), arguments.device
        fixed = copy.for_capture(cache)
        members, states = dict(vars(fixed)), recurrent_states.snapshot(fixed, device)

        def step(position: Tensor, **kwargs: Any) -> Any:
            for layer in attention_layers(fixed):
                layer.position = position
            with DecodingKernels(self._replayer.cache_memory):
                result = forward(fixed, **kwargs)
            is_usual = {layer.updates for layer in attention_layers(fixed)} == {1}
            is_usual = is_usual and recurrent_states.snapshot(fixed, device) == states
            if not is_usual or [*map(id, vars(fixed).values())] != [*map(id, members.values())]:
                raise EagerError("it does more with its cache than add one token to each layer")
            return result

        graph = self._replayer.capture(model, key, step, arguments, fixed)
        copy.states.load()  # A capture that ran its kernels has moved them on.
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            return graph.replay(arguments.tensors, cache)


def _arguments_of(others: dict[str, Any], length: int) -> Arguments:
    """The graph's arguments: the position, and the call's own but for the cache, with a mask of
    fixed length.
    """
    tokens, mask = others.get("input_ids"), others.get(_MASK)
    if not (isinstance(tokens, Tensor) and tokens.shape[1:] == (1,)):
        raise EagerError("it takes several tokens at once")
    if mask is not None:
        if not (isinstance(mask, Tensor) and mask.shape == (len(tokens), length + 1)):
            raise EagerError("its mask is not one flag for each token")
        missing = static_cache.capacity_for(length) - length - 1
        others[_MASK] = torch.nn.functional.pad(mask, (0, missing))
    return Arguments((torch.full((), length, device=tokens.device),), others)


def _agree(actual: Any, expected: Any, tolerance: float) -> bool:
    (got, structure), (wanted, wanted_structure) = map(private.flatten_tree, (actual, expected))
    if structure != wanted_structure:
        return False
    for a, b in zip(got, wanted, strict=True):
        if isinstance(b, Tensor):
            if not isinstance(a, Tensor) or (a.shape, a.dtype) != (b.shape, b.dtype):
                return False
            gaps = (a.float() - b.float()).where(a != b, 0)
            if not gaps.norm() <= tolerance * b.float().nan_to_num(0, 0, 0).norm():
                return False
        elif a is not b and a != b:
            return False
    return True
