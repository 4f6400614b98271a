"""Finds out which operators really run. A mode would change that, so it asks the profiler."""

from typing import Any

from torch.autograd import profiler

from fused_ops._dispatch.operator import OPERATORS

_PREFIX = "fused_ops::"


class CalledOperators:
    """After its block, `names` has the public operators that ran there, other than in a backward."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._profile = profiler.profile()

    def __enter__(self) -> "CalledOperators":
        self._profile.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._profile.__exit__(*error)
        for event in self._profile.function_events:
            name = event.name.removeprefix(_PREFIX)
            if event.name != name and name in OPERATORS and not _is_nested(event):
                self.names.add(name)


def _is_nested(event: Any) -> bool:
    while event := event.cpu_parent:
        if event.name.startswith((_PREFIX, "autograd::engine")):
            return True
    return False
