"""Runs the operators on DTensors, each rank on its own shards. Importing this is slow.

As in einsum, a rule labels the dimensions of the arguments and of the result. Each dimension of the
mesh splits one label. An argument that lacks it is replicated, and its gradient is a partial sum.
So is a result that lacks it. A dimension labelled None is never split.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fused_ops import _torch_private as private
from fused_ops._checks import Checks
from fused_ops._layout import dense_strides
from fused_ops._registration import LIBRARY, OPERATORS, SUBCLASS_RULES, on_meta
from fused_ops.gated import glu

Labels = Sequence[Hashable | None]


@dataclass
class Rule:
    arguments: dict[int, Labels]
    """By position. The first that is sharded along a label decides the split."""
    result: Labels


def _packed(x: Tensor, dim: int) -> Rule:
    # Gate and value lie on different ranks, so a shard of the packed dimension is gathered.
    labels = [None if d == dim % x.dim() else d for d in range(x.dim())]
    return Rule({0: labels}, labels)


def _aligned(tensor: Tensor, shape: Sequence[int]) -> Labels:
    """The labels of a tensor that broadcasts to `shape`."""
    first = len(shape) - tensor.dim()
    return [d if size == shape[d] else None for d, size in enumerate(tensor.shape, first)]


def _binary(a: Tensor, b: Tensor, keeps_shape: bool = True) -> Rule:
    shape = torch.broadcast_shapes(a.shape, b.shape)
    return Rule({0: _aligned(a, shape), 1: _aligned(b, shape)}, range(len(shape) * keeps_shape))


def _gelu_sum(x: Tensor, dim: int, keepdim: bool, approximate: str) -> Rule:
    labels, summed = range(x.dim()), dim % max(x.dim(), 1)
    return Rule({0: labels}, [None if d == summed else d for d in labels if keepdim or d != summed])


def _broadcast_mask(x: Tensor, mask: Tensor, src: int) -> Rule:
    labels = [None, *range(1, x.dim())]
    return Rule({0: labels, 1: _aligned(mask, x.shape)}, labels)


def _linear(x: Tensor, parameters: dict[int, Labels], features: Hashable | None) -> Rule:
    rows = range(x.dim() - 1)
    return Rule({**parameters, 0: [*rows, None]}, [*rows, features])


_WEIGHT, _BIAS, _OUT_WEIGHT = ("hidden", None), ("hidden",), (None, "hidden")
_RULES: dict[str, Callable[..., Rule]] = {
    "geglu": lambda x, dim, *_: _packed(x, dim),
    "swiglu": lambda x, dim, *_: _packed(x, dim),
    "glu": lambda x, activation, dim, *_: _packed(x, dim),
    "act_mul": lambda gate, value, *_: _binary(gate, value),
    "welsch_loss": lambda a, b, beta, reduction: _binary(a, b, reduction == "none"),
    "gelu_sum": _gelu_sum,
    "broadcast_mask": _broadcast_mask,
    "linear_glu": lambda x, *_: _linear(x, {1: (None, None), 2: (None,)}, None),
    "linear_act_mul": lambda x, *_: _linear(
        x, {1: _WEIGHT, 2: _WEIGHT, 3: _BIAS, 4: _BIAS}, "hidden"
    ),
    "gated_mlp": lambda x, *_: _linear(
        x, {1: _WEIGHT, 2: _WEIGHT, 3: _OUT_WEIGHT, 5: _BIAS, 6: _BIAS}, None
    ),
}


def _placements(labels: Labels, splits: Labels, otherwise: Placement) -> list[Placement]:
    def place(split: Hashable | None) -> Placement:
        if split is None:
            return Replicate()
        return Shard(labels.index(split)) if split in labels else otherwise

    return [place(split) for split in splits]


def _on_shards(
    rule: Rule, args: Sequence[Any], shape: torch.Size, call: Callable[..., Tensor]
) -> Tensor:
    tensors = {i: args[i] for i in rule.arguments if args[i] is not None}
    mesh = args[0].device_mesh

    def split_of(mesh_dim: int) -> Hashable | None:
        placed = ((rule.arguments[i], tensor.placements[mesh_dim]) for i, tensor in tensors.items())
        labels = (labels[p.dim] for labels, p in placed if type(p) is Shard)
        return next((label for label in labels if label is not None), None)

    splits, local = [split_of(d) for d in range(mesh.ndim)], list(args)
    for i, tensor in tensors.items():
        labels = rule.arguments[i]
        shards = tensor.redistribute(mesh, _placements(labels, splits, Replicate()))
        local[i] = shards.to_local(grad_placements=_placements(labels, splits, Partial()))
    placements, strides = _placements(rule.result, splits, Partial()), tuple(dense_strides(shape))
    return DTensor.from_local(
        call(*local).contiguous(), mesh, placements, shape=shape, stride=strides
    )


def _distributed(name: str, args: Sequence[Any]) -> list[Any]:
    """Scalars and masks may be plain tensors, which every rank is taken to hold."""
    mesh = next(arg for arg in args if isinstance(arg, DTensor)).device_mesh

    def lift(arg: Any) -> Any:
        if isinstance(arg, DTensor) and arg.device_mesh != mesh:
            Checks(name).fail(f"DTensors must be on one mesh, but got {mesh} and {arg.device_mesh}")
        if isinstance(arg, DTensor) or not isinstance(arg, Tensor):
            return arg
        if arg.dim() > 0 and arg.dtype != torch.bool:
            Checks(name).fail(
                "got a DTensor and a plain tensor. Convert that with distribute_tensor"
            )
        return DTensor.from_local(arg, mesh, [Replicate()] * mesh.ndim)

    return [lift(arg) for arg in args]


def _share_of_mean(
    op: private.Overload, count: int, a: Tensor, b: Tensor, beta: float, _: str
) -> Tensor:
    own = math.prod(torch.broadcast_shapes(a.shape, b.shape))
    result: Tensor = op(a, b, beta, "mean") * (own / count) if own else op(a, b, beta, "sum")
    return result


def _run(overload: private.Overload, name: str, *given: Any) -> Tensor:
    """`name` is the public operator's, where `overload` is its twin for autocast."""
    args = _distributed(name, [*given, *private.defaults(overload)[len(given) :]])
    shape = OPERATORS[name].fake(*map(on_meta, args)).shape  # Errors speak of whole tensors.

    if name == "linear_glu" and not all(p.is_replicate() for p in args[1].placements):
        # The ranks still share the product. Only its result is gathered.
        rule = _linear(args[0], {1: _WEIGHT, 2: _BIAS}, "hidden")
        packed_shape = torch.Size([*shape[:-1], 2 * shape[-1]])
        return glu(_on_shards(rule, args[:3], packed_shape, F.linear), args[3], -1, args[4])
    if name == "gated_mlp" and args[7] is not None:
        return _run(overload, name, *args[:7]).add(args[7])  # Once, not in each partial sum.
    call: Callable[..., Tensor] = overload
    if name == "welsch_loss" and args[3] == "mean":
        count = math.prod(torch.broadcast_shapes(args[0].shape, args[1].shape))
        call = partial(_share_of_mean, overload, count) if count else call
    return _on_shards(_RULES[name](*args), args, shape, call)


def _register(name: str) -> None:
    overload = getattr(torch.ops.fused_ops, name).default
    run = partial(_run, overload, name.removeprefix("_").removesuffix("_widened"))
    # Where gradients are needed it runs above autograd, which then follows the communication.
    SUBCLASS_RULES[name][DTensor] = run
    torch.library.register_torch_dispatch(
        overload, DTensor, lambda cls, op, types, args, kwargs: run(*args), lib=LIBRARY
    )


for _name in OPERATORS:
    _register(_name)
