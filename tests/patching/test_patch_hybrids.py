"""patch() on models with linear attention: transformers' own, and helpers that only look alike."""

import copy
import functools
import sys
import types

import pytest
import recurrences
import torch
import torch.nn.functional as F
from helpers import CalledOperators, significant_strides
from recorded_graphs import graphs_on, outcomes
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from fused_ops import patch, unpatch

transformers = pytest.importorskip("transformers")
OURS = {"causal_conv1d", "gated_delta_rule", "gated_rms_norm"}


def twins(device, dtype=torch.float32, **options):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
    config = transformers.Qwen3_5TextConfig(
        **sizes,
        layer_types=["linear_attention", "full_attention"],
        initializer_range=0.1,
        pad_token_id=0,
    )
    plain = transformers.Qwen3_5ForCausalLM(config).to(device, dtype)
    plain.model.layers[0].linear_attn.A_log.data -= 3  # So that the state lasts for many tokens.
    patch(model := copy.deepcopy(plain), **options)
    return model, plain


def step(model, tokens, allow_unused=False, **options):
    """The logits and every gradient in one vector, and our operators that ran."""
    with CalledOperators() as called:
        outputs = model(tokens, labels=tokens, **{"use_cache": False} | options)
    grads = torch.autograd.grad(outputs.loss, [*model.parameters()], materialize_grads=allow_unused)
    return (outputs.logits, torch.cat([each.flatten() for each in grads])), called.names & OURS


def errors(actual, exact):
    return [
        (got.double() - wanted).norm() / wanted.norm()
        for got, wanted in zip(actual, exact, strict=True)
    ]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_training(device, checkpoints):
    model, plain = twins(device)
    if checkpoints:
        model.gradient_checkpointing_enable()
    tokens = torch.randint(1, 64, (2, 100), device=device)
    tokens[0, :9] = 0
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        (actual, ran), (expected, _) = (
            step(m, tokens, attention_mask=tokens > 0) for m in (model, plain)
        )
    assert ran == OURS
    assert max(errors([actual[0][:, 9:], actual[1]], [expected[0][:, 9:], expected[1]])) < 1e-4
    unpatch(model)
    assert not step(model, tokens)[1]


@pytest.mark.parametrize("family", ["Jamba", "Lfm2", "Qwen3_5"])
def test_dropout_after_the_convolution_has_the_same_masks(device, family):
    from transformers_hybrids import build, configs, with_dropout

    plain = with_dropout(build(f"{family}ForCausalLM", configs)[0]).to(device)
    patch(model := copy.deepcopy(plain))
    tokens = torch.randint(1, 64, (2, 12), device=device)

    def seeded_step(model):
        torch.manual_seed(0)
        with torch.backends.cudnn.flags(True, allow_tf32=False):
            return step(model, tokens, allow_unused=True)

    (actual, ran), (expected, _) = map(seeded_step, (model, plain))
    assert "causal_conv1d" in ran
    assert max(errors(actual, expected)) < 1e-4


@pytest.mark.parametrize("autocasts", [False, True])
def test_16_bits_are_no_less_exact(device, autocasts):
    model, plain = twins(device, torch.float32 if autocasts else torch.bfloat16)
    tokens = torch.randint(64, (4, 200), device=device)
    exact = step(copy.deepcopy(plain).double(), tokens)[0]
    with torch.autocast(device, torch.bfloat16, enabled=autocasts):
        (actual, ran), (expected, _) = (step(each, tokens) for each in (model, plain))
    assert ran == OURS
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    for ours, theirs in zip(errors(actual, exact), errors(expected, exact), strict=True):
        assert ours <= 1.1 * theirs


@pytest.mark.slow
def test_200_steps_follow_the_unpatched_curve(device):
    """Each sequence repeats a few tokens. A GPU trains under autocast, on the tensor cores.

    At three times this learning rate, rounding alone moves the unpatched model's curve by half.
    """
    curves = []
    for model in twins(device):
        optimizer, generator = (
            torch.optim.AdamW(model.parameters(), 1e-3),
            torch.Generator().manual_seed(0),
        )
        curves.append([])
        for _ in range(200):
            tokens = torch.randint(1, 16, (4, 3), generator=generator).repeat(1, 24).to(device)
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            curves[-1].append(loss.item())
    ours, theirs = torch.tensor(curves).view(2, 10, 20).mean(2)
    assert theirs[-1] < theirs[0] / 2
    assert_close(ours, theirs, rtol=0.05, atol=0.01)


def tensors_in(cache):
    return [leaf for leaf in tree_leaves([*map(vars, cache.layers)]) if torch.is_tensor(leaf)]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("graphs", [False, True])
def test_generation(device, graphs, options):
    model, plain = (each.eval() for each in twins(device, graphs=graphs))
    options = options | {
        "max_new_tokens": 12,
        "min_new_tokens": 12,
        "return_dict_in_generate": True,
    }
    earlier = []
    with graphs_on(device), torch.backends.cudnn.flags(True, allow_tf32=False):
        for length in (2, 70, 5):
            tokens = torch.randint(1, 64, (2, length), device=device)
            with CalledOperators() as called:
                actual = model.generate(tokens, **options)
            expected = plain.generate(tokens, **options)
            assert called.names >= OURS
            assert actual.sequences.equal(expected.sequences)
            name = "cache" if "cache" in expected else "past_key_values"
            earlier.append([each[name] for each in (actual, expected)])
    for caches in earlier:  # No later call has changed them.
        assert_close(*map(tensors_in, caches), rtol=1e-3, atol=1e-3)
    assert not graphs or outcomes(model)["replayed"] >= 28


