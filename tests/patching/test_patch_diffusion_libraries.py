"""patch() on diffusers' models and pipelines, and on pretrained encoders."""

import copy

import pytest
import torch
from helpers import CalledOperators
from torch.testing import assert_close
from vision_models import outcome

from fused_ops import patch

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        sample_size=8,
    )
    return model, [torch.randn(2, 4, 8, 8), torch.tensor([500, 20]), torch.randn(2, 5, 8)]


def vae():
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    model = diffusers.AutoencoderKL(block_out_channels=(32, 64), sample_size=16, **blocks)
    return model, [torch.randn(1, 3, 32, 32)]


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 8, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(num_layers=1, **sizes)
    return model, [torch.randn(2, 16, 2, 4, 4), torch.tensor([500, 20]), torch.randn(2, 5, 8)]


MODULATED = {"modulated_norm", "rms_norm", "rotary"}
MODELS = {
    "unet": (unet, {"group_norm"}),
    "vae": (vae, {"group_norm"}),
    "wan": (wan, MODULATED),
}


def add_adapters(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    layers = (n for n, m in model.named_modules() if type(m) in (torch.nn.Linear, torch.nn.Conv2d))
    config = peft.LoraConfig(r=2, target_modules=[*layers], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def cast_layerwise(model):
    model.enable_layerwise_casting(torch.bfloat16, torch.float32)


def offload(model):
    accelerate = pytest.importorskip("accelerate")
    accelerate.cpu_offload(model, next(model.parameters()).device)


def tile_or_set_a_processor(model):
    if hasattr(model, "enable_tiling"):
        model.enable_tiling()
    for module in model.modules():
        if hasattr(module, "processor"):
            module.set_processor(type(module.processor)())


@torch.no_grad()
@pytest.mark.parametrize("change", [add_adapters, cast_layerwise, offload, tile_or_set_a_processor])
@pytest.mark.parametrize("name", MODELS)
def test_change_after_patching(device, name, change):
    build, operators = MODELS[name]
    plain, inputs = build()
    patch(model := copy.deepcopy(plain.to(device).eval()))
    change(model), change(plain)
    inputs = [each.to(device) for each in inputs]
    with CalledOperators() as called, torch.backends.cudnn.flags(True, allow_tf32=False):
        assert_close(model(*inputs).sample, plain(*inputs).sample, rtol=1e-3, atol=1e-3)
    assert change is offload or called.names >= operators  # Offloading wraps the norms too.


@pytest.mark.parametrize("name", MODELS)
def test_16_bits_are_no_further_from_float64(device, name):
    build, operators = MODELS[name]
    exact, inputs = build()
    plain = copy.deepcopy(exact.to(device, torch.bfloat16))
    patch(model := copy.deepcopy(plain))

    def run(model, dtype):
        given = [x.to(device) for x in inputs]
        given = [x.bfloat16().to(dtype) if x.is_floating_point() else x for x in given]
        return outcome(model, lambda module: module(*given).sample.float())

    with CalledOperators() as called:
        actual = run(model, torch.bfloat16)
    assert called.names >= operators - {"rms_norm"}
    others = run(plain, torch.bfloat16), run(exact.double(), torch.float64)
    for ours, theirs, wanted in zip(actual, *others, strict=True):
        assert (ours - wanted).norm() <= 1.15 * (theirs - wanted).norm()


def test_text_to_image_pipeline(device):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.CLIPTextConfig(
        num_hidden_layers=1, bos_token_id=0, eos_token_id=1, **sizes
    )
    encoder, tokens = transformers.CLIPTextModel(config).eval(), torch.randint(64, (1, 5))
    parts = vae()[0].eval(), encoder, None, unet()[0].eval(), diffusers.DDIMScheduler()
    pipeline = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipeline.to(device)

    def picture():
        torch.manual_seed(1)
        text = encoder(tokens.to(device)).last_hidden_state
        prompts = {"prompt_embeds": text, "negative_prompt_embeds": 0 * text}
        return torch.from_numpy(pipeline(**prompts, num_inference_steps=4, output_type="np").images)

    with torch.backends.cudnn.flags(True, allow_tf32=False):
        expected = picture()
        patch(pipeline)
        with CalledOperators() as called:
            assert_close(picture(), expected, rtol=0, atol=0.5 / 255)
    assert called.names >= {"group_norm", "linear_glu", "mlp", "add_layer_norm"}
