"""The patch of a layer with adapters, for the calls that its parent has not taken over."""

import functools
import inspect
import textwrap
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from fused_ops._runtime.decisions import decider
from fused_ops._runtime.overrides import runs_eagerly
from fused_ops.patching._integrations import peft_lora
from fused_ops.patching._rewriting.findings import Findings
from fused_ops.patching._rules import own_adapters
from fused_ops.patching._rules.adapter_plans import Shape, choose
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._tracing.adapters import Reader, reader_of
from fused_ops.patching._tracing.tracer import FAILURES


def reader_for(
    module: nn.Module, base: type, forward: FunctionType, findings: Findings
) -> Reader | None:
    """If the module is such a layer, but cannot be fused, the findings say why."""
    try:
        if peft_lora.is_lora_layer(base):
            reader = peft_lora.reader_for(module, base, forward)
        elif own_adapters.may_be_adapted(module) and not any(map(_is_adapted, module.modules())):
            reader = own_adapters.reader_for(module, forward, findings.options)
        else:
            return None
        if obstacle := reader.obstacle(module):
            raise UnsupportedError(obstacle)
    except (*FAILURES, RuntimeError) as error:
        is_explained = isinstance(error, UnsupportedError)
        findings.reasons["lora"] = str(error) if is_explained else "its code cannot be followed"
        return None
    return reader


def _is_adapted(module: nn.Module) -> bool:
    return bool(reader_of(module)) or peft_lora.is_lora_layer(type(module))


def fused_forward(original: FunctionType, reader: Reader, findings: Findings) -> FunctionType:
    obstacle, read, shape = reader.obstacle, reader.read, Shape()

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        decide = decider(self)
        if decide(runs_eagerly() and len(args) == 1 and not kwargs and not obstacle(self)):
            layer = read(self)
            if lora_linear := decide(choose(shape, args[0], layer)):
                return lora_linear(args[0], layer)
        return original(self, *args, **kwargs)

    findings.operators["lora"], findings.current["lora"] = ["lora_linear"], ["lora_linear"]
    findings.sources.append(f"# In place of {original.__qualname__}\n{_source(forward.__code__)}")
    return forward  # type: ignore[return-value]


@functools.cache
def _source(code: CodeType) -> str:
    return textwrap.dedent(inspect.getsource(code))
