"""Gives the library's errors their types, since PyTorch's stable interface passes only text."""

import re
from collections import Counter
from typing import NoReturn

import torch

# Before torch 2.13 the library cannot read PyTorch's message, so csrc/shim writes this one.
_FAILED_ALLOCATION = re.compile(
    r"CUDA out of memory\. Tried to allocate (\d+) bytes on device (\d+)"
)
_FAILED_CALL = "fused_ops: a call into PyTorch failed"

_reported: Counter[int] = Counter()
"""By GPU: how many of its allocator's failures have been explained."""


def raise_as_torch_would(error: BaseException) -> NoReturn:
    """Raises one of our operators' errors again, with the type that PyTorch would give it."""
    words = str(error) if type(error) is RuntimeError else ""
    if words.startswith("fused_ops."):  # A failed check, which torch 2.16 leaves a RuntimeError.
        raise ValueError(words) from None
    if failed := _FAILED_ALLOCATION.match(words):
        _has_run_out()
        # This fails likewise, with PyTorch's whole account of the memory, unless the operator has
        # given enough back meanwhile.
        torch.empty(int(failed[1]), dtype=torch.uint8, device=f"cuda:{failed[2]}")
    elif words.startswith(_FAILED_CALL) and _has_run_out():
        words = "CUDA out of memory. A matrix product of fused_ops could not allocate its memory."
    if words.startswith("CUDA out of memory."):
        raise torch.OutOfMemoryError(words) from None
    raise error


def _has_run_out() -> bool:
    """Whether an allocation on a GPU has failed since the last call of this function."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    counts = Counter({each: torch.cuda.memory_stats(each).get("num_ooms", 0) for each in devices})
    new = counts - _reported
    _reported.update(new)
    return bool(new)
