"""What works on the plain model works on the patched one, and gives the same."""

import copy
import io
import math
import pkgutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from blocks import Block, block, run
from helpers import CalledOperators, Doubled, assert_same, run_python
from random_blocks import Fills, SetsState, WritesInput
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fused_ops
from fused_ops import Fusion, patch, unpatch


def gated(s, x):
    return F.silu(s.a(x)) * s.b(x)


@pytest.fixture
def x(device):
    return torch.randn(4, 6, 8, dtype=torch.float64, device=device)


@pytest.fixture
def twins(device):
    def make(*args, **attributes):
        original = block(*args, **attributes).to(device)
        patched = copy.deepcopy(original)
        patch(patched)
        return patched, original

    return make


def operators_in(function, patched, original):
    """Asserts that the function gives the same for both, under one seed."""
    torch.manual_seed(1)
    with CalledOperators() as called:
        actual = function(patched)
    torch.manual_seed(1)
    assert_close(actual, function(original))
    return called.names


# Results


@pytest.mark.parametrize("name", ["axis", "dim"])
def test_every_argument_is_read(twins, x, name):
    forwards = {
        "axis": lambda s, x: s.packed(x).chunk(2, axis=-1),
        "dim": lambda s, x: torch.split(s.packed(x), split_size_or_sections=16, dim=-1),
    }
    halve = forwards[name]

    def forward(s, x):
        value, gate = halve(s, x)
        return value * F.gelu(gate)

    assert operators_in(lambda model: run(model, x), *twins(forward))


def test_state_is_read_after_the_child_that_sets_it(twins, x):
    def forward(s, x):
        h = s.r(x)
        return s.out(gated(s, h)), s.r.aux

    operators_in(lambda model: model(x), *twins(forward, r=SetsState()))


def test_enclosed_variable_that_a_child_sets(twins, x):
    factor = 1.0

    def double(*_):
        nonlocal factor
        factor = 2.0

    patched, original = twins(lambda s, x: gated(s, x) * factor)
    expected = 2 * original(x)
    patched.a.register_forward_hook(double)
    assert_close(patched(x), expected)


@pytest.mark.parametrize("before", [True, False])
def test_guards_run_no_parametrisation(twins, x, before):
    models = twins(lambda s, x: s.out(gated(s, x).to(s.out.weight.dtype)))
    for model in models:
        parametrize.register_parametrization(model.out, "weight", nn.Dropout(0.5))
    if before:
        patch(models[0])
    assert operators_in(lambda model: (model(x), torch.rand(3, device=x.device)), *models)


def test_child_that_writes_its_input(twins, x):
    def forward(s, x):
        gate = s.a(x)
        return torch.sigmoid(gate) * s.r(gate)

    operators_in(lambda model: model(x), *twins(forward, r=WritesInput()))


def test_container_that_a_child_fills(twins, x):
    def forward(s, x):
        aux = []
        return s.r(gated(s, x), aux), aux

    operators_in(lambda model: model(x), *twins(forward, r=Fills()))


class Doubling:
    def double(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function in (F.linear, torch.ops.aten.silu.default) else result


class FunctionMode(Doubling, torch.overrides.TorchFunctionMode):
    __torch_function__ = Doubling.double


class DispatchMode(Doubling, TorchDispatchMode):
    __torch_dispatch__ = Doubling.double


@pytest.fixture(params=["patched", "module"])
def mlp(request, twins, device):
    """One on our operators, and a function that calls its layers."""
    if request.param == "patched":
        return twins()
    module = fused_ops.nn.GatedMLP(8, 16, "silu").to(device, torch.float64)
    return module, lambda x: module.down_proj(F.silu(module.gate_proj(x)) * module.up_proj(x))


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Linear, "forward"), (nn.Linear, "__call__"), (F, "linear")]
)
def test_replaced_linear_layer(mlp, x, monkeypatch, owner, name):
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: 2 * stock(*args))
    assert operators_in(lambda model: model(x), *mlp) == {"act_mul"}


def test_mode_on_the_linear_layer(mlp, x):
    with FunctionMode():
        operators_in(lambda model: model(x), *mlp)


def test_overridden_activation(twins, x, monkeypatch):
    models = twins()
    with DispatchMode():
        assert not operators_in(lambda model: model(x), *models)
    monkeypatch.setattr(F, "silu", lambda x, inplace: x.tanh())
    assert not operators_in(lambda model: model(x), *models)


