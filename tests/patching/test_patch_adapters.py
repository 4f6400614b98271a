"""A patched model keeps peft's behaviour, for each option of LoRA and each state of an adapter."""

import copy
import pickle

import pytest
import torch
from helpers import CalledOperators
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_ops import compare, patch, unpatch

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

# What runs for the adapters and the gate, where all is fused and where no adapter is.
FUSED, UNFUSED = {"lora_linear", "lora_gate"}, {"act_mul"}
OPERATORS = {*FUSED, "act_mul", "linear_act_mul", "gated_mlp"}


def llama():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        mlp_bias=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def lora(**options):
    """`B` is random, unless the options say otherwise, so that the adapter shows in the result."""
    usual = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapted_twins(config, patch_first=False, device="cpu", dtype=torch.float32):
    """The patched model, then the other."""
    models = [model := llama().to(device, dtype), copy.deepcopy(model)]
    if patch_first:
        patch(models[0])
    for index, model in enumerate(models):
        torch.manual_seed(1)
        models[index] = peft.get_peft_model(model, copy.deepcopy(config))
    if not patch_first:
        patch(models[0])
    return models


def step(model, autocast=None, **options):
    """The logits, the gradients by name, and the generator's state afterwards."""
    torch.manual_seed(2)
    tokens = torch.randint(1, 64, (2, 24)).to(model.device)
    model.zero_grad()
    with torch.autocast(model.device.type, autocast, enabled=bool(autocast)):
        output = model(input_ids=tokens, labels=tokens, **options)
    if output.loss.requires_grad:
        output.loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return output.logits, grads, (torch.cuda if tokens.is_cuda else torch).get_rng_state()


def operators_of_same_step(patched, original, **options):
    with CalledOperators() as called:
        actual = step(patched, **options)
    assert_close(actual, step(original, **options), rtol=1e-3, atol=1e-4)
    assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert called.names > {"rms_norm", "add_rms_norm", "rotary_qk", "cross_entropy"}
    return called.names & OPERATORS


# With what runs, and the start of the reason for any adapter that is left alone.
OPTIONS = {
    "b_starts_at_zero": ({"init_lora_weights": True}, FUSED, None),
    "dropout": ({"lora_dropout": 0.3}, FUSED, None),
    "rank_stabilised": ({"use_rslora": True}, FUSED, None),
    "dora": ({"use_dora": True}, UNFUSED, "its adapter is a Dora"),
    "dora_with_dropout": ({"use_dora": True, "lora_dropout": 0.3}, UNFUSED, "its adapter is a"),
    "bias_on_b": (
        {"lora_bias": True, "target_modules": ["up_proj", "down_proj"]},
        UNFUSED,
        "its adapter has a bias",
    ),
    "trained_biases": ({"bias": "all"}, FUSED, None),
    "ranks_differ": ({"rank_pattern": {"up_proj": 1}, "alpha_pattern": {"v_proj": 3}}, FUSED, None),
    "pissa": ({"init_lora_weights": "pissa"}, FUSED, None),
    "attention_only": (
        {"target_modules": ["q_proj", "v_proj"]},
        {"lora_linear", "gated_mlp"},
        None,
    ),
    "output_layer_only": ({"target_modules": ["down_proj"]}, FUSED, None),
    "value_layer_only": ({"target_modules": ["up_proj"], "lora_dropout": 0.3}, FUSED, None),
    "embedding_and_head": (
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"lora_linear", "gated_mlp"},
        "it adapts an Embedding",
    ),
    "saved_norms": ({"modules_to_save": ["input_layernorm"]}, FUSED, None),
    "replicated_layers": ({"layer_replication": [(0, 2), (1, 2)]}, FUSED, None),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_option(device, name):
    options, operators, reason = OPTIONS[name]
    models = adapted_twins(lora(**options), patch_first=True, device=device)
    assert operators_of_same_step(*models).isdisjoint(
        FUSED
    )  # Those layers are newer than the patch.
    report = patch(models[0])
    assert operators_of_same_step(*models) == operators

    layers = {n for n, m in models[0].named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}
    fused = {each.module for each in report.fusions if each.kind == "lora"} & layers
    refused = {each.module: each.reason for each in report.refusals if each.kind == "lora"}
    assert fused ^ refused.keys() == layers
    assert (bool(fused), bool(refused)) == ("lora_linear" in operators, bool(reason))
    assert all(each.startswith(reason) for each in refused.values())


def add_second(model):
    torch.manual_seed(3)
    model.add_adapter("second", lora(r=2))


def activate_both(model):
    add_second(model)
    model.base_model.set_adapter(["default", "second"])


def switch(model):
    add_second(model)
    model.set_adapter("second")


def rescale(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 0.3)


def merge_and_unmerge(model):
    model.merge_adapter()
    model.unmerge_adapter()


def switch_to_dora(model):
    torch.manual_seed(3)
    model.add_adapter("second", lora(use_dora=True))
    model.set_adapter("second")


