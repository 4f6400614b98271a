"""Shapes, and the strides of results for fake tensors, by the rule of csrc/core/loop.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_known_true(condition: bool | torch.SymBool) -> bool:
    """The condition, or False where it depends on data that tracing cannot see."""
    if not isinstance(condition, torch.SymBool):  # torch.jit.trace makes it a tensor.
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(is_known_true(m == n) for m, n in zip(a, b, strict=True))


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def _is_smaller(a: int, b: int) -> bool:
    # The second test decides strides such as 1 against an unknown row length.
    return is_known_true(a < b) or (
        is_known_true(a != 0) and is_known_true(b % a == 0) and not is_known_true(b <= a)
    )


def dense_strides(
    shape: Sequence[int], *models: tuple[Sequence[int], Sequence[int]]
) -> Sequence[int]:
    """Orders dimensions as the first model, a shape with its strides, that is not broadcast."""
    inner_first = list(reversed(range(len(shape))))
    for sizes, steps in models:
        repeats = (
            is_known_true(s == 0) and not is_known_true(n == 1)
            for n, s in zip(sizes, steps, strict=True)
        )
        if not same_shape(sizes, shape) or any(repeats):
            continue
        for i in range(1, len(shape)):
            while i > 0 and _is_smaller(steps[inner_first[i]], steps[inner_first[i - 1]]):
                inner_first[i - 1], inner_first[i] = inner_first[i], inner_first[i - 1]
                i -= 1
        break
    strides = [0] * len(shape)
    step: Any = 1  # Symbolic under torch.compile.
    for dim in inner_first:
        strides[dim] = step
        step *= torch.sym_max(shape[dim], 1)
    return strides


def empty_like(
    *models: Tensor,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """A dense tensor with the layout of the `models`. The first one supplies any missing option."""
    shape = models[0].shape if shape is None else shape
    strides = dense_strides(shape, *((model.shape, model.stride()) for model in models))
    return models[0].new_empty_strided(shape, strides, dtype=dtype, device=device)
