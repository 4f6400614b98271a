"""Trains adapters on every causal model of transformers that builds. Run it for the counts."""

import contextlib
import copy
import warnings

import peft
import torch
import transformers
from transformers_losses import CLASSES, assert_as_unpatched, build, step

import fused_ops


def adapted(name):
    """A model with adapters on all its linear layers, and its step. Else None.

    It is in float64 if it can be, since random adapters make some models magnify each rounding.
    """
    options = {"lora_dropout": 0.1, "init_lora_weights": False, "lora_alpha": 2}
    built = build(name)
    for dtype in (torch.float64, torch.float32) if built else ():
        with contextlib.suppress(Exception):  # peft does not take every model.
            config = peft.LoraConfig(r=4, target_modules="all-linear", **options)
            model = peft.inject_adapter_in_model(config, copy.deepcopy(built[0])).to(dtype).train()
            if (expected := step(model))[1].isfinite().all():
                return model, expected
    return None


def sweep(every=1):
    """Asserts that no model changes. Returns those whose adapters ran fused, and the others."""
    fused, others = [], []
    for name in sorted(set(CLASSES["causal"].values()))[::every]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if found := adapted(name):
                fused_ops.patch(found[0], keep_logits=False)
                operators = assert_as_unpatched(name, *found)[1]
                (fused if "lora_linear" in operators else others).append(name)
    return fused, others


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    fused, others = sweep()
    print(f"transformers {transformers.__version__}: fused the adapters of {len(fused)} models")
    print(f"Not of {len(others)}: {', '.join(others)}")
