"""What `compare` found."""

from dataclasses import dataclass, field
from typing import Any

from fused_ops.patching._graphs.replayer import REPLAYED
from fused_ops.patching._report import grouped


@dataclass(frozen=True)
class Difference:
    largest: float
    """The largest difference of two elements.

    Infinite if shapes, dtypes or non-finite values differ.
    """
    scale: float
    """The largest finite magnitude in the unpatched tensor where that was found."""

    def __str__(self) -> str:
        if not self.largest:
            return "are the same"
        return f"differ by at most {self.largest:.2g}, among values up to {self.scale:.2g}"


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    """The most memory that a call held, beyond the model and the arguments."""


def _outcome(reason: str) -> str:
    return "replayed as a CUDA graph" if reason == REPLAYED else f"not replayed, since {reason}"


@dataclass(frozen=True)
class Comparison:
    """What `compare` measured. Print it for a summary."""

    device: str
    outputs: Difference
    gradients: Difference | None
    """The difference in the gradients, or None if no output needed one."""
    unpatched: Cost
    patched: Cost
    operators: dict[str, int]
    """How often each operator was called in the forward."""
    reasons: dict[str, str]
    """By module: why it ran no operator, or a smaller one than it could."""
    graphs: dict[str, int] = field(default_factory=dict)
    """With `graphs=True`: the forwards that were "replayed", and the others by their reason."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from 0.2.0 has no `graphs`."""
        vars(self).update({"graphs": {}} | state)

    def __str__(self) -> str:
        before, after = self.unpatched, self.patched
        step = "forward and backward" if self.gradients else "forward"
        peaks = " and ".join(f"{cost.peak_bytes / 2**20:.1f}" for cost in (before, after))
        calls = ", ".join(f"{count} × {name}" for name, count in self.operators.items())
        return "\n".join(
            [
                f"One {step} on {self.device}, unpatched and patched",
                f"  time:    {1e3 * before.seconds:.2f} and {1e3 * after.seconds:.2f} ms "
                f"({before.seconds / after.seconds:.2f}× as fast)",
                f"  memory:  {peaks} MiB",
                f"  outputs {self.outputs}",
                *([f"  gradients {self.gradients}"] if self.gradients else []),
                f"  ran {calls or 'no operator of fused_ops'}",
                *(f"  {count} × {_outcome(reason)}" for reason, count in self.graphs.items()),
                *grouped(self.reasons.items()),
            ]
        )
