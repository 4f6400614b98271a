"""patch() on the real libraries' classes, with small random weights."""

import contextlib
import copy
import pickle
import runpy
import sys
import types
import warnings

import pytest
import torch
from blocks import operators_in_same_call, run
from helpers import ROOT, CalledOperators, assert_same
from language_models import tokenizer
from torch.testing import assert_close

from fused_ops import patch, unpatch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

BLOCKS = {
    "diffusers GEGLU": ("diffusers.models.activations", lambda m: m.GEGLU(8, 16), "linear_glu"),
    "diffusers SwiGLU": ("diffusers.models.activations", lambda m: m.SwiGLU(8, 16), "linear_glu"),
    "timm GluMlp": ("timm.layers", lambda m: m.GluMlp(8, 32, drop=0.1), "linear_glu"),
    "timm SwiGLUPacked": ("timm.layers", lambda m: m.SwiGLUPacked(8, 32), "gated_mlp"),
    "timm convolutional": ("timm.layers", lambda m: m.GluMlp(8, 32, use_conv=True), "glu"),
    "timm SwiGLU": ("timm.layers", lambda m: m.SwiGLU(8, 16), "gated_mlp"),
    "timm norm": (
        "timm.layers",
        lambda m: m.SwiGLU(8, 16, norm_layer=torch.nn.LayerNorm),
        "linear_act_mul",
    ),
    "x-transformers": (
        "x_transformers.x_transformers",
        lambda m: m.GLU(8, 16, torch.nn.GELU(), mult_bias=True),
        "linear_glu",
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block(device, name):
    home, make, operator = BLOCKS[name]
    original = make(pytest.importorskip(home)).to(device, torch.float64)
    patched, x = (
        copy.deepcopy(original),
        torch.randn(2, 8, 3, 8, dtype=torch.float64, device=device),
    )
    in_training = "linear_glu, gated_mlp in training"
    assert patch(patched, only="gate").operators in ({"": operator}, {"": in_training})
    for form in (patched, pickle.loads(pickle.dumps(patched))):
        assert operators_in_same_call(form, original, x) == {operator}
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_close(run(patched.eval(), x), run(original.eval(), x))


DECODER = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("CausalLM", {}, "gated_mlp"),
    "gemma": ("CausalLM", {}, "gated_mlp"),
    "gemma3_text": ("CausalLM", {}, "gated_mlp"),
    "phi3": ("CausalLM", {}, "gated_mlp"),
    "modernbert": ("MaskedLM", {"mlp_dropout": 0.1}, "linear_glu"),
    "mixtral": ("CausalLM", EXPERTS, "gated_experts"),
    "gpt_oss": ("CausalLM", EXPERTS, "gated_experts"),
    "t5": (
        "Seq2SeqLM",
        {
            "d_ff": 48,
            "d_kv": 16,
            "num_layers": 1,
            "feed_forward_proj": "gated-gelu",
            "decoder_start_token_id": 0,
            "use_cache": False,  # With one, torch 2.11 cannot compile it whole, patched or not.
        },
        "linear_act_mul",
    ),
}
ROWS = {"rms_norm", "add_rms_norm", "rotary_qk"}
NORMED = {"rms_norm", "add_rms_norm", "rms_rotary"}
LOSS = "cross_entropy"


def build(kind="llama", **options):
    task, own, _ = MODELS[kind]
    sizes = {"vocab_size": 64, "d_model": 32, "num_heads": 2} if kind == "t5" else DECODER
    config = transformers.AutoConfig.for_model(kind, **sizes, **own)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, **options)


def gates_in(report):
    return [fusion.module for fusion in report.fusions if fusion.kind == "gate"]


