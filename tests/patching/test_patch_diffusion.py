"""patch() on the chains of diffusion models and encoders, written in many ways."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import CalledOperators, significant_strides, twins
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_ops import patch
from fused_ops.patching._rules.sizes import SMALLEST_TRAINED

WIDTH = 16


def outcome(model, inputs, run=lambda model, *inputs: model(*inputs)):
    torch.manual_seed(1)
    leaves = [each if each is None else each.detach().requires_grad_() for each in inputs]
    result = run(model, *leaves)
    trained = [t for t in (*leaves, *model.parameters()) if t is not None and t.requires_grad]
    loss = (result * torch.randn(result.shape).to(result)).sum()
    return result, *torch.autograd.grad(loss, trained, materialize_grads=True)


def fused_like_plain(models, inputs, tolerance=1e-4, **options):
    """Gives the operators that ran."""
    # With TF32, cuDNN rounds differently in each layout, and that flips some of a ReLU's inputs.
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        with CalledOperators() as called:
            actual = outcome(models[0], inputs, **options)
        expected = outcome(models[1], inputs, **options)
    assert significant_strides(actual[0]) == significant_strides(expected[0])
    scale = max(each.float().norm() for each in expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert (got - wanted).float().norm() <= tolerance * (wanted.float().norm() + scale / 30)
    return called.operators()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bare = nn.LayerNorm(WIDTH, elementwise_affine=False, eps=1e-6)
        self.affine, self.rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        self.table, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 24)
        self.down, self.drop = nn.Linear(24, WIDTH), nn.Dropout(0.3)
        self.gamma = nn.Parameter(torch.ones(WIDTH))
        self.layers = nn.ModuleList([self.up, nn.GELU("tanh"), nn.Dropout(0), self.down])


class AdaLn(Block):
    def forward(self, x, y, condition):
        shift, scale, _ = self.table(condition).chunk(3, 1)
        return self.bare(x) * (1 + scale[:, None]) + shift[:, None]


class GatedAdaLn(Block):
    def forward(self, x, y, condition):
        shift, scale, gate = self.table(condition).chunk(3, 1)
        x = x + gate.unsqueeze(1) * y
        y = self.bare(x) * (scale + 1)[:, None, :] + shift[:, None, :]
        return x + y.sin() * gate.unsqueeze(1)


class InFloat32(Block):
    def forward(self, x, y, condition):
        shift, scale, gate = self.table(condition).float()[:, None].chunk(3, 2)
        x = (x.float() + y * gate).type_as(x)
        return x * (F.layer_norm(x.float(), (WIDTH,)) * (1 + scale) + shift).type_as(x)


class WithParameters(Block):
    def forward(self, x, y, condition):
        shift, scale, _ = self.table(condition)[:, None].chunk(3, 2)
        return (self.affine(x) * (1 + scale) + shift).sin() - self.rms(y) * (1.0 + scale)


class ByToken(Block):
    def forward(self, x, y, condition):
        shift, scale, _ = self.table(y).chunk(3, -1)
        return self.bare(x) * (1 + scale) + shift


class LayerScale(Block):
    def forward(self, x, y, condition):
        x = x + y * self.gamma
        return self.affine(x) * x


class AfterDropout(Block):
    def forward(self, x, y, condition):
        return self.affine(self.drop(self.down(F.relu(self.up(x)).square())) + self.drop(y))


class WrittenOutGelu(Block):
    def forward(self, x, y, condition):
        x = self.up(x)
        x = (
            0.5
            * x
            * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
        )
        return self.down(x)


class InAList(Block):
    def forward(self, x, y, condition):
        for layer in self.layers:
            x = layer(x)
        return x


class ActivationIsUsedTwice(Block):
    def forward(self, x, y, condition):
        hidden = F.silu(self.up(x))
        return self.down(hidden) + hidden.mean()


class Lookalikes(Block):
    def forward(self, x, y, condition):
        hidden = self.up(x)
        return self.down(hidden * torch.sigmoid(1.5 * hidden)) + F.layer_norm(y, y.shape[1:]) * (
            1 + x
        )


class NestedRotation(Block):
    def forward(self, x, y, condition):
        tables = y.detach().cos(), y.detach().sin()

        def turn(x, cos, sin):
            evens, odds = x.unflatten(-1, (-1, 2)).unbind(-1)
            cos, sin, out = cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
            out[..., 0::2] = evens * cos - odds * sin
            out[..., 1::2] = evens * sin + odds * cos
            return out

        return turn(x, *tables)


class ImportsItsActivation(Block):
    def forward(self, x, y, condition):
        from torch.nn.functional import gelu

        return gelu(self.up(x))


SPELLINGS = {
    AdaLn: ["modulated_norm"],
    GatedAdaLn: ["add_modulated_norm", "gated_add"],
    InFloat32: ["add_modulated_norm"],
    WithParameters: ["modulated_norm", "modulated_norm"],
    ByToken: ["modulated_norm"],
    LayerScale: ["add_modulated_norm"],
    AfterDropout: ["mlp", "add_layer_norm"],
    WrittenOutGelu: ["mlp"],
    InAList: ["mlp"],
    ActivationIsUsedTwice: ["linear_act"],
    Lookalikes: ["act_mul"],
    NestedRotation: ["rotary"],
    ImportsItsActivation: ["linear_act"],
}


def block_inputs(device, dtype=torch.float32):
    return [torch.randn(s).to(device, dtype) for s in [(2, 9, WIDTH)] * 2 + [(2, WIDTH)]]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("cls", SPELLINGS, ids=lambda cls: cls.__name__)
def test_spellings(device, cls, dtype, tolerance):
    models, inputs = twins(cls(), device, dtype), block_inputs(device, dtype)
    assert fused_like_plain(models, inputs, tolerance) == SPELLINGS[cls]


@pytest.mark.parametrize("cls", SPELLINGS, ids=lambda cls: cls.__name__)
def test_under_autocast_and_checkpoints(device, cls):
    def run(model, x, y, condition):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(model, x, y.bfloat16(), condition, use_reentrant=False)

    fused_like_plain(twins(cls(), device), block_inputs(device), 4e-2, run=run)


def test_hook_on_a_norm_still_runs(device):
    models = twins(GatedAdaLn(), device)
    for model in models:
        model.bare.register_forward_hook(lambda _, inputs, result: result * 2)
    assert "add_modulated_norm" not in fused_like_plain(models, block_inputs(device))


class Residual(nn.Module):
    def __init__(self, outputs=WIDTH, is_input_first=True, activation=F.relu):
        super().__init__()
        self.first, self.second = nn.GroupNorm(4, WIDTH), nn.GroupNorm(2, outputs, affine=False)
        self.conv, self.last = (nn.Conv2d(n, outputs, 3, padding=1) for n in (WIDTH, outputs))
        self.shortcut = None if outputs == WIDTH else nn.Conv2d(WIDTH, outputs, 1)
        self.time, self.act, self.is_input_first = nn.Linear(4, outputs), nn.SiLU(), is_input_first
        self.activation = activation

    def forward(self, x, time):
        h = self.conv(self.act(self.first(x)))
        h = h + self.time(time)[:, :, None, None]
        h = self.last(self.activation(self.second(h), inplace=True))
        if self.shortcut is not None:
            if self.training:
                x = x.contiguous()
            x = self.shortcut(x)
        return (x + h) / 2.0 if self.is_input_first else h + x


def images(device, batch=2, is_last=False, dtype=torch.float32):
    x = torch.randn(batch, 16, 16, WIDTH, device=device, dtype=dtype).permute(0, 3, 1, 2)
    return [x if is_last else x.contiguous(), torch.randn(batch, 4, device=device, dtype=dtype)]


@pytest.mark.parametrize("outputs", [WIDTH, 24])
@pytest.mark.parametrize("is_input_first", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 5e-2)])
def test_residual_block_keeps_its_layout(device, outputs, is_input_first, dtype, tolerance):
    # In float16, rounding moves some input of a ReLU across zero, which changes a whole gradient.
    activation = F.silu if dtype == torch.float16 else F.relu
    models = twins(Residual(outputs, is_input_first, activation), device, dtype)
    for weights_are_last, is_last, batch, trains in itertools.product(
        (0, 1), (0, 1), (1, 2), (0, 1)
    ):
        layout = torch.channels_last if weights_are_last else torch.contiguous_format
        for model in models:
            model.to(memory_format=layout).train(bool(trains))
        inputs = images(device, batch, is_last, dtype)
        assert fused_like_plain(models, inputs, tolerance) == ["group_norm"] * 2
    with torch.autograd.profiler.profile() as profile:
        models[0](*inputs)
    assert not {"aten::add", "aten::add_", "aten::div"} & {e.name for e in profile.function_events}


def test_residual_block_under_autocast(device):
    def run(model, x, time):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(model, x, time, use_reentrant=False)

    for outputs, dtype in itertools.product((WIDTH, 24), (torch.float32, torch.bfloat16)):
        models, inputs = twins(Residual(outputs), device), images(device, dtype=dtype)
        assert "group_norm" in fused_like_plain(models, inputs, 0.15, run=run)


def test_second_derivatives_of_a_residual_block(device):
    def run(model, x, time):
        return torch.autograd.grad(model(x, time).square().sum(), x, create_graph=True)[0]

    assert "group_norm" in fused_like_plain(
        twins(Residual(), device), images(device), 1e-2, run=run
    )


def test_hook_on_a_convolution_leaves_the_norms_fused(device):
    models = twins(Residual(), device)
    for model in models:
        model.conv.register_forward_hook(lambda _, inputs, result: result + inputs[0].view(-1)[0])
    assert fused_like_plain(models, images(device), 3e-3) == ["group_norm"] * 2


def test_addend_that_is_no_value_for_each_channel(device):
    class Spatial(Residual):
        def forward(self, x, time):
            return self.last(self.second(self.conv(self.first(x)) + time))

    inputs = images(device)[0], torch.randn(2, 1, 16, 16, device=device)
    assert fused_like_plain(twins(Spatial(), device), inputs, 3e-3) == ["group_norm"] * 2


@pytest.mark.parametrize("is_last", [False, True])
def test_upsampling(device, is_last):
    class Upsample(Residual):
        def forward(self, x, time):
            return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))

    models = twins(Upsample(), device, torch.float16)
    assert patch(models[0]).operators == {"": "upsampled_convolution"}
    fused_like_plain(models, images(device, is_last=is_last, dtype=torch.float16), 1e-2)


@torch.no_grad()
def test_norm_alone_keeps_the_layout_and_dtype_of_pytorch(device):
    class Alone(Residual):
        def forward(self, x):
            return self.first(x)

    model, plain = twins(Alone(), device)
    x = images(device, is_last=True)[0]
    odd_batch = x[:1].flatten(2).reshape(1, WIDTH, 16, 16)
    for given, autocasts in itertools.product((x, x.flatten(2), odd_batch, x.bfloat16()), (0, 1)):
        if autocasts or given.dtype == torch.float32:
            with (
                torch.autocast(device, torch.bfloat16, bool(autocasts)),
                CalledOperators() as called,
            ):
                actual, expected = model(given), plain(given)
            assert called.operators() == ["group_norm"]
            assert significant_strides(actual) == significant_strides(expected)
            assert_close(actual, expected)


class PlainKernels(Block):
    def __init__(self):
        super().__init__()
        self.groups = nn.GroupNorm(1, 5)

    def forward(self, x):
        return self.groups(self.affine(x + self.down(F.gelu(self.up(x)))))


def test_small_tensors_are_trained_with_pytorchs_kernels(device):
    SMALLEST_TRAINED[device] = 1000
    models, fused = twins(PlainKernels(), device), ["mlp", "add_layer_norm", "group_norm"]
    small, large = (torch.randn(count, 5, WIDTH, device=device) for count in (2, 20))
    assert fused_like_plain(models, [small]) == []
    assert fused_like_plain(models, [large]) == fused
    with torch.no_grad(), CalledOperators() as called:
        assert_close(*(each(small) for each in models))
    assert called.operators() == (fused if device == "cuda" else fused[1:])
