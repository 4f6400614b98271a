"""gated_delta_rule against the recurrence in float64, on each of its kernels."""

import itertools
from functools import partial

import pytest
import recurrences
import torch
import torch.nn.functional as F
from helpers import HALVES, assert_same, over_dtypes
from recurrences import outcome
from torch.utils.flop_counter import FlopCounterMode

from fused_ops import gated_delta_rule, reference

pytestmark = pytest.mark.usefixtures("poisoned")
NAMES = "result", "final state", "q", "k", "v", "g", "beta", "initial state"
# For the results, and for the gradients: docs/accuracy.md.
BOUNDS = dict.fromkeys(HALVES, (6e-3, 2e-2)) | {
    torch.float32: (1e-5, 5e-5),
    torch.float64: (1e-12, 1e-11),
}


def inputs(device, dtype, batch=2, time=70, heads=(2, 2), sizes=(32, 24), states=None):
    """q, k, v, g, beta and an initial state."""
    q, k = torch.randn(2, batch, time, heads[0], sizes[0], device=device).to(dtype)
    v = torch.randn(batch, time, heads[1], sizes[1], device=device).to(dtype)
    g, beta = torch.rand(2, batch, time, heads[1], device=device)
    state = torch.randn(states or batch, heads[1], *sizes, device=device)
    wide = torch.promote_types(dtype, torch.float32)
    return [q, k, v, (-0.2 * g**4).to(wide), beta.to(dtype), state.to(wide)]


def ours(
    q, k, v, g, beta, state=None, normalize=True, scale=None, bounds=None, function=gated_delta_rule
):
    return function(q, k, v, g, beta, scale, state, normalize, bounds)


def assert_near(actual, exact, dtype, skipped=()):
    for index, (name, got, wanted) in enumerate(zip(NAMES, actual, exact, strict=False)):
        error = (got - wanted).norm()
        assert got.isfinite().all(), name
        assert name in skipped or error <= BOUNDS[dtype][index > 1] * wanted.norm(), name


def check(tensors, skipped=(), **options):
    dtype = tensors[0].dtype
    actual = outcome(partial(ours, **options), tensors)
    assert [each.dtype for each in actual[:2]] == [dtype, torch.promote_types(dtype, torch.float32)]
    exact = outcome(partial(recurrences.delta_rule, **options), tensors, torch.float64)
    assert_near(actual, exact, dtype, skipped)
    return actual


@over_dtypes()
@pytest.mark.parametrize("time", [1, 9, 63, 64, 65, 200])
def test_lengths(device, dtype, time):
    check(inputs(device, dtype, time=time))


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("heads", "sizes"),
    [
        ((1, 1), (128, 128)),
        ((2, 6), (64, 64)),
        ((1, 2), (96, 192)),
        ((3, 3), (8, 8)),
        ((2, 4), (5, 33)),
        ((1, 1), (256, 512)),
    ],
    ids=str,
)
def test_heads(device, dtype, heads, sizes):
    check(inputs(device, dtype, 1, heads=heads, sizes=sizes))


@over_dtypes()
def test_without_normalizing_or_a_state(device, dtype):
    q, k, v, g, beta, _ = inputs(device, dtype)
    check([q, k / 8, v, g.to(dtype), beta.double()], normalize=False, scale=0.3)


@over_dtypes([torch.bfloat16, torch.float32])
def test_layouts(device, dtype):
    tensors = inputs(device, dtype)
    expected = check(tensors)

    def from_one_projection(x):
        return torch.cat([x, x], -1)[..., x.shape[-1] :]

    def misaligned(x):
        return F.pad(x, (1, 0))[..., 1:]

    def heads_first(x):
        return x.transpose(1, 2).contiguous().transpose(1, 2)

    for change in (from_one_projection, misaligned, heads_first, lambda x: x.mT.contiguous().mT):
        torch.testing.assert_close(outcome(ours, [*map(change, tensors)]), expected)


@over_dtypes([*HALVES, torch.float32])
@pytest.mark.parametrize("g", [-30, -torch.inf], ids=str)
def test_decay_underflows(device, dtype, g):
    tensors = inputs(device, dtype, time=200)
    tensors[3][:, 64:130] = g
    check(tensors)