def merge_and_disable(model):
    """The next call unmerges."""
    model.merge_adapter()
    model.disable_adapter_layers()


def on_each(suffix, change):
    return lambda model: [change(m) for n, m in model.named_modules() if n.endswith(suffix)]


def double_result(module):
    module.register_forward_hook(lambda module, args, result: 2 * result)


STATES = {
    "both_active": (activate_both, FUSED),
    "switched": (switch, FUSED),
    "switched_to_dora": (switch_to_dora, UNFUSED),
    "rescaled": (rescale, FUSED),
    "disabled": (lambda model: model.disable_adapter_layers(), FUSED),
    "merged": (lambda model: model.merge_adapter(), FUSED),
    "merged_and_disabled": (merge_and_disable, UNFUSED),
    "unmerged": (merge_and_unmerge, FUSED),
    "unloaded": (lambda model: model.merge_and_unload(), {"gated_mlp"}),
    "evaluated": (lambda model: model.eval(), FUSED),
    "trained_base": (lambda model: model.requires_grad_(), FUSED),
    "frozen_a": (on_each("lora_A", lambda module: module.requires_grad_(False)), FUSED),
    "frozen_b": (on_each("lora_B", lambda module: module.requires_grad_(False)), FUSED),
    "frozen_keys": (on_each("k_proj", lambda module: module.requires_grad_(False)), FUSED),
    "checkpointed": (lambda model: model.gradient_checkpointing_enable(), FUSED),
    "hook_on_layer": (on_each("_proj", double_result), {"lora_linear", "act_mul"}),
    "hook_on_base": (on_each("base_layer", double_result), UNFUSED),
    "hook_on_a": (on_each("lora_A.default", double_result), UNFUSED),
    "hook_on_dropout": (on_each("lora_dropout.default", double_result), UNFUSED),
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_changes_after_a_step(device, name):
    models, (change, operators) = adapted_twins(lora(lora_dropout=0.3), device=device), STATES[name]
    assert operators_of_same_step(*models) == FUSED
    for model in models:
        change(model)
    assert operators_of_same_step(*models) == operators


def test_adapter_for_each_sample():
    models = adapted_twins(lora())
    for model in models:
        add_second(model)
        model.eval()
    assert operators_of_same_step(*models, adapter_names=["second", "__base__"]) == UNFUSED


def distance(actual, expected):
    """Of the logits, and of all gradients."""
    pairs = (
        [actual[0], expected[0]],
        [torch.cat([g.flatten() for g in each[1].values()]) for each in (actual, expected)],
    )
    return torch.stack([(got.double() - want).norm() / want.norm() for got, want in pairs])


PRECISIONS = {
    "defaults_under_autocast": (torch.bfloat16, torch.float32, torch.bfloat16),
    "defaults": (torch.bfloat16, torch.float32, None),
    "narrow_adapters": (torch.bfloat16, torch.bfloat16, None),
    "mixed_precision": (torch.float32, torch.float32, torch.bfloat16),
    "float16_under_autocast": (torch.float16, torch.float32, torch.float16),
}


def twins_in(name, device, **options):
    dtype, adapter_dtype, autocast = PRECISIONS[name]
    models = adapted_twins(lora(**options), device=device, dtype=dtype)
    for model in models:
        on_each(("lora_A", "lora_B"), lambda module: module.to(adapter_dtype))(model)
    return *models, autocast


@pytest.mark.parametrize("name", PRECISIONS)
def test_no_further_from_float64(device, name):
    patched, original, autocast = twins_in(name, device)
    exact = step(copy.deepcopy(original).double())
    with CalledOperators() as called:
        ours = distance(step(patched, autocast), exact)
    assert called.names & OPERATORS == FUSED
    assert (ours <= 1.25 * distance(step(original, autocast), exact)).all()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", PRECISIONS)
def test_same_dropout_masks(device, name, checkpointed):
    """On a GPU, they depend on the dtype that the dropout sees."""
    *models, autocast = twins_in(name, device, lora_dropout=0.5)
    for model in models if checkpointed else ():
        model.gradient_checkpointing_enable()
    with CalledOperators() as called:
        actual = step(models[0], autocast)
    expected = step(models[1], autocast)
    assert called.names & OPERATORS == FUSED
    assert (distance(actual, expected) < 0.15).all()
    assert_close(actual[2], expected[2])


def test_float32_adapters_stay_wide_beside_float16():
    patched, original = adapted_twins(lora(), dtype=torch.float16)
    with CalledOperators() as called:
        actual = step(patched)
    assert called.names & OPERATORS == UNFUSED
    assert (distance(actual, step(original)) < 0.02).all()


def first_block(model):
    return model.base_model.model.model.layers[0]


def nodes_before(tensor):
    found, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in found and not hasattr(node, "variable"):
            found.add(node)
            pending += (each for each, _ in node.next_functions)
    return [node.name() for node in found]


def test_mlp_is_one_node_that_saves_gate_and_value():
    mlp = first_block(adapted_twins(lora())[0]).mlp
    result = mlp(torch.randn(7, 32, requires_grad=True))
    assert nodes_before(result) == ["LoraMlpBackward"]
    assert [getattr(each, "shape", ()) for each in result.grad_fn.saved_tensors].count((7, 48)) == 2


def test_projections_share_a_node():
    model = adapted_twins(lora())[0]
    names = nodes_before(step(model)[0])
    assert names.count("LoraLinearsBackward") == 4  # For q, k and v, and for the output, twice.


def test_checkpoint_does_not_recompute_the_last_layer():
    mlp, x = first_block(adapted_twins(lora())[0]).mlp, torch.randn(7, 32, requires_grad=True)
    with torch.autograd.profiler.profile() as profile:
        checkpoint(mlp, x, use_reentrant=False).sum().backward()
    names = [event.name for event in profile.function_events]
    assert [names.count(f"fused_ops::_lora_{step}") for step in ("gate", "project")] == [2, 1]


@pytest.mark.parametrize("name", ["mlp", "self_attn.o_proj"])
def test_input_may_be_overwritten(device, name):
    """peft saves a float32 copy of it."""

    def grads(model):
        block, x = first_block(model).get_submodule(name), start.clone()
        x += block(x)
        return torch.autograd.grad(x.sum(), [p for p in block.parameters() if p.requires_grad])

    start = torch.randn(40, 32, device=device).bfloat16()
    patched, original, _ = twins_in("defaults", device)
    with CalledOperators() as called:
        actual = grads(patched)
    assert "lora_linear" in called.names
    for got, want in zip(actual, grads(original), strict=True):
        assert (got - want).norm() <= 0.02 * want.norm()


def test_generation(device):
    def generate(model):
        with torch.inference_mode():
            return model.eval().generate(prompt, max_new_tokens=6, do_sample=False, use_cache=True)

    prompt = torch.randint(3, 64, (2, 5), device=device)
    patched, original = adapted_twins(lora(), device=device)
    with CalledOperators() as called:
        assert generate(patched).equal(generate(original))
    assert called.names & OPERATORS == FUSED


def test_copies_and_pickles_are_patched():
    patched, original = adapted_twins(lora())
    for twin in copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)):
        assert operators_of_same_step(twin, original) == FUSED


