"""Jagged tensors work in the operators that act on the last dimension. Sparse ones are refused."""

import pytest
import torch
from cases import (
    CASES,
    EXPERTS_CASES,
    LINEAR_CASES,
    LORA,
    LOSS_CASES,
    UNGATED_CASES,
    joined,
    over_cases,
)
from helpers import assert_same, result_and_grads
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close

import fused_ops

ACROSS_ROWS = {
    "geglu_tanh_dim0",
    "gelu_sum",
    "gelu_sum_dims",
    "broadcast_mask",
    "broadcast_mask_dim",
    "group_norm",
    "causal_conv1d",
    "gated_delta_rule",
}
INDEXED_CASES = LOSS_CASES + EXPERTS_CASES
ROW_CASES = [case for case in CASES if case.id not in ACROSS_ROWS and case not in INDEXED_CASES]


@over_cases(ROW_CASES)
@pytest.mark.parametrize("shape", [(7, 16), (7, 3, 16)])
def test_is_like_its_rows(device, case, shape):
    def nested(*tensors):
        count = 1 if case in (*LINEAR_CASES, *UNGATED_CASES, LORA) else len(tensors)
        have = [t.shape == shape and index < count for index, t in enumerate(tensors)]
        pairs = zip(tensors, have, strict=True)
        return [nested_tensor_from_jagged(t, offsets) if has else t for t, has in pairs]

    def values(x, *others):
        result = case(x, *others)
        if result.dim() == 0:
            return result
        assert result.shape[:-1] == x.shape[:-1]  # Only the same offsets give the same size.
        return result.values()

    tensors, offsets = case.inputs(device, shape), torch.tensor([0, 3, 3, 7], device=device)
    actual = result_and_grads(lambda *leaves: values(*nested(*leaves)), tensors)
    assert_close(actual, result_and_grads(case, tensors))
    inputs = nested(*tensors)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast(device, torch.bfloat16)):
        with mode:
            assert_close(values(*inputs), case(*tensors))


@over_cases(INDEXED_CASES)
@pytest.mark.parametrize("shape", [(7, 16), (7, 3, 16)])
def test_with_jagged_targets_or_index(device, case, shape):
    def nested(*tensors):
        named = case.named_arguments(*tensors)
        for name in named.keys() & {case.tensors[0], "target", "index", "scores"}:
            named[name] = nested_tensor_from_jagged(named[name], offsets)
        result = joined(case.op(**named))
        return result.values() if result.is_nested else result

    tensors, offsets = case.inputs(device, shape), torch.tensor([0, 3, 3, 7], device=device)
    assert_close(result_and_grads(nested, tensors), result_and_grads(case, tensors))
    with torch.no_grad():
        assert_close(nested(*tensors), case(*tensors))


def jagged(device, *lengths, shape=(4, 6)):
    rows = [torch.randn(length, *shape, device=device) for length in lengths]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def test_transposed_broadcast_and_with_holes(device):
    x, scale = jagged(device, 2, 3), torch.randn(6, device=device)
    spans = torch.tensor([0, 1], device=device), torch.tensor([2, 1], device=device)
    holed = torch.nested.narrow(torch.randn(2, 3, 6, device=device), 1, *spans, torch.jagged)
    for each in (x, x.transpose(1, 2), holed):
        for function in (fused_ops.swiglu, lambda x: fused_ops.act_mul(scale, x, "relu")):
            assert_same(function(each).unbind(), tuple(map(function, each.unbind())))
    assert_same(
        fused_ops.gelu_sum(x.transpose(1, 2), 1).unbind(),
        tuple(fused_ops.gelu_sum(one, 1) for one in x.unbind()),
    )
    with pytest.raises(ValueError, match="welsch_loss: input is jagged"):
        fused_ops.welsch_loss(holed, scale)


def test_rotary_with_each_examples_positions(device):
    x = jagged(device, 2, 3)
    cos, sin = (
        nested_tensor_from_jagged(torch.randn(5, 1, 6, device=device), x.offsets()) for _ in "cs"
    )
    examples = zip(x.unbind(), cos.unbind(), sin.unbind(), strict=True)
    assert_same(
        fused_ops.rotary(x, cos, sin).unbind(), tuple(fused_ops.rotary(*e) for e in examples)
    )


def test_module(device):
    module, x = fused_ops.nn.GatedMLP(6, 8, "silu").to(device), jagged(device, 2, 3)
    assert_close(module(x).values(), module(x.values()))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_compiles(device, mode):
    module, x = fused_ops.nn.GEGLU(6, 8).to(device), jagged(device, 2, 3)
    with mode():
        result = torch.compile(module, fullgraph=True, backend="aot_eager")(x)
    assert_close(result.values(), module(x.values()))


def test_errors(device):
    x = jagged(device, 2, 2)
    across = "x is jagged, so it cannot work along dimension 0 or 1"
    for message, call in [
        (f"geglu: {across}", lambda: fused_ops.geglu(x, 1)),
        ("along dim 0.*A jagged tensor counts as one example", lambda: fused_ops.geglu(x, 0)),
        (f"gelu_sum: {across}", lambda: fused_ops.gelu_sum(x, 0)),
        (f"gelu_sum: {across}", lambda: fused_ops.gelu_sum(x, 1)),
        (f"broadcast_mask: {across}", lambda: fused_ops.broadcast_mask(x, x.values()[0] > 0)),
        ("activation must be one of", lambda: fused_ops.glu(x, "mish")),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for other in (jagged(device, 1, 3), x.values(), x.values()[:2, None, :1]):
        with pytest.raises(ValueError, match=r"act_mul: (value must have the offsets|.*jagged)"):
            fused_ops.act_mul(x, other, "relu")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("requires_grad", [False, True])
@over_cases()
def test_other_layouts_are_refused_by_name(device, case, requires_grad):
    tensors = case.inputs(device, (4, 16), requires_grad=requires_grad)
    options = dict(zip(case.schema.names, case.arguments(*tensors), strict=False))
    for index, name in enumerate(case.tensors):
        tensor = tensors[index]
        for odd in (tensor.to_sparse(), torch.nested.as_nested_tensor([tensor])):
            arguments = options | {name: odd}
            with pytest.raises(
                ValueError, match=f"fused_ops.{case.name}: {name} .*must have layout"
            ):
                case.op(**arguments)
