"""Runs an operator, forward and backward, and holds it to the oracle's bound."""

import oracle
import torch

import fused_ops
from fused_ops import broadcast_mask, gelu_sum, welsch_loss
from fused_ops._dispatch.operator import as_tuple


def _run(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    grad = torch.randn_like(result)
    return result, grad, torch.autograd.grad(result, leaves, grad)


def assert_gradient(actual, terms):
    """The gradient of a broadcast tensor is a sum."""
    if actual.shape != terms.value.shape:
        terms = oracle.summed(terms, actual.dtype, lambda t: t.sum_to_size(actual.shape))
    oracle.assert_within_bound(actual, terms)


def check_welsch(input, target, beta=1.0, reduction="mean"):
    result, grad, grads = _run(lambda a, b: welsch_loss(a, b, beta, reduction), input, target)
    loss, *_ = oracle.welsch(input, target, grad, beta, result.dtype)
    share = grad.double() / loss.value.numel() if reduction == "mean" else grad
    if reduction != "none":
        loss = oracle.summed(loss, result.dtype, torch.mean if reduction == "mean" else torch.sum)
    oracle.assert_within_bound(result, loss)
    for actual, sign in zip(grads, (1, -1), strict=True):
        assert_gradient(actual, oracle.welsch(input, target, sign * share, beta, actual.dtype)[1])
    return result


def check_weighted_welsch(input, target, beta, reduction, weight):
    input, target = _leaves(input, target)
    beta = _leaves(beta)[0] if torch.is_tensor(beta) else beta
    result = welsch_loss(input, target, beta, reduction, weight)
    result.backward(grad := torch.randn_like(result))
    share = torch.ones_like(input + target, dtype=torch.float64) * (1 if weight is None else weight)
    share = share / share.sum() if reduction == "mean" else share
    loss, slope, of_beta = oracle.welsch(input, target, grad * share, beta, result.dtype)
    loss = oracle.Exact(loss.value * share, loss.slack * share)
    if reduction != "none":
        loss = oracle.summed(loss, result.dtype, torch.sum)
    oracle.assert_within_bound(result, loss)
    assert_gradient(input.grad, slope)
    assert_gradient(-target.grad, slope)
    _assert_sum(beta if torch.is_tensor(beta) else None, of_beta, result.dtype)
    return result


def check_gelu_sum(x, dim=0, keepdim=False, approximate="none"):
    result, grad, (x_grad,) = _run(lambda x: gelu_sum(x, dim, keepdim, approximate), x)
    spread = grad.reshape(x.sum(dim, keepdim=True).shape)
    activation, one = "gelu" if approximate == "none" else "gelu_tanh", x.new_ones(())
    terms = oracle.act_mul(x, one, spread, activation, dtype=result.dtype)[0]
    oracle.assert_within_bound(
        result, oracle.summed(terms, result.dtype, lambda t: t.sum(dim, keepdim))
    )
    oracle.assert_within_bound(x_grad, oracle.act_mul(x, one, spread, activation, dtype=x.dtype)[1])
    return result


def check_broadcast_mask(x, mask, src=0, dim=0):
    result, grad, (x_grad,) = _run(lambda x: broadcast_mask(x, mask, src, dim), x)
    assert torch.equal(result, torch.where(mask, x.narrow(dim, src, 1), x))
    grad = grad.double()
    moved = oracle.Exact(torch.where(mask, grad, 0), torch.zeros_like(grad))
    moved.value.select(dim, src).copy_(grad.select(dim, src))
    exact = oracle.Exact(torch.where(mask, 0, grad), torch.zeros_like(grad))
    for whole, sums in zip(exact, oracle.summed(moved, x.dtype, lambda t: t.sum(dim)), strict=True):
        whole.select(dim, src).copy_(sums)
    oracle.assert_within_bound(x_grad, exact)
    return result


def _leaves(*tensors):
    return [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]


def _assert_sum(parameter, terms, arithmetic):
    if parameter is not None:
        dtype = min(arithmetic, parameter.dtype, key=lambda each: each.itemsize)
        exact = oracle.summed(terms, dtype, lambda t: t.sum_to_size(parameter.shape))
        oracle.assert_within_bound(parameter.grad, exact)


def _like(result, grad):
    return torch.randn_like(result) if grad is None else grad


def check_rms_norm(x, weight, eps=1e-6, offset=0.0, dtype=None, grad=None):
    x, weight = _leaves(x, weight)
    result = fused_ops.rms_norm(x, weight, eps, offset, dtype)
    assert result.dtype == (dtype or x.dtype)
    result.backward(grad := _like(result, grad))
    exact = oracle.norm(x, weight, None, grad, eps, offset)
    oracle.assert_within_bound(result, exact[0])
    oracle.assert_within_bound(x.grad, exact[1])
    _assert_sum(weight, exact[2], torch.promote_types(x.dtype, result.dtype))
    return result


def check_add_rms_norm(x, residual, weight, eps=1e-6, offset=0.0):
    x, residual, weight = _leaves(x, residual, weight)
    result, total = fused_ops.add_rms_norm(x, residual, weight, eps, offset)
    assert torch.equal(total, x + residual)
    assert result.dtype == total.dtype == (x + residual).dtype
    grads = torch.randn_like(result), torch.randn_like(total)
    torch.autograd.backward((result, total), grads)
    exact = oracle.norm(total, weight, None, grads[0], eps, offset, sum_grad=grads[1])
    oracle.assert_within_bound(result, exact[0])
    rounded = oracle.Exact(
        exact[1].value, exact[1].slack + oracle.half_ulp(exact[1].value, total.dtype)
    )
    for term in (x, residual):
        if (term.shape, term.dtype) == (total.shape, total.dtype):
            oracle.assert_within_bound(term.grad, exact[1])
        else:  # Autograd casts and sums the sum's gradient, as for `x + residual`.
            _assert_sum(term, rounded, total.dtype)
    _assert_sum(weight, exact[2], total.dtype)
    return result


def check_layer_norm(x, weight, bias, eps=1e-5, grad=None):
    x, weight, bias = _leaves(x, weight, bias)
    result = fused_ops.layer_norm(x, weight, bias, eps)
    assert result.dtype == x.dtype
    result.backward(grad := _like(result, grad))
    exact = oracle.norm(x, weight, bias, grad, eps, centred=True)
    oracle.assert_within_bound(result, exact[0])
    oracle.assert_within_bound(x.grad, exact[1])
    _assert_sum(weight, exact[2], x.dtype)
    _assert_sum(bias, exact[3], x.dtype)
    return result


def check_rotary(tensors, cos, sin, pairs="halves", width=None):
    """`rotary` of one tensor, or `rotary_qk` of two, with tables that need no gradient."""
    tensors = _leaves(*tensors)
    function = fused_ops.rotary if len(tensors) == 1 else fused_ops.rotary_qk
    results = as_tuple(function(*tensors, cos, sin, pairs, width))
    grads = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, grads)
    for x, result, grad in zip(tensors, results, grads, strict=True):
        exact = oracle.rotary(x, cos, sin, grad, pairs, width)
        assert result.dtype == x.dtype
        oracle.assert_within_bound(result, exact[0])
        oracle.assert_within_bound(x.grad, exact[1])
    return results


