"""patch() on subclasses of PyTorch's norms that call `super().forward`."""

import pytest
import torch
import torch.nn.functional as F
from helpers import CalledOperators, significant_strides, twins
from torch import nn
from torch.testing import assert_close

WIDTH = 24


class OfChannels(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Widened(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).type_as(x)


class OfFrames(nn.GroupNorm):
    def forward(self, x):
        return F.silu(super().forward(input=x.flatten(0, 1))).view(x.shape)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = Widened(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        gate, value = self.layer(self.norm(x)).chunk(2, -1)
        return F.silu(gate) * value


def operators_in_same(models, x, tolerance=1e-4):
    outcomes, names, grad = [], [], None
    for each in models:
        with CalledOperators() as called:
            result = each(leaf := x.clone().requires_grad_())
        grad = torch.randn_like(result) if grad is None else grad
        grads = torch.autograd.grad(result, [leaf, *each.parameters()], grad)
        outcomes.append((result, significant_strides(result), grads))
        names.append(called.operators())
    assert_close(*outcomes, rtol=tolerance, atol=tolerance)
    return names[0]


def images(device):
    return torch.randn(2, WIDTH, 5, WIDTH, device=device)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_layer_norm_of_channels(device, layout):
    x = images(device).contiguous(memory_format=layout)
    assert operators_in_same(twins(OfChannels(WIDTH), device), x) == ["layer_norm"]


def test_layer_norm_between_casts(device):
    models, x = twins(Widened(WIDTH), device), images(device).half()
    assert operators_in_same(models, x, 5e-3) == ["layer_norm"]


def test_group_norm(device):
    x = torch.randn(2, 3, WIDTH, 4, 4, device=device)
    assert operators_in_same(twins(OfFrames(4, WIDTH), device), x) == ["group_norm"]


def test_a_replaced_base_runs(device, monkeypatch):
    models, original = twins(OfChannels(WIDTH), device), nn.LayerNorm.forward
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: 2 * original(self, x))
    assert operators_in_same(models, images(device)) == []


def test_a_class_in_between_runs(device):
    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * F.layer_norm(x, x.shape[-1:], self.weight, self.bias)

    class Both(OfChannels, Doubled):
        pass

    assert operators_in_same(twins(Both(WIDTH), device), images(device)) == []


@pytest.mark.slow
def test_inside_a_compiled_block(device):
    (model, plain), x = twins(Gated(), device), images(device)
    assert operators_in_same((model, plain), x) == ["layer_norm", "linear_glu"]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), plain(x), rtol=1e-4, atol=1e-4)
