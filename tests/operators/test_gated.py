"""What the gated activations compute."""

import math
from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from bounds import assert_gradient
from helpers import FLOATS, HALVES, assert_same, over_dtypes, result_and_grads

from fused_ops import act_mul, geglu, glu, reference, swiglu

over_activations = pytest.mark.parametrize("activation", reference.ACTIVATIONS)
INF, NAN = math.inf, math.nan


def check_bound(gate, value, grad, *options):
    if options[0] == "relu2":  # Its slope has no limit, so a partial product can overflow.
        wide = gate.to(torch.promote_types(gate.dtype, torch.float32)).relu()
        gate = gate.where((wide * wide).isfinite() & (wide * value).isfinite(), 1)
    actual = result_and_grads(lambda g, v: act_mul(g, v, *options), [gate, value], grad)
    expected = oracle.act_mul(gate, value, grad, *options)
    for tensor, exact in zip(actual, expected, strict=True):
        oracle.assert_within_bound(tensor, exact)
    oracle.assert_within_bound(reference.act_mul(gate, value, *options), expected[0])


@over_activations
@over_dtypes()
@pytest.mark.parametrize("clamp", [(None, 0.0), (7.0, 1.0), (0.3, -0.1)], ids=str)
def test_bound_for_every_gate(device, activation, dtype, clamp):
    # Each gate meets several values, or the rounding of the result could hide its error.
    gate = oracle.finite_values(dtype, device).repeat(8 if dtype in HALVES else 1)
    check_bound(gate, 4 * torch.randn_like(gate), torch.randn_like(gate), activation, *clamp)


@over_activations
@over_dtypes([*HALVES, torch.float32])
def test_bound_for_extreme_multipliers(device, activation, dtype):
    info = torch.finfo(dtype)
    extremes = [info.max, -info.max, info.max**0.5, 1, -0.25, info.tiny, info.tiny / 4, 0]
    extremes = torch.tensor(extremes, dtype=dtype, device=device)
    gates = torch.cat([extremes, torch.linspace(-20, 20, 161, dtype=dtype, device=device)])
    check_bound(*torch.cartesian_prod(gates, extremes, extremes).unbind(1), activation)


@over_activations
@over_dtypes()
def test_infinite_and_nan_gates(device, activation, dtype):
    gate = torch.tensor([INF, -INF, NAN], dtype=dtype, device=device)
    ones = torch.ones_like(gate)
    result, gate_grad, value_grad = result_and_grads(
        partial(act_mul, activation=activation), [gate, ones], ones
    )
    top, slope = {"sigmoid": (1, 0), "relu2": (INF, INF)}.get(activation, (INF, 1))
    for values in (result, value_grad, reference.act_mul(gate, ones, activation)):
        assert_same(values, gate.new_tensor([top, 0, NAN]))
    assert_same(gate_grad, gate.new_tensor([slope, 0, NAN]))


@over_activations
@over_dtypes()
def test_clamp_keeps_nan(device, activation, dtype):
    x = torch.tensor([[NAN, 1], [1, NAN]], dtype=dtype, device=device)
    assert glu(x, activation, limit=2.0).isnan().all()
    assert reference.glu(x, activation, limit=2.0).isnan().all()


@over_activations
@pytest.mark.parametrize("grad", [INF, NAN])
def test_zero_derivatives_keep_a_gradient_non_finite(device, activation, grad):
    x = torch.tensor([[9, 9], [-9, -1000], [0, 0]], dtype=torch.float16, device=device)
    function = partial(glu, activation=activation, limit=2.0)
    _, x_grad = result_and_grads(function, [x], x.new_full((3, 1), grad))
    assert not x_grad.isfinite().any()


@pytest.mark.parametrize("function", [act_mul, reference.act_mul])
def test_derivatives_at_corners(device, function):
    gate = torch.tensor([2, 2.5, 0, 1, 1], device=device)
    value = torch.tensor([2, 1, 1, -2, -2.5], device=device)
    _, gate_grad, value_grad = result_and_grads(
        lambda g, v: function(g, v, "relu", 2.0), [gate, value], torch.ones_like(gate)
    )
    assert gate_grad.tolist() == [2, 0, 0, -2, -2]
    assert value_grad.tolist() == [2, 2, 0, 1, 0]


@pytest.mark.parametrize("limit", [INF, 1e300])
def test_limit_beyond_the_range_does_nothing(device, limit):
    x = torch.randn(4, 8, device=device)
    assert_same(glu(x, "silu", limit=limit), swiglu(x))
    assert_same(reference.glu(x, "silu", limit=limit), reference.swiglu(x))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (geglu, [1, -2.7], -0.0093608),
        (partial(geglu, approximate="tanh"), [1, -2.7], -0.0088876),
        (geglu, [1, -6], -5.9195e-9),
        (swiglu, [1, 2], 1.7616),
        (partial(swiglu, gate="first"), [1, 2], 1.4621),
    ],
)
def test_known_values(device, function, x, expected):
    x = torch.tensor(x, dtype=torch.float32, device=device)
    assert function(x).item() == pytest.approx(expected, rel=2e-5, abs=0)


