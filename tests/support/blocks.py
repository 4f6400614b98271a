"""Small gated blocks, written in many ways, for the tests of patch()."""

import copy

import torch
from helpers import CalledOperators
from torch import nn
from torch.testing import assert_close


class Block(nn.Module):
    """A Llama MLP, with spare parts for the forwards that block() gives it."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.packed = (
            nn.Linear(8, 16),
            nn.Linear(8, 16, bias=False),
            nn.Linear(8, 32),
        )
        self.out = nn.Linear(16, 8)
        self.act, self.drop, self.norm = nn.SiLU(), nn.Dropout(0.25), nn.LayerNorm(16)
        self.scale = 1.0

    def forward(self, x):
        return self.out(self.act(self.a(x)) * self.b(x))


def block(forward=Block.forward, **attributes):
    module = type("Variant", (Block,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, copy.deepcopy(value))
    return module.double()


def run(module, x, *args, **kwargs):
    """The result, x afterwards, and all gradients, under one seed."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    given = x.clone()
    result = module(given, *args, **kwargs)
    result = result[0] if isinstance(result, tuple) else result
    leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
    return result, given, *torch.autograd.grad(result.sin().sum(), leaves, materialize_grads=True)


def operators_in_same_call(patched, original, x=None, *args, **kwargs):
    """Asserts that both agree, and returns the operators that the first called."""
    x = 30 * torch.randn(3, 5, 8, dtype=torch.float64).pow(3) if x is None else x
    with CalledOperators() as called:
        actual = run(patched, x, *args, **kwargs)
    assert_close(actual, run(original, x, *args, **kwargs))
    return called.names
