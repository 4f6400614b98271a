"""The operators as modules."""

import torch
from torch import Tensor, nn

from fused_ops._checks import Checks
from fused_ops._plain_linear import suit_fusion
from fused_ops.gated import act_mul, glu
from fused_ops.linear import gated_mlp, linear_glu
from fused_ops.masked import broadcast_mask
from fused_ops.reductions import gelu_sum
from fused_ops.reference import ACTIVATIONS
from fused_ops.welsch import welsch_loss

__all__ = ["GEGLU", "BroadcastMask", "GatedMLP", "GeluSum", "SwiGLU", "WelschLoss"]


class _GatedLayers(nn.Module):
    """Runs a fused operator on its children's weights while they are plain `nn.Linear`s.

    Otherwise it calls them, so that adapters, hooks and quantisation keep their effect.
    """

    __constants__ = ("activation", "_script_is_fused")

    def __init__(self, activation: str) -> None:
        super().__init__()
        Checks(f"nn.{type(self).__name__}").choice("activation", activation, ACTIVATIONS)
        self.activation = activation
        self._script_is_fused = False

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._fused(x) if self._script_is_fused else self._unfused(x)
        return self._fused(x) if self._can_fuse() else self._unfused(x)

    def __prepare_scriptable__(self) -> nn.Module:
        self._script_is_fused = self._can_fuse()
        return self

    def _can_fuse(self) -> bool:
        raise NotImplementedError

    def _fused(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _unfused(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class _PackedGLU(_GatedLayers):
    def __init__(self, dim_in: int, dim_out: int, bias: bool, activation: str) -> None:
        super().__init__(activation)
        self.proj = nn.Linear(dim_in, 2 * dim_out, bias)

    def _can_fuse(self) -> bool:
        return suit_fusion(self.proj)

    def _fused(self, x: Tensor) -> Tensor:
        return linear_glu(x, self.proj.weight, self.proj.bias, self.activation)

    def _unfused(self, x: Tensor) -> Tensor:
        return glu(self.proj(x), self.activation)


class GEGLU(_PackedGLU):
    """A projection and `geglu`. It loads the state dict of diffusers' `GEGLU`."""

    def __init__(self, dim_in: int, dim_out: int, bias: bool = True) -> None:
        super().__init__(dim_in, dim_out, bias, "gelu")


class SwiGLU(_PackedGLU):
    """A projection and `swiglu`. It loads the state dict of diffusers' `SwiGLU`."""

    def __init__(self, dim_in: int, dim_out: int, bias: bool = True) -> None:
        super().__init__(dim_in, dim_out, bias, "silu")


class GatedMLP(_GatedLayers):
    """`gated_mlp`. It loads the state dict of a Llama ("silu") or a Gemma ("gelu_tanh") MLP."""

    def __init__(self, dim: int, hidden_dim: int, activation: str, bias: bool = False) -> None:
        super().__init__(activation)
        self.gate_proj = nn.Linear(dim, hidden_dim, bias)
        self.up_proj = nn.Linear(dim, hidden_dim, bias)
        self.down_proj = nn.Linear(hidden_dim, dim, bias)

    def _can_fuse(self) -> bool:
        return suit_fusion(self.gate_proj, self.up_proj, self.down_proj)

    def _fused(self, x: Tensor) -> Tensor:
        return gated_mlp(
            x,
            self.gate_proj.weight,
            self.up_proj.weight,
            self.down_proj.weight,
            self.activation,
            self.gate_proj.bias,
            self.up_proj.bias,
            self.down_proj.bias,
        )

    def _unfused(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(
            act_mul(self.gate_proj(x), self.up_proj(x), self.activation)
        )
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class WelschLoss(nn.Module):
    """`fused_ops.welsch_loss` with fixed options."""

    def __init__(self, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__()
        Checks("nn.WelschLoss").welsch(beta, reduction)
        self.reduction = reduction
        self.beta = float(beta)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return welsch_loss(input, target, self.beta, self.reduction)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}, beta={self.beta}"


class GeluSum(nn.Module):
    """`fused_ops.gelu_sum` with fixed options."""

    def __init__(self, dim: int = 0, keepdim: bool = False, approximate: str = "none") -> None:
        super().__init__()
        Checks("nn.GeluSum").approximation(approximate)
        self.dim = dim
        self.keepdim = keepdim
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu_sum(x, self.dim, self.keepdim, self.approximate)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}, approximate={self.approximate!r}"


class BroadcastMask(nn.Module):
    """`fused_ops.broadcast_mask` with a copy of its mask in a buffer, which follows `.to()`.

    The state dict holds the mask only if `persistent` is set.
    """

    mask: Tensor

    def __init__(self, mask: Tensor, src: int = 0, persistent: bool = False) -> None:
        super().__init__()
        checks = Checks("nn.BroadcastMask")
        if not isinstance(mask, Tensor):
            got = type(mask).__name__
            checks.fail(f"mask must be a tensor, but got {got}. Pass torch.tensor(mask)", TypeError)
        checks.boolean(mask)
        self.register_buffer("mask", mask.clone(), persistent=persistent)
        self.src = src

    def forward(self, x: Tensor) -> Tensor:
        return broadcast_mask(x, self.mask, self.src)

    def extra_repr(self) -> str:
        return f"mask of shape {list(self.mask.shape)}, src={self.src}"
