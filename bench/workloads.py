"""What is measured: each operator beside the plain formula that a user would write."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.operator import as_tuple

ops = torch.ops.fused_ops
Formula = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    name: str
    ours: Formula
    plain: Formula
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    training: bool = False
    extras: Callable[[str], list[Tensor]] = lambda device: []  # Arguments without gradients.
    rivals: dict[str, Formula] = field(default_factory=dict)  # For the GPU only.
    weights: list[tuple[int, ...]] = field(default_factory=list)  # The shapes of parameters.
    passes_over_inputs: float = 3  # In training: read, read again, and their gradients written.
    forward_passes: int = 1  # Over the inputs, without training.
    frozen: int = 0  # How many of the weights, from the first on, get no gradient.
    results: int = 1
    has_ceiling: bool = True  # Whether memory bounds it, and not matrix products.
    compiles_ours: bool = False  # Whether to time our operator under torch.compile too.
    uncapturable: tuple[str, ...] = ()  # Rivals that wait for the GPU. They get the wall clock.

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name} {dtype}{' +backward' if self.training else ''}"

    def inputs(self, device: str) -> list[Tensor]:
        """Random tensors; in training, the last are the results' gradients."""
        tensors = [torch.randn(shape, dtype=self.dtype, device=device) for shape in self.shapes]
        for shape in self.weights:
            tensors.append(tensors[0].new_empty(shape).normal_(std=shape[-1] ** -0.5))
        tensors += self.extras(device)
        if self.training:
            tensors += map(torch.randn_like, as_tuple(self.ours(*tensors)))
        return tensors

    def fewest_bytes(self, inputs: list[Tensor]) -> int:
        """Forward reads the inputs and writes the result. Backward reads both, and writes grads."""
        tensors = inputs[: -self.results] if self.training else inputs
        read, written = (
            sum(t.nbytes for t in ts) for ts in (tensors, as_tuple(self.ours(*tensors)))
        )
        if not self.training:
            return self.forward_passes * read + written
        return int(self.passes_over_inputs * read) + 2 * written

    def contenders(self, device: str, compiled: bool = True) -> dict[str, Callable[..., object]]:
        formulas = {"ours": self.ours, "eager": self.plain}
        if compiled:
            torch.compiler.reset()
            formulas["compile"] = torch.compile(self.plain, dynamic=False, fullgraph=True)
            if self.compiles_ours:
                ours = self.ours
                formulas["ours compiled"] = torch.compile(
                    lambda *tensors: ours(*tensors), dynamic=False, fullgraph=True
                )
        if device == "cuda":
            formulas |= self.rivals
        if self.training:
            return {name: partial(self._train, formula) for name, formula in formulas.items()}
        return dict(formulas)

    def _train(self, formula: Formula, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self.shapes) + len(self.weights)
        frozen = range(len(self.shapes), len(self.shapes) + self.frozen)
        leaves = [x.detach().requires_grad_(i not in frozen) for i, x in enumerate(inputs[:count])]
        results = as_tuple(formula(*leaves, *inputs[count : -self.results]))
        trained = [x for x in leaves if x.requires_grad]
        grads = torch.autograd.grad(results, trained, inputs[-self.results :], allow_unused=True)
        return *(result.detach() for result in results), *grads


def _label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _plain_geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * F.gelu(gate)


def geglu(*shape: int, dtype: torch.dtype = torch.bfloat16, training: bool = False) -> Workload:
    """`shape` is the result's."""
    packed = (*shape[:-1], 2 * shape[-1])
    return Workload(f"geglu {_label(shape)}", ops.geglu, _plain_geglu, [packed], dtype, training)


def gpt_oss_glu(rows: int, width: int, training: bool = False) -> Workload:
    def plain(x: Tensor) -> Tensor:
        gate, value = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (value + 1)

    def ours(x: Tensor) -> Tensor:
        return ops.glu(x, "quick_gelu", -1, "even", 7.0, 1.0)

    name = f"glu (gpt-oss) {rows}x{width}"
    return Workload(name, ours, plain, [(rows, 2 * width)], torch.bfloat16, training)


def liger_rival(module: str, function: str, *options: object) -> dict[str, Formula]:
    """Its autograd function, if it is installed."""
    if not importlib.util.find_spec("liger_kernel"):
        return {}
    apply = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).apply
    return {"liger": lambda *tensors: apply(*tensors, *options)}


