"""Runs diffusers' model classes and timm's families, patched and not. Run it for the counts.

Each is built small, with random weights. A diffusers class gets the first inputs that it accepts.
Where none do, each kind of its patched blocks is run by itself, on the first inputs that suit that.
"""

import contextlib
import copy
import inspect
import itertools
import re
import sys
import warnings
from collections import defaultdict

import torch
from every_model import LIBRARIES
from helpers import CalledOperators, at_every_size, significant_strides
from torch.utils._pytree import tree_leaves

import fused_ops

FEATURES, MOST_PARAMETERS = 32, 60_000_000
_DEPTHS = r"layers|depth|blocks$|layers_per_block|num_res_blocks"
_CONDITIONS = (
    r"cross_attention_dim|joint_attention_dim|caption_channels|(text|cap|pooled|cond|context)\w*"
    r"(dim2?|size|channels)|ffn_dim|ff_dim|intermediate_size|llm_features_dim|base_dim$"
    r"|encoder_hid_dim|mid_channels"
)

# Some classes do not build unless they are given these, for which they have no default.
_WITHOUT_DEFAULTS = {
    **dict.fromkeys(("in_channels", "out_channels", "latent_channels", "control_in_dim"), FEATURES),
    **dict.fromkeys(("text_encoder_dim", "text_encoder_1_dim", "langauge_model_dim"), FEATURES),
    **dict.fromkeys(("conditioning_dim", "addition_time_embed_dim", "prefix_inner_dim"), FEATURES),
    **dict.fromkeys(("patch_size", "num_kv_heads", "prefix_length", "max_value"), 2),
    **dict.fromkeys(("control_layers_places", "control_refiner_layers_places"), (0,)),
    "block_out_channels": (32, 32),
    "layers_per_block": 1,
    "min_value": 0,
    "sample_size": 16,
    "spatial_compression_ratio": 2,
}


def _on_meta(cls, configs):
    """The model of the first config that builds, or else that of the defaults. Else None."""
    for config in (*configs, {}):
        with contextlib.suppress(Exception), torch.device("meta"):
            return cls(**config)
    return None


def _configs(cls):
    """From the smallest to the least changed."""
    defaults = {n: p.default for n, p in inspect.signature(cls.__init__).parameters.items()}
    numbers = {name: value for name, value in defaults.items() if type(value) is int}
    shallow = {name: 1 for name, value in numbers.items() if re.search(_DEPTHS, name) and value}
    narrow = shallow | {name: FEATURES for name in numbers if re.search(_CONDITIONS, name)}
    for name, value in defaults.items():
        if name.endswith("block_out_channels") and type(value) in (tuple, list):
            narrow[name] = [64 if "attention_head_dim" in defaults else 32] * len(value)
    given = {"use_additional_conditions": False, "max_text_seq_length": 6, "sample_size": 16}
    given |= {"vace_layers": [0], "vace_in_channels": defaults.get("in_channels")}
    narrow |= {name: value for name, value in given.items() if name in defaults}
    heads = {name: 2 for name in numbers if name.endswith("heads")}
    count = next((numbers[name] for name in heads), 2)
    widths = {
        n: numbers[n] // count * 2 for n in ("hidden_size", "dim", "model_dim") if n in numbers
    }
    inner = dict.fromkeys(
        numbers.keys() & {"caption_projection_dim", "cross_attention_dim"},
        2 * numbers.get("attention_head_dim", 16),
    )
    few = narrow | heads | widths
    configs = [few, few | inner, narrow, shallow | heads, shallow]
    if _on_meta(cls, configs) is not None:
        return configs
    missing = (n for n, value in defaults.items() if value in (None, inspect.Parameter.empty))
    needed = {name: _WITHOUT_DEFAULTS[name] for name in missing if name in _WITHOUT_DEFAULTS}
    return [config | needed for config in configs]


def _image_shapes(config):
    names = "in_channels", "io_channels", "in_visual_dim", "audio_channels", "latent_channels"
    found = (config[name] for name in names if type(config.get(name)) is int)
    channels = next(found, 3)
    for side in (16, 64):
        yield 2, channels, side, side
        yield from ((1, channels, frames, side, side) for frames in (5, 4, 1))
        yield 1, 4, channels, side, side
    yield from ((2, 16, channels), (1, channels, 64), (1, channels, 4096))


