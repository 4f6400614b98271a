"""lora_linear: its values, its float32 adapters, and what it saves."""

import itertools
from dataclasses import replace

import pytest
import torch
from cases import LORA
from helpers import HALVES, assert_same, over_dtypes, result_and_grads
from linear_helpers import assert_within_bound, eager, paths, require_hopper, squared_errors
from torch.testing import assert_close

from fused_ops import lora_linear
from fused_ops.patching._fusing.probes import saved_tensors


def sized(device, dtype, rows, inputs, outputs, rank, adapter_dtype=None):
    case = replace(LORA, width=outputs // 2, rank=rank)
    *layer, a, b = case.inputs(device, (rows, inputs), dtype)
    return case, [*layer, *(torch.randn_like(t, dtype=adapter_dtype) * t.std() for t in (a, b))]


def test_known_value(device):
    x, weight = torch.tensor([1.0, 2], device=device), torch.eye(2, device=device)
    a, b = x.new_tensor([[3, 4]]), x.new_tensor([[1], [-2]])
    assert lora_linear(x, weight, x.new_tensor([10, 20]), a, b, 0.5).tolist() == [16.5, 11]


@over_dtypes()
@pytest.mark.parametrize("rank", [1, 16, 40, 100])
def test_as_accurate_as_eager(device, dtype, rank):
    case, tensors = sized(device, dtype, 200, 264, 136, rank)
    assert_within_bound(squared_errors(case, tensors), dtype)


@over_dtypes(HALVES)
def test_float32_adapter(device, dtype):
    case, tensors = sized(device, dtype, 200, 264, 136, 8, torch.float32)
    assert_within_bound(squared_errors(case, tensors), dtype)
    assert [t.dtype for t in result_and_grads(case, tensors)] == [
        *[dtype] * 4,
        *[torch.float32] * 2,
    ]


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.float16])
def test_autocast(device, adapter_dtype):
    case, tensors = sized(device, torch.float32, 9, 24, 16, 4, adapter_dtype)
    with torch.autocast(device, torch.bfloat16):
        actual = case(*tensors)
    layer, adapter = [t.bfloat16() for t in tensors[:3]], tensors[3:]
    assert_same(actual, case(*layer, *(t if t.itemsize == 4 else t.bfloat16() for t in adapter)))


def test_small_update_counts(device):
    """Merged into the weights, it would be rounded away."""
    x = torch.tensor([[1.0, -1] * 8], device=device).bfloat16()
    a, b = x / 128, x.new_full((8, 1), 2**-6)
    assert (lora_linear(x, x.new_ones(8, 16), None, a, b, 1.0) == 2**-9).all()


@over_dtypes([torch.bfloat16, torch.float32])
def test_b_starts_at_zero(device, dtype):
    case, tensors = sized(device, dtype, 40, 24, 16, 4)
    tensors[-1].zero_()
    *_, a_grad, b_grad = result_and_grads(case, tensors)
    assert not a_grad.any()
    assert b_grad.count_nonzero() > 0.9 * b_grad.numel()


@over_dtypes([torch.bfloat16, torch.float64])
@pytest.mark.parametrize("empty", range(4), ids=["rows", "inputs", "outputs", "rank"])
@pytest.mark.usefixtures("poisoned")
def test_empty(device, dtype, empty):
    rows, inputs, outputs, rank = (8 * (index != empty) for index in range(4))
    shapes = (2, rows, inputs), (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank)
    tensors = [torch.randint(2, shape, device=device).to(dtype) for shape in shapes]
    expected = result_and_grads(lambda *ts: eager(LORA, *ts), tensors)
    assert_close(result_and_grads(LORA, tensors), expected)


def test_large_scale_does_not_overflow(device):
    x = torch.full((32, 16), 1000.0, device=device).half()
    a, b = x.new_ones(2, 16), x.new_full((8, 2), 2**-10)
    assert (lora_linear(x, 0 * x[:8], None, a, b, 16.0) == 500).all()


@pytest.mark.parametrize("create_graph", [False, True])
def test_each_set_of_gradients(device, create_graph):
    case, tensors = sized(device, torch.float64, 5, 24, 16, 3)
    grad = torch.randn_like(case(*tensors))
    expected = result_and_grads(lambda *ts: eager(case, *ts), tensors, grad)[1:]
    for needs in filter(any, itertools.product([False, True], repeat=5)):
        leaves = [t.detach().requires_grad_(n) for t, n in zip(tensors, needs, strict=True)]
        trained = [*itertools.compress(leaves, needs)]
        actual = torch.autograd.grad(case(*leaves), trained, grad, create_graph=create_graph)
        assert_close([*actual], [*itertools.compress(expected, needs)])


def test_saves_nothing_for_a_frozen_base(device):
    case, (x, weight, bias, a, b) = sized(device, torch.float32, 50, 24, 32, 3)

    def saved():
        with saved_tensors() as found:
            case(x, weight, bias, a, b)
        return sorted(tuple(each.shape) for each in found)

    b.requires_grad_()
    assert saved() == [(3, 24), (32, 3), (50, 16)]
    a.requires_grad_()
    assert saved() == [(3, 24), (32, 3), (50, 16), (50, 24)]


@over_dtypes(HALVES)
@pytest.mark.parametrize("rows", [1021, 8187], ids=["narrow_tile", "wide_tile"])
def test_hopper_kernel(gpu, dtype, rows):
    require_hopper()
    case, tensors = sized(gpu, dtype, rows, 2000, 2032, 24, torch.float32)
    found = paths(case, tensors)
    assert found.forward.fused
    assert found.backward.fused
    assert_within_bound(squared_errors(case, tensors), dtype)


def test_explain_names_the_obstacle(device):
    found = paths(*sized(device, torch.float32, 9, 24, 16, 4))
    assert found.forward.obstacle.startswith("it needs ")
    assert found.backward.obstacle == found.forward.obstacle
