"""Bad input gets the same clear error from real tensors, fake ones and the reference."""

import math
import re
from functools import partial

import pytest
import torch
from cases import over_cases
from helpers import assert_same
from torch._subclasses import FakeTensorMode

import fused_ops
from fused_ops import geglu
from fused_ops._runtime.errors import raise_as_torch_would

ops = torch.ops.fused_ops
ACTIVATIONS = "'gelu', 'gelu_tanh', 'silu', 'quick_gelu', 'relu', 'sigmoid', 'relu2'"
FLOATS = "must be float16, bfloat16, float32 or float64, but got"
# Where no Python of ours runs, a failed check's type is torch's choice.
RAW_ERROR = ValueError if torch.__version__ < "2.15" else (ValueError, RuntimeError)


def zeros(x):
    return x.new_zeros(4, dtype=torch.int64)


def experts(x, **changes):
    weight = x.expand(3, 4, 6)
    given = {"x": x, "index": zeros(x)[:, None], "scores": x[:, :1], "activation": "silu"}
    return ops.gated_experts(
        **given | {"weight": weight, "out_weight": weight.mT[..., :2]} | changes
    )


# Each call takes a float32 tensor of shape (4, 6).
BAD_CALLS = {
    "geglu: x must have an even size along dim -1, but got 5": lambda x: ops.geglu(x[:, :5]),
    "swiglu: x must have an even size along dim 0, but got 3": lambda x: ops.swiglu(x[:3], 0),
    "geglu: x must have at least one dimension, but got a scalar": lambda x: ops.geglu(x[0, 0]),
    "geglu: dim must be in [-2, 1], but got 2": lambda x: ops.geglu(x, 2),
    "glu: dim must be in [-2, 1], but got -3": lambda x: ops.glu(x, "relu", -3),
    f"geglu: x {FLOATS} torch.int64": lambda x: ops.geglu(x.long()),
    f"swiglu: x {FLOATS} torch.complex64": lambda x: ops.swiglu(x.cfloat()),
    "geglu: approximate must be one of 'none', 'tanh', but got 'erf'": (
        lambda x: ops.geglu(x, approximate="erf")
    ),
    "swiglu: gate must be one of 'second', 'first', 'even', but got 'odd'": (
        lambda x: ops.swiglu(x, gate="odd")
    ),
    f"glu: activation must be one of {ACTIVATIONS}, but got 'swish'": lambda x: ops.glu(x, "swish"),
    f"glu: activation must be one of {ACTIVATIONS}, but got ''": lambda x: ops.glu(x[:0], ""),
    "glu: limit must be positive or None, but got 0": lambda x: ops.glu(x, "relu", limit=0.0),
    "act_mul: limit must be positive or None, but got nan": (
        lambda x: ops.act_mul(x, x, "relu", math.nan)
    ),
    "act_mul: offset must be finite, but got -inf": (
        lambda x: ops.act_mul(x, x, "relu", offset=-math.inf)
    ),
    f"act_mul: value {FLOATS} torch.bool": lambda x: ops.act_mul(x, x > 0, "relu"),
    "act_mul: gate and value must broadcast together, but got shapes [4, 6] and [4]": (
        lambda x: ops.act_mul(x, x[:, 0], "relu")
    ),
    **{
        f"welsch_loss: beta must be in [1e-18, 1e18], but got {beta:g}": (
            lambda x, beta=beta: ops.welsch_loss(x, x, beta)
        )
        for beta in (0.0, -1.0, 1e-19, 2e18, math.inf, math.nan)
    },
    "welsch_loss: reduction must be one of 'none', 'mean', 'sum', but got 'max'": (
        lambda x: ops.welsch_loss(x, x, reduction="max")
    ),
    f"welsch_loss: target {FLOATS} torch.int32": lambda x: ops.welsch_loss(x, x.int()),
    "welsch_loss: input and target must broadcast together, but got shapes [4, 6] and [6, 4]": (
        lambda x: ops.welsch_loss(x, x.T)
    ),
    f"welsch_loss: beta {FLOATS} torch.int64": lambda x: ops.welsch_loss(x, x, x.long()),
    f"welsch_loss: weight {FLOATS} torch.bool": lambda x: ops.welsch_loss(x, x, weight=x > 0),
    "welsch_loss: beta must broadcast to shape [6], but got [4, 6]": (
        lambda x: ops.welsch_loss(x[0], x[0], x)
    ),
    "welsch_loss: weight must broadcast to shape [4, 6], but got [4]": (
        lambda x: ops.welsch_loss(x, x, weight=x[:, 0])
    ),
    "welsch_loss: beta must be in [1e-18, 1e18], but got -2": (
        lambda x: ops.welsch_loss(x, x, -2.0, weight=x)
    ),
    "gelu_sum: dim names dimension 1 twice": lambda x: ops.gelu_sum(x, (1, -1)),
    "gelu_sum: dim must be in [-2, 1], but got -3": lambda x: ops.gelu_sum(x, (0, -3)),
    "gelu_sum: dim must be in [-2, 1], but got 2": lambda x: ops.gelu_sum(x, 2),
    "gelu_sum: dim must be in [-1, 0], but got 1": lambda x: ops.gelu_sum(x[0, 0], 1),
    f"gelu_sum: x {FLOATS} torch.uint8": lambda x: ops.gelu_sum(x.byte()),
    "gelu_sum: approximate must be one of 'none', 'tanh', but got 'fast'": (
        lambda x: ops.gelu_sum(x, approximate="fast")
    ),
    "broadcast_mask: mask must be torch.bool, but got torch.float32. Pass mask.bool()": (
        lambda x: ops.broadcast_mask(x, x[0])
    ),
    "broadcast_mask: mask must broadcast to shape [4, 6], but got [4]": (
        lambda x: ops.broadcast_mask(x, x[:, 0] > 0)
    ),
    "broadcast_mask: mask must broadcast to shape [4, 6], but got [1, 4, 6]": (
        lambda x: ops.broadcast_mask(x, x[None] > 0)
    ),
    "broadcast_mask: dim must be in [-2, 1], but got 2": (
        lambda x: ops.broadcast_mask(x, x > 0, 0, 2)
    ),
    "broadcast_mask: src must be in [-6, 5], but got 6": (
        lambda x: ops.broadcast_mask(x, x > 0, 6, 1)
    ),
    "broadcast_mask: src must be in [-4, 3], but got 4": lambda x: ops.broadcast_mask(
        x, x[0] > 0, 4
    ),
    "broadcast_mask: x must have at least one dimension, but got a scalar": (
        lambda x: ops.broadcast_mask(x[0, 0], x[0, 0] > 0)
    ),
    f"rms_norm: x {FLOATS} torch.int64": lambda x: ops.rms_norm(x.long(), None),
    f"rms_norm: weight {FLOATS} torch.int32": lambda x: ops.rms_norm(x, x[0].int()),
    f"rms_norm: dtype {FLOATS} torch.int8": lambda x: ops.rms_norm(x, None, dtype=torch.int8),
    "rms_norm: x must have at least one dimension, but got a scalar": (
        lambda x: ops.rms_norm(x[0, 0], None)
    ),
    "rms_norm: x must have at most 16777216 features, but got 16777217": (
        lambda x: ops.rms_norm(x[0, :1].expand(2**24 + 1), None)
    ),
    "rms_norm: weight must have shape [6], but got [4]": lambda x: ops.rms_norm(x, x[:, 0]),
    "rms_norm: eps must be finite and not negative, but got -1e-06": (
        lambda x: ops.rms_norm(x, None, -1e-6)
    ),
    "add_rms_norm: offset must be finite, but got nan": (
        lambda x: ops.add_rms_norm(x, x, None, offset=math.nan)
    ),
    "add_rms_norm: x and residual must broadcast together, but got shapes [4, 6] and [3, 6]": (
        lambda x: ops.add_rms_norm(x, x[:3], None)
    ),
    "layer_norm: bias must have shape [6], but got [1, 6]": lambda x: ops.layer_norm(
        x, None, x[:1]
    ),
    "layer_norm: eps must be finite and not negative, but got nan": (
        lambda x: ops.layer_norm(x, None, None, math.nan)
    ),
    f"gated_experts: x {FLOATS} torch.int64": lambda x: experts(x.long()),
    "gated_experts: limit must be positive or None, but got -1": lambda x: experts(x, limit=-1.0),
    "gated_experts: gate must be one of 'second', 'first', 'even', but got 'up'": (
        lambda x: experts(x, gate="up")
    ),
    "gated_experts: weight must have shape [experts, 2 * width, 6], but got [4, 6]": (
        lambda x: experts(x, weight=x)
    ),
    "gated_experts: weight must have shape [experts, 2 * width, 6], but got [1, 3, 6]": (
        lambda x: experts(x, weight=x[None, :3])
    ),
    "gated_experts: weight has a size above 2^30": (
        lambda x: experts(x, weight=x.expand(2**30 + 1, 4, 6))
    ),
    "gated_experts: out_weight must have shape [3, 6, 2], but got [3, 4, 6]": (
        lambda x: experts(x, out_weight=x.expand(3, 4, 6))
    ),
    "gated_experts: bias must have shape [3, 4], but got [4]": lambda x: experts(x, bias=x[:, 0]),
    "gated_experts: out_bias must be torch.float32 like x, but got torch.float64": (
        lambda x: experts(x, out_bias=x[:3].double())
    ),
    "gated_experts: index must be int64 or int32, but got torch.float32": (
        lambda x: experts(x, index=x)
    ),
    "gated_experts: index must have shape [4, 4], but got [4]": (
        lambda x: experts(x, index=zeros(x))
    ),
    "gated_experts: index has more than 2^30 elements": (
        lambda x: experts(x, index=zeros(x)[:, None].expand(4, 2**28 + 1))
    ),
    f"gated_experts: scores {FLOATS} torch.int64": lambda x: experts(x, scores=zeros(x)[:, None]),
    "gated_experts: scores must have shape [4, 1], but got [4, 6]": lambda x: experts(x, scores=x),
    "rotary: pairs must be one of 'halves', 'adjacent', but got 'even'": (
        lambda x: ops.rotary(x, x, x, "even")
    ),
    "rotary: x must have an even number of features, but got 5": (
        lambda x: ops.rotary(x[:, :5], x, x)
    ),
    **{
        f"rotary: width must be even, and from 0 to the 6 features of x, but got {width}": (
            lambda x, width=width: ops.rotary(x, x, x, width=width)
        )
        for width in (-2, 3, 8)
    },
    f"rotary: sin {FLOATS} torch.complex64": lambda x: ops.rotary(x, x, x.cfloat()),
    "rotary: cos must end in 6 or 3 features, but got shape [4, 4]": (
        lambda x: ops.rotary(x, x[:, :4], x)
    ),
    "rotary: sin must end in 6 features like cos, but got shape [4, 3]": (
        lambda x: ops.rotary(x, x, x[:, :3])
    ),
    "rotary: cos must broadcast to x before the last dimension, but got shapes [4, 6] and [6]": (
        lambda x: ops.rotary(x[0], x, x)
    ),
    "rms_rotary: weight must have shape [6], but got [4, 6]": lambda x: ops.rms_rotary(x, x, x, x),
    "rms_rotary: eps must be finite and not negative, but got -1": (
        lambda x: ops.rms_rotary(x, None, x, x, -1.0)
    ),
    "rms_rotary: cos must end in 6 or 3 features, but got shape [4, 4]": (
        lambda x: ops.rms_rotary(x, None, x[:, :4], x)
    ),
    "rotary_qk: cos must broadcast to k before the last dimension, but got shapes [4, 6] and "
    "[1, 6]": lambda x: ops.rotary_qk(x, x[:1], x, x),
    f"linear_glu: activation must be one of {ACTIVATIONS}, but got 'swish'": (
        lambda x: ops.linear_glu(x, x, None, "swish")
    ),
    "linear_glu: gate must be one of 'second', 'first', 'even', but got 'odd'": (
        lambda x: ops.linear_glu(x, x, None, "gelu", "odd")
    ),
    f"linear_glu: x {FLOATS} torch.int64": lambda x: ops.linear_glu(x.long(), x, None, "gelu"),
    "linear_glu: x must have at least one dimension, but got a scalar": (
        lambda x: ops.linear_glu(x[0, 0], x, None, "gelu")
    ),
    "linear_glu: weight must have an even number of rows, but got 3": (
        lambda x: ops.linear_glu(x, x[:3], None, "gelu")
    ),
    "linear_glu: weight must have shape [out_features, 6], but got [6, 4]": (
        lambda x: ops.linear_glu(x, x.T, None, "gelu")
    ),
    "linear_glu: bias must have shape [4], but got [6]": lambda x: ops.linear_glu(
        x, x, x[0], "gelu"
    ),
    "lora_linear: weight must have shape [out_features, 6], but got [6, 4]": (
        lambda x: ops.lora_linear(x, x.T, None, x, x[:, :4], 1.0)
    ),
    "lora_linear: a must be torch.float32 like x, but got torch.float16": (
        lambda x: ops.lora_linear(x, x, None, x.half(), x[:, :4], 1.0)
    ),
    "lora_linear: b must be torch.float16 like x, or torch.float32, but got torch.float64": (
        lambda x: ops.lora_linear(x.half(), x.half(), None, x, x[:, :4].double(), 1.0)
    ),
    "lora_linear: a must have shape [rank, 6], but got [6, 4]": (
        lambda x: ops.lora_linear(x, x, None, x.T, x, 1.0)
    ),
    "lora_linear: b must have shape [out_features, 4], but got [4, 6]": (
        lambda x: ops.lora_linear(x, x, None, x, x, 1.0)
    ),
    "lora_linear: b must have shape [4, 4], but got [3, 4]": (
        lambda x: ops.lora_linear(x, x, None, x, x[:3, :4], 1.0)
    ),
    "linear_act_mul: gate_weight must be torch.float32 like x, but got torch.float16": (
        lambda x: ops.linear_act_mul(x, x.half(), x, None, None, "gelu")
    ),
    "linear_act_mul: value_weight must have shape [4, 6] like gate_weight, but got [2, 6]": (
        lambda x: ops.linear_act_mul(x, x, x[:2], None, None, "gelu")
    ),
    "gated_mlp: value_weight must have shape [out_features, 6], but got [6]": (
        lambda x: ops.gated_mlp(x, x, x[0], x.T, "gelu")
    ),
    "gated_mlp: out_weight must have shape [out_features, 4], but got [4, 6]": (
        lambda x: ops.gated_mlp(x, x, x, x, "gelu")
    ),
    "gated_mlp: out_bias must be torch.float32 like x, but got torch.float64": (
        lambda x: ops.gated_mlp(x, x, x, x.T, "gelu", out_bias=x[0].double())
    ),
    f"cross_entropy: logits {FLOATS} torch.int64": lambda x: ops.cross_entropy(x.long(), zeros(x)),
    "cross_entropy: logits must have at least one class, but got 0": (
        lambda x: ops.cross_entropy(x[:, :0], zeros(x))
    ),
    "cross_entropy: target must be int64 or int32, but got torch.float32": (
        lambda x: ops.cross_entropy(x, x)
    ),
    "cross_entropy: target must have shape [6], as logits without its last dimension, but got "
    "[4]": lambda x: ops.cross_entropy(x.T, zeros(x)),
    "cross_entropy: reduction must be one of 'none', 'mean', 'sum', but got 'max'": (
        lambda x: ops.cross_entropy(x, zeros(x), reduction="max")
    ),
    "cross_entropy: label_smoothing must be in [0, 1], but got 1.5": (
        lambda x: ops.cross_entropy(x, zeros(x), label_smoothing=1.5)
    ),
    "cross_entropy: softcap must be in [1e-18, 1e18], but got 0": (
        lambda x: ops.cross_entropy(x, zeros(x), softcap=0.0)
    ),
    "linear_cross_entropy: z_loss must be finite and not negative, but got nan": (
        lambda x: ops.linear_cross_entropy(x, x, zeros(x), z_loss=math.nan)
    ),
    "linear_cross_entropy: weight must have shape [out_features, 6], but got [6, 4]": (
        lambda x: ops.linear_cross_entropy(x, x.T, zeros(x))
    ),
    "linear_cross_entropy: weight must have from 1 to 16777216 rows, but got 0": (
        lambda x: ops.linear_cross_entropy(x, x[:0], zeros(x))
    ),
    "linear_cross_entropy: bias must be torch.float32 like x, but got torch.float16": (
        lambda x: ops.linear_cross_entropy(x, x, zeros(x), x[:, 0].half())
    ),
    "linear_log_probs: temperature must be in [1e-06, 1e+06], but got 0": (
        lambda x: ops.linear_log_probs(x, x, zeros(x), temperature=0.0)
    ),
    "linear_log_probs: softcap must be in [1e-18, 1e18], but got -1": (
        lambda x: ops.linear_log_probs(x, x, zeros(x), softcap=-1.0)
    ),
    "linear_log_probs: weight must have shape [out_features, 6], but got [6, 4]": (
        lambda x: ops.linear_log_probs(x, x.T, zeros(x))
    ),
    "linear_cross_entropy: target must have shape [4], as x without its last dimension, but got "
    "[4, 1]": lambda x: ops.linear_cross_entropy(x, x, zeros(x)[:, None]),
    "gated_rms_norm: gate must have shape [4, 6], but got [6]": (
        lambda x: ops.gated_rms_norm(x, x[0], None)
    ),
    "causal_conv1d: x must have shape [batch, time, channels], but got [4, 6]": (
        lambda x: ops.causal_conv1d(x, x.T)
    ),
    "causal_conv1d: weight must have shape [6, width], with a width from 1 to 16, but got "
    "[6, 20]": lambda x: ops.causal_conv1d(x[None], x.T.repeat(1, 5)),
    "causal_conv1d: initial_state must have shape [1, 3, 6], but got [1, 4, 6]": (
        lambda x: ops.causal_conv1d(x[None], x.T, initial_state=x[None])
    ),
    "causal_conv1d: with cu_seqlens the batch must be 1, but got 4": (
        lambda x: ops.causal_conv1d(x[:, None], x.T, cu_seqlens=zeros(x))
    ),
    "gated_delta_rule: q must have shape [batch, time, heads, features], with a head and 1 to 256 "
    "features, but got [4, 6]": lambda x: ops.gated_delta_rule(x, x, x, x, x),
    "gated_delta_rule: v must be torch.float32 like q, but got torch.float16": (
        lambda x: ops.gated_delta_rule(q := x[None, None], q, q.half(), x, x)
    ),
    "gated_delta_rule: the heads of v must be a multiple of the 4 of q, but got 6": (
        lambda x: ops.gated_delta_rule(q := x[None, None], q, q.mT, x, x)
    ),
    "gated_delta_rule: g must have shape [1, 1, 4], but got [1, 1, 4, 6]": (
        lambda x: ops.gated_delta_rule(q := x[None, None], q, q, q, q[..., 0])
    ),
    "gated_delta_rule: cu_seqlens must have shape [sequences + 1], but got [1]": (
        lambda x: ops.gated_delta_rule(
            q := x[None, None], q, q, q[..., 0], q[..., 0], cu_seqlens=zeros(x)[:1]
        )
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_message(device, message):
    call = BAD_CALLS[message]
    x = torch.randn(4, 6, device=device)

    def with_fake_tensors():
        with FakeTensorMode() as mode:
            call(mode.from_tensor(x))

    for attempt in (
        lambda: call(x),
        lambda: call(x.clone().requires_grad_()),
        lambda: torch.func.vjp(call, x),
        lambda: torch.vmap(call)(x[None]),
        with_fake_tensors,
    ):
        with pytest.raises(IndexError if "must be in [-" in message else ValueError) as caught:
            attempt()
        assert str(caught.value) == f"fused_ops.{message}"
    assert geglu(x).isfinite().all()


def named_arguments(case):
    return dict(zip(case.schema.names, case.arguments(*case.inputs("cpu")), strict=False))


@over_cases()
@pytest.mark.parametrize("module", [fused_ops, fused_ops.reference])
def test_wrong_type(case, module):
    for name in case.schema.names:
        message = f"fused_ops.{case.name}: {name} must be .*, but got object"
        with pytest.raises(TypeError, match=message):
            getattr(module, case.name)(**named_arguments(case) | {name: object()})


@over_cases()
@pytest.mark.parametrize("module", [fused_ops, ops], ids=["function", "operator"])
def test_trained_option_is_not_taken_as_a_number(case, module):
    function = partial(getattr(module, case.name), **named_arguments(case))
    for name in {name for name, kind in case.schema.types.items() if "float" in kind} - {"beta"}:
        option, expected = torch.tensor(0.5, requires_grad=True), function(**{name: 0.5})
        with pytest.raises(TypeError, match=f"{name} must be a number, but got a tensor that"):
            function(**{name: option})
        assert_same(function(**{name: option.detach()}), expected)
        with torch.no_grad():
            assert_same(function(**{name: option}), expected)


def test_message_under_inference_mode(device):
    with torch.inference_mode(), pytest.raises(RAW_ERROR, match="geglu: x must have an even size"):
        geglu(torch.ones(5, device=device))


@over_cases()
def test_sparse_input(device, case):
    arguments = case.arguments(*case.inputs(device))
    with pytest.raises(ValueError, match=r"must have layout torch\.strided"):
        case.op(arguments[0].to_sparse(), *arguments[1:])


def test_none_in_place_of_a_tensor(device):
    with pytest.raises((ValueError, RuntimeError), match="None"):
        ops.act_mul(torch.ones(2, device=device), None, "relu")


def test_freed_storage(device):
    x = torch.ones(4, 6, device=device)
    x.untyped_storage().resize_(0)  # As FSDP does to parameters between uses.
    with pytest.raises((ValueError, RuntimeError), match=r"storage has been freed|not allocated"):
        geglu(x)


def test_backward_checks_its_gradient(device):
    x = torch.ones(4, 6, device=device)
    with pytest.raises(RAW_ERROR, match=r"grad must have shape \[4, 3\]"):
        ops._glu_backward(x, x, "relu", -1, "first", None, 0.0)


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("CUDA out of memory. Tried to allocate 8.00 GiB.", torch.OutOfMemoryError),
        ("fused_ops.glu: x is wrong", ValueError),
        ("fused_ops: a call into PyTorch failed", RuntimeError),
    ],
)
def test_words_of_the_library_get_their_type(words, kind):
    with pytest.raises(kind, match=re.escape(words)) as caught:
        raise_as_torch_would(RuntimeError(words))
    assert caught.type is kind
