"""Loads the compiled library, and says what is in it."""

import functools
import warnings
from pathlib import Path

import torch

PATH = Path(__file__).parent.with_name("_C.abi3.so")


def _load() -> None:
    if torch.__version__ < "2.11" and not torch.__version__.startswith("2.11"):
        raise ImportError(
            f"fused_ops needs torch 2.11 or later, but found {torch.__version__}. "
            "Run: pip install --upgrade torch"
        )
    if not PATH.exists():
        raise ImportError(
            f"fused_ops is not built: {PATH} is missing. "
            "In its source folder, run: pip install --no-build-isolation ."
        )
    try:
        torch.ops.load_library(str(PATH))
    except OSError as error:
        raise ImportError(
            f"fused_ops could not load {PATH}: {error.__cause__ or error}. Rebuild it on this "
            "machine, in its source folder: pip install --no-build-isolation ."
        ) from error


_load()

LIBRARY = torch.library.Library("fused_ops", "IMPL")
_CUDA_BUILD: str = torch.ops.fused_ops._cuda_build()
HAS_CUDA_KERNELS = bool(_CUDA_BUILD)


def build_info() -> str:
    """Which kernels this installation has, in one line."""
    cpu = f"CPU kernels ({torch.ops.fused_ops._cpu_build()})"
    if HAS_CUDA_KERNELS:
        return f"{cpu} and CUDA kernels ({_CUDA_BUILD})"
    return f"{cpu} only: it was built without CUDA"


def has_kernels(tensor: torch.Tensor) -> bool:
    return (tensor.is_cuda and HAS_CUDA_KERNELS) or tensor.is_cpu or tensor.is_meta


def warn_if_built_without(tensor: torch.Tensor) -> None:
    """Warns if this build has no kernels for the tensor's GPU."""
    if tensor.is_cuda:
        _warn_of_missing_cuda()


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(
        "fused_ops was built without CUDA, so GPU tensors take the slower plain PyTorch path. "
        "Reinstall it with nvcc on the PATH.",
        stacklevel=2,
    )
