"""The installed package as a whole."""

import inspect
import os
import subprocess
import warnings

import pytest
import torch
from cases import CASES, over_cases
from helpers import ROOT, result_and_grads, run_python, significant_strides

import fused_ops
from fused_ops import _registration

SCHEMAS = [
    'geglu(Tensor x, int dim=-1, str approximate="none", str gate="second") -> Tensor',
    'swiglu(Tensor x, int dim=-1, str gate="second") -> Tensor',
    'glu(Tensor x, str activation, int dim=-1, str gate="second", float? limit=None, '
    "float offset=0.) -> Tensor",
    "act_mul(Tensor gate, Tensor value, str activation, float? limit=None, float offset=0.) "
    "-> Tensor",
    'welsch_loss(Tensor input, Tensor target, float beta=1., str reduction="mean") -> Tensor',
    'gelu_sum(Tensor x, int dim=0, bool keepdim=False, str approximate="none") -> Tensor',
    "broadcast_mask(Tensor x, Tensor mask, int src=0) -> Tensor",
    'linear_glu(Tensor x, Tensor weight, Tensor? bias, str activation, str gate="second") '
    "-> Tensor",
    "linear_act_mul(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor? gate_bias, "
    "Tensor? value_bias, str activation) -> Tensor",
    "gated_mlp(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, "
    "str activation, Tensor? gate_bias=None, Tensor? value_bias=None, Tensor? out_bias=None) "
    "-> Tensor",
    # A warm Inductor cache calls these by name after an upgrade.
    "_glu_backward(Tensor grad, Tensor x, str activation, int dim, str gate, float? limit, "
    "float offset) -> Tensor",
    "_act_mul_backward(Tensor grad, Tensor gate, Tensor value, str activation, float? limit, "
    "float offset, bool needs_gate, bool needs_value) -> (Tensor, Tensor)",
    "_welsch_loss_widened(Tensor input, Tensor target, float beta, str reduction) -> Tensor",
    "_welsch_loss_backward(Tensor grad, Tensor input, Tensor target, float beta, str reduction, "
    "bool needs_input, bool needs_target) -> (Tensor, Tensor)",
    "_gelu_sum_widened(Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
    "_gelu_sum_backward(Tensor grad, Tensor x, int dim, bool keepdim, str approximate) -> Tensor",
    "_broadcast_mask_backward(Tensor grad, Tensor mask, int src) -> Tensor",
    "_linear_glu_training(Tensor x, Tensor weight, Tensor? bias, str activation, str gate) "
    "-> (Tensor, Tensor)",
    "_linear_act_mul_training(Tensor x, Tensor gate_weight, Tensor value_weight, "
    "Tensor? gate_bias, Tensor? value_bias, str activation) -> (Tensor, Tensor, Tensor)",
    "_gated_mlp_training(Tensor x, Tensor gate_weight, Tensor value_weight, Tensor out_weight, "
    "str activation, Tensor? gate_bias, Tensor? value_bias, Tensor? out_bias) "
    "-> (Tensor, Tensor, Tensor)",
    "_gated_linear_backward(Tensor grad, Tensor? out_weight, Tensor gate, Tensor value, "
    "str activation, str packing, bool needs_product, bool needs_sums) -> (Tensor, Tensor, Tensor)",
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.split("(")[0])
def test_schema_is_unchanged(schema):
    op = getattr(torch.ops.fused_ops, schema.split("(")[0])
    assert str(op.default._schema) == f"fused_ops::{schema}"


@pytest.mark.parametrize("module", [fused_ops, fused_ops.reference])
@pytest.mark.parametrize("name", sorted({case.name for case in CASES}))
def test_function_matches_schema(module, name):
    arguments = getattr(torch.ops.fused_ops, name).default._schema.arguments
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    assert [(p.name, p.default) for p in parameters] == [
        (a.name, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in arguments
    ]


@over_cases()
def test_path_for_devices_without_kernels(device, case, monkeypatch):
    tensors = [tensor.double() for tensor in case.permuted_inputs(device, 2, 0, 1)]
    expected = result_and_grads(case, tensors)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_ops was built without CUDA")
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        result = case.op.default._op_dk(key, *case.arguments(*tensors))
    torch.testing.assert_close(result, expected[0])
    assert significant_strides(result) == significant_strides(expected[0])
    monkeypatch.setattr(_registration, "has_kernels", lambda tensor: False)
    torch.testing.assert_close(result_and_grads(case, tensors), expected)


@pytest.mark.slow
def test_import_has_no_side_effects():
    script = """
import sys, torch
before = set(sys.modules)
import fused_ops
heavy = {"torch.distributed.tensor"}
heavy |= {"sympy", "triton", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension"}
print(sorted(heavy & set(sys.modules) - before), torch.cuda.is_initialized())
print(sys.float_info.min / 2 > 0, flush=True)
import os
if os.fork() == 0:  # CUDA fails in a child if the parent has started it.
    x = torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")
    print(fused_ops.glu(x, "relu").item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python("-c", script).splitlines() == ["[] False", "True", "1.0"]


def test_library_needs_no_python_or_cuda_libraries():
    listing = subprocess.check_output(["readelf", "-d", fused_ops._library.PATH], text=True)
    needed = [line for line in listing.splitlines() if "NEEDED" in line]
    assert any("libtorch_cpu" in line for line in needed)
    assert not [line for line in needed if "cuda" in line or "python" in line or "c10" in line]


@pytest.mark.slow
def test_a_million_calls_leave_memory_flat(device):
    growth = run_python(ROOT / "tests" / "resident_growth.py", device)
    assert int(growth) < 2**20  # The smallest leak, in one call of every ten, would be 3 MiB.


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_older_cpus(capability):
    script = "import fused_ops; print(fused_ops.build_info())"
    assert "AVX-512" not in run_python("-c", script, ATEN_CPU_CAPABILITY=capability)
    selection = [
        "-q",
        "-p",
        "no:cacheprovider",
        "-k",
        "cpu and (every_gate or every_residual or nan)",
        ROOT / "tests",
    ]
    assert "passed" in run_python("-m", "pytest", *selection, ATEN_CPU_CAPABILITY=capability)


@pytest.mark.slow
@pytest.mark.parametrize("program", ["plans.cpp", "linear_plans.cpp"])
def test_launch_plans(tmp_path, program):
    """The GPU's index arithmetic and choice of kernel, run on the CPU."""
    sources = [ROOT / "tests/native" / program, *(ROOT / "csrc/core").glob("*.cpp")]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", f"-I{ROOT / 'csrc'}"]
    subprocess.run([*compiler, *sources, "-o", tmp_path / "plans"], check=True)
    assert subprocess.check_output([tmp_path / "plans"], text=True) == "ok\n"


@pytest.mark.slow
def test_demo():
    output = run_python("-m", "fused_ops")
    assert fused_ops.build_info() in output
    assert all(case.name in output for case in CASES)
