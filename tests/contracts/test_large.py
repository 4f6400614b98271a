"""Indices and strides beyond 32 bits."""

import fcntl
import math
import tempfile
from functools import partial
from pathlib import Path

import oracle
import pytest
import torch
from cases import IN_PLACE_CASES, over_cases
from helpers import HALVES, assert_same, result_and_grads, runs_hopper_code
from loss_helpers import eager, head, outcome, targets

from fused_ops import (
    act_mul,
    add_modulated_norm,
    broadcast_mask,
    causal_conv1d,
    cross_entropy,
    explain,
    gated_delta_rule,
    gated_experts,
    gated_mlp,
    gated_rms_norm,
    gelu_sum,
    glu,
    group_norm,
    layer_norm,
    linear_cross_entropy,
    lora_linear,
    mlp,
    reference,
    rms_norm,
    rms_rotary,
    rotary,
    welsch_loss,
)

GIB = 2**30


@pytest.fixture(autouse=True)
def room(request):
    """Gives the GPU to one of these tests at a time, across pytest's workers."""
    if "cuda" not in request.node.callspec.params.values():
        yield
        return
    if torch.cuda.get_device_properties().total_memory < 40 * GIB:
        pytest.skip("needs a GPU with 40 GiB")
    with Path(tempfile.gettempdir(), "fused_ops_large_tests.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def assert_as_in_pieces(function, tensors):
    """Runs a function that treats rows alone on everything, then on a few rows at a time."""
    grad = torch.randn_like(function(*tensors))
    assert grad.numel() > 2**31
    whole = result_and_grads(function, tensors, grad)
    for piece_grad, *pieces in zip(*(t.chunk(37) for t in (grad, *tensors, *whole)), strict=True):
        expected = result_and_grads(function, pieces[: len(tensors)], piece_grad)
        assert all(map(torch.equal, pieces[len(tensors) :], expected))


@pytest.mark.parametrize(("gate", "width"), [("second", 28672), ("even", 28672), ("first", 28674)])
def test_packed_over_2_31_outputs(gpu, gate, width):
    x = torch.randn(149911, width, dtype=torch.bfloat16, device=gpu)
    assert_as_in_pieces(lambda x: glu(x, "gelu", gate=gate), [x])


def test_act_mul_over_2_31_elements(gpu):
    gate, value = (torch.randn(2**31 + 77, dtype=torch.float16, device=gpu) for _ in "gv")
    assert_as_in_pieces(lambda g, v: act_mul(g, v, "silu"), [gate, value])


def test_norms_over_2_31_elements(gpu):
    x = torch.randn(2**19 + 77, 4096, dtype=torch.bfloat16, device=gpu)
    assert_as_in_pieces(lambda x: rms_norm(x, None), [x])
    x.zero_()[-1] = torch.tensor([1, -1], device=gpu).repeat(2048)
    parameters = [x.new_ones(4096, dtype=torch.float32, requires_grad=True) for _ in "wb"]
    result = layer_norm(x, *parameters, 2.0**-40)
    weight_grad, bias_grad = torch.autograd.grad(result, parameters, torch.ones_like(x))
    assert_same(result[-1], x[-1] + 1)
    torch.testing.assert_close(weight_grad, x[-1].float())
    assert (bias_grad == len(x)).all()


def test_rotary_over_2_31_elements(gpu):
    x = torch.randn(2**15 + 77, 64, 8, 128, dtype=torch.bfloat16, device=gpu).transpose(1, 2)
    cos, sin = torch.randn(2, 64, 96, dtype=torch.bfloat16, device=gpu)
    assert_as_in_pieces(lambda x: rotary(x, cos, sin, width=96), [x])
    assert_as_in_pieces(lambda x: rms_rotary(x, None, cos, sin, width=96), [x])


@pytest.mark.parametrize(("features", "width"), [(8, 4096), (8, 4098), (6, 4098)])
def test_gated_mlp_over_2_31_hidden_elements(gpu, features, width):
    """Small whole numbers keep every sum exact, whichever kernel adds it."""
    x = torch.randint(-1, 2, (2**19 + 77, features), dtype=torch.float16, device=gpu)
    weights = [torch.randint_like(x[:width], -1, 2) for _ in "gvo"]
    weights[2][16:-16] = 0
    weights[2] = weights[2].T.contiguous()
    if runs_hopper_code():
        assert explain(gated_mlp, x, *weights, "relu").backward.fused == (features == 8)
    grad = torch.randint_like(x, -1, 2)
    whole = result_and_grads(lambda x: gated_mlp(x, *weights, "relu"), [x], grad)
    for rows in (slice(99), slice(-99, None)):
        plain = partial(reference.gated_mlp, activation="relu")
        expected = result_and_grads(plain, [t.double() for t in (x[rows], *weights)], grad[rows])
        assert_same([tensor[rows].double() for tensor in whole], expected[:2])


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 4096), (4096, 16), (4096, 256)])
def test_lora_linear_over_2_31_elements(gpu, inputs, outputs):
    """Only the first and last rows have values. Small whole numbers keep every sum exact."""

    def sparse(*shape):
        return torch.randint(-1, 2, shape, device=gpu).half() * (
            torch.rand(shape, device=gpu) < 0.1
        )

    rows = torch.tensor([0, 1, -2, -1], device=gpu)
    x, grad = (torch.zeros(2**19 + 77, n, device=gpu, dtype=torch.half) for n in (inputs, outputs))
    x[rows], grad[rows] = sparse(4, inputs), sparse(4, outputs)
    weight, a, b = sparse(outputs, inputs), sparse(8, inputs), sparse(outputs, 8)
    actual, expected = (
        result_and_grads(
            lambda x, a, b, f=f: f(x, weight, None, a, b, 2.0), [x[at], a, b], grad[at]
        )
        for f, at in [(lora_linear, ...), (reference.lora_linear, rows)]
    )
    assert_same([actual[0][rows], actual[1][rows], *actual[2:]], expected)


