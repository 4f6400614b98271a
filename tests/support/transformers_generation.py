"""Generates with every causal model of transformers that builds, with graphs and without.

Run it for the counts. Without a GPU, a recorder stands in for CUDA's graphs.
"""

import contextlib
import copy
import re
import warnings
from collections import defaultdict

import torch
import transformers
from recorded_graphs import graphs_on, outcomes
from transformers_losses import CLASSES, build

import fused_ops


def generate(model):
    """Two padded prompts of different lengths. Gives the outputs of each call."""
    torch.manual_seed(0)
    found = []
    for length in (5, 9):
        tokens = torch.randint(4, 90, (2, length)).to(model.device)
        mask = torch.ones_like(tokens)
        mask[0, :2] = 0
        options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        lengths = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
        found.append(model.generate(tokens, attention_mask=mask, **options, **lengths))
    return found


def has_ordinary_cache(output):
    cache, library = output.get("past_key_values"), transformers.cache_utils
    if type(cache) is not library.DynamicCache:
        return False
    if not all(re.match("Dynamic(Sl|La)|LinearAtt|Dummy", type(x).__name__) for x in cache.layers):
        return False
    # `generate` also hands a cache to models that have none, and they leave it empty.
    return any(getattr(layer, "keys", None) is not None for layer in cache.layers)


def outcome_of(name, device):
    """Asserts that the tokens stay the same. None if the model does not generate."""
    if not (built := build(name)):
        return None
    plain, expected = built[0].to(device).eval(), None
    fused_ops.patch(plain)
    with contextlib.suppress(Exception):  # These sizes do not suit its generation.
        expected = generate(plain)
    if not expected:
        return None
    fused_ops.patch(model := copy.deepcopy(plain), graphs=True)
    for got, want in zip(generate(model), expected, strict=True):
        assert got.sequences.equal(want.sequences), name
        logits = (torch.stack(each.logits) for each in (got, want))
        torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3, equal_nan=True, msg=name)
    if not has_ordinary_cache(expected[0]):
        return "another cache"
    found = outcomes(model)
    return "replayed" if found.get("replayed", 0) >= 10 else max(found, key=found.get, default="")


def sweep(device, part=slice(None)):
    found = defaultdict(list)
    with graphs_on(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in sorted(set(CLASSES["causal"].values()))[part]:
            if (outcome := outcome_of(name, device)) is not None:
                found[outcome].append(name)
    return dict(found)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for outcome, names in sweep("cuda" if torch.cuda.is_available() else "cpu").items():
        print(f"{len(names)} {outcome}: {', '.join(names)}")
