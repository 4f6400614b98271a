"""The private kernels of a decoding step's graph."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_ops  # noqa: F401

attend = torch.ops.fused_ops._few_queries_attention
append = torch.ops.fused_ops._append_to_cache


@pytest.fixture
def gpu(gpu):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("these kernels need Ampere or later")
    return gpu


def mask_of(kind, batch, heads, queries, length, dtype):
    if kind == "none":
        return None
    if kind == "terms":
        terms = torch.randn(batch, heads, queries, length).to(dtype)
        return terms.where(torch.rand(terms.shape) < 0.8, torch.finfo(dtype).min).index_fill(
            3, torch.tensor(0), 0
        )
    ends = torch.randint(length, (batch, 1, 1, 1))
    return (torch.arange(length) <= ends) & (torch.arange(length) > ends - 300)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["none", "window", "terms"])
@pytest.mark.parametrize(
    "sizes",  # Batch, heads, heads of keys, queries, keys, and the widths of keys and of values.
    [
        (1, 32, 8, 1, 256, 64, 64),
        (2, 3, 3, 1, 1, 8, 8),
        (3, 4, 2, 5, 37, 80, 80),
        (1, 16, 1, 1, 20000, 128, 128),
        (2, 4, 4, 2, 1031, 192, 128),
        (2, 8, 1, 1, 513, 256, 256),
        (70, 8, 8, 1, 600, 32, 72),
    ],
    ids=str,
)
def test_attention(gpu, sizes, kind, dtype):
    batch, heads, key_heads, queries, length, key_width, value_width = sizes
    with torch.device(gpu):
        query = (2 * torch.randn(batch, queries, heads, key_width)).to(dtype).transpose(1, 2)
        key = torch.randn(batch, key_heads, length + 3, key_width).to(dtype)[:, :, 3:]
        value = torch.randn(batch, key_heads, length, value_width).to(dtype)
        mask = mask_of(kind, batch, heads, queries, length, dtype)
    (actual,) = attend(query, key, value, mask, 0.1)
    wide = [each.double() for each in (query, key, value)]
    wide_mask = mask.double() if kind == "terms" else mask
    expected = F.scaled_dot_product_attention(*wide, wide_mask, scale=0.1, enable_gqa=True)
    assert actual.is_contiguous()
    assert (actual - expected).norm() <= torch.finfo(dtype).eps / 2 * expected.norm()
    assert_close(actual.double(), expected, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("length", [40, 4000])
def test_hidden_keys_and_nan(gpu, length):
    query, key, value = (torch.randn(3, 1, n, 16, device=gpu).half() for n in (1, length, length))
    mask = torch.ones(3, 1, 1, length, dtype=torch.bool, device=gpu)
    mask[0], key[1, 0, 20, 3] = False, torch.nan
    (result,) = attend(query, key, value, mask, 1.0)
    assert not result[0].any()
    assert result[1].isnan().all()
    assert result[2].isfinite().all()


def test_attention_declines_what_it_cannot_do(device):
    x = torch.randn(2, 2, 4, 16, device=device).half()
    flags = torch.ones(5, dtype=torch.bool, device=device)
    for query, key, mask in [
        (x.float(), x.float(), None),
        (x[..., :12], x[..., :12], None),
        (x[..., 4:12], x[..., 4:12], None),
        (x, x[:1], None),
        (x.repeat(1, 1, 9, 1), x, None),
        (x, x, flags),
    ]:
        assert attend(query, key, key, mask, 1.0) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("place", [0, 6, 7, -1])
def test_append(gpu, dtype, place):
    caches = [torch.randn(3, 5, 7, width, device=gpu).to(dtype) for width in (16, 264)]
    tokens = [torch.randn(3, 1, 5, 512, device=gpu).to(dtype).transpose(1, 2) for _ in caches]
    tokens = [token[..., : cache.shape[3]] for token, cache in zip(tokens, caches, strict=True)]
    expected = [each.clone() for each in caches]
    for cache, token in zip(expected, tokens, strict=True) if 0 <= place < 7 else ():
        cache[:, :, place] = token[:, :, 0]
    position = torch.tensor(place, device=gpu)
    assert append(*caches, *tokens, position)
    assert not append(*caches, tokens[0], tokens[1].double(), position)
    assert_close(caches, expected, rtol=0, atol=0)
