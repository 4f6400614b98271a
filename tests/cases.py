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
        x = 2 * torch.randn(shape, device=device, dtype=dtype)
        return [tensor.requires_grad_(requires_grad) for tensor in (x, *self.companions(x))]

    def permuted_inputs(self, device, *dims):
        x = self.inputs(device)[0].permute(dims)
        return [x, *self.companions(x)]

    def companions(self, x):
        """The other differentiable tensors of a call on `x`, laid out like it."""
        return [2 * torch.randn_like(x) for _ in range(self.arity - 1)]


@dataclass(frozen=True)
class LinearCase(Case):
    """Its tensors are x, then the weights and biases that `parameters` names."""

    parameters: tuple[str, ...] = ()
    activation: str = "gelu"
    gate: str = "second"
    width: int = 7
    outputs: int = 3

    def arguments(self, *tensors):
        named = dict(zip(("x", *self.parameters), tensors, strict=True))
        named |= {"activation": self.activation, "gate": self.gate}
        return tuple(named.get(name) for name in LINEAR_SIGNATURES[self.name])

    def companions(self, x):
        def parameter(name):
            rows = self.outputs if name.startswith("out") else self.width * (2 - ("_" in name))
            if name.endswith("bias"):
                return x.new_empty(rows).normal_()
            columns = self.width if name.startswith("out") else x.shape[-1]
            return x.new_empty(rows, columns).normal_(std=max(columns, 1) ** -0.5)

        return [parameter(name) for name in self.parameters]


WEIGHTS, BIASES = ("gate_weight", "value_weight"), ("gate_bias", "value_bias")
LINEAR_SIGNATURES = {
    "linear_glu": ("x", "weight", "bias", "activation", "gate"),
    "linear_act_mul": ("x", *WEIGHTS, *BIASES, "activation"),
    "gated_mlp": ("x", *WEIGHTS, "out_weight", "activation", *BIASES, "out_bias"),
}


def linear_case(id, name, *parameters, **options):
    return LinearCase(id, name, arity=1 + len(parameters), parameters=parameters, **options)


def striped_mask(x):
    """Every third position of the last dimension of a row."""
    if x.dim() == 1:
        return torch.ones((), dtype=torch.bool, device=x.device)
    return torch.arange(x.shape[-1], device=x.device) % 3 == 0


ELEMENTWISE_CASES = [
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
LINEAR_CASES = [
    linear_case("linear_glu", "linear_glu", "weight", "bias"),
    linear_case("linear_glu_even", "linear_glu", "weight", activation="quick_gelu", gate="even"),
    linear_case("linear_act_mul", "linear_act_mul", *WEIGHTS, "value_bias", activation="silu"),
    linear_case("gated_mlp", "gated_mlp", *WEIGHTS, "out_weight", *BIASES, "out_bias"),
]
CASES = [*ELEMENTWISE_CASES, *LINEAR_CASES]
BINARY_CASES = [case for case in ELEMENTWISE_CASES if case.arity == 2]


def over_cases(cases=CASES):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)
