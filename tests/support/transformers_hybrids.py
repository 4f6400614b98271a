"""Trains and generates with each of transformers' families that have a causal convolution.

Run it for the counts. Without a GPU, a recorder stands in for CUDA's graphs.
"""

import contextlib
import copy
import importlib
import itertools
import re
import warnings
from collections import defaultdict

import torch
import torch.nn.functional as F
import transformers
from recorded_graphs import graphs_on, outcomes
from transformers_generation import generate
from transformers_losses import CLASSES, assert_as_unpatched, build, shrunk, step

import fused_ops


def families():
    for name in sorted(set(CLASSES["causal"].values())):
        with contextlib.suppress(Exception):  # It needs a library that is not installed.
            home = importlib.import_module(getattr(transformers, name).__module__)
            if hasattr(home, "causal_conv1d_fn"):
                yield name


def configs(cls):
    """Small ones with each kind of layer. A shortened list of layers would have only one."""
    usual = cls.config_class().to_dict()
    kinds = [*dict.fromkeys(usual.get("layer_types") or usual.get("layers_block_type") or ())]
    mixed = {"attn_layer_period": 2, "attn_layer_offset": 1, "attn_layer_indices": [1]}
    mixed |= {"full_attn_idxs": [1], "num_mem_blocks": 1, "hybrid_layer_ids": [1, 3]}
    wider = {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16}
    heads = {"mamba_n_heads": 8, "num_heads": 8}
    local = {
        name: 16 if "dim" in name else 4 for name in usual if re.match("swa_.*(heads|dim)", name)
    }
    pairs = (["linear_attention", "full_attention"], ["conv", "full_attention"])
    for pair, change in itertools.product(
        [kinds] * (len(kinds) > 1) + [*pairs, None], (wider, heads)
    ):
        settings = shrunk(usual, 4) | {
            k: v for k, v in (mixed | change | local).items() if k in usual
        }
        settings |= {
            n: pair and (4 * pair)[:4] for n in ("layer_types", "layers_block_type") if n in usual
        }
        with contextlib.suppress(Exception):  # These sizes do not go together.
            yield cls.config_class.from_dict(copy.deepcopy(settings))


def with_dropout(model):
    """A copy with a dropout before each linear layer, as adapters have it.

    A mask is drawn in the order of memory, so it shows a changed layout.
    """
    for layer in (model := copy.deepcopy(model)).modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, args: F.dropout(*args))
    return model


def outcome_of(name, device):
    """Asserts that the loss, the gradients and the tokens stay the same."""
    if not (built := build(name, configs) or build(name)):
        return "not built"
    plain, expected = built
    fused_ops.patch(model := with_dropout(plain))
    assert_as_unpatched(name, model, step(with_dropout(plain)))
    report = fused_ops.patch(model := copy.deepcopy(plain), graphs=True)
    ran = assert_as_unpatched(name, model, expected)[1]
    found = sorted(ran & {"causal_conv1d", "gated_delta_rule", "gated_rms_norm"})
    found += sorted(
        {r.reason.split(" (")[0] for r in report.refusals if r.kind == "linear_attention"}
    )
    try:
        wanted = generate(plain.to(device).eval())
    except Exception:  # These sizes do not suit its generation.
        return ", ".join([*found, "does not generate"])
    for got, want in zip(generate(model.to(device).eval()), wanted, strict=True):
        assert got.sequences.equal(want.sequences), name
        logits = (torch.stack(each.logits) for each in (got, want))
        torch.testing.assert_close(*logits, rtol=2e-3, atol=2e-3, equal_nan=True, msg=name)
    steps = outcomes(model)
    graphs = "replayed" if steps.get("replayed", 0) >= 10 else max(steps, key=steps.get, default="")
    return ", ".join([*found, graphs])


def sweep(device, part=slice(None)):
    found = defaultdict(list)
    with graphs_on(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in [*families()][part]:
            found[outcome_of(name, device)].append(name)
    return dict(found)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for outcome, names in sweep("cuda" if torch.cuda.is_available() else "cpu").items():
        print(f"{len(names)} {outcome}: {', '.join(names)}")
