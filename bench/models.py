"""Whole models, built from their published sizes with random weights. On the CPU they are tiny."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Model:
    module: Any
    inputs: list[Tensor]
    hidden_state: Callable[..., Tensor] | None = None
    """From the module and the inputs. None for a language model, which has a loss of its own."""


def build(name: str, dtype: torch.dtype) -> Model:
    """At its full size on the GPU, if there is one."""
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = globals()[name](on_gpu)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in model.inputs]
    return Model(model.module.to(dtype), inputs, model.hidden_state)


def _tokens(full: bool, rows: int, length: int) -> Tensor:
    return torch.randint(1000, (rows, length) if full else (2, 16))


def _language_model(full: bool, kind: str, **sizes: int) -> Model:
    from transformers import AutoConfig, AutoModelForCausalLM

    tiny = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "vocab_size": 1024,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    sizes |= {} if full else {name: size for name, size in tiny.items() if name in sizes}
    config = AutoConfig.for_model(kind, max_position_embeddings=4096, **sizes)
    return Model(AutoModelForCausalLM.from_config(config), [_tokens(full, 4, 2048)])


def llama(full: bool) -> Model:
    """Llama 3.2 1B."""
    return _language_model(
        full,
        "llama",
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=64,
        vocab_size=128256,
        tie_word_embeddings=True,
    )


def llama_8b(full: bool) -> Model:
    """Eight layers of Llama 3.1 8B, on two sequences."""
    model = _language_model(
        full,
        "llama",
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=128256,
    )
    return Model(model.module, [_tokens(full, 2, 2048)])


def qwen3(full: bool) -> Model:
    """Qwen3 0.6B."""
    return _language_model(
        full,
        "qwen3",
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    )


def moe(full: bool) -> Model:
    """Four layers of Qwen3 30B-A3B, with a small vocabulary."""
    return _language_model(
        full,
        "qwen3_moe",
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        vocab_size=16384,
    )


def qwen3_5(full: bool) -> Model:
    """Eight layers of Qwen3.5 0.8B, six of them with linear attention, on two sequences."""
    model = _language_model(
        full,
        "qwen3_5_text",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        vocab_size=248320,
        tie_word_embeddings=True,
    )
    return Model(model.module, [_tokens(full, 2, 2048)])


def stable_diffusion(full: bool) -> Model:
    """One step of version 1.5's UNet, on eight 512 × 512 images."""
    from diffusers import UNet2DConditionModel

    widths = (320, 640, 1280, 1280) if full else (32,) * 4
    unet = UNet2DConditionModel(block_out_channels=widths, cross_attention_dim=768)
    rows, side = (8, 64) if full else (1, 16)
    inputs = [
        torch.randn(rows, 4, side, side),
        torch.full((rows,), 500),
        torch.randn(rows, 77, 768),
    ]
    return Model(unet, inputs, lambda module, *inputs: module(*inputs).sample)


def sdxl(full: bool) -> Model:
    """One step of SDXL's UNet, on two 1,024 × 1,024 images."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(320, 640, 1280) if full else (32,) * 3,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10) if full else 1,
        attention_head_dim=(5, 10, 20) if full else 2,
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )

    def noise(module: Any, x: Tensor, time: Tensor, text: Tensor, *added: Tensor) -> Tensor:
        conditions = dict(zip(("text_embeds", "time_ids"), added, strict=True))
        return module(x, time, text, added_cond_kwargs=conditions).sample

    side = 128 if full else 8
    inputs = [torch.randn(2, 4, side, side), torch.full((2,), 500), torch.randn(2, 77, 2048)]
    return Model(unet, [*inputs, torch.randn(2, 1280), torch.randn(2, 6)], noise)


def modernbert(full: bool) -> Model:
    """ModernBERT-base, whose sizes are the config's defaults."""
    from transformers import ModernBertConfig, ModernBertModel

    tiny = {"hidden_size": 96, "intermediate_size": 144, "num_hidden_layers": 2}
    encoder = ModernBertModel(ModernBertConfig(**({} if full else tiny)))
    return Model(encoder, [_tokens(full, 32, 512)], lambda module, x: module(x).last_hidden_state)


