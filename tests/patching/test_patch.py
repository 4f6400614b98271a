"""A patched model still does all that a model does."""

import copy
import inspect
import io
import pickle
import re

import pytest
import torch
from blocks import Block, block, operators_in_same_call, run
from helpers import CalledOperators, Doubled, assert_same, scripted, traced
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_ops import patch, unpatch


class Mish(Block):
    def forward(self, x):
        return self.out(torch.nn.functional.mish(self.act(self.a(x))) * self.b(x))


@pytest.fixture
def original():
    return nn.Sequential(Block(), nn.LayerNorm(8), Block()).double()


@pytest.fixture
def patched(original):
    model = copy.deepcopy(original)
    patch(model)
    return model


@pytest.fixture
def x():
    return torch.randn(4, 8, dtype=torch.float64)


def test_report(original):
    report = patch(original.append(Mish()), only="gate")
    assert report.patched == ["0", "2"]
    assert str(report).splitlines() == [
        "fused_ops patched 2 modules and skipped 1",
        "  2 patched with gated_mlp: 0, 2",
        f"  1 skipped, since {report.skipped['3']}: 3",
    ]


def test_needs_a_module():
    with pytest.raises(TypeError, match=r"patch: model must be .* or a pipeline, but got dict"):
        patch({})


def test_patching_touches_no_state(original):
    state, generator = copy.deepcopy(original.state_dict()), torch.get_rng_state()
    text, attributes = repr(original), dict(vars(original[0]))
    original[0].a.register_forward_hook(lambda *_: pytest.fail("A child ran."))
    patch(original)
    assert_same((original.state_dict(), torch.get_rng_state()), (state, generator))
    assert (repr(original), vars(original[0]).keys() - attributes) == (text, {"_fused_ops_patch"})
    assert isinstance(original[0], Block)
    assert str(type(original[0])) == str(Block)
    assert list(inspect.signature(original[0].forward).parameters) == ["x"]


def test_twice_and_back(patched, original, x):
    kind = type(patched[0])
    assert patch(patched).patched == ["0", "2"]
    assert type(patched[0]) is type(patched[2]) is kind
    for _ in range(2):
        unpatch(patched)
        assert type(patched[0]) is Block
        assert_same(run(patched, x), run(original, x))


def test_on_the_meta_device(original):
    with torch.device("meta"):
        model = nn.Sequential(Block(), nn.LayerNorm(8), Block())
        assert patch(model).patched == ["0", "2"]
    model.load_state_dict(original.state_dict(), assign=True)
    assert operators_in_same_call(model, original) == {"gated_mlp"}


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_patched_and_their_own(patched, original, duplicate):
    twin = duplicate(patched)
    unpatch(patched)
    patched[0].a.weight.data.zero_()
    assert operators_in_same_call(twin, original) == {"gated_mlp"}
    unpatch(twin)
    assert type(twin[0]) is Block


def test_pickles_name_only_this(patched):
    """Pickles of every release must keep loading."""
    names = re.findall(rb"(?<=c)fused_ops.*\n.*", pickle.dumps(patched, protocol=0))
    assert names == [b"fused_ops.patching._install\nrestore"]


def test_replica_uses_its_own_children(patched, original, x):
    replica = patched[0]._replicate_for_data_parallel()
    replica._modules = original[2]._modules
    assert_close(replica(x), original[2](x))


def test_weight_that_is_not_a_parameter(patched, original):
    """As in DataParallel's replicas, and under the first FSDP."""
    for model in (patched, original):
        bias = model[0].a.bias.detach()
        del model[0].a.bias
        model[0].a.bias = 2 * bias
    assert operators_in_same_call(patched[0], original[0]) == {"gated_mlp"}


ATTACHMENTS = {
    "hook": lambda m, name: getattr(m, name).register_forward_hook(lambda _, a, result: 2 * result),
    "wrapper": lambda m, name: setattr(m, name, nn.Sequential(getattr(m, name), nn.Softsign())),
    "parametrisation": lambda m, name: parametrize.register_parametrization(
        getattr(m, name), "weight", Doubled()
    ),
}


