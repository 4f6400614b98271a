"""The report names what will run, and for the rest the user's own line."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from blocks import Block, block
from helpers import CalledOperators
from language_models import Model, flat_loss
from torch import nn

from fused_ops import patch


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    number, text = next((first + i, line) for i, line in enumerate(lines) if words in line)
    return f"{inspect.getsourcefile(function)}:{number}: `{text.strip()}`"


def test_gate_with_an_unknown_activation():
    def forward(self, x):
        gate = self.a(x)
        return self.out(F.mish(self.act(gate)) * self.b(x))

    place = f"{line_of(forward, 'mish')}, where it calls `mish`"
    assert patch(block(forward)).skipped == {
        "": f"it has no gate that fused_ops can compute ({place})"
    }


def test_obstacle_inside_a_helper():
    def rotate(x):
        x[..., 0] = 0
        return x

    def forward(self, x):
        return rotate(self.a(x))

    reason = patch(block(forward)).skipped[""]
    assert line_of(forward, "rotate(self") in reason
    assert f"it assigns to `x[..., 0]` at {line_of(rotate, '= 0')}" in reason


def test_use_of_the_logits():
    class Watching(Model):
        def forward(self, tokens, labels):
            logits = self.head(self.embedding(tokens))
            self.best = logits.argmax(-1)
            return {"loss": flat_loss(logits, labels)}

    reason = patch(Watching(), keep_logits=False).skipped[""]
    assert f"{line_of(Watching.forward, 'argmax')}, where it calls `.argmax`" in reason


def test_method_that_cannot_be_read():
    def generating(self, x):
        yield self.act(self.a(x)) * self.b(x)

    place = f"{__file__}:{generating.__code__.co_firstlineno}"
    assert patch(block(generating)).skipped == {"": f"generating is a generator ({place})"}


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


def test_norm_inside_a_larger_operator():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.mlp, self.second = Norm(), Block(), Norm()

        def forward(self, x):
            return self.second(x + self.mlp(self.first(x)))

    report = patch(layer := Layer())
    with CalledOperators() as called:
        layer(torch.ones(2, 8))
    assert called.operators() == ["rms_norm", "gated_mlp", "add_rms_norm"]
    by_child = dict(zip(("first", "mlp", "second"), called.operators(), strict=True))
    assert report.operators == {"": "add_rms_norm", **by_child}


@pytest.mark.slow
def test_diffusion_transformers():
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        wan = diffusers.WanTransformer3DModel(num_layers=1)
        flux = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    assert (patch(wan).operators["blocks.0.attn1"], patch(wan).skipped) == ("rms_norm, rotary", {})
    assert len(patch(flux).skipped) <= 2


def test_gate_that_only_the_parent_can_see():
    class Gating(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(8, 8)

        def forward(self, value, x):
            return value * torch.sigmoid(self.gate(x))

    def forward(self, x):
        value = x.flip(0)
        return self.gating(value, x), F.silu(self.a(x)) * self.b(x)

    report = patch(model := block(forward, gating=Gating()))
    with CalledOperators() as called:
        model(torch.randn(3, 8, dtype=torch.float64))
    assert report.operators == {"": "linear_act_mul", "gating": "act_mul"}
    assert not report.refusals
    assert called.operators() == ["act_mul", "linear_act_mul"]


def flagged_helper(gate, value, is_gated=False):
    gate = gate.flip(0)
    value = value.flip(0)
    if is_gated:
        return F.silu(gate) * value
    return gate + value


@pytest.mark.parametrize(
    ("forward", "operators"),
    [
        (lambda self, x: flagged_helper(self.a(x), self.b(x)), []),
        (lambda self, x: flagged_helper(self.a(x), self.b(x), True), ["act_mul"]),
        (lambda self, x: flagged_helper(self.a(x), self.b(x), is_gated=True), ["act_mul"]),
    ],
)
def test_branch_that_a_flag_of_a_helper_chooses(forward, operators):
    report = patch(model := block(forward))
    with CalledOperators() as called:
        model(torch.randn(3, 8, dtype=torch.float64))
    assert [each.operator for each in report.fusions] == called.operators() == operators
