"""Run ModernBERT on real text with its MLPs calling geglu, and compare it with the original.

    pip install transformers
    python examples/modernbert.py [--save-layer layer.pt]

The file from --save-layer holds one MLP's weights and real input, for modernbert_layer.py.
"""

import argparse
import sys
from pathlib import Path

import torch
from modernbert_layer import FusedMLP
from transformers import AutoModelForMaskedLM, AutoTokenizer

MODEL = "answerdotai/ModernBERT-base"
SAVED_LAYER = 11
TEXTS = [
    "The capital of France is [MASK].",
    "Water boils at one hundred degrees [MASK] at sea level, and at less than that on a mountain.",
    "She opened the [MASK] and began to read the first chapter aloud to the children.",
    "A graphics card spends most of an elementwise kernel waiting for [MASK], not computing.",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save-layer", type=Path, metavar="FILE")
    path = parser.parse_args().save_layer
    if path and path.exists():
        parser.error(f"{path} exists already")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForMaskedLM.from_pretrained(MODEL, dtype=torch.float32).to(device).eval()
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)

    mlp, seen = model.model.layers[SAVED_LAYER].mlp, []
    mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.no_grad():
        original = model(**batch).logits
        for layer in model.model.layers:
            layer.mlp = FusedMLP(layer.mlp.Wi, layer.mlp.Wo)
        fused = model(**batch).logits

    words = fused[batch.input_ids == tokenizer.mask_token_id].argmax(-1)
    for text, word in zip(TEXTS, words, strict=True):
        print(text.replace("[MASK]", f"[{tokenizer.decode(word).strip()}]"))
    difference = (fused - original).abs().max().item()
    print(f"Largest change in a float32 logit, on the {device}: {difference:.1e}")
    if path:
        torch.save({"weights": mlp.state_dict(), "input": seen[0]}, path)
    return 0 if difference <= 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
