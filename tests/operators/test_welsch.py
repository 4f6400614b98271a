"""What welsch_loss computes."""

import math
import warnings
from functools import partial

import oracle
import pytest
import torch
from bounds import check_weighted_welsch, check_welsch
from helpers import FLOATS, HALVES, ROOT, assert_same, over_dtypes, result_and_grads, run_python

from fused_ops import nn, reference, welsch_loss

over_reductions = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@over_dtypes()
@pytest.mark.parametrize("beta", [1.0, math.sqrt(2), 0.037, 1e-18, 1e18])
def test_bound_for_every_residual(device, dtype, beta):
    input = oracle.finite_values(dtype, device)
    for target in (torch.zeros_like(input), torch.randn_like(input), input.flip(0)):
        grad = torch.randn_like(input)
        function = partial(welsch_loss, beta=beta, reduction="none")
        loss, input_grad, target_grad = result_and_grads(function, [input, target], grad)
        exact_loss, exact_grad, _ = oracle.welsch(input, target, grad, beta, dtype)
        oracle.assert_within_bound(loss, exact_loss)
        oracle.assert_within_bound(reference.welsch_loss(input, target, beta, "none"), exact_loss)
        oracle.assert_within_bound(input_grad, exact_grad)
        assert_same(target_grad, -input_grad)


@over_reductions
@over_dtypes()
@pytest.mark.parametrize("other", FLOATS, ids=str)
def test_promotion_and_broadcasting(device, reduction, dtype, other):
    for shapes in [[(37, 24)] * 2, [(300, 16), (16,)], [(9, 1), (3, 1, 40)], [(), (50,)], [(), ()]]:
        input = torch.randn(shapes[0], dtype=dtype, device=device)
        target = torch.randn(shapes[1], dtype=other, device=device)
        result = check_welsch(input, target, 1.5, reduction)
        assert result.dtype == (input - target).dtype
        assert result.dtype == reference.welsch_loss(input, target, 1.5, reduction).dtype


def test_small_residual_keeps_its_precision(device):
    residual = torch.tensor([0.01], dtype=torch.bfloat16, device=device)
    assert welsch_loss(residual, torch.zeros_like(residual)).item() == pytest.approx(
        1e-4, rel=0.005
    )


@over_dtypes()
def test_infinite_and_nan_residuals(device, dtype):
    input = torch.tensor([math.inf, -math.inf, math.nan, 0], dtype=dtype, device=device)
    for function in (welsch_loss, reference.welsch_loss):
        loss, grad, _ = result_and_grads(
            partial(function, reduction="none"), [input, torch.zeros_like(input)]
        )
        assert_same(loss, input.new_tensor([1, 1, math.nan, 0]))
        assert_same(grad, input.new_tensor([0, 0, math.nan, 0]))
    assert welsch_loss(input, torch.zeros_like(input)).isnan()


@over_reductions
def test_zero_derivatives_keep_a_gradient_non_finite(device, reduction):
    input = torch.tensor([0, 50, math.inf], device=device, requires_grad=True)
    (welsch_loss(input, torch.zeros_like(input), reduction=reduction) * math.inf).sum().backward()
    assert not input.grad.isfinite().any()


def test_empty(device):
    empty = torch.empty(0, 3, device=device)
    assert welsch_loss(empty, empty).isnan()
    assert welsch_loss(empty, empty, reduction="sum") == 0
    assert welsch_loss(empty, empty, reduction="none").shape == (0, 3)


def test_long_float16_mean_does_not_overflow(device):
    input = torch.full((300_000,), 9, dtype=torch.float16, device=device)
    assert welsch_loss(input, -input) == 1
    assert welsch_loss(input, -input, reduction="sum") == math.inf


@over_reductions
@over_dtypes(HALVES)
def test_autocast_gives_float32(device, reduction, dtype):
    input, target = torch.randn(2, 33, 64, device=device)
    with torch.autocast(device, dtype):
        for pair in ([input.to(dtype), target], [input, target.to(dtype)], [input.to(dtype)] * 2):
            assert check_welsch(pair[0], pair[1].flip(0), 1.0, reduction).dtype == torch.float32
        assert welsch_loss(input.double(), target.to(dtype), 1.0, reduction).dtype == torch.float64


