"""Describes logits by the steps that would make them, so that a loss can start from fewer.

Only steps that `patch` has traced ever get a `Head`. Each follower takes a step's function and
arguments, and raises an error unless it understands them. Then the original steps run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._dispatch import autocast
from fused_ops._dispatch.checks import WIDEST_ROW, widened
from fused_ops._runtime import torch_private as private
from fused_ops.linear._layers import are_plain_layers
from fused_ops.losses import cross_entropy, linear_cross_entropy
from fused_ops.patching._fusing.probes import is_floating
from fused_ops.patching._integrations.head_layers import layers_of
from fused_ops.patching._tracing.steps import leaves

CROSS_ENTROPY: dict[str, Any] = {
    **{"input": None, "target": None, "weight": None, "size_average": None, "ignore_index": -100},
    **{"reduce": None, "reduction": "mean", "label_smoothing": 0.0},
}
"""The parameters of `F.cross_entropy`, with their defaults."""
_LEAST_WORK_FOR_A_WAIT = 2**36  # A product with this many multiplications takes about 0.2 ms.
_MOST_COUNTED = 0.97  # Above this share, copying the rows costs what it saves.
_LARGEST_SCALE = 256  # The head's input takes the scale, and must stay in the range of float16.


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError("no operator computes this step")


def _outline(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    return like.new_empty((), dtype=dtype).expand(shape)


@dataclass(frozen=True)
class Head:
    """`scale * F.linear(rows, weight, bias)`, or with a cap, `cap * tanh` of that."""

    outline: Tensor
    """A tensor with the shape, dtype and device of the logits, but one element of memory."""
    rows: Tensor
    weight: Tensor | None = None
    """Without one, `rows` are the logits."""
    bias: Tensor | None = None
    moves: tuple[Callable[[Tensor], Tensor], ...] = ()
    """What is still to be done to the rows."""
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of_logits(cls, logits: Tensor) -> "Head":
        _require(is_floating(logits) and not private.has_tangent((logits,)))
        return cls(_outline(logits, logits.shape, logits.dtype), logits)

    def __getattr__(self, measure: str) -> Any:
        return getattr(self.outline, measure)

    def __len__(self) -> int:
        return len(self.outline)


def _linear(function: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Head:
    _require(is_floating(input) and are_plain_layers([weight], [bias]))
    tensors = [each for each in (input, weight, bias) if each is not None]
    _require(not private.has_tangent(tuple(tensors)) and input.shape[-1:] == weight.shape[1:])
    _require(min(weight.shape) > 0 and max(weight.shape) <= WIDEST_ROW)
    kinds = {(autocast.narrowed_dtype(each), each.device) for each in tensors}
    ((dtype, _),) = kinds
    return Head(_outline(input, (*input.shape[:-1], len(weight)), dtype), input, weight, bias)


def _head(function: Any, head: nn.Module, x: Tensor) -> Head:
    layer = layers_of(head)[-1]
    return _linear(function, x, layer.weight, layer.bias)  # type: ignore[arg-type]


def head_before_hooks(function: Any, head: nn.Module, x: Tensor) -> Head:
    """Until its hooks have run, a layer may have only shards of its weights, in another dtype."""
    layers = layers_of(head)
    if not any(map(private.hooks_of, layers)):
        return _head(function, head, x)
    _require(is_floating(x))
    parameters: Any = layers[-1].weight, layers[-1].bias
    outlines = (None if each is None else _outline(x, each.shape, x.dtype) for each in parameters)
    return _linear(function, x, *outlines)  # type: ignore[arg-type]


def _rows_dtype(head: Head) -> torch.dtype:
    return head.rows.dtype if head.weight is None else autocast.narrowed_dtype(head.rows)


def _cast(function: Any, head: Head, *args: Any, **kwargs: Any) -> Head:
    """Follows a cast to a dtype that the operators compute in anyway, on the same device."""
    given = [*args, *kwargs.values()]
    _require(all(isinstance(each, torch.dtype) or each == head.device for each in given))
    dtype = function(head.outline.new_empty(()), *args, **kwargs).dtype
    _require(dtype in (head.dtype, widened(_rows_dtype(head))))
    return replace(head, outline=_outline(head.outline, head.shape, dtype))


def _regroup(function: Any, head: Head, *args: Any, **kwargs: Any) -> Head:
    """Follows a view of the same rows with other leading dimensions."""
    outline = function(head.outline, *args, **kwargs)
    _require((outline.shape[-1:], outline.dtype) == (head.shape[-1:], head.dtype))
    moves = *head.moves, lambda rows: rows.reshape(*outline.shape[:-1], rows.shape[-1])
    return replace(head, outline=outline, moves=moves)


def _slice(function: Any, head: Head, index: Any) -> Head:
    """Follows a slice of the rows, or of the classes."""
    parts = list(index) if type(index) is tuple else [index]
    _require(all(type(part) in (int, slice) or part is ... for part in parts))
    _require(not any(map(torch.is_tensor, leaves(parts))))
    outline, gap = head.outline[index], parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (head.ndim - len(parts) + (... in parts))
    *leading, classes = parts
    _require(type(classes) is slice and outline.shape[-1] > 0)
    if head.weight is None:
        return replace(head, outline=outline, moves=(*head.moves, lambda rows: rows[index]))
    if outline.shape[-1] != head.shape[-1]:
        bias = None if head.bias is None else head.bias[classes]
        head = replace(head, weight=head.weight[classes], bias=bias)
    return replace(head, outline=outline, moves=(*head.moves, lambda rows: rows[(*leading, ...)]))


def _times(function: Any, *factors: Any) -> Head:
    head, number = factors if type(factors[0]) is Head else factors[::-1]
    _require(type(number) in (int, float) and 0 < number < math.inf)
    if head.cap is None:
        return replace(head, scale=head.scale * number)  # type: ignore[no-any-return]
    return replace(head, cap=head.cap * number)  # type: ignore[no-any-return]


def _over(function: Any, head: Head, number: Any) -> Head:
    _require(type(head) is Head and type(number) in (int, float))
    return _times(function, head, 1 / number)


def _tanh(function: Any, head: Head) -> Head:
    _require(head.cap is None)
    return replace(head, cap=1.0)


def _plus(function: Any, *terms: Any) -> Head:
    """The vector joins the bias, so it must need no more precision than that has."""
    head, vector = terms if type(terms[0]) is Head else terms[::-1]
    _require(head.cap is None and is_floating(vector) and vector.device == head.device)
    _require(vector.dtype == head.dtype == _rows_dtype(head) and vector.ndim <= head.ndim)
    _require(vector.shape[-1:] == head.shape[-1:] and vector.numel() == head.shape[-1])
    _require(not private.has_tangent((vector,)))
    _require(head.scale >= 1 or vector.dtype != torch.float16)
    added = vector.reshape(-1) / head.scale
    return replace(head, bias=added if head.bias is None else head.bias + added)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Loss:
    head: Head
    target: Tensor
    options: tuple[int, str, float, float | None]

    def compute(self, is_exposed: bool) -> Tensor:
        head, device = self.head, self.head.device.type
        rows, weight, bias = head.rows, head.weight, head.bias
        if weight is not None:
            rows, weight, bias = autocast.narrowed([rows, weight, bias], device)
        for move in head.moves:
            rows = move(rows)
        target, counted = self.target, None if weight is None else self._counted_rows()
        if counted is not None:
            rows, target = rows.index_select(0, counted), target.index_select(0, counted)
        # The original may save none of the rows, and then the model is free to overwrite them.
        is_shared = rows.untyped_storage().data_ptr() == head.rows.untyped_storage().data_ptr()
        rows = rows.clone() if is_exposed and is_shared and torch.is_grad_enabled() else rows
        dtype = widened(head.dtype) if autocast.is_enabled(device) else head.dtype
        with private.without_autocast():
            if weight is None:
                return cross_entropy(rows, target, *self.options).to(dtype)
            if not math.isclose(scale := head.scale * (head.cap or 1), 1, rel_tol=1e-15):
                rows, bias = rows * scale, None if bias is None else bias * scale
            loss = linear_cross_entropy(rows, weight, target, bias, *self.options).to(dtype)
        if counted is None or loss.dim() == 0:
            return loss
        return loss.new_zeros(self.target.shape).index_copy(0, counted, loss)

    def _counted_rows(self) -> Tensor | None:
        """The indices of the rows that are not ignored, if it pays to take those out.

        Their number decides the sizes of the products, so the host must wait for it.
        """
        target, work = self.target, self.head.numel() * self.head.rows.shape[-1]
        if target.is_meta or (target.is_cuda and work < _LEAST_WORK_FOR_A_WAIT):
            return None
        if target.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        counted = (target != self.options[0]).nonzero()[:, 0]
        return counted if len(counted) < _MOST_COUNTED * len(target) else None


def _cross_entropy(function: Any, *args: Any, **kwargs: Any) -> Loss:
    given = CROSS_ENTROPY | dict(zip(CROSS_ENTROPY, args, strict=False)) | kwargs
    input, target, weight, size_average, ignore_index, reduce, reduction, smoothing = given.values()
    _require(all(option is None for option in (weight, size_average, reduce)))
    _require(type(target) is Tensor and target.layout == torch.strided)
    _require(target.dtype == torch.int64)
    _require((input.ndim, target.shape, target.device) == (2, input.shape[:1], input.device))
    _require(type(ignore_index) is int and reduction in ("none", "mean", "sum"))
    _require(type(smoothing) in (int, float) and 0 <= smoothing <= 1)
    _require(1 / _LARGEST_SCALE <= input.scale * (input.cap or 1) <= _LARGEST_SCALE)
    _require(1e-18 <= (input.cap or 1) <= 1e18 and 0 < input.shape[-1] <= WIDEST_ROW)
    return Loss(input, target, (ignore_index, reduction, float(smoothing), input.cap))


MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["float", "to", "contiguous"], _cast),
    **dict.fromkeys(["view", "reshape", "flatten"], _regroup),
    "getitem": _slice,
}
ELEMENTWISE = {"mul": _times, "div": _over, "truediv": _over, "tanh": _tanh, "add": _plus}
FOLLOWERS: Any = {**MOVES, **ELEMENTWISE, "linear": _linear, "head": _head}
FOLLOWERS["cross_entropy"] = _cross_entropy
