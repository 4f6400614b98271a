"""patch() finds norms by what they compute, and keeps their dtypes and layouts."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from blocks import block, operators_in_same_call
from helpers import FLOATS, CalledOperators, Doubled, scripted, significant_strides, traced
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_ops import patch, unpatch
from fused_ops._runtime.torch_private import likeness_test


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(8)) for _ in "wb")
        self.eps = 1e-3

    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


def twins(forward=Norm.forward):
    original = type("Variant", (Norm,), {"forward": forward})()
    patched = copy.deepcopy(original)
    patch(patched)
    return patched, original


def unit(x, eps):
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps)


def t5(s, x):
    x = x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + s.eps)
    if s.weight.dtype in [torch.float16, torch.bfloat16]:
        x = x.to(s.weight.dtype)
    return s.weight * x


def centred(s, x):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    variance = (wide - mean).pow(2).mean(-1, keepdim=True)
    return ((wide - mean) / torch.sqrt(variance + s.eps) * s.weight + s.bias).to(x.dtype)


def with_var(s, x):
    spread = (x.var(-1, keepdim=True, unbiased=False) + s.eps).sqrt()
    return s.bias + s.weight * (x - x.mean(-1, keepdim=True)) / spread


FORMS = {
    "llama": (Norm.forward, "rms_norm"),
    "gemma": (
        lambda s, x: (unit(x.float(), s.eps) * (1 + s.weight.float())).type_as(x),
        "rms_norm",
    ),
    "t5": (t5, "rms_norm"),
    "no_weight": (lambda s, x: unit(x.float(), s.eps).type_as(x), "rms_norm"),
    "promoted": (
        lambda s, x: unit(x.to(torch.promote_types(x.dtype, torch.float32)), s.eps).type_as(x),
        "rms_norm",
    ),
    "no_cast": (lambda s, x: s.weight * x / (x.square().mean(-1, True) + 1e-5) ** 0.5, "rms_norm"),
    "with_bias": (lambda s, x: unit(x.float(), s.eps) * s.weight + s.bias, "rms_norm"),
    "in_a_block": (lambda s, x: x + unit((x + x.sin()).float(), s.eps).type_as(x), "add_rms_norm"),
    "centred": (centred, "layer_norm"),
    "with_var": (with_var, "layer_norm"),
}
LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(0, 1),
    lambda x: x.mT.contiguous().mT,
    lambda x: x[:, :1],
    lambda x: x[1, 2],
    lambda x: x[:0],
]


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("autocast", [False, True])
def test_same_values_dtypes_and_layouts(device, form, autocast):
    patched, original = twins(FORMS[form][0])
    for x_dtype, dtype, lay_out in itertools.product(FLOATS, FLOATS, LAYOUTS):
        x = lay_out(torch.randn(3, 5, 8, device=device)).to(x_dtype).requires_grad_()
        found = []
        for model in (original, patched):
            model.to(device, dtype)
            with torch.autocast(device, torch.bfloat16, autocast), CalledOperators() as called:
                result = model(x)
            leaves = [x, *model.parameters()]
            grads = torch.autograd.grad(result.sin().sum(), leaves, materialize_grads=True)
            found.append((result, *grads))
        assert called.names == {FORMS[form][1]} or (autocast and not called.names)
        assert significant_strides(found[1][0]) == significant_strides(found[0][0])
        tolerance = 1e-5 if min(x_dtype.itemsize, dtype.itemsize) > 2 else 0.1
        for want, got in zip(*found, strict=True):
            assert got.dtype == want.dtype
            assert (got - want).norm() <= tolerance * (want.norm() + 1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-8),
        lambda s, x: s.weight * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + s.eps),
        lambda s, x: s.weight * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / 8 + s.eps),
        lambda s, x: s.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach() + s.eps),
        lambda s, x: s.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).clamp(min=1e-30)),
        lambda s, x: s.weight * x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + s.eps),
        lambda s, x: x * torch.rsqrt(x.half().pow(2).mean(-1, keepdim=True) + s.eps),
        lambda s, x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + s.eps) ** -0.5,
        lambda s, x: x * (r := torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + s.eps)) + r.sin(),
        lambda s, x: torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + s.eps).mul(x.mul_(2)),
    ],
)
def test_look_alikes_stay(forward):
    patched, original = twins(forward)
    assert type(patched) is type(original)


@pytest.mark.parametrize(
    ("forward", "size"),
    [
        (lambda s, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-30), 0.0),
        (lambda s, x: unit(x.double(), s.eps).type_as(x), 1e20),
        (lambda s, x: unit(x.to(torch.promote_types(x.dtype, torch.float64)), s.eps).float(), 1e20),
    ],
)
def test_edges_that_only_the_original_survives(forward, size):
    (patched, original), x = twins(forward), torch.full((2, 8), size)
    assert_close(patched(x), original(x))


@pytest.mark.parametrize("lay_out", [lambda x: x[:8].expand(3, 8), lambda x: x.unfold(0, 8, 1)])
def test_repeated_elements_keep_eagers_layout(lay_out):
    (patched, original), x = twins(), lay_out(torch.randn(10))
    assert_close(patched(x), original(x), check_stride=True)


def test_reason():
    class OddRMSNorm(Norm):
        def forward(self, x):
            return F.normalize(x, p=1) * self.weight

    report = patch(OddRMSNorm())
    assert [each.kind for each in report.refusals] == ["norm"]
    assert "1 skipped, since it has no norm that fused_ops can compute" in str(report)


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda m: setattr(m, "eps", 0.5), False),
        (lambda m: setattr(m, "weight", nn.Parameter(torch.ones(5, 1))), False),
        (lambda m: setattr(m, "weight", nn.Parameter(torch.ones(()))), False),
        (lambda m: register_parametrization(m, "weight", Doubled()), True),
        (lambda m: m.register_forward_hook(lambda _, args, result: 2 * result), True),
        (lambda m: m.requires_grad_(False), True),
    ],
)
def test_later_changes(change, is_fused):
    patched, original = twins()
    change(patched), change(original)
    assert bool(operators_in_same_call(patched, original, torch.randn(3, 5, 8))) == is_fused


@pytest.mark.parametrize("form", ["llama", "gemma", "centred"])
def test_input_may_be_overwritten_where_eager_saves_a_copy(device, form):
    def grads(norm):
        leaf = torch.arange(16.0, device=device).view(2, 8).bfloat16().requires_grad_()
        x = leaf.clone()
        x += norm.to(device, torch.bfloat16)(x)
        if form == "gemma":
            norm.weight.detach().zero_()
        return torch.autograd.grad(x.square().sum(), [leaf, norm.weight])

    assert_close(*map(grads, twins(FORMS[form][0])), rtol=0.05, atol=0.05)


def test_graphs_keep_the_plain_steps():
    original, x = Norm(), torch.randn(4, 8)
    patch(patched := copy.deepcopy(original))
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(patched, (x,)).module()
    for form in (compiled, exported, *traced(patched, x), *scripted(patched)):
        with CalledOperators() as called:
            assert_close(form(x), original(x))
        assert not called.names
    assert operators_in_same_call(pickle.loads(pickle.dumps(patched)), original, x) == {"rms_norm"}
    unpatch(patched)
    assert type(patched) is Norm


def test_checkpoint_with_a_hook_in_one_pass():
    (patched, original), x = twins(), torch.randn(4, 8, requires_grad=True)
    loss = checkpoint(patched, x, use_reentrant=False).sum()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(original(x).sum(), x))


def test_gated_block_that_reads_an_option_after_its_norm():
    def forward(s, x):
        x = s.norm(x)
        return s.out(F.silu(s.a(x)) * s.b(x)) * s.scale

    original = block(forward, norm=Norm()).float()
    patch(patched := copy.deepcopy(original))
    for model in (patched, copy.deepcopy(patched)):
        assert operators_in_same_call(model, original, torch.randn(3, 8)) == {
            "gated_mlp",
            "rms_norm",
        }


def test_torchs_modules_stay(device):
    assert not patch(nn.Sequential(nn.LayerNorm(8), nn.RMSNorm(8)).to(device)).fusions


def test_quick_test_of_likeness_sees_every_trait(device):
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(4, 4, device=device)
    are_alike = likeness_test(x)
    assert are_alike(x.clone())
    others = [x[:2], x.T, x[None], x.half(), x.to("meta"), x.to_sparse(), x.as_subclass(Subclass)]
    others += [x.clone().requires_grad_(), x._neg_view(), None, *[x.cpu()] * x.is_cuda]
    assert not any(map(are_alike, others))


def test_one_norm_meets_many_kinds_of_input():
    """What it remembers of one call must not decide another."""
    patched, original = twins()
    for rows in range(1, 300):
        x = torch.randn(rows, 8)
        for given in (x, x.half(), x[:, :1], x[:1].expand(rows, 8), x.long()):
            assert_close(
                patched(given), original(given), rtol=2e-3, atol=1e-5, check_stride=rows > 1
            )
