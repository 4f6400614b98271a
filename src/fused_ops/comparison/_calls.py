"""Runs a user's call on copies, so that the model and the arguments stay as they are."""

import copy
import dataclasses
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fused_ops._runtime.torch_private import without_autocast


def tensors_by_path(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_by_path(item, (*path, key))
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        yield from tensors_by_path(fields, path)


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (tensor for _, tensor in tensors_by_path(value))


def _is_dense(weight: Tensor) -> bool:
    return weight.layout == torch.strided and not weight.is_meta


def take_gradients(model: nn.Module) -> list[Tensor | None]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [parameter.grad for parameter in trained]
    for parameter in trained:
        parameter.grad = None
    return gradients


class Call:
    """A forward, and a backward if an output needs a gradient."""

    def __init__(
        self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.method, self._arguments = method, (args, kwargs)
        devices = (t.device for t in (*tensors_in(self._arguments), *model.parameters()))
        self.device = next(
            (d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu")
        )
        self._output_gradients: dict[tuple[Any, ...], Tensor] = {}
        weights = (p.detach() for p in model.parameters() if type(p) is nn.Parameter)
        self._backups = [(w, w.to("cpu", copy=True)) for w in weights if _is_dense(w)]

    @contextmanager
    def replayable(self) -> Iterator[None]:
        """Puts back the random generators, and any weight that a forward has written to."""
        state = random.getstate()
        devices: list[int] | None = [] if self.device.type == "cpu" else None  # None is all.
        try:
            with torch.random.fork_rng(devices, device_type=self.device.type):
                yield
        finally:
            random.setstate(state)
            for weight, backup in self._backups:
                if not torch.equal(weight, backup.to(weight.device)):
                    weight.data.copy_(backup)

    def fresh_arguments(self) -> tuple[Any, list[Tensor]]:
        """Copies the arguments, since a model may write to them, as to its cache.

        Also returns the leaves that receive their gradients.
        """
        originals = {id(tensor): tensor for tensor in tensors_in(self._arguments)}
        leaves = {key: t.detach().requires_grad_(t.requires_grad) for key, t in originals.items()}
        memo = {key: leaf.clone() for key, leaf in leaves.items()}
        return copy.deepcopy(self._arguments, memo), [*leaves.values()]

    def run(self, model: nn.Module, arguments: Any) -> dict[Any, Tensor]:
        """Returns the outputs by their paths.

        If there is a loss, the backward starts from it alone.
        """
        args, kwargs = arguments
        outputs = dict(tensors_by_path(getattr(model, self.method)(*args, **kwargs)))
        roots = [
            each for each in outputs.values() if each.requires_grad and torch.is_grad_enabled()
        ]
        roots = [root for root in roots if root.dim() == 0] or roots
        if roots:
            with without_autocast():
                torch.autograd.backward(roots, [*map(self._gradient_for, roots)])
        torch.clear_autocast_cache()  # As the end of a step would.
        return {path: output.detach() for path, output in outputs.items()}

    def _gradient_for(self, output: Tensor) -> Tensor:
        """A random gradient. Ones would hide errors, since a norm's outputs have a constant sum."""
        if output.dim() == 0:
            return torch.ones_like(output)
        key = output.shape, output.dtype, output.device
        if key not in self._output_gradients:
            self._output_gradients[key] = torch.randn_like(output)
        return self._output_gradients[key]

    def seconds(self, model: nn.Module) -> float:
        arguments, _ = self.fresh_arguments()
        self._wait()
        start = time.perf_counter()
        self.run(model, arguments)
        self._wait()
        elapsed = time.perf_counter() - start
        take_gradients(model)
        return elapsed

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
