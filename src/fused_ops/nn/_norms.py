"""RMS, layer and group norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops import channels, norms
from fused_ops._dispatch.checks import Checks
from fused_ops.channels._group_norm import check_group_options
from fused_ops.nn._options import checks_of


def _feature_count(checks: Checks, normalized_shape: int | Sequence[int]) -> int:
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    if len(sizes) != 1 or not isinstance(sizes[0], int) or sizes[0] < 0:
        checks.fail(
            f"normalized_shape must be the last dimension's size, but got {normalized_shape}"
        )
    return sizes[0]


class RMSNorm(nn.Module):
    """`fused_ops.rms_norm`. It loads the state dict of `torch.nn.RMSNorm`, and of transformers'.

    The weight starts at `1 - offset`. Gemma's needs `offset=1`.
    """

    __constants__ = ("normalized_shape", "eps", "offset")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        checks = checks_of(self, "rms_norm", eps=eps, offset=offset)
        norms.check_options(checks, eps, offset)
        self.normalized_shape = (_feature_count(checks, normalized_shape),)
        self.eps, self.offset = float(eps), float(offset)
        weight = torch.empty(self.normalized_shape, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1 - self.offset)

    def forward(self, x: Tensor) -> Tensor:
        return norms.rms_norm(x, self.weight, self.eps, self.offset)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, offset={self.offset}"


class LayerNorm(nn.LayerNorm):
    """`fused_ops.layer_norm`, with the arguments and the state dict of `torch.nn.LayerNorm`."""

    def __init__(self, normalized_shape: int | Sequence[int], *args: Any, **kwargs: Any) -> None:
        checks = Checks("nn.LayerNorm")
        super().__init__(_feature_count(checks, normalized_shape), *args, **kwargs)
        norms.check_options(checks_of(self, "layer_norm", eps=self.eps), self.eps)
        self.eps = float(self.eps)

    def forward(self, input: Tensor) -> Tensor:
        return norms.layer_norm(input, self.weight, self.bias, self.eps)


class GroupNorm(nn.GroupNorm):
    """`fused_ops.group_norm`, with the arguments and the state dict of `torch.nn.GroupNorm`."""

    __constants__ = [*nn.GroupNorm.__constants__, "activation"]  # noqa: RUF012

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        *args: Any,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        checks = checks_of(self, "group_norm", groups=num_groups, eps=eps, activation=activation)
        check_group_options(checks, num_channels, num_groups, eps, activation)
        super().__init__(num_groups, num_channels, float(eps), *args, **kwargs)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return channels.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"