def test_dtype_that_autocast_gave(twins, device):
    def forward(s, x):
        g = s.a(x)
        cubic = g + 0.044715 * torch.pow(g, 3.0)
        return 0.5 * g * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * cubic)) * s.b(x)

    models, x = [m.float() for m in twins(forward)], 1000 * torch.randn(16, 8, device=device)
    assert operators_in(lambda model: model(x / 1000), *models) == {"linear_act_mul"}
    with torch.autocast(device, torch.float16):
        assert not operators_in(lambda model: model(x), *models)
        assert models[0](x).isfinite().all() or device == "cpu"


# Errors


def gradient_after_writing(model, x):
    leaf = x.detach().requires_grad_()
    h = leaf.clone()
    h += model(h)
    return torch.autograd.grad(h.sin().sum(), leaf)


def test_frozen_block_saves_no_input(twins, x):
    models = [model.requires_grad_(False) for model in twins()]
    assert operators_in(lambda model: gradient_after_writing(model, x), *models) == {"gated_mlp"}


def test_input_that_eager_copies_is_not_saved(twins, x):
    x = x.transpose(0, 1)
    assert operators_in(lambda model: gradient_after_writing(model, x), *twins()) == {"gated_mlp"}


def test_result_has_eagers_layout(twins, x):
    def forward(s, x):
        return (s.b(x) * F.silu(s.conv(x.mT).mT)).view(-1, 16)

    operators_in(lambda model: run(model, x), *twins(forward, conv=nn.Conv1d(8, 16, 1)))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize(
    ("name", "convert"), [("weight", torch.Tensor.to_sparse_csr), ("bias", lambda b: b[:1])]
)
def test_parameters_that_only_eager_takes(twins, x, name, convert):
    models = twins()
    for model in models:
        setattr(model.a, name, nn.Parameter(convert(getattr(model.a, name).detach()), False))
    assert operators_in(lambda model: model(x[0]), *models) == {"act_mul"}


@pytest.mark.slow
def test_first_patch_under_fake_tensors(device):
    script = f"""
import torch, fused_ops
from blocks import Block
from torch._subclasses import FakeTensorMode
for mode in (FakeTensorMode(), torch.inference_mode(), torch.enable_grad()):
    with mode, torch.device("{device}"):
        model = Block()
        print(fused_ops.patch(model).patched, *model(torch.ones(2, 8)).shape)
"""
    assert run_python("-c", script).splitlines() == ["[''] 2 8"] * 3


def test_super_of_own_class(device, x):
    class Wordy(Block):
        def extra_repr(self):
            return super(self.__class__, self).extra_repr() + "wordy"

    model = Wordy().to(device, torch.float64)
    text, expected = repr(model), model(x)
    assert "`super`" in patch(model).skipped[""]
    assert repr(model) == text
    assert_same(model(x), expected)


def test_registry_of_subclasses(device, x):
    names = Counter()

    class Registered(Block):
        def __init_subclass__(cls):
            assert not names[cls.__name__]
            names[cls.__name__] += 1

    class Mlp(Registered):
        pass

    original = Mlp().to(device, torch.float64)
    patched = copy.deepcopy(original)
    patch(patched)
    assert operators_in(lambda model: model(x), patched, original) == {"gated_mlp"}
    assert names == {"Mlp": 1}


def test_parametrisation_removed_after_patching(device, x):
    def make():
        torch.manual_seed(0)
        model = block(lambda s, x: gated(s, x) * s.gain, gain=nn.Parameter(torch.ones(())))
        return parametrize.register_parametrization(model.to(device), "gain", Doubled())

    patched, original = make(), make()
    patch(patched)
    for model in (patched, original):
        parametrize.remove_parametrizations(model, "gain")
    assert operators_in(lambda model: run(model, x), patched, original) == {"linear_act_mul"}


def test_whole_module_loads_with_weights_only(device, x):
    original, file = Block().to(device, torch.float64), io.BytesIO()
    patched = copy.deepcopy(original)
    patch(patched)
    torch.save(patched, file)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    with torch.serialization.safe_globals([*map(pkgutil.resolve_name, names)]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert operators_in(lambda model: model(x), loaded, original) == {"gated_mlp"}


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None).remove


def with_option(model):
    model.act.inplace = 0  # Not False, so a guard fails.
    return lambda: setattr(model.act, "inplace", False)


def watched_globally(model):
    return nn.modules.module.register_module_forward_hook(lambda *_: None).remove


@pytest.mark.parametrize(
    "change",
    [hook("act"), hook("a"), hook("out"), with_option, watched_globally],
    ids=["activation", "projection", "output", "option", "global"],
)
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_change_between_a_checkpoints_passes(twins, x, change, during):
    def gradients(model):
        leaves = [x.detach().requires_grad_(), model.a.weight, model.out.weight]
        loss = checkpoint(model, leaves[0], use_reentrant=False).sin().sum()
        undo = change(model)
        if during == "forward":
            loss = loss + checkpoint(model, leaves[0], use_reentrant=False).cos().sum()
            undo()
        found = [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]
        undo()
        return found

    assert "gated_mlp" in operators_in(gradients, *twins())


