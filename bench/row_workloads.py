"""The norms and the rotary embedding, beside transformers' formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import Workload, liger_rival, ops


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rms_norm(
    rows: int, width: int, dtype: torch.dtype = torch.bfloat16, training: bool = False
) -> Workload:
    return Workload(
        f"rms_norm {rows}x{width}",
        ops.rms_norm,
        plain_rms_norm,
        [(rows, width)],
        dtype,
        training,
        rivals={"aten": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6)}
        | liger_rival("rms_norm", "LigerRMSNormFunction", 1e-6, 0.0, "llama", False),
        weights=[(width,)],
    )


def add_rms_norm(
    rows: int, width: int, dtype: torch.dtype = torch.bfloat16, training: bool = False
) -> Workload:
    def plain(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return plain_rms_norm(total := x + residual, weight), total

    return Workload(
        f"add_rms_norm {rows}x{width}",
        ops.add_rms_norm,
        plain,
        [(rows, width)] * 2,
        dtype,
        training,
        weights=[(width,)],
        passes_over_inputs=2,  # The backward reads the sum, and writes one gradient for both.
        results=2,
    )


def layer_norm(
    rows: int, width: int, dtype: torch.dtype = torch.bfloat16, training: bool = False
) -> Workload:
    return Workload(
        f"layer_norm {rows}x{width}",
        ops.layer_norm,
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        [(rows, width)],
        dtype,
        training,
        weights=[(width,)] * 2,
    )


def add_layer_norm(
    rows: int, width: int, dtype: torch.dtype = torch.bfloat16, training: bool = False
) -> Workload:
    def plain(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return F.layer_norm(total := x + residual, weight.shape, weight, bias), total

    return Workload(
        f"add_layer_norm {rows}x{width}",
        ops.add_layer_norm,
        plain,
        [(rows, width)] * 2,
        dtype,
        training,
        weights=[(width,)] * 2,
        passes_over_inputs=2,
        results=2,
    )


def _plain_modulated_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def modulated_norm(batch: int, tokens: int, width: int, training: bool = False) -> Workload:
    return Workload(
        f"modulated_norm {batch}x{tokens}x{width}",
        ops.modulated_norm,
        _plain_modulated_norm,
        [(batch, tokens, width), *[(batch, 1, width)] * 2],
        torch.bfloat16,
        training,
    )


def add_modulated_norm(batch: int, tokens: int, width: int, training: bool = False) -> Workload:
    def plain(x: Tensor, residual: Tensor, gate: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        return _plain_modulated_norm(total := residual + gate * x, *others), total

    return Workload(
        f"add_modulated_norm {batch}x{tokens}x{width}",
        ops.add_modulated_norm,
        plain,
        [*[(batch, tokens, width)] * 2, *[(batch, 1, width)] * 3],
        torch.bfloat16,
        training,
        results=2,
    )


def group_norm(
    batch: int, channels: int, side: int, is_last: bool = False, training: bool = False
) -> Workload:
    """With SiLU, in 32 groups. Each direction must read its inputs twice."""

    def images(x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2) if is_last else x

    return Workload(
        f"group_norm {batch}x{channels}x{side}x{side}{', channels-last' * is_last}",
        lambda x, weight, bias: ops.group_norm(images(x), 32, weight, bias, 1e-5, "silu"),
        lambda x, weight, bias: F.silu(F.group_norm(images(x), 32, weight, bias)),
        [(batch, side, side, channels) if is_last else (batch, channels, side, side)],
        torch.bfloat16,
        training,
        weights=[(channels,)] * 2,
        passes_over_inputs=6,
        forward_passes=2,
    )


def _plain_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotary_qk(
    batch: int,
    length: int,
    heads: tuple[int, int] = (32, 8),
    size: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    training: bool = False,
) -> Workload:
    """On transposed views of the projections, as attention layers have them."""

    def ours(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return ops.rotary_qk(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    def plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return tuple(_plain_rotary(x.transpose(1, 2), cos, sin) for x in (q, k))

    return Workload(
        f"rotary_qk {batch}x{length}x({heads[0]}+{heads[1]})x{size}",
        ours,
        plain,
        [(batch, length, count, size) for count in heads],
        dtype,
        training,
        extras=lambda device: list(torch.randn(2, length, size, dtype=dtype, device=device)),
        passes_over_inputs=2,
        results=2,
    )


def rms_rotary(
    batch: int,
    length: int,
    heads: int = 16,
    size: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    training: bool = False,
) -> Workload:
    """On a transposed view of the projection, as attention layers have it."""
    return Workload(
        f"rms_rotary {batch}x{length}x{heads}x{size}",
        lambda x, weight, cos, sin: ops.rms_rotary(x.transpose(1, 2), weight, cos, sin),
        lambda x, weight, *tables: _plain_rotary(
            plain_rms_norm(x, weight).transpose(1, 2), *tables
        ),
        [(batch, length, heads, size)],
        dtype,
        training,
        extras=lambda device: list(torch.randn(2, length, size, dtype=dtype, device=device)),
        weights=[(size,)],
    )
