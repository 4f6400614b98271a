"""Decides at each call whether a gated operator takes the tensors. torch.compile traces this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch import autocast
from fused_ops._dispatch.formulas import halves
from fused_ops._dispatch.operator import Call
from fused_ops._dispatch.registration import quick_overload
from fused_ops._runtime.torch_private import is_any_autocast_enabled
from fused_ops.linear._layers import are_plain_layers, is_for_inductor
from fused_ops.patching._fusing.formula import formula_of
from fused_ops.patching._fusing.match import Fused, Plan
from fused_ops.patching._fusing.probes import is_floating, layout_of, saved_tensors
from fused_ops.patching._tracing.steps import WIDENED

_gated_mlp = quick_overload("gated_mlp")


def is_outside_autocast(tensor: Tensor) -> bool:
    return not (is_any_autocast_enabled() and autocast.is_enabled(tensor.device.type))


def _has_order(tensor: Tensor) -> bool:
    """Eager lays out its result in another way if an input repeats elements."""
    if tensor.is_contiguous():
        return True
    steps = layout_of(tensor)
    return all(step not in (0, *steps[:index]) for index, step in enumerate(steps))


def _are_halves(size: int, sizes: Sequence[Any]) -> bool:
    if not sizes:
        return size % 2 == 0
    return all(isinstance(half, int | torch.SymInt) and 2 * half == size for half in sizes)


def _can_gate(gate: Any, value: Any) -> bool:
    """Inductor fuses a gate alone with its neighbours, such as an adapter's sum."""
    if not is_floating(gate) or not is_floating(value) or is_for_inductor(gate):
        return False
    if gate.dtype != value.dtype or gate.device != value.device or gate.shape != value.shape:
        return False
    if gate.is_contiguous() and value.is_contiguous():
        return True
    orders = [[a < b for a in steps for b in steps] for steps in map(layout_of, (gate, value))]
    return orders[0] == orders[1] and _has_order(gate) and _has_order(value)


def _can_halve(packed: Any, dim: int, *sizes: Any) -> bool:
    if not is_floating(packed) or is_for_inductor(packed):
        return False
    has_dim = -packed.dim() <= dim < packed.dim()
    return has_dim and _are_halves(packed.shape[dim], sizes) and _has_order(packed)


def _can_project(x: Any, *parameters: Any) -> bool:
    """The parameters are the layers' weights, the gate's and the value's first, then the biases."""
    count = len(parameters) // 2
    are_plain = is_floating(x) and are_plain_layers(parameters[:count], parameters[count:])
    return are_plain and parameters[0].shape == parameters[1].shape


def _can_project_packed(x: Any, weight: Any, bias: Any, *sizes: Any) -> bool:
    are_plain = is_floating(x) and are_plain_layers([weight], [bias])
    return are_plain and _are_halves(weight.shape[0], sizes)


def _can_train_packed(x: Any, out_weight: Any, out_bias: Any, layer: Any, *others: Any) -> bool:
    is_plain = layer.training and are_plain_layers([out_weight], [out_bias])
    return is_plain and _can_project_packed(x, *others)


def _packed_mlp(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Any:
    activation, gate, out_weight, out_bias, _ = others
    if is_any_autocast_enabled() and not torch.compiler.is_compiling():
        # Autocast keeps the cast of a whole weight for later calls, but not that of a half.
        weight, bias = autocast.narrowed((weight, bias), x.device.type)
    biases = (None, None) if bias is None else halves(bias, 0, gate)
    return _gated_mlp(x, *halves(weight, 0, gate), out_weight, activation, *biases, out_bias)


# Each operator's test, the positions of the arguments that it gets, and the call.
_OPERATORS: dict[str, tuple[Callable[..., bool], Sequence[int], Call]] = {
    "act_mul": (_can_gate, (0, 1), quick_overload("act_mul")),
    "glu": (_can_halve, (0, 2), quick_overload("glu")),
    "linear_act_mul": (_can_project, range(5), quick_overload("linear_act_mul")),
    "linear_glu": (_can_project_packed, range(3), quick_overload("linear_glu")),
    "gated_mlp": (_can_project, (0, 1, 2, 3, 5, 6, 7), _gated_mlp),
    "packed_mlp": (_can_train_packed, (0, 5, 6, 7, 1, 2), _packed_mlp),
}


def planner(fused: Fused) -> Plan:
    match = fused.match
    test, positions, call = _OPERATORS[match.operator]
    if match.operator in ("act_mul", "glu"):
        count = 2 if match.operator == "act_mul" else 1
        exposed = [step in fused.exposed for step in match.arguments[:count]]
        call = _saving_copies(call, exposed, _saves_inputs(fused))
    else:
        call = saving_as_linear_does(call)
    autocast_may_widen = any(step.operation in WIDENED for step in fused.steps)

    def choose(first: Any, *others: Any) -> Call | None:
        is_taken = test(first, *others) and (not autocast_may_widen or is_outside_autocast(first))
        return call if is_taken else None

    return Plan(choose, [*(match.arguments[i] for i in positions), *match.sizes], match.arguments)


def _saves_inputs(fused: Fused) -> bool:
    """Whether the original steps keep gate and value themselves, if both need gradients."""
    while inner := [node for node in fused.fallback if isinstance(node, Fused)]:
        fused = inner[0]
    inputs = [torch.ones(1, device="cpu", requires_grad=True) for _ in range(2)]
    with saved_tensors() as saved:
        formula_of(fused.match.arguments[:2], fused.result).function(*inputs)
    return all(any(tensor is each for each in saved) for tensor in inputs)


def _saving_copies(call: Call, exposed: Sequence[bool], eager_saves: bool) -> Call:
    """The operator saves its inputs. Where the original does not, the model may overwrite them."""

    def run(*args: Any) -> Any:
        needs = [tensor.requires_grad for tensor in args[: len(exposed)]]
        if is_grad_enabled() and any(needs) and not (eager_saves and all(needs)):
            copies = [args[i].clone() if flag else args[i] for i, flag in enumerate(exposed)]
            return call(*copies, *args[len(exposed) :])
        return call(*args)

    return run if any(exposed) else call


def saving_as_linear_does(call: Call) -> Call:
    """`F.linear` may save a copy of a strided input, and then the model may overwrite it."""

    def run(x: Tensor, *others: Any) -> Any:
        is_copied = not x.is_contiguous() and x.dim() > 2 and is_grad_enabled()
        return call(x.contiguous() if is_copied else x, *others)

    return run
