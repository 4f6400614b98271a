"""Groups, gates and MLPs with adapters, on ragged shapes. `make sanitize` runs these too."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import HALVES, assert_same, over_dtypes

from fused_ops.lora._blocks import Block, run
from fused_ops.lora._group import Group

pytestmark = pytest.mark.usefixtures("poisoned")


def group(x, inputs, layers, drops, adapter_dtype):
    """Each layer is its number of outputs, and then its adapters' ranks."""

    def new(*shape, dtype=x.dtype):
        return (torch.randn(shape, device=x.device) * shape[-1] ** -0.5).to(dtype)

    adapters = [(outputs, rank) for outputs, *ranks in layers for rank in ranks]
    masks = [torch.rand(len(x), inputs, device=x.device) > 0.25 for _ in adapters]
    masks = [mask if drops and i != 1 else None for i, mask in enumerate(masks)]
    return Group(
        [new(outputs, inputs) for outputs, *_ in layers],
        [new(outputs) if i % 2 == 0 else None for i, (outputs, *_) in enumerate(layers)],
        [new(rank, inputs, dtype=adapter_dtype).requires_grad_() for _, rank in adapters],
        [new(*shape, dtype=adapter_dtype).requires_grad_() for shape in adapters],
        masks,
        [0.5 + i / 3 for i in range(len(adapters))],
        [1.0 if mask is None else 4 / 3 for mask in masks],
        [len(ranks) for _, *ranks in layers],
    )


def block(device, dtype, rows, inputs, first, last=None, *, gated=False, drops=False, wide=True):
    x = torch.randn(rows, inputs, device=device, dtype=dtype, requires_grad=True)
    options = drops, torch.promote_types(dtype, torch.float32) if wide else dtype
    last = last and group(x, first[0][0], [last], *options)
    return Block(group(x, inputs, first, *options), "silu" if gated or last else None, last), x


def in_float64(block, x):
    def layers(group, x):
        pairs = zip(group.weights, group.biases, strict=True)
        results = [F.linear(x, w.double(), b if b is None else b.double()) for w, b in pairs]
        for layer, a, b, mask, scale, boost in zip(group.owners(), *group[2:7], strict=True):
            dropped = x if mask is None else x * mask * boost
            results[layer] = results[layer] + scale * dropped @ a.double().T @ b.double().T
        return results

    results = layers(block.first, x.double())
    results = [F.silu(results[0]) * results[1]] if block.activation else results
    return layers(block.last, results[0]) if block.last else results


def assert_right(block, x):
    leaves = [x, *(each for each in block.flat() if each is not None and each.requires_grad)]
    actual, expected = [*run(block, x, copies=True)], in_float64(block, x)
    with torch.no_grad():
        assert_same([*run(block, x, copies=False)], actual)
    grads = [*map(torch.randn_like, actual)]
    actual += torch.autograd.grad(actual, leaves, grads)
    expected += torch.autograd.grad(expected, leaves, [each.double() for each in grads])
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        # Against the largest value, so that one wrong element shows among millions.
        slack = 4 if want.numel() > 1000 else 16
        bound = max(slack * torch.finfo(x.dtype).eps, 2e-5 if x.itemsize < 8 else 1e-12)
        assert (got.double() - want).abs().max() <= bound * want.abs().max(), index


@over_dtypes()
@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("kind", ["group", "gate", "mlp"])
def test_random_shapes(device, dtype, drops, kind):
    generator = random.Random(kind)

    def size():
        return generator.choice([8, 8, 8, 8, 1]) * generator.randint(
            2, 80 if device == "cuda" else 9
        )

    def layer(outputs):
        ranks = [1, 4, 16, 16, 17, 40, 64, 72]
        return outputs, *generator.choices(ranks, k=generator.choice([0, 1, 1, 1, 2]))

    for attempt in range(12):
        rows, count = generator.choice([3, 31, 33, 130, 517]), generator.randint(1, 4)
        widths = [size() for _ in range(count)] if kind == "group" else [size()] * 2
        shapes = rows, size(), [*map(layer, widths)], layer(size()) if kind == "mlp" else None
        print(shapes)  # Shown if it fails.
        options = {"gated": kind == "gate", "drops": drops, "wide": attempt % 2}
        assert_right(*block(device, dtype, *shapes, **options))


def test_more_steps_than_one_launch_takes(device):
    layers = [(72, 64, 64), (40, 64, 50), (8, 33)]
    assert_right(*block(device, torch.bfloat16, 70, 136, layers, drops=True))


def test_tall_strips(gpu):
    assert_right(*block(gpu, torch.bfloat16, 9001, 4104, [(1032, 16), (520, 8)], drops=True))


# On a Hopper GPU with 132 multiprocessors, these reach the tiles that their names say.
HOPPER = {
    "wide_sums": (8187, 2000, [(2032, 16), (496,), (512, 8, 72)]),
    "narrow_sums": (1021, 2000, [(2032, 16), (496, 4)]),
    "small_tile": (59, 80, [(18008, 4), (18008, 16)], (72, 8)),
    "usual_tile": (4091, 328, [(2040, 40), (2040, 40)], (328, 16)),
    "deep_tile": (4091, 2064, [(2032, 16), (2032, 8, 8)], (2040, 72)),
    "gate_alone": (4091, 328, [(2040, 16), (2040,)], (328,)),
    "value_alone": (4091, 328, [(2040,), (2040, 16)], (328,)),
    "last_alone": (4091, 328, [(2040,), (2040,)], (328, 16)),
}


@over_dtypes(HALVES)
@pytest.mark.parametrize("name", HOPPER)
def test_hopper_tiles(gpu, dtype, name):
    assert_right(*block(gpu, dtype, *HOPPER[name]))


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("last", [None, (3, 2)])
def test_second_derivatives(device, last, copies):
    template, x = block(device, torch.float64, 2, 3, [(4, 2), (4, 1, 2)], last, drops=True)
    flat = template.flat()
    places = [i for i, each in enumerate(flat) if each is not None and each.is_floating_point()]

    def function(x, *tensors):
        given = dict(zip(places, tensors, strict=True))
        filled = template.refilled([given.get(i, each) for i, each in enumerate(flat)])
        return tuple(run(filled, x, copies))

    inputs = x, *(flat[i].requires_grad_() for i in places)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
