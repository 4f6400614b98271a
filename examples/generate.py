"""Stream a pretrained model's answer, before and after `patch(model, graphs=True)`.

pip install transformers
python examples/generate.py [--tokens 128] [question]
"""

import argparse
import time
from typing import Any

import torch
import transformers

import fused_ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokens_a_second(model: Any, tokenizer: Any, prompt: Any, most: int) -> float:
    """Prints the answer as it comes. A short call before it sets up the GPU's libraries."""
    model.generate(**prompt, max_new_tokens=4, do_sample=False)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=most, do_sample=False, streamer=streamer)
    return (tokens.shape[1] - prompt["input_ids"].shape[1]) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": arguments.question}]
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    prompt = tokenizer.apply_chat_template(chat, **options).to(device)

    before = tokens_a_second(model, tokenizer, prompt, arguments.tokens)
    fused_ops.patch(model, graphs=True)  # The one line.
    after = tokens_a_second(model, tokenizer, prompt, arguments.tokens)
    print(f"Tokens a second on {device}: {before:.1f} before, {after:.1f} after")


if __name__ == "__main__":
    main()
