"""Copies a model so that running the copy cannot reach the original."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fused_ops._runtime.torch_private import uncompiled
from fused_ops.comparison._calls import tensors_in

_DEEPEST = 8  # This limits how many wrappers around wrappers are followed.


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """A copy whose parameters share the model's memory, but have their own gradients and hooks.

    Nothing in it is compiled, and the wrappers around its methods call the copy.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():  # deepcopy refuses a tensor with a history.
        kept = tensors_in([*vars(module).values()])
        memo |= {id(tensor): tensor.detach().clone() for tensor in kept if tensor.grad_fn}
        # These are the weights that accelerate has offloaded.
        hook = vars(module).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if (stored := getattr(each, "weights_map", None)) is not None:
                memo[id(stored)] = stored
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            memo[id(parameter)] = twin = nn.Parameter(parameter.detach(), parameter.requires_grad)
            vars(twin).update(vars(parameter))
        elif not parameter.requires_grad:  # Such as a quantised one. deepcopy does the others.
            memo[id(parameter)] = parameter
    for module in reversed([*model.modules()]):
        if uncompiled(module) is not module:
            memo[id(module)] = copy.deepcopy(uncompiled(module), memo)
        elif type(module).__name__.endswith(("ScriptModule", "TracedModule")):
            memo[id(module)] = _copy_of_script(module)
    result: nn.Module = copy.deepcopy(model, memo)
    twins = {id(each): memo[id(each)] for each in model.modules() if id(each) in memo}
    for members in map(vars, result.modules()):
        members.update({name: _rebound(each, twins) for name, each in members.items()})
    return result


def _copy_of_script(module: nn.Module) -> nn.Module:
    """Copies a scripted module.

    `deepcopy` clones the parameters, and gradients would flow back through those clones to the
    original's.
    """
    with torch.no_grad():
        twin = copy.deepcopy(module)
    for own, original in zip(twin.parameters(), module.parameters(), strict=True):
        own.requires_grad_(original.requires_grad)
    return twin


def _rebound(value: Any, twins: Mapping[int, nn.Module], depth: int = _DEEPEST) -> Any:
    """deepcopy leaves a function as it is, even if it encloses a module or its bound method."""
    if id(value) in twins or not depth:
        return twins.get(id(value), value)
    again: Any = functools.partial(_rebound, twins=twins, depth=depth - 1)
    if type(value) is MethodType:
        return MethodType(again(value.__func__), again(value.__self__))
    if type(value) is functools.partial:
        parts: Any = [*map(again, (value.func, *value.args))]
        is_same = all(new is old for new, old in zip(parts, (value.func, *value.args), strict=True))
        return value if is_same else functools.partial(*parts, **value.keywords)
    if type(value) is not FunctionType:
        return value
    if uncompiled(value) is not value:
        return again(uncompiled(value))
    cells = tuple(_cell_with(again, cell) for cell in value.__closure__ or ())
    if all(new is old for new, old in zip(cells, value.__closure__ or (), strict=True)):
        return value
    twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    twin.__kwdefaults__ = value.__kwdefaults__
    vars(twin).update({name: again(each) for name, each in vars(value).items()})
    return twin


def _cell_with(change: Callable[[Any], Any], cell: CellType) -> CellType:
    if cell == CellType() or (changed := change(cell.cell_contents)) is cell.cell_contents:
        return cell
    return CellType(changed)


class ReachesOriginalError(Exception):
    pass


class Shield(TorchFunctionMode):
    """Stops a copy before it uses a parameter or a buffer that only the original should have."""

    def __init__(self, original: nn.Module, twin: nn.Module) -> None:
        super().__init__()
        theirs, own = ({*map(id, (*m.parameters(), *m.buffers()))} for m in (original, twin))
        self._forbidden = theirs - own

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._forbidden.isdisjoint(map(id, tensors_in((args, kwargs)))):
            raise ReachesOriginalError
        return function(*args, **kwargs or {})
