"""Rotary embeddings: `x * cos + turn(x) * sin`, however the pairs are taken apart and joined."""

import enum
import functools
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from fused_ops import reference
from fused_ops._dispatch.checks import WIDEST_ROW
from fused_ops._dispatch.registration import quick_overload
from fused_ops.patching._patterns.pattern import Findings, Pattern
from fused_ops.patching._tracing.formula import (
    PROBE_ERRORS,
    Formula,
    Outcomes,
    agree,
    before_casts,
    cone,
    formula_of,
    is_cast,
    probe,
    value_operands,
)
from fused_ops.patching._tracing.guards import has_order, is_floating, remembered
from fused_ops.patching._tracing.helpers import helpers_of
from fused_ops.patching._tracing.program import JOINS, RESHAPES, Kind, Lookup, Step, leaves
from fused_ops.patching._tracing.rewriter import Replacement, Rewriter
from fused_ops.rotations import PAIRS


class RotaryPattern(Pattern):
    helper_words = frozenset(JOINS)

    def rewrite(self, rewriter: Rewriter) -> Findings:
        findings = Findings()
        for block in rewriter.blocks():
            if not any(step.operation in JOINS for step in block):
                continue
            pending = _find_all(block)
            while pending:
                first = pending.pop(0)
                groups = ([first, other] for other in pending[:1] if first.goes_with(other))
                for group in (*groups, [first]):
                    if _replace(rewriter, block, group):
                        name = "rotary_qk" if len(group) == 2 else "rotary"
                        findings.add(Findings([name], [name]))
                        del pending[: len(group) - 1]
                        break
        if not findings.operators:
            findings.refusal = "it has no rotation that fused_ops can compute"
        return findings

    def resembles(self, module: nn.Module) -> bool:
        names = (helper.__name__ for helper in helpers_of(type(module).forward))
        return any(re.search("rota(te|ry)|(^|_)rope", name) for name in names)


# Recognition


class _Layout(enum.Enum):
    """Of eager's result."""

    LIKE_X = enum.auto()
    CONTIGUOUS = enum.auto()
    MIXED = enum.auto()  # The tables have a say too.


@dataclass(frozen=True, eq=False)
class _Form:
    pairs: str
    features_per_entry: int  # Of the tables.
    ranks: frozenset[int]  # Code that counts dimensions from the start suits only one.
    layout: _Layout
    outcomes: Outcomes


@dataclass
class _Rotation:
    form: _Form
    x: Step
    tables: tuple[Step, Step]
    lenders: list[Step]
    steps: list[Step]

    def goes_with(self, other: "_Rotation") -> bool:
        return (self.tables, self.form.pairs) == (other.tables, other.form.pairs)


_SMALL = 4  # A larger number might be a bound that the probes do not reach.
_MOVES = {*JOINS, *RESHAPES, "getitem", "unpacked", "size", "add", "sub", "mul", "neg", "floordiv"}


def _is_understood(step: Step) -> bool:
    """Each only moves, adds or multiplies elements, or works out a size."""
    if is_cast(step) or (step.kind == Kind.ATTRIBUTE and step.target in ("shape", "ndim")):
        return True
    constants = (leaf for leaf in leaves((step.args, step.kwargs)) if not isinstance(leaf, Step))
    is_small = all(c in (None, ...) or (type(c) is int and abs(c) <= _SMALL) for c in constants)
    return step.operation in _MOVES and step.is_pure and is_small


def _find_all(block: Sequence[Step]) -> list[_Rotation]:
    """In order. Each takes in as many of the casts around it as it can."""
    found: list[_Rotation] = []
    for last in reversed(block):
        if not any(last in rotation.steps for rotation in found):
            found += itertools.islice(_readings(block, last), 1)
    return found[::-1]


def _readings(block: Sequence[Step], last: Step) -> Iterator[_Rotation]:
    after, products = cone(block, last, lambda step: not step.is_product and _is_understood(step))
    if not after or len(products) not in (2, 4) or not all(each.is_product for each in products):
        return
    factors = dict.fromkeys(factor for product in products for factor in product.operands())
    for cos, sin in itertools.permutations(factors, 2):
        if any((cos in each.operands()) == (sin in each.operands()) for each in products):
            continue
        sources = _sources(block, [each for each in factors if each not in (cos, sin)])
        for x in dict.fromkeys(x for source in sources for x in before_casts(source)):
            ends = x, cos, sin
            steps, inputs = cone(block, last, _is_understood, ends)
            if set(inputs) == set(ends):
                formula, lenders = formula_of(steps, ends)
                if form := _identify(formula):
                    yield _Rotation(form, x, (cos, sin), lenders, steps)


def _sources(block: Sequence[Step], steps: Sequence[Step]) -> list[Step]:
    """Each step from which all of these are made, the latest first."""
    wanted, found = set(steps), []
    for step in reversed(block):
        if step in wanted and _is_understood(step):
            if len(wanted) == 1:
                found.append(step)
            wanted = wanted - {step} | set(value_operands(step))
    return [*found, *wanted] if len(wanted) == 1 else found


