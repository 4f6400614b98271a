"""nn.GEGLU, nn.SwiGLU and nn.GatedMLP."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import Doubled, assert_same, scripted, traced
from torch.nn.utils import parametrize
from torch.testing import assert_close

from fused_ops import nn

MODULES = {
    "GEGLU": lambda: nn.GEGLU(16, 24),
    "SwiGLU": lambda: nn.SwiGLU(16, 24, bias=False),
    "GatedMLP": lambda: nn.GatedMLP(16, 24, "gelu_tanh", bias=True),
}
over_modules = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


def plain(module, x):
    if isinstance(module, nn.GatedMLP):
        return module.down_proj(F.gelu(module.gate_proj(x), approximate="tanh") * module.up_proj(x))
    value, gate = module.proj(x).chunk(2, -1)
    return value * getattr(F, module.activation)(gate)


def result_and_parameter_grads(module, x):
    result = module(x)
    return [result, *torch.autograd.grad(result.float().square().sum(), list(module.parameters()))]


@pytest.mark.parametrize("name", ["GEGLU", "SwiGLU"])
@pytest.mark.parametrize("autocast", [False, True])
def test_matches_diffusers(device, name, autocast):
    activations = pytest.importorskip("diffusers.models.activations")
    theirs, ours = (getattr(home, name)(320, 1280).to(device) for home in (activations, nn))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 1024 if device == "cuda" else 16, 320, device=device)
    exact = result_and_parameter_grads(copy.deepcopy(theirs).double(), x.double())
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        results = [result_and_parameter_grads(module, x) for module in (ours, theirs)]
    for got, want, truth in zip(*results, exact, strict=True):
        assert got.dtype == want.dtype
        assert (got - truth).norm() <= max(1.1 * (want - truth).norm(), 1e-6 * truth.norm())


def test_gated_mlp_has_the_keys_of_a_llama_mlp():
    shapes = {key: tuple(t.shape) for key, t in nn.GatedMLP(8, 24, "silu").state_dict().items()}
    assert shapes == {
        "gate_proj.weight": (24, 8),
        "up_proj.weight": (24, 8),
        "down_proj.weight": (8, 24),
    }


@over_modules
def test_every_form_is_fused(device, make):
    module, x = make().to(device), torch.randn(3, 16, device=device)
    name = "gated_mlp" if isinstance(module, nn.GatedMLP) else "linear_glu"
    expected = result_and_parameter_grads(module, x)
    assert_close(expected[0], plain(module, x))
    assert expected[0].grad_fn.name().lower() == name.replace("_", "") + "backward"

    graphs = []
    compiled = torch.compile(module, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    scripts = [*scripted(module), *traced(module, x)]
    exported = torch.export.export(module, (x,)).run_decompositions()
    for form in (compiled, *scripts, exported.module(), pickle.loads(pickle.dumps(module))):
        assert_same(result_and_parameter_grads(form, x), expected)
    assert all(f"fused_ops::{name}(" in str(form.inlined_graph) for form in scripts)
    assert all(f"fused_ops.{name}" in str(form.graph) for form in (graphs[0], exported))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


def wrap(module, name):
    setattr(module, name, torch.nn.Sequential(getattr(module, name), Doubled()))


CHANGES = {
    "hook": lambda child: child.register_forward_hook(lambda _, args, result: 2 * result),
    "pre_hook": lambda child: child.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "parametrised": lambda child: parametrize.register_parametrization(child, "weight", Doubled()),
    "own_forward": lambda child: setattr(child, "forward", lambda x: 2 * F.linear(x, child.weight)),
    "subclass": lambda child: setattr(
        child, "weight", torch.nn.Parameter(child.weight.detach().as_subclass(Doubling))
    ),
}


@over_modules
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_to_a_child_take_effect(make, change):
    x = torch.randn(3, 16)
    for name, _ in make().named_children():
        module = make()
        before = module(x)
        change(getattr(module, name))
        assert_close(module(x), plain(module, x))
        assert not torch.allclose(module(x), before)


@over_modules
def test_wrapped_child_is_scripted_and_compiled(make):
    module, x = make(), torch.randn(3, 16)
    scripted(module)
    wrap(module, next(module.named_children())[0])
    for form in (
        module,
        *scripted(module),
        torch.compile(module, fullgraph=True, backend="eager"),
    ):
        assert_close(form(x), plain(module, x))


def test_backward_and_global_hooks_run():
    module, x, seen = nn.GEGLU(4, 4), torch.randn(4, requires_grad=True), []
    with module.proj.register_full_backward_hook(lambda *_: seen.append("backward")):
        module(x).sum().backward()
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        module(x)
    assert seen == ["backward", module.proj, module]
