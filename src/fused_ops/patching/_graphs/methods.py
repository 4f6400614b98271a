"""The `forward` and the `generate` of a module that has graphs."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from fused_ops.patching._graphs import cuda
from fused_ops.patching._graphs.calls import Arguments, EagerError, check_context, settings
from fused_ops.patching._graphs.generation import Generation
from fused_ops.patching._graphs.graph import Graph
from fused_ops.patching._graphs.replayer import REPLAYED, Replayer, replayer_of, thread_inside

Method = Callable[..., Any]
Chooser = Callable[[Any], Any]
_BRIEF_SECONDS = 2e-3


class _Thread(threading.local):
    is_in_forward = False
    """Whether this thread is inside a module with graphs.

    That module's graph then covers any inner call.
    """
    generating: tuple[nn.Module, Generation] | None = None


_thread = _Thread()


def generates(module: nn.Module) -> bool:
    return any(
        c.__name__ == "GenerationMixin" and c.__module__.startswith("transformers.")
        for c in type(module).__mro__
    )


def added_to(methods: Mapping[str, Chooser], module: nn.Module) -> dict[str, Chooser]:
    """A patch's methods, with graphs around them."""
    own = {"forward": _forward} | ({"generate": _generate} if generates(module) else {})
    return {**methods, **{name: _around(methods.get(name), run) for name, run in own.items()}}


def _around(choose: Chooser | None, run: Method) -> Chooser:
    """`run` gets the method that would run without graphs."""

    def choose_with_graphs(function: Any) -> Any:
        inner = choose(function) if choose else None
        return inner if is_compiling() else functools.partial(run, inner or function)

    return choose_with_graphs


def _forward(inner: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.is_in_forward:
        return inner(module, *args, **kwargs)
    _thread.is_in_forward = True
    try:
        if _thread.generating and _thread.generating[0] is module:
            return _thread.generating[1].step(module, inner, args, kwargs)
        replayer = replayer_of(module)
        with thread_inside():
            try:
                result = _replayed(replayer, inner, module, args, kwargs)
            except EagerError as reason:
                replayer.count(str(reason))
            else:
                replayer.count(REPLAYED)
                return result
            return inner(module, *args, **kwargs)
    finally:
        _thread.is_in_forward = False


def _replayed(replayer: Replayer, inner: Method, module: nn.Module, args: Any, kwargs: Any) -> Any:
    check_context()
    arguments = Arguments(args, kwargs)
    cuda.check_device(arguments.device)
    if not replayer.lock.acquire(blocking=False):
        raise EagerError("another thread was using its graphs")
    try:
        replayer.check_repeats(key := (arguments.key, settings()))
        replayer.look_at(module)
        if not (graph := replayer.known_graph(key)):
            graph = replayer.capture(module, key, functools.partial(inner, module), arguments)
            if _is_slower(graph, lambda: inner(module, *args, **kwargs), arguments):
                replayer.refuse(key, reason := "its graph is slower than the eager call")
                raise EagerError(reason)
        return graph.replay(arguments.tensors)
    finally:
        replayer.lock.release()


def _is_slower(graph: Graph, eager: Callable[[], Any], arguments: Arguments) -> bool:
    """A library may choose slower kernels in a capture, where it cannot look at a mask's values."""
    replay = cuda.seconds(arguments.device, lambda: graph.replay(arguments.tensors))
    return replay > _BRIEF_SECONDS and replay > 1.05 * cuda.seconds(arguments.device, eager)


def _generate(inner: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    replayer = replayer_of(module)
    with thread_inside():
        if not replayer.lock.acquire(blocking=False):
            return inner(module, *args, **kwargs)
        outer, generation = _thread.generating, Generation(replayer)
        try:
            _thread.generating = module, generation
            return inner(module, *args, **kwargs)
        finally:
            _thread.generating = outer
            try:
                generation.close()
            finally:
                replayer.lock.release()
