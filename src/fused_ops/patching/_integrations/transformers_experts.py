"""Experts that go through transformers' experts interface, whatever their class.

That interface's own functions compute two layers around the class's `_apply_gate`. So the gate is
traced like any other, and the rest is tried out on small weights.
"""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._dispatch.registration import quick_overload
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.decisions import decider
from fused_ops._runtime.overrides import is_overridden
from fused_ops.experts._formula import Experts, mixture
from fused_ops.experts._waiting import waits_at_a_cost
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.probes import PROBE_ERRORS, is_floating
from fused_ops.patching._rewriting.findings import NOTHING_FOUND, Findings
from fused_ops.patching._rules import fuse
from fused_ops.patching._rules.gate_plans import is_outside_autocast
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.names import Names
from fused_ops.patching._syntax.source import parameters_of, tree_of
from fused_ops.patching._tracing.calls import Calls, Integrations
from fused_ops.patching._tracing.interpreter import RESULT
from fused_ops.patching._tracing.trace import Trace
from fused_ops.patching._tracing.tracer import Tracer

_WEIGHTS, _BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_MODES = "auto", "grouped_mm", "batched_mm"
_OPTIONS = (
    *("config", "_experts_implementation_internal"),
    *("has_bias", "is_transposed", "has_post_expert_norm"),
)

GateOptions = tuple[str, str, float | None, float]
"""The activation, the gate's part, the limit and the offset."""


def check_that_gate_runs(module: nn.Module, base: Any, findings: Findings) -> None:
    """transformers gives all experts an `_apply_gate`, even those that never call it."""
    findings.options.update(_OPTIONS)
    if not getattr(module, "has_gate", True):
        raise UnsupportedError("its experts have no gate")
    mode = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if mode == "eager" and "_apply_gate" not in inspect.unwrap(base.forward).__code__.co_names:
        raise UnsupportedError('the "eager" experts mode has its gate inside a loop over data')


def rewrite(original: FunctionType, findings: Findings, module: Any, base: Any) -> Any:
    """A `forward` to run in place of the original."""
    findings.options.update(_OPTIONS)
    interface, functions = _implementations(module, original)
    held = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if not {*_WEIGHTS} <= held <= {*_WEIGHTS, *_BIASES}:
        raise UnsupportedError("its experts hold more than two weights and their biases")
    options, has_that_gate = _traced_gate(module, base, findings)
    if not all(_computes_mixture(each, module, base, options) for each in functions):
        raise UnsupportedError("its experts do more than two layers and a gate")

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_fused = len(args) == 3 and not kwargs and not is_overridden() and has_that_gate(self)
        is_fused = is_fused and _goes_to(self, interface, functions)
        if found := decider(self)(is_fused and _operands(self, *args)):
            return _run(args[0], args[1], args[2], found, options)
        return original(self, *args, **kwargs)

    findings.operators["experts"] = ["gated_experts"]
    if has_that_gate(module) and _parameters(module):
        findings.current["experts"] = ["gated_experts"]
    source = textwrap.dedent(inspect.getsource(forward))
    findings.sources.append(f"# In place of {base.__qualname__}.forward\n{source}")
    return forward


def _implementations(module: Any, forward: Any) -> tuple[Any, tuple[FunctionType, ...]]:
    """The interface that `forward` asks, and those of its functions that are transformers' own."""
    home, interface = forward.__globals__, None
    if home.get("__name__") == "transformers.integrations.moe":
        interface = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    if interface is None:
        raise UnsupportedError("its forward is not that of transformers' experts interface")
    found = (interface.get(mode) for mode in _MODES)
    functions = tuple(each for each in found if getattr(each, "__globals__", None) is home)
    if interface.get(mode := module.config._experts_implementation) not in functions:
        raise UnsupportedError(f'its experts run code of their own in the "{mode}" mode')
    return interface, functions


def _traced_gate(
    module: nn.Module, base: Any, findings: Findings
) -> tuple[GateOptions, Callable[..., bool]]:
    """Of an `_apply_gate` that does nothing but `glu`. The function says whether it still does."""
    method = inspect.getattr_static(base, "_apply_gate")
    receiver, packed = parameters_of(method.__code__)[:2]
    trace = Trace(method, Names(method), findings.options, dropping=None)
    variables = method.__code__.co_varnames
    tracer = Tracer(Calls(trace, Integrations(), ()), variables, {receiver: module})
    trace.guard(f"{trace.source(base)}._apply_gate is {trace.source(method)}")
    trace.guard(f"'_apply_gate' not in {receiver}.__dict__")
    trace.check_code(method)
    tracer.run(tree_of(method).body)
    result: Any = tracer.variables.get(RESULT)
    fuse(graph := Graph(trace.steps, [result], []), ["gate"], drops_logits=False)
    glu = graph.match_for(result, "glu")
    if glu and len(graph.nodes) == 1 and not glu.sizes:
        x, activation, dim, gate, limit, offset = glu.arguments
        if x is tracer.inputs[packed] and dim in (1, -1):
            return (activation, gate, limit, offset), trace.checker([receiver])
    raise UnsupportedError(NOTHING_FOUND["gate"])


