"""Calls that are made in another way during a capture, with the same result."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FEW_NUMBERS = 8


class Adjustments(TorchFunctionMode):
    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if call is torch.tensor and len(args) == 1 and kwargs.keys() - {"dtype"} == {"device"}:
            numbers = args[0] if type(args[0]) in (list, tuple) else args
            if len(numbers) <= _FEW_NUMBERS and {*map(type, numbers)} <= {bool, int, float}:
                return _filled(call(*args, **kwargs | {"device": "cpu"}), numbers, kwargs["device"])
        # In a capture, transformers spells out masks that it would else leave out. They repeat one
        # flag along each row, and the fast attention kernels need dense rows.
        mask = kwargs.get("attn_mask") if call is F.scaled_dot_product_attention else None
        if mask is not None and mask.stride(-1) != 1:
            kwargs = kwargs | {"attn_mask": mask.contiguous()}
        return call(*args, **kwargs)


def _filled(model: Tensor, numbers: Any, device: Any) -> Tensor:
    """Makes constants on the GPU.

    `torch.tensor` would copy them from the host, which no graph can hold.
    """
    result = torch.empty(model.shape, dtype=model.dtype, device=device)
    for index, number in enumerate(numbers):
        result.view(-1)[index].fill_(number)
    return result
