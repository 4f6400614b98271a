"""linear_log_probs beside eager PyTorch. 8,200 classes in bfloat16 take Hopper's own path."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import FLOATS, assert_same, captured, over_dtypes
from loss_helpers import head, targets
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fused_ops import linear_cross_entropy, linear_log_probs, reference


def eager(x, weight, target, bias=None, temperature=1.0, softcap=None):
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    choices = torch.distributions.Categorical(logits=logits / temperature, validate_args=False)
    return choices.log_prob(target.clamp(min=0)) * (target >= 0), choices.entropy() * (target >= 0)


def outcome(function, tensors, target, used=(0, 1), trained=3, **options):
    """Both results, and the gradients of the first tensors from the `used` results."""
    leaves = [tensor.detach().requires_grad_(i < trained) for i, tensor in enumerate(tensors)]
    results = function(*leaves[:2], target, *leaves[2:], **options)
    ramp = torch.arange(target.numel(), device=target.device).view(target.shape) % 7 - 2.5
    total = sum((results[i] * ramp.roll(i)).sum() for i in used)
    return [*(each.detach() for each in results), *torch.autograd.grad(total, leaves[:trained])]


def assert_held_to_eager(tensors, target, **options):
    ours, theirs = (outcome(f, tensors, target, **options) for f in (linear_log_probs, eager))
    exact = outcome(eager, [tensor.double() for tensor in tensors], target, **options)
    for got, other, want in zip(ours, theirs, exact, strict=True):
        assert (got.shape, got.dtype) == (other.shape, other.dtype)
        error, eagers, size = (t.double().norm() for t in (got - want, other - want, want))
        floor = max(8 * torch.finfo(got.dtype).eps * (got.element_size() > 2), 1e-12)
        assert error <= max(2 * eagers, floor * size)


def test_known_values(device):
    x = torch.tensor([[math.log(3), 0]] * 3, device=device)
    weight, target = torch.eye(2, device=device), torch.tensor([0, 1, -100], device=device)
    log_probs, entropy = linear_log_probs(x, weight, target)
    assert_close(log_probs.tolist(), [-0.287682, -1.386294, 0.0], rtol=0, atol=1e-6)
    assert_close(entropy.tolist(), [0.562335, 0.562335, 0.0], rtol=0, atol=1e-6)
    assert_close(
        linear_log_probs(x, weight, target, temperature=0.5)[0][0].item(),
        math.log(0.9),
        rtol=0,
        atol=1e-6,
    )


@over_dtypes(FLOATS)
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("trained", [1, 3])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}, {"temperature": 2, "softcap": 5.0}])
def test_is_held_to_eager(device, dtype, used, trained, options):
    classes = 8200 if device == "cuda" else 1001
    tensors = head(device, dtype, 130, 64, classes, spread=4.0, bias=True)
    target = targets(device, 130, classes)
    assert_held_to_eager(tensors, target, used=used, trained=trained, **options)


@pytest.mark.parametrize("spread", [0.01, 30.0, 300.0])
@pytest.mark.parametrize("features", [64, 2048])
def test_flat_and_peaked_rows(device, spread, features):
    tensors = head(device, torch.bfloat16, 70, features, 8200, spread)
    likeliest = F.linear(*tensors).argmax(-1)
    target = targets(device, 70, 8200).where(torch.arange(70, device=device) % 2 == 0, likeliest)
    assert_held_to_eager(tensors, target, used=(0,))


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("classes", [5, 8200, 40001])
def test_classes_masked_by_the_bias(device, dtype, classes):
    x, weight = head(device, dtype, 9, 16, classes)
    bias, target = weight.new_full((classes,), -math.inf), torch.arange(9, device=device) % 3
    bias[:3] = 0
    for used in [(0,), (0, 1)]:
        actual = outcome(linear_log_probs, [x, weight, bias], target, used)
        expected = outcome(eager, [x.float(), weight[:3].float(), bias[:3].float()], target, used)
        assert not any(grad[3:].any() for grad in actual[3:])
        actual[3:] = [grad[:3] for grad in actual[3:]]
        tolerance = 1e-4 if dtype == torch.float32 else 0.15
        assert_close(actual, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("trained", [1, 2])
def test_ignored_row_has_no_gradient_whatever_comes_back(device, trained):
    x, weight = (
        t.requires_grad_(i < trained) for i, t in enumerate(head(device, torch.float32, 4, 8, 9))
    )
    target = torch.tensor([1, 7, 7, 2], device=device)
    results = linear_log_probs(x, weight, target, ignore_index=7)
    assert not any(each[1:3].any() for each in results)
    results[0].backward(torch.tensor([1, math.nan, math.inf, 1], device=device))
    assert not x.grad[1:3].any()
    assert x.grad[0].abs().sum() > 0


def test_target_out_of_range(device):
    x, weight = head(device, torch.bfloat16, 2, 8, 8200)
    target = torch.tensor([8200, 0], device=device)
    functions = [reference.linear_log_probs, *[linear_log_probs] * (device == "cuda")]
    for result in (each for function in functions for each in function(x, weight, target)):
        assert result.isnan().tolist() == [True, False]
    if device == "cpu":
        with pytest.raises(IndexError, match=r"linear_log_probs: target must be in \[0, 8199\]"):
            linear_log_probs(x, weight, target)


def test_float16_with_a_frozen_head_waits_for_the_loss_scale(device):
    tensors = head(device, torch.float16, 64, 32, 20000)
    for temperature in (0.01, 1.0, 50.0):
        options = {"used": (0,), "trained": 1, "temperature": temperature}
        assert_held_to_eager(tensors, targets(device, 64, 20000), **options)


@pytest.mark.parametrize(
    ("trained", "used", "products"), [(1, (0,), 2), (1, (0, 1), 4), (2, (0,), 4), (2, (0, 1), 4)]
)
def test_products_that_it_takes(device, trained, used, products):
    tensors = head(device, torch.float32, 6, 8, 16)
    with FlopCounterMode(display=False) as counter:
        outcome(linear_log_probs, tensors, targets(device, 6, 16), used, trained)
    assert counter.get_total_flops() == products * 2 * 6 * 8 * 16


@pytest.mark.slow
@pytest.mark.parametrize("trained", [1, 2])
def test_several_chunks(device, trained):
    """Beside linear_cross_entropy. In float32, their sums over so many classes round apart."""
    dtype, rows = (torch.bfloat16, 4400) if device == "cuda" else (torch.float32, 600)
    tensors, target = head(device, dtype, rows, 8, 2**17), targets(device, rows, 2**17)

    def negated(x, weight, target):
        return (-linear_cross_entropy(x, weight, target, reduction="none"),) * 2

    ours, theirs = (outcome(f, tensors, target, (0,), trained) for f in (linear_log_probs, negated))
    for got, want in zip([ours[0], *ours[2:]], [theirs[0], *theirs[2:]], strict=True):
        tolerance = 2 * max(torch.finfo(dtype).eps, 1e-5)
        assert (got - want).float().norm() <= tolerance * want.float().norm()
    last = outcome(eager, [tensors[0][-7:].float(), tensors[1].float()], target[-7:], (1,), 1)
    whole = outcome(linear_log_probs, tensors, target, (1,), 1)
    assert_close(whole[1][-7:], last[1], rtol=1e-2, atol=0)
    assert whole[2][-7:].any()


def test_fused_path_replays_on_new_data(gpu):
    tensors, target = head(gpu, torch.bfloat16, 300, 64, 8200), targets(gpu, 300, 8200)
    graph, results = captured(lambda: outcome(linear_log_probs, tensors, target, (0,), 1))
    tensors[0].normal_()
    graph.replay()
    assert_same(results, outcome(linear_log_probs, tensors, target, (0,), 1))
