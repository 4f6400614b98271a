"""What `patch` did."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from fused_ops._dispatch.checks import Checks


@dataclass(frozen=True)
class Fusion:
    """One change that `patch` made to a module."""

    kind: str
    module: str
    operator: str | None
    """What runs with the module's present adapters and hooks. None if only its own code can."""
    largest: str | None = field(default=None, compare=False, repr=False)
    """What runs while nothing is attached to the module."""


@dataclass(frozen=True)
class Refusal:
    """A fusion that `patch` did not make, and why."""

    kind: str
    module: str
    reason: str


@dataclass
class PatchReport:
    """What `patch` changed and left alone. Print it for a summary.

    Modules go by the names that `named_modules()` gives them.
    """

    fusions: list[Fusion] = field(default_factory=list)
    """Every change that `patch` made."""
    refusals: list[Refusal] = field(default_factory=list)
    """Each module that looks like one of the kinds, but was left alone or keeps its logits."""
    sources: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Up to 0.2.0, `operators` and `skipped` were stored, and described the gated blocks."""
        gates, skipped = state.get("operators", {}), state.get("skipped", {})
        fusions = state.get("fusions") or [Fusion("gate", *item) for item in gates.items()]
        self.fusions = [
            replace(each, largest=gates[each.module]) if each.kind == "gate" and gates else each
            for each in fusions
        ]
        self.refusals = state.get("refusals") or [
            Refusal("gate", *each) for each in skipped.items()
        ]
        self.sources = state.get("sources", {})

    @property
    def patched(self) -> list[str]:
        return list(self.operators)

    @property
    def operators(self) -> dict[str, str]:
        """For each patched module, what it runs while nothing is attached to it."""
        return _by_module(((f.module, f.largest or f.operator or "") for f in self.fusions), ", ")

    @property
    def skipped(self) -> dict[str, str]:
        """For each module that has a refusal, the reason."""
        return _by_module(((each.module, each.reason) for each in self.refusals), "; ")

    def source(self, name: str) -> str:
        """The rewritten code of the module with that name."""
        if name not in self.sources:
            Checks("PatchReport.source").fail(f"no module named {name!r} was rewritten")
        return self.sources[name]

    def __str__(self) -> str:
        count = len({fusion.module for fusion in self.fusions})
        skipped = len({refusal.module for refusal in self.refusals})
        head = f"fused_ops patched {count} modules and skipped {skipped}"
        if not count and not skipped:
            return f"{head}: it found no gated block, norm, rotary embedding or loss"
        idle = "patched, but running their own code while a hook or an adapter is attached"
        changes = (
            (f.module, f"patched with {f.operator}" if f.operator else idle) for f in self.fusions
        )
        return "\n".join([head, *grouped([*changes, *explained(self.refusals)])])


def _by_module(details: Iterable[tuple[str, str]], separator: str) -> dict[str, str]:
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for name, detail in details:
        found[name][detail] = None
    return {name: separator.join(each) for name, each in found.items()}


def explained(refusals: Iterable[Refusal]) -> list[tuple[str, str]]:
    return [(each.module, f"skipped, since {each.reason}") for each in refusals]


def grouped(details: Iterable[tuple[str, str]]) -> Iterator[str]:
    groups = defaultdict(list)
    for name, detail in details:
        groups[detail].append(name or "the model itself")
    for detail, names in groups.items():
        shown = names if len(names) <= 3 else [names[0], "...", names[-1]]
        yield f"  {len(names)} {detail}: {', '.join(shown)}"
