"""patch() goes by what a block computes, and never changes a result."""

import copy
import functools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from blocks import block, operators_in_same_call, run
from helpers import needs_torchscript
from torch import nn

from fused_ops import patch

SCALE = 1.0


def written_out(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def chunked(s, x):
    value, gate = s.packed(x).chunk(2, dim=-1)
    return value * F.gelu(gate)


def split(s, x):
    gate, value = torch.split(s.packed(x), [16, 16], -1)
    return torch.mul(gate.sigmoid(), value)


def chunked_rows(s, x):
    value, gate = torch.chunk(s.packed(x).transpose(1, 2), 2, 1)
    return value * s.act(gate)


def clamped(s, x):
    packed = s.packed(x)
    gate, value = packed[..., ::2].clamp(max=7), packed[..., 1::2].clamp(-7, 7)
    return (value + 1) * (gate * torch.sigmoid(1.702 * gate))


def checks_its_input(s, x):
    if x.shape[-1] != 8:
        raise ValueError(f"Bad width: {x.shape}")
    rows, _, _ = x.shape
    return (s.act(s.a(x)) * s.b(x)).view(rows, -1)


def consumes_generators(s, x):
    """Python 3.14 compiles `tuple` and `all` of a generator into loops."""
    sizes = tuple(size for size in x.shape)
    if not all(size > 0 for size in sizes):
        raise ValueError("Empty")
    return s.act(s.a(x)) * s.b(x)


def breaks_its_lines(s, x):
    """Python 3.13 compiles the same statements differently if they stand on one line."""
    rows = x.view(
        x.shape,
    )
    if rows.shape[-1] != 8:
        raise ValueError(
            rows,
            x,
        )
    return s.act(s.a(rows)) * s.b(rows)


def casts_if_needed(s, x):
    product = s.act(s.a(x)) * s.b(x)
    if isinstance(s.out.weight, torch.Tensor) and product.dtype != s.out.weight.dtype:
        product = product.to(s.out.weight.dtype)
    return s.out(product)


def spares_apple_gpus(s, x):
    """As diffusers' GEGLU does, up to version 0.41."""
    value, gate = s.packed(x).chunk(2, dim=-1)
    if gate.device.type == "mps" and os.getenv("OLD_MACOS"):
        return value * F.gelu(gate.float()).to(gate.dtype)
    return value * F.gelu(gate) if value.device.type != "mps" else value


def differs_by_device(s, x):
    value, gate = s.packed(x).chunk(2, dim=-1)
    return value * (F.relu(gate) if gate.device.type == "cpu" else F.gelu(gate))


def optional_argument(s, x, scale=None):
    packed = s.packed(x)
    if scale is not None:
        packed = packed * scale
    value, gate = packed.chunk(2, -1)
    return value * s.act(gate)


def reuses_gate(s, x):
    gate = s.a(x)
    return s.out(s.act(gate) * s.b(x) + gate)


def reuses_product(s, x):
    product = s.act(s.a(x)) * s.b(x)
    return s.out(product) + product.sum()


def writes_gate_between(s, x):
    value, gate = s.b(x), s.a(x)
    activated = gate.sigmoid()
    gate.add_(1)
    return activated * value


# The forward, attributes, and the operator that it must run.
GATED = {
    "llama": (lambda s, x: s.out(s.act(s.a(x)) * s.b(x)), {}, "gated_mlp"),
    "value_first": (lambda s, x: s.out(s.b(x) * F.relu(s.a(x))), {}, "gated_mlp"),
    "squared": (lambda s, x: F.relu(s.a(x)).square() * s.b(x), {}, "linear_act_mul"),
    "written_out": (lambda s, x: written_out(s.a(x)) * s.b(x), {}, "linear_act_mul"),
    "in_place": (lambda s, x: s.act(s.a(x)) * s.b(x), {"act": nn.SiLU(True)}, "linear_act_mul"),
    "nested": (lambda s, x: s.act(s.a(x)) * s.b(x), {"act": nn.GELU("tanh")}, "linear_act_mul"),
    "partial": (
        lambda s, x: s.function(s.a(x)) * s.b(x),
        {"function": functools.partial(F.gelu, approximate="tanh")},
        "linear_act_mul",
    ),
    "norm": (lambda s, x: s.out(s.norm(s.act(s.a(x)) * s.b(x))), {}, "linear_act_mul"),
    "scaled_gate": (lambda s, x: s.out(s.act(s.a(x) * 0.5) * s.b(x)), {}, "act_mul"),
    "scaled_product": (lambda s, x: s.out(s.act(s.a(x)) * s.b(x) * 3), {}, "linear_act_mul"),
    "two_inputs": (lambda s, x: s.act(s.a(x)) * s.b(x + 1), {}, "act_mul"),
    "far_clamp": (lambda s, x: s.act(s.a(x).clamp(max=500)) * s.b(x), {}, "act_mul"),
    "detached": (lambda s, x: s.act(s.a(x).detach()) * s.b(x), {}, "act_mul"),
    "odd_name": (lambda s, x: getattr(s, "0")(s.a(x)) * s.b(x), {"0": nn.ReLU()}, "linear_act_mul"),
    "listed": (
        lambda s, x: s.acts[-1](s.a(x)) * s.b(x),
        {"acts": nn.ModuleList([nn.ReLU()])},
        "linear_act_mul",
    ),
    "chunked": (chunked, {}, "linear_glu"),
    "split": (split, {}, "linear_glu"),
    "chunked_rows": (chunked_rows, {}, "glu"),
    "clamped": (clamped, {}, "glu"),
    "checks_its_input": (checks_its_input, {}, "linear_act_mul"),
    "consumes_generators": (consumes_generators, {}, "linear_act_mul"),
    "breaks_its_lines": (breaks_its_lines, {}, "linear_act_mul"),
    "casts_if_needed": (casts_if_needed, {}, "linear_act_mul"),
    "spares_apple_gpus": (spares_apple_gpus, {}, "linear_glu"),
    "reuses_gate": (reuses_gate, {}, "act_mul"),
    "reuses_product": (reuses_product, {}, "linear_act_mul"),
    "optional_argument": (optional_argument, {}, "linear_glu"),
}


@pytest.mark.parametrize("name", GATED)
def test_gated_block(name):
    forward, attributes, operator = GATED[name]
    original = block(forward, **attributes)
    patched = copy.deepcopy(original)
    assert patch(patched, only="gate").operators == {"": operator}
    assert operators_in_same_call(patched, original) == {operator}


class Clipped(nn.SiLU):
    def forward(self, x):
        return super().forward(x).clamp(max=100)


class Intercepted(nn.SiLU):
    def __call__(self, x):
        return -self.forward(x)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


class StraightThrough(nn.Module):
    def forward(self, x):
        return x + (F.relu(x) - x).detach()


def counts_calls(s, x):
    s.scale += 1
    return s.act(s.a(x)) * s.b(x) * s.scale


def without_grad(s, x):
    with torch.no_grad():
        activated = s.act(s.a(x))
    return activated * s.b(x)


def catches(s, x):
    try:
        return s.act(s.a(x)) * s.b(x)
    except RuntimeError:
        return x


def by_identity(s, x):
    return s.act(s.a(x)) * s.b(x) * (2 if x.dtype is torch.float64 else 1)


def by_environment(s, x):
    return s.act(s.a(x)) * s.b(x) * (2 if os.environ.get("PATH") is None else 1)


def in_place_on_shared_gate(s, x):
    gate = s.a(x)
    return F.relu(gate, inplace=True) * s.b(x) + gate


def gated_by(act):
    return lambda s, x: s.act(s.a(x)) * s.b(x), {"act": act}


LOOK_ALIKES = {
    "mish": gated_by(nn.Mish()),
    "relu6": gated_by(nn.ReLU6()),
    "leaky": gated_by(nn.LeakyReLU(1e-9)),
    "softmax": gated_by(nn.Softmax(-1)),
    "clipped": gated_by(Clipped()),
    "intercepted": gated_by(Intercepted()),
    "learned": gated_by(Learned()),
    "straight_through": gated_by(StraightThrough()),
    "cubed": (lambda s, x: F.relu(s.a(x)).pow(3) * s.b(x), {}),
    "clamped_after": (lambda s, x: s.act(s.a(x)).clamp(max=1e6) * s.b(x), {}),
    "mask": (lambda s, x: x * s.out(s.a(x)).sigmoid(), {}),
    "differs_by_device": (differs_by_device, {}),
    "without_grad": (without_grad, {}),
    "in_place_on_shared_gate": (in_place_on_shared_gate, {}),
    "writes_gate_between": (writes_gate_between, {}),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_is_skipped(name):
    forward, attributes = LOOK_ALIKES[name]
    original = block(forward, **attributes)
    patched = copy.deepcopy(original)
    report = patch(patched)
    assert ({each.kind for each in report.fusions} - {"mlp"}, [*report.skipped]) == (set(), [""])
    assert operators_in_same_call(patched, original) <= {"linear_act"}


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.act(s.a(x)) * s.b(x) * (random.random() < 2),
        lambda s, x: s.act(s.a(x)) * s.b(x) * len(s.__class__.__name__),
        counts_calls,
        catches,
        by_identity,
        by_environment,
    ],
)
def test_code_around_the_gate_stays_as_it_is(forward):
    patch(patched := copy.deepcopy(original := block(forward)))
    for _ in range(2):
        assert operators_in_same_call(patched, original) == {"linear_act_mul"}


