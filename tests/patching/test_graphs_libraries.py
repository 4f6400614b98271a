"""`graphs=True` in transformers' `generate`, and on encoders and UNets."""

import copy
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from language_models import tokenizer
from recorded_graphs import graphs_on, outcomes
from torch.testing import assert_close

from fused_ops import compare, patch
from fused_ops.patching._graphs import decoding
from fused_ops.patching._graphs.replayer import replayer_of

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def with_graphs(device):
    with graphs_on(device):
        yield


SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 9},
    "gemma2": {"sliding_window": 9},
    "mixtral": {"num_local_experts": 4},
}


def build(device, kind="llama", **options):
    usual = {"initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **SIZES | usual | options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def twins(model):
    plain = copy.deepcopy(model)
    patch(model, graphs=True), patch(plain)
    return model, plain


def prompt(device, rows=2, length=5, is_padded=True):
    tokens = torch.randint(1, 64, (rows, length), device=device)
    tokens[0, : 2 * is_padded] = 0
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def contents(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


def same_generation(models, inputs, count=16, caches=(None, None), **options):
    """Gives the number of replayed steps, and both results."""
    results = []
    for model, cache in zip(models, caches, strict=True):
        torch.manual_seed(1)
        given = {"past_key_values": cache} if cache else {}
        wanted = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": count}
        results.append(model.generate(**inputs, **given, **wanted, **options))
    actual, expected = results
    assert actual.sequences.equal(expected.sequences)
    assert_close(actual.logits, expected.logits, rtol=1e-3, atol=1e-3)
    assert type(actual.past_key_values) is type(expected.past_key_values)
    assert_close(*(contents(each.past_key_values) for each in results), rtol=1e-3, atol=1e-3)
    inner = models[0].get_base_model() if hasattr(models[0], "get_base_model") else models[0]
    found = outcomes(inner)
    print(found)  # Shown if it fails.
    return found.get("replayed", 0), results


def test_useless_captures_stop_and_old_graphs_still_serve(device):
    models = twins(build(device))
    replays = [same_generation(models, prompt(device, rows), 5)[0] for rows in range(1, 9)]
    assert replays[0] > 0 == replays[-1]
    assert same_generation(models, prompt(device, 1), 5)[0] == 4


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_generate(device, kind, is_padded):
    models = twins(build(device, kind, **MODELS[kind]))
    assert same_generation(models, prompt(device, is_padded=is_padded))[0] >= 10
    later = prompt(device, length=11, is_padded=is_padded)
    assert same_generation(models, later, do_sample=True)[0] >= 14


def test_cache_grows_in_steps(device):
    models = twins(build(device))
    with torch.inference_mode():
        assert same_generation(models, prompt(device, length=245), count=30)[0] >= 24
    assert len(replayer_of(models[0]).graphs) == 2
    assert same_generation(models, prompt(device, length=250), count=12)[0] >= 10


def test_chat_passes_its_cache_on(device):
    models, inputs, caches, earlier = twins(build(device)), prompt(device), (None, None), []
    for _ in range(3):
        replayed, results = same_generation(models, inputs, caches=caches)
        assert replayed >= 12
        caches = [each.past_key_values for each in results]
        earlier.append([contents(each) for each in caches])
        same_generation(models, prompt(device))  # Another conversation uses the graphs meanwhile.
        tokens = torch.cat([results[0].sequences, torch.full((2, 3), 7, device=device)], 1)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        inputs["attention_mask"][0, :2] = 0
    for pair in earlier:
        assert_close(*pair, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"guidance_scale": 1.5}], ids=str
)
def test_other_ways_to_decode(device, options):
    model, plain = twins(build(device))
    for _ in range(2):
        inputs = prompt(device, rows=1, is_padded=False) | options | {"max_new_tokens": 20}
        assert model.generate(**inputs).equal(plain.generate(**inputs))


def test_assistant(device):
    (model, plain), assistant = twins(build(device)), build(device, num_hidden_layers=1)
    patch(assistant, graphs=True)
    inputs = prompt(device, rows=1, is_padded=False) | {"max_new_tokens": 20}
    assert model.generate(**inputs, assistant_model=assistant).equal(plain.generate(**inputs))


