"""What the norms compute."""

import itertools
import math
from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from bounds import check_add_rms_norm, check_layer_norm, check_rms_norm
from helpers import FLOATS, HALVES, assert_same, over_dtypes, result_and_grads, scripted
from torch.testing import assert_close

from fused_ops import add_rms_norm, layer_norm, nn, reference, rms_norm

pytestmark = pytest.mark.usefixtures("poisoned")


def test_agrees_with_pytorch(device):
    x, residual = torch.randn(2, 3, 5, 40, device=device)
    weight, bias = torch.randn(2, 40, device=device)
    for ours, tensors, theirs in [
        (rms_norm, [x, weight], lambda x, w: F.rms_norm(x, [40], w, 1e-6)),
        (partial(rms_norm, offset=1.0), [x, weight], lambda x, w: F.rms_norm(x, [40], w + 1, 1e-6)),
        (
            partial(rms_norm, weight=None, offset=3.0),
            [x],
            lambda x: F.rms_norm(x, [40], None, 1e-6),
        ),
        (layer_norm, [x, weight, bias], lambda x, w, b: F.layer_norm(x, [40], w, b)),
        (
            lambda x, b: layer_norm(x, None, b),
            [x, bias],
            lambda x, b: F.layer_norm(x, [40], None, b),
        ),
        (
            lambda *ts: add_rms_norm(*ts)[0],
            [x, residual, weight],
            lambda x, r, w: F.rms_norm(x + r, [40], w, 1e-6),
        ),
    ]:
        assert_close(result_and_grads(ours, tensors), result_and_grads(theirs, tensors))


@pytest.mark.parametrize("shape", [(5, 64), (5, 37)], ids=str)
def test_every_mix_of_dtypes(device, shape):
    def new(shape, dtype):
        return torch.randn(shape, dtype=dtype, device=device)

    for first, second, third in itertools.product(FLOATS, repeat=3):
        x, weight = new(shape, first), new(shape[1], second)
        check_rms_norm(x, weight, 1e-5, 1.0, third)
        check_add_rms_norm(x, new(shape, third), weight, 1e-5, 1.0)
        check_layer_norm(x, weight, new(shape[1], third))


@over_dtypes()
def test_reference_meets_the_bound(device, dtype):
    x = torch.randn(9, 200, device=device).add(100).to(dtype)
    weight, bias = torch.randn(2, 200, dtype=dtype, device=device)
    exact = partial(oracle.norm, x, weight, grad=x, epsilon=1e-5)
    oracle.assert_within_bound(reference.rms_norm(x, weight, 1e-5), exact(None)[0])
    oracle.assert_within_bound(reference.layer_norm(x, weight, bias), exact(bias, centred=True)[0])


def test_offset_is_added_before_rounding(device):
    weight = torch.full((8,), 2.0**-8, dtype=torch.bfloat16, device=device)
    result = rms_norm(torch.ones(2, 8, device=device), weight, 0.0, 1.0)
    assert_close(result, torch.full_like(result, 1.00390625), rtol=2e-7, atol=0)


def test_squares_do_not_overflow(device):
    x = torch.full((3, 4096), 300, dtype=torch.float16, device=device)
    assert (check_rms_norm(x, None) == 1).all()
    check_layer_norm(x * torch.randn_like(x), None, None)


@pytest.mark.parametrize("mean", [1e2, 1e4, -1e6])
@pytest.mark.parametrize("width", [7, 768, 70001])
def test_variance_does_not_cancel(device, mean, width):
    x = torch.randn(4, width, device=device) + mean
    x[1] = mean / 3
    x[2, 0] = -mean
    assert not check_layer_norm(x, x[0] - mean, None)[1].any()


@over_dtypes([*HALVES, torch.float32])
@pytest.mark.parametrize("rows", [4096, 2**18])
def test_parameter_gradients_of_equal_rows_are_rounded_once(device, dtype, rows):
    x, grad, weight = torch.randn(3, 16, dtype=dtype, device=device)
    x, grad = x.expand(rows, -1), (grad / 64).expand(rows, -1)
    check_rms_norm(x, weight, grad=grad)
    check_layer_norm(x, weight, weight, grad=grad)


