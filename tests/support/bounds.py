"""Runs an operator that sums, forward and backward, and holds it to the oracle's bound."""

import oracle
import torch

from fused_ops import broadcast_mask, gelu_sum, welsch_loss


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
    loss, _ = oracle.welsch(input, target, grad, beta, result.dtype)
    share = grad.double() / loss.value.numel() if reduction == "mean" else grad
    if reduction != "none":
        loss = oracle.summed(loss, result.dtype, torch.mean if reduction == "mean" else torch.sum)
    oracle.assert_within_bound(result, loss)
    for actual, sign in zip(grads, (1, -1), strict=True):
        assert_gradient(actual, oracle.welsch(input, target, sign * share, beta, actual.dtype)[1])
    return result


def check_gelu_sum(x, dim=0, keepdim=False, approximate="none"):
    result, grad, (x_grad,) = _run(lambda x: gelu_sum(x, dim, keepdim, approximate), x)
    spread = grad if keepdim or x.dim() == 0 else grad.unsqueeze(dim)
    activation, one = "gelu" if approximate == "none" else "gelu_tanh", x.new_ones(())
    terms = oracle.act_mul(x, one, spread, activation, dtype=result.dtype)[0]
    oracle.assert_within_bound(
        result, oracle.summed(terms, result.dtype, lambda t: t.sum(dim, keepdim))
    )
    oracle.assert_within_bound(x_grad, oracle.act_mul(x, one, spread, activation, dtype=x.dtype)[1])
    return result


def check_broadcast_mask(x, mask, src=0):
    result, grad, (x_grad,) = _run(lambda x: broadcast_mask(x, mask, src), x)
    assert torch.equal(result, torch.where(mask, x[src], x))
    grad = grad.double()
    sums = oracle.summed(oracle.Exact(grad, torch.zeros_like(grad)), x.dtype, lambda t: t.sum(0))
    exact = oracle.Exact(torch.where(mask, 0, grad), torch.zeros_like(grad))
    exact.value[src] = torch.where(mask, sums.value, grad[src])
    exact.slack[src] = torch.where(mask, sums.slack, 0)
    oracle.assert_within_bound(x_grad, exact)
    return result
