"""Train SmolLM2 on preferences (DPO) with linear_log_probs and with the plain formula, and compare.

It learns to prefer a passage's real end to the same tokens in another order.

pip install transformers
python examples/preferences.py [--steps 10]
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import fused_ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, PROMPT, BATCH, BETA = 32, 16, 2, 0.1

Scorer = Callable[[Any, Tensor], Tensor]
"""Gives the log-probability of each sequence's tokens after the prompt."""


def fused_scores(model: Any, tokens: Tensor) -> Tensor:
    hidden = model.model(tokens).last_hidden_state[:, PROMPT - 1 : -1]
    log_probs, _ = fused_ops.linear_log_probs(hidden, model.lm_head.weight, tokens[:, PROMPT:])
    return log_probs.sum(-1)


def plain_scores(model: Any, tokens: Tensor) -> Tensor:
    every = model(tokens).logits[:, PROMPT - 1 : -1].float().log_softmax(-1)
    return every.gather(-1, tokens[:, PROMPT:, None]).sum((1, 2))


def train(reference: Any, scores: Scorer, passages: Tensor, steps: int) -> Tensor:
    """Gives the curve of the loss."""
    model, losses = copy.deepcopy(reference), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-6)
    for step in range(steps):
        chosen = passages.roll(-step * BATCH, 0)[:BATCH]
        rejected = torch.cat([chosen[:, :PROMPT], chosen[:, PROMPT:].flip(1)], 1)
        tokens = torch.cat([chosen, rejected])
        with torch.no_grad():
            before = scores(reference, tokens)
        of_chosen, of_rejected = (scores(model, tokens) - before).chunk(2)
        loss = -F.logsigmoid(BETA * (of_chosen - of_rejected)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"{scores.__name__}, step {step + 1} of {steps}: {losses[-1]:.4f}", flush=True)
    return torch.tensor(losses)


def compare(original: Any, passages: Tensor, steps: int) -> bool:
    patched = copy.deepcopy(original.eval())
    fused_ops.patch(patched)
    ours = train(patched, fused_scores, passages, steps)
    plain = train(original, plain_scores, passages, steps)
    gap = (ours - plain).abs().max().item()
    print(f"Loss: {ours[0]:.3f} to {ours[-1]:.3f}, within {gap:.1e} of the plain formula's")
    return gap < 0.005


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    passages = torch.tensor(tokens, device=device).unfold(0, LENGTH, LENGTH)
    return 0 if compare(model.to(device), passages, steps) else 1


if __name__ == "__main__":
    sys.exit(main())
