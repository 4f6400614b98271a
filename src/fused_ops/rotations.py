"""Rotary position embeddings."""

# mypy: no-warn-return-any

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_ops import norms
from fused_ops._dispatch.binary import align_batch
from fused_ops._dispatch.checks import Checks, widened
from fused_ops._dispatch.layout import empty_like, is_known_true
from fused_ops._dispatch.operator import (
    Gradients,
    Named,
    Operator,
    RowOperator,
    batch_first,
    batch_size,
)
from fused_ops._dispatch.registration import register, register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule

PAIRS = ("halves", "adjacent")


def rotary(
    x: Tensor, cos: Tensor, sin: Tensor, pairs: str = "halves", width: int | None = None
) -> Tensor:
    """`x * cos + turn(x) * sin`, where `turn` maps each pair of features `(a, b)` to `(-b, a)`.

    Args:
        x: The features are its last dimension. The result has its dtype and order of strides.
        cos: Ends in `width` features, or in one for each pair. Its other dimensions broadcast.
        sin: Likewise.
        pairs: "halves" for `(i, i + width / 2)`, or "adjacent" for `(2i, 2i + 1)`.
        width: How many features turn, by default all. The rest are copied.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.rotary(x, cos, sin, pairs, width)
    return _rotary(x, cos, sin, pairs, width)


def rotary_qk(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairs: str = "halves", width: int | None = None
) -> tuple[Tensor, Tensor]:
    """The `rotary` of both, in one launch. Their numbers of heads may differ."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.rotary_qk(q, k, cos, sin, pairs, width)
    return _rotary_qk(q, k, cos, sin, pairs, width)


def rms_rotary(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    pairs: str = "halves",
    width: int | None = None,
) -> Tensor:
    """`rotary(rms_norm(x, weight, eps, offset), cos, sin, pairs, width)`, rounded only once."""
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.rms_rotary(x, weight, cos, sin, eps, offset, pairs, width)
    return _rms_rotary(x, weight, cos, sin, eps, offset, pairs, width)


