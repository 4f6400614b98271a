"""Whole models: the wall clock, the summed time of their kernels, and peak memory."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import models
import pytest
import torch
import torch.nn.functional as F
from conftest import Compare
from contenders import Contender, contenders
from models import Model
from results import TIE
from timing import Timer, kernel_seconds, peak_bytes, wall_timer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused_ops


@torch.no_grad()
def infer(model: Model, module: Any, *inputs: Tensor) -> None:
    if model.hidden_state:
        model.hidden_state(module, *inputs)
    else:
        module(*inputs, logits_to_keep=1, use_cache=False)


def decode(model: Model, module: Any, tokens: Tensor) -> None:
    prompt, lengths = tokens[:1, :64], {"min_new_tokens": 12, "max_new_tokens": 12}
    mask = torch.ones_like(prompt)
    module.generate(prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)


def train(model: Model, module: Any, *inputs: Tensor, autocast: bool = False) -> None:
    """Forward and backward. An optimiser would add the same to every contender."""
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        if model.hidden_state:
            loss = model.hidden_state(module, *inputs).float().square().mean()
        else:
            loss = module(*inputs, labels=inputs[0], use_cache=False).loss
    loss.backward()
    module.zero_grad()


def train_briefly(model: Model, module: Any, tokens: Tensor) -> None:
    train(model, module, tokens[:2, :512], autocast=True)


def add_lora(module: Any, in_float32: bool = True, dropout: float = 0) -> None:
    """By default, `get_peft_model` also keeps the adapters of a 16-bit model in float32."""
    import peft

    dtype = torch.float32 if in_float32 else module.dtype
    config = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout)
    for parameter in peft.inject_adapter_in_model(config, module).parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def add_lora_and_checkpoints(module: Any) -> None:
    add_lora(module, dropout=0.05)
    module.gradient_checkpointing_enable()


@dataclass(frozen=True)
class Step:
    run: Callable[..., None]
    prepare: Callable[[Any], object] = lambda module: None
    float32_weights: bool = False


STEPS = {
    "prefill": Step(infer),
    "inference": Step(infer),
    "decoding": Step(decode),
    "training": Step(train),
    "lora": Step(train, partial(add_lora, in_float32=False)),
    "lora_defaults": Step(partial(train, autocast=True), add_lora),
    "lora_short": Step(train_briefly, add_lora),
    "lora_dropout": Step(partial(train, autocast=True), add_lora_and_checkpoints),
    "checkpointing": Step(train, lambda module: module.gradient_checkpointing_enable()),
    "autocast": Step(partial(train, autocast=True), float32_weights=True),
}

# The model, the step, the target over eager, and whether torch.compile takes part.
ROWS = [
    ("llama", "prefill", 1.55, True),
    ("llama", "decoding", 1.55, False),
    ("llama", "training", 1.52, True),
    ("llama", "lora", 1.75, True),
    ("llama", "lora_defaults", 2.0, True),
    ("llama", "lora_short", 1.7, True),
    ("llama_8b", "lora_dropout", 1.6, True),
    ("llama", "checkpointing", 1.0, False),
    ("llama", "autocast", 1.0, False),
    ("qwen3", "prefill", 2.7, True),
    ("qwen3", "decoding", 1.9, False),
    ("qwen3", "training", 2.4, True),
    ("moe", "prefill", 2.1, True),
    ("moe", "decoding", 1.6, False),
    ("moe", "training", 2.0, True),
    ("qwen3_5", "prefill", 3.2, True),
    ("qwen3_5", "training", 4.5, False),
    ("modernbert", "inference", 2.3, True),
    ("modernbert", "training", 1.85, True),
    ("flan_t5", "inference", 1.35, True),
    ("flan_t5", "training", 1.35, False),
    ("bert", "inference", 1.2, True),
    ("bert", "training", 1.14, True),
    ("vit", "inference", 1.12, True),
    ("vit", "training", 1.12, True),
    ("gpt2", "prefill", 1.8, True),
    ("gpt2", "training", 2.1, True),
    ("vae", "inference", 2.5, True),
    ("wan_vae", "inference", 1.0, False),
    ("resnet", "inference", 1.0, True),
    ("stable_diffusion", "inference", 1.15, True),
    ("stable_diffusion", "training", 1.15, False),
    ("sdxl", "inference", 1.1, True),
    ("flux", "inference", 1.38, True),
    ("flux", "training", 1.22, True),
    ("wan", "inference", 1.45, True),
    ("wan", "training", 1.3, True),
    ("qwen_image", "inference", 1.35, True),
    ("qwen_image", "training", 1.32, True),
]


@pytest.mark.skipif("not config.getoption('models')", reason="needs --models")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row[0]}-{row[1]}")
def test_model(
    compare: Compare, row: tuple[str, str, float, bool], request: pytest.FixtureRequest
) -> None:
    name, step_name, target, compiles = row
    step, on_gpu, option = STEPS[step_name], torch.cuda.is_available(), request.config.getoption
    dtype = torch.bfloat16 if on_gpu and not step.float32_weights else torch.float32
    model = models.build(name, dtype)
    inputs = model.inputs
    with inputs[0].device:
        step.prepare(model.module)
    model.module.train(step.run not in (infer, decode))

    # In torch 2.11, cuDNN's attention crashes in Flux's training, also unpatched.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH] if name == "flux" else []

    def run(contender: Contender, *inputs: Tensor) -> None:
        with contender.context(), sdpa_kernel(backends) if backends else nullcontext():
            step.run(model, contender.module, *inputs)

    found = contenders(
        model.module,
        liger=on_gpu and name in ("llama", "llama_8b", "qwen3", "moe"),
        compiled=compiles and not option("eager") and (on_gpu or option("compile_cpu")),
    )
    steps = {name: partial(run, contender) for name, contender in found.items()}
    timers = {name: wall_timer(each, inputs, 1, to_the_end=True) for name, each in steps.items()}
    kernels = {name: kernel_seconds(each, inputs) for name, each in steps.items() if on_gpu}
    waits_for_host = on_gpu and kernels["ours"] < 0.9 * timers["ours"]()
    compare(
        timers,
        {"eager": target, "liger": 1.05, "compile": 1 - TIE} if on_gpu else {},
        peaks={name: peak_bytes(each, inputs) for name, each in steps.items()},
        kernels=kernels,
        effort=3 if waits_for_host else 1,  # The host's speed wanders.
    )


class _Head(nn.Module):
    """The end of a language model."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.head = nn.Linear(features, classes, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x).float(), labels)


