"""peft's adapters in other kinds of model, and over quantised layers."""

import copy

import pytest
import torch
from helpers import CalledOperators
from torch.testing import assert_close

from fused_ops import compare, patch

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow


def lora(targets="all-linear", **options):
    return peft.LoraConfig(
        r=4, target_modules=targets, lora_dropout=0.2, init_lora_weights=False, **options
    )


def step(model, *inputs, autocast=False, **options):
    torch.manual_seed(1)
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        result = model(*inputs, **options)
    result = result if torch.is_tensor(result) else result[0]
    trained = [each for each in model.parameters() if each.requires_grad]
    return result, *torch.autograd.grad(result.sin().sum(), trained, allow_unused=True)


def operators_of_same_step(original, *inputs, **options):
    report = patch(patched := copy.deepcopy(original))
    with CalledOperators() as called:
        actual = step(patched, *inputs, **options)
    assert_close(actual, step(original, *inputs, **options), rtol=2e-3, atol=1e-3)
    return called.names, {each.reason for each in report.refusals if each.kind == "lora"}


SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "bert": ({"intermediate_size": 48}, {"lora_linear"}),
    "gpt2": ({}, {"lora_linear"}),  # Its layers are no nn.Linear, so they run as they are.
    "phi3": ({"intermediate_size": 48, "pad_token_id": 0}, {"lora_linear", "glu"}),
    "qwen3": ({"intermediate_size": 48, "num_key_value_heads": 1}, {"lora_gate", "rms_rotary"}),
    "t5": ({"d_ff": 48, "d_kv": 8, "feed_forward_proj": "gated-gelu"}, {"lora_gate"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers(device, name):
    transformers, (sizes, operators) = pytest.importorskip("transformers"), MODELS[name]
    config = transformers.AutoConfig.for_model(name, **SIZES, **sizes)
    model = peft.inject_adapter_in_model(lora(), transformers.AutoModel.from_config(config))
    tokens = torch.randint(64, (2, 8), device=device)
    options = {"decoder_input_ids": tokens} if name == "t5" else {}
    called, reasons = operators_of_same_step(model.to(device).train(), tokens, **options)
    assert called >= operators
    assert not reasons


def test_flux_with_two_weighted_adapters(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    sizes |= {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    for name in ("style", "subject"):
        model.add_adapter(lora(["to_q", "to_k", "to_v", "to_out.0", "proj_mlp"]), name)
    model.set_adapters(["style", "subject"], [0.3, 0.8])
    inputs = [
        torch.randn(s, device=device) for s in [(2, 6, 4), (2, 3, 8), (2, 8), 2, (6, 3), (3, 3)]
    ]
    for options in ({}, {"joint_attention_kwargs": {"scale": 0.5}}):
        called, reasons = operators_of_same_step(model.to(device).eval(), *inputs, **options)
        assert called >= {"lora_linear", "rotary", "add_modulated_norm", "rms_norm"}
        assert not reasons


def test_unet_keeps_its_adapted_convolutions():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
    )
    model.add_adapter(lora(["to_q", "to_k", "to_v", "proj", "conv1"]))
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.randn(2, 5, 8)
    called, reasons = operators_of_same_step(model, *inputs)
    assert called == {"lora_linear", "glu", "group_norm", "mlp"}
    assert reasons == {"its lora_A or lora_B has a hook, or is no plain nn.Linear"}
    idle = compare(model, *inputs).reasons.keys() - {
        "up_blocks.0.upsamplers.0"
    }  # That needs a GPU.
    assert all("conv1" in name for name in idle)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits, dtype, autocast):
    layers = pytest.importorskip("bitsandbytes").nn

    def adapted():
        torch.manual_seed(0)
        if bits == 4:
            layer = layers.Linear4bit(64, 128, compute_dtype=torch.bfloat16, quant_type="nf4")
        else:
            layer = layers.Linear8bitLt(64, 128, has_fp16_weights=False)
        model = torch.nn.Sequential(layer).to("cpu")
        setattr(model, f"is_loaded_in_{bits}bit", True)
        peft.inject_adapter_in_model(lora(["0"]), model)
        for adapter in model[0].lora_A, model[0].lora_B:
            adapter.float()  # As `get_peft_model` does.
        return model

    patched, original, x = adapted(), adapted(), torch.randn(3, 9, 64).to(dtype).requires_grad_()
    assert type(original[0]).__module__ == "peft.tuners.lora.bnb"
    assert patch(patched).operators == {"0": "lora_linear"}
    with CalledOperators() as called:
        actual = step(patched, x, autocast=autocast)
    assert called.names == {"lora_linear"}
    for got, want in zip(actual, step(original, x, autocast=autocast), strict=True):
        assert got.dtype == want.dtype
        assert (got - want).norm() <= 0.02 * want.norm()
