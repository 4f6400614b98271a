"""Keeps a tensor that needs a gradient from passing as a number.

`torch.ops` takes the first overload that fits, and any tensor of one element fits a float. Ordering
the overloads would not do: each one that does not fit costs an exception, some 25 µs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.operator import OPERATORS, Operator
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.errors import raise_as_torch_would


def is_more_than_a_number(option: object) -> bool:
    """A whole number in a tensor counts as a number."""
    return isinstance(option, Tensor) and (option.is_floating_point() or option.numel() != 1)


def refuse_trained(operator: Operator, args: Sequence[Any]) -> None:
    for position, name in operator.schema.floats:
        if isinstance(args[position], Tensor):
            operator.checks.not_trained(name, args[position])


def guard_packet(operator: Operator) -> None:
    """In `torch.ops`, such a tensor goes to the overload `tensor_<name>`, or is refused."""
    floats = operator.schema.floats

    def overload_for(args: Sequence[Any], kwargs: Mapping[str, Any]) -> private.Overload | None:
        for position, name in floats:
            option = args[position] if position < len(args) else kwargs.get(name)
            if isinstance(option, Tensor):
                twin = OPERATORS.get(f"{operator.name}.tensor_{name}")
                if twin and is_more_than_a_number(option):
                    return twin.overload
                operator.checks.not_trained(name, option)
        # A jagged tensor mistakes a packet called `rms_norm` for PyTorch's, but not its overload.
        is_jagged = operator.name == "rms_norm" and args and getattr(args[0], "is_nested", False)
        return operator.overload if is_jagged else None

    packet = getattr(torch.ops.fused_ops, operator.name)
    private.customise_calls(packet, raise_as_torch_would, overload_for if floats else None)