def check_rms_rotary(x, weight, cos, sin, eps=1e-6, offset=0.0, pairs="halves", width=None):
    x, weight = _leaves(x, weight)
    result = fused_ops.rms_rotary(x, weight, cos, sin, eps, offset, pairs, width)
    assert result.dtype == x.dtype
    result.backward(grad := torch.randn_like(result))
    exact = oracle.rms_rotary(x, weight, cos, sin, grad, eps, offset, pairs, width)
    oracle.assert_within_bound(result, exact[0])
    oracle.assert_within_bound(x.grad, exact[1])
    _assert_sum(weight, exact[2], x.dtype)
    return result


def check_cross_entropy(logits, target, ignore_index=-100, reduction="mean", *options):
    """`options` are the label smoothing, the soft cap and the z-loss."""
    result, grad, (logits_grad,) = _run(
        lambda logits: fused_ops.cross_entropy(logits, target, ignore_index, reduction, *options),
        logits,
    )
    assert result.dtype == torch.promote_types(logits.dtype, torch.float32)
    count = (target != ignore_index).sum() if reduction == "mean" else 1
    exact = oracle.cross_entropy(logits, target, grad.double() / count, ignore_index, *options)
    if reduction != "none":
        exact[0] = oracle.summed(exact[0], result.dtype, lambda t: t.sum() / count)
    oracle.assert_within_bound(result, exact[0])
    oracle.assert_within_bound(logits_grad, exact[1])
    return result, logits_grad
