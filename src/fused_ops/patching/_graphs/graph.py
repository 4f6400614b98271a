"""One captured call, and how it is made without leaving a trace."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._runtime import torch_private as private
from fused_ops.patching._graphs import cuda
from fused_ops.patching._graphs.adjustments import Adjustments
from fused_ops.patching._graphs.calls import Arguments, EagerError, is_plain
from fused_ops.patching._graphs.state import State
from fused_ops.patching._graphs.watch import Watch, memory_of


class Graph:
    def __init__(
        self,
        model: nn.Module,
        state: State,
        pool: cuda.Pool,
        function: Callable[..., Any],
        arguments: Arguments,
        passed_on: Any = None,
    ) -> None:
        """Raises EagerError if a replay would not do all that `function` does.

        The result may hold the object `passed_on`, for which each replay gets another.
        """
        with _as_for_a_capture():
            self._inputs = [torch.empty_like(each).copy_(each) for each in arguments.tensors]
            own, kept = arguments.with_tensors(self._inputs), [*self._inputs, *state.tensors()]
            watch, (args, kwargs) = Watch(arguments.device, kept), own.given
            key = own.key

            def run() -> Any:
                with watch, Adjustments():
                    return function(*args, **kwargs)

            with _undone_if_it_writes(model, state):
                self._replay, result = _captured(pool, arguments.device, run, watch)
        after = Arguments(args, kwargs)
        if after.key != key or [*map(id, after.tensors)] != [*map(id, self._inputs)]:
            raise EagerError("it changes a list or a dict among its arguments")
        leaves, self._structure = private.flatten_tree(result)
        self._leaves = [_PASSED_ON if x is passed_on and x is not None else x for x in leaves]
        _check_results(self._leaves, kept, arguments.device)

    def replay(self, tensors: Sequence[Tensor], passed_on: Any = None) -> Any:
        """The results are copies, since the next replay in the pool overwrites the graph's own."""
        for own, given in zip(self._inputs, tensors, strict=True):
            own.copy_(given)
        self._replay()
        copies: dict[int, Any] = {id(_PASSED_ON): passed_on}
        for leaf in self._leaves:
            if isinstance(leaf, Tensor) and id(leaf) not in copies:
                copies[id(leaf)] = leaf.clone()
        leaves = [copies.get(id(leaf), leaf) for leaf in self._leaves]
        return private.unflatten_tree(leaves, self._structure)


_PASSED_ON = object()


@contextlib.contextmanager
def _as_for_a_capture() -> Iterator[None]:
    """Sets the modes for a capture.

    A graph's tensors must suit callers in any mode, and the graph must cast the weights itself.
    """
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


@contextlib.contextmanager
def _undone_if_it_writes(model: nn.Module, state: State) -> Iterator[None]:
    """A capture runs the Python code, but no kernel. So nothing that the code stores may stay."""
    restore, generator = state.restorer(), random.getstate()
    try:
        yield
        is_same = state.holds(model) or State(model).fingerprint == state.fingerprint
        if not is_same or random.getstate() != generator:
            raise EagerError("it changes the model's attributes, or draws from `random`")
    except BaseException:
        restore()
        random.setstate(generator)
        raise


def _captured(
    pool: cuda.Pool, device: torch.device, run: Callable[[], Any], watch: Watch
) -> tuple[Callable[[], None], Any]:
    try:
        found = pool.capture(device, run)
    except EagerError:
        raise
    except torch.OutOfMemoryError:
        raise EagerError("there was no memory for its graph") from None
    except Exception as error:  # If the fault is the call's own, the eager run raises it again.
        reason = f"its capture raised {type(error).__name__}: {str(error).splitlines()[:1]}"
        raise EagerError(watch.refusal or reason) from None
    if watch.refusal:
        raise EagerError(watch.refusal)
    return found


def _check_results(leaves: Sequence[Any], kept: Sequence[Tensor], device: torch.device) -> None:
    shared = {memory_of(each) for each in kept if each.numel()}
    for leaf in leaves:
        if type(leaf) is Tensor and leaf.layout == torch.strided and leaf.device == device:
            if memory_of(leaf) in shared:
                raise EagerError("it returns an argument or one of the model's tensors")
        elif not (is_plain(leaf) or leaf is _PASSED_ON):
            raise EagerError(f"it returns a {type(leaf).__name__} that a replay cannot make")
