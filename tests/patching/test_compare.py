"""fused_ops.compare tells the truth, and leaves no trace."""

import copy
import math
import random
import threading
from dataclasses import dataclass

import pytest
import torch
from blocks import Block, block
from helpers import assert_same, scripted
from language_models import CLASSES, Model
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_ops
from fused_ops import compare, patch


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(fused_ops.comparison, "_MOST_ROUNDS", 2)


def test_training_step(device):
    model = nn.Sequential(*(Block() for _ in range(4)), nn.Dropout(0.5)).to(device)
    result = compare(model, torch.randn(512, 8, device=device))
    assert (result.operators, result.reasons) == ({"gated_mlp": 4}, {})
    assert result.outputs.largest < 1e-6
    assert 0 < result.gradients.largest < 1e-4 * result.gradients.scale
    hidden = 512 * 16 * 4
    assert 8 * hidden < result.patched.peak_bytes < result.unpatched.peak_bytes - 4 * hidden
    assert result.patched.seconds > 0 < result.unpatched.seconds
    assert str(result).startswith("One forward and backward on ")
    assert str(result).endswith("ran 4 × gated_mlp")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_under_autocast(device, mode):
    model, x = Block().to(device), torch.randn(64, 8, device=device)
    with mode(), torch.autocast(device, torch.bfloat16):
        result = compare(model, x=x)
    assert (result.operators, result.gradients) == ({"gated_mlp": 1}, None)
    assert 1e-5 < result.outputs.largest < 0.02 * result.outputs.scale


