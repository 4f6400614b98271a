"""`python -m fused_ops`: what was built, a check of each operator, and its speed against eager."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_ops


@dataclass(frozen=True)
class Demo:
    name: str
    eager: Callable[..., Tensor]
    tensors: int = 1
    options: tuple[object, ...] = ()
    masked: bool = False
    weights: tuple[tuple[int, int], ...] = ()
    """Their shapes, in eighths of the usual input's columns. x then has one eighth."""

    def inputs(self, shape: tuple[int, int], dtype: torch.dtype, device: str) -> list[Tensor]:
        randn = partial(torch.randn, dtype=dtype, device=device)
        if self.weights:
            unit = shape[1] // 8
            weights = [randn(m * unit, n * unit) / (n * unit) ** 0.5 for m, n in self.weights]
            return [randn(shape[0], unit), *weights]
        tensors = [randn(shape) for _ in range(self.tensors)]
        return [*tensors, tensors[0][-1] > 0] if self.masked else tensors

    def call(self, namespace: object, *tensors: Tensor) -> Tensor:
        result: Tensor = getattr(namespace, self.name)(*tensors, *self.options)
        return result


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * activation(gate)


def _two_projections(x: Tensor, gate_weight: Tensor, value_weight: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate_weight)) * F.linear(x, value_weight)


DEMOS = [
    Demo("geglu", partial(_gated, F.gelu)),
    Demo("swiglu", partial(_gated, F.silu)),
    Demo("glu", partial(_gated, F.relu), options=("relu",)),
    Demo("act_mul", lambda gate, value: F.gelu(gate) * value, tensors=2, options=("gelu",)),
    Demo(
        "linear_glu",
        lambda x, weight: _gated(F.gelu, F.linear(x, weight)),
        options=(None, "gelu"),
        weights=((8, 1),),
    ),
    Demo(
        "linear_act_mul", _two_projections, options=(None, None, "silu"), weights=((4, 1), (4, 1))
    ),
    Demo(
        "gated_mlp",
        lambda x, gate, value, out: F.linear(_two_projections(x, gate, value), out),
        options=("silu",),
        weights=((4, 1), (4, 1), (1, 4)),
    ),
    Demo("welsch_loss", lambda a, b: (1 - torch.exp(-((a - b) ** 2))).mean(), tensors=2),
    Demo("gelu_sum", lambda x: F.gelu(x).sum(0)),
    Demo("broadcast_mask", lambda x, mask: torch.where(mask, x[0], x), masked=True),
]


def agrees_with_reference(demo: Demo, tensors: list[Tensor]) -> bool:
    """Compares the result and the gradients with those of the reference in float64."""

    def run(namespace: object, dtype: torch.dtype) -> list[Tensor]:
        rows = [tensor[:64] for tensor in tensors[: demo.tensors]]
        weights = tensors[1:] if demo.weights else []
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (*rows, *weights)]
        result = demo.call(namespace, *leaves, *tensors[len(leaves) :])
        return [result, *torch.autograd.grad(result.sum(), leaves)]

    dtype = tensors[0].dtype
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    pairs = zip(run(fused_ops, dtype), run(fused_ops.reference, torch.float64), strict=True)
    return all((ours - exact).norm() <= tolerance * exact.norm() for ours, exact in pairs)


def microseconds(function: Callable[..., Tensor], tensors: list[Tensor]) -> float:
    def burst(calls: int = 10) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*tensors)
        if tensors[0].is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    burst()
    return 1e6 * statistics.median(burst() for _ in range(7))


def main() -> int:
    if torch.cuda.is_available():
        device, dtype, shape = "cuda", torch.bfloat16, (16384, 4096)
        place = torch.cuda.get_device_name()
    else:
        device, dtype, shape = "cpu", torch.float32, (256, 4096)
        place = f"the CPU, {torch.get_num_threads()} threads"
    print(f"fused_ops {fused_ops.__version__} on torch {torch.__version__}")
    print(f"Built: {fused_ops.build_info()}")
    print(f"Running on {place}; inputs are {dtype} of shape {shape}")
    print(f"The linear operators project {shape[1] // 8} features to that shape.\n")
    print(f"{'operator':<16}{'check':<8}{'eager µs':>10}{'ours µs':>10}{'speed-up':>10}")
    failures = 0
    for demo in DEMOS:
        tensors = demo.inputs(shape, dtype, device)
        correct = agrees_with_reference(demo, tensors)
        failures += not correct
        eager = microseconds(demo.eager, tensors)
        ours = microseconds(partial(demo.call, fused_ops), tensors)
        verdict = "ok" if correct else "WRONG"
        print(f"{demo.name:<16}{verdict:<8}{eager:>10.0f}{ours:>10.0f}{eager / ours:>9.1f}×")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
