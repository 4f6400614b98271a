"""Patches every RMS norm and rotary function of transformers. Run it to see the counts."""

import copy
import importlib
import inspect
import itertools
import linecache
import re
import types
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from helpers import CalledOperators, significant_strides
from torch import nn
from transformers_blocks import modeling_files

import fused_ops
from fused_ops._dispatch.operator import as_tuple

WIDTH, ROTARY = 16, "apply_rotary_pos_emb"
BF16, F32 = torch.bfloat16, torch.float32
DTYPES = [(F32, F32), (BF16, BF16), (BF16, F32), (F32, BF16)]


def modules_with(pattern):
    """Found by text, so that the counts do not depend on the code under test."""
    for module_name, text in modeling_files():
        if names := re.findall(pattern, text):
            try:
                module = importlib.import_module(module_name)
            except ImportError:
                continue
            yield from ((module, name) for name in names)


def outcome(module, tensors, options):
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    results = as_tuple(module(*leaves, **options))
    loss = sum((r * torch.arange(r.numel()).view(r.shape).cos()).sum() for r in results)
    trained = [t for t in (*leaves, *module.parameters()) if t.requires_grad]
    return results, torch.autograd.grad(loss, trained, materialize_grads=True)


def runs_fused(original, patched, tensors, **options):
    """Asserts that results, their layouts and gradients stay."""
    expected, expected_grads = outcome(original, tensors, options)
    with CalledOperators() as called:
        actual, actual_grads = outcome(patched, tensors, options)
    is_wide = all(t.dtype == F32 for t in (*tensors, *original.parameters()))
    for got, want in zip(actual, expected, strict=True):
        assert significant_strides(got) == significant_strides(want), original
    for got, want in zip((*actual, *actual_grads), (*expected, *expected_grads), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), original
        assert (got - want).norm() <= (2e-6 if is_wide else 2e-2) * want.norm(), original
    return bool(called.names)


def build_norm(cls):
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    config = types.SimpleNamespace(hidden_size=WIDTH, rms_norm_eps=1e-2, eps=1e-2)

    def argument(name):
        if name == "config":
            return config
        return 1e-2 if "eps" in name else 1 if "groups" in name else WIDTH

    needed = (p for p in parameters if "eps" in p.name or p.default is p.empty)
    norm = cls(**{p.name: argument(p.name) for p in needed if p.kind <= p.POSITIONAL_OR_KEYWORD})
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


def sweep_norms():
    """The names of the classes, by what became of them."""
    found = defaultdict(list)
    for module, name in modules_with(r"\nclass (\w*(?:RMS\w*|T5LayerNorm))\("):
        cls = getattr(module, name)
        _, *inputs = inspect.signature(cls.forward).parameters.values()
        count = sum(p.default is p.empty for p in inputs)
        tensors = [torch.randn(3, 2, WIDTH).transpose(0, 1).requires_grad_() for _ in range(count)]
        try:
            original = build_norm(cls)
            original(*tensors)
        except Exception:  # It needs a real config, or other inputs.
            found["not built"].append(name)
            continue
        patched = copy.deepcopy(original)
        report = fused_ops.patch(patched, only="norm")
        ran = [
            runs_fused(original.to(weights), patched.to(weights), [t.to(dtype) for t in tensors])
            for dtype, weights in DTYPES
            if dtype == weights or not list(original.children())
        ]
        reason = report.refusals[0].reason if report.refusals else "it is no norm"
        found["patched" if all(ran) else reason].append(name)
    return found


def caller_of(module):
    """A module whose forward looks the function up as the attention layers do."""
    source = f"def forward(self, *args, **kwargs): return {ROTARY}(*args, **kwargs)"
    linecache.cache["<caller>"] = len(source), None, [source], "<caller>"
    code = compile(source, "<caller>", "exec").co_consts[0]
    return type(
        module.__name__, (nn.Module,), {"forward": types.FunctionType(code, vars(module))}
    )()


def layers_calling(module):
    """Without their parameters, which take a config to build."""
    source = Path(module.__file__).read_text()
    for text in re.split(r"\n(?=class )", source)[1:]:
        cls = getattr(module, re.match(r"class (\w+)", text)[1])
        if f"{ROTARY}(" in text.split("\n\n\n")[0] and issubclass(cls, nn.Module):
            nn.Module.__init__(layer := object.__new__(cls))
            yield layer


def rotary_calls(caller):
    """Each way of calling it that works: whole or part of the head, one tensor or two."""
    for count, size, is_transposed in itertools.product((1, 2), (WIDTH, WIDTH // 2), (True, False)):
        heads = [torch.randn(2, 5, n, WIDTH) for n in (4, 2)[:count]]
        heads = [x.transpose(1, 2) if is_transposed else x for x in heads]
        for leading, options in [((2, 5), {}), ((2, 5), {"unsqueeze_dim": 2}), ((5,), {})]:
            tensors = [x.requires_grad_() for x in heads], list(torch.randn(2, *leading, size))
            try:
                caller(*tensors[0], *tensors[1], **options)
            except Exception:
                continue
            yield *tensors, options


def sweep_rotary():
    """The names of the models, by what became of their function."""
    found = defaultdict(list)
    for module, _ in modules_with(rf"\ndef ({ROTARY})\("):
        name, original, patched = (
            module.__name__.split(".")[2],
            caller_of(module),
            caller_of(module),
        )
        report = fused_ops.patch(patched, only="rotary")
        ran = [
            runs_fused(
                original,
                patched,
                [*(x.to(a) for x in heads), *(t.to(b) for t in tables)],
                **options,
            )
            for heads, tables, options in rotary_calls(original)
            for a, b in DTYPES[:3]
        ]
        if not report.fusions:
            found[report.refusals[0].reason if report.refusals else "no reason"].append(name)
        elif not ran or not all(ran):
            found["these calls do not reach the operator"].append(name)
        elif not all(
            fused_ops.patch(layer, only="rotary").fusions for layer in layers_calling(module)
        ):
            found["an attention layer is not patched"].append(name)
        else:
            found["patched"].append(name)
    return found


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(f"transformers {transformers.__version__}")
    for title, found in (("RMS norms", sweep_norms()), ("Rotary functions", sweep_rotary())):
        total = sum(map(len, found.values()))
        print(f"{title}: patched {len(found.pop('patched'))} of {total}")
        for reason, names in found.items():
            print(f"  {len(names)}, {reason}: {', '.join(names)}")
