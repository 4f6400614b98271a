"""patch() on batch norms, activated convolutions and norms across channels, all for inference."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from helpers import CalledOperators, over_dtypes, significant_strides
from torch import nn
from torch.testing import assert_close

from fused_ops import patch

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
over_layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


class Block(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.layers = nn.Sequential(nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.SiLU())
        self.relu, self.gelu = nn.ReLU(inplace=True), nn.GELU("tanh")
        self.gamma, self.beta = (nn.Parameter(torch.ones(width, 1, 1)) for _ in range(2))
        self.weight, self.bias = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.scale = width**0.5


class Residual(Block):
    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.relu(y)


class Listed(Block):
    def forward(self, x):
        return self.layers(x)


class OwnBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        assert_is_image(x)
        if self.training:  # noqa: SIM108
            learns = True
        else:
            learns = self.running_mean is None
        mean, variance = self.running_mean, self.running_var
        return F.relu(F.batch_norm(x, mean, variance, self.weight, self.bias, learns, 0.1, 1e-5))


def assert_is_image(x):
    if x.dim() != 4:
        raise ValueError


class Biased(Block):
    def forward(self, x):
        return self.relu(self.conv(self.gelu(self.depthwise(x))))


class UnitLength(Block):
    def forward(self, x):
        widens = x.dtype in (torch.float16, torch.bfloat16) or "float8" in str(x.dtype)
        y = F.normalize(x.float() if widens else x, dim=1).to(x.dtype)
        return y * self.scale * self.gamma + 0.0


class Inlined(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.norm = UnitLength(width)

    def forward(self, x):
        return F.silu(self.norm(x))


class RootMeanSquare(Block):
    def forward(self, x):
        return x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-3)


class Centred(Block):
    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
        return self.gelu(self.weight[:, None, None] * x + self.bias[:, None, None])


FUSED = {
    Residual: ["activate_channels"],
    Listed: ["activate_channels"],
    OwnBatchNorm: ["activate_channels"],
    Biased: ["activate_channels"] * 2,
    **{norm: ["channel_norm"] for norm in (UnitLength, Inlined, RootMeanSquare, Centred)},
}
NORMS = [Inlined, Centred]
over_blocks = pytest.mark.parametrize("cls", FUSED, ids=lambda cls: cls.__name__)


def twins(cls, device, dtype=torch.float32, width=24):
    plain = cls(width).eval()
    for name, each in plain.state_dict().items():
        if each.is_floating_point():
            each += 0.1 * (torch.rand_like(each) if "var" in name else torch.randn_like(each))
    patch(model := copy.deepcopy(plain.to(device, dtype)))
    return model, plain


@torch.no_grad()
def infer(model, plain, x):
    """Asserts that the result is no less exact than the original's, and gives the operators."""
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        with CalledOperators() as called:
            actual = model(x)
        expected = plain(x)
    with torch.autocast(x.device.type, enabled=False):
        exact = copy.deepcopy(plain).double()(x.double())
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert significant_strides(actual) == significant_strides(expected)
    slack = 2 * torch.finfo(actual.dtype).eps * exact.norm()
    assert (actual - exact).norm() <= (expected - exact).norm() + slack
    return called.operators()


@over_blocks
@over_layouts
@over_dtypes()
def test_inference(device, cls, layout, dtype):
    models = twins(cls, device, dtype)
    for shape in ((2, 24, 8, 8), (1, 24, 5, 7)):
        x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout)
        with torch.no_grad():  # In float64, a GPU's convolution may give the terms two layouts.
            is_mixed_sum = cls is Residual and models[1].conv(x).stride() != x.stride()
        assert infer(*models, x) == ([] if is_mixed_sum else FUSED[cls])


@pytest.mark.parametrize("cls", NORMS)
@over_layouts
@pytest.mark.parametrize("width", [3, 96, 200, 1032])
@over_dtypes([torch.bfloat16, torch.float32])
def test_widths(device, cls, layout, width, dtype):
    x = 3 + torch.randn(2, width, 24, 24, device=device, dtype=dtype)
    assert (
        infer(*twins(cls, device, dtype, width), x.contiguous(memory_format=layout)) == FUSED[cls]
    )


def test_positions_shorter_than_eps_and_nan(device):
    model, plain = twins(UnitLength, device)
    x = torch.randn(1, 24, 2, 4, device=device)
    x *= torch.tensor([0, 1e-14, 1e-12, torch.nan], device=device)
    with torch.no_grad(), CalledOperators() as called:
        assert_close(model(x), plain(x), equal_nan=True)
    assert called.names == {"channel_norm"}


@over_blocks
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(device, cls, given):
    x = torch.randn(2, 24, 8, 8, device=device, dtype=given)
    with torch.autocast(device, torch.bfloat16):
        operators = infer(*twins(cls, device), x)
    is_mixed_sum = cls is Residual and given == torch.float32
    assert operators == ([] if is_mixed_sum else FUSED[cls])


@over_blocks
@pytest.mark.parametrize("is_training", [False, True])
def test_gradients_and_statistics_stay_pytorchs(device, cls, is_training):
    x, outcomes = torch.randn(2, 24, 4, 4, device=device), []
    for each in twins(cls, device):
        with CalledOperators() as called:
            result = each.train(is_training)(leaf := x.clone().requires_grad_())
        grads = torch.autograd.grad(
            result.sin().sum(), [leaf, *each.parameters()], allow_unused=True
        )
        outcomes.append((result, grads, each.state_dict()))
        assert not called.names
    assert_close(*outcomes)


def test_a_batch_norm_follows_its_mode_and_statistics(device):
    model, plain = models = twins(Residual, device)
    x = torch.randn(2, 24, 4, 4, device=device)
    with torch.no_grad():
        assert_close(*(each.train()(x) for each in models))
    assert_close(model.state_dict(), plain.state_dict())
    assert infer(model.eval(), plain.eval(), x) == FUSED[Residual]
    for each in models:
        each.norm.running_mean = each.norm.running_var = None
    assert infer(model, plain, x) == []


class KeepsTheNorm(Block):
    def forward(self, x):
        y = kept = self.norm(x)
        y += x
        return self.relu(y) + kept


class OtherDimension(Block):
    def forward(self, x):
        return F.normalize(x, dim=2) + x / torch.sqrt(x.pow(2).mean(2, keepdim=True) + 1e-3)


class WeightOfColumns(Block):
    def forward(self, x):
        return F.normalize(x) * self.weight


@pytest.mark.parametrize("cls", [KeepsTheNorm, OtherDimension, WeightOfColumns])
def test_look_alikes_are_left_alone(device, cls):
    assert infer(*twins(cls, device), torch.randn(1, 24, 24, 24, device=device)) == []


class Processor:
    def __call__(self, x, scale=1):
        return x * scale


class Filtering(nn.Module):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, x, **options):
        names = set(inspect.signature(self.processor.__call__).parameters.keys())
        return self.processor(x, **{name: options[name] for name in options if name in names})


def test_remembered_parameters_follow_the_function(monkeypatch):
    report = patch(model := Filtering())
    assert "parameter_names" in report.source("")
    assert [model(1, scale=3, shift=4) for _ in range(2)] == [3, 3]
    shifted = (lambda self, x, shift=0: x + shift).__code__
    monkeypatch.setattr(Processor.__call__, "__code__", shifted)
    assert model(1, scale=3, shift=4) == 5
    vars(Processor.__call__)["__signature__"] = inspect.signature(lambda self, x: x)
    assert model(1, scale=3, shift=4) == 2
    vars(Processor.__call__).clear()
