"""Whole models, built from their published sizes with random weights. On the CPU they are tiny."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Model:
    module: nn.Module
    inputs: list[Tensor]
    call: Callable[..., Tensor]
    """(module, *inputs) to its last hidden state."""
    liger_patch: Callable[[nn.Module], None] | None = None


def _tokens(full: bool, rows: int, length: int) -> Tensor:
    return torch.randint(1000, (rows, length) if full else (2, 16))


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


def gemma(full: bool) -> Model:
    """Four layers of Gemma 2B, with a small vocabulary."""
    from transformers import GemmaConfig, GemmaModel

    config = GemmaConfig(
        vocab_size=1024,
        hidden_size=2048 if full else 64,
        intermediate_size=16384 if full else 256,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=1,
        head_dim=256 if full else 8,
        use_cache=False,
    )
    return Model(
        GemmaModel(config),
        [_tokens(full, 4, 1024)],
        lambda module, x: module(x).last_hidden_state,
        _liger_gemma,
    )


def _liger_gemma(module: nn.Module) -> None:
    """Patches the MLPs alone. Liger also replaces their class in transformers, which is undone."""
    from liger_kernel.transformers import apply_liger_kernel_to_gemma

    with mock.patch("transformers.models.gemma.modeling_gemma.GemmaMLP"):
        apply_liger_kernel_to_gemma(
            rope=False, fused_linear_cross_entropy=False, rms_norm=False, model=module
        )


MODELS = [stable_diffusion, modernbert, flan_t5, gemma]