def test_only_and_unpatch():
    patched, original = adapted_twins(lora())
    for only, operators in (("lora", {"lora_linear"}), ("gate", {"act_mul"}), ((), set())):
        unpatch(patched)
        patch(patched, only=only)
        with CalledOperators() as called:
            assert_close(step(patched), step(original), rtol=1e-3, atol=1e-4)
        assert called.names == operators


def test_compiled_and_transformed():
    patched, original = (first_block(model).mlp for model in adapted_twins(lora()))
    x = torch.randn(3, 32)
    assert_close(torch.compile(patched, fullgraph=True, backend="aot_eager")(x), original(x))
    assert_close(*(torch.func.jvp(each, (x,), (x,)) for each in (patched, original)))
    with forward_ad.dual_level():
        duals = (each(forward_ad.make_dual(x, x)) for each in (patched, original))
        assert_close(*(forward_ad.unpack_dual(each).tangent for each in duals))


def test_tensors_without_values():
    mlp = first_block(adapted_twins(lora())[0]).mlp
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = torch.empty(3, 32)
    assert mlp(fake).shape == (3, 32)
    assert mlp.to("meta")(torch.empty(3, 32, device="meta")).shape == (3, 32)


def test_compare_finds_every_adapter_fused():
    tokens = torch.randint(1, 64, (2, 8))
    result = compare(adapted_twins(lora())[1], tokens, labels=tokens)
    assert (result.operators["lora_gate"], result.operators["lora_linear"]) == (2, 6)
    assert not result.reasons


class Quantised(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.tanh())


@pytest.mark.parametrize("base", ["torchao", "subclass"])
def test_other_base_runs_as_it_is(device, base):
    if base == "torchao":
        quantisation = pytest.importorskip("torchao.quantization")
    models = adapted_twins(lora(lora_dropout=0.3), device=device)
    for model in models:
        if base == "torchao":
            on_each(
                "base_layer",
                lambda m: quantisation.quantize_(m, quantisation.Int8WeightOnlyConfig()),
            )(model)
        else:
            on_each("base_layer", lambda module: setattr(module, "__class__", Quantised))(model)
    with CalledOperators() as called:
        actual = step(models[0])
    assert called.names & OPERATORS == {"lora_linear", "act_mul"}
    assert_close(actual, step(models[1]), rtol=1e-3, atol=1e-4)


def test_saved_adapter_is_the_same(tmp_path):
    for name, model in zip("ab", adapted_twins(lora(), patch_first=True), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, theirs = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in "ab")
    assert ours == theirs
