"""Writes gated blocks from ingredients that a rewrite could get wrong."""

import contextlib
import copy
import dataclasses
import linecache

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

WIDTH = 4  # Of every dimension, so that a mistaken one still fits.


class SetsState(nn.Module):
    aux = None

    def forward(self, x):
        self.aux = x.square().mean()
        return x


class WritesInput(nn.Module):
    def forward(self, x):
        x += 1
        return x


class Remembers(nn.Module):
    """It writes to what it got the call before."""

    last = None

    def forward(self, x):
        if self.last is not None:
            self.last.mul_(2)
        self.last = x
        return x


class Meddles(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.parents = change, []

    def forward(self, x):
        self.change(self.parents[0])
        return x


class Fills(nn.Module):
    def forward(self, x, log):
        log.append(x.sum())
        return x


MEDDLERS = {
    "identity": nn.Identity,
    "dropout": lambda: nn.Dropout(0.3),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "sets_state": SetsState,
    "writes_input": WritesInput,
    "remembers": Remembers,
    "changes_option": lambda: Meddles(lambda s: setattr(s, "scale", s.scale + 1)),
    "changes_activation": lambda: Meddles(lambda s: setattr(s, "act", nn.Tanh())),
    "changes_layer": lambda: Meddles(lambda s: setattr(s, "b", s.a)),
    "changes_weight": lambda: Meddles(lambda s: next(s.a.parameters()).data.mul_(2)),
    "changes_mode": lambda: Meddles(lambda s: s.train(not s.training)),
    "adds_hook": lambda: Meddles(lambda s: s.act.register_forward_hook(lambda m, a, y: -y)),
}
ACTIVATIONS = {
    "silu": nn.SiLU,
    "silu_in_place": lambda: nn.SiLU(True),
    "relu_in_place": lambda: nn.ReLU(True),
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "sigmoid": nn.Sigmoid,
    "mish": nn.Mish,
}

BEFORE = ["x = s.r(x)", "x = x * s.scale", "x *= 2", "x = s.f(x, log)", "log.append(s.scale)"]
SOURCES = [
    "g = s.a(x); v = s.b(x)",
    "v = s.b(x); g = s.a(x)",
    "g = s.a(x); v = s.r(g)",
    "g = s.a(x); v = s.b(s.r(x))",
    "g = s.a(x); v = g",
    "g = s.conv(x.mT).mT; v = s.b(x)",
    "g = s.a(x).mT; v = s.b(x).mT",
    "g = s.a(x); v = s.b(x[:1])",
    "g = s.a(x); v = s.b(x[:1]).expand(4, 4, 4)",
    "g = s.a(x); v = s.b(x).float()",
    "g = F.linear(x, s.a.weight); v = x @ s.b.weight",
    "g, v = s.p(x).chunk(2, -1)",
    "v, g = s.p(x).chunk(2, dim=2)",
    "v, g = s.p(x).chunk(2, axis=-1)",
    "v, g = torch.chunk(s.p(x).mT, chunks=2, dim=1)",
    "v, g = s.p(x).view(8, 4, 4).chunk(2)",
    "g, v = s.p(x).split(4, -1)",
    "g, v = s.p(x).split([4, 4], dim=-1)",
    "g, v = s.p(x).unflatten(-1, (2, 4)).unbind(-2)",
    "z = s.p(x); g = z[..., ::2]; v = z[..., 1::2]",
    "z = s.p(x); n = z.shape[-1] // 2; g = z[..., :n]; v = z[..., n:]",
    "z = s.p(x); g, v = z.chunk(2, -1); log.append(z)",
]
GATES = [
    "s.act({})",
    "F.silu({})",
    "F.silu({}, inplace=True)",
    "F.gelu({}, approximate='tanh')",
    "{}.sigmoid()",
    "{}.sigmoid_()",
    "torch.relu({})",
    "{}.clamp(min=0)",
    "s.act({}.clamp(max=1))",
    "s.act({} * s.scale)",
]
WRITTEN_OUT = [
    "g * torch.sigmoid(1.702 * g)",
    "g / (1 + torch.exp(-g))",
    "0.5 * g * (1 + torch.tanh(0.7978845608028654 * (g + 0.044715 * torch.pow(g, 3.0))))",
]
VALUES = ["v", "v", "(v + 1)", "v.clamp(-1, 1)", "s.r(v)", "s.b(x)", "v.detach()"]
PRODUCTS = ["h = {a} * {v}", "h = {v} * {a}", "h = torch.mul({a}, {v})", "h = {a}; h *= {v}"]
BETWEEN = ["g += 1", "v.mul_(2)", "x += 1", "s.r(g)", "log.append(torch.rand(()))", "s.r(x)"]
WHOLE = [
    "h = s.act(s.a(x)) * s.b(x)",
    "h = s.b(x) * s.act(s.a(x))",
    "h = s.act(s.a(x)) * s.b(s.r(x))",
]
AFTER = [
    "h = s.drop(h)",
    "h = s.r(h)",
    "h = h.to(s.o.weight.dtype)",
    "h = h * s.scale",
    "h += 1",
    "h = F.dropout(h, 0.5, s.training)",
    "h = h if x.sum() > 0 else -h",
    "h = h if extra is None else h + extra",
    "h = s.f(h, log)",
    "log.append(getattr(s.r, 'aux', None))",
    "log.append(h.view(-1, 4))",
    "log.append(h.stride())",
]
AFTER_NAMED = ["log.append(g)", "g += 1", "v *= 2", "h = h + v"]
ENDS = ["y = s.o(h)", "y = s.o(h)", "y = h", "x += s.o(h); y = x", "y = s.o(h); x *= 2"]


def _rarely(choices):
    return st.one_of(st.just([]), st.lists(st.sampled_from(choices), max_size=2))


@st.composite
def _forwards(draw):
    one_of = st.sampled_from
    lines, after = [*draw(_rarely(BEFORE))], AFTER
    if draw(st.integers(0, 3)) == 3:
        lines.append(draw(one_of(WHOLE)))
    else:
        lines += [draw(one_of(SOURCES)), *draw(_rarely(BETWEEN))]
        activated = draw(one_of([*(gate.format("g") for gate in GATES), *WRITTEN_OUT]))
        if draw(st.booleans()):
            lines += [f"t = {activated}", *draw(_rarely(BETWEEN))]
            activated = "t"
        lines.append(draw(one_of(PRODUCTS)).format(a=f"({activated})", v=draw(one_of(VALUES))))
        after = [*AFTER, *AFTER_NAMED]
    lines = ["log = []", *lines, *draw(_rarely(after)), draw(one_of(ENDS)), "return y, log"]
    return "def forward(s, x, extra=None):\n" + "".join(f"    {line}\n" for line in lines)


ATTACHMENTS = {
    "hook": lambda child: child.register_forward_hook(lambda m, args, y: y + 1),
    "hook_in_place": lambda child: child.register_forward_pre_hook(lambda m, a: a[0].mul_(2)),
    "frozen": lambda child: child.requires_grad_(False),
    "random_weight": lambda child: (
        hasattr(child, "weight")
        and parametrize.register_parametrization(child, "weight", nn.Dropout(0.3))
    ),
}
LAYOUTS = {
    "dense": lambda x: x.clone(),
    "permuted": lambda x: x.clone().permute(2, 0, 1),
    "sliced": lambda x: x.repeat(1, 1, 2)[..., ::2],
}
MODES = {
    "grad": lambda device: contextlib.nullcontext(),
    "no_grad": lambda device: torch.no_grad(),
    "inference": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.float16),
    "checkpoint": lambda device: contextlib.nullcontext(),
}