def act_mul(activation: str, *shape: int, training: bool = False) -> Workload:
    act = {"gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "silu": F.silu}
    liger = {
        "gelu_tanh": ("geglu", "LigerGELUMulFunction"),
        "silu": ("swiglu", "LigerSiLUMulFunction"),
    }
    return Workload(
        f"act_mul ({activation}) {_label(shape)}",
        lambda gate, value: ops.act_mul(gate, value, activation),
        lambda gate, value: act[activation](gate) * value,
        [shape, shape],
        torch.bfloat16,
        training,
        rivals=liger_rival(*liger[activation]) if activation in liger else {},
    )


def _plain_welsch(input: Tensor, target: Tensor, beta: float = 1.0) -> Tensor:
    return (1 - torch.exp(-(((input - target) / beta) ** 2))).mean()


def welsch_loss(
    *shape: int, dtype: torch.dtype = torch.float32, training: bool = False
) -> Workload:
    name = f"welsch_loss {_label(shape)}"
    return Workload(name, ops.welsch_loss, _plain_welsch, [shape, shape], dtype, training)


def gelu_sum(
    *shape: int, dim: int = 0, dtype: torch.dtype = torch.bfloat16, training: bool = False
) -> Workload:
    ours = ops.gelu_sum if dim == 0 else lambda x: ops.gelu_sum(x, dim)
    name = f"gelu_sum {_label(shape)} dim {dim}"
    return Workload(name, ours, lambda x: F.gelu(x).sum(dim), [shape], dtype, training)


def broadcast_mask(
    *shape: int, dtype: torch.dtype = torch.float32, training: bool = False
) -> Workload:
    return Workload(
        f"broadcast_mask {_label(shape)}",
        ops.broadcast_mask,
        lambda x, mask: torch.where(mask, x[0], x),
        [shape],
        dtype,
        training,
        extras=lambda device: [torch.rand(shape[1:], device=device) < 0.5],
        passes_over_inputs=2,
    )


def linear_geglu(rows: int, features: int, width: int, bias: bool = True) -> Workload:
    return Workload(
        f"linear_glu {_label((rows, features, width))}{'' if bias else ' no bias'}",
        lambda x, weight, bias=None: ops.linear_glu(x, weight, bias, "gelu"),
        lambda *tensors: _plain_geglu(F.linear(*tensors)),
        [(rows, features)],
        torch.bfloat16,
        rivals={"unfused": lambda *tensors: ops.geglu(F.linear(*tensors))},
        weights=[(2 * width, features), (2 * width,)][: 1 + bias],
        has_ceiling=False,
    )


def mlp(rows: int, features: int, width: int, training: bool = False) -> Workload:
    def plain(
        x: Tensor, weight: Tensor, out_weight: Tensor, bias: Tensor, out_bias: Tensor
    ) -> Tensor:
        return F.linear(F.gelu(F.linear(x, weight, bias)), out_weight, out_bias)

    return Workload(
        f"mlp {_label((rows, features, width))}",
        lambda x, weight, out_weight, *biases: ops.mlp(x, weight, out_weight, "gelu", *biases),
        plain,
        [(rows, features)],
        torch.bfloat16,
        training,
        weights=[(width, features), (features, width), (width,), (features,)],
        has_ceiling=False,
    )


def _plain_mlp(x: Tensor, gate_weight: Tensor, value_weight: Tensor, out_weight: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, gate_weight)) * F.linear(x, value_weight), out_weight)


def gated_mlp(rows: int, features: int, width: int) -> Workload:
    return Workload(
        f"gated_mlp {_label((rows, features, width))}",
        lambda *tensors: ops.gated_mlp(*tensors, "gelu"),
        _plain_mlp,
        [(rows, features)],
        torch.bfloat16,
        training=True,
        weights=[(width, features), (width, features), (features, width)],
        has_ceiling=False,
    )


def lora_linear(rows: int, features: int, width: int, training: bool = False) -> Workload:
    """Of rank 16, on a frozen base."""

    def base(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return F.linear(x, weight)

    return Workload(
        f"lora_linear {_label((rows, features, width))}",
        lambda x, weight, a, b: ops.lora_linear(x, weight, None, a, b, 2.0),
        lambda x, weight, a, b: F.linear(x, weight) + F.linear(F.linear(x, a), b) * 2.0,
        [(rows, features)],
        torch.bfloat16,
        training,
        rivals={"base alone": base},
        weights=[(width, features), (16, features), (width, 16)],
        frozen=1,
        has_ceiling=False,
    )
