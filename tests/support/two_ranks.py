"""Runs on each of two gloo ranks, and compares with one process. test_distributed.py starts it."""

import copy
import itertools
import math
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from blocks import Block
from cases import CASES, EXPERTS_CASES, LINEAR_CASES, LOSS_CASES, joined
from helpers import CalledOperators, result_and_grads
from loss_helpers import head, targets
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fused_ops

# isort: split
# After fused_ops, which must notice this import.
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WHOLE = Replicate()


def place(tensor, mesh, placement):
    if placement.is_partial():
        return DTensor.from_local(tensor / 2, mesh, [placement])
    return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)


def gathered(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def assert_as_whole(function, tensors, mesh, placements):
    spread = [place(tensor, mesh, p) for tensor, p in zip(tensors, placements, strict=True)]
    actual = result_and_grads(lambda *ts: function(*ts).full_tensor(), spread)
    expected = result_and_grads(function, tensors)
    assert_close(gathered(actual), expected, equal_nan=True, msg=f"{placements}: {{}}".format)


def every_placement(mesh):
    for case in CASES:
        print(case.id)
        tensors = case.inputs("cpu", (4, 5, 6), torch.float64)  # 5 splits unevenly.
        choices = [[WHOLE, Partial(), *map(Shard, range(t.dim()))] for t in tensors]
        combinations = list(itertools.product(*choices))
        for index in torch.randperm(len(combinations))[:60]:
            assert_as_whole(case, tensors, mesh, combinations[index])
        # A case may take views, and PyTorch has none of a DTensor under `inference_mode`.
        arguments = case.arguments(*(place(t, mesh, Shard(0)) for t in tensors))
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_close(joined(case.op(*arguments), case).full_tensor(), case(*tensors))


def broadcasts_and_empty_shards(mesh):
    for function in (lambda a, b: fused_ops.act_mul(a, b, "silu"), fused_ops.welsch_loss):
        for shapes in [((4, 6), (6,)), ((4, 1), (4, 6)), ((1, 6), (1, 6)), ((), (4, 6))]:
            tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
            for placements in itertools.product(
                *([WHOLE, *map(Shard, range(len(s)))] for s in shapes)
            ):
                assert_as_whole(function, tensors, mesh, placements)
    for table in [(5, 6), (4, 1, 3), (1, 5, 6)]:
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in [(4, 5, 6), table, table]]
        for of_x, of_tables in itertools.product([WHOLE, *map(Shard, range(3))], [WHOLE, Shard(0)]):
            assert_as_whole(fused_ops.rotary, tensors, mesh, [of_x, of_tables, WHOLE])
    x = place(torch.randn(4, 6), mesh, Shard(0))
    assert_close(
        fused_ops.welsch_loss(torch.ones(()), x).full_tensor(),
        fused_ops.welsch_loss(torch.ones(()), x.full_tensor()),
    )
    with pytest.raises(ValueError, match="act_mul: got a DTensor and a plain tensor"):
        fused_ops.act_mul(torch.ones(4, 6), x, "relu")
    with pytest.raises(ValueError, match="even size along dim -1, but got 5"):
        fused_ops.geglu(place(torch.ones(4, 5), mesh, Shard(1)))


