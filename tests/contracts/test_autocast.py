"""Autocast combined with graphs and transforms."""

import pytest
import torch
from cases import EXPERTS_CASES, LORA, LOSS_CASES, over_cases
from helpers import result_and_grads, traced
from torch.testing import assert_close


@pytest.mark.slow
@over_cases()
def test_same_in_every_mode(device, case):
    class Mixed(torch.nn.Module):
        def forward(self, *tensors):
            with torch.autocast(device, torch.bfloat16):
                return case(*tensors)

    module, tensors = Mixed(), case.inputs(device, dtype=torch.bfloat16)
    is_loss = case.name == "welsch_loss" or case in LOSS_CASES
    widens = is_loss or (case.name, device) == ("gelu_sum", "cuda")
    expected = result_and_grads(module, tensors)
    assert expected[0].dtype == (torch.float32 if widens else torch.bfloat16)

    traces = traced(module, tensors)
    exported = torch.export.export(module, tuple(tensors)).run_decompositions()
    assert all(f"fused_ops::{case.name}(" in str(trace.graph) for trace in traces)
    assert f"fused_ops.{case.name}." in str(exported.graph)
    for form in (
        *traces,
        exported.module(),
        torch.compile(module, fullgraph=True, backend="aot_eager"),
    ):
        assert_close(result_and_grads(form, tensors), expected)
    batched = [t[None] if t.dim() == 3 else t for t in tensors]
    in_dims = tuple(0 if t.dim() == 3 else None for t in tensors)
    assert_close(torch.vmap(module, in_dims)(*batched)[0], expected[0])
    # That runs the reference, which rounds at other points between the products that it adds up.
    adds_products = case in (*EXPERTS_CASES, LORA)
    slack = {"rtol": 0, "atol": 2**-6 * expected[0].abs().max()} if adds_products else {}
    assert_close(torch.func.vjp(module, *tensors)[0], expected[0], **slack)
