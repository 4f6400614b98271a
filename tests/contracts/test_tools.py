"""PyTorch's tools do with our operators what they do with eager code."""

import contextlib
import copy
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from cases import LINEAR_CASES, LORA, UNGATED_CASES, over_cases
from helpers import Call, CalledOperators, assert_same, result_and_grads
from linear_helpers import eager
from mlp_pairs import assert_near
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fused_ops

pytestmark = pytest.mark.usefixtures("uncached")

aten = torch.ops.aten


def counted(function, *args):
    """Without the counter's global hooks, under which a patched block runs its own code."""
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = mock.MagicMock(parents={"Global"})
    counter.mod_tracker.__exit__.return_value = False
    with counter:
        result = function(*args)
    return counter.get_total_flops(), result


def step(module, x, wrap=lambda module: module):
    module.zero_grad()
    x = x.detach().requires_grad_()
    result = wrap(module)(x)
    result.sin().sum().backward()
    return [result, x.grad, *(parameter.grad for parameter in module.parameters())]


def keeping_products():
    return create_selective_checkpoint_contexts([aten.mm.default, aten.addmm.default])


def plainly(module):
    return partial(checkpoint, module, use_reentrant=False)


def selectively(module):
    return partial(checkpoint, module, use_reentrant=False, context_fn=keeping_products)


@pytest.mark.parametrize("wrap", [plainly, selectively])
def test_checkpoint_repeats_no_more_products_than_eager(pair, wrap):
    ours, plain, x = pair
    with CalledOperators() as called:
        flops, actual = counted(step, ours, x, wrap)
    eager_flops, expected = counted(step, plain, x, wrap)
    assert called.names
    assert_near(actual, expected)
    assert flops == eager_flops
    assert (flops == counted(step, plain, x)[0]) == (wrap is selectively)


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_checkpoint_with_a_counter_around_one_pass(pair, watched):
    ours, plain, x = pair
    counters = dict.fromkeys(["forward", "backward"], contextlib.nullcontext())
    counters[watched] = FlopCounterMode(display=False)
    with counters["forward"]:
        loss = plainly(ours)(x.requires_grad_()).sin().sum()
    with counters["backward"]:
        loss.backward()
    assert_near(x.grad, step(plain, x)[1])


def test_checkpoint_without_a_mode_stops_before_the_last_product(pair):
    def products(module):
        loss = plainly(module)(x.requires_grad_()).sum()
        with torch.autograd.profiler.profile() as profile:
            loss.backward()
        return {event.name for event in profile.function_events}

    ours, _, x = pair
    names = products(ours)
    assert "fused_ops::_linear_act_mul_training" in names
    assert not {"fused_ops::_gated_mlp_training", "fused_ops::_gated_mlp_last_layer"} & names


def test_result_under_hooks_is_the_same_and_can_be_written(pair):
    ours, _, x = pair
    expected = step(ours, x, lambda module: lambda x: module(x).add_(1))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        assert_same(step(ours, x, lambda module: lambda x: module(x).add_(1)), expected)


