"""One file for each kind of code that `patch` fuses."""

from fused_ops.patching._patterns import gate, norm, rotary
from fused_ops.patching._patterns.pattern import Pattern

PATTERNS: dict[str, Pattern] = {
    "gate": gate.GatePattern(),
    "norm": norm.NormPattern(),
    "rotary": rotary.RotaryPattern(),
}
