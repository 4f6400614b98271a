"""What group_norm computes in each layout, and the forms of it that `patch` uses."""

import itertools
from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, over_dtypes, result_and_grads, scripted, significant_strides
from linear_helpers import EAGER_ACTIVATIONS
from torch.testing import assert_close

from fused_ops import group_norm, nn, reference
from fused_ops.channels._between_convolutions import add_channels, add_group_norm

pytestmark = pytest.mark.usefixtures("poisoned")


def laid_out(x, is_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x.contiguous()


def check(x, groups, weight, bias, eps=1e-5, is_grad_last=False):
    """Each group is a row of a layer norm, and is held to the same elementwise bound."""
    grad = laid_out(torch.randn_like(x), is_grad_last)

    def function(x, *parameters):
        return group_norm(x, groups, *parameters, eps)

    result, x_grad, *others = result_and_grads(function, [x, weight, bias], grad)
    assert significant_strides(result) == significant_strides(x_grad) == significant_strides(x)

    def rows(t):
        whole = t.view(-1, *[1] * (x.dim() - 2)).expand(x.shape) if t.dim() == 1 else t
        return whole.reshape(len(x), groups, -1)

    exact = oracle.norm(rows(x), rows(weight), rows(bias), rows(grad), eps, centred=True)
    oracle.assert_within_bound(rows(result), exact[0])
    oracle.assert_within_bound(rows(x_grad), exact[1])
    for actual, terms in zip(others, exact[2:], strict=True):
        total = oracle.summed(terms, x.dtype, lambda t: t.view(*x.shape[:2], -1).sum((0, 2)))
        oracle.assert_within_bound(actual, total)
    return result


@over_dtypes()
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 320, 8, 8), 32),  # A group's channels are no multiple of a pack.
        ((1, 16, 72, 80), 2),
        ((3, 24, 7, 7), 3),
        ((2, 6, 4, 10), 6),
        ((2, 8, 3, 4, 6), 1),
        ((5, 600), 4),
        ((2, 1032, 3), 1),
        ((1, 2, 40008), 2),
    ],
    ids=str,
)
def test_shapes(device, dtype, shape, groups, is_last):
    x = laid_out(torch.randn(shape, dtype=dtype, device=device), is_last)
    for is_grad_last in (False, True):
        check(x, groups, *torch.randn(2, shape[1], dtype=dtype, device=device), 1e-5, is_grad_last)


@pytest.mark.parametrize("is_last", [False, True])
def test_variance_does_not_cancel_and_squares_do_not_overflow(device, is_last):
    weight, bias = torch.randn(2, 8, device=device)
    x = torch.randn(1, 8, 1024, 512, device=device) + 100
    x[0, 0, 0, 0] = -3000
    check(laid_out(x, is_last), 1, weight, bias)
    small = laid_out(x[..., 1:33, :64], is_last)
    check(small * 1e4, 2, weight, bias)
    check((small * 3).half(), 2, weight, bias)
    constant = check(torch.full_like(small, 1e6 / 3), 2, weight, bias)
    assert_same(constant, bias[:, None, None].expand_as(constant))


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("activation", EAGER_ACTIVATIONS)
def test_activations(device, dtype, activation):
    def eager(x, weight, bias):
        return EAGER_ACTIVATIONS[activation](F.group_norm(x, 4, weight, bias))

    tensors = [torch.randn(s, dtype=dtype, device=device) for s in ((2, 16, 9, 8), 16, 16)]
    actual = result_and_grads(lambda x, w, b: group_norm(x, 4, w, b, 1e-5, activation), tensors)
    expected = result_and_grads(eager, [each.double() for each in tensors])
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() <= max(torch.finfo(dtype).eps / 2, 1e-6) * exact.norm()


def test_groups_do_not_affect_each_other(device):
    x = torch.randn(2, 16, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
    odd = x.clone()
    odd[0, 5, 2, 2] = torch.nan
    function = partial(group_norm, groups=4, weight=None, bias=None)
    for actual, expected in zip(*(result_and_grads(function, [t]) for t in (odd, x)), strict=True):
        expected[0, 4:8] = torch.nan
        assert_same(actual, expected)


@over_dtypes([torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 16, 8, 8), (3, 6, 5, 3)], ids=str)
def test_between_convolutions(device, dtype, shape):
    def eager_norm(x, weight, bias, channel_addend, addend):
        return F.silu(F.group_norm(x + channel_addend[:, None, None] + addend, 2, weight, bias))

    def eager_sum(x, bias, residual, residual_bias):
        return (x + (bias + residual_bias)[:, None, None] + residual) / 4

    x, residual = torch.randn(2, *shape, dtype=dtype, device=device)
    vectors = torch.randn(3, shape[1], dtype=dtype, device=device)
    for is_last, gives_last, samples in itertools.product((False, True), (False, True), (1, 3)):
        addend, given = x.new_empty(samples, shape[1], 1, 1).normal_(), laid_out(x, is_last)

        def norm(x, weight, bias, *addends, gives_last=gives_last):
            return add_group_norm(x, 2, weight, bias, 1e-5, "silu", *addends, gives_last)

        def total(*tensors, gives_last=gives_last):
            return add_channels(*tensors, 0.25, gives_last)

        for ours, eager, tensors in [
            (norm, eager_norm, [given, *vectors, addend]),
            (total, eager_sum, [given, vectors[0], residual, vectors[1]]),
        ]:
            actual = result_and_grads(ours, tensors)
            assert actual[0].is_contiguous() != gives_last
            expected = result_and_grads(eager, [each.double() for each in tensors])
            for got, exact in zip(actual, expected, strict=True):
                assert (got - exact).norm() <= max(torch.finfo(dtype).eps, 1e-12) * exact.norm()
            if dtype == torch.float64 and samples == 1:
                leaves = [each.detach().requires_grad_() for each in tensors]
                assert torch.autograd.gradgradcheck(ours, leaves, fast_mode=True)


def test_module_loads_pytorchs_state(device):
    theirs, ours = torch.nn.GroupNorm(2, 8), nn.GroupNorm(2, 8, activation="relu")
    torch.nn.init.normal_(theirs.bias)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 8, 5, device=device)
    for module in (ours.to(device), *scripted(ours)):
        assert_close(module(x), theirs.to(device)(x).relu())
    with pytest.raises(ValueError, match="groups must be positive and divide the 8 channels"):
        nn.GroupNorm(3, 8)


@pytest.mark.parametrize("function", [group_norm, reference.group_norm])
def test_errors(function):
    x = torch.randn(2, 6, 4)
    for arguments, message in [
        ((x[0, 0], 1, None, None), r"x must have shape \[samples, channels, ...\], but got \[4\]"),
        ((x, 4, None, None), "groups must be positive and divide the 6 channels, but got 4"),
        ((x, 0, None, None), "groups must be positive"),
        ((x, 2, x[0, 0], None), r"weight must have shape \[6\]"),
        ((x, 2, None, None, 1e-5, "tanh"), "activation must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