def test_packed_sequences_give_what_the_helper_would(device):
    tokens = torch.randint(64, (1, 20), device=device)
    bounds, found = torch.tensor([0, 8, 20], dtype=torch.int32, device=device), []
    for each in twins(device):
        try:
            found.append(each(tokens, cu_seq_lens_q=bounds, use_cache=False).logits)
        except ValueError:  # As from transformers 5.27 on.
            found.append(None)
    assert_close(*found, rtol=1e-2, atol=1e-2)


@pytest.mark.slow
def test_compiles_whole(device):
    model, plain = twins(device)
    layer, x = model.model.layers[0].linear_attn, torch.randn(2, 20, 32, device=device)
    with CalledOperators() as called:
        actual = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert {"causal_conv1d", "gated_delta_rule"} <= called.names
    assert_close(actual, plain.model.layers[0].linear_attn(x), rtol=1e-2, atol=1e-3)


def test_a_helper_that_is_replaced_later_runs(device, monkeypatch):
    model, plain = twins(device)
    tokens = torch.randint(64, (2, 10), device=device)
    monkeypatch.setattr(sys.modules[type(plain).__module__], "l2norm", lambda x, **_: x / 9)
    (actual, ran), (expected, _) = (step(each, tokens) for each in (model, plain))
    assert ran == OURS - {"gated_delta_rule"}
    assert max(errors(actual, expected)) < 1e-2


def test_a_convolution_before_the_delta_rule_is_not_transposed(device):
    model, _ = twins(device)
    with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
        model(torch.randint(1, 64, (3, 7), device=device), use_cache=False)
    calls = [(each.name, each.input_shapes[:1]) for each in profile.events()]
    channels = model.model.layers[0].linear_attn.conv_dim
    assert ("fused_ops::causal_conv1d", [[3, 7, channels]]) in calls
    assert ("aten::copy_", [[3, channels, 7]]) not in calls


def test_only(device):
    tokens = torch.randint(64, (2, 10), device=device)
    assert step(twins(device, only="norm")[0], tokens)[1] == {"gated_rms_norm"}
    assert step(twins(device, only="linear_attention")[0], tokens)[1] == OURS - {"gated_rms_norm"}


def own_rule(change):
    def rule(
        q,
        k,
        v,
        g,
        beta,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
    ):
        tensors = change(*(each.float() for each in (q, k, v, g, beta)))
        result, state = recurrences.delta_rule(*tensors, initial_state, use_qk_l2norm_in_kernel)
        return result.to(v.dtype), state if output_final_state else None

    return rule


def own_conv(x, weight, bias=None, activation=None, dilation=1):
    padding = (weight.shape[1] - 1) * dilation
    result = F.conv1d(x, weight[:, None], bias, 1, padding, dilation, len(weight))[
        ..., : x.shape[2]
    ]
    return F.silu(result) if activation else result


class Mixer(nn.Module):
    def __init__(self, rule, dilation=1):
        super().__init__()
        self.weight, self.rule, self.dilation = nn.Parameter(torch.randn(16, 3)), rule, dilation

    def forward(self, x):
        mixed = own_conv(x.mT, self.weight, activation="silu", dilation=self.dilation)
        rows = mixed.view(len(x), 2, 8, -1).permute(0, 3, 1, 2) * 1
        gates = rows[..., 0].sigmoid()
        result = self.rule(rows, rows, rows, -gates, gates, use_qk_l2norm_in_kernel=True)[0]
        return result + rows.mul_(2)  # The helper itself saves only copies of these.


CHANGES = {
    "clamps the decay": lambda q, k, v, g, beta: (q, k, v, g.clamp(min=-5), beta),
    "clamps beta": lambda q, k, v, g, beta: (q, k, v, g, beta.clamp(max=1)),
    "stops a gradient": lambda q, k, v, g, beta: (q, k, v, g.detach() + 0 * g, beta),
    "scales the keys": lambda q, k, v, g, beta: (q, 2 * k, v, g, beta),
}


def run_mixer(plain, device):
    report = patch(model := copy.deepcopy(plain.to(device)))
    x = torch.randn(2, 9, 16, device=device)
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        with CalledOperators() as called:
            actual = model(x)
        expected = plain(x)
        pairs = (
            (y, torch.autograd.grad(y.sum(), m.weight))
            for y, m in ((actual, model), (expected, plain))
        )
        assert_close(*pairs, rtol=1e-3, atol=1e-3)
    assert significant_strides(actual) == significant_strides(expected)
    return called.names, report.skipped.get("", "")


def test_helpers_of_ones_own(device):
    rule = own_rule(lambda *tensors: [each * 1 for each in tensors])
    assert run_mixer(Mixer(rule), device) == (OURS - {"gated_rms_norm"}, "")
    assert run_mixer(Mixer(rule, dilation=2), device) == ({"gated_delta_rule"}, "")


@pytest.mark.parametrize("name", CHANGES)
def test_a_helper_that_computes_something_else_stays(device, name):
    rule = own_rule(lambda *tensors: [each * 1 for each in CHANGES[name](*tensors)])
    ran, reason = run_mixer(Mixer(rule), device)
    assert ran == {"causal_conv1d"}
    assert "its `rule` computes something other than gated_delta_rule" in reason


def test_a_helper_that_runs_another_package_stays(device):
    rule = own_rule(lambda *tensors: [each * 1 for each in tensors])
    kernel = types.FunctionType(
        rule.__code__, rule.__globals__, closure=rule.__closure__, argdefs=rule.__defaults__
    )
    kernel.__module__ = "fla.ops"

    @functools.wraps(rule)
    def dispatching(*args, **kwargs):
        return (kernel if args[0].is_cuda else rule)(*args, **kwargs)

    assert "runs the package fla" in run_mixer(Mixer(dispatching), device)[1]
