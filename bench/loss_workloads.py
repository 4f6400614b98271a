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


def _plain_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.linear(x, weight).float().log_softmax(-1).gather(1, target[:, None])[:, 0]


def linear_log_probs(rows: int, features: int, classes: int, frozen: bool = False) -> Workload:
    """The entropy is computed too, but gets no gradient. Its rival gives only the losses."""

    def extras(device: str) -> list[Tensor]:
        weight = torch.randn(classes, features, device=device).mul_(features**-0.5).bfloat16()
        return [*[weight] * frozen, torch.randint(classes, (rows,), device=device)]

    return Workload(
        f"linear_log_probs {rows}x{features}x{classes}{' frozen' * frozen}",
        lambda *tensors: ops.linear_log_probs(*tensors)[0],
        _plain_log_probs,
        [(rows, features)],
        torch.bfloat16,
        training=True,
        extras=extras,
        rivals={"losses": lambda *tensors: ops.linear_cross_entropy(*tensors, reduction="none")},
        weights=[(classes, features)] * (not frozen),
        has_ceiling=False,
    )
