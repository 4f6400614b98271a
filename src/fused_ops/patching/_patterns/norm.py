"""RMS and layer norms over the last dimension, with their casts and parameters."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn

from fused_ops import reference
from fused_ops._dispatch.checks import WIDEST_ROW, widened
from fused_ops._dispatch.registration import quick_overload
from fused_ops._runtime.decisions import decider
from fused_ops._runtime.overrides import is_overridden, stock
from fused_ops._runtime.torch_private import PARAMETERS, any_requires_grad, is_any_autocast_enabled
from fused_ops.patching._patterns.pattern import Findings, Pattern
from fused_ops.patching._tracing.formula import (
    PROBE_ERRORS,
    Formula,
    Outcome,
    Outcomes,
    agree,
    before_casts,
    cone,
    formula_of,
    is_cast,
    probe,
)
from fused_ops.patching._tracing.guards import has_order, is_floating, makes_no_graph
from fused_ops.patching._tracing.helpers import code_of
from fused_ops.patching._tracing.program import ARITHMETIC, REDUCTIONS, Kind, Lookup, Step
from fused_ops.patching._tracing.rewriter import Replacement, Rewriter
from fused_ops.patching._tracing.writer import Writer

IF_LARGE = " if large"
"""Ends the operator's name in the report, for PyTorch's own modules."""


class NormPattern(Pattern):
    def take_over(self, module: nn.Module, base: Any, writer: Writer) -> tuple[str, str] | None:
        if base.forward not in (_LAYER_NORM_FORWARD, _RMS_NORM_FORWARD):
            return None
        if not (torch.cuda.is_initialized() and all(p.is_cuda for p in module.parameters())):
            return None
        is_centred = base.forward is _LAYER_NORM_FORWARD
        x, inherited = "input" if is_centred else "x", f"{writer.source(base)}.forward"
        source = (
            f"def forward(self, {x}):\n"
            f"    if {writer.source(_is_large)}({x}):\n"
            f"        return {writer.source(_run_large)}(self, {x}, {inherited}, {is_centred})\n"
            f"    return {inherited}(self, {x})\n"
        )
        return source, ("layer_norm" if is_centred else "rms_norm") + IF_LARGE

    def rewrite(self, rewriter: Rewriter) -> Findings:
        findings = Findings()
        for block in rewriter.blocks():
            if not any(step.operation in REDUCTIONS for step in block):
                continue
            rewriter.sink_into_branch(block)  # T5 asks for its weight's dtype halfway.
            for step in reversed(list(block)):
                for norm, replacement in _replacements(rewriter, block, step):
                    if rewriter.replace_pure(block, replacement, [step]):
                        findings.add(Findings([norm.operator], [norm.operator]))
                        break
        if not findings.operators:
            findings.refusal = "it has no norm that fused_ops can compute"
        return findings

    def resembles(self, module: nn.Module) -> bool:
        names = code_of(type(module).forward).co_names
        is_named = "RMS" in type(module).__name__ or {"rsqrt", "mean"}.issubset(names)
        return is_named and not any(module.children())


# Recognition


class _Norm(NamedTuple):
    operator: str
    eps: float
    offset: float
    outcomes: Outcomes


def _is_understood(step: Step) -> bool:
    """Each is smooth, and treats every row and feature alike. So a few values tell all."""
    if step.operation in REDUCTIONS:
        named = dict(zip(("input", "dim"), step.args, strict=False)) | step.kwargs
        is_known = {"input", "dim", "keepdim", "keepdims", "unbiased", "correction"}.issuperset(
            named
        )
        return is_known and step.is_pure and named.get("dim") in (-1, [-1], (-1,))
    return is_cast(step) or (step.operation in ARITHMETIC and step.is_pure and not step.kwargs)


def _inputs(reduction: Step) -> list[Step]:
    """What may be `x`: that which a reduction squares or averages, and the same before casts."""
    reduced = reduction.operands()[0]
    if reduced.operation in ("pow", "square", "mul") and len(set(reduced.operands())) == 1:
        reduced = reduced.operands()[0]
    return before_casts(reduced)


def _replacements(
    rewriter: Rewriter, block: Sequence[Step], last: Step
) -> Iterator[tuple[_Norm, Replacement]]:
    """Each way to read the steps up to `last` as a norm, from the one that covers the most."""
    whole, _ = cone(block, last, _is_understood)
    reductions = [step for step in whole if step.operation in REDUCTIONS]
    # The input may itself come from a norm, and a layer norm has up to three reductions.
    for x in dict.fromkeys(x for each in reductions[-3:] for x in _inputs(each)):
        steps, inputs = cone(block, last, _is_understood, [x])
        others = [each for each in inputs if each is not x]
        if x not in inputs or len(others) > 2 or any(each.kind != Kind.READ for each in others):
            continue
        for parameters in itertools.permutations(others):
            formula, lenders = formula_of(steps, [x, *parameters])
            if norm := _identify(formula, len(parameters)):
                found = rewriter.writer.new_name()
                plan = rewriter.test(_plan, norm.outcomes, x, parameters, *lenders, into=found)
                call = rewriter.step(
                    _run, norm, Lookup(found, None), x, *parameters, name=last.name
                )
                yield norm, Replacement(steps, plan & rewriter.unchanged(steps), [call])


@functools.lru_cache(maxsize=1024)
def _identify(formula: Formula, count: int) -> _Norm | None:
    """By its values in float64, for rows of two widths, from far below any eps to far above."""
    scales = torch.logspace(-18, 6, 25, dtype=torch.float64, device="cpu")[:, None, None]
    samples = [
        [scales * probe(25, 2, width, seed=0), *(probe(width, seed=1 + i) for i in range(count))]
        for width in (5, 8)
    ]
    try:
        results = [formula.exactly(*sample) for sample in samples]
    except PROBE_ERRORS:
        return None

    def computes(function: Any, arity: int, *options: float) -> bool:
        padding = [None] * (arity - count)
        expected = (function(*sample, *padding, *options) for sample in samples)
        return count <= arity and all(map(agree, results, expected))

    numbers = [0.0, *(number for number in formula.numbers() if abs(number) < 1e30)]
    for eps in (number for number in numbers if number >= 0):
        found = [("rms_norm", o) for o in numbers if computes(reference.rms_norm, 1, eps, o)]
        found += [("layer_norm", 0.0)] * computes(reference.layer_norm, 2, eps)
        if found:
            outcomes = Outcomes(formula, [(2, 3), *[(3,)] * count])
            return _Norm(found[0][0], eps, found[0][1], outcomes)
    return None


# At run time

_rms_norm, _layer_norm = quick_overload("rms_norm"), quick_overload("layer_norm")


def _plan(outcomes: Outcomes, x: Any, parameters: Sequence[Any], *lenders: Any) -> Outcome | None:
    if not (makes_no_graph() and is_floating(x) and has_order(x)):
        return None
    shape = x.shape[-1:]
    for parameter in parameters:
        if not is_floating(parameter) or parameter.shape != shape:
            return None
    return outcomes.of(x, *parameters, *lenders) if shape and shape[0] <= WIDEST_ROW else None


def _run(norm: _Norm, outcome: Outcome, *tensors: Any) -> Any:
    if is_grad_enabled() and any_requires_grad(*tensors):
        # Where eager saves a copy, or nothing, the caller is free to write to the tensor.
        is_trained = tensors[0].requires_grad
        pairs = zip(tensors, outcome.saved, strict=False)
        tensors = tuple(
            each if is_saved and is_trained else each.clone() for each, is_saved in pairs
        )
    x, weight, bias, *_ = *tensors, None, None
    if norm.operator == "rms_norm":
        return _rms_norm(x, weight, norm.eps, norm.offset, outcome.dtype)
    x = x.to(torch.promote_types(x.dtype, outcome.dtype))
    return _layer_norm(x, weight, bias, norm.eps).to(outcome.dtype)


# PyTorch's own modules are one cheap call, which ours beats only where the GPU's time counts.

_LARGE = 2**23
_LAYER_NORM_FORWARD, _RMS_NORM_FORWARD = stock(nn.LayerNorm.forward), stock(nn.RMSNorm.forward)
_LAYER_NORM, _RMS_NORM = stock(F.layer_norm), stock(F.rms_norm)


def _is_large(x: Any) -> bool:
    return makes_no_graph() and type(x) is Tensor and x.is_cuda and x.numel() >= _LARGE


def _run_large(module: Any, x: Tensor, inherited: Any, is_centred: bool) -> Any:
    is_stock = inherited in (_LAYER_NORM_FORWARD, _RMS_NORM_FORWARD) and (
        F.layer_norm is _LAYER_NORM and F.rms_norm is _RMS_NORM
    )
    stored = vars(module)[PARAMETERS]
    parameters = [
        stored.get(name, "kept elsewhere") for name in ("weight", "bias")[: 1 + is_centred]
    ]
    eps = torch.finfo(widened(x.dtype)).eps if module.eps is None and not is_centred else module.eps
    is_plain = (
        is_stock
        and not is_overridden()
        and is_floating(x)
        and x.is_contiguous()
        and (x.dtype == torch.float32 or not is_any_autocast_enabled())
        and x.shape[-1:] == module.normalized_shape
        and x.shape[-1] <= WIDEST_ROW
        and type(eps) is float
        and 0 <= eps < 1
        and all(each is None or _is_vector_like(each, x) for each in parameters)
    )
    if not decider(module)(is_plain):
        return inherited(module, x)
    return (
        _layer_norm(x, *parameters, eps)
        if is_centred
        else _rms_norm(x, *parameters, eps, 0.0, None)
    )


def _is_vector_like(vector: Any, x: Tensor) -> bool:
    if not is_floating(vector):
        return False
    return (vector.shape, vector.dtype, vector.device) == (x.shape[-1:], x.dtype, x.device)
