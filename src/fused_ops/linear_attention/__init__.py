"""The layers of hybrid models: a short convolution, the gated delta rule, and a gated norm."""

# mypy: no-warn-return-any

import torch
from torch import Tensor

from fused_ops._dispatch.registration import quick_overload, register
from fused_ops.linear_attention._convolution import CausalConv1d
from fused_ops.linear_attention._delta_rule import GatedDeltaRule
from fused_ops.linear_attention._gated_norm import GatedRmsNorm


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A depthwise convolution over each token and those before it. Gives the final state too.

    Args:
        x: `[batch, time, channels]`. It is fastest with the channels innermost.
        weight: `[channels, width]`, for a width up to 16. Its last column is the present token's.
        bias: `[channels]`, or None.
        activation: One that `glu` takes, or None.
        initial_state: The inputs before each sequence, `[sequences, width - 1, channels]`. By
            default they are zeros.
        cu_seqlens: For a batch of 1 with packed sequences: where each starts, and then `time`.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.causal_conv1d(
            x, weight, bias, activation, initial_state, cu_seqlens
        )
    return _causal_conv1d(x, weight, bias, activation, initial_state, cu_seqlens)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Linear attention with a state `S` for each value head. Gives the final state too.

    Each token does `S *= exp(g)`, then `S += k (beta (v - Sᵀk))ᵀ`, and gives `scale * Sᵀq`.

    Args:
        q: `[batch, time, heads, K]`, for K up to 256.
        k: The same. A key head serves consecutive value heads.
        v: `[batch, time, value heads, V]`, for V up to 512, with the dtype of `q` and `k`.
        g: The logarithm of the decay, `[batch, time, value heads]`.
        beta: The same shape.
        scale: `K ** -0.5` by default.
        initial_state: `[sequences, value heads, K, V]`, by default zeros. The final state is
            float32, or float64 for float64.
        normalize: Whether `q` and `k` are first divided by `sqrt(sum of squares + 1e-6)`.
        cu_seqlens: For a batch of 1 with packed sequences: where each starts, and then `time`.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.gated_delta_rule(
            q, k, v, g, beta, scale, initial_state, normalize, cu_seqlens
        )
    return _gated_delta_rule(q, k, v, g, beta, scale, initial_state, normalize, cu_seqlens)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    """`rms_norm(x, weight, eps) * activation(gate)`, in the dtype and layout of `x`.

    `gate` has the shape of `x`, and `activation` is one that `glu` takes.
    """
    if torch.jit.is_scripting():
        return torch.ops.fused_ops.gated_rms_norm(x, gate, weight, eps, activation)
    return _gated_rms_norm(x, gate, weight, eps, activation)


_causal_conv1d = register(CausalConv1d("causal_conv1d"))
_gated_delta_rule = register(GatedDeltaRule("gated_delta_rule"))
register(GatedRmsNorm("gated_rms_norm"))
_gated_rms_norm = quick_overload("gated_rms_norm")
