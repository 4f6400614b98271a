"""Compiles csrc/ into one library against LibTorch's stable ABI. See docs/install.md."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

KINDS = ("local", "native", "release", "asan")

# For when no GPU is visible and TORCH_CUDA_ARCH_LIST is unset. It covers Turing and later cards.
PORTABLE_ARCHITECTURES = "7.5;8.0;9.0+PTX"

COMMON_FLAGS = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
# Never -ffast-math or --use_fast_math: they break the accuracy bound and the handling of NaN.
CXX_FLAGS = [
    *COMMON_FLAGS,
    *["-O3", "-g0", "-Wall", "-fvisibility=hidden"],
    *["-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast"],
]
# nvcc's -O is for the host code alone. That only launches kernels, and compiles twice as fast at 1.
NVCC_FLAGS = [*COMMON_FLAGS, "-O1", "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]
ASAN_FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CPU_ONLY_HINT = "or set FUSED_OPS_CUDA=0 to build the CPU kernels alone"
# Such a Python neither builds nor installs a wheel that is tagged for the limited API.
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: tuple[int, int]


def find_cuda_home() -> Path | None:
    """PyTorch's own guess is wrong for a wrapped nvcc, and absent on its CPU builds."""
    if chosen := os.environ.get("CUDA_HOME"):
        if not Path(chosen, "bin", "nvcc").exists():
            sys.exit(
                f"fused_ops: CUDA_HOME is {chosen}, which has no bin/nvcc. "
                f"Correct it, {CPU_ONLY_HINT}."
            )
        return Path(chosen)
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return None
    plan = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True).stderr
    own_folder = re.search(r"_HERE_=(.+)", plan)
    return Path(own_folder[1]).parent if own_folder else Path(nvcc).resolve().parents[1]


def find_toolkit() -> Toolkit | None:
    home = None if os.environ.get("FUSED_OPS_CUDA") == "0" else find_cuda_home()
    if home is None:
        return None
    banner = subprocess.check_output([home / "bin" / "nvcc", "--version"], text=True)
    major, minor = map(int, re.findall(r"release (\d+)\.(\d+)", banner)[0])
    if (major, minor) < (12, 6):
        sys.exit(
            f"fused_ops needs CUDA 12.6 or later, but {home} has {major}.{minor}. "
            f"Set CUDA_HOME to a newer toolkit, {CPU_ONLY_HINT}."
        )
    return Toolkit(home, (major, minor))


def release_flags(toolkit: Toolkit) -> list[str]:
    """Cards that take the same paths through the source share its PTX, which is compiled once.

    Ada (8.9) runs the code for 8.6, as it does in PyTorch's own wheels.
    """
    blackwell = ["sm_100", "sm_120"] if toolkit.version >= (12, 8) else []
    targets = {
        "compute_75": ["sm_75"],
        "compute_80": ["sm_80", "sm_86"],
        "compute_90a": ["sm_90a"],
        "compute_90": [*blackwell, "compute_90"],
    }
    flags = [f"-gencode=arch={ptx},code={code}" for ptx in targets for code in targets[ptx]]
    flags.append("-Xptxas=--warn-on-spills")
    if toolkit.version >= (13, 0):  # Older ones spill a word or two in the Hopper backward.
        flags.append("-Xptxas=--warning-as-error")
    return flags


def local_flags() -> list[str]:
    """PyTorch's, but Hopper's machine code is sm_90a. Its PTX stays plain, for later cards."""
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and torch.cuda.device_count() == 0:
        os.environ["TORCH_CUDA_ARCH_LIST"] = PORTABLE_ARCHITECTURES
    flags = cpp_extension._get_cuda_arch_flags()
    if any(re.search(r"compute_[1-6]\d,", flag) for flag in flags):
        sys.exit(
            "fused_ops: the CUDA kernels need Volta (7.0) or later. "
            f"Name only such GPUs in TORCH_CUDA_ARCH_LIST, {CPU_ONLY_HINT}."
        )
    return sorted({re.sub("compute_90,code=sm_90$", "compute_90a,code=sm_90a", f) for f in flags})


