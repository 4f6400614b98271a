"""Saved models, run by a C++ program that has no Python in it."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import CASES
from helpers import ROOT, assert_same
from saved_models import SAVED
from torch.testing import assert_close

import fused_ops
from fused_ops._runtime import library

pytestmark = pytest.mark.slow


class EveryCase(torch.nn.Module):
    def forward(self, *calls):
        return [case(*tensors) for case, tensors in zip(CASES, calls, strict=True)]


def build_program(folder):
    """By the manual's own command."""
    command = re.search(
        r"^c\+\+ .*?-o run_model$", (ROOT / "docs/deployment.md").read_text(), re.M | re.S
    )
    (folder / "examples").symlink_to(ROOT / "examples")
    environment = {**os.environ, "TORCH": str(Path(torch.__file__).parent)}
    subprocess.run(command[0], shell=True, check=True, cwd=folder, env=environment)
    assert "libpython" not in subprocess.check_output(["ldd", folder / "run_model"], text=True)


def run_program(folder, model, inputs):
    files = folder / "inputs.pt", folder / f"{model.stem}-outputs.pt"
    torch.save(inputs, files[0])
    command = [folder / "run_model", library.PATH, model, *files]
    subprocess.run(command, check=True)
    again = subprocess.run(command, capture_output=True, text=True)
    assert (again.returncode, again.stderr) == (1, f"run_model: {files[1]} exists already\n")
    return torch.load(files[1], weights_only=False)


def test_scripted_model_and_aot_inductor_package(device, tmp_path):
    calls, package = tuple(case.inputs(device) for case in CASES), tmp_path / "cases.pt2"
    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(build_program, tmp_path)
        with torch.compiler.config.patch(force_disable_caches=True):
            program = torch.export.export(EveryCase(), calls)
            torch._inductor.aoti_compile_and_package(program, package_path=str(package))
        built.result()

    expected = EveryCase()(*calls)
    assert_same(torch._inductor.aoti_load_package(str(package))(*calls), expected)
    assert_same(run_program(tmp_path, package, [x for call in calls for x in call]), expected)

    release = SAVED / fused_ops.__version__
    x, result, _ = torch.load(release / "results.pt", map_location=device)
    assert_close(run_program(tmp_path, release / "scripted.pt", [x]), [result])