def nothing_is_sent_needlessly(mesh):
    x, rows, columns = torch.randn(4, 6, 8), Shard(0), Shard(1)
    mlp = replace(LINEAR_CASES[-1], tensors=LINEAR_CASES[-1].tensors[:-1])
    tensors = mlp.inputs("cpu")
    for function, arguments, placements, expected in [
        (fused_ops.geglu, [x], [columns], columns),
        (lambda a, b: fused_ops.act_mul(a, b, "gelu"), [x, x], [Shard(2), WHOLE], Shard(2)),
        (fused_ops.welsch_loss, [x, -x], [rows, rows], Partial()),
        (fused_ops.gelu_sum, [x], [rows], Partial()),
        (fused_ops.gelu_sum, [x], [columns], rows),
        (fused_ops.broadcast_mask, [x, x[0] > 0], [columns, WHOLE], columns),
        (fused_ops.rms_norm, [x, x[0, 0]], [columns, WHOLE], columns),  # Sequence parallel.
        (fused_ops.layer_norm, [x, x[0, 0], x[0, 1]], [rows, WHOLE, WHOLE], rows),
        (fused_ops.rotary, [x, x[0], x[1]], [rows, WHOLE, WHOLE], rows),  # Head parallel.
        (fused_ops.rotary, [x, x[0], x[1]], [columns, WHOLE, rows], columns),
        (
            lambda *tensors: fused_ops.rotary_qk(*tensors)[1],
            [x, x[:1], x[0], x[1]],
            [rows, WHOLE, WHOLE, WHOLE],
            WHOLE,
        ),
        (mlp, tensors, [rows, *[WHOLE] * 5], rows),
        (mlp, tensors, [WHOLE, rows, rows, columns, rows, rows], Partial()),
    ]:
        spread = [place(t, mesh, p) for t, p in zip(arguments, placements, strict=True)]
        with CommDebugMode() as communication:
            result = function(*spread)
        assert (result.placements, communication.get_total_counts()) == ((expected,), 0)
        assert_close(result.full_tensor(), function(*arguments))


def sharded_losses(mesh):
    """Five classes split unevenly, and one leaves a rank with none."""
    for classes, reduction in [(5, "mean"), (5, "sum"), (1, "none")]:
        x, weight, bias = (t.double() for t in head("cpu", torch.float32, 6, 4, classes, bias=True))
        target = targets("cpu", 6, classes)
        bias[3:] = -math.inf if reduction == "sum" else 0  # All of one rank's classes.
        options = {"reduction": reduction, "z_loss": 0.1}
        for own in (target % 3 if reduction == "sum" else target, torch.full((6,), -100)):

            def spread(like, own=own):
                return place(own, mesh, Shard(0)) if isinstance(like, DTensor) else own

            def fused(x, weight, bias, options=options):
                return fused_ops.linear_cross_entropy(x, weight, spread(x), bias, **options)

            def alone(logits, options=options):
                return fused_ops.cross_entropy(logits, spread(logits), **options)

            for placements in ([Shard(0), WHOLE, WHOLE], [Shard(0)] * 3, [WHOLE, Shard(0), WHOLE]):
                assert_as_whole(fused, [x, weight, bias], mesh, placements)
            for placement in (Shard(0), Shard(1)):
                assert_as_whole(alone, [x @ weight.T + bias], mesh, [placement])


def sharded_experts(mesh):
    """Five experts split unevenly, and one leaves a rank with none. No weight ever travels."""
    for experts in (5, 1):
        index = torch.randint(-1, experts + 1, (6, 3))
        case = EXPERTS_CASES[1]
        case = replace(case, experts=experts, top=3, options={**case.options, "index": index})
        tensors = case.inputs("cpu", (6, 4), torch.float64)
        for of_tokens in (WHOLE, Shard(0)):
            with Traffic() as traffic:
                placements = [of_tokens] * 2 + [Shard(0)] * 4
                spread = [place(t, mesh, p) for t, p in zip(tensors, placements, strict=True)]
                grads = result_and_grads(lambda *ts: case(*ts).full_tensor(), spread)[1:]  # noqa: B023
            assert 0 < traffic.largest <= tensors[0].numel()
            assert all(grad.placements == (Shard(0),) for grad in grads[2:])
            assert_as_whole(case, tensors, mesh, placements)

        # By hand, with plain tensors: each rank shifts the index, and the results are added.
        x, index, scores, *rest = case.arguments(*tensors)
        own = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
        rest = [each[own] if torch.is_tensor(each) else each for each in rest]
        total = fused_ops.gated_experts(x, index - own.start, scores, *rest)
        dist.all_reduce(total)
        assert_close(total, case(*tensors))


