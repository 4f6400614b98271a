"""Dependencies run one way. docs/architecture.md has the layers."""

import ast
import re

import pytest
from helpers import ROOT, SUPPORT, run_python

# From the bottom up. A file is in the layer that matches the longest start of its path.
PYTHON = [
    "_runtime",
    "_dispatch",
    "",  # The families.
    "reference",
    "nn",
    "patching/_graphs",
    "patching/_syntax",
    "patching/_tracing",
    "patching/_fusing",
    "patching/_integrations",
    "patching/_rules",
    "patching/_rewriting/findings",
    "patching/_integrations/transformers_experts",
    "patching/_rewriting",
    "patching",
    "comparison",
    "__",
]
# What each may include, besides its own files.
CPP = {
    "core": [],
    "math": ["core"],
    "api": ["core", "math"],
    "cpu/common": ["core", "math", "api"],
    "cpu": ["core", "math", "api", "cpu/common"],
    "kernels/common": ["core", "math", "api"],
    "kernels/hopper": ["core", "math", "api", "kernels/common"],
    "kernels": ["core", "math", "api", "kernels/common"],
    "shim": ["core", "api"],
    "ops/common": ["core", "math", "api", "shim"],
    "ops": ["core", "api", "shim", "ops/common"],
    "bindings": ["core", "api", "shim"],
}


def layer_of(path, layers):
    return max((layer for layer in layers if str(path).startswith(layer)), key=len)


def test_python():
    package = ROOT / "src/fused_ops"
    upwards = []
    for file in package.rglob("*.py"):
        own = PYTHON.index(layer_of(file.relative_to(package), PYTHON))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fused_ops"):
                paths = ("/".join([*node.module.split(".")[1:], name.name]) for name in node.names)
                upwards += [(file, p) for p in paths if PYTHON.index(layer_of(p, PYTHON)) > own]
    assert not upwards


def test_cpp():
    forbidden = []
    for file in (ROOT / "csrc").rglob("*.*"):
        own, text = layer_of(file.relative_to(ROOT / "csrc"), CPP), file.read_text()
        included = {layer_of(path, CPP) for path in re.findall(r'#include "(.*)"', text)}
        forbidden += [(file, layer) for layer in included - {own, *CPP[own]}]
        assert own == "shim" or "#include <torch/" not in text
    assert not forbidden


@pytest.mark.slow
def test_a_description_is_all_that_an_operator_needs():
    """In a process of its own, since an operator cannot be taken away again."""
    assert run_python(SUPPORT / "two_results.py") == "ok\n"
