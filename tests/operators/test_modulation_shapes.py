"""What the modulated norms and add_layer_norm compute, at every kind of shape and broadcast."""

import itertools
from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from helpers import FLOATS, assert_same, over_dtypes, result_and_grads
from torch.testing import assert_close

from fused_ops import add_layer_norm, add_modulated_norm, modulated_norm, reference

pytestmark = pytest.mark.usefixtures("poisoned")


def assert_summed(actual, terms):
    """A broadcast tensor's gradient is the sum of these terms, rounded once."""
    if terms.value.shape != actual.shape:
        terms = oracle.summed(terms, actual.dtype, lambda t: t.sum_to_size(actual.shape))
    oracle.assert_within_bound(actual, terms)


def check(x, residual, gate, scale, shift, norm="layer", eps=1e-6):
    """Holds the results and all gradients to the elementwise bound."""
    given = [
        t if t is None else t.detach().requires_grad_() for t in (x, residual, gate, scale, shift)
    ]
    x, residual, gate, scale, shift = given
    arithmetic = 1e-12 if all(t is None or t.itemsize == 8 for t in given) else 4 * 2.0**-24
    if residual is None:
        result, total, sum_grad = modulated_norm(x, scale, shift, norm, eps), x, None
        result.backward(grad := torch.randn_like(result))
    else:
        result, total = add_modulated_norm(*given, norm, eps)
        grad, sum_grad = torch.randn_like(result), torch.randn_like(result)
        torch.autograd.backward([result, total], [grad, sum_grad])
        term = x.double() * (1 if gate is None else gate.double())
        slack = arithmetic * (term.abs() + residual.abs())
        oracle.assert_within_bound(total, oracle.Exact(term + residual, slack))
    with torch.no_grad():
        exact = oracle.norm(total, scale, shift, grad, eps, 1.0, norm == "layer", sum_grad)
        oracle.assert_within_bound(result, exact[0])
        assert_summed(scale.grad, exact[2])
        if shift is not None:
            assert_summed(shift.grad, oracle.Exact(grad.double(), arithmetic * grad.double().abs()))

        def times(factor):
            value = exact[1].value * factor
            return oracle.Exact(value, exact[1].slack * factor.abs() + arithmetic * value.abs())

        oracle.assert_within_bound((x if residual is None else residual).grad, exact[1])
        if gate is not None:
            oracle.assert_within_bound(x.grad, times(gate.double()))
            assert_summed(gate.grad, times(x.double()))


@over_dtypes()
@pytest.mark.parametrize("width", [1, 7, 64, 776, 3072, 5120, 40008])
def test_widths(device, dtype, width):
    tokens = 70 if width < 4000 else 3
    x, residual = torch.randn(2, 3, tokens, width, dtype=dtype, device=device)
    gate, scale, shift = torch.randn(3, 1, 3 * width, dtype=dtype, device=device).chunk(3, -1)
    check(x, None, None, scale, shift)
    check(x, None, None, scale.float() if dtype.itemsize == 2 else scale, None, "rms")
    check(x, residual, None, scale, shift)
    check(x, residual, None, scale.float(), shift.float(), "rms")
    check(x, residual, gate, scale, shift, "rms")


@over_dtypes([torch.bfloat16, torch.float32])
def test_every_broadcast(device, dtype):
    x, residual = torch.randn(2, 3, 40, 2, 16, dtype=dtype, device=device)
    x = x.transpose(1, 2)
    shapes = [(), (16,), (3, 1, 1, 16), (2, 1, 16), (40, 16), (3, 2, 40, 1), (3, 2, 40, 16)]
    for first, second in itertools.product(shapes, repeat=2):
        gate, scale, shift = (torch.randn(s, device=device) for s in (first, second, first))
        check(x, residual.view(x.shape), gate, scale.to(dtype), shift.to(dtype))


