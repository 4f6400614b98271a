"""Every way to take a derivative."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import BINARY_CASES, EXPERTS_CASES, IN_PLACE_CASES, over_cases
from helpers import assert_same, result_and_grads
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_ops import act_mul, geglu, reference

SMALL = {"shape": (2, 3, 4), "dtype": torch.float64}


@over_cases()
def test_gradcheck(device, case):
    case = replace(case, width=3) if case in EXPERTS_CASES else case  # Each element takes calls.
    tensors = case.inputs(device, **SMALL, requires_grad=True)
    assert gradcheck(case, tensors, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(case, tensors, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_gradcheck_of_each_activation(device, activation):
    tensors = [torch.randn(6, dtype=torch.float64, device=device, requires_grad=True) for _ in "gv"]
    function = partial(act_mul, activation=activation)
    assert gradcheck(function, tensors, check_forward_ad=True)
    assert gradgradcheck(function, tensors)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "quick_gelu"])
def test_differentiable_gradient_at_zero_and_far_out(device, activation):
    gate = torch.tensor([0, 1e20, -1e20, torch.inf, -torch.inf], device=device, requires_grad=True)
    result = act_mul(gate, torch.ones_like(gate), activation)
    (slope,) = torch.autograd.grad(result.sum(), gate, create_graph=True)
    assert slope.tolist() == [0.5, 1, 0, 1, 0]


@over_cases(BINARY_CASES)
def test_arguments_that_depend_on_each_other(device, case):
    x = case.inputs(device, **SMALL, requires_grad=True)[0]
    for function in (lambda x: case(x, x.sin()), lambda x: case(x, x[0])):
        plain, differentiable = (
            torch.autograd.grad(function(x).sum(), x, create_graph=keep) for keep in (False, True)
        )
        assert_close(differentiable, plain)
        assert gradgradcheck(function, [x])


@over_cases(BINARY_CASES)
@pytest.mark.parametrize("trained", [0, 1])
def test_one_input_frozen(device, case, trained):
    tensors = case.inputs(device)
    expected = result_and_grads(case, tensors)[1 + trained]

    def function(x):
        return case(*(x if i == trained else tensor for i, tensor in enumerate(tensors)))

    assert_same(result_and_grads(function, [tensors[trained]])[1], expected)


@over_cases()
def test_func_transforms(device, case):
    x, *rest = case.inputs(device, **SMALL)
    tangent = torch.randn_like(x)

    def loss(x):
        return case(x, *rest).square().sum()

    gradient = result_and_grads(loss, [x], x.new_ones(()))[1]
    assert_close(torch.func.grad(loss)(x), gradient)
    assert_close(torch.func.jvp(loss, (x,), (tangent,))[1], (gradient * tangent).sum())
    assert_close(torch.func.hessian(loss)(x), torch.autograd.functional.hessian(loss, x))
    assert_close(torch.vmap(torch.func.grad(loss))(torch.stack([tangent, x]))[1], gradient)
    assert_close(torch.func.functionalize(loss)(x), loss(x))


@over_cases(IN_PLACE_CASES)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_vmap(device, case, dim):
    examples = [case.inputs(device, (4, 6), torch.float64) for _ in range(3)]
    tensors = [torch.stack(each, dim) for each in zip(*examples, strict=True)]

    def looped(*tensors):
        return torch.stack(
            [case(*one) for one in zip(*(t.unbind(dim) for t in tensors), strict=True)]
        )

    assert_close(
        result_and_grads(torch.vmap(case, dim), tensors), result_and_grads(looped, tensors)
    )


@over_cases(BINARY_CASES)
@pytest.mark.parametrize("shapes", [[(4,), (3, 4)], [(3, 4), (4,)], [(), (4,)], [(), ()]])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.half)])
def test_vmap_of_one_input(device, case, shapes, dtypes):
    batch = torch.randn(5, *shapes[0], dtype=dtypes[0], device=device)
    other = torch.randn(shapes[1], dtype=dtypes[1], device=device)
    for function in (lambda x: case(x, other), lambda x: case(other, x)):
        assert_close(torch.vmap(function)(batch), torch.stack([function(x) for x in batch]))


@over_cases()
def test_vmap_over_backward(device, case):
    tensors = case.inputs(device, **SMALL, requires_grad=True)
    result = case(*tensors)
    grads = result.new_empty(3, *result.shape).normal_()

    def pull_back(grad):
        return torch.autograd.grad(result, tensors[0], grad, retain_graph=True)[0]

    assert_close(torch.vmap(pull_back)(grads), torch.stack([pull_back(grad) for grad in grads]))


@over_cases()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, case, reentrant):
    tensors = case.inputs(device, requires_grad=True)
    expected = torch.autograd.grad(case(*tensors).sum(), tensors)
    checkpoint(case, *tensors, use_reentrant=reentrant).sum().backward()
    assert_same(tuple(tensor.grad for tensor in tensors), expected)


@over_cases()
def test_double_backward_under_saved_tensor_hooks(device, case):
    tensors = case.inputs(device, **SMALL, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        assert gradgradcheck(case, tensors, fast_mode=True)


@over_cases()
def test_backward_twice(device, case):
    tensors = case.inputs(device, requires_grad=True)
    result = case(*(tensor.exp() for tensor in tensors))
    grad = torch.randn_like(result)
    original = grad.clone()
    first = torch.autograd.grad(result, tensors, grad, retain_graph=True)
    assert_same(torch.autograd.grad(result, tensors, grad), first)
    assert_same(grad, original)


# The others save their sum, or a few numbers for each row or group.
@over_cases([c for c in IN_PLACE_CASES if not re.match("add_|cross_entropy|group_norm", c.name)])
def test_only_inputs_are_saved(device, case):
    arguments = case.arguments(*case.inputs(device, requires_grad=True))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.op(*arguments)
    assert {t.data_ptr() for t in saved} <= {a.data_ptr() for a in arguments if torch.is_tensor(a)}


@over_cases()
def test_nothing_is_recorded_without_grad_mode(device, case):
    tensors = case.inputs(device, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = case(*tensors)
        assert not result.requires_grad
        assert_same(result, case(*tensors))


def test_changed_input_is_noticed(device):
    x = torch.randn(4, 8, device=device, requires_grad=True).clone()
    result = geglu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_inside_compile(device, backend, monkeypatch):
    monkeypatch.setattr("fused_ops._runtime.torch_private._traced_a_tangent", False)

    def push_forward(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(geglu(forward_ad.make_dual(x, tangent))).tangent

    x, tangent = torch.randn(4, 8, device=device), torch.randn(4, 8, device=device)
    assert_close(torch.compile(push_forward, backend=backend)(x, tangent), push_forward(x, tangent))