@over_dtypes()
def test_weighted_bound_for_every_residual(device, dtype):
    input = oracle.finite_values(dtype, device)
    beta, weight = (torch.empty_like(input).uniform_(0.05, 3) for _ in range(2))
    check_weighted_welsch(input, torch.randn_like(input), beta, "none", weight)


@over_reductions
@over_dtypes()
@pytest.mark.parametrize("shape", [(), (1,), (24,), (37, 1), (3, 37, 24)], ids=str)
def test_beta_and_weight_broadcast(device, reduction, dtype, shape):
    input, target = (torch.randn(3, 37, n, dtype=dtype, device=device) for n in (24, 1))
    beta, weight = torch.rand(2, *shape, device=device) + 0.5
    for options in [(beta, None), (1.5, weight), (beta.to(dtype), weight.to(dtype))]:
        result = check_weighted_welsch(input, target, options[0], reduction, options[1])
        assert result.dtype == dtype


@over_reductions
@pytest.mark.parametrize("function", [welsch_loss, reference.welsch_loss])
def test_weight_zero_hides_nan(device, reduction, function):
    input, target, beta = torch.rand(3, 8, device=device) + 0.5
    weight = (torch.arange(8, device=device) % 2).float()
    missing = target.masked_fill(weight == 0, math.nan)
    loss = partial(function, reduction=reduction, weight=weight)
    found = result_and_grads(loss, [input, missing, beta])
    torch.testing.assert_close(found, result_and_grads(loss, [input, target, beta]))
    assert not any(grad[::2].any() for grad in found[1:])

    nothing = partial(loss, weight=torch.zeros_like(weight))
    assert not any(each.any() for each in result_and_grads(nothing, [input, missing, beta]))


@pytest.mark.parametrize("function", [welsch_loss, torch.ops.fused_ops.welsch_loss])
def test_trained_beta_gets_its_gradient(device, function):
    residuals = torch.randn(64, device=device)
    beta = torch.nn.Parameter(torch.tensor(1.5))  # On the CPU, as a number would be.
    (expected,) = torch.autograd.grad((1 - torch.exp(-((residuals / beta) ** 2))).mean(), beta)
    compiled = torch.compile(lambda *args: function(*args), fullgraph=True, backend="aot_eager")
    for form in (function, compiled):
        loss = form(residuals, torch.zeros_like(residuals), beta)
        torch.testing.assert_close(torch.autograd.grad(loss, beta)[0], expected)


def test_module_trains_a_parameter_and_moves_a_tensor():
    assert list(nn.WelschLoss(beta=torch.nn.Parameter(torch.ones(3))).state_dict()) == ["beta"]
    fixed = nn.WelschLoss(beta=torch.ones(3)).double()
    assert (fixed.beta.dtype, fixed.state_dict()) == (torch.float64, {})


@pytest.mark.parametrize("function", [welsch_loss, torch.ops.fused_ops.welsch_loss])
def test_column_against_vector_warns(function):
    column = torch.randn(5, 1, requires_grad=True)
    with pytest.warns(UserWarning, match=r"input has shape \[5, 1\] and target \[5\]"):
        function(column, torch.randn(5))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for shape in [(), (1,), (1, 5), (3, 5, 1)]:
            function(column, torch.randn(shape))
        function(torch.randn(4, 5), torch.randn(5))


@torch.inference_mode()
def test_function_warns_in_inference_mode():
    with pytest.warns(UserWarning, match="each element of one meets several"):
        welsch_loss(torch.randn(5, 1), torch.randn(5))


@pytest.mark.slow
def test_example_recovers_a_line():
    rows = dict(
        line.split(":") for line in run_python(ROOT / "examples/robust_line.py").splitlines()
    )
    truth, mse, welsch = (
        torch.tensor([float(word) for word in rows[name].split()[1::2]])
        for name in ("truth", "MSELoss", "WelschLoss")
    )
    assert (welsch - truth).abs().max() < 0.05
    assert (mse - truth).abs().max() > 1
