"""Runs contenders side by side under pytest-benchmark, and prints their ratios.

pytest-benchmark's statistics are those of our operator. The peers of the same run, the ceiling and
peak memory are in each benchmark's `extra_info`.
"""

from collections.abc import Callable
from statistics import mean, median
from typing import Any

import pytest
import torch
from timing import Timer

# Ratios are the peer's time over ours. A tie is anything within 3%.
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
    parser.addoption("--compile-cpu", action="store_true", help="add torch.compile on the CPU")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=stopwatch, group=item.name.split("[")[0]))


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info["fused_ops"] = _machine()


def _machine() -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{card}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}"


@pytest.fixture
def compare(benchmark: Any, request: pytest.FixtureRequest) -> Compare:
    def run(
        timers: dict[str, Timer],
        targets: Targets,
        ceiling: float | None = None,
        peaks: dict[str, int] | None = None,
    ) -> None:
        samples: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in timers}

        def one_round() -> None:
            for direction, order in enumerate((list(timers), reversed(timers))):
                for name in order:
                    samples[name][direction].append(timers[name]())
            Stopwatch.now += mean(times[-1] for times in samples["ours"])

        benchmark.pedantic(one_round, rounds=request.config.getoption("rounds"), warmup_rounds=1)
        seconds = {name: mean(median(t[1:]) for t in both) for name, both in samples.items()}
        if ceiling is not None:
            seconds["ceiling"] = ceiling
        ratios = {name: time / seconds["ours"] for name, time in seconds.items() if name != "ours"}
        benchmark.extra_info.update(
            microseconds={name: 1e6 * time for name, time in seconds.items()},
            ratios=ratios,
            targets={name: target for name, target in targets.items() if name in ratios},
            peak_bytes=peaks or {},
        )
        _rows.append((request.node.name.removeprefix("test_"), benchmark.extra_info))

    return run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    terminalreporter.section(f"µs, and each peer's time over ours ({_machine()})")
    for title, row in _rows:
        cells = [f"ours {row['microseconds']['ours']:.2f}"]
        for name, ratio in row["ratios"].items():
            target = row["targets"].get(name, 0)
            verdict = f", SHORT of {target:.3g}" if ratio < target else ""
            cells.append(f"{name} {row['microseconds'][name]:.2f} ({ratio:.3f}×{verdict})")
        if row["peak_bytes"]:
            cells.append("MiB " + "/".join(f"{n / 2**20:.0f}" for n in row["peak_bytes"].values()))
        terminalreporter.write_line(f"{title}: {' | '.join(cells)}")
