"""Seeded property tests over rank, shape, stride, offset and dtype."""

from functools import partial

import oracle
import pytest
import torch
from bounds import (
    assert_gradient,
    check_add_rms_norm,
    check_broadcast_mask,
    check_cross_entropy,
    check_gelu_sum,
    check_layer_norm,
    check_rms_norm,
    check_rms_rotary,
    check_rotary,
    check_welsch,
)
from helpers import FLOATS, result_and_grads, significant_strides
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fused_ops
from fused_ops import act_mul, broadcast_mask, gelu_sum, glu, reference, welsch_loss

pytestmark = pytest.mark.usefixtures("poisoned")

seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
activations = st.sampled_from(list(reference.ACTIVATIONS))
clamps = st.sampled_from([(None, 0.0), (1.5, 1.0)])
dtypes = st.sampled_from(FLOATS)


@st.composite
def shapes(draw, min_rank=0):
    sizes = st.sampled_from([2, 1, 3, 4, 8, 5, 16, 2, 1, 8, 0])
    shape = draw(st.lists(sizes, min_size=min_rank, max_size=4))
    if 0 < len(shape) < 4 and draw(st.booleans()):
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.integers(17, 300))
    return shape


def broadcastable(data, shape):
    shape = shape[data.draw(st.integers(0, len(shape))) :]
    return [data.draw(st.sampled_from([size, size, 1])) for size in shape]


def strided(data, shape, dtype, device):
    """A random view: permuted, padded, stepped or repeated, at any offset."""
    strides, step = [0] * len(shape), data.draw(st.sampled_from([1, 1, 1, 2, 3]))
    for dim in reversed(data.draw(st.permutations(range(len(shape))))):
        if data.draw(st.integers(0, 9)) < 9:
            strides[dim] = step
            step *= max(shape[dim], 1) + data.draw(st.sampled_from([0, 0, 1, 8]))
    offset = data.draw(st.sampled_from([0, 0, 1, 2, 8]))
    values = 2 * torch.randn(offset + step, device=device)
    storage = values > 0 if dtype == torch.bool else values.to(dtype)
    return storage.as_strided(shape, strides, offset)


def assert_fake_agrees(result, op, *args):
    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    fake = op(*(on_meta(arg) if torch.is_tensor(arg) else arg for arg in args))
    assert (fake.shape, fake.dtype) == (result.shape, result.dtype)
    assert significant_strides(fake) == significant_strides(result)


def pair(data, device):
    shape, dtype = data.draw(shapes()), data.draw(dtypes)
    tensors = [
        strided(data, shape, dtype, device),
        strided(data, broadcastable(data, shape), data.draw(st.just(dtype) | dtypes), device),
    ]
    return data.draw(st.permutations(tensors))


@seeded
@given(st.data(), activations, st.sampled_from(["second", "first", "even"]), clamps)
def test_glu(device, data, activation, gate, clamp):
    half, dtype = data.draw(shapes(min_rank=1)), data.draw(dtypes)
    dim = data.draw(st.integers(0, len(half) - 1))
    x = strided(data, [size * (1 + (d == dim)) for d, size in enumerate(half)], dtype, device)
    grad = strided(data, half, dtype, device)
    n = half[dim]
    parts = {
        "second": (slice(n, None), slice(n)),
        "first": (slice(n), slice(n, None)),
        "even": (slice(0, None, 2), slice(1, None, 2)),
    }[gate]
    g, value = ((*[slice(None)] * dim, part) for part in parts)
    result, x_grad = result_and_grads(lambda x: glu(x, activation, dim, gate, *clamp), [x], grad)
    exact = oracle.act_mul(x[g], x[value], grad, activation, *clamp)
    for actual, expected in zip((result, x_grad[g], x_grad[value]), exact, strict=True):
        oracle.assert_within_bound(actual, expected)
    assert_fake_agrees(result, glu, x, activation, dim, gate)


@seeded
@given(st.data(), activations, clamps)
def test_act_mul(device, data, activation, clamp):
    gate, value = pair(data, device)
    product = gate * value
    grad = strided(data, product.shape, product.dtype, device)
    exact = partial(oracle.act_mul, gate, value, grad, activation, *clamp)
    result, *grads = result_and_grads(
        lambda g, v: act_mul(g, v, activation, *clamp), [gate, value], grad
    )
    oracle.assert_within_bound(result, exact()[0])
    for i, actual in enumerate(grads, 1):
        assert_gradient(actual, exact(dtype=actual.dtype)[i])
    assert_fake_agrees(result, act_mul, gate, value, activation)


