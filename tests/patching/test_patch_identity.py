"""A patch follows later changes to the code, and the module stays what other code takes it for."""

import functools
import gc
import traceback
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from blocks import Block, block, operators_in_same_call
from helpers import CalledOperators
from language_models import ALONE, FUSED, Model, step
from torch import nn
from torch.testing import assert_close

from fused_ops import patch, unpatch


def gated(self, x):
    return self.out(F.silu(self.a(x)) * self.b(x))


def ungated(self, x):
    return self.out(self.a(x) + self.b(x))


def duplicate(function):
    return types.FunctionType(function.__code__, function.__globals__)


@pytest.fixture
def x():
    return torch.randn(4, 8, dtype=torch.float64)


def operators_in(module, x, expected):
    with CalledOperators() as called:
        assert_close(module(x), expected)
    return called.names


def test_reloaded_forward(x):
    patch(module := block(forward := duplicate(gated)))
    assert operators_in(module, x, gated(module, x)) == {"gated_mlp"}
    forward.__code__ = ungated.__code__
    assert not operators_in(module, x, ungated(module, x))


def test_reloaded_helper(x):
    helper = duplicate(gated)
    patch(module := block(lambda self, x: helper(self, x)))
    assert operators_in(module, x, gated(module, x)) == {"gated_mlp"}
    helper.__code__ = ungated.__code__
    assert not operators_in(module, x, ungated(module, x))


def test_wrapper_on_the_patched_class_survives(x):
    patch(module := block(gated))
    inner = type(module).forward
    type(module).forward = functools.wraps(inner)(lambda self, x: 2 * inner(self, x))
    expected = 2 * gated(module, x)
    patch(module)
    assert operators_in(module, x, expected) == {"gated_mlp"}
    unpatch(module)
    assert not operators_in(module, x, expected)


def test_wrapper_that_captured_forward_follows_later_patches():
    patch(model := Model())
    captured = model.forward
    model.forward = functools.wraps(captured)(lambda *args: captured(*args))
    assert step(model)[1] == ALONE
    assert patch(model, keep_logits=False).operators == {"": "linear_cross_entropy"}
    assert step(model)[1] == FUSED
    unpatch(model)
    assert not step(model)[1]
    assert patch(model).operators == {"": "cross_entropy"}
    assert step(model)[1] == ALONE


@pytest.mark.slow
@pytest.mark.parametrize("patch_first", [False, True])
def test_report_says_what_runs_under_accelerate(patch_first):
    accelerate = pytest.importorskip("accelerate")
    model = Model()
    if patch_first:
        patch(model)
    reset = accelerate.state.AcceleratorState._reset_state
    reset(reset_partial_state=True)  # A Trainer of an earlier test has fixed the precision.
    try:
        accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        for keep_logits, operators in [(False, FUSED), (True, ALONE)]:
            reported = {*patch(model, keep_logits=keep_logits).operators.values()}
            assert step(model)[1] == reported
            assert reported == operators or not patch_first
            unpatch(model)
            assert not step(model)[1]
    finally:
        reset(reset_partial_state=True)


def test_class_looks_the_same():
    cls = type(module := block(gated))
    patch(module)
    assert type(module) is not cls
    assert str(type(module)) == str(cls)
    assert type(module).__doc__ == cls.__doc__


def test_search_by_a_class_that_was_found_by_name():
    """So FSDP's wrapping policies do. The second block has nothing to fuse."""
    model = nn.Sequential(Block(), Block())
    model[1].act = nn.Mish()
    assert patch(model).patched == ["0"]
    assert all(isinstance(each, type(model[0])) for each in model)


def test_mutable_default(x):
    def counting(self, x, calls=[0]):  # noqa: B006
        calls[0] += 1
        return calls[0] * gated(self, x)

    assert patch(module := block(counting)).patched == [""]
    for count in (1, 2):
        assert operators_in(module, x, count * gated(module, x)) == {"gated_mlp"}


def test_helper_is_compared_by_identity():
    def forward(self, x):
        return gated(self, x) * (2 if self.helper is gated else 3)

    patched, original = (block(forward, helper=gated) for _ in "po")
    patched.load_state_dict(original.state_dict())
    patch(patched)
    assert operators_in_same_call(patched, original) == {"gated_mlp"}


def test_forward_mocked_by_a_callable_object(x):
    cls = type(module := block(gated))
    patch(module)
    with mock.patch.object(cls, "forward", return_value=x) as mocked:
        assert module(x) is x
        assert not patch(cls()).fusions
    mocked.assert_called_once_with(x)
    assert operators_in(module, x, gated(module, x)) == {"gated_mlp"}


def test_subclass_on_top_that_calls_super(x):
    patch(module := block(gated))

    class Doubling(type(module)):
        def forward(self, x):
            return 2 * super().forward(x)

    module.__class__ = Doubling
    assert operators_in(module, x, 2 * gated(module, x)) == {"gated_mlp"}
    unpatch(module)
    assert not operators_in(module, x, 2 * gated(module, x))


@pytest.mark.filterwarnings("ignore:.*no module has both a known head")
@pytest.mark.parametrize("make", [Block, Model])
def test_weights_go_with_the_model(make):
    gc.disable()
    try:
        patch(model := make(), keep_logits=False)
        step(model) if make is Model else model(torch.ones(8))
        weights = [weakref.ref(each) for each in model.parameters()]
        del model
        assert [each() for each in weights] == [None] * len(weights)
    finally:
        gc.enable()


def test_source_and_traceback():
    def checking(self, x):
        y = gated(self, x)
        return y.view(7, 7)

    report = patch(model := nn.Sequential(block(checking)))
    assert "plan_gated_mlp" in report.source("0")
    with pytest.raises(ValueError, match="no module named '1' was rewritten"):
        report.source("1")
    with pytest.raises(RuntimeError, match="shape") as caught:
        model(torch.ones(8, dtype=torch.float64))
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.name, frame.line) == ("checking", "return y.view(7, 7)")
    assert "patch of test_source_and_traceback.<locals>.checking" in frame.filename
