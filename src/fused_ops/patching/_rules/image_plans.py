"""Decides at each call whether the fusions of `images.py` take the tensors. None has a backward."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch import autocast
from fused_ops._dispatch.checks import WIDEST_ROW
from fused_ops._dispatch.operator import Call
from fused_ops._runtime import torch_private as private
from fused_ops.channels._between_convolutions import activate_channels, channel_norm
from fused_ops.patching._fusing.formula import formula_of
from fused_ops.patching._fusing.match import Fused, Plan
from fused_ops.patching._fusing.probes import PROBE_ERRORS, is_floating
from fused_ops.patching._rules.convolution_plans import (
    are_vectors,
    has_channels_last,
    is_dense,
    plan_by,
)
from fused_ops.patching._tracing.steps import steps_in


class ChannelNorm(NamedTuple):
    is_centred: bool
    eps: float = 0.0
    least_length: float | None = None
    """For `F.normalize`, which divides by a position's length, or by this if that is less."""
    factor: float = 1.0


def _takes(x: Any, *others: Any) -> bool:
    """For an inference on images whose layout every layer of PyTorch would see alike."""
    if not is_dense(x) or x.shape[1] > WIDEST_ROW or x.numel() == len(x) * x.shape[1]:
        return False
    is_trained = is_grad_enabled() and private.any_requires_grad(x, *others)
    return not is_trained and x.is_contiguous() != has_channels_last(x)


def plan_batch_norm(fused: Fused) -> Plan:
    def decide(x: Any, *others: Any) -> Call | None:
        *vectors, _, residual, _ = others
        if not _takes(x, *others) or not are_vectors(x, x.shape[1], x.itemsize == 2, *vectors):
            return None
        # PyTorch refuses other mixes, and that error is to stay.
        dtypes = {each.dtype for each in vectors if each is not None}
        is_taken = dtypes in ({x.dtype}, {torch.float32}) and (
            residual is None or (is_floating(residual) and _traits(residual) == _traits(x))
        )
        return activate_channels if is_taken else None

    return plan_by(fused, decide)


def _traits(x: Tensor) -> Any:
    return x.shape, x.stride(), x.dtype, x.device


def _activated_convolution(x: Tensor, weight: Tensor, bias: Tensor, options: Any, name: str) -> Any:
    result = F.conv2d(x, weight, None, *options)
    return activate_channels(result, None, None, None, bias, 0.0, None, name)


def plan_activated_convolution(fused: Fused) -> Plan:
    def decide(x: Any, weight: Any, bias: Any, *_: Any) -> Call | None:
        if not (_takes(x, weight, bias) and is_floating(weight) and x.dim() == 4 == weight.dim()):
            return None
        is_taken = are_vectors(x, len(weight), autocast.is_enabled(x.device.type), bias)
        return _activated_convolution if is_taken and 1 < len(weight) <= WIDEST_ROW else None

    return plan_by(fused, decide)


def _is_by_channel(x: Tensor, parameter: Any) -> bool:
    shape = x.shape[1], *[1] * (x.dim() - 2)
    return parameter is None or (
        is_floating(parameter)
        and parameter.shape in (shape, (1, *shape))
        and parameter.device == x.device
    )


def plan_channel_norm(fused: Fused) -> Plan:
    """The original steps run once on a corner of the images, which shows their result's dtype."""
    tensors = [*dict.fromkeys(steps_in(fused.match.arguments))]
    is_closed = {*fused.inputs} == {*tensors}  # Else the steps take a dtype from elsewhere.
    original = formula_of(tensors, fused.result).function if is_closed else None

    def decide(x: Any, weight: Any, bias: Any, options: Any, activation: Any) -> Call | None:
        if not (_takes(x, weight, bias) and _is_by_channel(x, weight) and _is_by_channel(x, bias)):
            return None
        corner = x[(slice(2), slice(None), *[slice(2)] * (x.dim() - 2))]
        try:
            with private.without_modes():
                given = (each for each in (weight, bias) if each is not None)
                expected: Any = original(corner.clone(), *given) if original else None
        except PROBE_ERRORS:
            return None
        if not is_floating(expected) or has_channels_last(expected) != has_channels_last(x):
            return None
        norm, dtype = ChannelNorm(*options), expected.dtype
        wide = torch.promote_types(x.dtype, dtype)
        root = 1.0 if norm.least_length is None else math.sqrt(x.shape[1])
        numbers = norm.is_centred, norm.eps, (norm.least_length or 0) / root, norm.factor / root

        def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any) -> Any:
            vectors = (each if each is None else each.flatten() for each in (weight, bias))
            return channel_norm(x.to(wide), *vectors, *numbers, activation).to(dtype)

        return run

    return plan_by(fused, decide)
