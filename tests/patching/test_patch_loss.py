"""patch() takes over a language model's loss, and leaves alone what it cannot follow."""

import copy
import pickle
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import CalledOperators, assert_same, captured, needs_torchscript
from language_models import ALONE, CLASSES, FUSED, Model, as_it_is, flat_loss, step
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_ops import Fusion, Refusal, compare, linear_cross_entropy, patch, unpatch
from fused_ops.patching._rules import heads


def operators_in(model, keep_logits, reason=None, device="cpu", **tolerances):
    """Holds the patched model to the original. It must give the reason, if there is one."""
    expected, _ = step(model.to(device), device)
    patch(model, keep_logits=keep_logits)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual, operators = step(model, device)
    said = [str(each.message) for each in caught if "fused_ops" in str(each.message)]
    assert len(said) == bool(reason)
    assert not reason or reason in said[0]
    dropped = {} if keep_logits or reason else {"logits": None}
    assert_close(actual, expected | dropped, **tolerances)
    if not dropped:
        assert_same(actual["logits"], expected["logits"])
        assert actual["logits"].stride() == expected["logits"].stride()
    return operators


UNDERSTOOD = {
    "plain": as_it_is,
    "Cohere": lambda m, z: z * 0.0625,
    "Granite": lambda m, z: z / 8,
    "Gemma 2": lambda m, z: torch.tanh(z / 3.0) * 3.0,
    "scale and cap": lambda m, z: 2 * (0.3 * z).tanh().mul(1.5),
    "BART": lambda m, z: z + m.offset.to(z.device),
    "bias between scales": lambda m, z: (z * 3 + m.offset) / 2,
    "padded vocabulary": lambda m, z: z[..., : CLASSES - 2].contiguous(),
    "looks at traits": lambda m, z: z.view(len(z), z.size(1), -1).to(z.dtype),
}


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_steps_after_the_head(device, name):
    for keep_logits, operators in [(True, ALONE), (False, FUSED)]:
        model = Model(UNDERSTOOD[name]).double()
        assert operators_in(model, keep_logits, device=device) == operators


LOSSES = {
    "module": lambda z, t: nn.CrossEntropyLoss(ignore_index=3)(z.view(-1, CLASSES), t.flatten()),
    "shifted": lambda z, t: flat_loss(z.float()[:, :-1], t[:, 1:], reduction="sum") / 7,
    "last rows": lambda z, t: flat_loss(z[..., -1, :], t[:, -1], label_smoothing=0.2),
    "one example": lambda z, t: flat_loss(z[1, :, :10], t[1]),
    "idle ellipsis": lambda z, t: flat_loss(z[:, :, :10, ...], t),
    "strided classes": lambda z, t: flat_loss(z[..., 1::2][..., 1:], t % 4),
    "each row": lambda z, t: flat_loss(z[1:], t[1:], reduction="none"),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ways_to_call_the_loss(device, name, dtype):
    loose = {"rtol": 0.03, "atol": 0.05} if dtype == torch.bfloat16 else {}
    for keep_logits, operators in [(True, ALONE), (False, FUSED)]:
        model = Model(criterion=LOSSES[name]).to(dtype)
        assert operators_in(model, keep_logits, device=device, **loose) == operators


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def masking(model, logits):
    logits[..., -1] = -30
    return logits


def halved_before_a_write(logits, labels):
    half = logits / 2
    logits.zero_()
    return flat_loss(half, labels)


def with_accuracy(logits, labels):
    loss = flat_loss(logits, labels)
    with torch.no_grad():
        right = (logits.argmax(-1) == labels).sum()
    return loss * (1 + right)


NOT_UNDERSTOOD = {
    "__setitem__": {"after_head": masking},
    "mul_": {"after_head": lambda m, z: z.mul_(2)},
    "mul": {"after_head": lambda m, z: z * -2},
    "tanh": {"after_head": lambda m, z: z.tanh().tanh()},
    "add": {"after_head": lambda m, z: z.tanh() + m.offset},
    "twice": {"criterion": lambda z, t: flat_loss(z, t) + flat_loss(z / 2, t.flip(0))},
    "zero_": {"criterion": halved_before_a_write},
    "transpose": {"criterion": lambda z, t: F.cross_entropy(z.transpose(1, 2), t)},
    "argmax": {"criterion": with_accuracy},
    "logsumexp": {"criterion": lambda z, t: flat_loss(z, t) + z.logsumexp(-1).square().mean()},
    "square": {"criterion": lambda z, t: flat_loss(z, t) + Squares.apply((z / 2).float())},
    "cross_entropy": {"criterion": lambda z, t: flat_loss(z, t, weight=torch.arange(11.0))},
    "reshape": {"criterion": lambda z, t: checkpoint(flat_loss, z, t, use_reentrant=False)},
}


@pytest.mark.parametrize("function", NOT_UNDERSTOOD)
def test_anything_else_gets_the_logits(function):
    operators_in(Model(**NOT_UNDERSTOOD[function]), keep_logits=True)
    operators_in(Model(**NOT_UNDERSTOOD[function]), False, "builds its logits, since")


def test_write_before_a_function():
    def criterion(logits, labels):
        logits.mul_(2)
        return Squares.apply(logits)

    for keep_logits in (True, False):
        expected = step(model := Model(criterion=criterion))[0]
        patch(model, keep_logits=keep_logits)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_same(step(model)[0], expected)


def test_stored_logits_keep_their_values():
    def storing(model, logits):
        model.last = logits
        return logits

    model = Model(storing)
    expected = step(model)[0]["logits"].detach()
    patch(model, keep_logits=False)
    with pytest.warns(UserWarning, match="Model builds its logits, since it does more with them"):
        step(model)
    with torch.no_grad():
        model.head.weight.zero_()
    assert_same(model.last.detach(), expected)


def test_caller_may_write_to_the_logits_before_the_backward():
    def gradient(model):
        outputs = model(*[torch.arange(6).view(2, 3)] * 2)
        outputs["logits"].zero_()
        return torch.autograd.grad(outputs["loss"], model.head.weight)

    expected = gradient(model := Model())
    patch(model)
    assert_close(gradient(model), expected)


@pytest.mark.parametrize("widens", [False, True])
def test_gradient_passes_through_the_returned_logits(widens):
    class Returning(Model):
        def forward(self, tokens, labels):
            logits = self.head(self.embedding(tokens))[:, 1:]
            logits = logits.float() if widens else logits
            return self.loss_function(logits.float(), labels[:, 1:]), logits

    tokens, model = torch.arange(6).view(2, 3), Returning().bfloat16()
    expected = torch.autograd.grad(*model(tokens, tokens))
    patch(model)
    with CalledOperators() as called:
        assert_close(torch.autograd.grad(*model(tokens, tokens)), expected)
    assert called.names == ALONE


def test_head_inside_a_checkpoint():
    class Checkpointed(Model):
        def forward(self, tokens, labels):
            def tail(x):
                return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())

            return {"loss": checkpoint(tail, self.embedding(tokens), use_reentrant=False)}

    expected = step(model := Checkpointed())[0]
    patch(model)
    assert_same(step(model)[0], expected)