def test_losses_over_2_31_logits(gpu):
    x = torch.randn(16385, 64, dtype=torch.bfloat16, device=gpu)
    weight = torch.randn(131072, 64, dtype=torch.bfloat16, device=gpu) / 4
    target = torch.randint(131072, (16385,), device=gpu)
    logits, ones = x @ weight.T, torch.ones(16385, device=gpu)
    losses, grad = result_and_grads(
        lambda z: cross_entropy(z, target, -100, "none"), [logits], ones
    )
    fused, x_grad = result_and_grads(
        lambda x: linear_cross_entropy(x, weight, target, reduction="none"), [x], ones
    )
    for rows in (slice(9), slice(-9, None)):
        exact = oracle.cross_entropy(logits[rows], target[rows], ones[rows])
        oracle.assert_within_bound(losses[rows], exact[0])
        oracle.assert_within_bound(grad[rows], exact[1])
        for got, want in [(fused, exact[0].value), (x_grad, exact[1].value @ weight.double())]:
            assert (got[rows] - want).norm() < 2**-7 * want.norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_loss_in_several_chunks(gpu, reduction):
    for dtype in HALVES:
        tensors = head(gpu, dtype, 9001, 64, 2**17 + 3, spread=3.0, bias=True)
        scale = None if reduction == "none" else torch.tensor(1024.0, device=gpu)
        target = targets(gpu, 9001, 2**17 + 3)
        ours = outcome(linear_cross_entropy, tensors, target, scale, reduction=reduction)
        expected = outcome(eager, [t.float() for t in tensors], target, scale, reduction=reduction)
        for got, want in zip(ours, expected, strict=True):
            assert (got - want).norm() <= 2 * torch.finfo(dtype).eps * want.norm()


