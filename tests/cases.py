"""Calls of every operator. An operator listed here gets all the tests of the shared promises."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import fused_ops


@dataclass(frozen=True)
class Case:
    id: str
    name: str
    options: Callable = lambda x: ()
    """The arguments after the differentiable tensors, given the first of those."""
    arity: int = 1
    sums: bool = False
    """Whether it adds terms up, so that its last bits may depend on the layout."""

    @property
    def op(self):
        return getattr(torch.ops.fused_ops, self.name)

    def arguments(self, *tensors):
        return (*tensors, *self.options(tensors[0]))

    def __call__(self, *tensors):
        return self.op(*self.arguments(*tensors))

    def reference(self, *tensors):
        return getattr(fused_ops.reference, self.name)(*self.arguments(*tensors))

    def inputs(self, device, shape=(4, 6, 16), dtype=torch.float32, requires_grad=False):
        return [
            (2 * torch.randn(shape, device=device, dtype=dtype)).requires_grad_(requires_grad)
            for _ in range(self.arity)
        ]


def striped_mask(x):
    """Every third position of the last dimension of a row."""
    if x.dim() == 1:
        return torch.ones((), dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[-1], device=x.device) % 3 == 0


CASES = [
    Case("geglu", "geglu"),
    Case("geglu_tanh_dim0", "geglu", lambda x: (0, "tanh", "first")),
    Case("swiglu", "swiglu"),
    Case("glu_even", "glu", lambda x: ("quick_gelu", -1, "even", 1.5, 1.0)),
    Case("act_mul", "act_mul", lambda x: ("gelu",), arity=2),
    Case("act_mul_clamped", "act_mul", lambda x: ("silu", 1.5, 0.5), arity=2),
    Case("welsch_mean", "welsch_loss", arity=2, sums=True),
    Case("welsch_none", "welsch_loss", lambda x: (2.5, "none"), arity=2),
    Case("gelu_sum", "gelu_sum", sums=True),
    Case("gelu_sum_last", "gelu_sum", lambda x: (-1, True, "tanh"), sums=True),
    Case("broadcast_mask", "broadcast_mask", lambda x: (striped_mask(x), -1), sums=True),
]


def over_cases(cases=CASES):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


BINARY_CASES = [case for case in CASES if case.arity == 2]
