"""Stops a forward that is being captured before it does what a replay could not repeat."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ops._runtime import torch_private as private
from fused_ops.patching._graphs.calls import EagerError

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = {"_to_copy", "copy_", "to"}


class Watch(private.TorchDispatchMode):  # type: ignore[misc]
    """CUDA would notice some of this too, but only by breaking the capture."""

    only_watches = True

    def __init__(self, device: torch.device, kept: Sequence[Tensor]) -> None:
        """Nothing may write to the `kept` tensors."""
        super().__init__()
        self._device = device
        self._kept = {memory_of(tensor) for tensor in kept if tensor.numel()}
        self.refusal: str | None = None
        """Why the capture must stop. It is kept here in case the forward catches the error."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if refusal := self._refusal(op, args, kwargs):
            self.refusal = refusal
            raise EagerError(refusal)
        return op(*args, **kwargs)

    def _refusal(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
        name, tensors = op.overloadpacket.__name__, _tensors_in([*args, *kwargs.values()])
        own = [each for each in tensors if each.device == self._device]
        target = kwargs.get("device")
        is_sent = target is not None and target.type == self._device.type
        for tensor in _tensors_in(private.written_arguments(op, args, kwargs)):
            if not private.has_own_dispatch(tensor) and memory_of(tensor) in self._kept:
                return "it writes to an argument or to one of the model's tensors"
        if own and _waits_for_values(op, name, args, kwargs):
            return f"it reads a tensor's values on the host, in `{name}`"
        # A number on the host travels as a kernel's argument, but a copy would read it later.
        others = [t for t in tensors if t.device != self._device and (t.dim() or name in _COPIES)]
        if (others and (own or is_sent)) or (own and target is not None and not is_sent):
            return f"it moves data between devices, in `{name}`"
        if torch.Tag.nondeterministic_seeded in op.tags and not (own or is_sent):
            return "it draws random numbers on the host"
        return None


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    items = (item for v in values for item in (v if isinstance(v, tuple | list) else [v]))
    return [item for item in items if isinstance(item, Tensor)]


def _waits_for_values(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name.startswith(("index_put", "_index_put")) or name == "index":
        masks = [each for each in _tensors_in([args[1]]) if each.dtype in (torch.bool, torch.uint8)]
        return bool(masks)
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return name in ("item", "is_nonzero") or not _READS_VALUES.isdisjoint(op.tags)
