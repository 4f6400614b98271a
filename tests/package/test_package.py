"""The installed package as a whole."""

import subprocess
import warnings

import pytest
import torch
from cases import CASES, joined, over_cases, permuted_inputs
from helpers import ROOT, SUPPORT, result_and_grads, run_python, significant_strides

import fused_ops
from fused_ops._dispatch import recording
from fused_ops._runtime import library


@over_cases()
def test_path_for_devices_without_kernels(device, case, monkeypatch):
    tensors = [tensor.double() for tensor in permuted_inputs(case, device, 2, 0, 1)]
    expected = result_and_grads(case, tensors)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_ops was built without CUDA")
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        result = joined(case.overload._op_dk(key, *case.arguments(*tensors)), case)
    torch.testing.assert_close(result, expected[0])
    assert significant_strides(result) == significant_strides(expected[0])
    monkeypatch.setattr(recording, "has_kernels", lambda tensor: False)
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


@pytest.mark.slow
@pytest.mark.parametrize(("version", "loads"), [("2.10.0+cu128", False), ("2.11.0a0+git1", True)])
def test_old_torch_is_told_to_upgrade(version, loads):
    script = f"""
import torch
torch.__version__ = type(torch.__version__)({version!r})
try:
    import fused_ops
except ImportError as error:
    print(error)
"""
    message = f"needs torch 2.11 or later, but found {version}. Run: pip install --upgrade torch"
    assert run_python("-c", script) == ("" if loads else f"fused_ops {message}\n")


def test_library_needs_no_python_or_cuda_libraries():
    listing = subprocess.check_output(["readelf", "-d", library.PATH], text=True)
    needed = [line for line in listing.splitlines() if "NEEDED" in line]
    assert any("libtorch_cpu" in line for line in needed)
    assert not [line for line in needed if "cuda" in line or "python" in line or "c10" in line]


@pytest.mark.slow
def test_a_million_calls_leave_memory_flat(device):
    growth = run_python(SUPPORT / "resident_growth.py", device)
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
        *(
            ROOT / f"tests/operators/test_{name}.py"
            for name in ("gated", "welsch", "gelu_sum", "losses")
        ),
    ]
    assert "passed" in run_python("-m", "pytest", *selection, ATEN_CPU_CAPABILITY=capability)


@pytest.mark.slow
def test_demo():
    output = run_python("-m", "fused_ops")
    assert fused_ops.build_info() in output
    assert all(case.name in output for case in CASES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_fused"),
    [("_any_requires_grad", True), ("_FunctionBase", True), ("_len_torch_function_stack", False)],
)
def test_torch_without_a_private_name(name, is_fused):
    """It costs a fast path, or the fusions that it guards, but never the import or a result."""
    script = f"""
import torch
found = torch._C.{name}
del torch._C.{name}
import fused_ops
torch._C.{name} = found
from blocks import block, operators_in_same_call
import copy
patched = copy.deepcopy(original := block())
report = fused_ops.patch(patched)
print(sorted(operators_in_same_call(patched, original)), report.patched)
print({name!r} in str(report))
x = torch.randn(4, 6, dtype=torch.float64, requires_grad=True)
assert torch.autograd.gradcheck(fused_ops.geglu, x)
"""
    expected = ["['gated_mlp'] ['']", "False"] if is_fused else ["[] []", "True"]
    assert run_python("-c", script).splitlines() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", ["torch.compiler.config, fused_ops", "fused_ops, torch._inductor"]
)
def test_compiled_graphs_are_cached_for_one_release(order):
    script = f"import {order}; print(torch.compiler.config.cache_key_tag)"
    tag = run_python("-c", script, TORCH_COMPILE_CACHE_KEY_TAG="mine")
    assert tag == f"mine fused_ops {fused_ops.__version__}\n"
