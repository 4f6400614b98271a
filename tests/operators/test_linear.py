"""The linear operators: accuracy, what the backward saves and skips, autocast and vmap."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import LINEAR_CASES, over_cases
from helpers import FLOATS, assert_same, over_dtypes, result_and_grads
from linear_helpers import GLU, MLP, assert_within_bound, eager, paths, sized, squared_errors
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fused_ops import explain, geglu, linear_glu, reference


@pytest.mark.parametrize(
    ("gate", "expected"), [("second", 1.7616), ("first", 1.4621), ("even", 1.4621)]
)
def test_which_rows_are_the_gate(device, gate, expected):
    weight, bias = torch.tensor([[[1.0], [1.0]], [[0.0], [1.0]]], device=device)
    result = linear_glu(torch.ones(1, device=device), weight, bias[:, 0], "silu", gate)
    assert result.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@over_dtypes()
def test_each_activation(device, activation, dtype):
    case, tensors = sized(MLP, (160, 128, 136), device, dtype, activation=activation)
    assert_within_bound(squared_errors(case, tensors), dtype)


@over_cases([GLU, MLP, replace(GLU, id="interleaved", gate="even")])
@over_dtypes(FLOATS[:3])
def test_bias_gradients(device, case, dtype):
    """Wide enough for the bound to apply to the hidden biases."""
    assert_within_bound(squared_errors(*sized(case, (150, 24, 16392), device, dtype)), dtype)


@over_cases(LINEAR_CASES)
def test_any_inputs_frozen(device, case):
    tensors = case.inputs(device, dtype=torch.float64)
    grad = torch.randn_like(case(*tensors))
    expected = result_and_grads(partial(eager, case), tensors, grad)[1:]
    for trained in itertools.product([False, True], repeat=len(tensors)):
        if any(trained):
            leaves = [t.detach().requires_grad_(on) for t, on in zip(tensors, trained, strict=True)]
            case(*leaves).backward(grad)
            wanted = [want if on else None for want, on in zip(expected, trained, strict=True)]
            assert_close([leaf.grad for leaf in leaves], wanted)


@pytest.mark.parametrize(
    ("trained", "products"),
    [("x", 3), ("gate_weight", 2), ("out_weight", 1), ("value_bias", 1), ("out_bias", 0)],
)
def test_frozen_weights_cost_nothing(device, trained, products):
    case, tensors = sized(MLP, (10, 8, 16), device, torch.float32)
    tensors[case.tensors.index(trained)].requires_grad_()
    loss = case(*tensors).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() == products * 2 * 1280


@over_cases(LINEAR_CASES)
def test_one_trained_argument_saves_no_more_than_eager(device, case):
    def saved_arguments(function, leaves):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            function(*leaves)
        return {t.data_ptr() for t in saved} & {leaf.data_ptr() for leaf in leaves}

    tensors = case.inputs(device, (2, 3, 4), torch.float64)
    for trained in tensors:
        leaves = [tensor.detach().requires_grad_(tensor is trained) for tensor in tensors]
        assert saved_arguments(case, leaves) <= saved_arguments(partial(eager, case), leaves)
        assert torch.autograd.gradgradcheck(case, leaves, fast_mode=True)


@over_cases(LINEAR_CASES)
def test_weights_large_enough_for_a_product_each(device, case, monkeypatch):
    tensors = case.inputs(device)
    expected = result_and_grads(case, tensors)
    monkeypatch.setattr("fused_ops.linear._backward._FILLS_THE_GPU", 0)
    assert_close(result_and_grads(case, tensors), expected)


@over_cases(LINEAR_CASES)
def test_two_hidden_tensors_are_saved(device, case):
    tensors = case.inputs(device, (5, 16), requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case(*tensors)
    inputs = {tensor.data_ptr() for tensor in tensors}
    extra = [t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in inputs]
    assert sum(extra) == 2 * 5 * case.width * 4


def test_one_weight_in_two_roles(device):
    x, weight = (
        torch.randn(4, 4, dtype=torch.float64, device=device, requires_grad=True) for _ in "xw"
    )

    def tied(x, weight):
        return torch.ops.fused_ops.gated_mlp(x, weight, weight, weight.T, "silu")

    assert torch.autograd.gradcheck(tied, (x, weight))
    assert torch.autograd.gradgradcheck(tied, (x, weight))


@over_cases(LINEAR_CASES)
def test_gradient_that_is_not_finite_stays_so(device, case):
    case, tensors = sized(case, (9, 8, 8), device, torch.float16, activation="relu")
    grad = torch.zeros_like(case(*tensors))
    grad[3, 5] = math.inf
    grads = result_and_grads(case, tensors, grad)[1:]
    assert not any(each.isfinite().all() for each in grads)


@over_cases(LINEAR_CASES)
@over_dtypes()
def test_autocast_casts_as_linear_does(device, case, dtype):
    x, *parameters = case.inputs(
        device, dtype=torch.float64 if dtype == torch.float64 else torch.float32
    )
    tensors = [x.to(dtype), *parameters]
    with torch.autocast(device, torch.bfloat16):
        used = eager(case, *tensors).dtype
        actual = result_and_grads(case, tensors)
    assert_same(actual, result_and_grads(lambda *ts: case(*(t.to(used) for t in ts)), tensors))


@over_cases(LINEAR_CASES)
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_ignores_autocast(device, case, create_graph):
    tensors = case.inputs(device, requires_grad=True)
    expected = torch.autograd.grad(case(*tensors).sum(), tensors)
    loss = case(*tensors).sum()
    with torch.autocast(device, torch.bfloat16):
        actual = torch.autograd.grad(loss, tensors, create_graph=create_graph)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@over_cases(LINEAR_CASES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_under_autocast(device, case, reentrant):
    def grads(function):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        with torch.autocast(device, torch.bfloat16):
            result = function(*leaves)
        result.sum().backward()
        return [leaf.grad for leaf in leaves]

    tensors = case.inputs(device)
    assert_same(grads(lambda *ts: checkpoint(case, *ts, use_reentrant=reentrant)), grads(case))


@over_cases(LINEAR_CASES)
@pytest.mark.parametrize("dim", [0, -1])
def test_vmap_over_each_input(device, case, dim):
    tensors = case.inputs(device, (3, 8), torch.float64)
    for index, tensor in enumerate(tensors):
        batch = torch.stack([tensor, tensor.sin(), -tensor], dim)

        def function(one, index=index):
            return case(*tensors[:index], one, *tensors[index + 1 :])

        def looped(batch, function=function):
            return torch.stack([function(one) for one in batch.unbind(dim)])

        assert_close(
            result_and_grads(torch.vmap(function, dim), [batch]), result_and_grads(looped, [batch])
        )


@over_cases(LINEAR_CASES)
def test_explain_off_the_gpu(case):
    explanation = paths(case, case.inputs("cpu"))
    assert not explanation.forward.fused
    assert not explanation.backward.fused
    assert str(explanation).startswith("forward not fused: it needs a Hopper GPU")
    assert "no kernels for meta" in str(paths(case, case.inputs("meta")))


def test_explain_checks_its_call():
    x = torch.ones(4, 8)
    with pytest.raises(ValueError, match=r"function must be one of .* but got 'geglu'"):
        explain(geglu, x)
    with pytest.raises(ValueError, match="linear_glu: weight must have an even number of rows"):
        explain(linear_glu, x, x[:3], bias=None, activation="gelu")
