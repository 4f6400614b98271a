"""Patch three pretrained models, and compare logits, text and fine-tuning with the originals'.

pip install transformers peft
python examples/patch_pretrained.py [--steps 5]
"""

import argparse
import copy
import math
import sys

import peft
import torch
import transformers
from torch import Tensor, nn
from tqdm import trange

import fused_ops

MODELS = {
    "answerdotai/ModernBERT-base": transformers.AutoModelForMaskedLM,
    "google/flan-t5-small": transformers.AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
}
TEXTS = [
    "The river rose overnight, and by morning the lower fields were under water.",
    "Translate to German: the library closes at six on Saturdays.",
    "A sourdough starter needs flour, water and about a week of patience.",
    "The train to the coast was late, so we had a second coffee.",
    "Question: which planet has the shortest year? Answer:",
    "She tuned the old piano one string at a time.",
    "Most of a transformer's weights sit in its feed-forward layers.",
]
Batch = dict[str, Tensor]


def tokens(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """The logits, and the greedy text or else the top tokens."""
    with torch.no_grad():
        logits = model(**batch).logits
    if model.can_generate():
        return logits, model.generate(batch["input_ids"], max_new_tokens=20, do_sample=False)
    return logits, logits.argmax(-1)


def losses(model: nn.Module, batches: list[Batch], steps: int, lora: bool) -> Tensor:
    torch.manual_seed(0)
    model = copy.deepcopy(model)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=2e-4 if lora else 1e-5, fused=True)
    curve = []
    for step in trange(steps, desc="Fine-tuning", leave=False):
        batch = batches[step % len(batches)]
        loss = model(**batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        curve.append(loss.detach())
    return torch.stack(curve)


def bfloat16_error(model: nn.Module, batches: list[Batch], exact: list[Tensor]) -> float:
    """Of the logits, relative to those in float32."""
    model = copy.deepcopy(model).bfloat16()
    with torch.no_grad():
        errors = [model(**batch).logits - want for batch, want in zip(batches, exact, strict=True)]
    return math.hypot(*(error.norm() for error in errors)) / math.hypot(*(t.norm() for t in exact))


def compare(name: str, steps: int) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = []
    for text in TEXTS:
        labels = tokenizer(text, return_tensors="pt").input_ids.to(device)
        batches.append({"input_ids": labels.clone(), "labels": labels})
        if tokenizer.mask_token_id is not None:
            batches[-1]["input_ids"][:, 2::4] = tokenizer.mask_token_id
    original = MODELS[name].from_pretrained(name, dtype=torch.float32).to(device).eval()
    patched = copy.deepcopy(original)
    print(f"{name}\n{fused_ops.patch(patched)}")

    pairs = [(tokens(original, batch), tokens(patched, batch)) for batch in batches]
    change = max((a[0] - b[0]).abs().max().item() for a, b in pairs)
    same = all(torch.equal(a[1], b[1]) for a, b in pairs)
    print(f"Largest change in a logit: {change:.1e}. The tokens {'agree' if same else 'DIFFER'}.")
    exact = [a[0] for a, _ in pairs]
    before, after = (bfloat16_error(model, batches, exact) for model in (original, patched))
    print(f"In bfloat16, the logits are off by {before:.2%} unpatched and {after:.2%} patched.")
    agrees = same and change <= 1e-3 and after <= 1.1 * before
    for lora in (False, True):
        want, got = (losses(model, batches, steps, lora) for model in (original, patched))
        gap = (got - want).abs().max().item()
        kind = "LoRA" if lora else "Full"
        print(f"{kind} fine-tuning: loss {got[0]:.3f} to {got[-1]:.3f}, largest gap {gap:.1e}")
        agrees &= gap <= 1e-3 * want.max().item()
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5, help="of fine-tuning")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    results = [compare(name, steps) for name in MODELS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
