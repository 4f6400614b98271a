"""patch() on whole libraries. Each sweep also asserts that no result changes.

The slowest take a sample here. Run their files in tests/support/ for all models.
"""

import pytest

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def test_every_gated_block_and_experts_class_of_transformers():
    from transformers_blocks import candidates, experts_classes, sweep

    operators, skipped, unbuilt = sweep("gate", candidates())
    built = operators.total() + sum(map(len, skipped.values()))
    assert operators.total() >= 0.9 * built
    assert built > 9 * len(unbuilt)

    classes = list(experts_classes())
    assert len(classes) > 50
    assert sweep("experts", classes)[0]["gated_experts"] >= 0.85 * len(classes)


def test_every_norm_and_rotary_function_of_transformers():
    from transformers_rows import sweep_norms, sweep_rotary

    for found, share in ((sweep_norms(), 0.9), (sweep_rotary(), 0.85)):
        assert len(found["patched"]) >= share * sum(map(len, found.values()))


@pytest.mark.parametrize("kind", ["causal", "masked", "seq2seq"])
def test_every_language_model_of_transformers(kind):
    from transformers_losses import sweep

    fused, others, unbuilt = sweep(kind, every=3)
    built = len(fused) + sum(map(len, others.values()))
    assert len(fused) >= 0.8 * built
    assert built > len(unbuilt)


def test_language_models_with_adapters():
    pytest.importorskip("peft")
    from transformers_adapters import sweep

    fused, others = sweep(every=12)
    assert len(fused) > 4 * len(others)


def test_language_models_generate_the_same_with_graphs(device):
    from transformers_generation import sweep

    found = sweep(device, slice(None, None, 1 if device == "cuda" else 16))
    found.pop("another cache", None)
    assert len(found["replayed"]) >= 0.8 * sum(map(len, found.values()))


@pytest.mark.parametrize(
    ("library", "every"), [("transformers", 120), ("diffusers", 14), ("timm", 10)]
)
def test_no_model_makes_patch_raise(library, every):
    from every_model import sweep

    pytest.importorskip(library)
    reports = sweep(library, every).values()
    assert sum(map(bool, reports)) > 0.7 * len(reports)


@pytest.mark.parametrize(
    ("library", "pattern"),
    [("diffusers", "(AutoencoderKL|DiTTransformer2DModel)$"), ("timm", "deit3|edgenext|pvt_v2")],
)
def test_vision_models_give_the_same(library, pattern):
    from vision_models import sweep

    pytest.importorskip(library)
    assert sweep(library, pattern).keys() == {"fused"}


def test_hybrid_families(device):
    from transformers_hybrids import sweep

    found = sweep(device, slice(None, None, 1 if device == "cuda" else 4))
    found.pop("not built", None)
    assert found
    assert all("causal_conv1d" in outcome for outcome in found)