def _computes_mixture(
    function: Callable[..., Tensor], module: nn.Module, base: type, options: GateOptions
) -> bool:
    """Tries the function on a copy of the module, with small weights and the gate's formula."""
    generator = torch.Generator("cpu").manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    twin: Any = object.__new__(base)
    shapes = (3, 8, 4), (3, 4, 4), (3, 8), (3, 4)
    small = dict(zip((*_WEIGHTS, *_BIASES), (random(*shape) for shape in shapes), strict=True))
    if getattr(module, "is_transposed", False):
        small |= {name: small[name].mT.contiguous() for name in _WEIGHTS}
    vars(twin).update(vars(module), num_experts=3, **{private.PARAMETERS: small})
    inputs = random(4, 4), torch.arange(8, device="cpu").view(4, 2) % 3, random(4, 2)
    try:
        weight, out_weight, bias, out_bias = _parameters(twin)
        experts = Experts(weight, out_weight, *options[:2], bias, out_bias, *options[2:])
        vars(twin)["_apply_gate"] = experts.product
        with torch.no_grad(), private.without_autocast():
            expected, actual = mixture(*inputs, experts), function(twin, *inputs)
        # The user may have allowed float32 products of less precision.
        return bool((actual - expected).norm() <= 0.02 * expected.norm())
    except PROBE_ERRORS:
        return False


# The functions below run at each call, and torch.compile traces them.

_gated_experts: Callable[..., Tensor] = quick_overload("gated_experts")


def _goes_to(module: Any, interface: Any, functions: tuple[FunctionType, ...]) -> bool:
    return interface.get_interface(module.config._experts_implementation, None) in functions


def _parameters(module: Any) -> list[Any]:
    """The parameters as the operator takes them, or nothing if one is quantised, sharded or
    adapted.
    """
    members = module.__dict__
    if not members.get("has_gate") or members.get("has_post_expert_norm"):
        return []
    names = (*_WEIGHTS, *_BIASES) if members.get("has_bias") else _WEIGHTS
    own = members[private.PARAMETERS]
    found: list[Any] = [None if name in members else own.get(name) for name in names]
    for tensor in found:
        if not is_floating(tensor) or tensor.dtype != found[0].dtype:
            return []
    weight, out_weight, *biases = found
    if weight.dim() != 3 or out_weight.dim() != 3 or weight.shape[0] != module.num_experts:
        return []
    weights = [weight.mT, out_weight.mT] if members.get("is_transposed") else [weight, out_weight]
    return [*weights, *(biases or (None, None))]


def _is_trained(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _operands(module: nn.Module, x: Any, index: Any, scores: Any) -> list[Any]:
    if private.tracing_state() or not (is_floating(x) and is_floating(scores)):
        return []
    if type(index) not in private.PLAIN_TENSORS or index.dtype not in (torch.int64, torch.int32):
        return []
    if x.dim() != 2 or index.dim() != 2 or index.shape != scores.shape or len(index) != len(x):
        return []
    # A selective checkpoint can keep a product's result only if PyTorch computes it.
    if not torch.compiler.is_dynamo_compiling() and private.is_recomputation_selective():
        return []
    found = _parameters(module)
    if not found or not x.device == index.device == scores.device == found[0].device:
        return []
    # transformers can do without the wait, by copying weights.
    is_trained = _is_trained(x, scores, *found)
    waits = x.is_cuda and waits_at_a_cost(index.numel(), found[0], found[1], found[2], is_trained)
    return [] if waits else found


def _run(
    x: Tensor, index: Tensor, scores: Tensor, found: Sequence[Any], gate: GateOptions
) -> Tensor:
    """transformers multiplies in the weights' dtype, whatever autocast says."""
    rest = index, scores, *found[:2], *gate[:2], *found[2:], *gate[2:]
    if x.dtype == found[0].dtype and is_outside_autocast(x):
        return _gated_experts(x, *rest)
    with torch.autocast(x.device.type, enabled=False):
        result = _gated_experts(x.to(found[0].dtype), *rest)
    return result.to(x.dtype)
