"""Random blocks give the same, patched and unpatched.

For a long run: FUSED_OPS_TEST_BLOCKS=50000 pytest tests/patching/test_patch_differential.py
"""

import os

import torch
from hypothesis import HealthCheck, Phase, assume, event, given, reject, settings
from random_blocks import trials
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

from fused_ops import patch


@settings(
    max_examples=int(os.environ.get("FUSED_OPS_TEST_BLOCKS", 400)),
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
