"""Calls of an operator at any size, for `python -m fused_ops` and the contract tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fused_ops._runtime.torch_private import Schema, overload


@dataclass(frozen=True)
class Sample:
    """One call of an operator. Calling the sample with its differentiable tensors runs it."""

    id: str
    name: str
    tensors: tuple[str, ...] = ("x",)
    """The differentiable parameters."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Other arguments. A function stands for what it makes of the first tensor."""
    sums: bool = False
    """Whether it adds terms up, so that its last bits may depend on the layout."""
    eager: Callable[..., Any] | None = None
    """What a user would write for `arguments`. The self-check times an operator's first sample."""
    suffix: str = "default"
    """The overload's name."""
    schema: Schema = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        vars(self)["schema"] = Schema(self.overload)

    @property
    def op(self) -> Any:
        packet = getattr(torch.ops.fused_ops, self.name)
        return packet if self.suffix == "default" else self.overload

    @property
    def overload(self) -> Any:
        return overload(f"{self.name}.{self.suffix}")

    def named_options(self, x: Tensor) -> dict[str, Any]:
        return {name: o(x) if callable(o) else o for name, o in self.options.items()}

    def named_arguments(self, *tensors: Tensor) -> dict[str, Any]:
        return dict(zip(self.tensors, tensors, strict=True)) | self.named_options(tensors[0])

    def arguments(self, *tensors: Tensor) -> tuple[Any, ...]:
        """By position, without the defaults at the end."""
        named, schema = self.named_arguments(*tensors), self.schema
        count = 1 + max(schema.names.index(name) for name in named)
        return tuple(
            named.get(name, default)
            for name, default in zip(schema.names[:count], schema.defaults, strict=False)
        )

    def __call__(self, *tensors: Tensor) -> Any:
        return self.op(*self.arguments(*tensors))

    def companions(self, x: Tensor) -> list[Tensor]:
        """The other differentiable tensors of a call on `x`, laid out like it."""
        return [2 * torch.randn_like(x) for _ in self.tensors[1:]]

    def inputs(
        self,
        device: str,
        shape: Sequence[int] = (4, 6, 16),
        dtype: torch.dtype = torch.float32,
        requires_grad: bool = False,
    ) -> list[Tensor]:
        x = 2 * torch.randn(shape, device=device, dtype=dtype)
        return [tensor.requires_grad_(requires_grad) for tensor in (x, *self.companions(x))]

    def scaled(self, columns: int) -> tuple["Sample", int]:
        """The sample whose widest rows have that many columns, and its first tensor's columns."""
        return self, columns
