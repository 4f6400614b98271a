"""Runs contenders side by side under pytest-benchmark, and prints their ratios.

pytest-benchmark's statistics are those of our operator. The peers of the same run, the ceiling and
peak memory are in each benchmark's `extra_info`.
"""

import importlib.metadata
import os
from collections.abc import Callable
from statistics import mean, median, quantiles
from typing import Any

import pytest
import torch
from timing import Timer

import fused_ops

os.environ["TEARDOWN_CUPTI"] = "1"  # Else the profiler slows all launches after its first use.

# Ratios are the peer's time over ours.
Targets = dict[str, float]
Compare = Callable[..., None]

_rows: list[tuple[str, dict[str, Any]]] = []


class Stopwatch:
    """pytest-benchmark's clock. It advances only by what our timers measured."""

    now = 0.0


def stopwatch() -> float:
    return Stopwatch.now


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rounds", type=int, default=7, help="rounds in each order of contenders")
    parser.addoption("--sweep", action="store_true", help="also sweep sizes, on the GPU")
    parser.addoption("--models", action="store_true", help="add whole models; tiny on the CPU")
    parser.addoption("--eager", action="store_true", help="compile none of the whole models")
    parser.addoption("--compile-cpu", action="store_true", help="add torch.compile on the CPU")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=stopwatch, group=item.name.split("[")[0]))


def pytest_benchmark_update_machine_info(
    config: pytest.Config, machine_info: dict[str, Any]
) -> None:
    switches = filter(config.getoption, ("--sweep", "--models", "--eager", "--compile-cpu"))
    arguments = " ".join([*switches, f"--rounds {config.getoption('rounds')}"])
    machine_info["fused_ops"] = _machine() | {"command": f'make bench ARGS="{arguments}"'}


def _card() -> str:
    """A Hopper that runs the kernels of other GPUs keeps its results apart."""
    if not torch.cuda.is_available():
        return "no GPU"
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    is_portable = is_hopper and "sm_90a" not in fused_ops.build_info()
    return torch.cuda.get_device_name() + " portable" * is_portable


def _machine() -> dict[str, Any]:
    return {
        "card": _card(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "version": importlib.metadata.version("fused_ops"),
        "build": fused_ops.build_info(),
    }


def _standard_error(values: list[float]) -> float:
    """Of their median, from their quartiles, which a few slow rounds do not move."""
    if len(values) < 2:
        return 0
    low, _, high = quantiles(values)
    return 0.93 * (high - low) / len(values) ** 0.5


@pytest.fixture
def compare(benchmark: Any, request: pytest.FixtureRequest) -> Compare:
    def run(
        timers: dict[str, Timer],
        targets: Targets,
        ceiling: float | None = None,
        peaks: dict[str, int] | None = None,
        kernels: dict[str, float] | None = None,
        effort: int = 1,
    ) -> None:
        """`effort` multiplies the rounds, for cases with noisy timers."""
        rounds: list[dict[str, float]] = []

        def one_round() -> None:
            there = {name: timer() for name, timer in timers.items()}
            back = {name: timer() for name, timer in reversed(timers.items())}
            times = {name: mean([there[name], back[name]]) for name in timers}
            rounds.append(times | ({} if ceiling is None else {"ceiling": ceiling}))
            Stopwatch.now += times["ours"]

        count = effort * request.config.getoption("rounds")
        benchmark.pedantic(one_round, rounds=count, warmup_rounds=1)
        del rounds[:-count]
        # Dividing within each round cancels the drift of clocks and of the host's load.
        peers = [name for name in rounds[0] if name != "ours"]
        ratios = {name: [times[name] / times["ours"] for times in rounds] for name in peers}
        benchmark.extra_info.update(
            microseconds={name: 1e6 * median(t[name] for t in rounds) for name in rounds[0]},
            ratios={name: median(values) for name, values in ratios.items()},
            errors={name: _standard_error(values) for name, values in ratios.items()},
            targets={name: target for name, target in targets.items() if name in ratios},
            peak_bytes=peaks or {},
        )
        if kernels:
            benchmark.extra_info["kernel_microseconds"] = {k: 1e6 * s for k, s in kernels.items()}
        _rows.append((request.node.name.removeprefix("test_"), benchmark.extra_info))

    return run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    place = "{card}, {threads} CPU threads, torch {torch}".format(**_machine())
    terminalreporter.section(f"µs, and each peer's time over ours ({place})")
    for title, row in _rows:
        cells = [f"ours {row['microseconds']['ours']:.2f}"]
        for name, ratio in row["ratios"].items():
            target = row["targets"].get(name, 0)
            verdict = f", SHORT of {target:.3g}" if ratio < target else ""
            figure = f"{ratio:.3f}× ± {row['errors'][name]:.3f}"
            cells.append(f"{name} {row['microseconds'][name]:.2f} ({figure}{verdict})")
        if kernels := row.get("kernel_microseconds"):
            cells.append("kernels " + "/".join(f"{time:.0f}" for time in kernels.values()))
        if row["peak_bytes"]:
            cells.append("MiB " + "/".join(f"{n / 2**20:.0f}" for n in row["peak_bytes"].values()))
        terminalreporter.write_line(f"{title}: {' | '.join(cells)}")
