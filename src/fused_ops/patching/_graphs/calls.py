"""What a graph depends on besides the model: a call's arguments, and PyTorch's settings."""

import enum
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from fused_ops._runtime import torch_private as private
from fused_ops._runtime.overrides import runs_eagerly

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


class EagerError(Exception):
    """Says why a call is not replayed."""


def is_plain(value: Any) -> bool:
    return type(value) in PLAIN or isinstance(value, enum.Enum)


def plain_key(value: Any) -> Any:
    """A key that tells 1, 1.0 and True apart, and 0.0 from -0.0, and under which NaN equals NaN."""
    return type(value), value.hex() if type(value) is float else value


class Arguments:
    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.given = args, kwargs
        self.tensors: list[Tensor] = []
        """The tensors among the arguments, each only once."""
        self._places: dict[int, int] = {}
        self.key = self._key_of(self.given)
        """Equal for calls that one graph can serve."""
        devices = {tensor.device for tensor in self.tensors}
        if len(devices) != 1:
            raise EagerError("its arguments have no tensor, or are on several devices")
        self.device = devices.pop()

    def _key_of(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            if id(value) in self._places:
                return self._places[id(value)]
            self._places[id(value)] = len(self.tensors)
            self.tensors.append(value)
            # A slice of a growing tensor has new strides each time, but they keep their order.
            is_usual = value.is_contiguous()
            order = () if is_usual else sorted(range(value.dim()), key=value.stride().__getitem__)
            return value.shape, value.dtype, *order
        if type(value) in (tuple, list):
            return type(value), *map(self._key_of, value)
        if type(value) is dict:
            return dict, *((name, self._key_of(item)) for name, item in value.items())
        if is_plain(value):
            return plain_key(value)
        raise EagerError(f"it takes a {type(value).__name__}")

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        """The same arguments in new containers, with these tensors in place of the call's own."""

        def rebuilt(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(rebuilt, value))
            if type(value) is dict:
                return {name: rebuilt(item) for name, item in value.items()}
            return tensors[self._places[id(value)]] if type(value) is Tensor else value

        return Arguments(*rebuilt(self.given))


def check_context() -> None:
    if torch.is_grad_enabled():
        raise EagerError("gradients are enabled")
    has_modes = private.has_function_modes() or private.count_dispatch_modes()
    if has_modes or not runs_eagerly() or private.in_func_transform() or private.in_dual_level():
        raise EagerError("a global hook, a mode or a transform is active")


def settings() -> Hashable:
    """PyTorch's settings that choose a kernel or a precision."""
    return tuple(_settings())


def _settings() -> Iterator[Hashable]:
    for device in ("cuda", "cpu"):
        yield torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    yield torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    yield cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    yield cuda.cudnn_sdp_enabled(), *private.attention_priorities()
    yield cudnn.enabled, cudnn.benchmark, cudnn.deterministic
    yield cuda.matmul.fp32_precision, cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    yield cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.matmul.allow_fp16_accumulation
    yield cuda.matmul.allow_bf16_reduced_precision_reduction
    yield (
        torch.backends.mha.get_fastpath_enabled(),
        torch.nn.functional.scaled_dot_product_attention,
    )