@pytest.mark.parametrize("width", [64, 37])
def test_every_mix_of_dtypes(device, width):
    for main, first, second in itertools.product(FLOATS, repeat=3):
        x, residual = torch.randn(2, 2, 5, width, dtype=main, device=device)
        gate, scale, shift = torch.randn(3, 2, 1, width, device=device)
        check(x, residual, gate.to(first), scale.to(second), shift.to(first))
        other, parameters = residual.to(first), (scale[0, 0].to(second), shift[0, 0])
        for name, arguments in [
            ("add_layer_norm", parameters),
            ("add_modulated_norm", (gate, scale, None)),
        ]:
            tolerance = (
                {"rtol": 2e-2, "atol": 2e-2} if main.itemsize == 2 else {"rtol": 1e-4, "atol": 1e-4}
            )
            ours, twin = globals()[name], getattr(reference, name)
            assert_close(ours(x, other, *arguments), twin(x, other, *arguments), **tolerance)


def test_gradients_are_rounded_once_for_each_sample(device):
    x, residual = torch.randn(2, 2, 4096, 64, dtype=torch.bfloat16, device=device)
    check(x, residual, *torch.randn(3, 2, 1, 64, dtype=torch.bfloat16, device=device))


def test_one_is_added_before_rounding(device):
    scale = torch.full((8,), 2.0**-8, dtype=torch.bfloat16, device=device)
    result = modulated_norm(torch.ones(2, 8, device=device), scale, None, "rms", 0.0)
    assert_close(result, torch.full_like(result, 1.00390625), rtol=2e-7, atol=0)


def test_variance_does_not_cancel_and_squares_do_not_overflow(device):
    x = torch.randn(2, 3, 768, device=device)
    check(x + 1e4, None, None, x[:, :1], None)
    check((300 + x).half(), None, None, x[:, :1].half(), None)


@pytest.mark.parametrize("has", [(True, True), (False, True), (True, False)], ids=str)
def test_add_layer_norm_agrees_with_pytorch(device, has):
    def with_parameters(function, x, residual, *given):
        given = iter(given)
        return torch.sub(*function(x, residual, *(next(given) if each else None for each in has)))

    def eager(x, residual, weight, bias):
        return F.layer_norm(x + residual, [40], weight, bias), x + residual

    tensors = [*torch.randn(2, 3, 50, 40, device=device), *torch.randn(sum(has), 40, device=device)]
    both = (result_and_grads(partial(with_parameters, f), tensors) for f in (add_layer_norm, eager))
    assert_close(*both, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("trained", range(5))
def test_one_tensor_is_trained_through_one_result(device, trained, used):
    tensors = [*torch.randn(2, 2, 9, 16, device=device), *torch.randn(3, 2, 1, 16, device=device)]

    def partly(function, leaf):
        return function(*tensors[:trained], leaf, *tensors[trained + 1 :])[used] + 0 * leaf.sum()

    functions = add_modulated_norm, reference.add_modulated_norm
    both = (result_and_grads(partial(partly, f), [tensors[trained]]) for f in functions)
    assert_close(*both, rtol=1e-5, atol=1e-4)


def test_gated_add(device):
    gated_add = torch.ops.fused_ops._gated_add
    x, residual = torch.randn(2, 2, 9, 16, dtype=torch.float64, device=device, requires_grad=True)
    gate = torch.randn(2, 1, 16, dtype=torch.float64, device=device, requires_grad=True)
    assert_close(gated_add(x, residual, gate), residual + gate * x)
    assert torch.autograd.gradcheck(gated_add, (x, residual, gate), fast_mode=True)
    assert torch.autograd.gradgradcheck(gated_add, (x, residual, gate), fast_mode=True)
    halves = [each.bfloat16() for each in (x, residual, gate)]
    _, total = add_modulated_norm(*halves, halves[2], None)
    assert_same(gated_add(*halves), total)


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_errors(place):
    x, scale = torch.randn(2, 3, 8, device=place), torch.randn(2, 8, device=place)
    for call, message in [
        (lambda: modulated_norm(x, scale, None), r"scale must broadcast to shape \[2, 3, 8\]"),
        (lambda: modulated_norm(x, x, x.long()), "shift must be float16"),
        (lambda: modulated_norm(x, x, None, "batch"), "norm must be one of 'rms', 'layer'"),
        (lambda: modulated_norm(x, x, None, eps=-1.0), "eps must be finite and not negative"),
        (lambda: add_modulated_norm(x[:1], x, None, x, None), "residual must broadcast to shape"),
        (lambda: add_modulated_norm(x, x, scale, x, None), "gate must broadcast to shape"),
        (lambda: add_layer_norm(x, x, scale, None), r"weight must have shape \[8\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