@functools.lru_cache(maxsize=1024)
def _identify(formula: Formula) -> _Form | None:
    """By its values in float64, at several sizes, with tables that broadcast and that do not."""

    def computes(pairs: str, per_entry: int, rank: int) -> bool:
        leading = (7, 5, 9, 6)[: rank - 1]
        for features, of_tables in ((6, leading), (8, ()), (22, leading[1:])):
            x = probe(*leading, features, seed=0)
            cos, sin = probe(2, *of_tables, features // per_entry, seed=1)
            try:
                if not agree(formula.exactly(x, cos, sin), reference.rotary(x, cos, sin, pairs)):
                    return False
            except PROBE_ERRORS:
                return False
        return True

    for pairs, per_entry in itertools.product(PAIRS, (1, 2)):
        if ranks := frozenset(rank for rank in range(2, 6) if computes(pairs, per_entry, rank)):
            shape = *(2, 3, 5, 7)[: max(ranks) - 1], 4
            shapes = [shape, *[(*shape[:-1], 4 // per_entry)] * 2]
            outcomes = Outcomes(formula, [(*[1] * (len(s) - 1), s[-1]) for s in shapes])
            return _Form(pairs, per_entry, ranks, _layout(formula, shapes), outcomes)
    return None


def _layout(formula: Formula, shapes: Sequence[Sequence[int]]) -> _Layout:
    def laid_out(shape: Sequence[int], is_reversed: bool) -> Tensor:
        order = [*range(len(shape) - 1)][:: -1 if is_reversed else 1]
        return torch.empty_permuted(shape, [*order, len(order)], device="cpu").zero_()

    trials = [list(map(laid_out, shapes, o)) for o in itertools.product((False, True), repeat=3)]
    results = [formula.exactly(*tensors) for tensors in trials]
    if all(r.stride() == x.stride() for r, (x, _, _) in zip(results, trials, strict=True)):
        return _Layout.LIKE_X
    return _Layout.CONTIGUOUS if all(r.is_contiguous() for r in results) else _Layout.MIXED


# Rewriting


def _replace(rewriter: Rewriter, block: list[Step], group: Sequence[_Rotation]) -> bool:
    found, (cos, sin) = rewriter.writer.new_name(), group[0].tables
    steps = list(dict.fromkeys(step for rotation in group for step in rotation.steps))
    results = [rotation.steps[-1] for rotation in group]
    forms = tuple((rotation.form, len(rotation.lenders)) for rotation in group)
    checked = [each for rotation in group for each in (rotation.x, *rotation.lenders)]
    condition = rewriter.test(_plans, forms, cos, sin, *checked, into=found)
    condition &= rewriter.unchanged(steps)
    inputs = [rotation.x for rotation in group]
    call = rewriter.step(_run, Lookup(found, None), group[0].form.pairs, cos, sin, *inputs)
    taken = [rewriter.step(operator.getitem, call, i, name=s.name) for i, s in enumerate(results)]
    return rewriter.replace_pure(block, Replacement(steps, condition, [call, *taken]), results)


# At run time

_rotary, _rotary_qk = quick_overload("rotary"), quick_overload("rotary_qk")

_Plan = tuple[torch.dtype, bool] | None
"""The result's dtype, and whether it must be made contiguous. None if the operator's will do."""


@remembered
def _plans(
    forms: Sequence[tuple[_Form, int]], cos: Tensor, sin: Tensor, *tensors: Tensor
) -> list[_Plan]:
    """Empty unless each tensor can be turned. Tables that are trained would save more.

    Each form has its `x` among the tensors, and then that many which lend their dtypes.
    """
    if not (is_floating(cos) and is_floating(sin)):
        return []
    table = cos.shape
    if sin.shape != table or (is_grad_enabled() and (cos.requires_grad or sin.requires_grad)):
        return []
    plans: list[_Plan] = []
    remaining = iter(tensors)
    for form, count in forms:
        x, *lenders = itertools.islice(remaining, 1 + count)
        if not is_floating(x) or not _fits(form, x.shape, table):
            return []
        outcome, is_contiguous = form.outcomes.of(x, cos, sin, *lenders), x.is_contiguous()
        if form.layout is _Layout.MIXED:
            has_layout = is_contiguous and cos.is_contiguous() and sin.is_contiguous()
        else:
            has_layout = is_contiguous or (x.stride(-1) == 1 and has_order(x))
        if not (outcome and has_layout):
            return []
        copies = form.layout is _Layout.CONTIGUOUS and not is_contiguous
        plans.append((outcome.dtype, copies) if copies or outcome.dtype != x.dtype else None)
    return plans


def _fits(form: _Form, shape: torch.Size, table: torch.Size) -> bool:
    if len(shape) not in form.ranks or not 0 < len(table) <= len(shape):
        return False
    features = shape[-1]
    if features % 2 or not 2 < features <= WIDEST_ROW:  # `cat` lays out single features otherwise.
        return False
    for dim in range(-len(table), -1):
        if table[dim] != 1 and table[dim] != shape[dim]:
            return False
    return table[-1] * form.features_per_entry == features


def _run(plans: Sequence[_Plan], pairs: str, cos: Tensor, sin: Tensor, *inputs: Tensor) -> Any:
    if any(plans):
        wide = (
            x.to(torch.promote_types(x.dtype, plan[0])) if plan else x
            for x, plan in zip(inputs, plans, strict=True)
        )
        return [
            (result.contiguous() if plan[1] else result).to(plan[0]) if plan else result
            for result, plan in zip(_run((), pairs, cos, sin, *wide), plans, strict=True)
        ]
    # Both results of one call would need a gradient if either input did.
    if len(inputs) == 2 and inputs[0].requires_grad == inputs[1].requires_grad:
        return _rotary_qk(*inputs, cos, sin, pairs, None)
    return [_rotary(x, cos, sin, pairs, None) for x in inputs]