def wants_cuda(kind: str) -> bool:
    """A native build is for this machine alone. A local one may go into an image, for any GPU."""
    if kind == "native":
        return torch.cuda.device_count() > 0 or bool(os.environ.get("TORCH_CUDA_ARCH_LIST"))
    return kind != "asan"


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").rglob(pattern))


def make_extension(kind: str, toolkit: Toolkit | None) -> Extension:
    asan = ASAN_FLAGS if kind == "asan" else []
    options = {
        "name": "fused_ops._C",
        "include_dirs": [str(Path("csrc").resolve())],
        "extra_compile_args": {"cxx": [*CXX_FLAGS, *asan]},
        "extra_link_args": ["-Wl,--exclude-libs,ALL", *(asan or ["-s"])],
        "py_limited_api": True,
    }
    extension: Extension
    if toolkit is None:
        print("fused_ops: building the CPU kernels only.", file=sys.stderr)
        extension = cpp_extension.CppExtension(sources=sources("*.cpp"), **options)
        extension.libraries = ["torch_cpu", "dl"]
        return extension

    cpp_extension.CUDA_HOME = str(toolkit.home)
    # The library brings its own CUDA runtime, so torch's version of CUDA does not matter.
    cpp_extension._check_cuda_version = lambda *_: None
    extension = cpp_extension.CUDAExtension(
        sources=sources("*.cpp", "*.cu"), define_macros=[("FUSED_OPS_WITH_CUDA", None)], **options
    )
    flags = release_flags(toolkit) if kind == "release" else local_flags()
    targets = " ".join(flag.split(",code=")[1] for flag in flags if ",code=" in flag)
    print(f"fused_ops: building the CPU kernels, and CUDA ones for {targets}.", file=sys.stderr)
    flags.append('-DFUSED_OPS_CUDA_BUILD="CUDA {}.{} for {}"'.format(*toolkit.version, targets))
    extension.extra_compile_args["nvcc"] = [*NVCC_FLAGS, *flags]
    # Without libtorch_cuda and a shared CUDA runtime, the library loads beside any PyTorch build.
    extension.libraries = ["torch_cpu", "cudart_static", "dl", "rt", "pthread"]
    extension.library_dirs += map(str, toolkit.home.glob("targets/*/lib"))  # As conda lays it out.
    return extension


def main() -> None:
    if torch.__version__ < "2.11" and not torch.__version__.startswith("2.11"):
        sys.exit(
            f"fused_ops needs torch 2.11 or later, but found {torch.__version__}. "
            "Run: pip install --upgrade torch"
        )
    kind = os.environ.get("FUSED_OPS_BUILD", "local")
    if kind not in KINDS:
        sys.exit(f"fused_ops: FUSED_OPS_BUILD must be one of {', '.join(KINDS)}, but got {kind!r}.")
    toolkit = find_toolkit() if wants_cuda(kind) else None
    tag = ""
    if kind == "release":
        if toolkit is None:
            sys.exit("fused_ops: a release needs nvcc. Put it on the PATH, or set CUDA_HOME.")
        tag = f"+cu{toolkit.version[0]}"
    os.environ["SETUPTOOLS_EXT_SUFFIX"] = ".abi3.so"  # On free-threaded Python too.
    setup(
        ext_modules=[make_extension(kind, toolkit)],
        cmdclass={"build_ext": cpp_extension.BuildExtension},
        options={
            "build": {"build_base": f"build/{kind}{tag}"},
            # Always ask ninja: unlike setuptools, it notices changed headers and flags.
            "build_ext": {"force": True},
            "bdist_wheel": {"py_limited_api": False if IS_FREE_THREADED else "cp310"},
            "egg_info": {"tag_build": tag},
        },
    )


if __name__ == "__main__":
    main()
