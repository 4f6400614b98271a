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