def test_welsch_over_2_31_elements(gpu):
    input = torch.zeros(2**32 + 77, dtype=torch.bfloat16, device=gpu)
    marked = torch.tensor([0, 2**31 + 1, 2**32 + 3, -1], device=gpu)
    input[marked] = 1
    target = torch.zeros_like(input)
    loss = welsch_loss(input.requires_grad_(), target, reduction="sum")
    (grad,) = torch.autograd.grad(loss, input)
    assert loss == input.new_tensor(4 * (1 - math.exp(-1)))
    assert (grad[marked] == input.new_tensor(2 * math.exp(-1))).all()
    grad[marked] = 0
    assert not grad.any()


def test_mean_of_2_37_equal_terms_does_not_drift(gpu):
    column, row = torch.full((2**19, 1), 0.7, device=gpu), torch.zeros(1, 2**18, device=gpu)
    exact = -math.expm1(-(column[0].item() ** 2))
    for weight in (None, row + 3):
        assert welsch_loss(column, row, weight=weight).item() == pytest.approx(exact, rel=5e-6)


@pytest.mark.parametrize("shape", [(149911, 28672), (2**31 + 5, 2), (3, 2**30 + 8)])
@pytest.mark.parametrize("dim", [0, 1])
def test_gelu_sum_over_2_31_elements(gpu, shape, dim):
    x = torch.zeros(shape, dtype=torch.bfloat16, device=gpu)
    x[0, 0], x[-1, -1] = 32, 64  # The GELU of these is themselves, with slope 1.
    sums = gelu_sum(x.requires_grad_(), dim)
    (grad,) = torch.autograd.grad(sums, x, torch.ones_like(sums))
    assert (sums[0], sums[-1], grad[0, 0], grad[-1, -1]) == (32, 64, 1, 1)
    assert not sums[1:-1].any()
    assert grad.view(-1)[1:-1].aminmax() == (0.5, 0.5)


def test_broadcast_mask_over_2_31_elements(gpu):
    x = torch.randn(149911, 14344, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    mask = x[0] > 0
    result = broadcast_mask(x, mask, -1)
    assert torch.equal(result, torch.where(mask, x[-1], x))
    (grad,) = torch.autograd.grad(result, x, torch.ones_like(x))
    assert (grad[:-1] == (~mask).to(x.dtype)).all()
    assert_same(grad[-1], torch.where(mask, len(x), 1).to(x.dtype))


@over_cases(IN_PLACE_CASES)
def test_offsets_over_2_32(device, case):
    # On the CPU, memory that is never touched costs nothing.
    storage = torch.empty(2**32 + 256, dtype=torch.bfloat16, device=device)
    x = storage.as_strided((2, 64), (2**32 + 64, 1)).copy_(torch.randn(2, 64))
    tensors = [x, *case.companions(x.contiguous())]
    expected = result_and_grads(case, [tensor.contiguous() for tensor in tensors])
    assert_same(result_and_grads(case, tensors), expected)


@pytest.mark.parametrize(
    ("tokens", "features", "width", "experts"),
    [(2**17 + 40, 8192, 8, 3), (2**17 + 40, 8, 8192, 3), (2000, 4096, 4096, 130)],
    ids=["outputs", "products", "weights"],
)
def test_experts_over_2_31_elements(gpu, tokens, features, width, experts):
    """Only the last tokens choose the last expert, so they get the same when they are alone."""
    shapes = (
        (tokens, features),
        (tokens, 2),
        (experts, 2 * width, features),
        (experts, features, width),
    )
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device=gpu) for shape in shapes]
    tensors[2] *= features**-0.5
    index = torch.randint(experts - 1, (tokens, 2), device=gpu)
    index[-20:] = experts - 1

    def last_parts(index, *tensors):
        def layer(x, *others):
            return gated_experts(x, index, *others, "silu")

        found = result_and_grads(layer, tensors, tensors[0])
        return [each[-20 if each.dim() == 2 else -1 :].clone() for each in found]

    x, scores, weight, out_weight = tensors
    alone = last_parts(index[-20:] * 0, x[-20:], scores[-20:], weight[-1:], out_weight[-1:])
    assert_same(last_parts(index, *tensors), alone)


