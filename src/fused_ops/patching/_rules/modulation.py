"""The chains of diffusion transformers: `norm(residual + gate * x) * (1 + scale) + shift`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops.patching._fusing.formula import after_moves, applied
from fused_ops.patching._fusing.graph import Graph
from fused_ops.patching._fusing.match import Match
from fused_ops.patching._rules.norms import other_operand, terms_of
from fused_ops.patching._rules.sizes import is_worth_a_node
from fused_ops.patching._tracing.steps import VIEWS, Step, before_casts


def _scales_and_offsets(factor: Step, is_shifted: bool) -> Iterator[tuple[Step, float]]:
    """The ways to read a factor as `offset + scale`. Views may come before the sum or after it."""
    moves, inner = list[Step](), before_casts(factor)
    while inner.operation in ("getitem", "unsqueeze") and inner.operands() == [inner.args[0]]:
        moves, inner = [*moves, inner], inner.args[0]
    numbers = [each for each in inner.args if type(each) in (int, float)]
    is_sum = (
        inner.operation == "add" and len(numbers) == 1 == len(inner.values()) and not inner.kwargs
    )
    if is_sum:
        yield after_moves(moves, before_casts(inner.values()[0])), float(numbers[0])
    if is_sum or is_shifted or inner.operation == "variable":
        yield before_casts(factor), 0.0


def _parts_of(norm: Match) -> tuple[Any, ...]:
    """A norm's input, kind, eps, weight, that weight's offset, and bias."""
    if norm.operator == "layer_norm":
        x, weight, bias, eps = norm.arguments
        return x, "layer", eps, weight, 0.0, bias
    x, weight, eps, offset, _ = norm.arguments
    return x, "rms", eps, weight, offset, None


def _product(first: Tensor, first_offset: float, second: Tensor, second_offset: float) -> Tensor:
    a, b = (each.to(widened(each.dtype)) for each in (first, second))
    return (a + first_offset if first_offset else a) * (b + second_offset if second_offset else b)


def _are_others_small(x: Tensor, *others: Tensor) -> bool:
    return all(each.numel() * 4 <= x.numel() for each in others)


def modulated_norm(graph: Graph, norm: Match) -> Iterator[Match]:
    """A norm's own parameters are multiplied into the scale and the shift, if those are small."""
    x, kind, eps, weight, weight_offset, bias = _parts_of(norm)
    for normalized, product in graph.users_after_casts(norm.results[0]):
        if not (factor := other_operand(product, "mul", normalized)):
            continue
        users = graph.users_after_casts(product)
        sums = [(total, term) for own, total in users if (term := other_operand(total, "add", own))]
        # In `x + norm(y) * gate`, that x is a residual and no shift.
        shifted = [(total, before_casts(term)) for total, term in sums if not _is_stream(term)]
        for last, shift in [*shifted, (product, None)]:
            for scale, offset in _scales_and_offsets(factor, shift is not None):
                own_shift, worth = shift, None
                if bias:
                    own_shift = applied(_product, bias, 0.0, scale, offset)
                    own_shift = applied(Tensor.add, own_shift, shift) if shift else own_shift
                if weight:
                    scale, offset = applied(_product, weight, weight_offset, scale, offset), 0.0
                    worth = _are_others_small
                arguments = x, scale, own_shift, kind, eps, offset
                for result in graph.casts_of(last):
                    yield Match("modulated_norm", arguments, (result,), is_worthwhile=worth)


def _is_stream(step: Step) -> bool:
    return before_casts(step).operation in ("add", "linear", "child")


def _larger(a: Tensor, b: Tensor) -> Tensor:
    return a if a.numel() >= b.numel() else b


def _smaller(a: Tensor, b: Tensor) -> Tensor:
    return b if a.numel() >= b.numel() else a


def _is_worth_gating(*tensors: Tensor) -> bool:
    """Two of PyTorch's small kernels cost the host less than our autograd node."""
    largest = max(tensors, key=Tensor.numel)
    has_same_width = all(each.shape[-1:] == largest.shape[-1:] for each in tensors)
    return has_same_width and is_worth_a_node(*tensors)


def _may_be_gate(step: Step) -> bool:
    """A part of a projection, a parameter, or what came from elsewhere."""
    return step.operation in {*VIEWS, "squeeze", "variable", "read", "tanh"}


def gated_adds(graph: Graph) -> Iterator[Match]:
    """`residual + gate * x`. Which factor is the gate shows only from their sizes."""
    for total in graph.steps():
        terms = [*map(before_casts, terms_of(total, "add"))]
        products = [each for each in terms if terms_of(each, "mul")]
        if len(products) != 1:
            continue
        (residual,), factors = {*terms} - {*products}, [*map(before_casts, products[0].args)]
        if any(map(_may_be_gate, factors)) and residual.operation not in VIEWS - {"getitem"}:
            arguments = applied(_larger, *factors), residual, applied(_smaller, *factors)
            options: Any = {
                "is_worthwhile": _is_worth_gating,
                "is_own": False,
                "label": "gated_add",
            }
            for result in graph.casts_of(total):
                yield Match("_gated_add", arguments, (result,), **options)


def add_modulated_norm(graph: Graph, norm: Match) -> Iterator[Match]:
    """Also for a norm with parameters after a gated residual, as with a layer scale."""
    if norm.operator == "modulated_norm":
        total, *others = norm.arguments
    else:
        total, kind, eps, weight, offset, bias = _parts_of(norm)
        others = [weight, bias, kind, eps, offset]
    for each in graph.casts_of(total) if others[0] else ():
        terms = [*map(before_casts, terms_of(before_casts(total), "add"))]
        if gated := graph.match_for(each, "_gated_add"):
            yield Match("add_modulated_norm", (*gated.arguments, *others), (*norm.results, each))
        elif terms and norm.operator == "modulated_norm":
            yield Match("add_modulated_norm", (*terms, None, *others), (*norm.results, each))
