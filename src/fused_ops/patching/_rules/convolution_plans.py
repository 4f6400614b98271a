"""Decides at each call whether a group norm or a chain takes the tensors, and runs it.

The result has the dtype and the layout that PyTorch's own steps would give. A chain has:

- stages, each with its addend or None, `group_norm`'s other arguments, and a convolution
- in a convolution: its weight, its bias, and its stride, padding and dilation
- an ending: the residual, its convolution or None, whether it is the first term, and a factor
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, channels_last, is_grad_enabled
from torch.backends import cudnn

from fused_ops._dispatch import autocast
from fused_ops._dispatch.operator import Call
from fused_ops._runtime import torch_private as private
from fused_ops.channels._between_convolutions import add_channels, add_group_norm
from fused_ops.patching._fusing.choices import remembered
from fused_ops.patching._fusing.formula import formula_of
from fused_ops.patching._fusing.match import Fused, Plan
from fused_ops.patching._fusing.probes import is_floating
from fused_ops.patching._rules.sizes import is_worth_a_node
from fused_ops.patching._tracing.steps import steps_in

_FORMATS = {4: channels_last, 5: torch.channels_last_3d}


def has_channels_last(x: Tensor) -> bool:
    """Whether PyTorch's norms and convolutions see it as channels-last.

    Unlike a sum, they also look at the stride of a batch of one.
    """
    is_innermost = x.dim() > 3 and x.stride(1) == 1 and x.stride(-1) > 1
    return is_innermost and x.stride(0) >= x.shape[2] * x.stride(2)


def is_dense(x: Any) -> bool:
    if not (is_floating(x) and 3 <= x.dim() <= 5 and x.numel() and x.shape[1] > 1):
        return False
    return x.is_contiguous() or x.dim() == 3 or x.is_contiguous(memory_format=_FORMATS[x.dim()])  # type: ignore[no-any-return]


@functools.cache
def _torchs_norm(
    device: torch.device, rank: int, is_last: bool, autocasts: bool
) -> tuple[bool, bool]:
    """Whether PyTorch's result is channels-last, and whether it is widened. Releases differ."""
    with private.without_modes(), torch.no_grad():
        x = torch.ones([2] * rank, dtype=torch.float16, device=device)
        x = x.contiguous(memory_format=_FORMATS[rank]) if is_last else x
        result = F.group_norm(x, 1)
    return not result.is_contiguous(), result.dtype != x.dtype


def are_vectors(x: Tensor, size: int, autocasts: bool, *vectors: Any) -> bool:
    return all(
        each is None
        or (
            is_floating(each)
            and each.shape == (size,)
            and each.device == x.device
            and (
                each.dtype == x.dtype or (autocasts and torch.float64 not in (each.dtype, x.dtype))
            )
        )
        for each in vectors
    )


def _takes_norm(x: Tensor, channels: int, autocasts: bool, groups: int, *vectors: Any) -> bool:
    return channels % groups == 0 and are_vectors(x, channels, autocasts, *vectors)


def _needs_copy(x: Tensor, is_exposed: bool, *trained: Any) -> bool:
    """PyTorch saves a copy if it changes the layout or the dtype. Then models may overwrite x."""
    is_copied = not x.is_contiguous() or (x.itemsize == 2 and autocast.is_enabled(x.device.type))
    return is_exposed and is_copied and is_grad_enabled() and private.any_requires_grad(x, *trained)


def plan_by(fused: Fused, decide: Callable[..., Call | None]) -> Plan:
    """`decide` gets the match's arguments, once for each kind of call. So does what it returns."""
    tensors = [*dict.fromkeys(steps_in(fused.match.arguments))]
    arguments_of = formula_of(tensors, fused.match.arguments).function
    known = remembered(lambda *given: decide(*arguments_of(*given)))

    def choose(*given: Any) -> Call | None:
        """Without cuDNN, the layout of a convolution's result follows other rules."""
        return known(*given) if cudnn.enabled and not private.in_dual_level() else None

    return Plan(choose, tensors, fused.match.arguments)


def plan_norm(fused: Fused) -> Plan:
    is_exposed = fused.match.arguments[0] in fused.exposed

    def decide(x: Any, groups: int, weight: Any, bias: Any, *_: Any) -> Call | None:
        autocasts = autocast.is_enabled(x.device.type)
        if not (is_dense(x) and x.numel() > len(x) * x.shape[1]):
            return None
        if not _takes_norm(x, x.shape[1], autocasts, groups, weight, bias):
            return None
        if not is_worth_a_node(x, weight, bias):
            return None
        is_last, widens = _torchs_norm(x.device, x.dim(), has_channels_last(x), autocasts)
        prepare = Tensor.clone if _needs_copy(x, is_exposed, weight, bias) else None
        prepare = Tensor.float if widens and x.itemsize == 2 else prepare  # type: ignore[assignment]
        return lambda x, *others: add_group_norm(
            prepare(x) if prepare else x, *others, None, None, is_last
        )

    return plan_by(fused, decide)


def _size_after(sizes: Sequence[int], weight: Tensor, options: Sequence[Any]) -> Sequence[int]:
    if options[1] == "same":
        return sizes
    stride, padding, dilation = (
        (each, each) if type(each) is int else (0, 0) if each == "valid" else (each[0], each[-1])
        for each in options
    )
    return [
        (sizes[d] + 2 * padding[d] - dilation[d] * (weight.shape[2 + d] - 1) - 1) // stride[d] + 1
        for d in (0, 1)
    ]


