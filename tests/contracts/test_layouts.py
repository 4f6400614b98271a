"""Any shape, stride, offset and alignment. `make sanitize` runs these under compute-sanitizer."""

from functools import partial

import pytest
import torch
from cases import BINARY_CASES, IN_PLACE_CASES, LOSS_CASES, inputs_made_by, over_cases
from helpers import assert_same, over_dtypes, result_and_grads, significant_strides

from fused_ops import reference

pytestmark = pytest.mark.usefixtures("poisoned")

# Each takes a function like torch.randn. First and last sizes are even, for the packed operators.
LAYOUTS = {
    "aligned": lambda new: new(6, 256),
    "half_of_2_mod_8": lambda new: new(6, 2 * 1370),
    "odd_half": lambda new: new(6, 2 * 1371),
    "narrow": lambda new: new(700, 2),
    "vector": lambda new: new(2 * 4099),
    "offset_by_1": lambda new: new(1025)[1:],
    "offset_by_2": lambda new: new(1026)[2:].view(4, 256),
    "columns": lambda new: new(4, 48)[:, 16:32],
    "odd_row_stride": lambda new: new(4, 33)[:, :32],
    "every_third": lambda new: new(6, 96)[:, ::3],
    "transposed": lambda new: new(48, 32).T,
    "three_axes": lambda new: new(4, 7, 48)[:, :5, 16:],
    "permuted": lambda new: new(6, 3, 4, 16).permute(2, 1, 3, 0),
    "channels_last": lambda new: new(2, 5, 6, 16).permute(0, 3, 1, 2),
    "repeated_rows": lambda new: new(1, 32).expand(6, 32),
    "repeated_columns": lambda new: new(6, 1).expand(6, 32),
    "overlapping": lambda new: new(64).unfold(0, 14, 2),
    "size_1_dims": lambda new: new(4, 1, 16, 1).permute(0, 3, 1, 2),
    "eleven_axes": lambda new: new(*[3] * 11)[(slice(2),) * 11],
    "no_rows": lambda new: new(0, 16),
    "no_columns": lambda new: new(4, 0),
}


def make(layout, dtype, device):
    def new(*shape):
        x = 2 * torch.randn(shape, dtype=dtype, device=device)
        return x.masked_fill(x == 0, 1)  # It may serve as a beta.

    return LAYOUTS[layout](new)


def assert_as_contiguous(case, tensors, grad=None):
    originals = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    actual = result_and_grads(case, tensors, grad)
    expected = result_and_grads(case, originals, None if grad is None else grad.contiguous())
    if case.sums:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    else:
        assert_same(actual, expected)
    arguments, twin = case.arguments(*tensors), getattr(reference, case.name)
    torch.testing.assert_close(case.op(*arguments), twin(*arguments), equal_nan=True)
    assert all(g.isfinite().all() for g in actual[1:])
    assert_same(tensors, originals)
    return actual[0]


@over_cases(IN_PLACE_CASES)
@over_dtypes()
def test_every_layout(device, case, dtype):
    for layout in LAYOUTS:
        if layout == "no_columns" and case in LOSS_CASES:  # No classes are an error.
            continue
        print(layout)  # Shown if it fails.
        result = assert_as_contiguous(
            case, inputs_made_by(case, partial(make, layout, dtype, device))
        )
        meta = case(*inputs_made_by(case, partial(make, layout, dtype, "meta")))
        assert (meta.shape, meta.dtype) == (result.shape, result.dtype)
        assert significant_strides(meta) == significant_strides(result)


@over_cases(BINARY_CASES)
@over_dtypes([torch.bfloat16, torch.float32])
def test_inputs_laid_out_differently(device, case, dtype):
    for layout in LAYOUTS:
        print(layout)
        x = make(layout, dtype, device)
        reversed_dims = list(reversed(range(x.dim())))
        for other in (x.new_empty(x.shape), x.new_empty(x.shape[::-1]).permute(reversed_dims)):
            assert_as_contiguous(case, [x, other.normal_()])
            assert_as_contiguous(case, [other, x])


@over_cases(IN_PLACE_CASES)
@over_dtypes([torch.bfloat16, torch.float32])
def test_strided_gradient(device, case, dtype):
    tensors = case.inputs(device, dtype=dtype)
    result = case(*tensors)
    spread = result.new_empty(*result.shape, 3).normal_()[..., 1]
    for grad in (result.new_full((), 1.5).expand(result.shape), spread):
        assert_as_contiguous(case, tensors, grad)


@over_cases(IN_PLACE_CASES)
def test_long_ragged_row(device, case):
    assert_as_contiguous(case, case.inputs(device, (2**22 + 6,), torch.bfloat16))


@over_cases(IN_PLACE_CASES)
def test_lazily_negated_input(device, case):
    x = torch.randn(4, 8, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    assert_as_contiguous(case, inputs_made_by(case, lambda: x))
