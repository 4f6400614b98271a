"""The kernels that a decoding step gets inside its graph, where choosing them costs no time.

Each such graph is compared with the eager step before it is used.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fused_ops._runtime import torch_private as private
from fused_ops._runtime.library import has_kernels
from fused_ops.patching._graphs.calls import EagerError
from fused_ops.patching._graphs.watch import memory_of

_append = private.operator("_append_to_cache")
_attend = private.operator("_few_queries_attention")
# It is F.linear, by our kernel for few rows where that suits.
_linear = private.operator("_gated_mlp_last_layer")
_FEW_ROWS = 8
_READS_NO_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.stride, Tensor.is_contiguous),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
}


def append_to_cache(
    keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, position: Tensor
) -> None:
    tensors = keys, values, new_keys, new_values, position
    if not (_suit_our_kernels(*tensors) and _append(*tensors)):
        keys.index_copy_(2, position.view(1), new_keys)
        values.index_copy_(2, position.view(1), new_values)


class DecodingKernels(TorchFunctionMode):
    """Under a mask, transformers may copy the whole cache once for each head that shares it.

    That copy is put off here. Attention reads the cache itself, and any other use makes the copy.
    """

    def __init__(self, cache_memory: Tensor) -> None:
        super().__init__()
        self._cache_address = memory_of(cache_memory)
        self._unmade: Any = WeakIdKeyDictionary()
        """For each copy that has no values yet, the expanded cache that it stands for."""
        self._unread: dict[int, Tensor] = {}
        """Those expanded caches whose copy nothing was seen to read. A C++ extension may have."""

    def __exit__(self, error_type: Any, *rest: Any) -> None:
        super().__exit__(error_type, *rest)  # type: ignore[no-untyped-call]
        if self._unread and not error_type:
            raise EagerError("it hands its keys or values to code that cannot be seen")

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if call in _READS_NO_VALUES:
            return call(*args, **kwargs)
        is_attention = call is F.scaled_dot_product_attention and len(args) == 3
        if is_attention and (result := self._attention(*args, **kwargs)) is not None:
            return result
        for value in private.flatten_tree((args, kwargs))[0] if self._unmade else ():
            if (
                isinstance(value, Tensor)
                and (expanded := self._unmade.pop(value, None)) is not None
            ):
                value.view(expanded.shape).copy_(expanded)
                self._unread.pop(id(expanded), None)
        if call is Tensor.reshape and not kwargs and self._repeats_heads(*args):
            copy = args[0].new_empty(args[1:])
            self._unmade[copy] = self._unread[id(args[0])] = args[0]
            return copy
        if call is F.linear and not kwargs and _has_few_rows(*args):
            return _linear(*args, *[None] * (3 - len(args)))
        return call(*args, **kwargs)

    def _repeats_heads(self, tensor: Tensor, *shape: Any) -> bool:
        if type(tensor) is not Tensor or tensor.dim() != 5 or tensor.stride(2):
            return False
        batch, heads, repeats, length, width = tensor.shape
        is_merged = repeats > 1 and shape == (batch, heads * repeats, length, width)
        return is_merged and memory_of(tensor) == self._cache_address

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        **others: Any,
    ) -> Tensor | None:
        """Attention by our kernel, or None to leave the call to PyTorch."""
        is_usual = all(type(t) is Tensor and t.dim() == 4 for t in (query, key, value))
        if not is_usual or any(others.values()) or query in self._unmade:
            return None
        if not (query.shape[1] == key.shape[1] == value.shape[1] or enable_gqa):
            return None
        expanded = [self._unmade[each] for each in (key, value) if each in self._unmade]
        if expanded:
            if len(expanded) == 1 or expanded[0].shape[1] != expanded[1].shape[1]:
                return None
            key, value = (each[:, :, 0] for each in expanded)
        found: list[Tensor] = []
        if _suit_our_kernels(query, key, value, attn_mask) and _is_not_autocast(query):
            factor = 1 / math.sqrt(query.shape[3]) if scale is None else scale
            found = _attend(query, key, value, attn_mask, factor)
        if not found and expanded and query.shape[2] == 1:
            found = [_attend_by_groups(query, key, value, attn_mask, scale)]
        for each in expanded if found else ():
            self._unread.pop(id(each), None)
        return found[0] if found else None


def _attend_by_groups(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """The heads that share their keys become the tokens of one head."""

    def grouped(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor.squeeze(-2), -2, (key.shape[1], -1))

    if mask is not None and mask.dim() > 2 and mask.shape[-3] > 1:
        mask = grouped(mask)
    result = F.scaled_dot_product_attention(grouped(query), key, value, attn_mask=mask, scale=scale)
    return result.flatten(1, 2).unsqueeze(2)


def _suit_our_kernels(*tensors: Tensor | None) -> bool:
    given = [each for each in tensors if each is not None]
    is_plain = all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in given)
    return is_plain and all(each.is_cuda and has_kernels(each) for each in given)


def _is_not_autocast(x: Tensor) -> bool:
    return not torch.is_autocast_enabled("cuda") or torch.get_autocast_dtype("cuda") == x.dtype


def _has_few_rows(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if not (_suit_our_kernels(x, weight, bias) and x.itemsize == 2 and _is_not_autocast(x)):
        return False
    is_usual = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    is_alike = x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
    has_few = x.dim() > 0 and 0 < x.numel() <= _FEW_ROWS * x.shape[-1]
    return is_usual and is_alike and has_few and x.is_floating_point()