def test_module_with_a_hook_for_a_checkpoints_forward(device, x):
    module = fused_ops.nn.GEGLU(8, 16).to(device, torch.float64)
    expected = torch.autograd.grad(module(x).sum(), module.proj.weight)
    with module.proj.register_forward_hook(lambda *_: None):
        loss = checkpoint(module, x, use_reentrant=False).sum()
    assert_close(torch.autograd.grad(loss, module.proj.weight), expected)


def test_patching_between_a_checkpoints_passes(device, x):
    model = Block().to(device, torch.float64)
    expected = torch.autograd.grad(model(x).sum(), model.a.weight)
    loss = checkpoint(model, x, use_reentrant=False).sum()
    patch(model)
    assert_same(torch.autograd.grad(loss, model.a.weight), expected)


# Coverage, and the report


def test_halves_by_slices(twins, x):
    def forward(s, x):
        x = s.packed(x)
        n = x.shape[-1] // 2
        return F.silu(x[..., :n]) * x[..., n:]

    assert operators_in(lambda model: run(model, x), *twins(forward)) == {"glu"}


def test_activation_alone_with_halves_by_slices(x):
    class SwiGLU(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_fn = nn.SiLU()

        def forward(self, x):
            n = x.shape[-1] // 2
            return self.gate_fn(x[..., :n]) * x[..., n:]

    patched = SwiGLU()
    assert patch(patched).operators == {"": "glu"}
    assert operators_in(lambda model: run(model, x), patched, SwiGLU()) == {"glu"}


@pytest.mark.parametrize("scale", [None, 2, 0.5, torch.tensor(3.0)])
def test_further_arguments(twins, x, scale):
    def forward(s, x, scale=None, *args, **kwargs):
        return s.out(gated(s, x)) * (1 if scale is None else scale)

    for call in (lambda m: run(m, x, scale), lambda m: run(m, x, scale=scale, unused=None)):
        assert operators_in(call, *twins(forward)) == {"gated_mlp"}


def test_required_argument_that_is_none(twins, x):
    def forward(s, x, scale):
        alias = scale
        return gated(s, x) * (2 if alias is None else scale)

    models = twins(forward)
    assert operators_in(lambda model: model(x, 3.0), *models) == {"linear_act_mul"}
    operators_in(lambda model: model(x, None), *models)


def test_report_names_what_runs_now():
    model = nn.Sequential(Block(), Block(), Block())
    model[1].a = nn.Sequential(model[1].a, nn.Softsign())
    model[2].act.register_forward_hook(lambda *_: None)
    report = patch(model)
    assert report.operators == {"0": "gated_mlp", "1": "act_mul", "2": "gated_mlp"}
    operators = "gated_mlp", "act_mul", None
    assert report.fusions == [Fusion("gate", str(i), op) for i, op in enumerate(operators)]
    assert str(report).splitlines()[1:] == [
        "  1 patched with gated_mlp: 0",
        "  1 patched with act_mul: 1",
        "  1 patched, but running their own code while a hook or an adapter is attached: 2",
    ]


def test_report_says_that_nothing_is_gated():
    assert str(patch(nn.Linear(2, 2))).endswith("no gated block, norm, rotary embedding or loss")


def test_generator_expression(twins, x):
    def forward(s, x):
        gate, value = (layer(x) for layer in (s.a, s.b))
        return F.silu(gate) * value

    assert operators_in(lambda model: run(model, x), *twins(forward)) == {"linear_act_mul"}


def test_reason_names_the_statement():
    def forward(s, x):
        return s.act(s.a(x)) * s.b(x) * len(locals())

    reason = patch(block(forward)).skipped[""]
    assert reason.startswith(f"it reaches its own variables ({__file__}:")
    assert "len(locals())" in reason


def test_gate_inside_a_with_statement(twins, x):
    def forward(s, x):
        with torch.no_grad():
            product = s.act(s.a(x)) * s.b(x)
        return s.out(product)

    assert operators_in(lambda model: run(model, x), *twins(forward)) == {"linear_act_mul"}


def test_only():
    model = Block()
    assert not patch(model, only=()).fusions
    assert type(model) is Block
    for only in ("gate", ["gate"]):
        assert patch(model, only=only).patched == [""]
        unpatch(model)
    with pytest.raises(ValueError, match=r"patch: only must be one of 'gate'.*but got 'gates'"):
        patch(model, only=["gate", "gates"])
    assert type(model) is Block
