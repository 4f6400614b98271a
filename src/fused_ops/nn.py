"""The operators as modules."""

from torch import Tensor, nn

from fused_ops._checks import Checks
from fused_ops.masked import broadcast_mask
from fused_ops.reductions import gelu_sum
from fused_ops.welsch import welsch_loss

__all__ = ["BroadcastMask", "GeluSum", "WelschLoss"]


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
