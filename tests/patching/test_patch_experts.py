"""patch() on transformers' experts."""

import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch
from helpers import CalledOperators, Doubled, assert_same, captured
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fused_ops import Fusion, compare, patch, unpatch
from fused_ops.nn import GatedExperts

transformers = pytest.importorskip("transformers")
from transformers.integrations import moe  # noqa: E402

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.5,
}
over_layouts = pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])


def model_of(kind="mixtral", mode="grouped_mm"):
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=mode)


def experts_of(kind="mixtral", mode="grouped_mm"):
    experts = model_of(kind, mode).model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.5)
    return experts


def pair_of(original):
    patched = copy.deepcopy(original)
    assert Fusion("experts", "", "gated_experts") in patch(patched).fusions
    return patched, original


def inputs_on(device="cpu", dtype=torch.float32, tokens=40):
    generator = torch.Generator().manual_seed(0)
    x, chosen = (
        torch.randn(tokens, 16, generator=generator),
        torch.rand(tokens, 4, generator=generator).topk(2),
    )
    return [(3 * x).to(device, dtype), chosen.indices.to(device), chosen.values.to(device)]


def step(experts, x, index, scores):
    leaves = [x.detach().requires_grad_(), scores.detach().requires_grad_()]
    result = experts(leaves[0], index, leaves[1])
    leaves += experts.parameters()
    return result, *torch.autograd.grad(result, leaves, x.to(result.dtype), materialize_grads=True)


