"""Timers. Each is built around one contender, and returns seconds per call every time it runs."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from statistics import median

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from fused_ops._dispatch.observer import Observer

Timer = Callable[[], float]
Function = Callable[..., object]
InputSets = Sequence[Sequence[Tensor]]


def set_count(bytes_per_call: int) -> int:
    """How many input sets to rotate, so that no call finds its data in the GPU's L2 cache."""
    wanted = 4 * torch.cuda.get_device_properties().L2_cache_size // bytes_per_call + 1
    return min(max(wanted, 2), 128)  # Tiny cases measure launches, not memory.


def graph_timer(function: Function, input_sets: InputSets) -> Timer:
    """Device time, from the replay of a CUDA graph of at least 8 calls."""
    count = len(input_sets)
    calls = count * -(-8 // count)
    function(*input_sets[0])
    graph = torch.cuda.CUDAGraph()
    results: list[object] = [None] * count  # Kept alive, so that outputs rotate too.
    with torch.cuda.graph(graph):
        for call in range(calls):
            results[call % count] = None
            results[call % count] = function(*input_sets[call % count])
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer(keep_alive: object = (results, input_sets)) -> float:
        graph.replay()  # Keeps the GPU busy while the host queues the replay that counts.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return timer


def wall_timer(
    function: Function, inputs: Sequence[Tensor], calls: int, to_the_end: bool = False
) -> Timer:
    """Wall-clock time in a loop. On the GPU that is host time, unless it waits `to_the_end`."""
    function(*inputs)

    def timer() -> float:
        if inputs[0].is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(*inputs)
        if to_the_end and inputs[0].is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    return timer


@cache
def bandwidth(device: str) -> float:
    """Bytes per second that `x.neg()` reads and writes, on 1 GiB (256 MiB on the CPU)."""
    x = torch.randn(2**28 if device == "cuda" else 2**26, device=device)
    if device == "cuda":
        timer = graph_timer(torch.neg, [[x]])
    else:
        out = torch.empty_like(x)
        timer = wall_timer(lambda x: torch.neg(x, out=out), [x], calls=1)
    return 2 * x.nbytes / median(timer() for _ in range(7))


def peak_bytes(function: Function, inputs: Sequence[Tensor]) -> int:
    """The most memory that one call holds beyond its inputs."""
    if inputs[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(*inputs)
        return torch.cuda.max_memory_allocated() - before
    with Observer() as observer:
        function(*inputs)
    return observer.peak_bytes("cpu")


def kernel_seconds(function: Function, inputs: Sequence[Tensor]) -> float:
    """For how long one call keeps the GPU busy. Kernels that overlap count once."""
    for _ in range(3):  # A profile that starts while the last one is torn down stays empty.
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            function(*inputs)
            torch.cuda.synchronize()
        events = [
            e for e in profiler.profiler.kineto_results.events() if e.device_type().name == "CUDA"
        ]
        if spans := sorted((e.start_ns(), e.end_ns()) for e in events):
            break
    assert spans, "the profiler saw no kernel"
    busy = reached = 0
    for start, end in spans:
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1e9
