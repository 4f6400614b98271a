"""Trains and generates with each of transformers' families that have a causal convolution.

Run it for the counts. Without a GPU, a recorder stands in for CUDA's graphs.
"""

import contextlib
import copy
import importlib
import warnings
from collections import defaultdict

import torch
import transformers
from recorded_graphs import graphs_on, outcomes
from transformers_generation import generate
from transformers_losses import CLASSES, assert_as_unpatched, build

import fused_ops


def families():
    for name in sorted(set(CLASSES["causal"].values())):
        with contextlib.suppress(Exception):  # It needs a library that is not installed.
            home = importlib.import_module(getattr(transformers, name).__module__)
            if hasattr(home, "causal_conv1d_fn"):
                yield name


def outcome_of(name, device):
    """Asserts that the loss, the gradients and the tokens stay the same."""
    if not (built := build(name)):
        return "not built"
    plain, expected = built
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
