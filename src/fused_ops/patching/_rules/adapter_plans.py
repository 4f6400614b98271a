"""Decides at each call whether layers with adapters run fused, and prepares their tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn

from fused_ops._dispatch import autocast
from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.operator import Call
from fused_ops._runtime import torch_private as private
from fused_ops.linear._layers import are_plain_layers
from fused_ops.lora._blocks import Block, run
from fused_ops.lora._group import Group
from fused_ops.patching._fusing.probes import PROBE_ERRORS, is_floating
from fused_ops.patching._tracing.adapters import Layer, Original

_HALVES = torch.float16, torch.bfloat16
_MOST_KINDS, _MOST_SHAPES = 256, 8


class Shape(NamedTuple):
    """How the layers of one call are connected."""

    activation: str | None = None
    """With one, the first two layers are a gate's and a value's. A third takes their product."""
    is_value_first: bool = False
    """Whether the code calls the value's layer before the gate's."""


class _Choice(NamedTuple):
    """What follows from a call's tensors. A checkpoint keeps it, so it holds none."""

    shape: Shape
    dtype: torch.dtype
    dropout_dtypes: Sequence[Any]
    """For each layer, the dtype in which its own code would draw the masks."""
    copies: bool
    calls_base: bool


_choices: dict[tuple[Any, ...], list[tuple[Callable[..., bool], Call]]] = {}
"""By a call's options and x: a test for the parameters' shapes and dtypes, and the choice."""


def choose(shape: Shape, x: Any, *layers: Layer) -> Call | None:
    is_special = private.has_foreign_dispatch_modes() or private.in_func_transform()
    has_values = type(x) in (Tensor, nn.Parameter) and is_floating(x) and not x.is_meta
    if is_special or not (has_values and x.dim() and x.numel()):
        return None
    # Deciding anew would take the host as long as the kernels' calls do.
    dtype = autocast.narrowed_dtype(x)
    modes = is_grad_enabled(), autocast.is_enabled(x.device.type), torch.is_autocast_enabled("cuda")
    traits = [
        shape,
        dtype,
        modes,
        x.dtype,
        x.device,
        x.shape[-1],
        x.requires_grad,
        x.is_contiguous(),
    ]
    parameters: list[Tensor] = []
    for weight, bias, adapters, _, base, original in layers:
        traits += weight is None, bias is None, base is None, original
        parameters += (each for each in (weight, bias) if each is not None)
        for a, b, _, dropout in adapters:
            traits.append(dropout)
            parameters += a, b
    if private.has_tangent((x, *parameters)):
        return None
    key = (*traits,)
    for are_alike, call in _choices.get(key, ()):
        if are_alike(*parameters):
            return call
    found = _choose(shape, x, dtype, layers, parameters)
    if found and all(map(is_floating, parameters)):
        if len(_choices) >= _MOST_KINDS:
            _choices.clear()
        entry = private.likeness_test(*parameters), found
        _choices[key] = [entry, *_choices.get(key, ())][:_MOST_SHAPES]
    return found


def _choose(
    shape: Shape, x: Tensor, dtype: torch.dtype, layers: Sequence[Layer], parameters: Sequence[Any]
) -> Call | None:
    weights, biases, adapters, *_ = zip(*layers, strict=True)
    calls_base = not are_plain_layers(weights, biases)
    if calls_base:
        if len(layers) > 1 or layers[0].base is None or not adapters[0]:
            return None
        layers = (layers[0]._replace(weight=None, bias=None),)
    if shape.activation and weights[0].shape != weights[1].shape:
        return None

    first = layers[:2] if shape.activation else layers
    drawn = [_suits(layer, x.shape[-1], x.dtype, dtype, x.device) for layer in first]
    drawn += [
        _suits(each, len(weights[0]), dtype, dtype, x.device) for each in layers[len(first) :]
    ]
    if None in drawn:
        return None

    copies = False
    if is_grad_enabled() and private.any_requires_grad(x, *parameters):
        saves = _saves_input(first, drawn, x.dtype)
        if not (saves or shape.activation):  # We would save x, and so take more memory.
            return None
        copies = not any(saves) and x.dtype == dtype and x.is_contiguous()
    return functools.partial(_run, _Choice(shape, dtype, drawn, copies, calls_base))


def _saves_input(layers: Sequence[Layer], drawn: Sequence[Any], dtype: torch.dtype) -> list[bool]:
    """For each trained weight and `a`: whether the original saves x itself, and not a new tensor.

    If none does, the model is free to overwrite x before the backward.
    """
    return [
        *(True for each in layers if each.weight is not None and each.weight.requires_grad),
        *(
            own_dtype == dtype and not adapter.dropout
            for layer, own_dtype in zip(layers, drawn, strict=False)
            for adapter in layer.adapters
            if adapter.a.requires_grad
        ),
    ]


def _suits(
    layer: Layer, features: int, given: torch.dtype, dtype: torch.dtype, device: torch.device
) -> torch.dtype | None:
    """If our kernels can take the layer in `dtype`, gives the dtype of its dropout's input."""
    weight, bias, adapters, _, _, original = layer
    if weight is not None and not (
        (weight.shape[1], weight.device) == (features, device)
        and (bias is None or (bias.dtype, bias.device) == (weight.dtype, device))
    ):
        return None
    for a, b, _, dropout in adapters:
        if not (
            are_plain_layers((a, b), (None, None))
            and a.dtype == b.dtype == adapters[0].a.dtype
            and a.device == b.device == device
            and a.shape == (b.shape[1], features)
            and b.shape[0] == (adapters[0].b if weight is None else weight).shape[0]
            and 0 <= dropout < 1
        ):
            return None
    own = (original, adapters[0].a.dtype) if adapters else (None, dtype)
    autocasts = autocast.is_enabled(device.type) and dtype in _HALVES
    weight_dtype = None if weight is None else weight.dtype
    return _rehearse(*own, given, weight_dtype, dtype, autocasts, torch.is_autocast_enabled("cuda"))


