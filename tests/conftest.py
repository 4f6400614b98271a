import gc
import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "passive"  # Spinning threads would starve the other workers.

import pytest
import torch
from helpers import at_every_size

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)  # Still threaded, but workers do not fight over every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # The imported libraries would slow every later collection down.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()  # Else earlier tests count towards the limit of recompilations.


@pytest.fixture(autouse=True)
def every_size_pays():
    with at_every_size():
        yield


@pytest.fixture
def poisoned():
    """New tensors start as NaN, so an element that a kernel skips shows."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def uncached():
    """A cached graph would hide a change to our fake kernels."""
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