@pytest.mark.parametrize("attach", ATTACHMENTS.values(), ids=ATTACHMENTS)
@pytest.mark.parametrize(("name", "operator"), [("a", "act_mul"), ("out", "linear_act_mul")])
@pytest.mark.parametrize("before", [True, False])
def test_something_attached_to_a_child(original, attach, name, operator, before):
    original, patched = original[0], copy.deepcopy(original[0])
    attach(original, name)
    for action in [lambda: attach(patched, name), lambda: patch(patched)][:: 1 if before else -1]:
        action()
    assert operators_in_same_call(patched, original) == {operator}
    patched.act.register_forward_hook(lambda *_: None)
    assert operators_in_same_call(patched, original) == set()


@pytest.mark.parametrize("gate", [0, 1])
def test_packed_block_keeps_no_product_in_training(device, gate):
    def forward(s, x):
        parts = s.packed(x).chunk(2, -1)
        return s.out(s.drop(s.act(parts[gate]) * parts[1 - gate]))

    original = block(forward, drop=nn.Dropout(0)).to(device)
    patched, x = copy.deepcopy(original), torch.randn(3, 8, dtype=torch.float64, device=device)
    assert patch(patched).operators == {"": "linear_glu, gated_mlp in training"}
    assert operators_in_same_call(patched, original, x) == {"gated_mlp"}
    assert operators_in_same_call(patched.eval(), original.eval(), x) == {"linear_glu"}
    patched, original = patched.train(), original.train()
    for trace in traced(patched, x):
        assert_close(run(trace, x), run(original, x))
    patched.drop.p = original.drop.p = 0.5
    assert operators_in_same_call(patched, original, x) == {"linear_glu"}
    patched.drop.p = original.drop.p = 0
    for name, operator in [("out", "linear_glu"), ("packed", "glu")]:
        for model in (patched, original):
            ATTACHMENTS["hook"](model, name)
        assert operators_in_same_call(patched, original, x) == {operator}


def test_hook_on_the_block_and_removed_hooks(patched, original):
    for model in (patched, original):
        model[0].register_forward_hook(lambda _, args, result: -result)
        model[0].act.register_forward_hook(lambda *_: None).remove()
    assert operators_in_same_call(patched[:1], original[:1]) == {"gated_mlp"}


def test_class_added_on_top_survives_unpatch(original, x):
    model = original[0]
    model.gain, expected = nn.Parameter(torch.ones(())), model(x)
    patch(model)
    parametrize.register_parametrization(model, "gain", Doubled())
    unpatch(model)
    assert model.gain == 2
    assert_same(model(x), expected)


def test_replaced_forward_is_left_alone(original):
    original[0].forward = torch.tanh
    assert patch(original).skipped == {"0": "its forward has been replaced"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(patched, original, x, reentrant):
    for model in (patched, original):
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (patched, original)))


def test_autocast(device, patched, original, x):
    with torch.autocast(device, torch.bfloat16), CalledOperators() as called:
        results = [
            run(model.float().to(device), x.float().to(device)) for model in (patched, original)
        ]
    assert called.names == {"gated_mlp"}
    for got, want in zip(*results, strict=True):
        assert got.dtype == want.dtype
        assert (got - want).norm() <= 0.03 * want.norm()


@pytest.mark.slow
def test_graphs(device, patched, original, x):
    patched, original, x = patched.to(device), original.to(device), x.to(device)
    exported = torch.export.export(patched, (x,))
    traces = traced(patched, x)
    assert "gated_mlp" in str(exported.graph)
    assert all("gated_mlp" in str(trace.inlined_graph) for trace in traces)
    compiled = torch.compile(patched, fullgraph=True)
    for form in (compiled, exported.module(), *traces, *scripted(patched)):
        assert_close(run(form, x), run(original, x))

    for model in (patched, original):
        model[0].a = nn.Sequential(model[0].a, Doubled())
        model[2].act = nn.Tanh()
    with CalledOperators() as called:
        assert_close(run(compiled, x), run(original, x))
    assert ("act_mul" in called.names) == (device == "cpu")  # A GPU's compiler fuses that itself.
