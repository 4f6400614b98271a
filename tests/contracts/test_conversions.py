"""Decompositions, quantisation and ONNX."""

import io

import pytest
import torch
from blocks import run
from cases import CASES, have_rows, over_cases, permuted_inputs
from helpers import Call, CalledOperators, needs_torchscript, result_and_grads
from mlp_pairs import assert_near, module_pair, patched_pair
from torch.testing import assert_close

import fused_ops

pytestmark = pytest.mark.usefixtures("uncached")

(DELTA_RULE,) = (case for case in CASES if case.name == "gated_delta_rule")
OF_ANY_LENGTH = [case for case in CASES if case is not DELTA_RULE]


def decomposed(module, *inputs, **options):
    program = torch.export.export(module, inputs, **options)
    assert "fused_ops" in str(program.graph)
    program = program.run_decompositions(fused_ops.decompositions())
    assert "fused_ops" not in str(program.graph)
    torch.export.save(program, io.BytesIO())
    return program.module()


@pytest.mark.slow
@over_cases(OF_ANY_LENGTH)
def test_decompositions(device, case):
    tensors = case.inputs(device)
    shapes = (
        tuple({1: torch.export.Dim("rows")} if has else None for has in have_rows(case, tensors)),
    )
    module = decomposed(Call(case), *tensors, dynamic_shapes=shapes)
    tensors = case.inputs(device, (4, 9, 16))
    assert_near(result_and_grads(module, tensors), result_and_grads(case, tensors))
    tensors = permuted_inputs(case, device, 2, 0, 1)
    assert decomposed(Call(case), *tensors)(*tensors).stride() == case(*tensors).stride()


@pytest.mark.slow
def test_quantisation_after_decompositions(pair):
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    def quantised(module):
        quantizer = x86.X86InductorQuantizer()
        quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
        module = prepare_pt2e(module, quantizer)
        module(x)
        module = convert_pt2e(module)
        weights = [n for n in module.graph.nodes if "dequantize_per_channel" in str(n.target)]
        return len(weights), module(x)

    ours, plain, x = pair
    count, actual = quantised(decomposed(ours.eval(), x, strict=True))
    eager_count, expected = quantised(torch.export.export(plain.eval(), (x,), strict=True).module())
    assert count == eager_count > 0
    assert_close(actual, expected, rtol=0.05, atol=0.02)


@pytest.mark.slow
def test_decompositions_to_core_aten():
    (ours, plain), x = module_pair(), torch.randn(4, 8)
    table = {**torch.export.default_decompositions(), **fused_ops.decompositions()}
    program = torch.export.export(ours, (x,)).run_decompositions(table)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert all(torch.Tag.core in call.tags for call in calls)
    assert_near(program.module()(x), plain(x))


@pytest.mark.slow
@pytest.mark.parametrize("make", [patched_pair, module_pair])
def test_weights_quantised_in_place(make):
    quantization = pytest.importorskip("torchao.quantization")
    models, x = make(), torch.randn(4, 8)
    for model in models:
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    with torch.no_grad(), CalledOperators() as called:
        assert_near(*(model(x) for model in models))
    assert called.names == {"act_mul"}


over_exporters = pytest.mark.parametrize(
    "dynamo", [True, pytest.param(False, marks=needs_torchscript)], ids=["dynamo", "torchscript"]
)


def in_onnxruntime(module, examples, dynamo):
    """Dimension 1 of each input that has three is dynamic."""
    onnxruntime = pytest.importorskip("onnxruntime")
    names = [f"input{i}" for i in range(len(examples))]
    axes = {n: {1: "rows"} for n, x in zip(names, examples, strict=True) if x.dim() == 3}
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for name, example in zip(names, examples, strict=True):
            shapes[example] = dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC)
        shapes = shapes.dynamic_shapes(module, tuple(examples))
        program = torch.onnx.export(
            module.eval(), tuple(examples), input_names=names, dynamic_shapes=shapes, verbose=False
        )
        data = program.model_proto.SerializeToString()
    else:
        file = io.BytesIO()
        torch.onnx.export(
            module, tuple(examples), file, input_names=names, dynamic_axes=axes, dynamo=False
        )
        data = file.getvalue()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def call(*inputs):
        feed = {name: x.cpu().numpy() for name, x in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0]).to(inputs[0].device)

    return call


@pytest.mark.slow
@over_exporters
@over_cases(OF_ANY_LENGTH)
def test_onnx_of_a_call(device, case, dynamo):
    call = in_onnxruntime(Call(case), case.inputs(device), dynamo)
    tensors = case.inputs(device, (4, 9, 16))
    assert_near(call(*tensors), case(*tensors))


@pytest.mark.slow
@over_exporters
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_onnx_of_a_model(pair, dynamo, mode):
    ours, plain, x = pair
    with mode():
        call = in_onnxruntime(ours, [x], dynamo)
    assert_near(call(x[:, :5]), plain(x[:, :5]))
    with CalledOperators() as called:
        run(ours, x)
    assert called.names


@pytest.mark.slow
def test_onnx_of_an_exported_program(pair):
    pytest.importorskip("onnxruntime")
    ours, plain, x = pair
    program = torch.onnx.export(torch.export.export(ours.eval(), (x,)), verbose=False)
    assert_near(program(x.cpu())[0], plain(x).cpu())


@pytest.mark.slow
def test_the_delta_rule_is_exported_for_one_length(device):
    module, tensors = Call(DELTA_RULE), DELTA_RULE.inputs(device)
    actual = result_and_grads(decomposed(module, *tensors), tensors)
    assert_near(actual, result_and_grads(module, tensors))
    assert_near(in_onnxruntime(module, tensors, dynamo=False)(*tensors), module(*tensors))
    with pytest.raises(ValueError, match="needs a fixed length"):
        decomposed(module, *tensors, dynamic_shapes=(({1: torch.export.Dim("rows")},) * 5,))
    with pytest.raises(Exception, match="needs a fixed length"):
        in_onnxruntime(module, tensors, dynamo=True)
