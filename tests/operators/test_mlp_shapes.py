"""linear_act and mlp, held to eager PyTorch's error on every path."""

from dataclasses import replace

import pytest
import torch
from cases import UNGATED_CASES, over_cases
from helpers import HALVES, over_dtypes, result_and_grads
from linear_helpers import (
    EAGER_ACTIVATIONS,
    FUSED_SHAPES,
    assert_within_bound,
    eager,
    paths,
    require_hopper,
    sized,
    squared_errors,
)
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("poisoned")
_, MLP = UNGATED_CASES


def by_columns(tensors):
    """As GPT-2 stores its weights."""
    return [tensors[0], *(t.T.contiguous().T if t.dim() == 2 else t for t in tensors[1:])]


def check(case, tensors):
    assert_within_bound(squared_errors(case, tensors), tensors[0].dtype)
    with torch.no_grad():  # This takes other kernels, which keep nothing.
        exact = eager(case, *(each.double() for each in tensors))
        ours, theirs = ((each - exact).norm() for each in (case(*tensors), eager(case, *tensors)))
        assert ours <= max(
            1.5 * theirs, max(torch.finfo(tensors[0].dtype).eps, 1e-12) * exact.norm()
        )


@over_cases(UNGATED_CASES)
@over_dtypes()
@pytest.mark.parametrize("shape", [(1, 8, 8), (5, 64, 72), (70, 33, 19), (130, 40, 264)], ids=str)
def test_shapes(device, case, dtype, shape):
    case, tensors = sized(case, shape, device, dtype)
    check(case, tensors)
    check(case, by_columns(tensors))


@over_cases(UNGATED_CASES)
@pytest.mark.parametrize("activation", EAGER_ACTIVATIONS)
def test_activations(device, case, activation):
    check(*sized(case, (130, 40, 136), device, torch.bfloat16, activation=activation))


@over_cases(UNGATED_CASES)
@pytest.mark.parametrize("shape", [(0, 8, 8), (3, 0, 8), (3, 8, 0)], ids=str)
def test_empty(device, case, shape):
    case, tensors = sized(case, shape, device, torch.float32)
    expected = result_and_grads(lambda *leaves: eager(case, *leaves), tensors)
    assert_close(result_and_grads(case, tensors), expected)


@over_dtypes(HALVES)
@pytest.mark.parametrize("tile", ["usual", "deep"])
@pytest.mark.parametrize("activation", EAGER_ACTIVATIONS)
def test_hopper(gpu, dtype, tile, activation):
    require_hopper()
    case, tensors = sized(MLP, FUSED_SHAPES[tile], gpu, dtype, activation=activation)
    for given in (tensors, by_columns(tensors)):
        assert paths(case, given).forward.fused
        assert paths(case, given).backward.fused
        check(case, given)
    check(replace(case, tensors=case.tensors[:3]), tensors[:3])


@pytest.mark.parametrize("trained", range(5))
def test_one_tensor_is_trained(device, trained):
    case, tensors = sized(MLP, (70, 16, 24), device, torch.float32)
    expected = result_and_grads(case, tensors)[1 + trained]

    def partly(leaf):
        return case(*tensors[:trained], leaf, *tensors[trained + 1 :])

    assert_close(result_and_grads(partly, [tensors[trained]])[1], expected)


def test_mlp_saves_one_hidden_tensor(device):
    case, tensors = sized(MLP, (70, 16, 24), device, torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case(*(each.requires_grad_() for each in tensors))
    assert [each.shape for each in saved].count((70, 24)) == 1
