"""The release build's flags and checks, and the guard against slower kernels."""

import importlib
import json
import runpy
import struct
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT

TO_HOPPER = ["sm_75", "sm_80", "sm_86", "sm_90a", "compute_90"]
BLACKWELL = ["sm_100", "sm_120"]


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / script, *arguments], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def setup():
    return runpy.run_path(str(ROOT / "setup.py"))


@pytest.mark.parametrize(
    ("version", "targets"),
    [((12, 6), TO_HOPPER), ((12, 8), TO_HOPPER + BLACKWELL), ((13, 0), TO_HOPPER + BLACKWELL)],
)
def test_release_flags_list_every_architecture(setup, version, targets):
    flags = setup["release_flags"](setup["Toolkit"](ROOT, version))
    assert {flag.split(",code=")[1] for flag in flags if "-gencode" in flag} == set(targets)
    assert ("-Xptxas=--warning-as-error" in flags) == (version >= (13, 0))


def test_without_a_gpu_only_the_native_build_leaves_cuda_out(setup, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert [*map(setup["wants_cuda"], ["native", "local", "release"])] == [False, True, True]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert setup["wants_cuda"]("native")


def test_card_before_volta_names_the_fix(setup, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1;9.0")
    with pytest.raises(SystemExit, match=r"need Volta .* FUSED_OPS_CUDA=0"):
        setup["local_flags"]()


def test_unusable_toolkit_names_the_fix(setup, tmp_path, monkeypatch):
    monkeypatch.delenv("FUSED_OPS_CUDA", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match=r"has no bin/nvcc\. Correct it"):
        setup["find_toolkit"]()
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho Cuda compilation tools, release 12.4, V12.4.131\n")
    nvcc.chmod(0o755)
    with pytest.raises(SystemExit, match=r"needs CUDA 12\.6 or later.* has 12\.4\. Set CUDA_HOME"):
        setup["find_toolkit"]()


def test_wheel_check_sees_what_is_missing(tmp_path):
    wheel = tmp_path / "fused_ops-1.0+cu13-cp310-abi3-linux_x86_64.whl"
    entry = struct.pack("<H2xIQ12xI32x", 2, 64, 0, 80)  # Empty machine code for sm_80.
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("fused_ops/py.typed", "")
        archive.writestr(
            "fused_ops/_C.abi3.so", struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 64) + entry
        )
    missing = "compute_90 sm_100 sm_120 sm_75 sm_86 sm_90a"
    message = f"{wheel.name}: it lacks LICENSE; it lacks code for {missing}\n"
    assert run("tools/check_wheel.py", wheel) == (1, message)


@pytest.mark.parametrize(
    ("card", "slowdown", "status", "words"),
    [
        ("NVIDIA H100 80GB HBM3", 1.02, 0, "none has regressed"),
        ("NVIDIA H100 80GB HBM3", 1.2, 1, "device[geglu 32768x1280 bfloat16] over compile"),
        ("Another card", 1, 1, "no saved results for Another card"),
    ],
)
def test_speed_guard(tmp_path, card, slowdown, status, words):
    saved = json.loads((ROOT / "bench/results/nvidia-h100-80gb-hbm3.json").read_text())
    name = "device[geglu 32768x1280 bfloat16]"
    ratios = {peer: ratio / slowdown for peer, ratio in saved["cases"][name]["ratios"].items()}
    measured = {
        "machine_info": {"fused_ops": saved["machine"] | {"card": card, "command": ""}},
        "benchmarks": [{"name": f"test_{name}", "extra_info": {"ratios": ratios}}],
    }
    (tmp_path / "run.json").write_text(json.dumps(measured))
    code, output = run("bench/regressions.py", tmp_path / "run.json")
    assert code == status
    assert words in output


def test_saving_figures_loses_none(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    results = importlib.import_module("results")
    monkeypatch.setattr(results, "FOLDER", tmp_path)

    def save(version, *cases):
        machine = {"card": "A card", "version": version}
        results.save(results.Results(machine, [], {case: {} for case in cases}))
        return set(results.load("A card").cases)

    save("1", "a")
    assert save("1", "b") == {"a", "b"}
    with pytest.raises(SystemExit, match="lack 1 cases"):
        save("2", "a")
    assert save("2", "a", "b", "c") == {"a", "b", "c"}
