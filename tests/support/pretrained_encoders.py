"""Downloads three models, and prints how far each is from its float64 self, patched and not."""

import copy

import torch
import transformers

import fused_ops

MODELS = (
    "google/vit-base-patch16-224",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
)
TEXTS = [
    "The river rose overnight, and by morning the lower fields were under water.",
    "A sourdough starter needs flour, water and about a week of patience.",
    "The train to the coast was late, so we had a second coffee.",
    "Most of a transformer's weights sit in its feed-forward layers.",
]


def inputs_for(name):
    if "vit" in name:  # Smooth noise, which is more like a picture than white noise is.
        return [torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bicubic")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]


@torch.no_grad()
def states(model, inputs):
    given = (x.to(model.dtype) if x.is_floating_point() else x for x in inputs)
    return torch.cat([model(x).last_hidden_state.flatten().double() for x in given])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    for name in MODELS:
        original, inputs = transformers.AutoModel.from_pretrained(name).eval(), inputs_for(name)
        for dtype in (torch.float32, torch.bfloat16):
            plain = copy.deepcopy(original).to(dtype)
            exact = states(copy.deepcopy(plain).double(), inputs)
            patched = copy.deepcopy(plain)
            assert fused_ops.patch(patched).fusions
            gaps = [states(each, inputs) - exact for each in (plain, patched)]
            errors = [gap.norm() / exact.norm() for gap in gaps]
            print("{} in {}: {:.2e} unpatched, {:.2e} patched".format(name, dtype, *errors))