@functools.lru_cache(maxsize=1024)
def _rehearse(
    original: Original | None,
    adapter: torch.dtype,
    x: torch.dtype,
    weight: torch.dtype | None,
    dtype: torch.dtype,
    autocasts: bool,
    _: bool,
) -> torch.dtype | None:
    """Runs the layer's own code on tiny tensors of these dtypes. It must return what ours would.

    Without a `weight`, the base's result decides the dtype. The last argument is only a part of the
    cache's key: some of peft's layers ask whether autocast is on for CUDA.
    """
    if autocasts:
        is_taken = {weight or x, adapter} <= {*_HALVES, torch.float32}
    else:
        # bfloat16 has the range of float32. In float16, a float32 adapter's gradients could vanish.
        is_rounded = (adapter, dtype) == (torch.float32, torch.bfloat16)
        is_taken = weight in (None, dtype) and (adapter == dtype or is_rounded)
    if not (is_taken and original):
        return x if is_taken else None
    dropped = [x]

    def dropout(tensor: Tensor) -> Tensor:
        dropped.append(tensor.dtype)
        return tensor

    def ones(dtype: torch.dtype | None, *shape: int) -> Any:
        return dtype and torch.ones(shape, dtype=dtype, device="cpu")

    mode = torch.autocast(
        "cpu", dtype if autocasts else None, enabled=autocasts, cache_enabled=False
    )
    try:
        with private.without_modes(), mode:
            tensors = ones(x, 1, 2), ones(weight, 2, 2), ones(weight, 2)
            result = original(*tensors, ones(adapter, 1, 2), ones(adapter, 2, 1), dropout)
    except PROBE_ERRORS:
        return None
    return dropped[-1] if result.dtype == (dtype if weight else x) else None


def _mask(x: Tensor, dtype: torch.dtype, p: float) -> Tensor:
    """The one that `F.dropout(x.to(dtype), p)` would draw, as a matrix.

    That depends on the layout and the dtype of its input, but not on the values.
    """
    if not x.is_cuda:
        return as_rows(F.dropout(torch.ones_like(x, dtype=dtype), p).bool()).contiguous()
    model = x.detach() if x.dtype == dtype else torch.empty_like(x, dtype=dtype)
    return as_rows(torch.native_dropout(model, p, True)[1]).contiguous()


def _masks(x: Tensor, layer: Layer, dtype: torch.dtype) -> list[Tensor | None]:
    return [_mask(x, dtype, each.dropout) if each.dropout else None for each in layer.adapters]


def _group(layers: Sequence[Layer], masks: Sequence[Any], dtype: torch.dtype) -> Group:
    """Only under autocast can a tensor have a dtype that the kernels do not take."""
    weights, biases, owned, *_ = zip(*layers, strict=True)
    adapters = [each for own in owned for each in own]
    a, b, scales, dropouts = zip(*adapters, strict=True) if adapters else [()] * 4
    if weights[0] is not None and {each.dtype for each in weights} != {dtype}:
        weights, biases = (_narrowed(each) for each in (weights, biases))
    if not {each.dtype for each in a} <= {dtype, torch.float32}:
        a, b = _narrowed(a), _narrowed(b)
    boosts = [1 / (1 - each) for each in dropouts]
    return Group(weights, biases, a, b, masks, scales, boosts, [*map(len, owned)])


def _narrowed(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(t if t is None else autocast.narrowed([t], t.device.type)[0] for t in tensors)


def _run(choice: _Choice, x: Tensor, *layers: Layer) -> Any:
    (activation, is_value_first), dtype, drawn, copies, calls_base = choice
    if calls_base:
        return _after_base(choice, x, *layers)
    count, step = 2 if activation else len(layers), -1 if is_value_first else 1
    masks = [_masks(x, layers[i], drawn[i]) for i in range(count)[::step]][::step]
    first, last = _group(layers[:count], [mask for own in masks for mask in own], dtype), None
    if layers[count:]:
        drops = any(each.dropout for each in layers[2].adapters)
        shape = *x.shape[:-1], layers[0].weight.shape[0]
        product = x.new_empty(shape, dtype=drawn[2]) if drops else x
        last = _group(layers[2:], _masks(product, layers[2], drawn[2]), dtype)
        del product
    x = x if x.dtype == dtype else x.to(dtype)
    results = run(Block(first, activation, last), x.contiguous(), copies)
    return results if len(results) > 1 else results[0]


def _after_base(choice: _Choice, x: Tensor, layer: Layer) -> Tensor:
    """The base, such as a quantised layer, runs as it is."""
    result, dtype = layer.base(x), choice.dtype
    shape = *x.shape[:-1], layer.adapters[0].b.shape[0]
    joins = is_floating(result, [dtype]) and result.shape == shape and result.device == x.device
    joins = joins and result.is_contiguous() and not private.has_tangent((result,))
    rest = Layer(None, as_rows(result) if joins else None, layer.adapters)
    group = _group([rest], _masks(x, layer, choice.dropout_dtypes[0]), dtype)
    (total,) = run(Block(group), x.to(dtype).contiguous(), choice.copies)
    return total if joins else (result + total).to(result.dtype)