def _inputs(model):
    parameters, config = inspect.signature(model.forward).parameters, dict(model.config)
    for shape, is_optional_given in itertools.product(_image_shapes(config), (True, False)):
        batch, tokens = shape[0], shape[1]
        makers = {
            r"(control_)?hidden_states|sample|x|latents|z": torch.randn(shape),
            r"(r_)?timestep(_r)?|t": torch.full((batch,), 7 if is_optional_given else 7.0),
            r"(text_)?encoder_hidden_states(_2|_t5)?": torch.randn(batch, 6, FEATURES),
            r"encoder_(attention|hidden_states)_mask(_2)?": torch.ones(batch, 6, dtype=torch.bool),
            r"pooled_projections": torch.randn(batch, FEATURES),
            r"controlnet_cond": torch.randn(
                (batch, 3, 8 * shape[2], 8 * shape[3])
                if "sample" in parameters and len(shape) == 4
                else shape
            ),
            r"original_size|target_size|crop_coords": torch.ones(batch, 2),
            r"img_ids": 9 * torch.rand(tokens, 4 if "flux2" in type(model).__module__ else 3),
            r"txt_ids": torch.zeros(6, 4 if "flux2" in type(model).__module__ else 3),
            r"img_shapes": [[(1, 4, 4)]] * batch,
            r"conditioning_scale": 1.0,
        }
        if is_optional_given:
            makers |= {r"guidance": torch.ones(batch), r"class_labels": torch.ones(batch).long()}
        given = {
            name: value
            for name in parameters
            for pattern, value in makers.items()
            if re.fullmatch(pattern, name)
        }
        missing = (
            p.default is p.empty and n not in given and p.kind == p.POSITIONAL_OR_KEYWORD
            for n, p in parameters.items()
        )
        if not any(missing):
            yield given


def _small(build, most_parameters=MOST_PARAMETERS):
    """None if it does not build, or is too large."""
    with contextlib.suppress(Exception):
        with torch.device("meta"):
            count = sum(each.numel() for each in build().parameters())
        if count <= most_parameters:
            model = build().eval()
            for parameter in model.parameters():  # A gate that starts at zero would hide a fault.
                if not (parameter.std() > 1e-4):
                    parameter.data += 0.1 * torch.randn_like(parameter)
            return model
    return None


def outcome(model, call):
    """Its floating results in training and in inference, then all gradients."""
    torch.manual_seed(1)
    with torch.no_grad():
        inferred = tree_leaves(call(model))
    inferred = [t for t in inferred if torch.is_tensor(t) and t.is_floating_point()]
    results = [t for t in tree_leaves(call(model)) if torch.is_tensor(t) and t.requires_grad]
    loss = sum((each * torch.randn(each.shape).to(each)).sum() for each in results)
    grads = torch.autograd.grad(
        loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True
    )
    return [*results, *inferred, torch.cat([each.flatten() for each in grads if each is not None])]


def _tried(model, call):
    """A copy runs, since some models keep tensors from a call, and cannot be copied then."""
    return model, call, outcome(copy.deepcopy(model), call)


def _runnable_diffusers(cls):
    for config in _configs(cls):
        model = _small(lambda config=config: cls(**config))
        for inputs in _inputs(model) if model else ():
            with contextlib.suppress(Exception):  # These inputs do not suit it.
                return _tried(model, lambda m, inputs=inputs: m(**inputs))
    return None


def _runnable_timm(build):
    if model := _small(build, 2 * MOST_PARAMETERS):
        usual = model.pretrained_cfg.get("input_size", (3, 224, 224))
        for x in (torch.randn(2, 3, 64, 64), torch.randn(1, *usual)):
            with contextlib.suppress(Exception):  # It takes only its usual size.
                return _tried(model, lambda m, x=x: m(x))
    return None


