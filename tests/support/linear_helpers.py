"""The linear operators' oracle, and calls that reach each Hopper kernel."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases import LINEAR_CASES
from helpers import result_and_grads, runs_hopper_code

from fused_ops import explain

GLU, _, ACT_MUL, MLP = LINEAR_CASES

EAGER_ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda g: g * torch.sigmoid(1.702 * g),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "relu2": lambda g: torch.relu(g).square(),
}

# Rows, features and width, all ragged. On 132 multiprocessors, each block gets several tiles.
FUSED_SHAPES = {
    "few_rows": (7, 1096, 2824),
    "small": (59, 80, 18008),
    "usual": (4091, 328, 2040),
    "deep": (4091, 2064, 2032),
}


def eager(case, *tensors):
    """What a user would write in plain PyTorch."""
    named = case.named_arguments(*tensors)
    if case.name == "lora_linear":
        x, weight, bias, a, b, scale = case.arguments(*tensors)
        term = F.linear(F.linear(x, a.to(x.dtype)), b.to(x.dtype))
        return F.linear(x, weight, bias) + term * scale

    def layer(x, prefix):
        return F.linear(x, named[f"{prefix}weight"], named.get(f"{prefix}bias"))

    x = named["x"]
    if case.name in ("linear_act", "mlp"):
        activated = EAGER_ACTIVATIONS[case.activation](layer(x, ""))
        return layer(activated, "out_") if case.name == "mlp" else activated
    if case.name != "linear_glu":
        gate, value = layer(x, "gate_"), layer(x, "value_")
    elif case.gate == "even":
        gate, value = layer(x, "").unflatten(-1, (case.width, 2)).unbind(-1)
    else:
        halves = layer(x, "").unflatten(-1, (2, case.width)).unbind(-2)
        gate, value = halves if case.gate == "first" else reversed(halves)
    product = EAGER_ACTIVATIONS[case.activation](gate) * value
    return layer(product, "out_") if case.name == "gated_mlp" else product


def sized(case, shape, device, dtype, **options):
    """The case at these rows, features and width, with its tensors."""
    case = replace(case, width=shape[2], outputs=shape[1], **options)
    return case, case.inputs(device, shape[:2], dtype)


def paths(case, tensors):
    return explain(case.op, *case.arguments(*tensors))


def require_hopper():
    if not runs_hopper_code() or torch.cuda.get_device_properties().multi_processor_count != 132:
        pytest.skip("needs a Hopper GPU with 132 multiprocessors, and a build for it")


def squared_errors(case, tensors, grad=None, eager=eager):
    """Against float64, for the result and each gradient: ours, eager's, its squares, a count."""
    grad = torch.randn_like(case(*tensors)) if grad is None else grad
    plain = partial(eager, case)
    exact = result_and_grads(plain, [tensor.double() for tensor in tensors], grad.double())
    both = zip(*(result_and_grads(f, tensors, grad) for f in (case, plain)), exact, strict=True)
    rows = []
    for ours, theirs, want in both:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        squares = [(got - want).square().sum().item() for got in (ours, theirs)]
        # One row's weight gradient has many elements, but repeats the errors of few hidden ones.
        count = min(want.numel(), math.prod(tensors[0].shape[:-1]) * case.width)
        rows.append([*squares, want.square().sum().item(), count])
    return torch.tensor(rows, dtype=torch.float64)


def assert_within_bound(errors, dtype):
    """`errors` is a sum of results of squared_errors(). The bound needs a pool of 16,384."""
    for ours, eagers, squares, count in errors.tolist():
        if dtype == torch.float64:
            assert ours <= 1e-24 * squares
        elif count >= 16384:
            assert ours <= 1.1**2 * eagers
        else:  # Too few to compare closely, but a wrong element still shows.
            assert ours <= max(2**2 * eagers, torch.finfo(dtype).eps ** 2 * squares)
