"""causal_conv1d against the sum of its taps in float64, element by element."""

import itertools
from functools import partial

import oracle
import pytest
import recurrences
import torch
import torch.nn.functional as F
from helpers import assert_same, over_dtypes, significant_strides
from linear_helpers import EAGER_ACTIVATIONS
from recurrences import outcome

from fused_ops import causal_conv1d, reference

pytestmark = pytest.mark.usefixtures("poisoned")


def inputs(device, dtype, shape=(2, 70, 24), width=4, states=None):
    """x, the weight, the bias and an initial state."""
    shapes = shape, (shape[2], width), shape[2:], (states or shape[0], width - 1, shape[2])
    return [torch.randn(each, device=device).to(dtype) for each in shapes]


def ours(x, weight, bias, state=None, bounds=None, activation=None, function=causal_conv1d):
    return function(x, weight, bias, activation, state, bounds)


def check(tensors, bounds=None):
    """It is linear in each tensor. So the same sums of magnitudes bound the errors."""
    actual = outcome(partial(ours, bounds=bounds), tensors)
    plain = partial(recurrences.convolution, bounds=bounds)
    exact = outcome(plain, tensors, torch.float64)
    leaves = [each.detach().double().abs().requires_grad_() for each in tensors]
    results = plain(*leaves)
    total = sum(6 * each.sum() for each in results)  # No gradient that `outcome` draws is larger.
    sizes = *results, *torch.autograd.grad(total, leaves, materialize_grads=True)
    tolerance = 1e-12 if tensors[0].dtype == torch.float64 else 2.0**-20
    for got, value, size in zip(actual, exact, sizes, strict=True):
        oracle.assert_within_bound(got, oracle.Exact(value, tolerance * size.detach()))
    assert significant_strides(actual[0]) == significant_strides(torch.empty_like(tensors[0]))
    return actual


@over_dtypes()
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 16])
def test_widths_and_lengths(device, dtype, width):
    for time in (1, 2, 63, 65, 130):
        tensors = inputs(device, dtype, (2, time, 24), width)
        check(tensors)
        check(tensors[:3])


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("channels", [1, 6, 516, 1027])
def test_channels_and_layouts(device, dtype, channels):
    tensors = inputs(device, dtype, (2, 70, channels))
    expected = check(tensors)
    check([each.mT.contiguous().mT if each.dim() > 1 else each for each in tensors])
    for shift in (1, 8):
        shifted = [F.pad(each, (shift, 0))[..., shift:] for each in tensors]
        torch.testing.assert_close(check(shifted), expected)


@over_dtypes([torch.bfloat16, torch.float32])
def test_parameters_of_other_dtypes(device, dtype):
    x, weight, bias, state = inputs(device, dtype)
    check([x, weight.float(), bias.half(), state.float()])


@over_dtypes()
@pytest.mark.parametrize("activation", EAGER_ACTIVATIONS)
def test_activations(device, dtype, activation):
    def plain(*tensors):
        result, state = recurrences.convolution(*tensors)
        return EAGER_ACTIVATIONS[activation](result), state

    tensors = inputs(device, dtype)
    actual = outcome(partial(ours, activation=activation), tensors)
    for got, wanted in zip(actual, outcome(plain, tensors, torch.float64), strict=True):
        assert (got - wanted).norm() <= max(torch.finfo(dtype).eps / 2, 1e-6) * wanted.norm()


@over_dtypes([torch.bfloat16, torch.float64])
@pytest.mark.parametrize("width", [2, 4, 7])
def test_packed_sequences(device, dtype, width):
    lengths = [0, 1, 130, 0, 64, 2, 0]
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    tensors = inputs(device, dtype, (1, sum(lengths), 24), width, len(lengths))
    actual = check(tensors, bounds)
    check(tensors[:3], bounds.long())
    plain = partial(ours, bounds=bounds, function=reference.causal_conv1d)
    torch.testing.assert_close(outcome(plain, tensors)[:3], actual[:3])

    tensors[0][:, 131:195] = torch.nan
    poisoned = outcome(partial(ours, bounds=bounds, activation="silu"), tensors)
    for each in (poisoned[0], poisoned[2]):
        assert each[0].isnan().any(1).nonzero().flatten().tolist() == [*range(131, 195)]


@pytest.mark.parametrize("width", [1, 2, 5])
def test_a_nan_reaches_only_its_window(device, width):
    x, *others = inputs(device, torch.bfloat16, width=width)
    x[0, 30] = torch.nan
    assert ours(x, *others)[0][0].isnan().any(1).nonzero().flatten().tolist() == [
        *range(30, 30 + width)
    ]


def test_bounds_that_are_not_valid(device):
    tensors, bounds = (
        inputs(device, torch.float32, (1, 70, 8))[:3],
        torch.tensor([0, 90, 70], device=device),
    )
    assert ours(*tensors, bounds=bounds, function=reference.causal_conv1d)[0].isnan().all()
    if device == "cuda":
        assert outcome(partial(ours, bounds=bounds), tensors)[0].isnan().all()
    else:
        with pytest.raises(ValueError, match="but has 70 at index 2"):
            ours(*tensors, bounds=bounds)


@over_dtypes([torch.bfloat16, torch.float32])
def test_prefill_then_decoding(device, dtype):
    x, weight, bias, state = inputs(device, dtype)
    expected, results = ours(x, weight, bias, state, activation="silu"), []
    for part in x.tensor_split([2, 66, 67, 68], 1):
        result, state = ours(part, weight, bias, state, activation="silu")
        results.append(result)
    assert_same((torch.cat(results, 1), state), expected)


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)], ids=str)
def test_empty(device, shape):
    tensors = inputs(device, torch.float32, shape)
    expected = outcome(partial(ours, function=reference.causal_conv1d), tensors)
    assert_same(outcome(ours, tensors), expected)
