"""The only code that uses CUDA's graphs. The CPU tests put a recorder in its place."""

import functools
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fused_ops._runtime import torch_private as private
from fused_ops.patching._graphs.calls import EagerError

# PyTorch's allocators may still refer to a graph whose capture broke.
_broken: list[Any] = []


def check_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise EagerError("its arguments are not on a GPU")
    if device.index != torch.cuda.current_device():
        raise EagerError("its GPU is not the current one")
    # With one stream for all replays, graphs can share their memory and cuBLAS's workspace.
    if torch.cuda.current_stream() != torch.cuda.default_stream():
        raise EagerError("it runs on a stream of its own, or inside another capture")


def most_cache_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory) // 8


def seconds(device: torch.device, function: Callable[[], Any]) -> float:
    """The shorter time of two runs. The random generator stays as it was."""
    times = []
    with torch.random.fork_rng([device]):
        for _ in range(2):
            torch.cuda.current_stream().synchronize()
            start = time.perf_counter()
            function()
            torch.cuda.current_stream().synchronize()
            times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def _capturing_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class Pool:
    """The memory that one module's graphs share. It is freed with the last of them."""

    def __init__(self) -> None:
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def capture(self, device: torch.device, function: Callable[[], Any]) -> tuple[Any, Any]:
        """Returns a function that replays the call, and the result that each replay fills."""
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(_capturing_stream(device)):
            # Other threads may go on using the GPU meanwhile.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                result = function()
            finally:
                _end(graph, device, pool)
        self._graphs.add(graph)
        return graph.replay, result


def _end(graph: Any, device: torch.device, pool: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError as error:
            _broken.append(graph)
            private.abandon_pool(device.index, pool)
            # PyTorch's random generator stays in its capturing mode until a capture ends well.
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="relaxed")
            empty.capture_end()
            raise EagerError("it does what no CUDA graph can hold, such as waiting") from error
