"""Hand-written adapters are found by what they compute, and look-alikes are left alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import CalledOperators
from torch import nn
from torch.testing import assert_close

from fused_ops import patch


class Parts(nn.Module):
    """A frozen layer and two trained matrices, under names that say nothing."""

    def __init__(self, inputs=16, outputs=24):
        super().__init__()
        self.one = nn.Linear(inputs, outputs).requires_grad_(False)
        self.two, self.three = (
            nn.Parameter(torch.randn(s) / 4) for s in [(4, inputs), (outputs, 4)]
        )
        self.drop, self.factor = nn.Dropout(0.3), 0.7


class Children(nn.Module):
    def __init__(self, inputs=16, outputs=24):
        super().__init__()
        self.in_features, self.alpha, self.rank = inputs, 6, 4
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / 4, requires_grad=False)
        self.first, self.second = (
            nn.Linear(inputs, 4, bias=False),
            nn.Linear(4, outputs, bias=False),
        )
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        result = F.linear(x, self.weight)
        return result + (self.alpha / self.rank) * self.second(self.first(self.dropout(x)))


class Products(Parts):
    def forward(self, x):
        return self.one(x) + self.factor * (x @ self.two.T @ self.three.t())


class InPlace(Parts):
    def forward(self, x):
        result = self.one(x)
        result += (self.drop(x) @ self.two.transpose(0, 1) @ self.three.mT) * self.factor
        return result


class StoredTransposed(Parts):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.two, self.three = (nn.Parameter(each.T.clone()) for each in (self.two, self.three))

    def forward(self, x):
        return torch.matmul(x, self.two).matmul(self.three) / 3 + self.one(x)


class Casts(Parts):
    def forward(self, x):
        term = F.linear(F.linear(self.drop(x.to(self.two.dtype)), self.two), self.three)
        return self.one(x) + term.to(x.dtype)


class Bent(Parts):
    def forward(self, x):
        return self.one(x) + F.linear(F.linear(x, self.two).relu(), self.three)


class DropsEverywhere(Parts):
    def forward(self, x):
        x = self.drop(x)
        return self.one(x) + F.linear(F.linear(x, self.two), self.three)


class DropsInside(Parts):
    def forward(self, x):
        return self.one(x) + F.linear(self.drop(F.linear(x, self.two)), self.three)


class DrawsInVain(Parts):
    def forward(self, x):
        self.drop(x)
        return self.one(x) + F.linear(F.linear(x, self.two), self.three)


class ScalesBoth(Parts):
    def forward(self, x):
        return (self.one(x) + F.linear(F.linear(x, self.two), self.three)) * self.factor


class Widens(Parts):
    def forward(self, x):
        return self.one(x) + F.linear(F.linear(x.float(), self.two), self.three).type_as(x)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.q, self.k, self.v = layer(16, 16), nn.Linear(16, 16), layer(16, 16)
        self.gate, self.up, self.down = layer(16, 24), layer(16, 24), layer(24, 16)

    def forward(self, x):
        x = self.q(x) * self.k(x) + self.v(x)
        value = self.up(x)  # Its mask is drawn before the gate's.
        return self.down(F.silu(self.gate(x)) * value)


def step(model, x):
    torch.manual_seed(1)
    model.zero_grad()
    result = model(x := x.clone().requires_grad_())
    result.square().sum().backward()
    return (
        result,
        x.grad,
        [each.grad for each in model.parameters()],
        torch.rand(4, device=x.device),
    )


def twins(model):
    original = copy.deepcopy(model)
    return model, original, patch(model)


def operators_of_same_step(patched, original, x):
    with CalledOperators() as called:
        actual = step(patched, x)
    assert_close(actual, step(original, x))
    return called.operators()


@pytest.mark.parametrize("layer", [Children, Products, InPlace, StoredTransposed, Casts])
def test_found(device, layer):
    patched, original, report = twins(Model(layer).to(device, torch.float64))
    x = torch.randn(3, 2, 16, device=device, dtype=torch.float64).transpose(0, 1)
    for training in (True, False):
        patched.train(training), original.train(training)
        called = operators_of_same_step(patched, original, x)
        assert called == ["lora_linear", "lora_gate", "lora_linear"]
    assert operators_of_same_step(patched.q, original.q, x) == ["lora_linear"]
    assert not report.refusals
    assert report.operators["q"] == "lora_linear"
    assert report.operators["down"] == "lora_mlp"


@pytest.mark.parametrize(
    "layer", [Bent, DropsEverywhere, DropsInside, DrawsInVain, ScalesBoth, Widens]
)
def test_left_alone(layer):
    patched, original, report = twins(layer())
    assert {*operators_of_same_step(patched, original, torch.randn(5, 16))} <= {"mlp"}
    assert "lora" in [each.kind for each in report.refusals]


CHANGES = {
    "scale": lambda layer: setattr(layer, "alpha", 1),
    "dropout": lambda layer: setattr(layer.dropout, "p", 0.5),
    "hook": lambda layer: layer.first.register_forward_hook(lambda _, __, y: -y),
    "bias": lambda layer: setattr(layer.second, "bias", nn.Parameter(torch.ones(24))),
    "child": lambda layer: setattr(layer, "dropout", nn.Tanh()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_change(name):
    patched, original, _ = twins(Children())
    for each in (patched, original):
        CHANGES[name](each)
    assert not operators_of_same_step(patched, original, torch.randn(5, 16))


def test_result_keeps_its_dtype_under_autocast():
    patched, original, _ = twins(Casts())
    with torch.autocast("cpu", torch.bfloat16):
        assert not operators_of_same_step(patched, original, torch.randn(5, 16))


class Interleaved(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = Children(), Children(), Children()

    def forward(self, x):
        y = x * 2
        return self.a(x) + self.b(y) + self.c(x)


def test_masks_keep_their_order():
    patched, original, _ = twins(Interleaved().double())
    assert (
        operators_of_same_step(patched, original, torch.randn(5, 16).double())
        == ["lora_linear"] * 3
    )


class Unused(Interleaved):
    def forward(self, x):
        return [self.a(x), self.b(x)][0]


def test_unused_result_gives_no_gradients():
    patched, original, _ = twins(Unused().double())
    assert operators_of_same_step(patched, original, torch.randn(5, 16).double()) == ["lora_linear"]
    assert patched.b.first.weight.grad is None
