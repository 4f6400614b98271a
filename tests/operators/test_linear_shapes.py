"""The linear operators on ragged shapes and odd layouts. `make sanitize` runs these too."""

import random
from dataclasses import replace

import pytest
import torch
from cases import LINEAR_CASES, LORA, over_cases
from helpers import HALVES, assert_same, over_dtypes, result_and_grads
from linear_helpers import (
    FUSED_SHAPES,
    GLU,
    MLP,
    assert_within_bound,
    paths,
    require_hopper,
    sized,
    squared_errors,
)

pytestmark = pytest.mark.usefixtures("poisoned")


def padded(x, before, after):
    return x.new_full((*x.shape[:-1], before + x.shape[-1] + after), torch.nan)[
        ..., before : before + x.shape[-1]
    ].copy_(x)


def reversed_dims(x):
    dims = list(reversed(range(x.dim())))
    return x.permute(dims).contiguous().permute(dims)


LAYOUTS = {
    "aligned_view": lambda x: padded(x, 8, 16),
    "misaligned": lambda x: padded(x, 1, 7),
    "odd_row_stride": lambda x: padded(x, 0, 3),
    "every_second": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "reversed_dims": reversed_dims,
    "repeated": lambda x: x[:1].expand(x.shape),
    "rows_apart": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]] if x.dim() > 1 else x,
}


@over_cases([*LINEAR_CASES, replace(LORA, rank=24)])
@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [2, 25])
def test_every_layout(device, case, dtype, rows):
    case = replace(case, width=40, outputs=24)
    tensors = case.inputs(device, (3, rows, 72), dtype)
    grad = torch.randn_like(case(*tensors))
    for name, lay_out in LAYOUTS.items():
        for changed in range(len(tensors) + 1):
            print(name, changed)  # Shown if it fails.
            views = [lay_out(t) if i == changed else t for i, t in enumerate([*tensors, grad])]
            originals = [view.clone() for view in views]
            assert_within_bound(squared_errors(case, views[:-1], views[-1]), dtype)
            assert_same(views, originals)
            assert case(*views[:-1]).is_contiguous()


@over_cases(LINEAR_CASES)
@pytest.mark.parametrize(
    ("shape", "width", "outputs"),
    [
        ((0, 8), 8, 8),
        ((3, 0, 8), 8, 8),
        ((4, 0), 8, 8),
        ((4, 8), 0, 8),
        ((4, 8), 8, 0),
        ((8,), 1, 1),
    ],
)
def test_empty_and_least(device, case, shape, width, outputs):
    case = replace(case, width=width, outputs=outputs)
    tensors = case.inputs(device, shape, torch.bfloat16)
    assert_within_bound(squared_errors(case, tensors), torch.bfloat16)
    assert case(*(tensor.to("meta") for tensor in tensors)).shape == case(*tensors).shape


@over_cases(LINEAR_CASES)
@over_dtypes()
def test_random_shapes(device, case, dtype):
    generator = random.Random(0)
    errors = 0
    for _ in range(12):
        step = generator.choice([8, 8, 8, 2, 1])
        features, width = (step * generator.randint(1, 300 // step) for _ in "kd")
        errors += squared_errors(
            *sized(case, (generator.randint(1, 200), features, width), device, dtype)
        )
    assert_within_bound(errors, dtype)


@over_cases([case for case in LINEAR_CASES if case.gate != "even"])
@over_dtypes(HALVES)
@pytest.mark.parametrize("tile", FUSED_SHAPES)
def test_each_hopper_kernel(gpu, case, dtype, tile):
    require_hopper()
    case, tensors = sized(case, FUSED_SHAPES[tile], gpu, dtype)
    assert paths(case, tensors).forward.fused
    assert paths(case, tensors).backward.fused == (
        case.name == "gated_mlp" and tile in ("usual", "deep")
    )
    assert_within_bound(squared_errors(case, tensors), dtype)
    assert_same(case(*tensors), result_and_grads(case, tensors)[0])


@over_cases(LINEAR_CASES)
@over_dtypes(HALVES)
def test_few_rows(gpu, case, dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    generator, errors = random.Random(0), 0
    for rows in range(1, 17):
        width = generator.choice([1, 8]) * generator.randint(80, 300)
        features = 8 * generator.randint(5, min(600, 2 * width))
        call, (x, *parameters) = sized(case, (rows, features, width), gpu, dtype)
        assert paths(call, [x, *parameters]).forward.fused
        errors += squared_errors(call, [x, *parameters])
        result = call(x, *parameters)
        with torch.autograd.graph.save_on_cpu():
            assert_same(result_and_grads(call, [x, *parameters])[0], result)
        if case.name != "gated_mlp":  # cuBLAS may do its last layer.
            x[:-1] = torch.nan
            assert_same([call(x, *parameters)[-1], call(x[-1], *parameters)], [result[-1]] * 2)
    assert_within_bound(errors, dtype)


@over_cases([GLU, MLP])
def test_hopper_kernels_read_views_in_place(gpu, case):
    require_hopper()
    case, tensors = sized(case, FUSED_SHAPES["usual"], gpu, torch.bfloat16)
    views = [LAYOUTS["aligned_view"](tensor) for tensor in tensors]
    assert paths(case, views) == paths(case, tensors)
    grad = case(*tensors).normal_()
    for lay_out in (LAYOUTS["aligned_view"], LAYOUTS["misaligned"], LAYOUTS["repeated"]):
        assert_within_bound(squared_errors(case, views, lay_out(grad)), torch.bfloat16)