def test_whole_model_inside_a_checkpoint():
    model, tokens = Model(), torch.randint(CLASSES, (3, 5))
    expected = torch.autograd.grad(model(tokens, tokens)["loss"], model.head.weight)
    patch(model, keep_logits=False)
    loss = checkpoint(model, tokens, tokens, use_reentrant=False)["loss"]
    assert_close(torch.autograd.grad(loss, model.head.weight), expected)


@pytest.mark.parametrize("patch_first", [False, True])
def test_hook_on_the_head(patch_first):
    model, seen = Model(), []
    if patch_first:
        patch(model, keep_logits=False)
    model.head.register_forward_hook(lambda _, inputs, logits: seen.append(logits) or 2 * logits)
    original = copy.deepcopy(model)
    unpatch(original)
    reason = "its head has an adapter or a hook, or is no plain nn.Linear"
    if not patch_first:
        report = patch(model, keep_logits=False)
        assert report.fusions == [Fusion("loss", "", "cross_entropy")]
        assert report.refusals == [Refusal("loss", "", f"{reason}, so it keeps its logits")]
    with pytest.warns(UserWarning, match=reason):
        actual, operators = step(model)
    assert operators == ALONE
    assert_close(actual, step(original)[0])
    assert [type(each) for each in seen] == [torch.Tensor] * 2


@needs_torchscript
def test_scripted_head():
    model = Model()
    model.head = torch.jit.script(model.head)
    assert operators_in(model, False, "is no plain nn.Linear") == ALONE


def test_forward_that_is_no_method_is_left_alone():
    class Static(Model):
        @staticmethod
        def forward(logits, labels):
            return F.cross_entropy(logits, labels)

    assert not patch(model := Static()).fusions
    assert type(model) is Static


def test_logits_stay_in_evaluation_and_without_labels():
    model, tokens = Model(), torch.randint(CLASSES, (3, 5))
    expected = model(tokens, tokens)
    assert patch(model, keep_logits=False).fusions == [Fusion("loss", "", "linear_cross_entropy")]
    assert_same(model(tokens)["logits"], expected["logits"])
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(model.eval()(tokens, labels=tokens), expected)
            assert_close(model.train()(tokens, labels=tokens), expected | {"logits": None})


def test_autocast(device):
    for criterion in (flat_loss, LOSSES["shifted"]):
        for keep_logits, operators in [(True, ALONE), (False, FUSED)]:
            model = Model(UNDERSTOOD["Gemma 2"], criterion)
            with torch.autocast(device, torch.bfloat16):
                found = operators_in(model, keep_logits, device=device, rtol=0.03, atol=0.05)
            assert found == operators


