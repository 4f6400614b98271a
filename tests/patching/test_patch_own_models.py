"""Language models that their users wrote, which say nothing of their heads."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import CalledOperators
from torch import nn
from torch.testing import assert_close

from fused_ops import patch

WORDS = 11


class Gpt(nn.Module):
    def __init__(self, outputs=WORDS):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, 8), nn.Embedding(5, 8)
        self.norm, self.output = nn.LayerNorm(8), nn.Linear(8, outputs, bias=False)

    def forward(self, idx, targets=None):
        x = self.norm(self.words(idx) + self.positions(torch.arange(idx.size(1))))
        if targets is not None:
            logits = self.output(x)
            loss = F.cross_entropy(
                logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1
            )
        else:
            logits, loss = self.output(x[:, [-1], :]), None
        return logits, loss


class Reshaping(Gpt):
    def forward(self, idx, y=None):
        logits = self.output(self.words(idx))
        if y is None:
            loss = None
        else:
            batch, time, classes = logits.shape
            logits = logits.view(batch * time, classes)
            y = y.view(batch * time)
            loss = F.cross_entropy(logits, y)
        return logits, loss


class Tied(Gpt):
    def forward(self, idx, targets):
        logits = F.linear(self.norm(self.words(idx)), self.words.weight)
        return logits, F.cross_entropy(logits.flatten(0, 1), target=targets.flatten())


def step(model):
    tokens = torch.arange(10).view(2, 5)
    with CalledOperators() as called:
        logits, loss = model(tokens, tokens.flip(1))
    grads = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return logits, [loss, *grads], called.names


def assert_fused(original, **options):
    logits, expected, _ = step(original)
    for keep_logits, operator in [(True, "cross_entropy"), (False, "linear_cross_entropy")]:
        report = patch(
            model := copy.deepcopy(original), only="loss", keep_logits=keep_logits, **options
        )
        assert ([*report.operators.values()], report.refusals) == ([operator], [])
        for form in (model, pickle.loads(pickle.dumps(model))):
            *actual, operators = step(form)
            assert_close(actual, [logits if keep_logits else None, expected])
            assert operators == {operator}


@pytest.mark.parametrize("cls", [Gpt, Reshaping, Tied])
def test_head_is_found_by_its_size(cls):
    assert_fused(cls())


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt = Gpt(outputs=16)

    def forward(self, *args):
        return self.gpt(*args)


def test_padded_head_must_be_named():
    assert_fused(Gpt(outputs=16), head="output")
    assert_fused(Wrapper(), head="gpt.output")
    with pytest.warns(UserWarning, match="Name the output layer with head="):
        report = patch(Gpt(outputs=16), keep_logits=False)
    assert [each.kind for each in report.refusals] == ["loss"]


@pytest.mark.parametrize("head", ["lm_head", "", 3])
def test_unknown_head(head):
    with pytest.raises(ValueError, match="head must name a module inside the model, but got"):
        patch(model := Gpt(), head=head)
    assert type(model) is Gpt
