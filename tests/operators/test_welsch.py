"""What welsch_loss computes."""

import math
from functools import partial

import oracle
import pytest
import torch
from bounds import check_welsch
from helpers import FLOATS, HALVES, ROOT, assert_same, over_dtypes, result_and_grads, run_python

from fused_ops import reference, welsch_loss

over_reductions = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@over_dtypes()
@pytest.mark.parametrize("beta", [1.0, math.sqrt(2), 0.037, 1e-18, 1e18])
def test_bound_for_every_residual(device, dtype, beta):
    input = oracle.finite_values(dtype, device)
    for target in (torch.zeros_like(input), torch.randn_like(input), input.flip(0)):
        grad = torch.randn_like(input)
        function = partial(welsch_loss, beta=beta, reduction="none")
        loss, input_grad, target_grad = result_and_grads(function, [input, target], grad)
        exact_loss, exact_grad = oracle.welsch(input, target, grad, beta, dtype)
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
