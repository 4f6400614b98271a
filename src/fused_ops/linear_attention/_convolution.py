"""The description of causal_conv1d."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.formulas import ACTIVATIONS
from fused_ops._dispatch.layout import empty_like, is_known_true
from fused_ops._dispatch.operator import Gradients, Named
from fused_ops._dispatch.registration import register_private
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule
from fused_ops.linear_attention._sequences import (
    Packing,
    Recurrence,
    check_bounds,
    check_state,
    sequence_count,
)
from fused_ops.norms import check_parameters

MOST_TAPS = 16


def _windows(x: Tensor, state: Tensor, cu_seqlens: Tensor | None) -> tuple[list[Tensor], Tensor]:
    """For each tap the inputs that it sees, and then the final state."""
    times, kept = x.shape[1], state.shape[1]
    if cu_seqlens is None:
        whole = torch.cat([state, x], 1)
        return [whole.narrow(1, tap, times) for tap in range(kept + 1)], whole.narrow(
            1, times, kept
        )
    bounds, owners, _ = packing = Packing.of(cu_seqlens, times)
    rows = torch.cat([x[0], state.flatten(0, 1)])

    def inputs(time: Tensor, sequence: Tensor) -> Tensor:
        place = time - bounds[sequence]
        in_state = times + sequence * kept + (kept + place).clamp(min=0)
        return rows[time.where(place >= 0, in_state)]

    tokens, taps = (torch.arange(count, device=x.device) for count in (times, kept))
    sequences = torch.arange(state.shape[0], device=x.device)[:, None]
    windows = [packing.marked(inputs(tokens + tap - kept, owners))[None] for tap in range(kept + 1)]
    return windows, inputs(bounds[1:, None] + taps - kept, sequences)


def _state_shape(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None) -> tuple[int, int, int]:
    return sequence_count(x, cu_seqlens), weight.shape[1] - 1, x.shape[2]


def _backward_fake(grad: Tensor, final_grad: Any, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    weight, bias, _, state, _, needs_x, *needs = others
    pairs = zip((weight, bias, state), needs, strict=True)
    return (
        empty_like(x) if needs_x else x.new_empty(0),
        *(x.new_empty(0) if t is None else t.new_empty(t.shape if n else 0) for t, n in pairs),
    )


def _flops(x: Tensor, weight: Tensor) -> int:
    return 2 * x.numel() * weight.shape[1]


_backward = register_private(
    "_causal_conv1d_backward",
    _backward_fake,
    lambda _, __, x, weight, *others: _flops(x, weight) * sum(others[-4:-2]),
)


@dataclass(frozen=True)
class ConvolutionSample(Sample):
    def named_arguments(self, *tensors: Tensor) -> dict[str, Any]:
        x, *others = tensors
        return super().named_arguments(x[(None,) * (3 - x.dim())], *others)

    def companions(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape[-1], 3).normal_(), x.new_empty(x.shape[-1]).normal_()]


def _eager(x: Tensor, weight: Tensor, bias: Tensor, _: str) -> Tensor:
    padded = F.conv1d(x.mT, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return F.silu(padded[..., : x.shape[1]]).mT


class CausalConv1d(Recurrence):
    samples = (
        ConvolutionSample(
            "causal_conv1d",
            "causal_conv1d",
            ("x", "weight", "bias"),
            {"activation": "silu"},
            sums=True,
            eager=_eager,
        ),
    )

    def check(self, x: Tensor, weight: Tensor, *others: Any) -> None:
        checks, (bias, activation, state, cu_seqlens) = self.checks, others
        checks.floating("x", x)
        if x.dim() != 3:
            checks.fail(f"x must have shape [batch, time, channels], but got {[*x.shape]}")
        checks.floating("weight", weight)
        checks.same_device("weight", weight, "x", x)
        if weight.dim() != 2 or any(
            map(
                is_known_true,
                (weight.shape[0] != x.shape[2], weight.shape[1] < 1, weight.shape[1] > MOST_TAPS),
            )
        ):
            wanted = f"[{x.shape[2]}, width], with a width from 1 to {MOST_TAPS}"
            checks.fail(f"weight must have shape {wanted}, but got {[*weight.shape]}")
        check_parameters(checks, x, x.shape[2], bias=bias)
        if activation is not None:
            checks.choice("activation", activation, ACTIVATIONS)
        check_bounds(checks, "x", x, cu_seqlens)
        check_state(checks, "x", x, state, _state_shape(x, weight, cu_seqlens))

    def fake(self, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        return empty_like(x), x.new_empty(_state_shape(x, weight, others[-1]))

    def reference(self, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        (bias, activation, state, cu_seqlens), wide = others, widened(x.dtype)
        state = x.new_zeros(_state_shape(x, weight, cu_seqlens)) if state is None else state
        windows, final_state = _windows(x.to(wide), state.to(wide), cu_seqlens)
        result: Any = 0 if bias is None else bias.to(wide)
        for tap, inputs in enumerate(windows):
            result = result + inputs * weight[:, tap].to(wide)
        result = result if activation is None else ACTIVATIONS[activation](result)
        return result.to(x.dtype), final_state.to(x.dtype, copy=True)

    def backward(self, needs: Named, grad: Any, *args: Any) -> Gradients:
        wanted = needs.x, needs.weight, needs.bias, needs.initial_state
        grads = _backward(self.result_grad(grad, args), grad[1], *args, *wanted)
        return dict(zip(("x", "weight", "bias", "initial_state"), grads, strict=True))

    def flops(self, x: Tensor, weight: Tensor, *_: Any) -> int:
        return _flops(x, weight)

    def sharding(self, *args: Any) -> Rule:
        tokens = ["batch" if args[-1] is None else None, None, "channel"]
        others: Any = {"weight": ["channel", None], "bias": ["channel"], "cu_seqlens": [None]}
        return Rule({"x": tokens, "initial_state": tokens, **others}, [tokens, tokens])
