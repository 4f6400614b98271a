"""patch() finds rotary embeddings by what they compute, wherever a module has them."""

import copy
import functools
import itertools
import pickle
import sys

import pytest
import torch
from helpers import FLOATS, CalledOperators, result_and_grads, significant_strides
from torch import nn
from torch.testing import assert_close

from fused_ops import patch, unpatch


def turn(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def turn_adjacent(x):
    first, second = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-second, first], -1).flatten(-2)


def rotate(x, cos, sin):
    return x * cos + turn(x) * sin


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def evens_first(x, cos, sin):
    first, second = x[..., 0::2], x[..., 1::2]
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def partial_by_table(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([rotate(x[..., :width], cos, sin), x[..., width:]], -1)


def rotate_both(q, k, cos, sin):
    return rotate(q, cos, sin), rotate(k, cos, sin)


def twins(forward):
    original = type(
        "Variant", (nn.Module,), {"forward": lambda self, x, cos, sin: forward(x, cos, sin)}
    )()
    patched = copy.deepcopy(original)
    patch(patched)
    return patched, original


def operators_in_same_call(patched, original, x, *tables, tolerance=1e-5):
    with CalledOperators() as called:
        actual = result_and_grads(lambda x: patched(x, *tables), [x])
    expected = result_and_grads(lambda x: original(x, *tables), [x])
    assert significant_strides(actual[0]) == significant_strides(expected[0])
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got - want).norm() <= tolerance * want.norm()
    return called.names


# With the tables' last size, for 8 features.
FORMS = {
    "llama": (rotate, 8),
    "adjacent": (lambda x, cos, sin: x * cos + turn_adjacent(x) * sin, 8),
    "widened": (lambda x, cos, sin: rotate(x.float(), cos, sin).to(x.dtype), 8),
    "by_halves": (by_halves, 4),
    "tables_first": (lambda x, cos, sin: sin * turn(x) + cos * x, 8),
    "other_sign": (lambda x, cos, sin: x * cos - turn(x) * sin, 8),
    "evens_first": (evens_first, 4),
    "partial_by_table": (partial_by_table, 4),
    "partial": (lambda x, *t: torch.cat([rotate(x[..., :4], *t), x[..., 4:]], -1), 4),
}


@pytest.mark.parametrize("form", FORMS)
def test_same_values_dtypes_and_layouts(device, form):
    (forward, size), ran = FORMS[form], set()
    models = twins(forward)
    for x_dtype, dtype in itertools.product(FLOATS, repeat=2):
        x = torch.randn(2, 5, 3, 8, dtype=x_dtype, device=device).transpose(1, 2)
        tables = torch.randn(2, 5, size, dtype=dtype, device=device)
        tolerance = 1e-5 if min(x_dtype.itemsize, dtype.itemsize) > 2 else 2e-2
        ran |= operators_in_same_call(*models, x, *tables, tolerance=tolerance)
        assert operators_in_same_call(*models, x.contiguous(), *tables, tolerance=tolerance)
    assert ran == {"rotary"}

    # Every order of dimensions, with every way for the tables to broadcast.
    for shape in [(2, 3, 5), (2, 1, 5), (1, 3, 1)]:
        for order, repeats in itertools.product(itertools.permutations(range(4)), range(8)):
            x = torch.empty_permuted((*shape, 8), order, device=device).normal_()
            sizes = [1 if repeats >> dim & 1 else n for dim, n in enumerate(shape)]
            operators_in_same_call(*models, x, *torch.randn(2, *sizes, size, device=device))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, cos, sin: x * cos + torch.cat(x.chunk(2, -1)[::-1], -1) * sin,
        lambda x, cos, sin: x * cos + turn(x.detach()) * sin,
        lambda x, cos, sin: x * cos + turn(x.flip(0)) * sin,
        lambda x, cos, sin: x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin,
        lambda x, cos, sin: x[:99] * cos + turn(x) * sin,
        lambda x, cos, sin: x * cos + turn(x.mul_(2)) * sin,
        lambda x, cos, sin: x * cos + turn(x.half()) * sin,
    ],
)
def test_look_alikes_stay(forward):
    patched, original = twins(forward)
    assert type(patched) is type(original)


