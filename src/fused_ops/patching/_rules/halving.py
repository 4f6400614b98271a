"""Recognises a gate and a value that are the halves of one tensor."""

from typing import Any, NamedTuple

from fused_ops.patching._tracing.steps import Step


class Halving(NamedTuple):
    packed: Step
    dim: int
    gate: str
    sizes: tuple[Any, ...] = ()
    """Where the code names the size of a half."""


def find_halving(gate: Step, value: Step) -> Halving | None:
    if not gate.operation == value.operation == "getitem" or gate.args[0] is not value.args[0]:
        return None
    whole, indices = gate.args[0], (gate.args[1], value.args[1])
    if all(type(index) is tuple for index in indices):
        return _find_slices(whole, *indices)
    if whole.operation == "unpacked" and whole.args[1] == 2:
        whole = whole.args[0]
    if indices not in ((0, 1), (1, 0)) or whole.operation not in ("chunk", "split"):
        return None
    sizes = ("chunks", "split_size", "split_size_or_sections")
    named = whole.named("input", "size", "dim")
    given = {"size" if name in sizes else name: arg for name, arg in named.items()}
    packed, size, dim = given.pop("input", None), given.pop("size", None), given.pop("dim", 0)
    if given or len(whole.args) > 3 or not isinstance(packed, Step) or type(dim) is not int:
        return None
    part = ("first", "second")[indices[0]]
    if whole.operation == "chunk":
        return Halving(packed, dim, part) if type(size) is int and size == 2 else None
    halves = tuple(size) if type(size) in (list, tuple) else (size, size)
    return Halving(packed, dim, part, halves) if len(halves) == 2 else None


def _find_slices(
    packed: Step, of_gate: tuple[Any, ...], of_value: tuple[Any, ...]
) -> Halving | None:
    """Such as `[..., :n]` and `[..., n:]`, or `[:, ::2]` and `[:, 1::2]`."""
    if not of_gate or not of_value or of_gate[:-1] != of_value[:-1]:
        return None
    *before, gate = of_gate
    value, dim = of_value[-1], -1 if before == [...] else len(before)
    if type(gate) is not slice or type(value) is not slice:
        return None
    if dim >= 0 and any(index != slice(None) for index in before):
        return None
    if gate in (slice(None, None, 2), slice(0, None, 2)) and value == slice(1, None, 2):
        return Halving(packed, dim, "even")
    for part, first, second in (("first", gate, value), ("second", value, gate)):
        if first.start in (None, 0) and (first.step, second.stop, second.step) == (None,) * 3:
            return Halving(packed, dim, part, (first.stop, second.start))
    return None