@dataclasses.dataclass
class Trial:
    forward: str
    meddler: str
    activation: str
    attachments: list[tuple[str, str]]
    attach_first: bool
    is_frozen: bool
    training: bool
    mode: str
    layout: str
    input_needs_grad: bool
    extra: object

    def build(self, device):
        namespace, name = {"torch": torch, "F": F}, f"<block {hash(self.forward)}>"
        linecache.cache[name] = len(self.forward), None, self.forward.splitlines(True), name
        exec(compile(self.forward, name, "exec"), namespace)
        torch.manual_seed(0)
        s = type("Random", (nn.Module,), {"forward": namespace["forward"]})()
        s.a, s.b, s.o = (
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH, False),
            nn.Linear(WIDTH, WIDTH),
        )
        s.p, s.conv = nn.Linear(WIDTH, 2 * WIDTH), nn.Conv1d(WIDTH, WIDTH, 1)
        s.act, s.r = ACTIVATIONS[self.activation](), MEDDLERS[self.meddler]()
        s.f, s.drop, s.scale = Fills(), nn.Dropout(0.3), 1.0
        getattr(s.r, "parents", []).append(s)
        dtype = torch.float32 if self.mode == "autocast" else torch.float64
        return s.to(device, dtype).train(self.training).requires_grad_(not self.is_frozen)

    def is_valid(self, device):
        """A checkpoint hides eager's errors, and must find the same computation again."""
        if self.mode != "checkpoint":
            return True
        plain = dataclasses.replace(self, mode="grad")
        results = []
        for trial in (self, plain):
            module = trial.build(device)
            trial.attach(module)
            results.append(trial.observe(module)[0]["gradients"])
        return all(a is b or torch.allclose(a, b) for a, b in zip(*results, strict=True))

    def attach(self, module):
        torch.manual_seed(1)
        for child, attachment in self.attachments:
            ATTACHMENTS[attachment](getattr(module, child))

    def observe(self, module):
        """All that a caller can see of one call and its backward."""
        torch.manual_seed(2)
        like = module.conv.bias
        leaf = like.new_empty(WIDTH, WIDTH, WIDTH).normal_().requires_grad_(self.input_needs_grad)
        x, parameters = LAYOUTS[self.layout](leaf), [*module.parameters()]
        arguments = [x] if self.extra == "missing" else [x, self.extra]
        with MODES[self.mode](like.device.type):
            if self.mode == "checkpoint":
                y, log = checkpoint(module, *arguments, use_reentrant=False)
            else:
                y, log = module(*arguments)
        aux = getattr(module.r, "aux", None)
        seen = {"y": y, "log": log, "x": x, "aux": aux, "scale": module.scale}
        tensors = [t for t in (y, x, aux, *log) if torch.is_tensor(t)]
        exact = [(t.dtype, t.stride(), t.requires_grad) for t in tensors]
        if terms := [t.double().sin().sum() for t in tensors if t.requires_grad]:
            sum(terms).backward()
        seen["gradients"] = [t.grad for t in (leaf, *parameters)]
        seen["state"] = copy.deepcopy([*module.state_dict().values()])
        generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        return seen, [exact, module.training, [state.tolist() for state in generators]]


trials = st.builds(
    Trial,
    forward=_forwards(),
    meddler=st.sampled_from([*MEDDLERS]),
    activation=st.sampled_from([*ACTIVATIONS]),
    attachments=_rarely(
        [(child, how) for child in ("a", "b", "p", "o", "act") for how in ATTACHMENTS]
    ),
    attach_first=st.booleans(),
    is_frozen=st.sampled_from([False, False, True]),
    training=st.booleans(),
    mode=st.sampled_from(["grad", *MODES]),
    layout=st.sampled_from([*LAYOUTS]),
    input_needs_grad=st.booleans(),
    extra=st.sampled_from(["missing", None, 2.0]),
)
