"""Each way in which the losses cut up their rows and classes."""

import pytest
import torch
from bounds import check_cross_entropy
from helpers import assert_same, over_dtypes
from loss_helpers import assert_held_to_eager, head, targets

from fused_ops import linear_cross_entropy

pytestmark = pytest.mark.usefixtures("poisoned")


@over_dtypes()
@pytest.mark.parametrize("classes", [1, 3, 8, 40, 264, 1000, 2052, 8192, 8200, 50257, 300000])
def test_classes(device, dtype, classes):
    for rows in (1, 3 + 5000 // classes):
        logits = 3 * torch.randn(rows, classes, dtype=dtype, device=device)
        target = targets(device, rows, classes)
        check_cross_entropy(logits, target)
        check_cross_entropy(logits, target.int(), -100, "none", 0.1, 5.0, 1e-2)


def test_more_rows_than_one_block_adds(device):
    logits = torch.randn(70001, 8, dtype=torch.bfloat16, device=device)
    check_cross_entropy(logits, targets(device, 70001, 8))


def test_targets_of_any_layout(device):
    logits, target = torch.randn(6, 4, 16, device=device), targets(device, 48, 16).view(4, 12)
    for each in (target[:, ::2].T, target[0, :4].expand(6, 4)):
        check_cross_entropy(logits, each, -100, "none")
        check_cross_entropy(logits.transpose(0, 1), each.T, -100, "none")


# From 8,192 classes, Hopper has the softmax in its epilogue. Those tiles are ragged in each way.
@over_dtypes()
@pytest.mark.parametrize(
    "shape", [(1, 8, 1), (5, 3, 7), (300, 72, 1001), (3, 264, 8193), (300, 72, 8333)], ids=str
)
def test_linear(device, dtype, shape):
    target = targets(device, shape[0], shape[2])
    for bias, reduction in [(False, "mean"), (True, "none")]:
        tensors = head(device, dtype, *shape, bias=bias)
        loss, *_ = assert_held_to_eager(tensors, target, reduction=reduction)
        x, weight, *rest = tensors
        assert_same(linear_cross_entropy(x, weight, target, *rest, reduction=reduction), loss)


@pytest.mark.parametrize("spread", [30.0, 1000.0])
def test_linear_with_tiles_far_apart(device, spread):
    x, weight, bias = head(device, torch.bfloat16, 300, 64, 8333, bias=True)
    x[::3] *= spread
    bias[4000:] -= spread
    assert_held_to_eager([x, weight, bias], targets(device, 300, 8333), z_loss=1e-4)
    bias -= 4 * spread
    assert_held_to_eager([x, weight, bias], targets(device, 300, 8333))


@over_dtypes([torch.bfloat16, torch.float32])
def test_linear_layouts(device, dtype):
    x, weight, bias = head(device, dtype, 24, 32, 8200, bias=True)
    target = targets(device, 24, 8200)
    for tensors in (
        [x.T.contiguous().T, weight, bias],
        [x, weight.T.contiguous().T, bias.repeat_interleave(2)[::2]],
        [torch.cat([x, x], 1)[:, 8:40], torch.cat([weight, weight], 1)[:, 32:], bias],
        [x[:, 1:], weight[:, 1:], bias[:1].expand(8200)],
        [x[:1].expand(24, 32), weight],
    ):
        assert_held_to_eager(tensors, target)
    rows = x.view(4, 6, 32).transpose(0, 1)
    losses = linear_cross_entropy(rows, weight, target.view(4, 6).T.int(), reduction="none")
    expected = linear_cross_entropy(x, weight, target, reduction="none").view(4, 6).T
    torch.testing.assert_close(losses, expected)


@pytest.mark.parametrize("shape", [(0, 8, 5), (4, 0, 5)], ids=str)
def test_linear_without_rows_or_features(device, shape):
    x, weight, bias = (torch.ones(size, device=device) for size in (shape[:2], shape[:0:-1], 5))
    assert_held_to_eager([x, weight, bias], targets(device, shape[0], 5), reduction="sum")
