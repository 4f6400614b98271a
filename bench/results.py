"""Reads pytest-benchmark's JSON, and keeps its essentials in results/, one file for each card."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("results")
PUBLISHED_CARD = "NVIDIA H100 80GB HBM3"
TIE = 0.03  # How far from 1 a ratio may be, and still count as one.

Case = dict[str, dict[str, float]]
"""Such as microseconds, ratios and peak_bytes, each by contender. See conftest.py."""


@dataclass
class Results:
    machine: dict[str, Any]
    commands: list[str]
    cases: dict[str, Case]

    def group(self, name: str) -> dict[str, Case]:
        """The cases of one benchmark function, by their parameters."""
        inside = ((k, case) for k, case in self.cases.items() if k.startswith(f"{name}["))
        return {key[len(name) + 1 : -1]: case for key, case in inside}


def read_runs(paths: list[Path]) -> Results:
    results = Results({}, [], {})
    for path in paths:
        try:
            run = json.loads(path.read_text())
            machine = run["machine_info"]["fused_ops"]
        except (OSError, ValueError, KeyError) as error:
            sys.exit(f"{path} is not the JSON that `make bench` writes: {error!r}")
        results.commands = sorted({*results.commands, machine.pop("command")})
        if results.machine not in ({}, machine):
            sys.exit(f"{path} comes from {machine}, but the runs before from {results.machine}")
        results.machine = machine
        finished = (b for b in run["benchmarks"] if b["extra_info"])  # A run may be interrupted.
        results.cases |= {b["name"].removeprefix("test_"): b["extra_info"] for b in finished}
    return results


def _path(card: str) -> Path:
    return FOLDER / f"{card.lower().replace(' ', '-')}.json"


def load(card: str) -> Results:
    if not _path(card).exists():
        sys.exit(
            f"There are no saved results for {card}. "
            "To save those of a run: make figures ARGS='--save build/bench.json'"
        )
    return Results(**json.loads(_path(card).read_text()))


def save(results: Results) -> None:
    """Adds to the results of the same build and machine. Others are only replaced whole."""
    path = _path(results.machine["card"])
    saved = load(results.machine["card"]) if path.exists() else Results({}, [], {})
    if saved.machine == results.machine:
        commands = sorted({*saved.commands, *results.commands})
        results = Results(saved.machine, commands, saved.cases | results.cases)
    elif lost := saved.cases.keys() - results.cases.keys():
        sys.exit(
            f"These runs lack {len(lost)} cases of {path}. Run those too, or delete that file."
        )

    def rounded(case: Case) -> Case:
        return {kind: {k: float(f"{v:.5g}") for k, v in by.items()} for kind, by in case.items()}

    # One line for each case, so that a change shows in a diff.
    lines = (f"{json.dumps(name)}: {json.dumps(rounded(c))}" for name, c in results.cases.items())
    head = json.dumps({"machine": results.machine, "commands": results.commands})[:-1]
    FOLDER.mkdir(exist_ok=True)
    path.write_text(head + ', "cases": {\n' + ",\n".join(lines) + "\n}}\n")
