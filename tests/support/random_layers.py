"""Writes layers of norms, rotations, gates, residuals and losses, with pitfalls in between."""

import copy
import dataclasses
import linecache
import random
import textwrap
import warnings

import torch
import torch.nn.functional as F
from random_blocks import MEDDLERS, WIDTH, Fills
from torch import nn


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(WIDTH)), 0.1

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class OffsetNorm(Norm):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * (1 + self.weight)


class Fails(nn.Module):
    def forward(self, x):
        raise KeyError(x.shape)


def turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rotate(x, cos, sin):
    return x * cos + turn(x) * sin


# Each is a few statements, between any two of which a pitfall may come.
PARTS = [
    ["h = s.norm(h)"],
    ["h = r + h", "r = h", "h = s.norm(h)"],
    ["r = h + r", "h = s.other_norm(r)"],
    ["h = s.other_norm(s.a(h) + r)"],
    [
        "g = h.float()",
        "v = g.pow(2).mean(-1, keepdim=True)",
        "h = (g * torch.rsqrt(v + 0.5)).to(h.dtype)",
    ],
    [
        "g = h - h.mean(-1, keepdim=True)",
        "h = g / (g.square().mean(-1, True) + 0.5).sqrt() * s.norm.weight",
    ],
    ["h = rotate(h, cos, sin)"],
    ["g = turn(h)", "v = h * cos", "h = v - g * sin"],
    ["g = rotate(h, cos, sin)", "v = rotate(r, cos, sin)", "h = g * v"],
    [
        "g = s.norm(s.a(h)).transpose(0, 1)",
        "v = s.other_norm(r)",
        "h = rotate(g, cos, sin) + rotate(v, cos, sin)",
    ],
    [
        "g = h[..., :2]",
        "v = h[..., 2:]",
        "h = torch.cat([rotate(g, cos[:, :2], sin[:, :2]), v], -1)",
    ],
    ["g = s.act(s.a(h))", "v = s.b(h)", "h = s.o(g * v)"],
    ["g, v = s.p(h).chunk(2, -1)", "h = s.o(s.drop(F.gelu(g) * v))"],
]
LOSSES = [
    ["z = s.head(h)", "loss = F.cross_entropy(z.view(-1, 4), labels.view(-1))"],
    [
        "z = s.head(h)",
        "z = 3 * torch.tanh(z / 3)",
        "g = z[:, 1:].reshape(-1, z.shape[-1])",
        "loss = F.cross_entropy(g, labels[:, 1:].flatten())",
    ],
    [
        "z = s.head(h) + s.norm.weight",
        "v = z",
        "loss = nn.CrossEntropyLoss(ignore_index=2)(v.flatten(0, 1), labels.flatten())",
    ],
]
PITFALLS = [
    "{} *= 2",
    "{}.add_(1)",
    "{}[0] = 1",
    "{}.detach().mul_(2)",
    "alias = {}",
    "alias = {}.view(-1, 4)",
    "alias.mul_(2)",
    "log.append({})",
    "log.append({}.stride())",
    "log.append({}.sum())",
    "log.append(lambda: {})",
    "{0}.requires_grad and {0}.register_hook(lambda grad: 3 * grad)",
    "{0} = s.r({0})",
    "s.r({})",
    "s.f({}, log)",
    "s.kept = {}",
    "s.norm.eps += 0.1",
    "cos = -cos",
    "sin.mul_(2)",
    "s.fails({})",
    "{0} = {0} if extra is None else {0} * extra",
]
SURROUNDINGS = [
    "if s.scale > 0:\n{}",
    "if s.scale < 0:\n{}",
    "if x.sum() > 0:\n{}\nelse:\n    h = -h",
    "if extra is not None:\n{}",
    "for _ in range(2):\n{}",
    "with torch.no_grad():\n{}",
    "try:\n{}\nexcept KeyError:\n    log.append(g + v)",
    "try:\n{}\n    s.fails(h)\nexcept KeyError:\n    h = h + g",
]
ATTACHMENTS = [
    lambda child: child.register_forward_hook(lambda module, args, result: result + 1),
    lambda child: child.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    lambda child: child.register_full_backward_hook(lambda module, grads, _: None),
    lambda child: child.requires_grad_(False),
    lambda child: setattr(child, "eps", 0.7),
]


