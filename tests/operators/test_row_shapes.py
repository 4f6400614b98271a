"""Each way in which the norms and the rotary embedding cut up their rows."""

import pytest
import torch
from bounds import (
    check_add_rms_norm,
    check_layer_norm,
    check_rms_norm,
    check_rms_rotary,
    check_rotary,
)
from helpers import over_dtypes

pytestmark = pytest.mark.usefixtures("poisoned")

# From part of a pack, over a few lanes, warps and a block, to several blocks.
WIDTHS = [1, 3, 8, 24, 64, 128, 264, 768, 1027, 1152, 2048, 5120, 8200, 16384, 18432, 40001, 131072]


def check_norms(device, dtype, *shape):
    x, residual = torch.randn(2, *shape, dtype=dtype, device=device)
    weight, bias = torch.randn(2, shape[-1], dtype=dtype, device=device)
    check_rms_norm(x, weight)
    check_add_rms_norm(x, residual, weight)
    check_layer_norm(x, weight, bias)


@over_dtypes()
@pytest.mark.parametrize("width", WIDTHS)
def test_norm_widths(device, dtype, width):
    for rows in (1, 3 + 9000 // width):
        check_norms(device, dtype, rows, width)


@pytest.mark.parametrize("shape", [(70001, 8), (40003, 128), (1500, 2048), (300, 20000)], ids=str)
def test_more_rows_than_run_at_once(device, shape):
    check_norms(device, torch.bfloat16, *shape)


def test_parameters_of_any_layout(device):
    x, memory = torch.randn(5, 64, device=device), torch.randn(200, device=device)
    for weight in (memory[1:65], memory[:128:2], memory[:1].expand(64)):
        check_layer_norm(x, weight, weight)


@over_dtypes()
@pytest.mark.parametrize("pairs", ["halves", "adjacent"])
@pytest.mark.parametrize(
    ("features", "width"),
    [(2, None), (10, None), (72, None), (128, None), (8, 4), (80, 32), (88, 64), (7, 2), (16, 0)],
)
def test_rotary_widths(device, dtype, pairs, features, width):
    turned = features if width is None else width
    for q_heads, k_heads, size in [(5, 1, turned), (8, 3, turned // 2), (2, 0, turned)]:
        projection = torch.randn(2, 19, q_heads + k_heads + 1, features, dtype=dtype, device=device)
        q, k, _ = projection.transpose(1, 2).split([q_heads, k_heads, 1], 1)
        cos, sin = torch.randn(2, 2, 1, 19, size, dtype=dtype, device=device)
        check_rotary([q, k], cos, sin, pairs, width)
        check_rotary([q.contiguous()], cos[0].float(), sin[0].float(), pairs, width)


@over_dtypes()
@pytest.mark.parametrize("pairs", ["halves", "adjacent"])
@pytest.mark.parametrize(
    ("features", "width"),
    [
        (16, None),
        (48, None),
        (128, None),
        (512, None),
        (256, 64),
        (80, 32),
        (16, 0),
        (528, None),
        (10, None),
        (7, 2),
    ],
)
def test_rms_rotary_widths(device, dtype, pairs, features, width):
    turned = features if width is None else width
    for heads, size in [(5, turned), (8, turned // 2), (1, turned), (0, turned)]:
        projection = torch.randn(2, 19, heads + 1, features, dtype=dtype, device=device)
        x, weight = projection.transpose(1, 2)[:, :heads], projection[0, 0, 0]
        cos, sin = torch.randn(2, 2, 1, 19, size, dtype=dtype, device=device)
        check_rms_rotary(x, weight, cos, sin, 1e-6, 0.0, pairs, width)
        tables = cos[0].float(), sin[0].float()
        check_rms_rotary(x.contiguous(), weight.float(), *tables, 0.0, 1.0, pairs, width)
        check_rms_rotary(x, None, cos[0, 0, 0], sin[0, 0, 0], 0.5, 0.0, pairs, width)


def test_more_heads_than_run_at_once(device):
    x = torch.randn(3, 1001, 7, 64, dtype=torch.bfloat16, device=device).transpose(1, 2)
    check_rms_rotary(x, x[0, 0, 0], x[:, :1], x[:, 1:2])
