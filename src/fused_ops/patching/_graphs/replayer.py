"""Decides which of a module's calls are captured, replayed or run eagerly."""

import contextlib
import functools
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn

from fused_ops.patching._graphs import cuda
from fused_ops.patching._graphs.calls import EagerError
from fused_ops.patching._graphs.graph import Graph
from fused_ops.patching._graphs.state import State

GRAPHS = "_fused_ops_graphs"
"""The attribute in which a module keeps its replayer."""
REPLAYED = "replayed"
MOST_GRAPHS, _MOST_STATES, _MOST_KEYS = 32, 4, 256
# These are in units of one eager call's time. Captures are paid from what replays have saved, and
# from 1% of the eager calls. So graphs that are never used again cannot slow a long run by more
# than that.
_CAPTURE_COST, _REPLAY_SAVES, _EAGER_EARNS, _FIRST_CREDIT, _MOST_CREDIT = 10, 0.5, 0.01, 40, 160

_capturing = threading.Lock()
_threads: Counter[int] = Counter()
"""The threads that are inside a call of a module with graphs."""


@contextlib.contextmanager
def thread_inside() -> Iterator[None]:
    """While a capture lasts, PyTorch lets no other thread draw random numbers on that GPU."""
    thread = threading.get_ident()
    with contextlib.nullcontext() if thread in _threads else _capturing:
        _threads[thread] += 1
    try:
        yield
    finally:
        _threads[thread] -= 1
        if not _threads[thread]:
            del _threads[thread]


def _remember(table: OrderedDict[Any, Any], key: Hashable, value: Any, most: int) -> Any:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
    return value


class Replayer:
    def __init__(self, module: nn.Module) -> None:
        # The state refers to the module's attributes, and so to this object. Without the callback,
        # the weights would have to wait for the garbage collector.
        self.owner = weakref.ref(module, functools.partial(_forget, weakref.ref(self)))
        self.lock = threading.Lock()
        """Only the thread that holds it may use the graphs. Any other call runs eagerly."""
        self.outcomes: Counter[str] = Counter()
        """How many calls were replayed, and how many were not, for each reason."""
        self.graphs: OrderedDict[tuple[object, Hashable], Graph] = OrderedDict()
        """By the model's version and the call's key, from the least recently used."""
        self.cache_memory: Any = None
        """What generation's graphs use as their cache."""
        self._refusals: OrderedDict[Hashable, str] = OrderedDict()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._states: OrderedDict[Hashable, object] = OrderedDict()
        self._state: State | None = None
        self._version = object()
        self._pool, self._credit = cuda.Pool(), float(_FIRST_CREDIT)

    def __reduce__(self) -> Any:
        """A copy or a pickle has no graphs. An empty set needs no permission to be loaded."""
        return set, ()

    def forget(self) -> None:
        self._state = self.cache_memory = None
        self._states.clear()
        self.graphs.clear()

    def count(self, outcome: str) -> None:
        self.outcomes[outcome] += 1
        earned = _REPLAY_SAVES if outcome == REPLAYED else _EAGER_EARNS
        self._credit = min(self._credit + earned, _MOST_CREDIT)

    def check_repeats(self, key: Hashable) -> None:
        """The eager call also sets up what a capture cannot, such as this thread's cuBLAS."""
        is_new = (own := (key, threading.get_ident())) not in self._seen
        _remember(self._seen, own, None, _MOST_KEYS)
        if is_new and not self.has_graph(key):
            raise EagerError("it is the first call with such arguments")

    def has_graph(self, key: Hashable) -> bool:
        """Whether this call has a graph, for any state of the model."""
        return any(known == key for _, known in self.graphs)

    def look_at(self, module: nn.Module) -> None:
        """Notices any change of the model. Earlier states keep their graphs, as they may return."""
        if not (self._state and self._state.holds(module)):
            self._state = state = State(module)
            version = self._states.get(state.fingerprint, object())
            self._version = _remember(self._states, state.fingerprint, version, _MOST_STATES)
            living = {*self._states.values()}
            for key in [key for key in self.graphs if key[0] not in living]:
                del self.graphs[key]

    def known_graph(self, key: Hashable) -> Graph | None:
        """The call's graph, for the state of the model that `look_at` last saw."""
        obstacle = self._state.obstacle if self._state else "it has been patched again"
        if reason := obstacle or self._refusals.get((self._version, key)):
            raise EagerError(reason)
        if graph := self.graphs.get((self._version, key)):
            self.graphs.move_to_end((self._version, key))
        return graph

    @property
    def can_afford_capture(self) -> bool:
        return self._credit >= _CAPTURE_COST

    def check_affordable(self) -> None:
        if not self.can_afford_capture:
            raise EagerError("too few of the latest graphs were used again")
        if len(_threads) > 1:
            raise EagerError("another thread was running a model, so nothing was captured")

    def capture(self, module: nn.Module, key: Hashable, *call: Any) -> Graph:
        """`call` is the function and its arguments, as `Graph` takes them."""
        assert self._state
        with _capturing:
            self.check_affordable()
            self._credit -= _CAPTURE_COST
            try:
                graph = Graph(module, self._state, self._pool, *call)
            except EagerError as reason:
                self.refuse(key, str(reason))
                raise
        return _remember(self.graphs, (self._version, key), graph, MOST_GRAPHS)  # type: ignore[no-any-return]

    def refuse(self, key: Hashable, reason: str) -> None:
        self.graphs.pop((self._version, key), None)
        _remember(self._refusals, (self._version, key), reason, _MOST_KEYS)


def _forget(replayer: "weakref.ref[Replayer]", _: Any) -> None:
    if found := replayer():
        found.forget()


def drop_graphs(module: nn.Module) -> None:
    found = module.__dict__.pop(GRAPHS, None)
    if type(found) is Replayer and found.owner() is module:
        found.forget()


def replayer_of(module: nn.Module) -> Replayer:
    """A shallow copy of a module, such as a replica, gets one of its own."""
    found = module.__dict__.get(GRAPHS)
    if type(found) is not Replayer or found.owner() is not module:
        found = module.__dict__[GRAPHS] = Replayer(module)
    return found