@pytest.mark.skipif("not config.getoption('models')", reason="needs --models")
@pytest.mark.parametrize(("ignored", "target"), [(0, 1 - TIE), (0.75, 2.5)], ids=["none", "most"])
def test_ignored_rows(compare: Compare, ignored: float, target: float) -> None:
    """The patched loss beside the operator, which multiplies every row."""
    on_gpu = torch.cuda.is_available()
    rows, features, classes = (8192, 2048, 128256) if on_gpu else (64, 32, 512)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = _Head(features, classes).bfloat16()
        x = torch.randn(rows, features, dtype=torch.bfloat16, requires_grad=True)
        labels = torch.randint(classes, (rows,)).where(torch.rand(rows) >= ignored, -100)
    fused_ops.patch(model, keep_logits=False, head="head")

    def timer(loss: Callable[..., Tensor]) -> Timer:
        def step(*inputs: Tensor) -> None:
            torch.autograd.grad(loss(*inputs), [x, model.head.weight])

        return wall_timer(step, [x, labels], 1, to_the_end=True)

    def every_row(x: Tensor, labels: Tensor) -> Tensor:
        return fused_ops.linear_cross_entropy(x, model.head.weight, labels)

    timers = {"ours": timer(model), "every row": timer(every_row)}
    compare(timers, {"every row": target} if on_gpu else {})