def test_adapters(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    models = twins(peft.get_peft_model(build(device), config).eval())

    def add(model):
        torch.manual_seed(3)
        model.add_adapter("second", copy.deepcopy(config))
        model.set_adapter("second")

    def rescale(model):
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.set_scale("second", 0.3)

    changes = ["eval", add, rescale, "disable_adapter_layers", "enable_adapter_layers"]
    for change in [*changes, "merge_adapter"]:
        for model in models:
            getattr(model, change)() if isinstance(change, str) else change(model)
        assert same_generation(models, prompt(device), count=20)[0] >= 16


def test_streaming_from_a_thread(device):
    (model, plain), inputs = twins(build(device)), prompt(device, rows=1, is_padded=False)
    texts = []
    for each in (model, model, plain):
        streamer = transformers.TextIteratorStreamer(tokenizer(), timeout=60)
        options = inputs | {"streamer": streamer, "max_new_tokens": 16}
        (thread := threading.Thread(target=each.generate, kwargs=options)).start()
        texts.append("".join(streamer))
        thread.join()
    assert texts[0] == texts[1] == texts[2]
    assert outcomes(model)["replayed"] >= 26


def test_interrupted_generation_leaves_a_whole_cache(device):
    def interrupt(tokens, scores):
        if tokens.shape[1] == 14:
            raise KeyboardInterrupt
        return scores

    models, inputs = twins(build(device)), prompt(device)
    caches = [transformers.DynamicCache(config=models[0].config) for _ in models]
    for model, cache in zip(models, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            model.generate(**inputs, past_key_values=cache, logits_processor=[interrupt])
    assert same_generation(models, prompt(device))[0] >= 15
    assert_close(*map(contents, caches), rtol=1e-3, atol=1e-3)


def test_model_that_ignores_the_mask_is_not_replayed(device):
    class Unmasked(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, *args, attention_mask=None, **kwargs):
            return super().forward(*args, attention_mask=None, **kwargs)

    model = build(device)
    model.model.layers[1].self_attn.__class__ = Unmasked
    assert same_generation(twins(model), prompt(device, is_padded=False))[0] == 0


def attention_that_repeats(use):
    """As transformers 5.17 has it under a mask. `use` gets the repeated keys and values."""

    def attend(module, query, key, value, mask, scaling, **_):
        repeat = transformers.models.llama.modeling_llama.repeat_kv
        key, value = use(*(repeat(each, module.num_key_value_groups) for each in (key, value)))
        options = {
            "attn_mask": mask,
            "scale": scaling,
            "is_causal": mask is None and query.shape[2] > 1,
        }
        return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2), None

    transformers.AttentionInterface.register("repeating", attend)
    transformers.AttentionMaskInterface.register("repeating", transformers.masking_utils.sdpa_mask)
    return {"attn_implementation": "repeating"}


@pytest.mark.parametrize(
    ("use", "copies"),
    [
        (lambda k, v: (k, v), False),
        (lambda k, v: (k * 2, v), True),
        (lambda k, v: (k, v.neg_()), True),
    ],
    ids=["attention alone", "keys are read", "values are written"],
)
def test_shared_heads_are_copied_only_for_other_code(device, use, copies):
    models = twins(build(device, **attention_that_repeats(use)))
    spy = mock.patch.object(decoding, "_attend_by_groups", wraps=decoding._attend_by_groups)
    with spy as by_groups:
        assert same_generation(models, prompt(device))[0] >= 10
    assert by_groups.called != copies


def test_shared_heads_in_unseen_code_stay_eager(device):
    def unseen(key, value):
        with torch._C.DisableTorchFunction():
            return key + 0, value + 0

    models = twins(build(device, **attention_that_repeats(unseen)))
    assert same_generation(models, prompt(device))[0] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "repeating"])
def test_16_bit_steps_are_as_accurate_as_eager_ones(device, kind, dtype):
    if device == "cpu":
        pytest.skip("the decoding kernels are the GPU's")
    options = MODELS.get(kind, attention_that_repeats(lambda *both: both))
    exact = build(device, kind.replace("repeating", "llama"), initializer_range=0.1, **options)
    model, plain = twins(copy.deepcopy(exact.to(dtype)))
    inputs, forced = prompt(device), {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}
    wanted = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 24}
    with mock.patch.object(decoding, "_attend", wraps=decoding._attend) as kernel:
        actual, eager, expected = (
            torch.stack(each.generate(**inputs, **forced, **wanted).logits)
            for each in (model, plain, exact.float())
        )
    assert kernel.called
    assert outcomes(model)["replayed"] >= 18
    assert (actual - expected).norm() <= 1.25 * (eager - expected).norm()


def test_cache_without_keys_stays_eager(device):
    model, plain = twins(build(device, "mamba"))
    inputs = prompt(device) | {"max_new_tokens": 5}
    assert model.generate(**inputs).equal(plain.generate(**inputs))
    assert "replayed" not in outcomes(model)


def test_compare_generation(device):
    result = compare(twins(build(device))[0].generate, **prompt(device), max_new_tokens=6)
    assert result.graphs["replayed"] >= 5
    assert result.outputs.largest == 0


@torch.no_grad()
@pytest.mark.parametrize("kind", ["bert", "modernbert", "t5"])
def test_encoder(device, kind):
    if device == "cpu":
        pytest.skip("transformers reads the mask on the host, except during a real capture")
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, use_cache=False, **sizes)
    make = transformers.T5EncoderModel if kind == "t5" else transformers.AutoModel.from_config
    model, plain = twins(make(config).to(device).eval())
    plain(**prompt(device))  # A process's first attention changes the order of the back ends.
    for is_padded in (False, False, True):
        inputs = prompt(device, is_padded=is_padded)
        assert_close(dict(model(**inputs)), dict(plain(**inputs)), rtol=1e-3, atol=1e-3)
    assert (found := outcomes(model)).get("replayed") == 2, found


def test_diffusion_pipeline(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    transformer = diffusers.DiTTransformer2DModel(**sizes, out_channels=4)
    parts = transformer.eval(), diffusers.AutoencoderKL().eval(), diffusers.DDIMScheduler()
    pipeline = diffusers.DiTPipeline(*parts).to(device)

    def images():
        torch.manual_seed(1)
        return torch.from_numpy(pipeline([3], num_inference_steps=5, output_type="np").images)

    expected = images()
    patch(pipeline, graphs=True)
    assert_close(images(), expected, rtol=1e-2, atol=1e-2)
    assert (found := outcomes(transformer)).get("replayed") == 4, found


@torch.no_grad()
def test_unet(device):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
    )
    model, plain = twins(unet.to(device).eval())
    for timestep in torch.tensor([900, 500, 100], device=device):
        x, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, 5, 8, device=device)
        results = (each(x, timestep, text).sample for each in (model, plain))
        assert_close(*results, rtol=1e-3, atol=1e-3)
    assert (found := outcomes(model)).get("replayed") == 2, found
