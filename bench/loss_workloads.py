"""The output loss with its backward, beside transformers' formula."""

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import Formula, Workload, ops


def _plain_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def cross_entropy(rows: int, classes: int, dtype: torch.dtype = torch.bfloat16) -> Workload:
    """Liger is no rival here, since it overwrites the logits."""
    return Workload(
        f"cross_entropy {rows}x{classes}",
        ops.cross_entropy,
        _plain_loss,
        [(rows, classes)],
        dtype,
        training=True,
        extras=lambda device: [torch.randint(classes, (rows,), device=device)],
    )


def _liger_loss() -> dict[str, Formula]:
    if not importlib.util.find_spec("liger_kernel"):
        return {}
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return {"liger": liger_fused_linear_cross_entropy}


def linear_cross_entropy(rows: int, features: int, classes: int) -> Workload:
    return Workload(
        f"linear_cross_entropy {rows}x{features}x{classes}",
        ops.linear_cross_entropy,
        lambda x, weight, target: _plain_loss(F.linear(x, weight), target),
        [(rows, features)],
        torch.bfloat16,
        training=True,
        extras=lambda device: [torch.randint(classes, (rows,), device=device)],
        rivals=_liger_loss(),
        weights=[(classes, features)],
        has_ceiling=False,
        uncapturable=("liger",),
    )
