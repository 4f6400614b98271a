"""gated_rms_norm, held to the bounds of its two parts."""

import oracle
import pytest
import torch
from helpers import over_dtypes, result_and_grads
from linear_helpers import EAGER_ACTIVATIONS

from fused_ops import gated_rms_norm

pytestmark = pytest.mark.usefixtures("poisoned")


def check(x, gate, weight, activation="silu"):
    grad = torch.randn_like(x)
    tensors = [x, gate] if weight is None else [x, gate, weight]
    result, x_grad, gate_grad, *weight_grad = result_and_grads(
        lambda x, gate, weight=None: gated_rms_norm(x, gate, weight, 1e-5, activation),
        tensors,
        grad,
    )
    assert (result.dtype, gate_grad.dtype) == (x.dtype, gate.dtype)
    normalized = oracle.norm(x, weight, None, grad, 1e-5)[0]
    gated, of_gate, of_norm = oracle.act_mul(gate, normalized.value, grad, activation)
    # The norm's error is relative, and so passes through the gate.
    share = (normalized.slack / normalized.value.abs()).nan_to_num(0, 0, 0).clamp(max=1e-5)
    for got, exact in ((result, gated), (gate_grad, of_gate)):
        oracle.assert_within_bound(
            got, oracle.Exact(exact.value, exact.slack + share * exact.value.abs())
        )
    _, of_x, of_weight, _ = oracle.norm(x, weight, None, of_norm.value, 1e-5)
    # So is the gate's, which passes through the norm's backward as that one's own does.
    more = 1 + (of_norm.slack / of_norm.value.abs()).nan_to_num(0, 0, 0).median() * 2**21
    oracle.assert_within_bound(x_grad, oracle.Exact(of_x.value, more * of_x.slack))
    for got in weight_grad:
        terms = oracle.Exact(of_weight.value, more * of_weight.slack)
        oracle.assert_within_bound(got, oracle.summed(terms, x.dtype, lambda t: t.sum(0)))


@over_dtypes()
@pytest.mark.parametrize("shape", [(300, 128), (5, 7), (70, 776), (3, 40008)], ids=str)
def test_widths(device, dtype, shape):
    x, gate = torch.randn(2, *shape, device=device, dtype=dtype)
    check(x, 3 * gate, torch.randn(shape[1], device=device, dtype=dtype))


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("activation", EAGER_ACTIVATIONS)
def test_activations(device, dtype, activation):
    check(*torch.randn(2, 33, 128, device=device, dtype=dtype), None, activation)


@pytest.mark.parametrize("gate_type", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_mixed_dtypes(device, gate_type):
    x, gate = torch.randn(2, 33, 128, device=device)
    check(x.bfloat16(), gate.to(gate_type), torch.randn(128, device=device))