@pytest.mark.parametrize("gate", [10.5, 1e20])
def test_tanh_does_not_overflow(device, gate):
    x = torch.tensor([1, gate], dtype=torch.bfloat16, device=device)
    result, x_grad = result_and_grads(partial(geglu, approximate="tanh"), [x], x.new_ones(1))
    assert result == x[1]
    assert x_grad[1] == 1


def test_float16_intermediates_do_not_overflow(device):
    x = torch.tensor([300, -8], dtype=torch.float16, device=device)
    _, x_grad = result_and_grads(swiglu, [x], x.new_tensor([300]))
    assert x_grad[1] == x.new_tensor(-211.19)


@pytest.mark.parametrize("shape", [(2, 6840), (2, 8), (2, 2), (65536, 16), (2, 2**22 + 6)])
def test_ones_of_awkward_shapes(device, shape, poisoned):
    x = torch.ones(shape, dtype=torch.float16, device=device)
    assert_same(swiglu(x), x.new_full((shape[0], shape[1] // 2), 0.731059))


@over_activations
@over_dtypes()
@pytest.mark.parametrize("gate", ["second", "first", "even"])
def test_packed_forms_equal_act_mul(device, activation, dtype, gate, poisoned):
    def by_halves(x, dim, *clamp):
        x = x.movedim(dim, 0)
        first, second = x.chunk(2)
        halves = {"second": (second, first), "first": (first, second), "even": (x[::2], x[1::2])}
        return act_mul(*(h.contiguous() for h in halves[gate]), activation, *clamp).movedim(0, dim)

    x = 2 * torch.randn(6, 10, 48, dtype=dtype, device=device)
    for dim, clamp in [(0, ()), (-2, ()), (2, ()), (-1, (1.5, 1.0))]:
        actual = result_and_grads(lambda x: glu(x, activation, dim, gate, *clamp), [x])  # noqa: B023
        assert_same(actual, result_and_grads(lambda x: by_halves(x, dim, *clamp), [x]))  # noqa: B023


def test_agrees_with_pytorch(device):
    x = torch.randn(8, 64, device=device)
    a, g = x.chunk(2, -1)
    torch.testing.assert_close(geglu(x), a * F.gelu(g))
    torch.testing.assert_close(geglu(x, approximate="tanh"), a * F.gelu(g, approximate="tanh"))
    torch.testing.assert_close(swiglu(x), a * F.silu(g))
    torch.testing.assert_close(glu(x, "sigmoid"), F.glu(x))
    torch.testing.assert_close(glu(x, "relu"), a * F.relu(g))


@over_dtypes()
@pytest.mark.parametrize("other", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shapes", [[(9, 16), (9, 16)], [(300, 16), (16,)], [(9, 1), (3, 1, 40)], [(), (50,)], [(), ()]]
)
def test_promotion_and_broadcasting(device, dtype, other, shapes):
    gate = torch.randn(shapes[0], dtype=dtype, device=device)
    value = torch.randn(shapes[1], dtype=other, device=device)
    grad = torch.randn_like(gate * value)
    result, *grads = result_and_grads(partial(act_mul, activation="gelu"), [gate, value], grad)
    assert result.dtype == grad.dtype == reference.act_mul(gate, value, "gelu").dtype
    oracle.assert_within_bound(result, oracle.act_mul(gate, value, grad, "gelu")[0])
    for i, actual in enumerate(grads):
        exact = oracle.act_mul(gate, value, grad, "gelu", dtype=actual.dtype)[i + 1]
        assert_gradient(actual, exact)


@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [((2, 16, 5, 6), torch.channels_last), ((2, 16, 3, 5, 6), torch.channels_last_3d)],
)
def test_channels_last_stays(device, dim, shape, memory_format):
    x = torch.randn(shape, device=device).contiguous(memory_format=memory_format)
    for function in (partial(geglu, dim=dim), lambda x: act_mul(*x.chunk(2, dim), "gelu")):
        assert function(x).is_contiguous(memory_format=memory_format)


def test_autocast_changes_nothing(device):
    x = torch.randn(4, 8, device=device)
    for tensor in (x, x.half(), x.double()):
        with torch.autocast(device, torch.bfloat16):
            results = [geglu(tensor), act_mul(tensor, x, "silu")]
        assert_same(results, [geglu(tensor), act_mul(tensor, x, "silu")])