class Traffic(TorchDispatchMode):
    """The most elements in one collective."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace:
            self.largest = max(self.largest, args[0].numel())
        return function(*args, **kwargs or {})


def logits_are_never_gathered(mesh):
    x, weight = head("cpu", torch.bfloat16, 6, 4, 1000)
    target = targets("cpu", 6, 1000)
    for loss, tensors, placements in [
        (fused_ops.cross_entropy, [x @ weight.T], [Shard(1)]),
        (fused_ops.linear_cross_entropy, [x, weight], [WHOLE, Shard(0)]),
    ]:
        spread = [
            place(t, mesh, p).requires_grad_() for t, p in zip(tensors, placements, strict=True)
        ]
        with Traffic() as traffic:
            result = loss(*spread, target).full_tensor()
            grads = torch.autograd.grad(result, spread)
        assert 0 < traffic.largest <= 2 * 5 * len(target)
        assert grads[-1].placements == (placements[-1],)
        expected = result_and_grads(lambda *ts: loss(*ts, target), tensors, torch.ones(()))  # noqa: B023
        assert_close(gathered([result, *grads]), expected, rtol=2**-6, atol=2**-9)

    def curvature(logits):
        total = gathered([fused_ops.cross_entropy(logits.requires_grad_(), target)])[0]
        (grad,) = torch.autograd.grad(total, logits, create_graph=True)
        return gathered(torch.autograd.grad(gathered([grad])[0].square().sum(), logits))

    logits = (x @ weight.T).double()
    if torch.__version__ >= "2.14":  # In 2.11, to_local has no second derivative.
        assert_close(curvature(place(logits, mesh, Shard(1))), curvature(logits))


def autocast_and_compile(mesh):
    a, b = torch.randn(2, 4, 6, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        loss = fused_ops.welsch_loss(*(place(t, mesh, Shard(0)) for t in (a, b)))
        assert_close(loss.full_tensor(), fused_ops.welsch_loss(a, b))
    for case in (CASES[0], LINEAR_CASES[-1], *LOSS_CASES[::2]):
        torch.compiler.reset()
        compiled = torch.compile(case.__call__, fullgraph=True, backend="aot_eager")
        tensors = case.inputs("cpu", dtype=torch.float64)
        assert_as_whole(compiled, tensors, mesh, [Shard(t.dim() - 1) for t in tensors])
        with torch.no_grad():
            result = compiled(*(place(t, mesh, Shard(0)) for t in tensors))
        assert_close(result.full_tensor(), case(*tensors))


def train(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    with CalledOperators() as called:
        for batch in batches:
            optimiser.zero_grad()
            model(batch).square().mean().backward()
            optimiser.step()
    return gathered(list(model.parameters())), called.names


def model_and_batches():
    blocks = [Block() for _ in range(2)]
    for block in blocks:
        del block.packed, block.norm  # DDP wants every parameter used.
    return torch.nn.Sequential(*blocks).double(), torch.randn(3, 8, 8, dtype=torch.float64)


def assert_trains_alike(spread_out, operators, splits_batch):
    for patch_first in (True, False):
        original, batches = model_and_batches()
        model = copy.deepcopy(original)
        if patch_first:
            fused_ops.patch(model)
        model = spread_out(model)
        assert len(fused_ops.patch(model).patched) == 2
        own = batches.chunk(2, 1)[dist.get_rank()] if splits_batch else batches
        parameters, called = train(model, own)
        assert called == operators
        assert_close(parameters, train(original, batches)[0])
        fused_ops.unpatch(model)
        parameters, called = train(model, own)
        assert not called
        assert_close(parameters, train(original, batches)[0])


def tensor_parallel(mesh):
    plan = {"*.a": ColwiseParallel(), "*.b": ColwiseParallel(), "*.out": RowwiseParallel()}
    assert_trains_alike(lambda m: parallelize_module(m, mesh, plan), {"act_mul"}, False)


def fsdp2(mesh):
    def shard(model, parts):
        for part in [*parts(model), model]:
            fully_shard(part, mesh=mesh)
        return model

    assert_trains_alike(lambda m: shard(m, list), {"gated_mlp"}, True)
    assert_trains_alike(lambda m: shard(m, lambda m: [b.a for b in m]), {"act_mul"}, True)


def ddp(mesh):
    assert_trains_alike(DistributedDataParallel, {"gated_mlp"}, True)


def language_model(mesh):
    """With experts, and a tied head that never builds its logits, under DDP and under FSDP2."""
    import transformers

    def steps(model, batches):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        with CalledOperators() as called:
            for tokens in batches:
                optimiser.zero_grad()
                (outputs := model(tokens, labels=tokens)).loss.backward()
                optimiser.step()
        return gathered(list(model.parameters())), called.names, outputs.logits

    def shard(model):
        for part in [*model.model.layers, model]:
            fully_shard(part, mesh=mesh)
        return model

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 33}
    sizes |= {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.MixtralConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    original, batches = transformers.MixtralForCausalLM(config), torch.randint(33, (3, 4, 8))
    expected = steps(copy.deepcopy(original), batches)[0]
    for spread_out, patch_first in itertools.product(
        [shard, DistributedDataParallel], [True, False]
    ):
        model = copy.deepcopy(original)
        model = model if patch_first else spread_out(model)
        fused_ops.patch(model, keep_logits=False)
        model = spread_out(model) if patch_first else model
        parameters, called, logits = steps(model, batches.chunk(2, 1)[dist.get_rank()])
        assert {"linear_cross_entropy", "gated_experts"} <= called
        assert logits is None
        assert_close(parameters, expected)


def adapters(mesh):
    """peft's, under DDP and under FSDP2, also with checkpointing."""
    import peft
    from recipes import llama

    def steps(model, batches):
        trained = [each for each in model.parameters() if each.requires_grad]
        optimiser = torch.optim.SGD(trained, lr=0.5)
        with CalledOperators() as called:
            for tokens in batches:
                optimiser.zero_grad()
                model(tokens, labels=tokens, use_cache=False).loss.backward()
                optimiser.step()
        return gathered(trained), called.names

    def shard(model):
        for part in [*model.get_base_model().model.layers, model]:
            fully_shard(part, mesh=mesh)
        return model

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    original, batches = peft.get_peft_model(llama(), config), torch.randint(1, 64, (3, 4, 8))
    expected = steps(copy.deepcopy(original), batches)[0]
    for spread_out, patch_first, recomputes in itertools.product(
        [shard, DistributedDataParallel], [True, False], [True, False]
    ):
        model = copy.deepcopy(original)
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model = model if patch_first else spread_out(model)
        fused_ops.patch(model, keep_logits=False)
        model = spread_out(model) if patch_first else model
        parameters, called = steps(model, batches.chunk(2, 1)[dist.get_rank()])
        assert {"lora_linear", "lora_gate"} <= called
        assert_close(parameters, expected)


