"""Compiles csrc/ into one library against LibTorch's stable ABI. See docs/install.md."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

# For when no GPU is visible and TORCH_CUDA_ARCH_LIST is unset. It covers Turing and later cards.
PORTABLE_ARCHITECTURES = "7.5;8.0;9.0+PTX"

COMMON_FLAGS = ["-std=c++20", "-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# Never -ffast-math or --use_fast_math: they break the accuracy bound and the handling of NaN.
CXX_FLAGS = [
    *COMMON_FLAGS,
    *["-g0", "-Wall", "-fvisibility=hidden"],
    *["-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast"],
]
NVCC_FLAGS = [*COMMON_FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]


def find_cuda_home() -> Path | None:
    """PyTorch's own guess is wrong for a wrapped nvcc, and absent on its CPU builds."""
    if os.environ.get("FUSED_OPS_CUDA") == "0":
        return None
    if chosen := os.environ.get("CUDA_HOME"):
        if not Path(chosen, "bin", "nvcc").exists():
            sys.exit(
                f"fused_ops: CUDA_HOME is {chosen}, which has no bin/nvcc. Correct it, or set "
                "FUSED_OPS_CUDA=0 to build the CPU kernels alone."
            )
        return Path(chosen)
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return None
    plan = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True).stderr
    own_folder = re.search(r"_HERE_=(.+)", plan)
    return Path(own_folder[1]).parent if own_folder else Path(nvcc).resolve().parents[1]


def architecture_flags() -> list[str]:
    """PyTorch's, but Hopper's machine code is sm_90a. Its PTX stays plain, for later cards."""
    flags = cpp_extension._get_cuda_arch_flags()
    return sorted({re.sub("compute_90,code=sm_90$", "compute_90a,code=sm_90a", f) for f in flags})


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").rglob(pattern))


def make_extension() -> Extension:
    options = {
        "name": "fused_ops._C",
        "include_dirs": [str(Path("csrc").resolve())],
        "extra_compile_args": {"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
        "extra_link_args": ["-Wl,--exclude-libs,ALL", "-s"],
        "py_limited_api": True,
    }
    extension: Extension
    cuda_home = find_cuda_home()
    if cuda_home is None:
        print("fused_ops: no nvcc in use, so building the CPU kernels only.", file=sys.stderr)
        extension = cpp_extension.CppExtension(sources=sources("*.cpp"), **options)
        extension.libraries = ["torch_cpu", "dl"]
        return extension

    cpp_extension.CUDA_HOME = str(cuda_home)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and torch.cuda.device_count() == 0:
        os.environ["TORCH_CUDA_ARCH_LIST"] = PORTABLE_ARCHITECTURES
    extension = cpp_extension.CUDAExtension(
        sources=sources("*.cpp", "*.cu"), define_macros=[("FUSED_OPS_WITH_CUDA", None)], **options
    )
    extension.extra_compile_args["nvcc"] += architecture_flags()
    # Without libtorch_cuda and a shared CUDA runtime, the library loads beside any PyTorch build.
    extension.libraries = ["torch_cpu", "cudart_static", "dl", "rt", "pthread"]
    return extension


setup(
    ext_modules=[make_extension()],
    cmdclass={"build_ext": cpp_extension.BuildExtension},
    # Always ask ninja: unlike setuptools, it notices changed headers and flags.
    options={"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": {"force": True}},
)
