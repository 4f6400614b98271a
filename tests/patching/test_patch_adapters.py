"""A patched model keeps peft's behaviour, for each option of LoRA and each state of an adapter."""

import copy

import pytest
import torch
from helpers import CalledOperators
from torch.testing import assert_close

from fused_ops import patch

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

GATES = {"act_mul", "linear_act_mul", "gated_mlp"}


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


def adapted_twins(config, patch_first):
    """The patched model, then the other."""
    models = [model := llama(), copy.deepcopy(model)]
    if patch_first:
        patch(models[0])
    for index, model in enumerate(models):
        torch.manual_seed(1)
        models[index] = peft.get_peft_model(model, copy.deepcopy(config))
    if not patch_first:
        patch(models[0])
    return models


def step(model, **options):
    """The logits, the gradients by name, and the generator's state afterwards."""
    torch.manual_seed(2)
    tokens = torch.randint(1, 64, (2, 8))
    model.zero_grad()
    output = model(input_ids=tokens, labels=tokens, **options)
    if output.loss.requires_grad:
        output.loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return output.logits, grads, torch.get_rng_state()


def gate_of_same_step(patched, original, **options):
    with CalledOperators() as called:
        actual = step(patched, **options)
    assert_close(actual, step(original, **options), rtol=1e-3, atol=1e-4)
    assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert called.names > {"rms_norm", "add_rms_norm", "rotary_qk", "cross_entropy"}
    (gate,) = called.names & GATES
    return gate


OPTIONS = {
    "b_starts_at_zero": ({"init_lora_weights": True}, "act_mul"),
    "dropout": ({"lora_dropout": 0.3}, "act_mul"),
    "rank_stabilised": ({"use_rslora": True}, "act_mul"),
    "dora": ({"use_dora": True}, "act_mul"),
    "dora_with_dropout": ({"use_dora": True, "lora_dropout": 0.3}, "act_mul"),
    "bias_on_b": ({"lora_bias": True, "target_modules": ["up_proj", "down_proj"]}, "act_mul"),
    "trained_biases": ({"bias": "all"}, "act_mul"),
    "ranks_differ": ({"rank_pattern": {"up_proj": 1}, "alpha_pattern": {"v_proj": 3}}, "act_mul"),
    "pissa": ({"init_lora_weights": "pissa"}, "act_mul"),
    "attention_only": ({"target_modules": ["q_proj", "v_proj"]}, "gated_mlp"),
    "output_layer_only": ({"target_modules": ["down_proj"]}, "linear_act_mul"),
    "embedding_and_head": ({"target_modules": ["embed_tokens", "lm_head"]}, "gated_mlp"),
    "saved_norms": ({"modules_to_save": ["input_layernorm"]}, "act_mul"),
    "replicated_layers": ({"layer_replication": [(0, 2), (1, 2)]}, "act_mul"),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_option(name, patch_first):
    options, gate = OPTIONS[name]
    assert gate_of_same_step(*adapted_twins(lora(**options), patch_first)) == gate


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


STATES = {
    "both_active": (activate_both, "act_mul"),
    "switched": (switch, "act_mul"),
    "rescaled": (rescale, "act_mul"),
    "disabled": (lambda model: model.disable_adapter_layers(), "act_mul"),
    "merged": (lambda model: model.merge_adapter(), "act_mul"),
    "unmerged": (merge_and_unmerge, "act_mul"),
    "unloaded": (lambda model: model.merge_and_unload(), "gated_mlp"),
    "trained_base": (lambda model: model.requires_grad_(), "act_mul"),
    "checkpointed": (lambda model: model.gradient_checkpointing_enable(), "act_mul"),
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_changes_after_a_step(name):
    models, (change, gate) = adapted_twins(lora(lora_dropout=0.3), patch_first=False), STATES[name]
    assert gate_of_same_step(*models) == "act_mul"
    for model in models:
        change(model)
    assert gate_of_same_step(*models) == gate


def test_adapter_for_each_sample():
    models = adapted_twins(lora(), patch_first=False)
    for model in models:
        add_second(model)
        model.eval()
    assert gate_of_same_step(*models, adapter_names=["second", "__base__"]) == "act_mul"


def test_saved_adapter_is_the_same(tmp_path):
    for name, model in zip("ab", adapted_twins(lora(), patch_first=True), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, theirs = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in "ab")
    assert ours == theirs
