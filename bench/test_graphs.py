"""`patch(model, graphs=True)`: the time for each generated token, and for a replayed call."""

import time
from functools import partial
from typing import Any

import models
import pytest
import torch
from conftest import Compare
from timing import Timer, kernel_seconds, wall_timer
from torch import Tensor

import fused_ops
from fused_ops.comparison._copies import copy_sharing_weights
from fused_ops.patching._graphs.replayer import REPLAYED, replayer_of

pytestmark = [
    pytest.mark.skipif("not config.getoption('models')", reason="needs --models"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
STEPS, QUEUED_CALLS = 64, 4

# The model, the prompts' count and length, and the targets over eager and over compile.
GENERATION = [
    ("llama", 1, 128, {"eager": 6, "compile": 1.3}),
    ("llama", 16, 1024, {"eager": 4}),
    ("qwen3", 1, 128, {"eager": 10, "compile": 1.3}),
    ("qwen3", 16, 1024, {"eager": 7}),
    ("moe", 1, 128, {"eager": 6}),
    ("moe", 16, 1024, {"eager": 3.7}),
    ("qwen3_5", 1, 128, {"eager": 6}),
]


def generate(module: Any, prompts: Tensor, steps: int = STEPS, **options: Any) -> None:
    """The prefill gives one more token."""
    lengths = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
    mask = torch.ones_like(prompts)
    module.generate(
        prompts, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths, **options
    )


def token_timer(module: Any, shape: tuple[int, int], **options: Any) -> Timer:
    """From the end of the prefill to the end of `generate`, with new prompts each time."""

    def timer() -> float:
        starts = []

        def note_start(tokens: Tensor, scores: Tensor) -> Tensor:
            if not starts:
                torch.cuda.synchronize()
                starts.append(time.perf_counter())
            return scores

        prompts = torch.randint(1, 1000, shape, device="cuda")
        generate(module, prompts, logits_processor=[note_start], **options)
        torch.cuda.synchronize()
        return (time.perf_counter() - starts[0]) / STEPS

    timer()
    return timer


def patched(module: Any, graphs: bool) -> Any:
    fused_ops.patch(copy := copy_sharing_weights(module), graphs=graphs)
    return copy


@pytest.mark.parametrize("row", GENERATION, ids=lambda row: "{}-{}x{}".format(*row))
def test_generation(
    compare: Compare, row: tuple[str, int, int, dict[str, float]], request: pytest.FixtureRequest
) -> None:
    name, count, length, targets = row
    module, shape = models.build(name, torch.bfloat16).module.eval(), (count, length)
    ours = patched(module, graphs=True)
    timers = {"ours": token_timer(ours, shape)}
    timers["eager"] = token_timer(copy_sharing_weights(module), shape)
    if "compile" in targets and not request.config.getoption("eager"):
        torch.compiler.reset()
        # With this cache, transformers compiles the decoding step and replays it as a graph.
        static = {"cache_implementation": "static"}
        timers["compile"] = token_timer(copy_sharing_weights(module), shape, **static)
    assert replayer_of(ours).outcomes[REPLAYED] > STEPS / 2

    prompts = [torch.randint(1, 1000, shape, device="cuda")]
    short, long = (kernel_seconds(partial(generate, ours, steps=n), prompts) for n in (1, 33))
    compare(timers, targets, kernels={"ours": (long - short) / 32})


@pytest.mark.parametrize("name", ["stable_diffusion", "sdxl", "modernbert", "flan_t5"])
@torch.no_grad()
def test_replayed_call(compare: Compare, name: str) -> None:
    """The ceiling is the time of its own kernels. Queued calls do not wait for each other."""
    model = models.build(name, torch.bfloat16)
    module = model.module.eval()
    ours = patched(module, graphs=True)
    found = {"ours": ours, "patched": patched(module, False), "eager": copy_sharing_weights(module)}
    calls = {key: partial(model.hidden_state, each) for key, each in found.items()}
    calls["eager"](*model.inputs)  # A process's first attention changes PyTorch's settings.
    timers = {key: wall_timer(call, model.inputs, 1, True) for key, call in calls.items()}
    timers["queued"] = wall_timer(calls["ours"], model.inputs, QUEUED_CALLS, to_the_end=True)
    assert REPLAYED in replayer_of(ours).outcomes, replayer_of(ours).outcomes
    compare(timers, {"ceiling": 1 / 1.08}, ceiling=kernel_seconds(calls["ours"], model.inputs))