def step(model):
    """The logits and the gradients, under one seed."""
    torch.manual_seed(1)
    tokens = torch.randint(1, 64, (2, 8)).to(model.device)
    model.zero_grad()
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    return [output.logits, *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_near(actual, expected, tolerance=5e-5):
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == want.dtype
        assert (got - want).norm() <= tolerance * want.norm()


def operators_in_same_step(patched, original, tolerance=5e-5):
    with CalledOperators() as called:
        actual = step(patched)
    assert_near(actual, step(original), tolerance)
    return called.names


@pytest.mark.parametrize("kind", MODELS)
def test_model(device, kind):
    original = build(kind).to(device).train()
    patched = copy.deepcopy(original)
    report = patch(patched)
    blocks = [each for each in report.fusions if each.kind in ("gate", "experts")]
    assert ([each.operator.rpartition(", ")[2].split()[0] for each in blocks], report.skipped) == (
        [MODELS[kind][2]] * 2,
        {},
    )
    of_encoder = {"rotary_qk", "add_layer_norm", "linear_act", "layer_norm"}
    others = {"t5": {"rms_norm"}, "modernbert": of_encoder, "gemma3_text": NORMED}.get(kind, ROWS)
    assert operators_in_same_step(patched, original) == {MODELS[kind][2], LOSS, *others}
    for model in (patched, original):
        model.gradient_checkpointing_enable()
    assert operators_in_same_step(patched, original)
    unpatch(patched)
    assert_same(step(patched)[0], step(original)[0])


@pytest.mark.parametrize("kind", ["llama", "modernbert", "t5"])
def test_compiles_whole(kind):
    original = build(kind).eval()
    patched = copy.deepcopy(original)
    patch(patched)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_near(step(patched), step(original))


def test_eager_experts_are_reported():
    report = patch(build("mixtral", experts_implementation="eager"))
    assert not gates_in(report)
    assert ["inside a loop" in reason for reason in report.skipped.values()] == [True] * 2
    assert len(gates_in(patch(build("gpt_oss", experts_implementation="eager")))) == 2


def test_t5_keeps_its_float32_output_layer(tmp_path):
    build("t5").save_pretrained(tmp_path)
    original, patched = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=torch.float16)
        for _ in "op"
    )
    assert original.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    patch(patched)
    assert operators_in_same_step(patched, original, tolerance=0.02) == {
        "linear_act_mul",
        "rms_norm",
        LOSS,
    }


