"""Linear layers with adapters, as a patched model reads them at each call.

Adapters are switched, merged and rescaled while a model runs. So a trace does not go into such a
layer. It has one step that reads the layer's present state, and one that stands for its call.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fused_ops._runtime.torch_private import runs_only_forward
from fused_ops.patching._tracing.guards import BASE, PATCH
from fused_ops.patching._tracing.steps import ADAPTED, Form, Step
from fused_ops.patching._tracing.trace import Trace

Original = Callable[[Tensor, Any, Any, Tensor, Tensor, Callable[[Tensor], Tensor]], Any]
"""A layer's own code, as a function of x, weight, bias, a, b and a dropout function."""


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    dropout: float
    """The probability of dropout, which is 0 while that is off."""


class Layer(NamedTuple):
    weight: Any
    """None if the base is no `nn.Linear`."""
    bias: Any
    adapters: Sequence[Adapter] = ()
    """The adapters that are active now."""
    module: Any = None
    base: Any = None
    """The child that can compute the base's result, if there is one."""
    original: Original | None = None


class Reader(NamedTuple):
    """Reads one kind of layer with adapters. Each function takes the module."""

    obstacle: Callable[[Any], str | None]
    """Why its call would do more than its `Layer` says."""
    read: Callable[[Any], Layer]
    has_linear_base: Callable[[Any], bool] = lambda module: True


def reader_of(module: nn.Module) -> Reader | None:
    return getattr(module.__dict__.get(PATCH), "reader", None)


def is_adapted(module: Any, cls: Any, reader: Reader) -> bool:
    """Whether its call has no effect but its result, and the drawing of its dropout masks."""
    return bool(
        type(module) is cls
        and runs_only_forward(module)
        and cls.__call__ is nn.Module.__call__
        and cls.forward is cls._fused_ops_methods["forward"]
        and (patch := module.__dict__.get(PATCH))
        and patch.reader is reader
        and patch.methods["forward"](getattr(cls, BASE).forward)
        and not reader.obstacle(module)
        and reader.has_linear_base(module)
    )


def call_layer(layer: Layer, x: Tensor) -> Any:
    return layer.module(x)


def step_for(trace: Trace, child: Step, x: Any) -> Step | None:
    """For the child's call, if it is such a layer."""
    module = child.example
    reader = reader_of(module)
    if not (reader and isinstance(x, Step) and is_adapted(module, type(module), reader)):
        return None
    trace.check(is_adapted, child, type(module), reader)
    layer = trace.add("load", Form.FUNCTION, reader.read, child)
    step = trace.add(ADAPTED, Form.FUNCTION, call_layer, layer, x)
    step.callers += (child,)
    return step
