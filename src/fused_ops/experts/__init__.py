"""A mixture-of-experts layer after its router: each token's chosen gated MLPs, and their sum."""

# mypy: no-warn-return-any

import torch
from torch import Tensor

from fused_ops._dispatch.registration import register
from fused_ops.experts._operator import GatedExperts


def gated_experts(
    x: Tensor,
    index: Tensor,
    scores: Tensor,
    weight: Tensor,
    out_weight: Tensor,
    activation: str,
    gate: str = "first",
    bias: Tensor | None = None,
    out_bias: Tensor | None = None,
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """Gives each token the sum of its chosen experts' results, weighted by their scores.

    Expert `e` gives `F.linear(glu(F.linear(x, weight[e], bias[e])), out_weight[e], out_bias[e])`.

    Args:
        x: `[..., features]`.
        index: `[..., top]`, int64 or int32. A number outside `[0, experts)` adds nothing.
        scores: Of the shape of `index`, in any floating-point dtype.
        weight: `[experts, 2 * width, features]`. It may be a transposed view.
        out_weight: `[experts, features, width]`, likewise.
        activation: "gelu", "gelu_tanh", "silu", "quick_gelu", "relu", "relu2" or "sigmoid".
        gate: The rows of `weight` that are activated: "first" half, "second", or the "even" ones.
        bias: `[experts, 2 * width]`, or None.
        out_bias: `[experts, features]`, or None.
        limit: As for `act_mul`.
        offset: As for `act_mul`.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.gated_experts(
            x, index, scores, weight, out_weight, activation, gate, bias, out_bias, limit, offset
        )
    return _gated_experts(
        x, index, scores, weight, out_weight, activation, gate, bias, out_bias, limit, offset
    )


_gated_experts = register(GatedExperts("gated_experts"))
