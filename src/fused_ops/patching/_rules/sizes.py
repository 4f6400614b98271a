"""When a fusion pays in training, if all that it replaces is a few of PyTorch's own kernels.

Our autograd nodes are written in Python, and each costs the host more than several of PyTorch's.
"""

from typing import Any

from torch import Tensor, is_grad_enabled

from fused_ops._runtime.torch_private import any_requires_grad

SMALLEST_TRAINED = {"cuda": 2**22, "cpu": 2**20}
"""In elements. Below that, our kernels gain less than the node costs."""


def pays_for(elements: int, x: Tensor, *others: Any) -> bool:
    is_trained = is_grad_enabled() and any_requires_grad(x, *others)
    return not is_trained or elements >= SMALLEST_TRAINED["cuda" if x.is_cuda else "cpu"]


def is_worth_a_node(*tensors: Any) -> bool:
    return pays_for(max(each.numel() for each in tensors if each is not None), *tensors)
