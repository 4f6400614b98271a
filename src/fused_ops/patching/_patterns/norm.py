"""RMS and layer norms over the last dimension, with their casts and parameters.

PyTorch's own modules stay. They are one call with a C++ backward, so a model that waits for
the host would lose more than our kernels gain.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from fused_ops import reference
from fused_ops._dispatch.checks import WIDEST_ROW
from fused_ops._dispatch.registration import quick_overload
from fused_ops._runtime.torch_private import any_requires_grad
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
from fused_ops.patching._tracing.guards import has_order, is_floating, remembered
from fused_ops.patching._tracing.helpers import code_of
from fused_ops.patching._tracing.program import ARITHMETIC, REDUCTIONS, Kind, Lookup, Step
from fused_ops.patching._tracing.rewriter import Replacement, Rewriter


class NormPattern(Pattern):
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


@dataclass(frozen=True, eq=False)
class _Norm:
    operator: str
    parameter_count: int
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
                plan = rewriter.test(_plan, norm, x, *parameters, *lenders, into=found)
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
        if computes(reference.layer_norm, 2, eps):
            found.append(("layer_norm", 0.0))
        if found:
            outcomes = Outcomes(formula, [(2, 3), *[(3,)] * count])
            return _Norm(found[0][0], count, eps, found[0][1], outcomes)
    return None


# At run time

_rms_norm, _layer_norm = quick_overload("rms_norm"), quick_overload("layer_norm")


@remembered
def _plan(norm: _Norm, x: Tensor, *others: Tensor) -> Outcome | None:
    """The others are the parameters, then the tensors that lend their dtypes."""
    if not (is_floating(x) and has_order(x) and x.dim() > 0 and x.shape[-1] <= WIDEST_ROW):
        return None
    vectors = others[: norm.parameter_count]
    are_vectors = all(is_floating(each) and each.shape == x.shape[-1:] for each in vectors)
    return norm.outcomes.of(x, *others) if are_vectors else None


def _run(norm: _Norm, outcome: Outcome, x: Tensor, weight: Any = None, bias: Any = None) -> Any:
    if is_grad_enabled() and any_requires_grad(x, weight, bias):
        # Where eager saves a copy, or nothing, the caller is free to write to the tensor.
        is_trained, saved = x.requires_grad, outcome.saved
        x = x if is_trained and saved[0] else x.clone()
        weight = weight if weight is None or (is_trained and saved[1]) else weight.clone()
        bias = bias if bias is None else bias.clone()
    if norm.operator == "rms_norm":
        dtype = None if outcome.dtype is x.dtype else outcome.dtype  # None costs the host less.
        return _rms_norm(x, weight, norm.eps, norm.offset, dtype)
    x = x.to(torch.promote_types(x.dtype, outcome.dtype))
    return _layer_norm(x, weight, bias, norm.eps).to(outcome.dtype)
