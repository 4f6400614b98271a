"""linear_cross_entropy beside eager PyTorch."""

import torch
import torch.nn.functional as F
from helpers import result_and_grads

from fused_ops import linear_cross_entropy


def targets(device, rows, classes):
    """Every fifth is ignored. The first and the last class are among the others."""
    target = torch.randint(classes, (rows,), device=device)
    target[1::5], target[:1], target[2:3] = -100, classes - 1, 0
    return target


def head(device, dtype, rows, features, classes, spread=1.0, bias=False):
    """x and the parameters, whose logits have that spread."""
    weight = torch.randn(classes, features, device=device) * spread / features**0.5
    tensors = torch.randn(rows, features, device=device), weight, *[weight[:, 0] * 4][:bias]
    return [tensor.to(dtype) for tensor in tensors]


def eager(x, weight, target, bias=None, softcap=None, z_loss=0.0, **options):
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = F.cross_entropy(logits, target, **options)
    if not z_loss:
        return loss
    counts, reduction = target != options.get("ignore_index", -100), options.get("reduction")
    extra = z_loss * logits.logsumexp(-1).square() * counts
    return loss + {"none": extra, "sum": extra.sum()}.get(reduction, extra.sum() / counts.sum())


def outcome(function, tensors, target, grad=None, **options):
    return result_and_grads(lambda x, w, *b: function(x, w, target, *b, **options), tensors, grad)


def assert_held_to_eager(tensors, target, grad=None, **options):
    """The bound of the linear operators. A mean or sum is too few elements for it."""
    ours, theirs = (
        outcome(f, tensors, target, grad, **options) for f in (linear_cross_entropy, eager)
    )
    wide = [tensor.double() for tensor in tensors]
    exact = outcome(eager, wide, target, None if grad is None else grad.double(), **options)
    for got, other, want in zip(ours, theirs, exact, strict=True):
        assert (got.shape, got.dtype) == (other.shape, other.dtype)
        error, eagers, size = (t.double().norm() for t in (got - want, other - want, want))
        if tensors[0].element_size() > 2:
            assert error <= max(2 * eagers, 8 * torch.finfo(got.dtype).eps * size, 1e-12 * size)
        elif min(want.numel(), tensors[0].numel()) >= 16384 and want.dim() == 2:
            assert error <= 1.1 * eagers
        else:
            assert error <= max(2 * eagers, torch.finfo(tensors[0].dtype).eps * size)
    return ours