def test_modulated_norm(gpu):
    x, residual = torch.randn(2, 37 * 4, 7100, 2048, dtype=torch.bfloat16, device=gpu)
    modulators = torch.randn(3, 37 * 4, 1, 2048, dtype=torch.bfloat16, device=gpu)
    grad = torch.randn_like(x)
    assert grad.numel() > 2**31

    def run(*tensors, grad):
        return result_and_grads(lambda *ts: add_modulated_norm(*ts)[0], tensors, grad)

    whole = run(x, residual, *modulators, grad=grad)
    last = run(x[-1:], residual[-1:], *modulators[:, -1:], grad=grad[-1:])
    torch.testing.assert_close([each[-1:] for each in whole], last, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_group_norm(gpu, layout):
    """One sample has over 2^31 elements. It repeats a small one, so it has the same moments."""
    small, grad = torch.randn(2, 1, 64, 8, 1024, dtype=torch.bfloat16, device=gpu)
    function = partial(group_norm, groups=8, weight=None, bias=None, activation="silu")
    x, large_grad = (
        t.repeat(1, 1, 4100, 1).contiguous(memory_format=layout) for t in (small, grad)
    )
    assert x.numel() > 2**31
    actual = [each[:, :, -8:] for each in result_and_grads(function, [x], large_grad)]
    torch.testing.assert_close(actual, result_and_grads(function, [small], grad))


def test_mlp(gpu):
    x = torch.randn(2**19 + 300, 64, dtype=torch.bfloat16, device=gpu)
    weight, out_weight = torch.randn(2, 4096 * 64, dtype=x.dtype, device=gpu) / 16
    function = partial(mlp, weight=weight.view(4096, 64), out_weight=out_weight.view(64, 4096))
    function, grad = partial(function, activation="gelu"), torch.randn_like(x)
    actual = [each[-5000:] for each in result_and_grads(function, [x], grad)]
    expected = result_and_grads(function, [x[-5000:]], grad[-5000:])
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=5e-2)


def test_convolution_and_gated_norm(gpu):
    x, grad = torch.randn(2, 129, 4096, 4096, dtype=torch.bfloat16, device=gpu)
    weight = torch.randn(4096, 4, device=gpu)
    assert x.numel() > 2**31
    for function in (lambda x: causal_conv1d(x, weight)[0], lambda x: gated_rms_norm(x, x, None)):
        actual = [each[-1:].clone() for each in result_and_grads(function, [x], grad)]
        assert_same(actual, result_and_grads(function, [x[-1:]], grad[-1:]))


@pytest.mark.parametrize("keys", [8, 4], ids=["chunks", "tokens"])
def test_delta_rule(gpu, keys):
    """The backward's scratch memory is many times as large as v, so only the forward runs whole."""
    v = torch.randn(1025, 4096, 1, 512, dtype=torch.bfloat16, device=gpu)
    q, beta = v[..., :keys], v[..., 0].sigmoid()
    assert v.numel() > 2**31

    def run(q, v, beta):
        return gated_delta_rule(q, q, v, -beta, beta, normalize=True)

    assert_same([each[-1:] for each in run(q, v, beta)], [*run(q[-1:], v[-1:], beta[-1:])])
    count = 150 if keys == 8 else 2  # Then the scratch memory has over 2^32 bytes.
    whole, last = (
        result_and_grads(lambda *ts: run(*ts)[0], [q[-n:], v[-n:], beta[-n:]], v[-n:])
        for n in (count, 1)
    )
    torch.testing.assert_close([each[-1:] for each in whole], last)
