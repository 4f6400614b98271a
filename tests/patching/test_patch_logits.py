"""Other code only ever gets the real logits, so whatever it does with them has its usual effect."""

import copy
import dataclasses
import io
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, needs_torchscript
from language_models import ALONE, CLASSES, FUSED, Model, flat_loss, step
from torch import nn
from torch.testing import assert_close

from fused_ops import patch

pytestmark = pytest.mark.parametrize("keep_logits", [True, False])


def assert_unchanged(model, keep_logits, **tolerances):
    """Returns the operators that ran. The logits may be dropped, if that was asked."""
    expected = step(model)[0]
    patch(model, keep_logits=keep_logits)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*builds its logits")
        actual, operators = step(model)
    assert_close(actual, expected | ({"logits": None} if operators == FUSED else {}), **tolerances)
    assert not (keep_logits and operators == FUSED)
    return operators


@pytest.mark.slow
@pytest.mark.parametrize("helper", [lambda z: 5 * torch.tanh(z / 5), lambda z: z.roll(1, -1)])
def test_compiled_helper(keep_logits, helper):
    compiled = torch.compile(helper, fullgraph=True, backend="aot_eager")
    assert assert_unchanged(Model(lambda model, z: compiled(z)), keep_logits) == ALONE


def z_loss(logits: torch.Tensor) -> torch.Tensor:
    return logits.logsumexp(-1).square().mean()


@needs_torchscript
def test_scripted_penalty(keep_logits):
    penalty = torch.jit.script(z_loss)
    model = Model(criterion=lambda z, t: penalty(z.float()) + flat_loss(z.float(), t))
    assert assert_unchanged(model.bfloat16(), keep_logits, rtol=0.03, atol=0.05) == ALONE


def test_first_use_where_autograd_is_off(keep_logits):
    def criterion(logits, labels):
        with torch.inference_mode():
            logits.argmax(-1)
        return flat_loss(logits, labels)

    assert assert_unchanged(Model(criterion=criterion), keep_logits) != FUSED


@pytest.mark.parametrize("patch_first", [False, True])
def test_replaced_cross_entropy(keep_logits, patch_first, monkeypatch):
    model, stock = Model(), F.cross_entropy
    expected = 3 * step(model)[0]["loss"]
    if patch_first:
        patch(model, keep_logits=keep_logits)
    monkeypatch.setattr(F, "cross_entropy", lambda logits, labels: 3 * stock(logits, labels))
    if not patch_first:
        patch(model, keep_logits=keep_logits)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*builds its logits")
        assert_close(step(model)[0]["loss"], expected)


def test_hook_after_the_loss(keep_logits):
    class Clipping(Model):
        def forward(self, tokens, labels):
            logits = self.head(self.embedding(tokens))
            loss = flat_loss(logits, labels)
            logits.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
            return {"loss": loss, "logits": logits}

    assert assert_unchanged(Clipping(), keep_logits) == ALONE


def test_summand_that_changes_before_the_loss(keep_logits):
    def with_prior(model, logits):
        prior = torch.arange(float(CLASSES))
        logits = logits + prior
        prior.mul_(0.5)
        return logits

    assert assert_unchanged(Model(with_prior), keep_logits) == ALONE


def test_summand_in_a_wider_dtype(keep_logits):
    model = Model(lambda model, z: z.float() + model.large).bfloat16()
    model.large = 1000 + torch.arange(float(CLASSES))
    assert assert_unchanged(model, keep_logits) == ALONE


def test_slice_of_the_classes(keep_logits):
    model = Model(lambda model, z: (z + model.offset)[..., 2:] * 3)
    assert assert_unchanged(model, keep_logits) == (ALONE if keep_logits else FUSED)


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


def test_plain_dataclass(keep_logits):
    class Recording(Model):
        def forward(self, tokens, labels):
            logits = self.head(self.embedding(tokens))
            return Output(flat_loss(logits, labels), logits)

    model, tokens = Recording(), torch.arange(6).view(2, 3)
    expected = model(tokens, tokens)
    patch(model, keep_logits=keep_logits)
    assert_close(
        vars(model(tokens, tokens)), vars(expected) | ({} if keep_logits else {"logits": None})
    )


def test_memory_of_the_logits_can_be_used(keep_logits):
    def storing(model, logits):
        model.buffer.data = logits
        model.array = logits.detach().numpy().copy()
        return logits

    model = Model(storing)
    model.buffer = torch.zeros(())
    expected = step(model)[0]["logits"].detach()
    model.buffer = torch.zeros(())
    assert_unchanged(model, keep_logits)
    assert_same([model.buffer, torch.from_numpy(model.array)], [expected] * 2)


class OverwritingLoss(torch.autograd.Function):
    """It turns the logits into their gradient, as vocabulary-parallel losses do."""

    @staticmethod
    def forward(ctx, logits, labels):
        loss = flat_loss(logits, labels, reduction="sum")
        ctx.save_for_backward(logits.copy_(logits.softmax(-1) - F.one_hot(labels, CLASSES)))
        return loss

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


def test_function_that_overwrites_the_logits(keep_logits):
    assert not assert_unchanged(Model(criterion=OverwritingLoss.apply), keep_logits)


def test_head_is_copied_and_saved_during_a_call(keep_logits):
    def duplicate(*_):
        file = io.BytesIO()
        thread = threading.Thread(target=torch.save, args=(model.head, file))
        thread.start()
        thread.join()
        file.seek(0)
        copies.extend([copy.deepcopy(model.head), torch.load(file, weights_only=False)])

    model, copies, x = Model(), [], torch.randn(8)
    model.embedding.register_forward_hook(duplicate)
    assert assert_unchanged(model, keep_logits) == (ALONE if keep_logits else FUSED)
    assert_same([each(x) for each in copies], [model.head(x)] * 4)


class PassesOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Model()

    def forward(self, tokens, labels):
        outputs = self.inner(tokens, labels)
        return outputs


class Reads(PassesOn):
    def forward(self, tokens, labels):
        outputs = self.inner(tokens, labels)
        return {"loss": outputs["loss"], "logits": outputs["logits"][:, -1]}


def test_outer_model(keep_logits):
    assert assert_unchanged(PassesOn(), keep_logits) == (ALONE if keep_logits else FUSED)
    assert assert_unchanged(Reads(), keep_logits) == ALONE
    reasons = {} if keep_logits else {"inner": "Reads may read its result, so it keeps its logits"}
    assert patch(Reads(), keep_logits=keep_logits).skipped == reasons


def test_new_model_of_the_same_class_is_unpatched(keep_logits):
    patch(model := Model(), keep_logits=keep_logits)
    outputs, operators = step(type(model)())
    assert outputs["logits"].shape == (3, 5, CLASSES)
    assert not operators