def flan_t5(full: bool) -> Model:
    """flan-T5-base."""
    from transformers import T5Config, T5Model

    width, hidden, layers, heads = (768, 2048, 12, 12) if full else (64, 128, 1, 2)
    config = T5Config(
        d_model=width,
        d_ff=hidden,
        num_layers=layers,
        num_heads=heads,
        feed_forward_proj="gated-gelu",
        use_cache=False,
    )
    return Model(
        T5Model(config),
        [_tokens(full, 16, 512), _tokens(full, 16, 128)],
        lambda module, x, y: module(x, decoder_input_ids=y).last_hidden_state,
    )


def _sample(module: Any, *inputs: Any, **named: Any) -> Tensor:
    return module(*inputs, **named).sample


def vae(full: bool) -> Model:
    """Stable Diffusion's VAE decodes one 1,024 × 1,024 image."""
    from diffusers import AutoencoderKL

    autoencoder = AutoencoderKL(
        block_out_channels=(128, 256, 512, 512) if full else (32,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )
    side = 128 if full else 8
    return Model(autoencoder, [torch.randn(1, 4, side, side)], lambda m, x: m.decode(x).sample)


def wan_vae(full: bool) -> Model:
    """Wan's VAE decodes 9 frames of 480p."""
    from diffusers import AutoencoderKLWan

    autoencoder = AutoencoderKLWan(base_dim=96 if full else 16)
    latents = torch.randn(1, 16, *((3, 60, 104) if full else (2, 4, 4)))
    return Model(autoencoder, [latents], lambda m, x: m.decode(x).sample)


def resnet(full: bool) -> Model:
    """timm's ResNet-50, on 128 images."""
    import timm

    side = 224 if full else 64
    images = torch.randn(128 if full else 1, 3, side, side)
    return Model(timm.create_model("resnet50"), [images], lambda module, x: module(x))


def flux(full: bool) -> Model:
    """Three double and six single blocks of Flux, on 4,096 + 512 tokens."""
    from diffusers import FluxTransformer2DModel

    heads, image, text = (24, 4096, 512) if full else (2, 64, 16)
    module = FluxTransformer2DModel(num_layers=3, num_single_layers=6, num_attention_heads=heads)
    places = [100 * torch.rand(count, 3) for count in (image, text)]
    inputs = [torch.randn(1, image, 64), torch.randn(1, text, 4096), torch.randn(1, 768)]
    return Model(module, [*inputs, torch.full((1,), 0.5), *places], _sample)


def wan(full: bool) -> Model:
    """Six blocks of Wan 1.3B, on 33 frames of 480p."""
    from diffusers import WanTransformer3DModel

    heads, hidden, video, text = (12, 8960, (9, 60, 104), 512) if full else (2, 512, (2, 8, 8), 16)
    module = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=hidden, num_layers=6)
    inputs = [torch.randn(1, 16, *video), torch.full((1,), 500), torch.randn(1, text, 4096)]
    return Model(module, inputs, _sample)


def qwen_image(full: bool) -> Model:
    """Six blocks of Qwen-Image, on 4,096 + 256 tokens."""
    from diffusers import QwenImageTransformer2DModel

    heads, side, text = (24, 64, 256) if full else (2, 8, 16)
    module = QwenImageTransformer2DModel(num_layers=6, num_attention_heads=heads)

    def velocity(module: Any, x: Tensor, text: Tensor, time: Tensor) -> Tensor:
        return _sample(module, x, text, timestep=time, img_shapes=[[(1, side, side)]])

    inputs = [torch.randn(1, side * side, 64), torch.randn(1, text, 3584), torch.full((1,), 0.5)]
    return Model(module, inputs, velocity)


def _last_state(module: Any, x: Tensor) -> Tensor:
    return module(x).last_hidden_state


_TINY_ENCODER = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 2}


def bert(full: bool) -> Model:
    """BERT base."""
    from transformers import BertConfig, BertModel

    config = BertConfig(**({} if full else _TINY_ENCODER))
    return Model(BertModel(config, add_pooling_layer=False), [_tokens(full, 64, 512)], _last_state)


def vit(full: bool) -> Model:
    """ViT base."""
    from transformers import ViTConfig, ViTModel

    module = ViTModel(ViTConfig(**({} if full else _TINY_ENCODER)), add_pooling_layer=False)
    return Model(module, [torch.randn(128 if full else 1, 3, 224, 224)], _last_state)


def gpt2(full: bool) -> Model:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(**({} if full else {"n_embd": 192, "n_layer": 2, "vocab_size": 1024}))
    return Model(GPT2LMHeadModel(config), [_tokens(full, 16, 1024)])
