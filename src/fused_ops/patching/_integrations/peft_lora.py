"""Reads peft's LoRA layers, once their code has been seen to compute what this file assumes."""

import functools
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fused_ops._runtime.overrides import stock
from fused_ops._runtime.torch_private import (
    children_of,
    parameter,
    runs_only_forward,
    without_autocast,
)
from fused_ops.patching._fusing.probes import agree, probe
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._tracing.adapters import Adapter, Layer, Reader
from fused_ops.patching._tracing.calls import DROPOUT
from fused_ops.patching._tracing.guards import is_plain

_HELPERS = "_check_forward_args", "_cast_input_dtype"
_DROPOUT, _IDENTITY, _LINEAR = (stock(c.forward) for c in (nn.Dropout, nn.Identity, nn.Linear))
_FUNCTION = stock(F.linear)


def is_lora_layer(cls: type) -> bool:
    return any(c.__name__ == "LoraLayer" and c.__module__.startswith("peft.") for c in cls.__mro__)


def reader_for(layer: nn.Module, cls: type, forward: FunctionType) -> Reader:
    if isinstance(children_of(layer).get("base_layer"), nn.Embedding):
        raise UnsupportedError("it adapts an Embedding")
    functions = forward, *(getattr(cls, name, None) for name in _HELPERS)
    homes = (getattr(each, "__globals__", {}).get("__name__", "") for each in functions)
    if not all(home.startswith("peft.") for home in homes):
        raise UnsupportedError("its code is not peft's own")
    return _checked_reader(functions, forward.__code__)


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _StandIn:
    """A layer that has only the state which the reader looks at."""

    def __init__(
        self,
        helpers: Mapping[str, Any],
        base: Any,
        adapters: Mapping[str, tuple[Tensor, Tensor, float, Any]],
        **state: Any,
    ) -> None:
        vars(self).update(
            {name: MethodType(each, self) for name, each in helpers.items()},
            base_layer=base,
            lora_A={name: _Linear(each[0]) for name, each in adapters.items()},
            lora_B={name: _Linear(each[1]) for name, each in adapters.items()},
            scaling={name: each[2] for name, each in adapters.items()},
            lora_dropout={name: each[3] for name, each in adapters.items()},
            lora_variant={},
            cast_input_dtype_enabled=True,
        )
        usual = {"active_adapters": [*adapters], "disable_adapters": False, "merged": False}
        vars(self).update(usual | state)

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedError(f"it depends on `{name}`, which plain LoRA does not")


@functools.lru_cache(maxsize=64)
def _checked_reader(functions: tuple[Any, ...], _: CodeType) -> Reader:
    forward, helpers = functions[0], dict(zip(_HELPERS, functions[1:], strict=True))
    with without_autocast():
        _check_by_value(forward, helpers)

    def original(x: Tensor, weight: Any, bias: Any, a: Tensor, b: Tensor, dropout: Any) -> Any:
        base = _Linear(weight, bias) if weight is not None else lambda x: x[..., : len(b)].clone()
        return forward(_StandIn(helpers, base, {"": (a, b, 1.0, dropout)}), x)

    def obstacle(layer: Any) -> str | None:
        for name, helper in helpers.items():
            if getattr(type(layer), name) is not helper or name in layer.__dict__:
                return f"its {name} has been replaced"
        return _obstacle(layer)

    def read(layer: Any) -> Layer:
        base = children_of(layer)["base_layer"]
        if type(base) is not nn.Linear:
            return Layer(None, None, _adapters_of(layer), layer, base, original)
        weight, bias = parameter(base, "weight"), parameter(base, "bias")
        return Layer(weight, bias, _adapters_of(layer), layer, base, original)

    return Reader(obstacle, read, _has_linear_base)


def _check_by_value(forward: FunctionType, helpers: Mapping[str, Any]) -> None:
    x, base = probe(2, 3, 7, seed=0), _Linear(probe(5, 7, seed=1), probe(5, seed=2))
    adapters: dict[str, tuple[Tensor, Tensor, float, Any]] = {
        name: (probe(i, 7, seed=i), probe(5, i, seed=i + 3), i / 7, probe(7, seed=i + 6).mul)
        for i, name in enumerate(("first", "second", "idle"), 3)
    }
    terms = [s * F.linear(F.linear(drop(x), a), b) for a, b, s, drop in adapters.values()]
    states: list[tuple[dict[str, Any], list[Tensor]]] = [
        ({"active_adapters": ["first", "absent", "second"]}, terms[:2]),
        ({"disable_adapters": True}, []),
        ({"merged": True}, []),
    ]
    for state, added in states:
        if not agree(forward(_StandIn(helpers, base, adapters, **state), x), sum(added, base(x))):
            raise UnsupportedError("it computes something other than plain LoRA")


def _has_linear_base(layer: nn.Module) -> bool:
    return is_plain(children_of(layer)["base_layer"], nn.Linear, _LINEAR)


def _active(layer: Any) -> list[tuple[str, Any, Any, Any]]:
    """Each adapter's name, and its modules: `lora_A`, `lora_B` and the dropout."""
    if layer.disable_adapters or layer.merged:
        return []
    children = children_of(layer)
    a, b = children_of(children["lora_A"]), children_of(children["lora_B"])
    drop = children_of(children["lora_dropout"])
    return [(name, a[name], b[name], drop[name]) for name in layer.active_adapters if name in a]


def _obstacle(layer: Any) -> str | None:
    if not runs_only_forward(children_of(layer)["base_layer"]):
        return "its base layer has a hook"
    if F.linear is not _FUNCTION or nn.Linear.forward is not _LINEAR:
        return "F.linear or nn.Linear.forward has been replaced"
    if layer.merged and layer.disable_adapters:
        return "its next call will unmerge an adapter"
    if not layer.__dict__.get("cast_input_dtype_enabled", True):
        return "its casts of the input are switched off"
    for name, a, b, dropout in _active(layer):
        if name in layer.lora_variant:
            return f"its adapter is a {type(layer.lora_variant[name]).__name__}"
        if not (is_plain(a, nn.Linear, _LINEAR) and is_plain(b, nn.Linear, _LINEAR)):
            return "its lora_A or lora_B has a hook, or is no plain nn.Linear"
        if parameter(a, "bias") is not None or parameter(b, "bias") is not None:
            return "its adapter has a bias"
        if not isinstance(layer.scaling[name], float | int):
            return "its scale is no plain number"
        if not (is_plain(dropout, nn.Identity, _IDENTITY) or _is_plain_dropout(dropout)):
            return "its dropout has a hook, or is no plain nn.Dropout"
    return None


def _is_plain_dropout(module: Any) -> bool:
    return is_plain(module, nn.Dropout, _DROPOUT) and F.dropout is DROPOUT and not module.inplace


def _adapters_of(layer: Any) -> list[Adapter]:
    return [
        Adapter(
            parameter(a, "weight"),
            parameter(b, "weight"),
            layer.scaling[name],
            dropout.p if dropout.training and type(dropout) is nn.Dropout else 0,
        )
        for name, a, b, dropout in _active(layer)
    ]
