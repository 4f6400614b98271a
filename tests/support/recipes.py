"""Runs the blocks of docs/recipes.md on a tiny model. As a script, it is one of two ranks."""

import copy
import importlib
import re
import sys
import types

import torch
import torch.distributed as dist
import transformers
from helpers import ROOT, CalledOperators
from torch.testing import assert_close

import fused_ops

BODY = {"gated_mlp", "rms_norm", "add_rms_norm", "rotary_qk"}
UNPATCHED = types.SimpleNamespace(patch=lambda *_, **__: None)


def recipe(words):
    """The one block that has these words."""
    blocks = re.findall(r"^```py\n(.*?)^```$", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)
    (found,) = (block for block in blocks if words in block)
    return found


def llama(tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, tie_word_embeddings=tied, eos_token_id=0, pad_token_id=0, **sizes
    )
    return transformers.LlamaForCausalLM(config).train()


def batches(seed=0):
    tokens = torch.randint(1, 64, (2, 2, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": x, "labels": x.where(torch.arange(8) > 2, -100)} for x in tokens]


def run(words, model, library=fused_ops, **names):
    """Gives the recipe's variables, and the operators that ran."""
    code = recipe(words)
    libraries = {"accelerate", "deepspeed", "peft", "trl"} & {*re.findall(r"(\w+)\.", code)}
    names |= {name: importlib.import_module(name) for name in libraries}
    names |= {"copy": copy, "torch": torch, "transformers": transformers}
    names |= {"fused_ops": library, "model": model}
    torch.manual_seed(0)
    with CalledOperators() as called:
        exec(code, names)
    return names, called.names


def _on_ranks(words, make, **names):
    """Each recipe's model afterwards, unpatched and patched, and what the second ran."""
    own = batches(dist.get_rank())
    plain, _ = run(words, make(), UNPATCHED, batches=own, **names)
    fused, operators = run(words, make(), batches=own, **names)
    return plain["model"], fused["model"], operators


def fsdp2():
    from accelerate.state import AcceleratorState, DistributedType

    def as_on_gpus(state, *args, fsdp_plugin=None, start=AcceleratorState.__init__, **kwargs):
        """Without GPUs, accelerate would ignore the plugin."""
        start(state, *args, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = as_on_gpus
    for tied in (False, True):
        *models, operators = _on_ranks("Accelerator", lambda: llama(tied))  # noqa: B023
        assert hasattr(models[1].lm_head, "unshard")
        assert operators == {*BODY, "linear_cross_entropy"}, operators
        assert_close(*([p.full_tensor() for p in model.parameters()] for model in models))
        assert models[1](**batches()[0]).logits is None


def zero3():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    settings = {"zero_allow_untested_optimizer": True}
    *models, operators = _on_ranks("deepspeed", llama, settings=settings)
    assert operators == {"act_mul", "rms_norm", "rotary_qk", "cross_entropy"}, operators
    parameters = [[*model.parameters()] for model in models]
    with deepspeed.zero.GatheredParameters([*parameters[0], *parameters[1]]):
        assert_close(*([p.clone() for p in each] for each in parameters))
        assert not torch.equal(parameters[0][-1], llama().lm_head.weight)


if __name__ == "__main__":
    rank, file, check = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{file}", rank=int(rank), world_size=2)
    globals()[check]()
    dist.barrier()
    print("ok")
