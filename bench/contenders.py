"""The ways to run one model. They share its weights."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn

import fused_ops
from fused_ops.comparison._copies import copy_sharing_weights

_CONVOLUTIONAL_BLOCKS = "ResnetBlock2D", "Bottleneck"


@dataclass(frozen=True)
class Contender:
    module: nn.Module
    context: Callable[[], Any] = contextlib.nullcontext
    """Around each of its steps."""


def _patched(module: nn.Module) -> nn.Module:
    assert fused_ops.patch(module, keep_logits=not hasattr(module, "generate")).fusions
    return module


def _compiled(module: Any) -> nn.Module:
    """Each repeated block and the loss, which compile sooner than the whole model."""
    names = {*(getattr(module, "_no_split_modules", None) or ()), *_CONVOLUTIONAL_BLOCKS}
    for block in module.modules():
        if type(block).__name__ in names:
            block.compile(dynamic=False)
    if hasattr(module, "generate"):
        module.loss_function = torch.compile(module.loss_function, dynamic=False)
    return module


def _with_liger(module: nn.Module) -> Contender:
    """Its patch also replaces globals of transformers, which must not reach the others."""
    from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

    names = vars(sys.modules[type(module).__module__])
    with mock.patch.dict(names):
        _apply_liger_kernel_to_instance(module)
        patched = dict(names)
    stock = {name: value for name, value in names.items() if patched[name] is not value}

    @contextlib.contextmanager
    def its_globals() -> Iterator[None]:
        names.update({name: patched[name] for name in stock})
        try:
            yield
        finally:
            names.update(stock)

    return Contender(module, its_globals)


def contenders(module: nn.Module, liger: bool, compiled: bool) -> dict[str, Contender]:
    # All are copies, since Python reads a copy's attributes a little more slowly.
    def copy() -> nn.Module:
        return copy_sharing_weights(module)

    found = {"ours": Contender(_patched(copy())), "eager": Contender(copy())}
    if liger and importlib.util.find_spec("liger_kernel"):
        found["liger"] = _with_liger(copy())
    if compiled:
        torch.compiler.reset()
        found["compile"] = Contender(_compiled(copy()))
        found["ours compiled"] = Contender(_compiled(_patched(copy())))
    return found
