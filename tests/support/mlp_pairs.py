"""Each way to get an MLP on our operators, beside its eager twin."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from blocks import Block, block
from torch.testing import assert_close

import fused_ops


def packed(s, x):
    value, gate = s.packed(x).chunk(2, -1)
    return s.out(value * F.gelu(gate))


def patched_pair(forward=Block.forward):
    original = block(forward).float()
    patched = copy.deepcopy(original)
    assert fused_ops.patch(patched).patched
    return patched, original


def module_pair():
    class Plain(fused_ops.nn.GatedMLP):
        def forward(self, x):
            return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))

    ours, plain = fused_ops.nn.GatedMLP(8, 16, "silu", bias=True), Plain(8, 16, "silu", bias=True)
    plain.load_state_dict(ours.state_dict())
    return ours, plain


class Direct(Block):
    def forward(self, x):
        weights, biases = ([getattr(m, p) for m in (self.a, self.b, self.out)] for p in PARAMETERS)
        return torch.ops.fused_ops.gated_mlp(x, *weights, "silu", *biases)


PARAMETERS = "weight", "bias"


def direct_pair():
    ours, plain = Direct(), Block()
    plain.load_state_dict(ours.state_dict())
    return ours, plain


PAIRS = {
    "patched": patched_pair,
    "patched_packed": partial(patched_pair, packed),
    "module": module_pair,
    "direct": direct_pair,
}


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
