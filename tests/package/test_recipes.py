"""Each recipe of the manual trains as it does unpatched, with the operators that it names."""

import importlib.util

import pytest
import torch
from helpers import SUPPORT, CalledOperators, run_two_ranks
from language_models import tokenizer
from torch.testing import assert_close

from fused_ops import compare, patch

pytest.importorskip("transformers")
from recipes import BODY, UNPATCHED, batches, llama, run

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tmp_path):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    steps = {"per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
    return {"output_dir": tmp_path, "use_cpu": True, **quiet, **steps}


def operators_in_same_training(words, tolerance=1e-5, **names):
    run(words, plain := llama(), UNPATCHED, **names)
    _, operators = run(words, fused := llama(), **names)
    assert not torch.equal(fused.lm_head.weight, llama().lm_head.weight)
    assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)
    return operators, fused


def test_plain_loop():
    operators, _ = operators_in_same_training("AdamW", 1e-4, batches=batches())
    assert operators == {*BODY, "linear_cross_entropy"}


def examples():
    return [{name: each[0] for name, each in batch.items()} for batch in batches()]


def test_trainer(settings):
    pytest.importorskip("accelerate")
    names = {"examples": examples(), "settings": settings}
    operators, _ = operators_in_same_training("transformers.Trainer", 2e-3, **names)
    assert operators == {*BODY, "linear_cross_entropy"}


def test_trainer_that_computes_the_loss_itself(settings):
    pytest.importorskip("accelerate")
    settings["label_smoothing_factor"] = 0.1
    with pytest.warns(UserWarning, match="builds its logits, since .* label_smoothing_factor"):
        _, operators = run("transformers.Trainer", llama(), examples=examples(), settings=settings)
    assert operators == BODY


@pytest.mark.parametrize("trainer", ["SFTTrainer", "DPOTrainer", "GRPOTrainer"])
def test_trl(trainer, settings):
    pytest.importorskip("trl")
    from datasets import Dataset

    texts = ["w2 w3 w4 w5", "w6 w7 w8", "w9 w3 w2", "w4 w4 w7"]
    operators, model = operators_in_same_training(
        trainer,
        settings=settings | {"bf16": False},
        tokenizer=tokenizer(),
        texts=Dataset.from_dict({"text": texts}),
        prompts=Dataset.from_dict({"prompt": texts}),
        pairs=Dataset.from_dict(
            {"prompt": texts, "chosen": [" w5 w6"] * 4, "rejected": [" w9"] * 4}
        ),
        reward=lambda completions, **_: [float(each.count("1")) for each in completions],
    )
    assert operators == BODY
    result = compare(model, **batches()[0], fused_lm_head=True)
    assert set(result.operators) == BODY
    assert "a wrapper around it computes the loss" in result.reasons[""]


def test_lora():
    pytest.importorskip("peft")
    plain, _ = run("get_peft_model", llama(), UNPATCHED, batches=batches())
    fused, operators = run("get_peft_model", llama(), batches=batches())
    assert operators == BODY - {"gated_mlp"} | {"lora_linear", "lora_gate", "linear_cross_entropy"}
    assert_close(*([p.grad for p in each["model"].parameters()] for each in (fused, plain)))


def test_trl_adds_the_adapters(settings):
    """DPO also runs the model with its adapters disabled, as the reference."""
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    from datasets import Dataset

    def trained(patch):
        pairs = {"prompt": ["w2 w3", "w6 w7 w8"], "chosen": [" w5 w6"] * 2, "rejected": [" w9"] * 2}
        trainer = trl.DPOTrainer(
            llama(),
            args=trl.DPOConfig(max_steps=3, bf16=False, **settings),
            train_dataset=Dataset.from_dict(pairs),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1),
        )
        patch(trainer.model)
        with CalledOperators() as called:
            trainer.train()
        return trainer.model.state_dict(), called.names

    (actual, operators), (expected, _) = trained(patch), trained(UNPATCHED.patch)
    assert operators >= {"lora_linear", "lora_gate"}
    assert_close(actual, expected)


def test_own_preference_loss():
    _, operators = run("linear_log_probs", model := llama(), batches=batches())
    assert operators == {*BODY, "linear_log_probs"}
    tokens, plain = batches()[0]["input_ids"], llama()
    (-7 * plain(tokens, labels=tokens).loss).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize(("check", "library"), [("fsdp2", "accelerate"), ("zero3", "deepspeed")])
def test_on_two_ranks(check, library, tmp_path):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    run_two_ranks(SUPPORT / "recipes.py", tmp_path, check)