def _statements(generator, part, variables):
    lines = []
    for line in part:
        lines.append(line)
        while generator.random() < 0.25:
            lines.append(generator.choice(PITFALLS).format(generator.choice(variables)))
    text = "\n".join(lines)
    if generator.random() < 0.25:
        return generator.choice(SURROUNDINGS).format(textwrap.indent(text, "    "))
    return text


@dataclasses.dataclass
class Layer:
    seed: int

    def __post_init__(self):
        generator = random.Random(self.seed)
        parts = generator.choices(PARTS, k=generator.randint(1, 3))
        body = [
            "log, r, h, g, v, alias, z, loss = [], x, x.sin(), x + 1, x + 2, x + 3, None, None",
            *(_statements(generator, part, "hhrgv") for part in parts),
        ]
        if generator.random() < 0.4:
            body.append(_statements(generator, generator.choice(LOSSES), "zzh"))
        body.append(f"return loss, z, h, {generator.choice(['None', 'r', 'r + g'])}, log")
        header = "def forward(s, x, cos, sin, labels=None, extra=None):\n"
        self.forward = header + textwrap.indent("\n".join(body), "    ") + "\n"
        self.meddler = generator.choice([*MEDDLERS])
        children = ["norm", "other_norm", "a", "o", "act", "head"]
        count = generator.choice([0, 0, 1, 2])
        self.attachments = [
            (generator.choice(children), generator.choice(ATTACHMENTS)) for _ in range(count)
        ]
        self.attach_first, self.keep_logits, self.is_strided = (
            generator.random() < 0.5 for _ in "abc"
        )
        self.training, self.has_grad = (generator.random() < 0.8 for _ in "ab")
        self.extra = generator.choice([None, None, 2.0])

    def build(self, device):
        name = f"<layer {self.seed}>"
        linecache.cache[name] = len(self.forward), None, self.forward.splitlines(True), name
        namespace = {"torch": torch, "F": F, "nn": nn, "turn": turn, "rotate": rotate}
        exec(compile(self.forward, name, "exec"), namespace)
        torch.manual_seed(0)
        members = {"forward": namespace["forward"], "get_output_embeddings": lambda s: s.head}
        s = type("Random", (nn.Module,), members)()
        s.a, s.b, s.o, s.head = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        s.p, s.act, s.drop = nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Dropout(0.3)
        s.norm, s.other_norm, s.r = Norm(), OffsetNorm(), MEDDLERS[self.meddler]()
        s.f, s.fails, s.scale, s.kept = Fills(), Fails(), 1.0, None
        getattr(s.r, "parents", []).append(s)
        return s.to(device, torch.float64).train(self.training)

    def attach(self, module):
        for child, attachment in self.attachments:
            attachment(getattr(module, child))

    def observe(self, module):
        """All that a caller can see of one call and its backward: values, and exact facts."""
        torch.manual_seed(2)
        like = module.o.bias
        leaf = like.new_empty(WIDTH, WIDTH, WIDTH).normal_().requires_grad_()
        x = leaf.clone().transpose(0, 1) if self.is_strided else leaf.clone()
        cos, sin = (like.new_empty(WIDTH, WIDTH).normal_() for _ in "cs")
        labels = torch.randint(WIDTH, (WIDTH, WIDTH), device=like.device)
        with torch.set_grad_enabled(self.has_grad), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                loss, logits, *outputs, log = module(x, cos, sin, labels, self.extra)
            except KeyError as error:
                loss, logits, outputs, log = None, None, [], [repr(error)]
        log = [each() if callable(each) else each for each in log]
        seen = [loss, *outputs, *log, x, sin, module.kept, getattr(module.r, "aux", None)]
        tensors = [each for each in seen if torch.is_tensor(each)]
        facts = [(t.dtype, t.stride(), t.requires_grad) for t in tensors]
        facts += [each for each in seen if not torch.is_tensor(each)]
        if terms := [t.sin().sum() for t in tensors if t.requires_grad]:
            sum(terms).backward()
        values = [*tensors, *(t.grad for t in (leaf, *module.parameters()))]
        values += copy.deepcopy([*module.state_dict().values()])
        return values, [facts, module.norm.eps, torch.rand(1, device=like.device).item()], logits
