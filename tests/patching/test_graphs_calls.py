"""`graphs=True` replays a module's calls, and nothing in a replay goes stale."""

import contextlib
import copy
import gc
import itertools
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import CalledOperators, assert_same
from recorded_graphs import graphs_on, outcomes
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from fused_ops import compare, patch, unpatch
from fused_ops.patching._graphs import cuda, replayer
from fused_ops.patching._graphs.replayer import MOST_GRAPHS, replayer_of

FIRST = "it is the first call with such arguments"
SECONDS = cuda.seconds


@pytest.fixture(autouse=True)
def without_gradients(request):
    with graphs_on(request.node.callspec.params.get("device")), torch.no_grad():
        yield


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Net(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.blocks, self.drop = nn.ModuleList([Gated(), Gated()]), nn.Dropout(0.5)
        self.register_buffer("shift", torch.randn(16))
        self.config, self.table = SimpleNamespace(scales=[2.0, 3.0]), torch.ones(())
        self.steps, self.log = 0, []

    def forward(self, x, factor=1):
        for block, scale in zip(self.blocks, self.config.scales, strict=False):
            x = x + scale * block(x)
        return {"y": self.drop(x + self.shift) * factor * self.table + self.offset, "count": 2}


def twins(device, forward=None):
    """With graphs and without."""
    cls = type("Net", (Net,), {"forward": forward}) if forward else Net
    model = cls().to(device).eval()
    plain = copy.deepcopy(model)
    patch(model, graphs=True), patch(plain)
    return model, plain


def same_calls(models, *options, count=3, rows=4):
    """Asserts that they agree, also on what they draw, and gives the first one's outcomes."""
    parameter, results = next(models[0].parameters()), []
    for model in models:
        torch.manual_seed(1), random.seed(1)
        inputs = [torch.randn(rows, 16).to(parameter) for _ in range(count)]
        found = [model(x, *options) for x in inputs]
        results.append(
            [
                found,
                inputs,
                torch.rand(3).to(parameter),
                torch.rand_like(parameter),
                random.random(),
            ]
        )
    assert_close(*results)
    return outcomes(models[0])


def test_replays_from_the_second_call(device):
    models = twins(device)
    with CalledOperators() as called:
        assert same_calls(models[:1] * 2, count=1) == {FIRST: 1, "replayed": 1}
    assert called.operators() == ["gated_mlp"] * 4 or device == "cpu"
    assert same_calls(models) == {"replayed": 3}
    with torch.inference_mode():
        assert same_calls(models) == {"replayed": 3}
    for options, rows in ([2], 4), ([2.0], 4), ([], 5):
        assert same_calls(models, *options, rows=rows) == {FIRST: 1, "replayed": 2}
    assert len(replayer_of(models[0]).graphs) == 4


def test_capture_in_inference_mode(device):
    models = twins(device)
    with torch.inference_mode():
        assert same_calls(models) == {FIRST: 1, "replayed": 2}
    assert same_calls(models) == {"replayed": 3}


@pytest.mark.parametrize("autocast", [False, True])
def test_written_weights_count_without_a_new_capture(device, autocast):
    models, weights = twins(device), Net().state_dict()
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert same_calls(models)["replayed"] >= 2
        for model in models:
            for name, parameter in model.named_parameters():
                parameter.copy_(weights[name])
    assert len(replayer_of(models[0]).graphs) == 1


def seeded(change):
    def run(model):
        torch.manual_seed(5)
        change(model)

    return run


def like(model):
    return model.shift.device


CHANGES = {
    "parameter": lambda m: setattr(m.blocks[0].up, "bias", nn.Parameter(m.shift + 1)),
    "data": lambda m: setattr(m.blocks[0].up.weight, "data", m.blocks[0].up.weight * 2),
    "transposed": lambda m: setattr(m.blocks[0].up.weight, "data", m.blocks[0].up.weight.T),
    "no_bias": lambda m: setattr(m.blocks[1].down, "bias", None),
    "buffer": lambda m: setattr(m, "shift", m.shift + 1),
    "assigned": lambda m: m.load_state_dict(Net().to(like(m)).state_dict(), assign=True),
    "child": lambda m: m.blocks.__setitem__(1, Gated().to(like(m))),
    "fewer_children": lambda m: m.blocks.pop(1),
    "moved": lambda m: m.cpu().to(m.home),
    "cast": lambda m: m.double(),
    "training": lambda m: m.train(),
    "list_in_config": lambda m: m.config.scales.reverse(),
    "config": lambda m: setattr(m, "config", SimpleNamespace(scales=[2.0, 5.0])),
    "new_attribute": lambda m: setattr(m, "offset", 1.0),
    "number_on_the_host": lambda m: m.table.add_(1),
    "class_of_child": lambda m: setattr(m.drop, "__class__", nn.Tanh),
    "root_hook": lambda m: m.register_forward_hook(lambda _, __, result: -result["y"]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_gives_a_new_graph(device, name):
    models = twins(device)
    for model in models:
        model.home = device
    same_calls(models)
    for model in models:
        seeded(CHANGES[name])(model)
    assert same_calls(models, count=4)["replayed"] >= 3


def test_equal_replacement_is_watched_too(device):
    models = twins(device)
    same_calls(models)
    for change in (lambda c: setattr(c, "scales", [*c.scales]), lambda c: c.scales.pop()):
        for model in models:
            change(model.config)
        assert same_calls(models) == {"replayed": 3}
    assert len(replayer_of(models[0]).graphs) == 2


def test_changed_class(device, monkeypatch):
    models = twins(device)
    same_calls(models)
    monkeypatch.setattr(Net, "offset", 2.0)
    assert same_calls(models) == {"replayed": 3}
    monkeypatch.setattr(Gated, "forward", lambda self, x: self.up(x))
    assert same_calls(models) == {"replayed": 3}
    monkeypatch.setattr(Gated.forward, "__code__", (lambda self, x: self.down(x)).__code__)
    assert same_calls(models) == {"replayed": 3}


def test_earlier_state_keeps_its_graph(device):
    models = twins(device)
    for training in (False, True) * 3:
        assert same_calls([model.train(training) for model in models])["replayed"] >= 2
    assert len(replayer_of(models[0]).graphs) == 2


def test_hooks_always_run(device):
    models, calls = twins(device), []
    same_calls(models)
    hook = models[0].blocks[0].up.register_forward_hook(lambda *_: calls.append(1))
    assert same_calls(models) == {"its Linear has a hook or a wrapper": 3}
    assert len(calls) == 3
    hook.remove()
    assert same_calls(models) == {"replayed": 3}


class Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def global_hook():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield


@pytest.mark.parametrize("context", [Mode, global_hook, torch.enable_grad])
def test_context_makes_it_eager(device, context):
    models = twins(device)
    same_calls(models)
    with context():
        assert "replayed" not in same_calls(models)


def test_settings_have_graphs_of_their_own(device):
    models = twins(device)
    same_calls(models)
    for context in torch.autocast(device, torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
        with context:
            assert same_calls(models) == {FIRST: 1, "replayed": 2}


def counts(self, x):
    self.steps += 1
    return x * self.steps


def logs(self, x):
    self.log.append(x.sum())
    return x * sum(self.log)


def counts_then_reads(self, x):
    self.steps += 1
    return x * (x.sum().item() + self.steps)


def catches(self, x):
    with contextlib.suppress(Exception):
        x = x * x.sum().item()
    return x + 1


def writes_buffer(self, x):
    return x + self.shift.add_(1)


def makes_list(self, x):
    return x + torch.tensor([1.0] * 16, device=x.device)


def waits(self, x):
    self.steps += 1
    result = x * self.steps
    torch.cuda.current_stream().synchronize()
    return result


EAGER = {
    "counter": (counts, "it changes the model's attributes"),
    "feature_cache": (logs, "it changes the model's attributes"),
    "python_random": (lambda self, x: x * random.random(), "it changes the model's attributes"),
    "item": (counts_then_reads, "it reads a tensor's values on the host"),
    "caught": (catches, "it reads a tensor's values on the host"),
    "branch": (lambda self, x: x + 1 if x.sum() > 0 else -x, "it reads a tensor's values"),
    "mask": (lambda self, x: x[x > 0], "it reads a tensor's values"),
    "buffer": (writes_buffer, "it writes to"),
    "count_on_the_host": (lambda self, x: x * self.table.add_(1), "it writes to"),
    "argument": (lambda self, x: x.relu_() + 1, "it writes to"),
    "returns_argument": (lambda self, x: x[1:], "it returns an argument"),
    "returns_weight": (lambda self, x: (x + 1, self.shift), "it returns an argument"),
}
EAGER_ON_GPU = {
    "to_host": (lambda self, x: x.cpu().to(x), "it moves data between devices"),
    "from_host": (lambda self, x: x + torch.ones(16).to(x), "it moves data between devices"),
    "draws_on_host": (lambda self, x: x * torch.rand(()), "it draws random numbers on the host"),
    "tolist": (lambda self, x: x * x.sum(0).tolist()[0], "it"),
    "from_list": (makes_list, "it"),
    "waits": (waits, "it does what no CUDA graph can hold"),
}


@pytest.mark.parametrize("name", EAGER | EAGER_ON_GPU)
def test_failed_capture_leaves_no_trace(device, name):
    if name in EAGER_ON_GPU and device == "cpu":
        pytest.skip("only a GPU has a host apart from it")
    forward, reason = (EAGER | EAGER_ON_GPU)[name]
    models = twins(device, forward)
    found = same_calls(models, count=4)
    assert found.pop(FIRST) == 1
    assert all(each.startswith(reason) for each in found), found
    assert_close(*([m.steps, m.log, m.shift, m.table] for m in models))
    assert same_calls([model.train() for model in twins(device)])["replayed"] == 2


def test_constants_are_captured(device):
    def forward(self, x):
        halves = torch.tensor([0.5, 2], device=x.device, dtype=x.dtype).repeat(8)
        return x * halves + torch.tensor(3, device=x.device)

    assert same_calls(twins(device, forward)) == {FIRST: 1, "replayed": 2}


def test_hidden_state_makes_it_eager(device):
    models = twins(device, lambda self, x: x * next(self.counter))
    for model in models:
        model.counter = itertools.count()
    assert "replayed" not in same_calls(models)


def test_changed_argument_list(device):
    def forward(self, x, features):
        features.append(x + 1)
        return x * 2

    model, x = twins(device, forward)[0], torch.ones(4, device=device)
    for _ in range(3):
        model(x, features := [])
        assert_same(features, [x + 1])


def test_interrupt(device):
    def forward(self, x):
        self.steps += 1
        if interrupts:
            raise interrupts.pop()
        self.steps -= 1
        return x * 2

    interrupts, models = [], twins(device, forward)
    same_calls(models, count=1)
    interrupts.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        same_calls(models, count=1)
    assert models[0].steps == 0
    assert same_calls(models) == {"replayed": 3}


def test_no_memory_for_a_capture(device):
    def forward(self, x):
        if is_short:
            raise is_short.pop()
        return x * 2

    is_short, models = [], twins(device, forward)
    same_calls(models, count=1)
    is_short.append(torch.OutOfMemoryError())
    assert same_calls(models) == {"there was no memory for its graph": 3}


def test_slower_graph_is_dropped(device):
    models, seconds = twins(device), iter([0.03, 0.02])
    with mock.patch.object(cuda, "seconds", lambda *_: next(seconds)):
        assert same_calls(models) == {FIRST: 1, "its graph is slower than the eager call": 2}
    assert not replayer_of(models[0]).graphs


def test_timing_leaves_the_random_stream_alone(gpu):
    with mock.patch.object(cuda, "seconds", SECONDS):
        assert sum(same_calls([model.train() for model in twins(gpu)]).values()) == 3


def test_threads(device):
    def run(seed):
        with torch.no_grad():
            x = torch.full((4, 16), seed / 7, device=device)
            barrier.wait()
            for _ in range(20):
                assert_close(model(x), plain(x))

    (model, plain), barrier = twins(device), threading.Barrier(3)
    same_calls([model, plain])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert outcomes(model)["replayed"] >= 1


def test_other_stream_capture_or_device(gpu):
    models, x = twins(gpu), torch.randn(4, 16, device=gpu)
    same_calls(models)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert "replayed" not in same_calls(models)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = models[0](x)
    x.normal_()
    graph.replay()
    assert_close(result, models[1](x))
    outcomes(models[0])
    assert same_calls([model.cpu() for model in models]) == {"its arguments are not on a GPU": 3}


def test_old_graphs_go_and_useless_captures_stop(device):
    model = twins(device, lambda self, x: x * 2)[0]
    for rows in range(1, 100):
        model(torch.ones(rows, device=device))
    assert outcomes(model) == {FIRST: 99}
    for rows in range(1, 100):
        model(torch.ones(rows, device=device))
    assert outcomes(model)["replayed"] <= 5
    replayer_of(model)._credit = replayer._CAPTURE_COST
    for rows in range(100, 105 + MOST_GRAPHS):
        for _ in range(24):
            model(torch.ones(rows, device=device))
    assert len(replayer_of(model).graphs) == MOST_GRAPHS


def test_nothing_keeps_the_weights_alive(device):
    models = twins(device)
    same_calls(models)
    model, weight = models[0], weakref.ref(models[0].blocks[0].up.weight)
    model.blocks[0].up.weight = nn.Parameter(weight() + 1)
    assert weight() is None
    weight = weakref.ref(model.blocks[1].up.weight)
    graph = weakref.ref(next(iter(replayer_of(model).graphs.values())))
    gc.disable()
    try:
        del model, models
        assert graph() is weight() is None
    finally:
        gc.enable()


def test_unpatch_frees_the_memory(gpu):
    def reserved():
        gc.collect(), torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    same_calls(twins(gpu))  # cuBLAS keeps a workspace for the capturing stream.
    models = twins(gpu)
    before = reserved()
    same_calls(models, rows=2**20)
    assert reserved() > before + 2**26
    unpatch(models[0])
    assert reserved() <= before + 2**21


def test_copies_and_later_patches(device):
    model, plain = twins(device)
    same_calls([model, plain])
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert same_calls([twin, plain]) == {FIRST: 1, "replayed": 2}
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), plain.shift[None]
    assert_close(compiled(x), plain(x))
    patch(model)
    assert not same_calls([model, plain])


def test_compare_says_what_was_replayed(device):
    model, x = twins(device)[0], torch.randn(4, 16, device=device)
    result = compare(model, x)
    assert (result.graphs, result.operators) == ({"replayed": 1}, {"gated_mlp": 2})
    assert result.outputs.largest < 1e-4
    with torch.enable_grad():
        assert "1 × not replayed, since gradients are enabled" in str(compare(model, x))


@pytest.mark.parametrize("graphs", [1, "yes"])
def test_option_must_be_a_bool(graphs):
    with pytest.raises(TypeError, match="graphs must be a bool"):
        patch(Net(), graphs=graphs)