@pytest.mark.parametrize(
    ("shape", "table"), [((5, 8), (3, 5, 8)), ((5, 7), (5, 7)), ((5, 8), (5, 1)), ((5, 8), ())]
)
def test_other_shapes_run_their_own_steps(shape, table):
    assert not operators_in_same_call(*twins(rotate), torch.randn(shape), *torch.randn(2, *table))


def test_trained_tables_get_their_gradients():
    tensors = list(torch.randn(3, 5, 8))
    assert_close(*(result_and_grads(model, tensors) for model in twins(rotate)))


def passing_through(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


class Attention(nn.Module):
    """No tracer could follow its forward."""

    def __init__(self):
        super().__init__()
        self.qk, self.calls = nn.Linear(8, 16), 0

    @passing_through
    @torch.enable_grad()
    def forward(self, x, cos, sin):
        self.calls += 1
        q, k = rotate_both(*self.qk(x).chunk(2, -1), cos, sin)
        return q * k * SCALE


class WithMethod(Attention):
    def forward(self, x, cos, sin):
        self.calls += 1
        return self._rotate(x, cos, sin)

    def _rotate(self, x, cos, sin):
        return x * cos + turn_adjacent(x) * sin


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.cos, self.sin = nn.Buffer(torch.randn(99, 8)), nn.Buffer(torch.randn(99, 8))

    def forward(self, x, *unused):
        return rotate(x, self.cos[: x.size(1)], self.sin[: x.size(1)])


SCALE = 2


@pytest.mark.parametrize(
    ("cls", "operator"), [(Attention, "rotary_qk"), (WithMethod, "rotary"), (WithTables, "rotary")]
)
def test_wherever_it_is(cls, operator):
    original, tensors = cls(), [torch.randn(2, 5, 8), *torch.randn(2, 5, 8)]
    patched, other = copy.deepcopy(original), cls()
    assert [(f.kind, f.operator) for f in patch(patched).fusions] == [("rotary", operator)]
    patch(patched), patch(other)
    assert type(patched) is type(other)
    for form in (patched, pickle.loads(pickle.dumps(patched))):
        assert operators_in_same_call(form, original, *tensors) == {operator}
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*tensors), original(*tensors))
    unpatch(patched)
    assert not operators_in_same_call(patched, original, *tensors)


@pytest.mark.parametrize(
    ("name", "value", "is_fused"),
    [("SCALE", 5, True), ("turn", torch.sin, False), ("rotate_both", lambda *ts: ts[:2], False)],
)
def test_later_change_of_a_global(monkeypatch, name, value, is_fused):
    original, tensors = Attention(), torch.randn(3, 5, 8)
    patch(patched := copy.deepcopy(original))
    monkeypatch.setattr(sys.modules[__name__], name, value)
    assert bool(operators_in_same_call(patched, original, *tensors)) == is_fused


def test_frozen_key_needs_no_gradient():
    class Both(nn.Module):
        def forward(self, q, k, cos, sin):
            return rotate_both(q, k, cos, sin)

    q, *rest = torch.randn(4, 5, 8)
    assert patch(model := Both()).fusions
    assert [each.requires_grad for each in model(q.clone().requires_grad_(), *rest)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rotation_by_complex_numbers(device, dtype):
    def forward(x, cos, sin):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * cos[:, None]).flatten(3).type_as(x)

    x = torch.randn(2, 5, 3, 8, dtype=dtype, device=device)
    table = torch.randn(5, 4, dtype=torch.complex64, device=device)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    assert operators_in_same_call(*twins(forward), x, table, None, tolerance=tolerance) == {
        "rotary"
    }
