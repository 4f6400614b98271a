"""transformers' `Conv1D`, the linear layer of GPT-2, which holds its weight transposed."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fused_ops.patching._fusing.probes import PROBE_ERRORS, agree, probe
from fused_ops.patching._tracing.guards import is_plain
from fused_ops.patching._tracing.steps import Form, Step
from fused_ops.patching._tracing.trace import Trace


@functools.cache
def _is_linear(cls: Any, code: Any) -> bool:
    """Tries its forward by value. The `code` of that is only part of the cache's key."""
    x, weight, bias = probe(2, 3, 5, seed=0), probe(5, 7, seed=1), probe(7, seed=2)
    try:
        with torch.device("meta"):
            layer = cls(7, 5)
        layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
        return agree(layer.forward(x), F.linear(x, weight.t(), bias))
    except PROBE_ERRORS:
        return False


def is_conv1d(module: Any) -> bool:
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def child(trace: Trace, step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cls: Any = type(step.example)
    if kwargs or len(args) != 1 or not is_conv1d(step.example):
        return None
    if not _is_linear(cls, getattr(cls.forward, "__code__", None)):
        return None
    trace.check(is_plain, step, cls, cls.forward)
    trace.check_code(cls.forward)
    outer, trace.callers = trace.callers, (*trace.callers, step)
    weight, bias = (trace.add("read", Form.ATTRIBUTE, name, step) for name in ("weight", "bias"))
    transposed = trace.add("transpose", Form.METHOD, "t", weight)
    result = trace.add("linear", Form.FUNCTION, F.linear, args[0], transposed, bias)
    trace.callers = outer
    return result
