"""Random blocks give the same, patched and unpatched.

For a long run: FUSED_OPS_TEST_BLOCKS=50000 pytest tests/patching/test_patch_differential.py
"""

import os
from collections import Counter

import pytest
import torch
from helpers import CalledOperators
from hypothesis import HealthCheck, Phase, assume, event, given, reject, settings
from random_blocks import trials
from random_layers import Layer
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

from fused_ops import patch

COUNT = int(os.environ.get("FUSED_OPS_TEST_BLOCKS", 400))


@settings(
    max_examples=COUNT,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
@given(trial=trials)
def test_patch_changes_nothing(device, trial):
    original, patched = trial.build(device), trial.build(device)
    try:
        assume(trial.is_valid(device))
        trial.attach(original)
        expected = trial.observe(original)
    except RuntimeError:  # Such as a write to a tensor that the backward needs.
        reject()

    if trial.attach_first:
        trial.attach(patched)
    event("patched" if patch(patched).patched else "left alone")
    if not trial.attach_first:
        trial.attach(patched)
    actual = trial.observe(patched)

    assert actual[1] == expected[1]
    (values, structure), (wanted, wanted_structure) = (
        tree_flatten(actual[0]),
        tree_flatten(expected[0]),
    )
    assert structure == wanted_structure
    # Eager computes in float32 where a block casts a factor to it.
    tolerance = 0.02 if trial.mode == "autocast" else 1e-5 if "float()" in trial.forward else 1e-9
    for got, want in zip(values, wanted, strict=True):
        scale = 1 + want.abs().max().item() if torch.is_tensor(want) else 1
        assert_close(got, want, rtol=0, atol=tolerance * scale)


def operators_in_same_layer(layer, device):
    """None if the unpatched layer fails, as after a write to a tensor that its backward needs."""
    original, patched = layer.build(device), layer.build(device)
    layer.attach(original)
    try:
        expected = layer.observe(original)
    except (RuntimeError, ValueError):
        return None

    steps = [lambda: layer.attach(patched), lambda: patch(patched, keep_logits=layer.keep_logits)]
    report = [step() for step in steps[:: 1 if layer.attach_first else -1]]
    with CalledOperators() as called:
        values, facts, logits = layer.observe(patched)
    story = f"Seed {layer.seed}:\n{layer.forward}\n{next(filter(None, report)).sources.get('')}"
    assert facts == expected[1], story
    assert (logits is None) == (expected[2] is None or "linear_cross_entropy" in called.names), (
        story
    )
    for got, want in zip(
        [*values, logits], [*expected[0], logits if logits is None else expected[2]], strict=True
    ):
        scale = 1 if want is None else 1 + want.abs().max().item()
        # One of the norms computes in float32.
        assert_close(got, want, rtol=0, atol=1e-4 * scale, msg=lambda text: f"{text}\n{story}")
    return called.names


@pytest.mark.slow
def test_patch_changes_no_layer(device):
    results = (operators_in_same_layer(Layer(seed), device) for seed in range(COUNT))
    valid = [names for names in results if names is not None]
    assert len(valid) >= 0.7 * COUNT
    assert sum(map(bool, valid)) >= 0.8 * len(valid)
    counts = Counter(name for names in valid for name in names)
    kinds = "rms_norm add_rms_norm layer_norm rotary rotary_qk rms_rotary gated_mlp linear_glu"
    for name in [*kinds.split(), "cross_entropy", "linear_cross_entropy"]:
        assert counts[name] >= 0.01 * len(valid), name
