"""Finds out what really runs. A mode would change that, so it asks the profiler."""

import re
from collections import defaultdict
from itertools import accumulate
from typing import Any

from torch.autograd import profiler

from fused_ops._dispatch.operator import OPERATORS

_PREFIX = "fused_ops::"
# A patched model runs its adapters in steps, of which these two give the layers' results.
_STEPS = {"_lora_project": "lora_linear", "_lora_gate": "lora_gate"}
_STEPS |= {"_add_group_norm": "group_norm", "_gated_add": "gated_add"}
_STEPS |= {"_activate_channels": "activate_channels", "_channel_norm": "channel_norm"}


def _encloses(outer: Any, inner: Any) -> bool:
    return bool(
        outer.start_thread_id() == inner.start_thread_id()
        and outer.start_ns() < inner.start_ns() < outer.end_ns()
    )


class Observer:
    """A context manager that records what runs inside it."""

    def __init__(self) -> None:
        self._profile = profiler.profile(profile_memory=True)

    def __enter__(self) -> "Observer":
        self._profile.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._profile.__exit__(*error)
        results: Any = self._profile.kineto_results
        events = sorted(results.events(), key=lambda event: event.start_ns())
        self._by_name: dict[str, list[Any]] = defaultdict(list)
        self._calls = []
        outer: list[Any] = []  # Operators call each other, and a checkpoint repeats them.
        for event in events:
            self._by_name[event.name()].append(event)
            if event.name().startswith((_PREFIX, "autograd::engine")):
                outer = [other for other in outer if other.end_ns() > event.start_ns()]
                if not any(_encloses(other, event) for other in outer):
                    self._calls.append(event)
                outer.append(event)

    def operators(self, label: str | None = None) -> list[str]:
        """Each call of an operator that users know, other than by a backward, in order.

        With a label, only the calls inside a `record_function` of that name.
        """
        ranges = self._by_name[label or ""]
        calls = (c for c in self._calls if not label or any(_encloses(r, c) for r in ranges))
        names = (re.sub(r"^_(\w+)_training$", r"\1", c.name().removeprefix(_PREFIX)) for c in calls)
        return [_STEPS.get(name, name) for name in names if name in OPERATORS or name in _STEPS]

    def has_entered(self, label: str) -> bool:
        return bool(self._by_name[label])

    def peak_bytes(self, device_type: str) -> int:
        """The most memory that was held, beyond what was there before."""
        events = self._by_name["[memory]"]
        changes = (e.nbytes() for e in events if e.device_type().name.lower() == device_type)
        return int(max(accumulate(changes, initial=0)))
