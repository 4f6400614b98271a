"""The operators of hybrid models, beside transformers' code and flash-linear-attention."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from row_workloads import plain_rms_norm
from torch import Tensor
from workloads import Formula, Workload, ops


def gated_rms_norm(rows: int, width: int, training: bool = False) -> Workload:
    return Workload(
        f"gated_rms_norm {rows}x{width}",
        ops.gated_rms_norm,
        lambda x, gate, weight: (plain_rms_norm(x, weight) * F.silu(gate.float())).to(x.dtype),
        [(rows, width)] * 2,
        torch.bfloat16,
        training,
        weights=[(width,)],
    )


def causal_conv1d(batch: int, length: int, channels: int, training: bool = False) -> Workload:
    """Of width 4, with SiLU."""

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.conv1d(x.mT, weight[:, None], padding=3, groups=channels)[..., :length]).mT

    return Workload(
        f"causal_conv1d {batch}x{length}x{channels}",
        lambda x, weight: ops.causal_conv1d(x, weight, None, "silu")[0],
        plain,
        [(batch, length, channels)],
        torch.bfloat16,
        training,
        weights=[(channels, 4)],
    )


class _DeltaRule(Workload):
    def inputs(self, device: str) -> list[Tensor]:
        q, k, v, g, beta, *grads = super().inputs(device)
        return [q, k, v, F.logsigmoid(g.float() + 3), beta.sigmoid(), *grads]

    def contenders(self, device: str, compiled: bool = True) -> dict[str, Callable[..., object]]:
        """Compiling transformers' loop, which is unrolled, would take many minutes."""
        return super().contenders(device, compiled=False)


def _loop(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    loop = getattr(torch_chunk_gated_delta_rule, "__wrapped__", torch_chunk_gated_delta_rule)
    return loop(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]


def _of_fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]


def gated_delta_rule(
    batch: int, length: int, heads: int = 16, size: int = 128, training: bool = False
) -> Workload:
    # flash-linear-attention 0.6 refuses its backward on Hopper with Triton 3.4 to 3.7.
    has_fla = importlib.util.find_spec("fla") and not training
    rivals: dict[str, Formula] = {"fla": _of_fla} if has_fla else {}
    ours = partial(ops.gated_delta_rule, normalize=True)
    return _DeltaRule(
        f"gated_delta_rule {batch}x{length}x{heads}x{size}",
        lambda *tensors: ours(*tensors)[0],
        _loop,
        [(batch, length, heads, size)] * 3 + [(batch, length, heads)] * 2,
        torch.bfloat16,
        training,
        rivals=rivals,
        has_ceiling=False,
        uncapturable=("eager",),
    )
