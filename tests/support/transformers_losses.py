"""Trains every language model of transformers that a small config allows. Run it for the counts."""

import contextlib
import copy
import re
import sys
import warnings
from collections import defaultdict

import torch
import transformers
from helpers import CalledOperators, at_every_size
from transformers.models.auto import modeling_auto

import fused_ops

CLASSES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
SMALL_SIZES = {
    r"vocab_size": 96,
    r"^(mamba_)?(n|num)_groups?$|^n_group$|^topk_group$": 1,
    r"per_tok|top_?k$": 2,
    r"^(n|num|moe_num)_\w*experts$": 4,
    r"(^n_|^num_\w*|attention_|kv_n_|_num_|_n_)heads?$": 4,
    r"rope_head_dim|nope_head_dim": 8,
    r"head_(dim|size)$|^d_(head|kv)$|_d_head$|^kv_channels$|lora_rank$|state_size$|d_state$": 16,
    r"^rotary_dim$|chunk_size$": 8,
    r"intermediate|ffn_(hidden_size|dim)|d_ff|dff|[dn]_inner|mlp_(hidden_)?dim|d_ssm": 128,
    r"hidden_size|d_model|embed_dim|n_embd|d_embed|^(emb_|hidden_)?dim$|embedding_(size|dim)|"
    r"lru_width|proj_dim": 64,
}
LAYERS = r"^(n|num|num_hidden|num_encoder|num_decoder|encoder|decoder)_layers?$"
# The report cannot know a call's tensors. The step has only text, so it skips the branches for
# sounds and images. DeepSeek V4's gate is a single number, which `gated_add` leaves to PyTorch.
FOR_OTHER_INPUTS = {
    "MusicFlamingoForConditionalGeneration": {"rotary"},
    "NeoMMEForMaskedLM": {"layer_norm"},
    "DeepseekV4ForCausalLM": {"gated_add"},
}


def shrunk(settings, layers):
    """A config's dict with small sizes. `layers` replaces their number, unless it is None."""
    counts = {value for key, value in settings.items() if re.search(LAYERS, key) and value}

    def small(key, value):
        if isinstance(value, dict) and key.endswith(("config", "coder")):
            return shrunk(value, layers)
        if layers and type(value) is list and len(value) in counts:
            return value[:layers]
        if key.endswith(("token_id", "_index")) and type(value) in (int, list):
            return value if value in range(96) else 1
        if type(value) is not int or value <= 0:
            return value
        if re.search(LAYERS, key):
            return min(layers or value, value)
        return next((n for pattern, n in SMALL_SIZES.items() if re.search(pattern, key)), value)

    return {key: small(key, value) for key, value in settings.items()}


def configs(cls):
    usual = {"decoder_start_token_id": 0} | cls.config_class().to_dict()
    for layers in (2, 4, None):
        for change in ({}, {"mamba_n_heads": 8, "num_heads": 8}, {"head_dim": 8}):
            settings = shrunk(usual, layers) | {k: v for k, v in change.items() if k in usual}
            with contextlib.suppress(Exception):  # These sizes do not go together.
                yield cls.config_class.from_dict(copy.deepcopy(settings))


@at_every_size()
def step(model):
    """The outputs, and every gradient in one vector."""
    torch.manual_seed(0)
    tokens = torch.randint(4, 90, (2, 8))
    outputs = model(input_ids=tokens, labels=tokens.where(tokens % 5 > 0, -100), use_cache=False)
    grads = torch.autograd.grad(outputs.loss.sum(), trained(model), materialize_grads=True)
    return outputs, torch.cat([grad.flatten() for grad in grads])


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def build(name, configs=configs):
    """A model that trains, and its step. Else None."""
    with contextlib.suppress(Exception):  # A missing library, or a config without defaults.
        cls = getattr(transformers, name)
        for config in configs(cls):
            with contextlib.suppress(Exception):
                with torch.device("meta"):
                    if sum(p.numel() for p in cls(config).parameters()) > 2**24:
                        continue
                torch.manual_seed(0)
                model = cls(config).train()
                with contextlib.suppress(AttributeError), torch.no_grad():
                    model.get_output_embeddings().weight.mul_(8)  # So that a soft cap shows.
                step(model)  # Some models change themselves at their first call.
                if (expected := step(model))[1].isfinite().all():
                    return model, expected
    return None


def assert_as_unpatched(name, model, expected):
    """Gives the outputs, and the operators that ran."""
    with CalledOperators() as called:
        outputs, grads = step(model)
    pairs = [(outputs.loss, expected[0].loss), (grads, expected[1])]
    pairs += [] if outputs.logits is None else [(outputs.logits, expected[0].logits)]
    for got, want in pairs:
        assert (type(got), got.dtype, got.shape) == (torch.Tensor, want.dtype, want.shape), name
        assert (got - want).norm() <= 1e-4 * want.norm(), name
    return outputs, called.names


def assert_report_is_true(name, model, expected):
    """The modules that are called run the operators that the report names, and no others."""
    report, entered = fused_ops.patch(model, keep_logits=False), set()
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: entered.add(name))
        for name, module in model.named_modules()
    ]
    step(model)
    for hook in hooks:
        hook.remove()
    named = " ".join(each.operator or "" for each in report.fusions if each.module in entered)
    named = set(re.findall(r"\w+", named.replace("linear_glu, gated_mlp in training", "gated_mlp")))
    ran = assert_as_unpatched(name, model, expected)[1]
    named -= FOR_OTHER_INPUTS.get(name, set())
    assert named == ran, (name, named - ran, ran - named)


def sweep(kind, every=1):
    """Asserts that no model changes. Returns the fused, the others by reason, and the unbuilt."""
    fused, others, unbuilt = [], defaultdict(list), []
    for name in sorted(set(CLASSES[kind].values()))[::every]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if (built := build(name)) is None:
                unbuilt.append(name)
                continue
            model, expected = built
            fused_ops.patch(model, only="loss")
            assert assert_as_unpatched(name, model, expected)[0].logits is not None, name
            report = fused_ops.patch(model, only="loss", keep_logits=False)
            outputs, operators = assert_as_unpatched(name, model, expected)
        reasons = [
            str(w.message).split(", since ")[1].partition(" (")[0]
            for w in caught
            if "builds its" in str(w)
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Its hooks make the model build its logits.
            assert_report_is_true(name, model, expected)
        if "linear_cross_entropy" in operators and outputs.logits is None and not reasons:
            fused.append(name)
        else:
            reasons += [
                each.reason.partition(" (")[0] for each in report.refusals if each.kind == "loss"
            ]
            others[reasons[0] if reasons else "it shows no head with a cross-entropy"].append(name)
    return fused, dict(others), unbuilt


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for kind in sys.argv[1:] or CLASSES:
        fused, others, unbuilt = sweep(kind)
        print(f"transformers {transformers.__version__}, {kind}: fused the head of {len(fused)}")
        for reason, names in others.items():
            print(f"Not of {len(names)}, since {reason}: {', '.join(names)}")
        print(f"Could not build {len(unbuilt)}: {', '.join(unbuilt)}")