def _block_inputs(block):
    """For its required parameters: tokens or images, and then vectors, as wide as its layers."""
    parameters = inspect.signature(block.forward).parameters.values()
    count = sum(p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)
    weights = (each for each in block.parameters() if each.dim() > 1)
    widths = [*dict.fromkeys(w.shape[1] if w.shape[1] > 1 else len(w) for w in weights)][:3]
    widths = widths or [each.numel() for each in block.parameters()][:1]
    # Tokens would broadcast with such a parameter, and so seem to suit the block.
    has_image_gain = any(
        each.dim() > 2 and each.numel() == len(each) for each in block.parameters()
    )
    for width, other in itertools.product(widths, widths if count > 1 else [0]):
        images = (2, width, 4, 4), (1, width, 3, 4, 4), (2, width, 16)
        for first in (*images[1::-1] * has_image_gain, (2, 5, width), *images, (2, width)):
            others = [
                *map(torch.randn, [(2, other), first, (2, 5, other)]),
                torch.ones(2, 5) > 0,
                None,
            ]
            for rest in itertools.product(others, repeat=min(max(count - 1, 0), 2)):
                yield [torch.randn(first), *rest]


def _runnable_blocks(cls):
    """None if the class does not build."""
    if (model := _on_meta(cls, _configs(cls))) is None:
        return None
    names, found = fused_ops.patch(model).patched, []
    fused_ops.unpatch(model)
    # One of PyTorch's own modules is fused only by its parent.
    is_torchs = {n: type(model.get_submodule(n)).__module__.startswith("torch.") for n in names}
    names = [name.rpartition(".")[0] if is_torchs[name] else name for name in names]
    for block in {type(each): each for each in map(model.get_submodule, names)}.values():
        if not 0 < sum(each.numel() for each in block.parameters()) <= 1.2 * MOST_PARAMETERS:
            continue
        block = block.to_empty(device="cpu").float().eval()
        for each in (*block.parameters(), *block.buffers()):
            each.data.copy_(
                torch.randn(each.shape) * (each[0].numel() ** -0.5 if each.dim() else 1)
            )
        for inputs in _block_inputs(block):
            with contextlib.suppress(Exception):  # These inputs do not suit it.
                # It needs a copy, since another block may contain it.
                found.append(_tried(copy.deepcopy(block), lambda m, x=inputs: m(*x)))
                break
    return found


def verdict_on(library, name, source):
    torch.manual_seed(0)
    whole = (_runnable_diffusers if library == "diffusers" else _runnable_timm)(source)
    if whole and all(each.isfinite().all() for each in whole[2]):
        return "fused" if _is_fused(name, *whole) else "unchanged"
    blocks = _runnable_blocks(source) if library == "diffusers" else None
    if blocks is None:
        return "not built"
    finite = [each for each in blocks if all(t.isfinite().all() for t in each[2])]
    return "fused, run by blocks" if sum(_is_fused(name, *each) for each in finite) else "unchanged"


def _is_fused(name, plain, call, expected):
    """Asserts that results, their layouts and gradients stay the same."""
    fused_ops.patch(model := copy.deepcopy(plain))
    with at_every_size(), CalledOperators() as called:
        actual = outcome(model, call)
    assert [*map(significant_strides, actual)] == [*map(significant_strides, expected)], name
    if any((a - b).norm() > 1e-4 * b.norm() for a, b in zip(actual, expected, strict=True)):
        # The model magnifies rounding, so only float64 can tell.
        def widened(model):
            return call(
                lambda *a, **k: model(
                    *_doubles(a), **dict(zip(k, _doubles(k.values()), strict=True))
                )
            )

        both = (outcome(each.double(), widened) for each in (model, plain))
        for a, b in zip(*both, strict=True):
            assert (a - b).norm() <= 1e-4 * b.norm(), name
    return bool(called.names)


def _doubles(values):
    return [v.double() if torch.is_tensor(v) and v.is_floating_point() else v for v in values]


def sweep(library, pattern=""):
    found = defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, source in LIBRARIES[library]():
            if re.match(pattern, name) and name != "ModelMixin":  # That is only their base class.
                found[verdict_on(library, name, source)].append(name)
    return dict(found)


if __name__ == "__main__":
    for library in sys.argv[1:] or ("diffusers", "timm"):
        for verdict, names in sweep(library).items():
            print(f"{library}, {len(names)} {verdict}: {', '.join(names)}")