def test_save_pretrained(tmp_path):
    model = build().eval()
    expected = step(model)
    patch(model)
    model.save_pretrained(tmp_path)
    assert_same(step(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora(patch_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(
            target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1
        )
        return peft.get_peft_model(model, config).train()

    original = build()
    patched = copy.deepcopy(original)
    if patch_first:
        patch(patched)
    patched, original = adapt(patched), adapt(original)
    assert len(gates_in(patch(patched))) == 2
    assert operators_in_same_step(patched, original) == {"lora_gate", "lora_linear", LOSS, *ROWS}
    merged = [model.merge_and_unload().requires_grad_() for model in (patched, original)]
    assert operators_in_same_step(*merged) == {"gated_mlp", LOSS, *ROWS}


@pytest.mark.parametrize("patch_first", [True, False])
@torch.no_grad()
def test_offloading(tmp_path, patch_first):
    accelerate = pytest.importorskip("accelerate")
    model, tokens = build().eval(), torch.randint(64, (2, 8))
    expected = model(tokens).logits
    if patch_first:
        patch(model)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places |= {
        f"model.layers.1.{name}": "disk" for name, _ in model.model.layers[1].named_children()
    }
    accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    assert "_old_forward" in vars(model.model.layers[1].mlp)
    assert len(gates_in(patch(model))) == 2
    with CalledOperators() as called:
        assert_near([model(tokens).logits], [expected])
    assert called.names == {"act_mul", "rms_norm", "rotary_qk"}  # accelerate wraps every layer.
    unpatch(model)
    assert_same(model(tokens).logits, expected)


def test_unet(device):
    diffusers = pytest.importorskip("diffusers")
    original = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
    ).to(device, torch.float64)
    patched = copy.deepcopy(original)
    report = patch(patched)
    assert ({each.kind for each in report.fusions}, report.skipped) == ({"gate", "norm", "mlp"}, {})
    x, text = (
        torch.randn(s, dtype=torch.float64, device=device) for s in [(1, 4, 8, 8), (1, 3, 16)]
    )
    assert_close(patched(x, 10, text).sample, original(x, 10, text).sample)


@pytest.mark.parametrize("kind", ["llama", "modernbert", "t5", "gpt_oss"])
@pytest.mark.parametrize("adapted", [False, True])
def test_training_without_logits(device, kind, adapted):
    original = build(kind).to(device).train()
    if adapted:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        original = peft.get_peft_model(original, config)
    patch(patched := copy.deepcopy(original), keep_logits=False)
    logits, *grads = step(patched)
    assert logits is None
    assert_near(grads, step(original)[1:])


def test_adapter_on_the_head_keeps_the_logits():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    original = peft.get_peft_model(build(), config).train()
    assert "keeps its logits" in str(patch(patched := copy.deepcopy(original), keep_logits=False))
    with pytest.warns(UserWarning, match="builds its logits, since its head has an adapter"):
        assert LOSS in operators_in_same_step(patched, original)


@pytest.mark.parametrize("keep_logits", [True, False])
def test_arguments_of_transformers_loss(device, keep_logits):
    original, tokens = build().to(device).train(), torch.randint(1, 64, (2, 8), device=device)
    patch(patched := copy.deepcopy(original), keep_logits=keep_logits)

    def outcome(model, **arguments):
        loss, logits = model(tokens, use_cache=False, return_dict=False, **arguments)
        assert (logits is None) == (model is patched and not keep_logits)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    for arguments in (
        {"labels": tokens, "num_items_in_batch": torch.tensor(37)},
        {"labels": tokens, "shift_labels": tokens.flip(1), "ignore_index": tokens[0, 0].item()},
        {"labels": tokens[:, -3:], "logits_to_keep": 3},
    ):
        assert_near(outcome(patched, **arguments), outcome(original, **arguments))
    nothing = outcome(patched, labels=torch.full_like(tokens, -100), num_items_in_batch=5)
    assert not any(each.any() for each in nothing)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_fine_tuning_example(capsys, tmp_path, has_adapters):
    peft, model = pytest.importorskip("peft"), build()
    if has_adapters:
        model.bfloat16().save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    example = runpy.run_path(str(ROOT / "examples/fine_tune.py"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fused_ops.patch")
        assert example["compare"](model, torch.randint(1, 64, (24, 32)), steps=4, bf16=True)
    printed = capsys.readouterr().out
    assert "1 patched with linear_cross_entropy" in printed
    assert ("patched with lora_mlp" in printed) == has_adapters


def test_other_models_and_the_library_stay_as_they_are():
    model, other = build(), build()
    names = vars(sys.modules[type(model).__module__])
    before = dict(names), [dict(vars(type(module))) for module in other.modules()]
    patch(model)
    assert (names, [dict(vars(type(module))) for module in other.modules()]) == before
    with CalledOperators() as called:
        step(other)
    assert not called.names


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "modernbert"])
@pytest.mark.parametrize("mixed", [False, True])
def test_bfloat16_is_no_further_from_float64(device, kind, mixed):
    original = build(kind).to(device, torch.bfloat16).eval()
    exact = step(copy.deepcopy(original).double())
    patched = copy.deepcopy(original.float() if mixed else original)
    patch(patched)

    def error(model):
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            pairs = zip(step(model), exact, strict=True)
        return sum((got - want).norm() / want.norm() for got, want in pairs)

    assert error(patched) <= 1.15 * error(original)


@torch.no_grad()
def test_generation_with_a_cache(device):
    original, prompt = build("gemma3_text").to(device).eval(), torch.randint(1, 64, (2, 5))
    patched = pickle.loads(pickle.dumps(original))
    patch(patched)
    expected = original.generate(prompt.to(device), max_new_tokens=8, do_sample=False)
    for model in (patched, pickle.loads(pickle.dumps(patched))):
        with CalledOperators() as called:
            assert_same(
                model.generate(prompt.to(device), max_new_tokens=8, do_sample=False), expected
            )
        assert called.names > NORMED


@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_checkpoint_with_a_global_hook_in_one_pass(hooked):
    original, tokens = build().train(), torch.randint(1, 64, (2, 8))
    patch(patched := copy.deepcopy(original))
    patched.gradient_checkpointing_enable({"use_reentrant": False})

    def during(stage):
        hook = torch.nn.modules.module.register_module_forward_hook
        return hook(lambda *_: None) if stage == hooked else contextlib.nullcontext()

    for model in (patched, original):
        with during("forward"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        with during("backward"):
            loss.backward()
    assert_near(*([p.grad for p in model.parameters()] for model in (patched, original)))


def test_a_kernel_from_the_hub_stays():
    model = build()
    if not (twins := vars(model.model.layers[0].self_attn).get("_kernel_funcs")):
        pytest.skip("needs transformers with the kernels package")
    patch(model)
    calls = []
    for twin in twins.values():
        twin.forward = types.MethodType(lambda _, q, k, *rest: calls.append(q) or (q, k), twin)
    with CalledOperators() as called:
        step(model)
    assert (len(calls), called.operators().count("rotary_qk")) == (1, 1)


def test_flux(device):
    """Its rotation is called by a processor, which is no module."""
    diffusers = pytest.importorskip("diffusers")
    original = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ).to(device)
    patched = copy.deepcopy(original)
    processors = patched.attn_processors
    assert [f.operator for f in patch(patched, only="rotary").fusions] == ["rotary"] * 2
    assert patched.attn_processors == processors
    assert {type(each) for each in processors.values()} == {
        type(original.transformer_blocks[0].attn.processor)
    }
    x, *rest = (
        torch.randn(s, device=device) for s in [(2, 6, 4), (2, 3, 8), (2, 8), 2, (6, 3), (3, 3)]
    )
    with CalledOperators() as called:
        actual = run(patched, x, *rest, return_dict=False)
    assert called.operators() == ["rotary"] * 4
    assert_near(actual, run(original, x, *rest, return_dict=False))


@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False}, {"bias": True}])
def test_rms_norm_of_diffusers(device, options):
    original = pytest.importorskip("diffusers.models.normalization").RMSNorm(8, 1e-6, **options)
    patched, x = copy.deepcopy(original.to(device)), torch.randn(3, 8, device=device)
    patch(patched)
    assert operators_in_same_call(patched, original, x) == {"rms_norm"}


