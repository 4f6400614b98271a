"""Everything that a model's code can reach from the model itself, as it was at one moment."""

import functools
import inspect
import logging
import re
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._runtime import torch_private as private
from fused_ops.patching._graphs.calls import is_plain, plain_key

_CONTAINERS = dict, list, set, deque
# These count by their identity alone.
_OPAQUE = (
    *(type, types.ModuleType, logging.Logger, re.Pattern, weakref.ref, type(threading.Lock())),
    *(range, types.EllipsisType, torch.finfo, torch.iinfo, torch.layout, torch.memory_format),
)


class _Same:
    """Compares by identity, and keeps the object alive so that no other can take its place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.value is self.value


def _items(container: Any) -> Iterable[Any]:
    """A live view, which follows the container's changes."""
    return container.values() if isinstance(container, dict | types.MappingProxyType) else container


class State:
    """A record of the model.

    It holds neither the model nor a tensor, so it keeps no weights alive.
    """

    def __init__(self, model: nn.Module) -> None:
        self.obstacle: str | None = None
        """Why a replay could not do what the model's code does."""
        self._tokens: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._containers: list[Any] = []
        self._objects: list[Any] = []
        self._forwards: list[Any] = []
        tensors = self._walk(model)
        self.fingerprint = tuple(self._tokens)
        """Equal for states in which the same graphs are right. It has the tensors' addresses."""
        del self._tokens, self._numbers

        # `holds` runs before each replay, so it has only loops that run in C.
        self._type, self._objects = type(model), [o for o in self._objects if o is not model]
        self._types = [*map(type, self._objects)]
        self._codes = [each.__code__ for each in self._forwards]
        self._empty = [each for each in self._containers if not each]
        views = [_items(each) for each in self._containers if each]
        self._with_tensors = [v for v in views if any(isinstance(item, Tensor) for item in v)]
        self._others = [v for v in views if not any(isinstance(item, Tensor) for item in v)]
        self._others.append([object()])  # It is out of place if any container's length changes.
        self._values = [*chain.from_iterable(self._others)]
        mixed = [*chain.from_iterable(self._with_tensors)]
        self._ids, self._kept = [*map(id, mixed)], [v for v in mixed if not isinstance(v, Tensor)]
        self._tensors = [weakref.ref(each) for each in tensors]
        self._addresses = [*map(Tensor.data_ptr, tensors)]
        self._are_alike: Any = private.likeness_test(*tensors) if tensors else lambda: True
        self._on_host = [weakref.ref(each) for each in tensors if _is_read_by_host(each)]
        self._versions = private.versions_of(each() for each in self._on_host)

    def holds(self, model: nn.Module) -> bool:
        """Whether the model is unchanged.

        It may wrongly say no, as when a number was replaced by an equal one.
        """
        if not (
            type(model) is self._type
            and not any(self._empty)
            and all(map(is_, chain.from_iterable(self._others), self._values))
            and [*map(id, chain.from_iterable(self._with_tensors))] == self._ids
            and [*map(type, self._objects)] == self._types
            and [each.__code__ for each in self._forwards] == self._codes
        ):
            return False
        tensors: list[Any] = [each() for each in self._tensors]
        return (
            self._are_alike(*tensors)  # This also finds a tensor that has died.
            and [*map(Tensor.data_ptr, tensors)] == self._addresses
            and private.versions_of(each() for each in self._on_host) == self._versions
        )

    def tensors(self) -> list[Any]:
        return [each() for each in self._tensors]

    def restorer(self) -> Callable[[], None]:
        """Gives a function that puts the present contents back into every container."""
        mutable = (each for each in self._containers if isinstance(each, _CONTAINERS))
        copies = [
            (each, [*each.items()] if isinstance(each, dict) else [*each]) for each in mutable
        ]

        def restore() -> None:
            for container, items in copies:
                before = [value for _, value in items] if isinstance(container, dict) else items
                now = [*_items(container)]
                if len(now) != len(before) or not all(map(is_, now, before)):
                    container.clear()
                    (container.extend if hasattr(container, "extend") else container.update)(items)

        return restore

    def _walk(self, model: nn.Module) -> list[Tensor]:
        pending: list[Any] = [model]
        # This keeps temporary objects alive, so that their ids stay their own.
        visited: list[Any] = []
        while pending:
            value = pending.pop()
            if is_plain(value):
                self._tokens.append(plain_key(value))
            elif id(value) in self._numbers:
                self._tokens.append(self._numbers[id(value)])
            else:
                self._numbers[id(value)] = len(visited)
                visited.append(value)
                pending += self._visit(value)
        return [each for each in visited if _has_address(each)]

    def _visit(self, value: Any) -> Iterator[Any]:
        """Notes what the value is, and yields its parts."""
        cls: Any = type(value)
        note = self._tokens.append
        note(cls)
        if isinstance(value, Tensor):
            if _has_address(value):
                note((value.data_ptr(), value.device, value.dtype, value.shape, value.stride()))
                note(private.versions_of([value])[0] if _is_read_by_host(value) else None)
            elif not hasattr(value, "__tensor_flatten__"):
                self.obstacle = "it holds a sparse, nested or unknown kind of tensor"
            if cls not in (Tensor, nn.Parameter):  # A quantised weight has further tensors.
                yield vars(value)
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            note((*value,) if isinstance(value, dict) else len(value))
            self._containers += [value] if isinstance(value, _CONTAINERS) else []
            yield from _items(value)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, slice):
            yield from (value.start, value.stop, value.step)
        elif isinstance(value, _OPAQUE) or inspect.isroutine(value) or _is_ours_or_an_operator(cls):
            note(_Same(value))
        elif hasattr(value, "__dict__") and not _has_hidden_state(cls):
            self._objects.append(value)
            self._note_class(cls)
            if isinstance(value, nn.Module):
                self._check_module(value)
            yield vars(value)
        else:
            self.obstacle = f"it holds a {cls.__name__}, whose changes cannot be seen"

    def _note_class(self, cls: type) -> None:
        """Records a class, since its methods may be replaced or reloaded, and its attributes may be
        options.
        """
        for base in cls.__mro__[:-1]:
            if (key := -id(base)) in self._numbers:
                return
            self._numbers[key] = 0
            self._containers.append(members := vars(base))
            self._tokens += (plain_key(m) if is_plain(m) else _Same(m) for m in members.values())
            if type(forward := members.get("forward")) is types.FunctionType:
                self._forwards.append(forward := inspect.unwrap(forward))
                self._tokens.append(_Same(forward.__code__))

    def _check_module(self, module: nn.Module) -> None:
        is_root = module is self._objects[0]  # Its hooks run around the replay.
        if "forward" in vars(module) or not (is_root or private.runs_only_forward(module)):
            self.obstacle = f"its {type(module).__name__} has a hook or a wrapper"


def _has_address(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and not private.has_own_dispatch(value)


def _is_read_by_host(tensor: Tensor) -> bool:
    """A graph holds a copy of any number that came from such a tensor."""
    return tensor.is_cpu and not isinstance(tensor, nn.Parameter)


def _is_ours_or_an_operator(cls: type) -> bool:
    return cls.__module__.startswith(("fused_ops.patching.", "torch._ops"))


@functools.lru_cache(maxsize=1024)
def _has_hidden_state(cls: type) -> bool:
    """Whether it has slots, or a base that is written in C, as a random generator does."""
    members = (member for base in cls.__mro__[:-1] for member in vars(base).values())
    is_hidden = types.MemberDescriptorType, types.MethodDescriptorType
    return cls is not types.SimpleNamespace and any(isinstance(m, is_hidden) for m in members)