def _shape_after(x: Tensor, shape: Any, convolution: Any, autocasts: bool) -> tuple[int, ...]:
    """The shape of the convolution's result, or nothing if we do not take that convolution."""
    weight, bias, options = convolution
    if not (is_floating(weight) and weight.dim() == 4 and weight.shape[1] == shape[1]):
        return ()
    if not are_vectors(x, len(weight), autocasts, bias) or weight.shape[0] < 2:
        return ()
    return shape[0], weight.shape[0], *_size_after(shape[2:], weight, options)


def _takes_images(x: Any) -> bool:
    """In float64, the layout of a convolution's result on a GPU follows other rules."""
    return is_dense(x) and x.dim() == 4 and not (x.is_cuda and x.itemsize == 8)


def _takes_chain(x: Any, stages: Any, ending: Any) -> bool:
    if not _takes_images(x):
        return False
    autocasts, shape = autocast.is_enabled(x.device.type), x.shape
    dtype = autocast.narrowed_dtype(x)
    if x.dtype not in (dtype, torch.float32):
        return False
    for addend, (groups, weight, bias, *_), convolution in stages:
        if shape[2] * shape[3] < 2 or not _takes_norm(x, shape[1], autocasts, groups, weight, bias):
            return False
        if addend is not None and not (
            is_floating(addend)
            and addend.shape in ((shape[0], shape[1], 1, 1), (1, shape[1], 1, 1))
            and addend.dtype in (dtype, x.dtype)
            and addend.device == x.device
        ):
            return False
        if not (shape := _shape_after(x, shape, convolution, autocasts)):
            return False
    if not ending:
        return True
    residual, shortcut, _, _ = ending
    if not (is_dense(residual) and residual.dim() == 4 and residual.device == x.device):
        return False
    own = _shape_after(x, residual.shape, shortcut, autocasts) if shortcut else residual.shape
    return bool(own == shape)


def _prefers_channels_last(x: Tensor, weight: Tensor) -> bool:
    """Whether to run the block channels-last.

    cuDNN's kernels for the tensor cores need that layout, and otherwise transpose their input and
    result. Either way the weight is transposed for each call. cuDNN does that more cheaply than
    PyTorch, so a convolution is left as it is unless its weight is much smaller than its images.
    """
    is_narrow = autocast.narrowed_dtype(x).itemsize == 2
    has_tensor_cores = is_narrow or cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return x.is_cuda and has_tensor_cores and x.numel() >= 2 * weight.numel()


def plan_chain(fused: Fused) -> Plan:
    first, all_stages, _ = fused.match.arguments
    is_exposed = first in fused.exposed
    are_addends_exposed = [addend in fused.exposed for addend, *_ in all_stages]

    def decide(x: Any, stages: Any, ending: Any) -> Call | None:
        if not (_takes_chain(x, stages, ending) and is_worth_a_node(x, *stages[0][1][1:3])):
            return None
        autocasts, is_last = autocast.is_enabled(x.device.type), has_channels_last(x)
        prefers_last, layouts = _prefers_channels_last(x, stages[0][2][0]), []
        for _, _, (weight, _, _) in stages:
            is_last = _torchs_norm(x.device, 4, is_last, autocasts)[0] or has_channels_last(weight)
            layouts.append(prefers_last or is_last)
        copies = [each and is_grad_enabled() for each in are_addends_exposed]
        outward = None if ending and ending[2] else is_last  # A sum has its first term's layout.
        copies_input = _needs_copy(x, is_exposed, *stages[0][1][1:3])
        return functools.partial(
            _chain, copies_input, [*zip(layouts, copies, strict=True)], outward
        )

    return plan_by(fused, decide)


def _chain(
    copies_input: bool, choices: Any, outward: bool | None, x: Tensor, stages: Any, ending: Any
) -> Any:
    x, pending_bias = x.clone() if copies_input else x, None
    for (addend, norm, (weight, bias, options)), (is_last, copies) in zip(
        stages, choices, strict=True
    ):
        x = add_group_norm(x, *norm, pending_bias, addend.clone() if copies else addend, is_last)
        x, pending_bias = F.conv2d(x, weight, None, *options), bias
    no_ending: Any = None, None, False, 1.0
    residual, shortcut, _, factor = ending or no_ending
    if shortcut:
        residual = F.conv2d(residual, shortcut[0], None, *shortcut[2])
    return add_channels(x, pending_bias, residual, shortcut and shortcut[1], factor, outward)


def _upsampled_convolution(x: Tensor, resizing: dict[str, Any], convolution: Any) -> Any:
    """cuDNN would hold the enlarged images and the result in both layouts at once."""
    weight, bias, options = convolution
    x = F.interpolate(x, **resizing)
    if x.numel() <= x.shape[:2].numel() or not _prefers_channels_last(x, weight):
        return F.conv2d(x, weight, bias, *options)
    is_last = has_channels_last(x)
    x = x if is_last else add_channels(x, None, None, None, 1.0, True)
    x = F.conv2d(x, weight, None, *options)
    return add_channels(x, bias, None, None, 1.0, is_last or has_channels_last(weight))


def plan_upsampled(fused: Fused) -> Plan:
    def decide(x: Any, _: Any, convolution: Any) -> Call | None:
        autocasts = autocast.is_enabled(x.device.type)
        is_taken = _takes_images(x) and _shape_after(x, x.shape, convolution, autocasts)
        return _upsampled_convolution if is_taken else None

    return plan_by(fused, decide)