def test_dropout_inside_the_activation():
    patch(patched := copy.deepcopy(original := block(act=nn.Sequential(nn.SiLU(), nn.Dropout()))))
    assert operators_in_same_call(patched, original) == {"linear_act"}
    assert operators_in_same_call(patched.eval(), original.eval()) == {"gated_mlp"}


def test_input_written_between_the_projections():
    def forward(s, x):
        gate = s.a(x)
        x *= 2
        return s.act(gate) * s.b(x)

    original, x = block(forward), torch.randn(3, 8, dtype=torch.float64)
    patched = copy.deepcopy(original)
    assert patch(patched).operators == {"": "act_mul"}
    with torch.no_grad():
        torch.testing.assert_close(patched(x.clone()), original(x.clone()))


def optional_norm(s, x):
    product = s.act(s.a(x)) * s.b(x)
    if getattr(s, "extra", None) is not None:
        product = s.extra(product)
    return s.out(product * s.scale * SCALE if s.norm is not None else product)


CHANGES = {
    "option": lambda m: setattr(m, "scale", 2.0),
    "option_to_parameter": lambda m: setattr(m, "scale", nn.Parameter(torch.ones(()).double())),
    "new_child": lambda m: setattr(m, "extra", nn.Tanh()),
    "removed_child": lambda m: setattr(m, "norm", None),
    "activation": lambda m: setattr(m, "act", nn.Tanh()),
    "activation_option": lambda m: setattr(m.act, "approximate", "tanh"),
    "activation_forward": lambda m: setattr(m.act, "forward", torch.tanh),
    "activation_hook": lambda m: m.act.register_forward_hook(lambda _, args, result: -result),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_change_keeps_its_effect(name):
    original = block(optional_norm, act=nn.GELU())
    patched = copy.deepcopy(original)
    patch(patched)
    assert operators_in_same_call(patched, original)
    CHANGES[name](original), CHANGES[name](patched)
    assert bool(operators_in_same_call(patched, original)) == ("activation" not in name)


def test_global_and_enclosed_variables(monkeypatch):
    slope = 1.702

    def forward(s, x):
        gate = s.a(x)
        return gate * torch.sigmoid(slope * gate * SCALE) * s.b(x)

    def runs_quick_gelu():
        return operators_in_same_call(patched, original) == {"linear_act_mul"}

    patch(patched := copy.deepcopy(original := block(forward)))
    slope = 2.0
    assert not runs_quick_gelu()
    slope = 1.702
    assert runs_quick_gelu()
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert not runs_quick_gelu()


def test_forward_replaced_on_the_class():
    original = block()
    patched = copy.deepcopy(original)
    patch(patched)
    type(original).forward = chunked
    assert not operators_in_same_call(patched, original)


@needs_torchscript
def test_scripted_activation_is_skipped():
    module = block()
    module.act = torch.jit.script(nn.SiLU())
    assert list(patch(module).skipped) == [""]


@needs_torchscript
def test_scripted_child_might_change_state():
    def forward(s, x):
        gate = s.a(x)
        return (F.silu(gate) if s.uses_silu else F.gelu(gate)) * s.b(x)

    module = block(forward)
    module.a, module.uses_silu = torch.jit.script(module.a), True
    assert patch(module).operators == {"": "act_mul"}
    module.uses_silu, x = False, torch.randn(3, 8, dtype=torch.float64)
    torch.testing.assert_close(module(x), forward(module, x))


def test_both_modes_and_both_sides_of_a_branch():
    def forward(s, x):
        product = s.act(s.a(x)) * s.b(x) if x.sum() > 0 else s.a(x) * F.gelu(s.b(x))
        return F.dropout(product, 0.5, s.training) + torch.rand(()) * torch.is_grad_enabled()

    original = block(forward)
    patched = copy.deepcopy(original)
    patch(patched)
    for training in (True, False):
        for sign in (1, -1):
            x = sign * torch.rand(4, 8, dtype=torch.float64)
            assert operators_in_same_call(patched.train(training), original.train(training), x)


def test_dropout_decides_the_operator():
    original = block(lambda s, x: s.out(s.drop(s.act(s.a(x)) * s.b(x))))
    patched = copy.deepcopy(original)
    patch(patched)
    assert operators_in_same_call(patched, original) == {"linear_act_mul"}
    assert operators_in_same_call(patched.eval(), original.eval()) == {"gated_mlp"}


def test_further_arguments_and_calls_that_the_trace_does_not_cover():
    def forward(s, x, factor=None):
        return checks_its_input(s, x) * (1 if factor is None else factor)

    original = block(forward)
    patched = copy.deepcopy(original)
    patch(patched)
    assert operators_in_same_call(patched, original, None, 2.0) == {"linear_act_mul"}
    assert operators_in_same_call(patched, original, factor=2.0) == {"linear_act_mul"}
    x = torch.randn(2, 3, 8, dtype=torch.float64)
    torch.testing.assert_close(patched(x=x), original(x))
    with pytest.raises(ValueError, match="Bad width"):
        patched(x[..., :7])


def test_tensors_that_the_operators_do_not_take():
    original = block(lambda s, x: s.a(x).sigmoid() * s.b(x))
    patched = copy.deepcopy(original)
    patch(patched)
    rows = [torch.randn(n, 8, dtype=torch.float64) for n in (2, 3)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged)
    torch.testing.assert_close(patched(nested).values(), original(nested).values())
    original.b = patched.b = nn.Linear(8, 1).double()
    assert not operators_in_same_call(patched, original)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GATED, "outer_variables"])
def test_compiles_whole(name):
    factor = 2.0
    outer = (lambda s, x: optional_norm(s, x) * factor, {}, "linear_act_mul")
    forward, attributes, operator = GATED.get(name, outer)
    original, graphs = block(forward, **attributes), []
    patched = copy.deepcopy(original)
    patch(patched)
    patched.compile(fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    x = torch.randn(3, 5, 8, dtype=torch.float64)
    torch.testing.assert_close(run(patched, x), run(original, x))
    assert f"fused_ops.{operator}." in str(graphs[0].graph)


def test_spread_sizes():
    def straight(s, x):
        return s.out(s.act(s.a(x)) * s.b(x)).view(*x.shape[:-1], 2, 4)

    def indexed(s, x):
        sizes = (*x.shape[:-1], 2, 4)
        return s.out(s.act(s.a(x)) * s.b(x)).view(*sizes) * sizes[1]

    def bound(s, x):
        return s.out(s.act(s.a(x)) * s.b(x)) * (lambda a, b, c=7: b)(*x.shape[:-1], 2)

    for forward in (straight, indexed, bound):
        patch(patched := copy.deepcopy(original := block(forward)))
        assert operators_in_same_call(patched, original) == {"gated_mlp"}
