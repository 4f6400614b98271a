import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from fused_ops import build_info, patch
from fused_ops._dispatch.observer import Observer
from fused_ops.patching._rules.sizes import SMALLEST_TRAINED

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has removed it from Python.
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs TorchScript")


class CalledOperators(Observer):
    @property
    def names(self):
        return set(self.operators())


def at_every_size():
    """Tests have tiny tensors, for which `patch` would leave some fusions out in training."""
    return mock.patch.dict(SMALLEST_TRAINED, cpu=0, cuda=0)


def runs_hopper_code():
    """A build without it runs the portable kernels on such a GPU."""
    return torch.cuda.get_device_capability() == (9, 0) and "sm_90a" in build_info()


def scripted(module):
    """This and traced() give a list, which is empty without TorchScript."""
    return [torch.jit.script(module)] if HAS_TORCHSCRIPT else []


def traced(module, inputs):
    return [torch.jit.trace(module, inputs)] if HAS_TORCHSCRIPT else []


def over_dtypes(dtypes=FLOATS):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda d: str(d).removeprefix("torch."))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def result_and_grads(function, tensors, grad=None):
    """The result, then each tensor's gradient. The default `grad` depends on the shape alone."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    if grad is None:
        ramp = torch.arange(result.numel(), device=result.device) % 7 - 2.5
        grad = ramp.view(result.shape).to(result.dtype)
    return [result.detach(), *torch.autograd.grad(result, leaves, grad)]


def captured(function):
    """A CUDA graph of the function, and the tensors that its replays fill."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


class Call(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, *tensors):
        return self.case(*tensors)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def significant_strides(x):
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def run_python(*arguments, **environment):
    """Runs a new interpreter that can import the tests, and returns what it printed."""
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_two_ranks(script, folder, *arguments):
    """The script gets its rank and the file in which the ranks meet, and ends by printing "ok"."""

    def run(rank):
        environment = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
        environment |= {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        return run_python(
            "-Xfaulthandler", script, rank, folder / "store", *arguments, **environment
        )

    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(run, rank) for rank in range(2)]
    for rank in ranks:
        print(rank.exception())  # One rank's failure takes the other down, so show both.
    assert all("ok" in rank.result().splitlines() for rank in ranks)


def twins(plain, device, dtype=torch.float32):
    """A patched copy and the model itself, whose parameters are first moved off their defaults."""
    for parameter in plain.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model = copy.deepcopy(plain.to(device, dtype))
    patch(model)
    return model, plain
