"""Tells whether patching a model is safe, and whether it pays."""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.profiler import record_function

from fused_ops._dispatch.checks import Checks, widened
from fused_ops._dispatch.observer import Observer
from fused_ops._runtime.overrides import is_overridden
from fused_ops.comparison._calls import Call, take_gradients
from fused_ops.comparison._copies import ReachesOriginalError, Shield, copy_sharing_weights
from fused_ops.comparison._result import Comparison, Cost, Difference
from fused_ops.patching import Fusion, PatchReport, patch, unpatch
from fused_ops.patching._graphs.replayer import replayer_of
from fused_ops.patching._install import install
from fused_ops.patching._report import explained
from fused_ops.patching._reporting import report_of
from fused_ops.patching._rewriting.module import Rewriter
from fused_ops.patching._tracing.guards import PATCH

__all__ = ["Comparison", "Cost", "Difference", "compare"]

_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 50, 3.0
_CALLS_BEFORE_REPLAY = 2


def compare(model: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `model(*args, **kwargs)` unpatched and patched, with a backward if it has one.

    It works on copies that share the weights. The model, its gradients, the arguments and the
    random generators stay as they are. Autocast and the grad mode are the caller's. A model that is
    patched already is measured with that patch. In place of the model, give `model.generate` to
    compare that.
    """
    method = "__call__"
    if isinstance(model, MethodType) and model.__name__ == "generate":
        model, method = model.__self__, "generate"
    if not isinstance(model, nn.Module):
        hint = "Of a pipeline, pass a part such as pipeline.unet"
        got = type(model).__name__
        Checks("compare").fail(f"model must be a torch.nn.Module, but got {got}. {hint}", TypeError)
    call = Call(model, method, args, kwargs)
    _check_that_copies_stand_alone(call, model)
    plain, fused = _copy(model), _copy(model)
    unpatch(plain)
    modules = dict(fused.named_modules())
    patches = {name: vars(each)[PATCH] for name, each in modules.items() if PATCH in vars(each)}
    report = report_of(modules, patches, {}) if patches else patch(fused)

    with_graphs = [modules[name] for name, each in patches.items() if each.options.graphs]
    for _ in range(_CALLS_BEFORE_REPLAY if with_graphs else 0):
        _results(call, fused)
    for module in with_graphs:
        replayer_of(module).outcomes.clear()
    expected, actual = _results(call, plain), _results(call, fused)
    if not expected[0]:
        Checks("compare").fail(
            "the model returned no tensor, in any tuple, list, dict or dataclass"
        )
    if not all(each.options.keep_logits for each in patches.values()):
        expected[0] = {path: each for path, each in expected[0].items() if path in actual[0]}
    outcomes = sum((replayer_of(module).outcomes for module in with_graphs), Counter[str]())
    has_backward = any(each is not None for each in (*expected[1].values(), *actual[1].values()))
    outputs, gradients = map(_largest_difference, actual, expected)
    del expected, actual

    with call.replayable():
        seconds = _time(call, plain, fused)
        for module in reversed(with_graphs):  # The profiler cannot see into a replay.
            install(module, Rewriter(), vars(module)[PATCH].options._replace(graphs=False))
        _label_calls(fused, report)
        observers = _observe(call, plain), _observe(call, fused)
    costs = [*map(Cost, seconds, (each.peak_bytes(call.device.type) for each in observers))]
    return Comparison(
        torch.cuda.get_device_name(call.device) if call.device.type == "cuda" else str(call.device),
        outputs,
        gradients if has_backward else None,
        unpatched=costs[0],
        patched=costs[1],
        operators=dict(Counter(observers[1].operators())),
        reasons=_reasons(report, observers[1], modules),
        graphs=dict(outcomes),
    )


def _copy(model: nn.Module) -> nn.Module:
    try:
        return copy_sharing_weights(model)
    except (AssertionError, RuntimeError, TypeError) as error:
        hint = "Compare it before wrapping it, as in FSDP"
        Checks("compare").fail(f"copy.deepcopy cannot copy the model ({error}). {hint}", TypeError)


def _check_that_copies_stand_alone(call: Call, model: nn.Module) -> None:
    twin, ((args, kwargs), _) = _copy(model), call.fresh_arguments()
    try:
        with call.replayable(), Shield(model, twin):
            getattr(twin, call.method)(*args, **kwargs)
    except ReachesOriginalError:
        cause = "a wrapper or a hook that refers to it, as through a global variable"
        message = f"a copy of the model would run the original, because of {cause}"
        Checks("compare").fail(f"{message}. Compare it before adding that", TypeError)


def _results(call: Call, model: nn.Module) -> list[dict[Any, Any]]:
    """Outputs and gradients, on the CPU, since the GPU may not have room for two sets."""
    arguments, leaves = call.fresh_arguments()
    with call.replayable():
        outputs = call.run(model, arguments)
    gradients = [*(leaf.grad for leaf in leaves), *take_gradients(model)]
    results = outputs.items(), enumerate(gradients)
    return [{key: _dense_on_cpu(tensor) for key, tensor in each} for each in results]


def _dense_on_cpu(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.is_meta:
        return None
    return (tensor.values() if tensor.is_nested else tensor).cpu().to_dense()


def _largest_difference(actual: Mapping[Any, Any], expected: Mapping[Any, Any]) -> Difference:
    if actual.keys() != expected.keys():
        return Difference(math.inf, 0)
    differences = (_difference(actual[key], expected[key]) for key in expected)
    return max(differences, key=lambda each: each.largest, default=Difference(0, 0))


def _difference(actual: Tensor | None, expected: Tensor | None) -> Difference:
    if actual is None or expected is None:
        return Difference(0 if actual is expected else math.inf, 0)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Difference(math.inf, 0)
    dtype = widened(expected.dtype)
    actual, expected = actual.to(dtype), expected.to(dtype)
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return Difference(0, 0)
    gaps = (actual - expected).abs().where(differs, 0).nan_to_num(math.inf, math.inf)
    return Difference(gaps.max().item(), expected.abs().nan_to_num(0, 0).max().item())


def _time(call: Call, *models: nn.Module) -> list[float]:
    """Times both models in turns and in both orders, since a card's speed drifts."""
    times: dict[nn.Module, list[float]] = {model: [] for model in models}
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and sum(map(sum, times.values())) > _ENOUGH_SECONDS:
            break
        for model in (*models, *reversed(models)):
            times[model].append(call.seconds(model))
    return [statistics.median(each) for each in times.values()]


def _label(name: str) -> str:
    return f"fused_ops.compare of {name!r}"


def _label_calls(model: nn.Module, report: PatchReport) -> None:
    """Shows the profiler when each patched module runs. A hook would keep it from being inlined."""

    def labelled(choose: Callable[[Any], Any], label: str) -> Callable[[Any], Any]:
        return lambda function: (chosen := choose(function)) and record_function(label)(chosen)

    for name in report.patched:
        if PATCH not in (members := vars(model.get_submodule(name))):
            continue  # One of PyTorch's own modules, which only its parent's patch fuses.
        methods = {n: labelled(each, _label(name)) for n, each in members[PATCH].methods.items()}
        members[PATCH] = dataclasses.replace(members[PATCH], methods=methods)


def _observe(call: Call, model: nn.Module) -> Observer:
    arguments, _ = call.fresh_arguments()
    with Observer() as observer:
        call.run(model, arguments)
    take_gradients(model)
    return observer


def _reasons(
    report: PatchReport, observer: Observer, modules: Mapping[str, nn.Module]
) -> dict[str, str]:
    lists = (n for n, each in modules.items() if isinstance(each, nn.ModuleList | nn.Sequential))
    inlinable = {*report.patched, *lists} - {""}

    def reason(fusion: Fusion) -> str | None:
        label = _label(fusion.module)
        if ran := ", ".join(dict.fromkeys(observer.operators(label))):
            is_smaller = fusion.kind == "gate" and fusion.operator != fusion.largest
            cause = "a child is no plain nn.Linear, or a dropout is on"
            return f"ran only {ran}, since {cause}" if is_smaller else None
        if not observer.has_entered(label):  # Its parent's patch may have inlined it.
            parent = fusion.module.rpartition(".")[0]
            while parent in inlinable and not observer.has_entered(_label(parent)):
                parent = parent.rpartition(".")[0]
            is_inlined = fusion.module and observer.operators(_label(parent))
            if fusion.kind == "loss" and observer.operators():
                return "not called: a wrapper around it computes the loss in its own way"
            return None if is_inlined else "not called"
        if is_overridden():
            return "ran their own code, since a global hook or a mode is active"
        if fusion.kind == "loss":
            return "computed no cross-entropy of their head's logits, as without labels"
        if fusion.operator is None:
            return "ran their own code, since a hook or an adapter is attached"
        return "ran their own code, since no operator takes or speeds up tensors such as theirs"

    skipped = dict(explained(report.refusals))
    return {f.module: why for f in report.fusions if (why := reason(f))} | skipped
