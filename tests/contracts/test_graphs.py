"""torch.compile, export and TorchScript."""

import io
import re

import pytest
import torch
from cases import capturable_dtype, have_rows, joined, over_cases, permuted_inputs
from helpers import Call, assert_same, needs_torchscript, result_and_grads
from torch.testing import assert_close

import fused_ops

pytestmark = pytest.mark.usefixtures("uncached")


def reloaded(module, save, load):
    file = io.BytesIO()
    save(module, file)
    file.seek(0)
    return load(file)


def assert_compiles_to_same(compiled, case, tensors):
    actual, expected = result_and_grads(compiled, tensors), result_and_grads(case, tensors)
    # Plain PyTorch sums these gradients and a mean's weights, and Inductor does in its own order.
    ours = 1 + len(set(case.tensors) - {"cos", "sin", "beta"}) * (case.suffix != "weighted")
    assert_same(actual[:ours], expected[:ours])
    assert_close(actual[ours:], expected[ours:])


def our_nodes(script):
    """A Python function's node starts with ^."""
    return re.findall(r"= (fused_ops::\w+|\^)", str(script.inlined_graph))


@pytest.mark.slow
@over_cases()
def test_opcheck(device, case):
    tensors = [t.requires_grad_() for t in permuted_inputs(case, device, 2, 1, 0)]
    outcomes = torch.library.opcheck(case.overload, case.arguments(*tensors))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.slow
@over_cases()
def test_compile_with_dynamic_shapes(device, case):
    compiled = torch.compile(Call(case), fullgraph=True, dynamic=True)
    for shape, stance in [((4, 6, 16), "default"), ((10, 3, 24), "fail_on_recompile")]:
        tensors = case.inputs(device, shape)
        with torch.compiler.set_stance(stance):
            assert_compiles_to_same(compiled, case, tensors)
    tensors = permuted_inputs(case, device, 2, 0, 1)
    assert_close(result_and_grads(compiled, tensors), result_and_grads(case, tensors))


@pytest.mark.slow
@over_cases()
def test_compile_with_rows_that_depend_on_data(device, case):
    def expert(chosen, *tensors):
        rows = chosen.nonzero()[:, 0]
        return case(*(t[:, rows] if has else t for t, has in zip(tensors, with_rows, strict=True)))

    arguments = [torch.arange(6, device=device) % 2, *case.inputs(device)]
    with_rows = have_rows(case, arguments[1:])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(expert, fullgraph=True, backend="aot_eager")
        assert_same(compiled(*arguments), expert(*arguments))


@pytest.mark.slow
@over_cases()
def test_compile_with_reduce_overhead(gpu, case):
    compiled = torch.compile(Call(case), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # Warm-up, recording, then replays.
        torch.compiler.cudagraph_mark_step_begin()
        tensors = case.inputs(gpu, dtype=capturable_dtype(case))
        assert_compiles_to_same(compiled, case, tensors)


@pytest.mark.slow
@over_cases()
def test_export(device, case):
    examples = tuple(case.inputs(device, requires_grad=True))
    shapes = (
        tuple({1: torch.export.Dim("rows")} if has else None for has in have_rows(case, examples)),
    )
    program = torch.export.export(Call(case), examples, dynamic_shapes=shapes)
    program = reloaded(program, torch.export.save, torch.export.load)
    for graph in (program.graph, program.run_decompositions().graph):
        targets = [str(node.target) for node in graph.nodes]
        assert [t for t in targets if "fused_ops" in t] == [f"fused_ops.{case.name}.{case.suffix}"]
    tensors = case.inputs(device, (4, 9, 16))
    assert_same(result_and_grads(program.module(), tensors), result_and_grads(case, tensors))


@needs_torchscript
@over_cases()
def test_script(device, case):
    script = torch.jit.script(getattr(fused_ops, case.name))
    loaded = reloaded(script, torch.jit.save, torch.jit.load)
    assert set(our_nodes(loaded)) == {f"fused_ops::{case.name}"}  # A branch for each overload.
    defaults = [argument.default_value for argument in script.schema.arguments]

    def call(*tensors):  # A saved function loses its defaults.
        arguments = case.arguments(*tensors)
        return joined(loaded(*arguments, *defaults[len(arguments) :]), case)

    for _ in range(3):  # The executor profiles, then optimises.
        tensors = case.inputs(device)
        assert_same(result_and_grads(call, tensors), result_and_grads(case, tensors))


@needs_torchscript
@over_cases()
def test_trace(device, case):
    script = torch.jit.trace(Call(case), case.inputs(device, requires_grad=True))
    script = reloaded(script, torch.jit.save, torch.jit.load)
    assert our_nodes(script) == [f"fused_ops::{case.name}"]
    tensors = case.inputs(device, (8, 6, 16))
    assert_same(result_and_grads(script, tensors), result_and_grads(case, tensors))
