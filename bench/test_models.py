"""Whole models with and without fused_ops.patch: time from call to result, and peak memory."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial

import pytest
import torch
from conftest import Compare
from models import MODELS, Model
from timing import peak_bytes, wall_timer
from torch import Tensor, nn

import fused_ops


def infer(model: Model, module: nn.Module, *inputs: Tensor) -> None:
    with torch.no_grad():
        model.call(module, *inputs)


def train(model: Model, module: nn.Module, *inputs: Tensor) -> None:
    """Forward and backward. An optimiser would add the same to every contender."""
    model.call(module, *inputs).float().square().mean().backward()
    module.zero_grad()


@pytest.mark.skipif("not config.getoption('models')", reason="needs --models")
@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("step", [infer, train])
@pytest.mark.parametrize("build", MODELS)
def test_model(
    compare: Compare,
    build: Callable[[bool], Model],
    step: Callable[..., None],
    mode: str,
    request: pytest.FixtureRequest,
) -> None:
    on_gpu = torch.cuda.is_available()
    if mode == "compiled" and not on_gpu and not request.config.getoption("compile_cpu"):
        pytest.skip("needs a GPU, or --compile-cpu")
    with torch.device("cuda" if on_gpu else "cpu"):
        model = build(on_gpu)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    original = model.module.to(dtype).train(step is train)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in model.inputs]

    # All are copies, since Python reads a copy's attributes a little more slowly.
    modules = {name: copy.deepcopy(original) for name in ("ours", "unpatched")}
    assert fused_ops.patch(modules["ours"]).patched
    if on_gpu and model.liger_patch and importlib.util.find_spec("liger_kernel"):
        modules["liger"] = copy.deepcopy(original)
        model.liger_patch(modules["liger"])
    if mode == "compiled":
        torch.compiler.reset()
        for module in modules.values():
            module.compile(dynamic=False)

    steps = {name: partial(step, model, module) for name, module in modules.items()}
    compare(
        {name: wall_timer(run, inputs, calls=1, to_the_end=True) for name, run in steps.items()},
        {"unpatched": 0.97} if on_gpu else {},
        peaks={name: peak_bytes(run, inputs) for name, run in steps.items()},
        effort=8 if on_gpu else 1,  # Most steps wait for the host, whose speed wanders.
    )