class Restless(nn.Module):
    """Its forward changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.mlp, self.norm, self.seen = Block(), nn.BatchNorm1d(8), []
        self.average = nn.Parameter(torch.zeros(8), requires_grad=False)
        self.last = 2 * self.norm.weight

    def forward(self, x, cache):
        self.seen.append(len(cache))
        cache.append(x.mul_(2))
        self.average.data += 1
        noise = torch.rand_like(x) + random.random() + self.average + len(cache) + len(self.seen)
        return {"loss": checkpoint(self.mlp, self.norm(x) + noise, use_reentrant=True).sum()}


@pytest.mark.parametrize("was_patched", [False, True])
def test_nothing_changes(device, was_patched):
    model, x, cache = Restless().to(device), torch.randn(4, 8, device=device), []
    if was_patched:
        patch(model)
    model.mlp.a.weight.grad = torch.ones_like(model.mlp.a.weight)
    model.mlp.b.weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("It ran."))

    def state():
        generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy([model.state_dict(), gradients, x, generators, random.getstate()[1]])

    before, kind = state(), type(model.mlp)
    result = compare(model, x, cache=cache)
    assert_same(state(), before)
    assert (type(model.mlp), model.seen, cache) == (kind, [], [])
    assert result.operators == {"gated_mlp": 1}
    assert result.outputs.largest < 1e-5 * max(result.outputs.scale, 1)


def test_a_wrong_operator_shows(monkeypatch):
    model, x = Block(), torch.randn(4, 8, requires_grad=True)
    monkeypatch.setattr(fused_ops.linear._mlp, "through_both", lambda *_: {})
    result = compare(model, x)
    assert result.outputs.largest < 1e-6
    assert result.gradients.largest == math.inf


def test_reasons():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.adapted, self.hooked, self.idle, self.jagged = (
                Block() for _ in range(5)
            )
            self.odd = block(act=nn.Mish()).float()
            self.adapted.a.register_forward_hook(lambda *_: None)
            self.hooked.act.register_forward_hook(lambda *_: None)

        def forward(self, x):
            rows = self.jagged(torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged))
            return self.odd(self.hooked(self.adapted(self.plain(rows.values()))))

    result = compare(Model(), torch.randn(4, 8))
    assert result.operators == {"gated_mlp": 1, "act_mul": 1}
    assert result.reasons == {
        "adapted": "ran only act_mul, since a child is no plain nn.Linear, or a dropout is on",
        "hooked": "ran their own code, since a hook or an adapter is attached",
        "idle": "not called",
        "jagged": "ran their own code, since no operator takes or speeds up tensors such as theirs",
        "odd": f"skipped, since {patch(Model()).skipped['odd']}",
    }
    assert "  1 not called: idle" in str(result).splitlines()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        result = compare(Block(), torch.randn(4, 8))
    assert result.reasons == {"": "ran their own code, since a global hook or a mode is active"}
    assert "ran no operator of fused_ops" in str(result)


def test_children_that_only_their_parent_fuses():
    class Widen(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 32)

        def forward(self, x):
            return nn.functional.gelu(self.layer(x))

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.steps = nn.LayerNorm(8), nn.ModuleList([Widen(), nn.Linear(32, 8)])

        def forward(self, x):
            x = self.norm(x)
            for step in self.steps:
                x = step(x)
            return x

    result = compare(Layer(), torch.randn(4, 8))
    assert (result.operators, result.reasons) == ({"layer_norm": 1, "mlp": 1}, {})


def test_outputs_of_every_kind():
    @dataclass
    class Output:
        parts: list

    def forward(s, x):
        y = Block.forward(s, x)
        return Output([y, {"best": y.argmax(), "masked": y.detach() * math.nan}, "text", y[:0]])

    result = compare(nn.Sequential(block(forward)), torch.randn(4, 8, dtype=torch.float64))
    assert result.outputs.largest < 1e-12 > result.gradients.largest


def test_errors():
    with pytest.raises(TypeError, match=r"compare: model must be a torch\.nn\.Module"):
        compare(torch.relu, torch.ones(1))
    with pytest.raises(ValueError, match="compare: the model returned no tensor"):
        compare(block(lambda s, x: None), torch.ones(1))
    locked = Block()
    locked.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"compare: copy\.deepcopy cannot copy the model"):
        compare(locked, torch.ones(8))


def wrap_in_a_closure(model):
    inner = model.forward
    model.forward = lambda x: inner(x)


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


def script_a_child(model):
    (model[0],) = scripted(model[0]) or [model[0]]


def compile_a_child(model):
    model[1] = torch.compile(model[1], backend="eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        wrap_in_a_closure,
        compile_forward,
        script_a_child,
        compile_a_child,
        lambda model: model.compile(backend="eager"),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_wrapped_model_is_compared_and_untouched(change):
    model = nn.Sequential(nn.BatchNorm1d(8), Block())
    model = change(model) or model
    before = copy.deepcopy(model.state_dict())
    result = compare(model, torch.randn(512, 8))
    assert result.operators == {"gated_mlp": 1}
    assert 0 < result.gradients.largest < 1e-4 * result.gradients.scale
    assert_same(model.state_dict(), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_wrapper_that_a_copy_cannot_follow():
    model = nn.Sequential(nn.BatchNorm1d(8), Block())
    model.forward = eval("lambda x: inner(x)", {"inner": model.forward})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(TypeError, match="a copy of the model would run the original"):
        compare(model, torch.randn(4, 8))
    assert_same(model.state_dict(), before)


@pytest.mark.slow
def test_offloaded_model():
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(Block(), Block()), torch.randn(64, 8)
    expected = model(x)
    accelerate.cpu_offload(model, torch.device("cpu"))
    with torch.no_grad():
        result = compare(model, x)
    assert result.operators == {"act_mul": 2}
    assert result.outputs.largest < 1e-6
    assert_same(model(x), expected)


def test_patched_model_is_measured_with_its_options():
    model, tokens = Model(), torch.randint(CLASSES, (64, 64))
    patch(model, keep_logits=False)
    result = compare(model, tokens, tokens)
    assert result.operators == {"linear_cross_entropy": 1}
    assert result.outputs.largest < 1e-5
    patch(block := Block(), only="norm")
    patch(mixed := nn.ModuleList([block, Block()])[1])
    assert compare(nn.Sequential(block, mixed), torch.ones(8)).operators == {"gated_mlp": 1}