def test_frozen_head_and_second_derivative():
    def curvature(model):
        tokens = torch.arange(6).view(2, 3)
        (grad,) = torch.autograd.grad(
            model(tokens, tokens)["loss"], model.offset, create_graph=True
        )
        return torch.autograd.grad(grad.square().sum(), model.offset)

    model = Model(UNDERSTOOD["BART"]).double()
    model.head.requires_grad_(False)
    expected = curvature(model)
    assert operators_in(model, keep_logits=False) == FUSED
    assert_close(curvature(model), expected)


def test_copies_options_and_unpatch():
    model = Model()
    expected = step(model)[0]
    patch(model, keep_logits=False)
    patch(model, only="norm")
    for form in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert step(form)[1] == FUSED
    assert compare(model, *[torch.ones(2, 3, dtype=torch.int64)] * 2).operators == {
        "linear_cross_entropy": 1
    }
    assert "without labels" in compare(model, torch.ones(2, 3, dtype=torch.int64)).reasons[""]
    patch(model)
    assert step(model)[1] == ALONE
    unpatch(model)
    assert type(model) is Model
    assert_same(step(model)[0], expected)
    with pytest.raises(ValueError, match="keep_logits=False needs 'loss'"):
        patch(model, only="gate", keep_logits=False)
    with pytest.raises(TypeError, match="keep_logits must be a bool, but got 'no'"):
        patch(model, keep_logits="no")


def test_head_is_itself_again_after_an_error_and_for_other_threads():
    def elsewhere(model, logits):
        thread = threading.Thread(target=lambda: seen.append(model.head(torch.ones(8))))
        thread.start()
        thread.join()
        raise KeyError

    model, seen = Model(elsewhere), []
    before = set(vars(model.head))
    patch(model, keep_logits=False)
    with pytest.raises(KeyError):
        step(model)
    assert [type(each) for each in seen] == [torch.Tensor]
    assert set(vars(model.head)) == before


@pytest.mark.slow
@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_compiled(device, keep_logits, whole):
    model = Model(UNDERSTOOD["Gemma 2"], LOSSES["shifted"]).to(device)
    expected = step(model, device)[0]
    patch(model, keep_logits=keep_logits)
    if whole:
        model.compile(fullgraph=True, backend="aot_eager")
    else:
        model.loss_function = torch.compile(
            model.loss_function, fullgraph=True, backend="aot_eager"
        )
    actual, operators = step(model, device)
    is_fused = not (keep_logits or whole)
    assert_close(actual, expected | ({"logits": None} if is_fused else {}))
    assert operators == (FUSED if is_fused else set())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("counted", [0, 4, 15])
def test_ignored_rows_are_not_multiplied(device, monkeypatch, reduction, counted):
    def spy(x, *others):
        seen.append(len(x))
        return linear_cross_entropy(x, *others)

    class Masking(Model):
        def forward(self, tokens, labels):
            is_counted = torch.arange(15, device=device).view(3, 5) * 4 % 15 < counted
            labels = labels.where(is_counted, -100)
            logits = self.head(self.embedding(tokens))
            return {"loss": flat_loss(logits, labels, reduction=reduction), "logits": logits}

    seen = []
    monkeypatch.setattr(heads, "linear_cross_entropy", spy)
    monkeypatch.setattr(heads, "_LEAST_WORK_FOR_A_WAIT", 0)
    assert operators_in(Masking(), False, device=device, equal_nan=True) == FUSED
    assert seen == [counted]


def test_no_wait_for_ignored_rows_in_a_cuda_graph(gpu, monkeypatch):
    monkeypatch.setattr(heads, "_LEAST_WORK_FOR_A_WAIT", 0)
    model, tokens = Model().to(gpu), torch.arange(6, device=gpu).view(2, 3)
    original, labels = copy.deepcopy(model), tokens.clone()
    patch(model, keep_logits=False)
    with torch.no_grad():
        graph, outputs = captured(lambda: model(tokens, labels))
        labels[0] = -100
        graph.replay()
        assert_close(outputs, original(tokens, labels) | {"logits": None})


def test_gate_and_loss_in_one_forward():
    class Gated(Model):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, tokens, labels):
            x = self.embedding(tokens)
            logits = self.head(F.silu(self.a(x)) * self.b(x))
            return {"loss": flat_loss(logits, labels), "logits": logits}

    assert operators_in(Gated(), keep_logits=False) == {"linear_act_mul", *FUSED}


def test_training_without_labels_says_so():
    patch(model := Model(), keep_logits=False)
    tokens = torch.arange(6).view(2, 3)
    with pytest.warns(UserWarning, match="Model builds its logits, since it is trained without"):
        model(tokens)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        model(tokens)
