"""The C++ programs in native/, which test the parts of csrc/ that know nothing of PyTorch."""

import ctypes.util
import os
import runpy
import subprocess

import pytest
import torch
from helpers import ROOT

pytestmark = pytest.mark.slow


def output_of(compiler, sources, folder):
    flags = ["-std=c++20", "-O1", f"-I{ROOT / 'csrc'}", "-o", folder / "program"]
    subprocess.run([*compiler, *sources, *flags], check=True)
    return subprocess.check_output([folder / "program"], text=True)


@pytest.mark.parametrize("program", ["plans.cpp", "linear_plans.cpp"])
def test_launch_plans(tmp_path, program):
    """The GPU's index arithmetic and choice of kernel, run on the CPU."""
    sanitizers = os.environ.get("FUSED_OPS_TEST_CXXFLAGS", "").split()  # From `make asan`.
    compiler = [os.environ.get("CXX", "c++"), *sanitizers]
    sources = [ROOT / "tests/native" / program, *(ROOT / "csrc/core").glob("*.cpp")]
    assert output_of(compiler, sources, tmp_path) == "ok\n"


def test_machine_that_cannot_run_the_build(tmp_path):
    toolkit = runpy.run_path(str(ROOT / "setup.py"))["find_toolkit"]()
    if toolkit is None:
        pytest.skip("needs nvcc")
    target = "75"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        target = "80" if major == 7 else target
        fix = f"Install fused_ops from source with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    elif ctypes.util.find_library("cuda"):
        pytest.skip("needs a GPU, or no driver at all")
    else:  # CUDA takes a missing driver for an old one.
        newer = "580 or later, or install the +cu12 wheel" if toolkit.version >= (13, 0) else "525"
        fix = f"Update the NVIDIA driver to {newer}"
    compiler = [toolkit.home / "bin/nvcc", f"-gencode=arch=compute_{target},code=sm_{target}"]
    sources = [ROOT / "tests/native/advice.cu", ROOT / "csrc/kernels/common/runtime.cu"]
    assert fix in output_of([*compiler, '-DFUSED_OPS_CUDA_BUILD="a test"'], sources, tmp_path)