def test_head_that_peft_saves():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    original, tokens = peft.get_peft_model(build(), config).train(), torch.randint(64, (2, 8))
    with torch.no_grad():
        original.lm_head.modules_to_save["default"].weight.mul_(2)
    patched = copy.deepcopy(original)
    assert "linear_cross_entropy" in patch(patched, keep_logits=False).operators.values()
    for is_on in (True, False):
        found = []
        for model in (original, patched):
            with contextlib.nullcontext() if is_on else model.disable_adapter():
                outputs = model(tokens, labels=tokens)
                trained = [p for p in model.parameters() if p.requires_grad]
                found.append(
                    [
                        outputs.loss,
                        trained and torch.autograd.grad(outputs.loss, trained, allow_unused=True),
                    ]
                )
        assert outputs.logits is None
        assert_close(*found)


def test_replica_drops_its_logits(device):
    """As `nn.DataParallel` makes one: its parameters are plain attributes with a history."""
    model, tokens = build().to(device).train(), torch.randint(64, (2, 8), device=device)
    expected = torch.autograd.grad(model(tokens, labels=tokens).loss, [*model.parameters()])
    patch(model, keep_logits=False)
    if device == "cuda":
        replica = torch.nn.parallel.replicate(model, [0, 0])[1]
    else:
        twins = {module: module._replicate_for_data_parallel() for module in model.modules()}
        for module, twin in twins.items():
            twin._modules.update({name: twins[child] for name, child in module._modules.items()})
            for name, parameter in module._parameters.items():
                twin._parameters.update({name: None} if parameter is None else {})
                setattr(twin, name, parameter if parameter is None else parameter.clone())
        replica = twins[model]
    with CalledOperators() as called:
        outputs = replica(tokens, labels=tokens)
    assert called.names >= {"linear_cross_entropy", "gated_mlp", "add_rms_norm", "rotary_qk"}
    assert outputs.logits is None
    assert_close(torch.autograd.grad(outputs.loss, [*model.parameters()]), expected)