@over_dtypes([*HALVES, torch.float32])
@pytest.mark.parametrize("spread", [0, 0.1])
def test_equal_keys_and_beta_of_1(device, dtype, spread):
    """Each token replaces the one before, so the gradient of g is nearly zero."""
    q, k, v, g, beta, state = inputs(device, dtype, 1, 128, sizes=(128, 64))
    check([q, k[:, :1] + spread * k, v, 0 * g, torch.ones_like(beta), state])


@over_dtypes(HALVES)
def test_rows_of_zeros_and_of_any_size(device, dtype):
    q, k, *others = inputs(device, dtype)
    sizes = torch.tensor([1e-2, 1, 300, 0, 5], device=device).repeat(14).view(1, 70, 1, 1).to(dtype)
    check([q * sizes, k * sizes.roll(1, 1), *others])


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.slow
def test_16384_tokens_without_decay(device, dtype):
    """The float64 kernel, which the other tests hold to the recurrence, stands in for it here."""
    q, k, v, g, beta, _ = inputs(
        device, dtype, 1, 16384, (1, 2), (128, 128) if device == "cuda" else (32, 8)
    )
    beta[..., 0] *= 0.01  # So this head remembers all of it.
    tensors = [q, k, v, 0 * g, beta]
    assert_near(outcome(ours, tensors), outcome(ours, tensors, torch.float64), dtype)


@over_dtypes()
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_packed_sequences(device, dtype, index_type):
    lengths = [0, 1, 130, 0, 64, 3, 0]
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=index_type, device=device)
    tensors = inputs(device, dtype, 1, sum(lengths), (1, 2), states=len(lengths))
    actual = check(tensors, bounds=bounds)
    plain = partial(ours, bounds=bounds, function=reference.gated_delta_rule)
    assert_near(actual, outcome(plain, tensors, torch.float64), dtype)

    for each in tensors[:5]:
        each[:, 131:195] = torch.nan
    poisoned = outcome(partial(ours, bounds=bounds), tensors)
    for name, got, wanted in zip(NAMES, poisoned, actual, strict=True):
        for part in (
            (slice(4), slice(5, None))
            if "state" in name
            else ((0, slice(131)), (0, slice(195, None)))
        ):
            assert_same(got[part], wanted[part])


@pytest.mark.parametrize("bounds", [[1, 70], [0, 60], [0, 90, 70], [0, 50, -9, 70]], ids=str)
def test_bounds_that_are_not_valid(device, bounds):
    bounds, tensors = torch.tensor(bounds, device=device), inputs(device, torch.bfloat16, 1)[:5]
    assert ours(*tensors, bounds=bounds, function=reference.gated_delta_rule)[0].isnan().all()
    if device == "cuda":
        assert outcome(partial(ours, bounds=bounds), tensors)[0].isnan().all()
    else:
        with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to the 70 tokens"):
            ours(*tensors, bounds=bounds)


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("cuts", [[1], [64], [30, 67, 68, 69]], ids=str)
def test_prefill_then_decoding(device, dtype, cuts):
    def in_parts(*tensors):
        *tokens, state = tensors
        results = []
        for part in zip(*(each.tensor_split(cuts, 1) for each in tokens), strict=True):
            result, state = ours(*part, state)
            results.append(result)
        return torch.cat(results, 1), state

    tensors = inputs(device, dtype)
    exact = outcome(recurrences.delta_rule, tensors, torch.float64)
    assert_near(outcome(in_parts, tensors), exact, dtype)


@pytest.mark.parametrize("shape", [(0, 70), (2, 0)], ids=str)
def test_empty(device, shape):
    tensors = inputs(device, torch.bfloat16, *shape)
    expected = outcome(partial(ours, function=reference.gated_delta_rule), tensors)
    assert_same(outcome(ours, tensors), expected)


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_one_result_is_used(device, used, create_graph):
    leaves = [each.requires_grad_() for each in inputs(device, torch.float64, time=5)]
    actual, expected = (
        torch.autograd.grad(
            f(*leaves)[used].sum(), leaves, create_graph=create_graph, materialize_grads=True
        )
        for f in (ours, recurrences.delta_rule)
    )
    torch.testing.assert_close(actual, expected)


def test_flops(device):
    with FlopCounterMode(display=False) as counter:
        outcome(ours, inputs(device, torch.float32))
    assert counter.get_total_flops() == 3 * (3 * 2 * 32 * 24) * (2 * 70 * 2)