@seeded
@given(st.data(), st.sampled_from([1.0, 0.3, 7.0]), st.sampled_from(["none", "mean", "sum"]))
def test_welsch_loss(device, data, beta, reduction):
    arguments = *pair(data, device), beta, reduction
    result = check_welsch(*arguments)
    assert_fake_agrees(result, welsch_loss, *arguments)
    backward = torch.ops.fused_ops._welsch_loss_backward
    arguments = result.detach(), *arguments, True, True
    for i, grad in enumerate(backward(*arguments)):
        assert_fake_agrees(grad, lambda *args, i=i: backward(*args)[i], *arguments)


@seeded
@given(st.data(), st.booleans(), st.sampled_from(["none", "tanh"]))
def test_gelu_sum(device, data, keepdim, approximate):
    x = strided(data, data.draw(shapes(min_rank=1)), data.draw(dtypes), device)
    arguments = x, data.draw(st.integers(-x.dim(), x.dim() - 1)), keepdim, approximate
    assert_fake_agrees(check_gelu_sum(*arguments), gelu_sum, *arguments)


@seeded
@given(st.data())
def test_broadcast_mask(device, data):
    shape = data.draw(shapes(min_rank=1).filter(lambda shape: shape[0] > 0))
    x = strided(data, shape, data.draw(dtypes), device)
    mask = strided(data, broadcastable(data, shape[1:]), torch.bool, device)
    arguments = x, mask, data.draw(st.integers(-shape[0], shape[0] - 1))
    assert_fake_agrees(check_broadcast_mask(*arguments), broadcast_mask, *arguments)


@seeded
@given(st.data(), st.sampled_from([0.0, 1.0]), st.none() | dtypes)
def test_norms(device, data, offset, result_dtype):
    shape, dtype = data.draw(shapes(min_rank=1)), data.draw(dtypes)

    def new(shape):
        return strided(data, shape, data.draw(st.just(dtype) | dtypes), device)

    x, grad = (strided(data, shape, dtype, device) for _ in "xg")
    weight, bias = (new(shape[-1:]) if data.draw(st.booleans()) else None for _ in "wb")
    arguments = x, weight, 1e-3, offset, result_dtype
    assert_fake_agrees(check_rms_norm(*arguments), fused_ops.rms_norm, *arguments)
    arguments = x, weight, bias, 1e-3
    assert_fake_agrees(check_layer_norm(*arguments, grad), fused_ops.layer_norm, *arguments)

    terms = data.draw(st.permutations([x, new(broadcastable(data, shape) or [1])]))
    arguments = *terms, weight, 1e-3, offset
    result = check_add_rms_norm(*arguments)
    assert_fake_agrees(result, lambda *args: fused_ops.add_rms_norm(*args)[0], *arguments)

    backward = torch.ops.fused_ops._norm_backward
    needs = [data.draw(st.booleans()) for _ in "xwb"]
    arguments = grad, None, x, weight, bias, 1e-3, 0.0, True, *needs
    for i, each in enumerate(backward(*arguments)):
        assert_fake_agrees(each, lambda *args, i=i: backward(*args)[i], *arguments)


@seeded
@given(st.data(), st.sampled_from(["halves", "adjacent"]), st.sampled_from([1, 2]))
def test_rotary(device, data, pairs, members):
    *leading, half = data.draw(shapes(min_rank=1))
    rest, dtype = data.draw(st.sampled_from([0, 0, 3, 8])), data.draw(dtypes)
    q, k = (strided(data, [*leading, 2 * half + rest], dtype, device) for _ in "qk")
    table_dtype = data.draw(st.just(dtype) | dtypes)
    cos, sin = (
        strided(data, [*broadcastable(data, leading), members * half], table_dtype, device)
        for _ in "cs"
    )
    options = cos, sin, pairs, 2 * half if rest else None
    for x, result in zip((q, k), check_rotary([q, k], *options), strict=True):
        assert_fake_agrees(result, fused_ops.rotary, x, *options)
    arguments = q, strided(data, [q.shape[-1]], dtype, device), cos, sin, 1e-3, 0.5, *options[2:]
    assert_fake_agrees(check_rms_rotary(*arguments), fused_ops.rms_rotary, *arguments)


@seeded
@given(data=st.data())
def test_cross_entropy(device, data):
    *rows, classes = data.draw(shapes(min_rank=1))
    logits = strided(data, [*rows, classes + 1], data.draw(dtypes), device)
    target = torch.randint(-1, classes + 1, rows[::-1], device=device)
    target = target.permute([*reversed(range(len(rows)))])
    reduction = data.draw(st.sampled_from(["none", "mean", "sum"]))
    options = [data.draw(st.sampled_from(each)) for each in ([0.0, 0.3], [None, 2.0], [0.0, 0.1])]
    result, _ = check_cross_entropy(logits, target, -1, reduction, *options)
    assert_fake_agrees(result, fused_ops.cross_entropy, logits, target, -1, reduction, *options)