def compiled_flops(module, x, wrap=lambda module: module):
    """Of the graphs that the partitioner makes."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    flops = []

    def compiler(graph, _):
        def call(args):
            count, results = counted(graph, *args)
            flops.append(count)
            return results

        call._boxed_call = True
        return call

    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    torch.compiler.reset()

    def compiled(module):
        function = wrap(module)
        return torch.compile(lambda x: function(x), backend=backend, fullgraph=True)

    results = step(module, x, compiled)
    return sum(flops), results


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [plainly, selectively])
def test_compiled_checkpoint_repeats_no_more_products_than_eager(pair, wrap):
    ours, plain, x = pair
    (flops, actual), (eager_flops, expected) = (compiled_flops(m, x, wrap) for m in (ours, plain))
    assert_near(actual, expected)
    assert flops == eager_flops


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.7, 0.4])
def test_memory_budget_repeats_no_more_products_than_unpatched(pair, budget):
    *models, x = pair
    stacks = [nn.Sequential(*(copy.deepcopy(model) for _ in range(3))) for model in models]
    with torch._functorch.config.patch(activation_memory_budget=budget):
        (flops, actual), (eager_flops, expected) = (compiled_flops(stack, x) for stack in stacks)
    assert_near(actual, expected)
    assert counted(step, stacks[1], x)[0] <= flops <= eager_flops


def test_autocast_casts_each_weight_once(pair):
    def casts_and_saved_bytes(module):
        saved, profile = {}, torch.autograd.profiler.profile(record_shapes=True)

        def pack(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        with torch.autocast(x.device.type, torch.bfloat16), profile, hooks:
            loss = sum(module(x[:1, :1]).sum() for _ in range(20))
        loss.backward()
        copies = [e.input_shapes[0] for e in profile.function_events if e.name == "aten::_to_copy"]
        return Counter(tuple(shape) for shape in copies if len(shape) in (1, 2)), sum(
            saved.values()
        )

    ours, plain, x = pair
    x.requires_grad_()
    (casts, size), (eager_casts, eager_size) = map(casts_and_saved_bytes, (ours, plain))
    assert casts == eager_casts
    assert size <= eager_size
    for got, want in zip(ours.parameters(), plain.parameters(), strict=True):
        assert want.grad is None or (got.grad - want.grad).norm() <= 0.05 * want.grad.norm()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autocast_sees_new_weights_in_the_next_region(pair, mode):
    ours, plain, x = pair
    for _ in range(2):
        with torch.autocast(x.device.type, torch.bfloat16), mode():
            actual, expected = ours(x), plain(x)
        assert_close(actual, expected, rtol=0.05, atol=0.05)
        assert actual.requires_grad == expected.requires_grad
        for parameter in (*ours.parameters(), *plain.parameters()):
            parameter.data *= -1


@over_cases([*LINEAR_CASES, *UNGATED_CASES, LORA])
def test_flops_are_eagers(device, case):
    tensors = case.inputs(device)
    for function in (lambda f: f(*tensors), lambda f: result_and_grads(f, tensors)):
        assert counted(function, case)[0] == counted(function, partial(eager, case))[0] > 0


def test_flops_of_a_model(pair):
    ours, plain, x = pair
    assert counted(step, ours, x)[0] == counted(step, plain, x)[0]
    with torch.inference_mode():
        assert counted(ours, x)[0] == counted(plain, x)[0]


@over_cases([*LINEAR_CASES, *UNGATED_CASES, LORA])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_gradient_owns_its_memory(device, case, compiled):
    tensors = case.inputs(device, requires_grad=True)
    (torch.compile(Call(case)) if compiled else case)(*tensors).sum().backward()
    assert all(t.grad.untyped_storage().nbytes() == t.grad.nbytes for t in tensors)


@pytest.mark.slow
@over_cases()
def test_is_pt2_compliant(device, case):
    tensors = case.inputs(device)
    with torch._dynamo.config.patch(only_allow_pt2_compliant_ops=True):
        compiled = torch.compile(Call(case), fullgraph=True, backend="eager")
        assert_same(compiled(*tensors), case(*tensors))


@over_cases()
def test_modes_see_the_public_operator(device, case):
    """The public function's short path is only for when nobody looks."""
    seen = []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    function, arguments = getattr(fused_ops, case.name), case.arguments(*case.inputs(device))
    for mode in (Functions, Dispatches):
        with mode():
            function(*arguments)
    ours = [each for each in seen if "fused_ops" in str(each)]
    assert ours in ([case.op, case.overload], [case.overload] * 2)
    for requires_grad in (False, True):
        arguments = case.arguments(*case.inputs(device, requires_grad=requires_grad))
        with CalledOperators() as called:
            function(*arguments)
        assert called.operators() == [case.name]
        with torch.autocast(device, torch.bfloat16):
            assert_same(function(*arguments), case.op(*arguments))