def head_in_its_own_group(mesh):
    """Alone or with the last norm, and with a policy that casts inputs and results."""
    from recipes import batches, llama

    def outcome(model, groups, policy, reshards):
        for part in [*model.model.layers, *groups(model), model]:
            own = policy if part is not model else replace(policy, output_dtype=None)
            fully_shard(part, mesh=mesh, mp_policy=own, reshard_after_forward=reshards)
        with CalledOperators() as called:
            for batch in batches(dist.get_rank()):
                (outputs := model(**batch)).loss.backward()
        return [outputs.loss, *gathered(p.grad for p in model.parameters())], outputs, called.names

    narrow = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
    for *options, tolerance in [
        (lambda m: [m.lm_head], MixedPrecisionPolicy(), True, 1e-5),
        (lambda m: [[m.model.norm, m.lm_head]], MixedPrecisionPolicy(), False, 1e-5),
        (lambda m: [m.lm_head], narrow, True, 0.03),
    ]:
        fused_ops.patch(model := llama(), keep_logits=False)
        actual, outputs, called = outcome(model, *options)
        assert outputs.logits is None
        assert "linear_cross_entropy" in called
        expected = outcome(llama(), *options)[0]
        assert_close(actual[0], expected[0], rtol=tolerance / 30, atol=1e-5)
        for got, want in zip(actual, expected, strict=True):
            assert (got - want).norm() <= tolerance * want.norm()


if __name__ == "__main__":
    rank, file, *checks = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{file}", rank=int(rank), world_size=2)
    for check in checks:
        torch.manual_seed(0)
        globals()[check](init_device_mesh("cpu", (2,)))
    dist.barrier()
    dist.destroy_process_group()
    print("ok")