@pytest.mark.parametrize("change", ["lora", "casting", "offloading"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_geglu_of_diffusers_with_a_wrapped_layer(change, patch_first):
    peft, hooks = pytest.importorskip("peft"), pytest.importorskip("diffusers.hooks")
    from accelerate import cpu_offload
    from diffusers.models.activations import GEGLU

    def changed(model):
        torch.manual_seed(0)
        if change == "lora":
            config = peft.LoraConfig(target_modules=["proj"], init_lora_weights=False)
            peft.inject_adapter_in_model(config, model)
        elif change == "casting":
            hooks.apply_layerwise_casting(model, torch.bfloat16, torch.float32, ())
        else:
            cpu_offload(model, torch.device("cpu"))
        return model

    model, x = GEGLU(8, 16), torch.randn(4, 8)
    expected = changed(copy.deepcopy(model))(x)
    if patch_first:
        patch(model)
    changed(model)
    assert patch_first or patch(model).fusions[0].operator == "glu"
    with CalledOperators() as called:
        assert_close(model(x), expected)
    assert called.names == {"glu", *["lora_linear"] * (change == "lora" and not patch_first)}


def test_lora_on_experts_is_reported():
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(num_local_experts=4, **sizes))
    config = peft.LoraConfig(target_modules=[], target_parameters=["mlp.experts.gate_up_proj"])
    for prepare, operator in [
        (lambda: 0, "gated_experts"),
        (lambda: peft.inject_adapter_in_model(config, model), "glu"),
    ]:
        prepare()
        report = patch(model, only=["gate", "experts"])
        with CalledOperators() as called:
            model(torch.ones(2, 4, dtype=torch.int64))
        assert {each.operator for each in report.fusions} - {None} == called.names == {operator}


def test_pipelines():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=8,
    )
    images = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    texts = transformers.pipeline("text-generation", build(), tokenizer=tokenizer(), device="cpu")
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = texts("w1 w2", **options)
    assert {name.partition(".")[0] for name in patch(images).patched} == {"unet"}
    assert "model.model.layers.0.mlp" in patch(texts).patched
    for operators in ({"gated_mlp"}, set()):
        with CalledOperators() as called:
            assert texts("w1 w2", **options) == expected
            unet(torch.ones(1, 4, 4, 4), 1, torch.ones(1, 2, 8))
        assert called.names >= operators
        assert bool(called.names) == bool(operators)
        unpatch(texts), unpatch(images)


def test_preference_example():
    example = runpy.run_path(str(ROOT / "examples/preferences.py"))
    with CalledOperators() as called:
        assert example["compare"](build(), torch.randint(1, 64, (16, 24)), steps=4)
    assert "linear_log_probs" in called.names


@pytest.mark.parametrize("name", ["BertGenerationDecoder", "EsmcForMaskedLM"])
def test_report_is_true_of_children_that_a_fusion_crosses(name):
    """BERT's MLP spans two children. ESM-C's head has an activation before its fused last layer."""
    from transformers_losses import assert_report_is_true, build

    if not hasattr(transformers, name):
        pytest.skip("needs a later transformers")
    assert_report_is_true(name, *build(name))