def operators_in_same_step(patched, original, *inputs, tolerance=1e-5):
    inputs = inputs or inputs_on()
    with CalledOperators() as called:
        actual = step(patched, *inputs)
    for got, want in zip(actual, step(original, *inputs), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert (got - want).norm() <= tolerance * want.norm()
    return called.names


def refusal_of(experts):
    report = patch(experts)
    assert "experts" not in {fusion.kind for fusion in report.fusions}
    return next(each.reason for each in report.refusals if each.kind == "experts")


@over_layouts
@pytest.mark.parametrize("mode", ["grouped_mm", "batched_mm"])
def test_same_results(device, kind, mode):
    patched, original = pair_of(experts_of(kind, mode).to(device))
    for form in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert operators_in_same_step(form, original, *inputs_on(device)) == {"gated_experts"}
    unpatch(patched)
    assert not operators_in_same_step(patched, original, *inputs_on(device))


@over_layouts
@pytest.mark.parametrize("tokens", [2, 2000])
def test_bfloat16_is_no_further_from_float64(device, kind, tokens):
    original = experts_of(kind).to(device, torch.bfloat16)
    original.limit = 100.0  # At a clamp's bound, the derivative depends on the release of torch.
    patched, _ = pair_of(original)
    exact = copy.deepcopy(original).double()
    exact.config._experts_implementation = "eager"
    x, index, scores = inputs = inputs_on(device, torch.bfloat16, tokens)
    found = step(patched, *inputs), step(original, *inputs)
    for ours, theirs, want in zip(
        *found, step(exact, x.double(), index, scores.double()), strict=True
    ):
        assert ours.dtype == theirs.dtype
        assert (ours - want).norm() <= (1.1 if tokens > 2 else 3) * (theirs - want).norm()


@over_layouts
def test_autocast_keeps_the_weights_dtype(device, kind):
    patched, original = pair_of(experts_of(kind).to(device))
    for dtype in (torch.float32, torch.bfloat16):
        x, *choices = inputs_on(device, dtype)
        with torch.autocast(device, torch.bfloat16):
            result = patched(x, *choices)
            assert result.dtype == original(x, *choices).dtype
        assert_same(result, patched(x.float(), *choices).to(dtype))


def test_another_ranks_experts(device):
    patched, original = pair_of(experts_of("gpt_oss").to(device))
    x, index, scores = inputs_on(device)
    patched._is_expert_parallel = original._is_expert_parallel = True
    inputs = x, index.where(index > 0, 4), scores * (index > 0)
    assert operators_in_same_step(patched, original, *inputs) == {"gated_experts"}


def doubling_mode(experts, *args):
    return 2 * moe.batched_mm_experts_forward(experts, *args)


CHANGES = {
    "activation": ("mixtral", lambda m: setattr(m, "act_fn", nn.Tanh())),
    "hook": ("mixtral", lambda m: m.act_fn.register_forward_hook(lambda _, x, y: 2 * y)),
    "gate": ("mixtral", lambda m: setattr(m, "_apply_gate", lambda packed: 2 * packed[:, :24])),
    "limit": ("gpt_oss", lambda m: setattr(m, "limit", 0.5)),
    "alpha": ("gpt_oss", lambda m: setattr(m, "alpha", 1.0)),
    "adapter": (
        "mixtral",
        lambda m: parametrize.register_parametrization(m, "down_proj", Doubled()),
    ),
    "eager": ("mixtral", lambda m: setattr(m.config, "_experts_implementation", "eager")),
    "own mode": ("mixtral", lambda m: setattr(m.config, "_experts_implementation", "doubling")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_keeps_its_effect(change):
    kind, apply = CHANGES[change]
    pair = pair_of(experts_of(kind))
    for experts in pair:
        apply(experts)
    with mock.patch.dict(moe.ExpertsInterface._global_mapping, doubling=doubling_mode):
        assert "gated_experts" not in operators_in_same_step(*pair)


def test_a_changed_class_keeps_its_effect():
    pair = pair_of(experts_of())
    with mock.patch.object(type(pair[1]), "_apply_gate", lambda self, packed: 2 * packed[:, :24]):
        assert not operators_in_same_step(*pair)
    with mock.patch.object(type(pair[1]), "forward", doubling_mode):
        assert "gated_experts" not in operators_in_same_step(*pair)


def test_adapted_experts_keep_their_fused_gate():
    original = experts_of()
    CHANGES["adapter"][1](original)
    patched = copy.deepcopy(original)
    assert refusal_of(patched).startswith("its experts hold more than two weights and their biases")
    assert operators_in_same_step(patched, original) == {"glu"}


def test_peft_on_the_experts_weights():
    peft = pytest.importorskip("peft")
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}
    original = peft.get_peft_model(model_of(), peft.LoraConfig(init_lora_weights=False, **targets))
    patched, tokens = copy.deepcopy(original), torch.randint(64, (2, 8))
    patch(patched)
    with CalledOperators() as called:
        assert_close(patched(tokens).logits, original(tokens).logits, rtol=1e-4, atol=1e-4)
    assert called.names & {"glu", "gated_experts"} == {"glu"}


def with_members(experts, **members):
    experts.__class__ = type("Variant", (type(experts),), members)
    return experts


def test_refusals():
    def shifted(self, packed):
        gate, value = packed.chunk(2, -1)
        return self.act_fn(gate) * value + 1

    def scaled_first(self, packed):
        gate, value = (2 * packed).chunk(2, -1)
        return self.act_fn(gate) * value

    def of_rows(self, packed):
        gate, value = packed.chunk(2, 0)
        return self.act_fn(gate) * value

    for gate in (shifted, scaled_first, of_rows):
        assert "no gate that" in refusal_of(with_members(experts_of(), _apply_gate=gate))
    assert "is not that of" in refusal_of(with_members(experts_of(), forward=doubling_mode))
    assert 'of their own in the "eager" mode' in refusal_of(experts_of(mode="eager"))
    replaced = experts_of()
    replaced.forward = types.MethodType(doubling_mode, replaced)
    assert refusal_of(replaced) == "its forward has been replaced"
    assert "glu" in operators_in_same_step(replaced, replaced)


def test_an_interface_that_does_more_is_left_alone():
    """As a later release of transformers might."""
    stock = moe._batched_linear
    with mock.patch.object(moe, "_batched_linear", lambda *args, **kw: stock(*args, **kw).tanh()):
        assert refusal_of(experts_of()).startswith("its experts do more than two layers and a gate")


@over_layouts
def test_compiles_whole(device, kind):
    patched, original = pair_of(experts_of(kind).to(device, torch.bfloat16))
    inputs = inputs_on(device, torch.bfloat16)
    expected = step(patched, *inputs)
    patched.compile(fullgraph=True, backend="aot_eager")
    if device == "cpu" or torch.cuda.get_device_capability()[0] in (9, 10):
        assert_same(step(patched, *inputs), expected)
    else:
        operators_in_same_step(patched, original, *inputs, tolerance=2**-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_a_cuda_graph_could_hold_it_still_can(gpu, dtype):
    patched, original = pair_of(experts_of(mode="batched_mm").to(gpu, dtype))
    inputs = inputs_on(gpu, dtype)
    with torch.no_grad():
        graph, result = captured(lambda: patched(*inputs))
        inputs[1].copy_(3 - inputs[1])
        graph.replay()
        assert (result - original(*inputs)).norm() <= 2**-6 * result.norm()


def test_backward_of_a_few_tokens_in_a_cuda_graph(gpu):
    """In float32 only the forward has a kernel that does without the host."""
    patched, original = pair_of(experts_of(mode="batched_mm").to(gpu))
    inputs = inputs_on(gpu, tokens=1)

    def gradients(experts):
        return torch.autograd.grad(experts(*inputs).square().sum(), [*experts.parameters()])

    graph, result = captured(lambda: gradients(patched))
    inputs[1].copy_(3 - inputs[1])
    graph.replay()
    assert_close(result, gradients(original), rtol=1e-3, atol=1e-3)


def test_selective_checkpoint_repeats_no_product():
    def products_in_backward(experts):
        aten = torch.ops.aten
        kept = [aten._grouped_mm.default, aten.mm.default, aten.bmm.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, kept)
        with CalledOperators() as called:
            y = checkpoint(
                experts, *inputs_on(dtype=torch.bfloat16), use_reentrant=False, context_fn=contexts
            )
        with torch.profiler.profile() as profile:
            y.sum().backward()
        names = [event.name for event in profile.events()]
        return names.count("aten::mm") + names.count("aten::_grouped_mm"), called.names

    patched, original = pair_of(experts_of().bfloat16())
    assert products_in_backward(patched) == (products_in_backward(original)[0], {"glu"})


def test_a_whole_model(device, tmp_path):
    original = model_of().to(device).eval()
    patched, tokens = copy.deepcopy(original), torch.randint(64, (2, 8), device=device)
    assert {fusion.kind for fusion in patch(patched, only="experts").fusions} == {"experts"}
    generated = (m.generate(tokens, max_new_tokens=4, do_sample=False) for m in (patched, original))
    assert_same(*generated)
    patched.save_pretrained(tmp_path / "patched")
    original.save_pretrained(tmp_path / "original")
    for file in (tmp_path / "original").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    assert "gated_experts" in str(compare(original, tokens))


@over_layouts
def test_the_module_loads_their_state(kind):
    original = experts_of(kind)
    options = {"gate": "even", "limit": 7.0, "offset": 1.0, "transposed": True}
    ours = (
        GatedExperts(4, 16, 24, "quick_gelu", bias=True, **options)
        if kind == "gpt_oss"
        else GatedExperts(4, 16, 24, "silu")
    )
    ours.load_state_dict(original.state_dict())
    assert_close(ours(*inputs_on()), original(*inputs_on()), rtol=1e-4, atol=1e-4)
