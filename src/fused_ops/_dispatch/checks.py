"""The checks that operators share, for fake tensors and references.

csrc/ops makes the same ones.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, SupportsFloat, SupportsIndex

import torch
from torch import Tensor

from fused_ops._dispatch.layout import is_known_true

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
WIDEST_ROW = 2**24


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic."""
    return torch.promote_types(dtype, torch.float32)


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, SupportsFloat)


def _is_int(value: Any) -> bool:
    if isinstance(value, Tensor):
        return _is_number(value) and not value.is_floating_point()
    return isinstance(value, SupportsIndex)


# The Python types that PyTorch accepts for each type in a schema.
_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "Tensor": ("a tensor", torch.overrides.is_tensor_like),
    "float": ("a number", _is_number),
    "int": ("an int", _is_int),
    "bool": ("a bool", lambda value: value is None or _is_number(value)),
    "str": ("a str", lambda value: isinstance(value, str | bytes)),
    "ScalarType": ("a dtype", lambda value: isinstance(value, torch.dtype)),
    "List[int]": (
        "ints",
        lambda value: isinstance(value, tuple | list) and all(map(_is_int, value)),
    ),
}


class Checks:
    """Checks one operator's arguments, and names that operator in its messages."""

    def __init__(self, op: str) -> None:
        self.op = op

    def fail(self, message: str, error: type[Exception] = ValueError) -> NoReturn:
        raise error(f"fused_ops.{self.op}: {message}")

    def types(self, types: Mapping[str, str], values: Mapping[str, Any]) -> None:
        """Checks the options against `types`, which are spelled as in a schema."""
        for name, value in values.items():
            kind = types[name].removeprefix("Optional[")
            is_optional = kind != types[name]
            words, fits = _TYPES[kind.removesuffix("]") if is_optional else kind]
            if not (fits(value) or (is_optional and value is None)):
                wanted, got = words + " or None" * is_optional, type(value).__name__
                self.fail(f"{name} must be {wanted}, but got {got}", TypeError)
            if isinstance(value, Tensor) and not kind.startswith("Tensor"):
                self.not_trained(name, value)

    def not_trained(self, name: str, option: Tensor) -> None:
        if option.requires_grad and torch.is_grad_enabled():
            got = "a tensor that needs a gradient, and would get none"
            self.fail(f"{name} must be a number, but got {got}. Pass {name}.item()", TypeError)

    def choice(self, name: str, value: str, choices: Collection[str]) -> None:
        if value not in choices:
            listed = ", ".join(f"'{choice}'" for choice in choices)
            self.fail(f"{name} must be one of {listed}, but got '{value}'")

    def index(self, name: str, index: int, count: int) -> None:
        if is_known_true(index < -count) or is_known_true(index >= count):
            self.fail(f"{name} must be in [{-count}, {count - 1}], but got {index}", IndexError)

    def dense(self, name: str, tensor: Tensor) -> None:
        if tensor.is_nested and tensor.layout == torch.strided:
            self.fail(f"{name} is a nested tensor, and so must have layout torch.jagged")
        if tensor.layout != torch.strided:
            self.fail(f"{name} must have layout torch.strided, but got {tensor.layout}")

    def floating(self, name: str, tensor: Tensor) -> None:
        self.dense(name, tensor)
        self.floating_dtype(name, tensor.dtype)

    def floating_dtype(self, name: str, dtype: torch.dtype) -> None:
        if dtype not in FLOAT_DTYPES:
            self.fail(f"{name} must be float16, bfloat16, float32 or float64, but got {dtype}")

    def integer(self, name: str, tensor: Tensor) -> None:
        self.dense(name, tensor)
        if tensor.dtype not in (torch.int64, torch.int32):
            self.fail(f"{name} must be int64 or int32, but got {tensor.dtype}")

    def shape(self, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        differs = (is_known_true(a != b) for a, b in zip(tensor.shape, shape, strict=False))
        if tensor.dim() != len(shape) or any(differs):
            self.fail(f"{name} must have shape {list(shape)}, but got {list(tensor.shape)}")

    def broadcasts_to(self, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.dim() > len(shape) or any(
            is_known_true(m != n) and is_known_true(m != 1) for m, n in sizes
        ):
            self.fail(f"{name} must broadcast to shape {list(shape)}, but got {list(tensor.shape)}")

    def has_dimensions(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() == 0:
            self.fail(f"{name} must have at least one dimension, but got a scalar")

    def rows(self, name: str, tensor: Tensor) -> None:
        """Checks a tensor whose rows a kernel takes whole."""
        self.floating(name, tensor)
        self.has_dimensions(name, tensor)
        if is_known_true(tensor.shape[-1] > WIDEST_ROW):
            self.fail(f"{name} must have at most {WIDEST_ROW} features, but got {tensor.shape[-1]}")

    def same_device(self, name: str, tensor: Tensor, model_name: str, model: Tensor) -> None:
        if tensor.device != model.device:
            where = f"{model.device} like {model_name}"
            self.fail(f"{name} must be on {where}, but got {tensor.device}")

    def like_x(self, name: str, tensor: Tensor, x: Tensor) -> None:
        self.dense(name, tensor)
        if tensor.dtype != x.dtype:
            self.fail(f"{name} must be {x.dtype} like x, but got {tensor.dtype}")
        self.same_device(name, tensor, "x", x)

    def layer(
        self, prefix: str, x: Tensor, inputs: int, weight: Tensor, bias: Tensor | None
    ) -> None:
        """Checks the weight and the bias of a linear layer."""
        self.like_x(f"{prefix}weight", weight, x)
        if weight.dim() != 2 or is_known_true(weight.shape[1] != inputs):
            shapes = f"[out_features, {inputs}], but got {list(weight.shape)}"
            self.fail(f"{prefix}weight must have shape {shapes}")
        if bias is not None:
            self.like_x(f"{prefix}bias", bias, x)
            self.shape(f"{prefix}bias", bias, weight.shape[:1])

    def broadcast(self, first_name: str, first: Tensor, second_name: str, second: Tensor) -> None:
        """Checks that two tensors have floating-point dtypes and broadcast together."""
        self.floating(first_name, first)
        self.floating(second_name, second)
        both = f"{first_name} and {second_name}"
        devices = [t.device for t in (first, second) if t.dim() > 0 or t.device.type != "cpu"]
        if len(set(devices)) > 1:
            self.fail(f"{both} must be on one device, but got {first.device} and {second.device}")
        for a, b in zip(reversed(first.shape), reversed(second.shape), strict=False):
            if is_known_true(a != b) and is_known_true(a != 1) and is_known_true(b != 1):
                shapes = f"{list(first.shape)} and {list(second.shape)}"
                self.fail(f"{both} must broadcast together, but got shapes {shapes}")
