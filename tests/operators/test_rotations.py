"""What the rotary embedding computes."""

import itertools

import oracle
import pytest
import torch
from bounds import check_rms_rotary, check_rotary
from helpers import FLOATS, assert_same, over_dtypes, significant_strides
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from fused_ops import reference, rms_rotary, rotary, rotary_qk

pytestmark = pytest.mark.usefixtures("poisoned")

over_pairs = pytest.mark.parametrize("pairs", ["halves", "adjacent"])


@pytest.mark.parametrize("function", [rotary, reference.rotary])
@pytest.mark.parametrize("size", [4, 2])
def test_quarter_turn(device, function, size):
    x = torch.arange(1.0, 9, device=device)
    cos, sin = torch.zeros(size, device=device), torch.ones(size, device=device)
    assert function(x[:4], cos, sin).tolist() == [-3, -4, 1, 2]
    assert function(x[:4], cos, sin, "adjacent").tolist() == [-2, 1, -4, 3]
    assert function(x, cos, sin, width=4).tolist() == [-3, -4, 1, 2, 5, 6, 7, 8]


@pytest.mark.parametrize("function", [rms_rotary, reference.rms_rotary])
def test_norm_comes_before_the_turn(device, function):
    x, weight = torch.tensor([[3.0, -3, 3, 3], [0, 1, 2, 3]], device=device)
    cos, sin = torch.zeros(2, device=device), torch.ones(2, device=device)
    assert_close(function(x, weight, cos, sin, 0.0, 1.0).tolist(), [-3.0, -4.0, 1.0, -2.0])


def test_rms_rotary_gives_its_tables_their_gradients(device):
    tensors = [
        torch.randn(s, dtype=torch.float64, device=device) for s in [(3, 2, 8), 8, (2, 4), (2, 4)]
    ]
    assert torch.autograd.gradcheck(rms_rotary, [each.requires_grad_() for each in tensors])


def test_each_sample_has_its_own_positions(device):
    positions = torch.tensor([[0, 1], [5, 6]], device=device)
    angles = positions[:, None, :, None] * torch.tensor([1, 0.1], device=device)
    q, k = torch.randn(2, 2, 2, 4, device=device), torch.randn(2, 1, 2, 4, device=device)
    for x, result in zip((q, k), rotary_qk(q, k, angles.cos(), angles.sin()), strict=True):
        expected = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        assert_close(torch.complex(*result.chunk(2, -1)), expected)


@over_pairs
@pytest.mark.parametrize("features", [32, 6])
def test_every_mix_of_dtypes(device, pairs, features):
    for dtypes in itertools.product(FLOATS, repeat=3):
        q, k, cos = (torch.randn(3, features, dtype=dtype, device=device) for dtype in dtypes)
        check_rotary([q, k], cos, torch.randn_like(cos), pairs)
        check_rotary([q], cos[:, ::2], k[:, ::2], pairs)
        check_rms_rotary(q, k[0], cos, torch.randn_like(cos), pairs=pairs)


@over_pairs
@over_dtypes()
@pytest.mark.parametrize("size", [8, 4])
def test_gradients_of_the_tables_and_the_reference(device, pairs, dtype, size):
    x = torch.randn(300, 5, 12, dtype=dtype, device=device)
    tables = [torch.randn(5, size, dtype=dtype, device=device, requires_grad=True) for _ in "cs"]
    grad = torch.randn_like(x)
    actual = torch.autograd.grad(rotary(x, *tables, pairs, 8), tables, grad)
    result, _, *terms = oracle.rotary(x, *tables, grad, pairs, 8)
    oracle.assert_within_bound(reference.rotary(x, *tables, pairs, 8), result)

    def total(terms):
        if size == 8:
            return terms.sum(0)
        return (
            terms.view(300, 5, 4, 2).sum((0, 3))
            if pairs == "adjacent"
            else terms.view(300, 5, 2, 4).sum((0, 2))
        )

    for got, exact in zip(actual, terms, strict=True):
        oracle.assert_within_bound(got, oracle.summed(exact, dtype, total))


def test_results_keep_the_order_of_strides(device):
    q, k, _ = torch.randn(2, 5, 3, 4, 16, device=device).transpose(1, 3).unbind(2)
    cos, sin = torch.randn(2, 5, 16, device=device)
    results = rotary_qk(q, k.contiguous(), cos, sin)
    assert [significant_strides(each) for each in results] == [[320, 16, 64, 1], [320, 80, 16, 1]]


@pytest.mark.parametrize("trains_tables", [False, True])
def test_saves_q_and_k_only_for_the_tables(device, trains_tables):
    q, k = (torch.randn(2, 4, 8, device=device, requires_grad=True) for _ in "qk")
    cos, sin = (torch.randn(4, 8, device=device, requires_grad=trains_tables) for _ in "cs")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        rotary_qk(q, k, cos, sin)
        rotary(q, cos, sin)
    expected = [cos, sin, *([q, k] if trains_tables else [])]
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in expected}


@pytest.mark.parametrize("create_graph", [False, True])
def test_unused_result_gives_no_gradient(device, create_graph):
    q, k = (torch.randn(2, 8, device=device, requires_grad=True) for _ in "qk")
    cos, sin = torch.randn(2, 8, device=device)
    loss = rotary_qk(q, k, cos, sin)[1].sum()
    grads = torch.autograd.grad(loss, [q, k], allow_unused=True, create_graph=create_graph)
    assert grads[0] is None
    assert_close(grads[1], torch.autograd.grad(rotary(k, cos, sin).sum(), k)[0])


def test_copied_features_keep_their_values(device):
    x = oracle.finite_values(torch.float16, device).view(-1, 8)
    x[0, 5], x[1, 6] = torch.inf, torch.nan
    assert_same(rotary(x, x[0, :4], x[1, :4], width=4)[:, 4:], x[:, 4:])


def test_vmap_over_some_arguments(device):
    tensors = [torch.randn(5, *shape, device=device) for shape in [(3, 2, 4), (2, 4), (2, 4), (4,)]]
    for dims in list(itertools.product([0, None], repeat=4))[:-1]:
        actual = torch.vmap(rotary_qk, dims)(
            *(t if d == 0 else t[0] for t, d in zip(tensors, dims, strict=True))
        )
        example = (t[3 if d == 0 else 0] for t, d in zip(tensors, dims, strict=True))
        assert_same(tuple(result[3] for result in actual), rotary_qk(*example))


def test_one_launch(gpu):
    q, k, _ = torch.randn(2, 9, 8, 64, device=gpu).transpose(1, 2).split([4, 2, 2], 1)
    cos, sin = torch.randn(2, 9, 32, device=gpu)
    torch._C._set_deterministic_algorithms(False)  # That fills the results first.
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        rotary_qk(q, k, cos, sin, width=32)
        torch.cuda.synchronize()
    assert sum("Launch" in event.name for event in profiler.events()) == 1
