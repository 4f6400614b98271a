"""Fine-tune SmolLM2 with transformers' Trainer, unpatched and without logits, and compare.

pip install transformers accelerate peft
python examples/fine_tune.py [--lora] [--steps 8] [--bfloat16] [--text FILE]
"""

import argparse
import copy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import fused_ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, HELD_OUT = 64, 8
# transformers has renamed this argument. Its last release for Python 3.10 has only the old name.
HAS_NEW_NAME = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if HAS_NEW_NAME else "gradient_checkpointing"
# Prints the loss on the held-out passages. transformers also loads an adapter with its base model.
WITHOUT_FUSED_OPS = """
import sys
sys.modules["fused_ops"] = None
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
print(model(**torch.load(sys.argv[2])).loss.item())
"""


def examples(passages: Tensor) -> list[dict[str, Tensor]]:
    """Prompts of several lengths are left out of the loss, so micro-batches differ in weight."""
    counted = torch.arange(passages.shape[1]) >= torch.arange(len(passages))[:, None] % 7 * 4
    labels = passages.where(counted, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(passages, labels, strict=True)]


def fine_tune(
    model: Any, passages: Tensor, steps: int, folder: Path, bf16: bool
) -> tuple[Tensor, Tensor]:
    """Saves the model, and gives the curves of the training loss and the held-out loss."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=5e-4 if hasattr(model, "peft_config") else 5e-5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        bf16=bf16,
        use_cpu=not torch.cuda.is_available(),
        eval_strategy="steps",
        eval_steps=max(steps // 2, 1),
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=False,
        **{CHECKPOINTING: True},
    )
    data = examples(passages)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT]
    )
    trainer.train()
    trainer.save_model()
    history = trainer.state.log_history
    training, held_out = ([e[key] for e in history if key in e] for key in ("loss", "eval_loss"))
    return torch.tensor(training), torch.tensor(held_out)


def saved_models_loss(passages: Tensor, folder: Path) -> Tensor:
    torch.save(transformers.default_data_collator(examples(passages)[:HELD_OUT]), folder / "batch")
    command = [sys.executable, "-c", WITHOUT_FUSED_OPS, folder, folder / "batch"]
    return torch.tensor([float(subprocess.check_output(command, text=True))])


def compare(original: Any, passages: Tensor, steps: int, bf16: bool) -> bool:
    patched = copy.deepcopy(original)
    print(fused_ops.patch(patched, keep_logits=False))  # The one line.
    # In bfloat16, peft adds a young adapter's small term to a base result that is already rounded,
    # and loses much of it. Its curve then strays by some percent, so float32 is the reference.
    reference_is_bf16 = bf16 and not hasattr(original, "peft_config")
    outcomes = []
    runs = ("Patched", patched, bf16), ("Unpatched", original.float(), reference_is_bf16)
    for title, model, is_bf16 in runs:
        print(f"{title}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            curves = fine_tune(model, passages, steps, Path(folder), is_bf16)
            outcomes.append([*curves, saved_models_loss(passages, Path(folder))])

    agrees = True
    names = "Training loss", "Held-out loss", "The same when loaded without fused_ops, in float32"
    reference = "unpatched" if reference_is_bf16 else "unpatched float32"
    for name, got, want in zip(names, *outcomes, strict=True):
        gap = (got / want - 1).abs().max().item()
        shown = " to ".join(dict.fromkeys(f"{loss:.3f}" for loss in got[[0, -1]]))
        print(f"{name}: {shown}, within {gap:.2%} of {reference}")
        agrees &= gap < 0.01
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lora", action="store_true", help="train only adapters")
    parser.add_argument(
        "--bfloat16",
        action=argparse.BooleanOptionalAction,
        default=torch.cuda.is_available(),
        help="the default on a GPU; most CPUs are very slow at it",
    )
    licence = Path(__file__).parents[1] / "LICENSE"
    parser.add_argument("--text", type=Path, default=licence, help="to learn from")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is no file")

    text = " ".join(arguments.text.read_text().split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    if len(tokens) < LENGTH * (HELD_OUT + 4):
        parser.error(f"--text needs {LENGTH * (HELD_OUT + 4)} tokens, but has {len(tokens)}")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if arguments.lora:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model.bfloat16() if arguments.bfloat16 else model, config)
    passages = tokens.unfold(0, LENGTH, LENGTH)
    return 0 if compare(model, passages, arguments.steps, arguments.bfloat16) else 1


if __name__ == "__main__":
    sys.exit(main())