@over_dtypes()
def test_rows_do_not_affect_each_other(device, dtype):
    x = torch.randn(40, 16, dtype=dtype, device=device)
    odd = x.clone()
    odd[3, 5], odd[8, 0], odd[20] = math.nan, math.inf, 0
    kept = [row for row in range(40) if row not in (3, 8, 20)]
    for function in (partial(rms_norm, weight=None), partial(layer_norm, weight=None, bias=None)):
        actual, expected = result_and_grads(function, [odd]), result_and_grads(function, [x])
        assert_same([t[kept] for t in actual], [t[kept] for t in expected])
        assert actual[0][3].isnan().all()
        assert actual[0][8, 0].isnan()
        assert not actual[0][20].any()


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
def test_frozen_tensors(device, trained):
    x, residual = torch.randn(2, 300, 64, device=device)
    weight, bias = torch.randn(2, 64, device=device)
    for function, tensors in [
        (layer_norm, [x, weight, bias]),
        (lambda *ts: torch.sub(*add_rms_norm(*ts)), [x, residual, weight]),
    ]:
        _, *expected = result_and_grads(function, tensors)

        def partly(*leaves, function=function, tensors=tensors):
            given = dict(zip(trained, leaves, strict=True))
            return function(*(given.get(i, tensor) for i, tensor in enumerate(tensors)))

        _, *actual = result_and_grads(partly, [tensors[i] for i in trained])
        assert_close(actual, [expected[i] for i in trained])


def test_add_rms_norm_saves_the_sum_alone(device):
    x, residual = torch.randn(2, 4, 16, device=device, requires_grad=True)
    weight, saved = torch.ones(16, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        _, total = add_rms_norm(x, residual, weight)
    assert {t.data_ptr() for t in saved} == {total.data_ptr(), weight.data_ptr()}


@pytest.mark.parametrize("used", [0, 1])
def test_add_rms_norm_with_one_result_unused(device, used):
    tensors = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(3, 4), (3, 4), 4]
    ]
    assert torch.autograd.gradcheck(lambda *ts: add_rms_norm(*ts)[used], tensors)
    assert torch.autograd.gradgradcheck(lambda *ts: add_rms_norm(*ts)[used], tensors)
    add_rms_norm(*tensors)[used].sum().backward()
    assert (tensors[2].grad is None) == (used == 1)


def test_residual_stream(device):
    """The gradient that goes into the norm also goes round it."""
    x, weight = torch.randn(6, 32, device=device), torch.randn(32, device=device)
    actual = result_and_grads(lambda x, w: x + rms_norm(x.exp(), w), [x, weight])
    expected = result_and_grads(lambda x, w: x + F.rms_norm(x.exp(), [32], w, 1e-6), [x, weight])
    assert_close(actual, expected)


def test_bits_do_not_depend_on_the_thread_count():
    tensors = [torch.randn(3000, 700), *torch.randn(2, 700)]
    threads, results = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(result_and_grads(layer_norm, tensors))
    assert_same(results[1:], results[:-1])


def test_vmap_over_some_arguments(device):
    tensors = [torch.randn(shape, device=device) for shape in [(5, 3, 8), (5, 8), (5, 8)]]
    for function in (layer_norm, lambda *ts: torch.stack(add_rms_norm(*ts), -1)):
        for dims in list(itertools.product([0, None], repeat=3))[:-1]:

            def example(i, dims=dims):
                return [t[i if d == 0 else 0] for t, d in zip(tensors, dims, strict=True)]

            given = [t if d == 0 else t[0] for t, d in zip(tensors, dims, strict=True)]
            expected = torch.stack([function(*example(i)) for i in range(5)])
            assert_close(torch.vmap(function, dims)(*given), expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.RMSNorm(8, 1e-3), torch.nn.RMSNorm(8, 1e-3)),
        (nn.RMSNorm([8], 1, False), torch.nn.RMSNorm(8, 1.0, False)),
        (nn.LayerNorm(8), torch.nn.LayerNorm(8)),
        (nn.LayerNorm([8], 1, bias=False), torch.nn.LayerNorm(8, 1.0, bias=False)),
        (
            nn.LayerNorm(8, elementwise_affine=False),
            torch.nn.LayerNorm(8, elementwise_affine=False),
        ),
    ],
)
def test_module_stands_in_for_torchs(device, ours, theirs):
    ours, theirs, x = ours.cpu(), theirs.cpu(), torch.randn(3, 8, device=device)
    ours.reset_parameters()
    assert all(
        torch.equal(p, torch.full_like(p, name == "weight")) for name, p in ours.named_parameters()
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    ours, theirs = ours.to(device), theirs.to(device)
    for form in (ours, *scripted(ours), torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert_close(form(x), theirs(x))


@pytest.mark.parametrize(("model", "offset"), [("Llama", 0), ("Gemma", 1)])
def test_module_stands_in_for_transformers(model, offset):
    name = model.lower()
    source = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    theirs, ours = getattr(source, f"{model}RMSNorm")(8), nn.RMSNorm(8, offset=offset)
    assert_same(ours.state_dict(), theirs.state_dict())
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 8)
    assert_close(ours(x), theirs(x))
