"""Runs the operators on DTensors, each rank on its own shards. Importing this is slow."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.layout import dense_strides
from fused_ops._dispatch.operator import Operator, as_tuple, on_meta
from fused_ops._dispatch.registration import register_subclass
from fused_ops._dispatch.sharding import Labels


def _placements(labels: Labels, splits: Labels, otherwise: Placement) -> list[Placement]:
    def place(split: Hashable | None) -> Placement:
        if split is None:
            return Replicate()
        return Shard(labels.index(split)) if split in labels else otherwise

    return [place(split) for split in splits]


def _distributed(checks: Checks, args: Sequence[Any]) -> list[Any]:
    """Scalars, masks and targets may be plain tensors, which every rank is taken to hold."""
    mesh = next(arg for arg in args if isinstance(arg, DTensor)).device_mesh

    def lift(arg: Any) -> Any:
        if isinstance(arg, DTensor) and arg.device_mesh != mesh:
            checks.fail(f"DTensors must be on one mesh, but got {mesh} and {arg.device_mesh}")
        if isinstance(arg, DTensor) or not isinstance(arg, Tensor):
            return arg
        if arg.dim() > 0 and arg.is_floating_point():
            checks.fail("got a DTensor and a plain tensor. Convert that with distribute_tensor")
        return DTensor.from_local(arg, mesh, [Replicate()] * mesh.ndim)

    return [lift(arg) for arg in args]


def _own_part(size: int, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> tuple[int, int]:
    """This rank's first index along a dimension that these split, and the number of shards."""
    first = 0
    for mesh_dim in mesh_dims:
        step = -(-size // mesh.size(mesh_dim))
        start = min(step * mesh.get_local_rank(mesh_dim), size)
        first, size = first + start, min(step, size - start)
    return first, math.prod(map(mesh.size, mesh_dims))


def _run(operator: Operator, *given: Any) -> Any:
    args = _distributed(operator.checks, given)
    # An error should give the shapes of whole tensors, not of shards.
    whole = as_tuple(operator.checked_fake(*map(on_meta, args)))
    rule, local, mesh = operator.sharding(*args), vars(operator.named(args)), args[0].device_mesh
    if rule.instead:
        return rule.instead(*args)
    tensors = {name: local[name] for name in rule.arguments if local[name] is not None}

    def split_of(mesh_dim: int) -> Hashable | None:
        placed = ((rule.arguments[name], t.placements[mesh_dim]) for name, t in tensors.items())
        labels = (labels[p.dim] for labels, p in placed if type(p) is Shard)
        return next((label for label in labels if label is not None), None)

    splits = [split_of(d) for d in range(mesh.ndim)]
    gathered = splits
    if rule.in_parts and rule.in_parts[0] in splits:
        label, rule_for = rule.in_parts
        name = next(name for name in tensors if label in rule.arguments[name])
        size = tensors[name].shape[rule.arguments[name].index(label)]
        rule = rule_for(*_own_part(size, mesh, [d for d, s in enumerate(splits) if s == label]))
        gathered = [None if split == label else split for split in splits]
    for name, tensor in tensors.items():
        labels = rule.arguments[name]
        shards = tensor.redistribute(mesh, _placements(labels, splits, Replicate()))
        local[name] = shards.to_local(grad_placements=_placements(labels, splits, Partial()))

    def join(shard: Tensor, labels: Labels, shape: Sequence[int]) -> Tensor:
        placements, strides = _placements(labels, splits, Partial()), tuple(dense_strides(shape))
        joined = DTensor.from_local(
            shard.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides
        )
        if gathered is splits:
            return joined
        return joined.redistribute(mesh, _placements(labels, gathered, Partial()))

    call = partial(rule.local, operator.overload) if rule.local else operator.overload
    shapes = rule.shapes or [result.shape for result in whole]
    results = tuple(map(join, as_tuple(call(*local.values())), rule.results, shapes))
    if rule.finish:
        return rule.finish(*results)
    return results if len(results) > 1 else results[0]


register_subclass(DTensor, _run)