def _check(
    checks: Checks, name: str, x: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None
) -> None:
    checks.choice("pairs", pairs, PAIRS)
    checks.rows(name, x)
    features = x.shape[-1]
    if width is None:
        width = features
        if is_known_true(width % 2 != 0):
            checks.fail(f"{name} must have an even number of features, but got {width}")
    elif (
        is_known_true(width % 2 != 0) or is_known_true(width < 0) or is_known_true(width > features)
    ):
        allowed = f"even, and from 0 to the {features} features of {name}"
        checks.fail(f"width must be {allowed}, but got {width}")
    for table_name, table in (("cos", cos), ("sin", sin)):
        checks.floating(table_name, table)
        checks.has_dimensions(table_name, table)
        checks.same_device(table_name, table, name, x)
        if is_known_true(table.shape[-1] != width) and is_known_true(table.shape[-1] != width // 2):
            allowed = f"{width} or {width // 2} features"
            checks.fail(f"{table_name} must end in {allowed}, but got shape {list(table.shape)}")
        sizes = zip(table.shape[-2::-1], x.shape[-2::-1], strict=False)
        if table.dim() > x.dim() or any(
            is_known_true(n != 1) and is_known_true(n != whole) for n, whole in sizes
        ):
            allowed = f"broadcast to {name} before the last dimension"
            shapes = f"{list(table.shape)} and {list(x.shape)}"
            checks.fail(f"{table_name} must {allowed}, but got shapes {shapes}")
    if is_known_true(cos.shape[-1] != sin.shape[-1]):
        allowed = f"{cos.shape[-1]} features like cos"
        checks.fail(f"sin must end in {allowed}, but got shape {list(sin.shape)}")


class _Pairing:
    """Takes the turned features apart into each pair's first and second, in at least float32."""

    def __init__(self, x: Tensor, pairs: str, width: int | None) -> None:
        self.is_adjacent = pairs == "adjacent"
        self.width = x.shape[-1] if width is None else width
        self.dtype = widened(x.dtype)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, half = x.to(self.dtype), self.width // 2
        if self.is_adjacent:
            return x[..., 0 : self.width : 2], x[..., 1 : self.width : 2]
        return x.narrow(-1, 0, half), x.narrow(-1, half, half)

    def is_per_pair(self, table: Tensor) -> bool:
        return is_known_true(table.shape[-1] != self.width)

    def split_table(self, table: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_per_pair(table):
            return self.split(table)
        table = table.to(self.dtype)
        return table, table

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        if not self.is_adjacent:
            return torch.cat((first, second), -1)
        return torch.stack((first, second), -1).reshape(*first.shape[:-1], self.width)


def _formula(
    x: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None, transposed: bool = False
) -> Tensor:
    pairing = _Pairing(x, pairs, width)
    (a, b), (cos_a, cos_b) = pairing.split(x), pairing.split_table(cos)
    sin_a, sin_b = pairing.split_table(sin)
    if transposed:
        sin_a, sin_b = -sin_b, -sin_a
    turned = pairing.join(a * cos_a - b * sin_a, b * cos_b + a * sin_b).to(x.dtype)
    if width is None:
        return turned
    return torch.cat((turned, x.narrow(-1, width, x.shape[-1] - width)), -1)


def _gradients(
    turn_back: Callable[..., Tensor],
    needs: Named,
    turned: Mapping[str, tuple[Tensor | None, Tensor | None]],
    cos: Tensor,
    sin: Tensor,
    pairs: str,
    width: int | None,
) -> Gradients:
    """`turned` has each tensor, if the tables need gradients, and its result's gradient."""
    found: dict[str, Any] = {}
    for name, (x, grad) in turned.items():
        if grad is not None and getattr(needs, name):
            found[name] = turn_back(grad, cos, sin, pairs, width)
        if grad is None or x is None:
            continue
        pairing = _Pairing(x, pairs, width)
        (a, b), (grad_a, grad_b) = pairing.split(x), pairing.split(grad)
        for table_name, table, with_a, with_b in (("cos", cos, a, b), ("sin", sin, -b, a)):
            if getattr(needs, table_name):
                terms = grad_a * with_a, grad_b * with_b
                whole = terms[0] + terms[1] if pairing.is_per_pair(table) else pairing.join(*terms)
                found[table_name] = found.get(table_name, 0) + whole.sum_to_size(table.shape)
    return found


_transposed_formula = partial(_formula, transposed=True)


def _batched(
    in_dims: Named, x_dim: int | None, x: Tensor, cos: Tensor, sin: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    rank = x.dim() - (x_dim is not None)
    x = batch_first(x, x_dim, size)
    return x, align_batch(cos, in_dims.cos, rank), align_batch(sin, in_dims.sin, rank)


@dataclass(frozen=True)
class _RotarySample(Sample):
    def companions(self, x: Tensor) -> list[Tensor]:
        """The tables are alike for all rows, so that a call suits any number of those."""
        width = self.named_options(x).get("width")
        size = x.shape[-1] if width is None else width // 2
        return [
            torch.randn_like(x) if name == "k" else x.new_empty(size).uniform_(-1, 1)
            for name in self.tensors[1:]
        ]


def _eager(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class _Rotary(RowOperator):
    samples = (
        _RotarySample("rotary", "rotary", ("x", "cos", "sin"), sums=True, eager=_eager),
        _RotarySample(
            "rotary_adjacent_partial",
            "rotary",
            ("x", "cos", "sin"),
            {"pairs": "adjacent", "width": lambda x: min(x.shape[-1], 4)},
            sums=True,
        ),
    )

    def check(self, x: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None) -> None:
        _check(self.checks, "x", x, cos, sin, pairs, width)

    def reference(
        self, x: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None
    ) -> Tensor:
        return _formula(x, cos, sin, pairs, width)

    def saves(self, needs: Named) -> tuple[str, ...]:
        return ("x", "cos", "sin") if needs.cos or needs.sin else ("cos", "sin")

    def backward(self, needs: Named, grad: Tensor, x: Tensor | None, *rest: Any) -> Gradients:
        return _gradients(_backward, needs, {"x": (x, grad)}, *rest)

    def differentiable_backward(
        self, needs: Named, grad: Tensor, x: Tensor | None, *rest: Any
    ) -> Gradients:
        return _gradients(_transposed_formula, needs, {"x": (x, grad)}, *rest)

    def batched(
        self, in_dims: Named, x: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None
    ) -> Tensor:
        size = batch_size(in_dims, x, cos, sin)
        return rotary(*_batched(in_dims, in_dims.x, x, cos, sin, size), pairs, width)


def _eager_rms_rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _eager(norms.eager_rms_norm(x, weight), cos, sin)


class _RmsRotary(RowOperator):
    samples = (
        _RotarySample(
            "rms_rotary",
            "rms_rotary",
            ("x", "weight", "cos", "sin"),
            sums=True,
            eager=_eager_rms_rotary,
        ),
    )

    def check(
        self, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, *options: Any
    ) -> None:
        eps, offset, pairs, width = options
        _check(self.checks, "x", x, cos, sin, pairs, width)
        norms.check_options(self.checks, eps, offset)
        norms.check_parameters(self.checks, x, x.shape[-1], weight=weight)

    def reference(
        self, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, *options: Any
    ) -> Tensor:
        eps, offset, pairs, width = options
        normalized = norms.rms_formula(x, weight, eps, offset, widened(x.dtype))
        return _formula(normalized, cos, sin, pairs, width).to(x.dtype)

    def backward(self, needs: Named, grad: Tensor, *args: Any) -> Gradients:
        found: Gradients = {}
        if needs.cos or needs.sin:  # Tables are rarely trained, so no kernel gives their gradients.
            of_tables = Named(**vars(needs) | {"x": False, "weight": False})
            found = self.differentiable_backward(of_tables, grad, *args)
        x_grad, weight_grad = _rms_rotary_backward(grad, *args, needs.x, needs.weight)
        return {**found, "x": x_grad, "weight": weight_grad}


def _rms_rotary_backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    return norms.empty_gradients(x, weight, None, *rest[-2:], False)[:2]


def _apart(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None
) -> tuple[Tensor, Tensor]:
    return rotary(q, cos, sin, pairs, width), rotary(k, cos, sin, pairs, width)


class _RotaryQk(Operator):
    takes_missing_grads = True
    samples = (
        _RotarySample(
            "rotary_qk",
            "rotary_qk",
            ("q", "k", "cos", "sin"),
            sums=True,
            eager=lambda q, k, cos, sin: (_eager(q, cos, sin), _eager(k, cos, sin)),
        ),
    )

    def check(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None
    ) -> None:
        _check(self.checks, "q", q, cos, sin, pairs, width)
        _check(self.checks, "k", k, cos, sin, pairs, width)

    def fake(self, q: Tensor, k: Tensor, *options: object) -> tuple[Tensor, Tensor]:
        return empty_like(q), empty_like(k)

    def reference(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairs: str, width: int | None
    ) -> tuple[Tensor, Tensor]:
        return _formula(q, cos, sin, pairs, width), _formula(k, cos, sin, pairs, width)

    def saves(self, needs: Named) -> tuple[str, ...]:
        return ("q", "k", "cos", "sin") if needs.cos or needs.sin else ("cos", "sin")

    def backward(
        self, needs: Named, grad: Any, q: Tensor | None, k: Tensor | None, *rest: Any
    ) -> Gradients:
        if q is None and needs.q and needs.k and grad[0] is not None and grad[1] is not None:
            q_grad, k_grad = _qk_backward(*grad, *rest)
            return {"q": q_grad, "k": k_grad}
        return _gradients(_backward, needs, {"q": (q, grad[0]), "k": (k, grad[1])}, *rest)

    def differentiable_backward(
        self, needs: Named, grad: Any, q: Tensor | None, k: Tensor | None, *rest: Any
    ) -> Gradients:
        return _gradients(_transposed_formula, needs, {"q": (q, grad[0]), "k": (k, grad[1])}, *rest)

    def batched(
        self,
        in_dims: Named,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        pairs: str,
        width: int | None,
    ) -> tuple[Tensor, ...]:
        size = batch_size(in_dims, q, k, cos, sin)
        return tuple(
            rotary(*_batched(in_dims, dim, x, cos, sin, size), pairs, width)
            for x, dim in ((q, in_dims.q), (k, in_dims.k))
        )

    def sharding(self, *args: object) -> Rule:
        """The two may be placed differently, as one key head is beside many query heads."""
        return Rule({}, [], instead=_apart)


_rotary = register(_Rotary("rotary"))
_rotary_qk = register(_RotaryQk("rotary_qk"))
_rms_rotary = register(_RmsRotary("rms_rotary"))
_rms_rotary_backward = register_private("_rms_rotary_backward", _rms_rotary_backward_fake)
_backward = register_private("_rotary_backward", lambda grad, *_: empty_like(grad))
_qk_backward = register_private(
    "_rotary_qk_backward", lambda q_grad, k_grad, *_: (empty_like(q_grad), empty_like(k_grad))
)
