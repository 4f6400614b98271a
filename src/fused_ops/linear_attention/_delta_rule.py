"""The description of gated_delta_rule."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.layout import is_known_true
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

LARGEST_KEY, LARGEST_VALUE = 256, 512
_TRAINED = "q", "k", "v", "g", "beta", "initial_state"


def _state_shape(q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[int, ...]:
    return sequence_count(q, cu_seqlens), v.shape[2], q.shape[3], v.shape[3]


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
    """One token's result and state. Autocast would narrow a matrix product, so there is none."""
    state = state * g.exp()[..., None, None]
    update = beta[..., None] * (v - (state * k[..., None]).sum(-2))
    state = state + k[..., None] * update[..., None, :]
    return (state * q[..., None]).sum(-2), state


def _backward_fake(grad: Tensor, final_grad: Any, *args: Any) -> tuple[Tensor, ...]:
    state, needs_state = args[6], args[-1]
    like = args[2] if state is None else state
    state_grad = like.new_empty(like.shape if needs_state and state is not None else 0)
    return *(each.new_empty(each.shape) for each in args[:5]), state_grad


def _flops(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> int:
    """The FLOPs of the token-by-token rule, which has three products with the state."""
    return 6 * v.numel() * q.shape[3]


_backward = register_private(
    "_gated_delta_rule_backward", _backward_fake, lambda _, __, *args: 2 * _flops(*args)
)


@dataclass(frozen=True)
class DeltaRuleSample(Sample):
    """As in the other samples, the tensors are rows of features. Those become two heads or more."""

    def named_arguments(self, *tensors: Tensor) -> dict[str, Any]:
        q, k, v, g, beta = (each[(None,) * (3 - each.dim())] for each in tensors)
        heads = (each.unflatten(-1, (g.shape[-1], -1)) for each in (q, k, v))
        return super().named_arguments(*heads, g, beta)

    def companions(self, x: Tensor) -> list[Tensor]:
        width = x.shape[-1]
        heads = next(n for n in range(max(2, width // 128), width + 3) if width % n == 0)
        gates = *x.shape[:-1], heads
        g, beta = (x.new_empty(gates).uniform_(0.05, 0.95) for _ in range(2))
        return [torch.randn_like(x), torch.randn_like(x), -g, beta]


class GatedDeltaRule(Recurrence):
    samples = (
        DeltaRuleSample(
            "gated_delta_rule", "gated_delta_rule", _TRAINED[:5], {"normalize": True}, sums=True
        ),
    )

    def _check_heads(self, name: str, tensor: Tensor, q: Tensor, most: int) -> None:
        self.checks.floating(name, tensor)
        self.checks.same_device(name, tensor, "q", q)
        if tensor.dtype != q.dtype:
            self.checks.fail(f"{name} must be {q.dtype} like q, but got {tensor.dtype}")
        sizes = tensor.shape
        if len(sizes) != 4 or any(
            map(is_known_true, (sizes[2] < 1, sizes[3] < 1, sizes[3] > most))
        ):
            wanted = f"[batch, time, heads, features], with a head and 1 to {most} features"
            self.checks.fail(f"{name} must have shape {wanted}, but got {[*sizes]}")

    def check(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *others: Any) -> None:
        checks, (scale, state, _, cu_seqlens) = self.checks, others
        self._check_heads("q", q, q, LARGEST_KEY)
        self._check_heads("k", k, q, LARGEST_KEY)
        self._check_heads("v", v, q, LARGEST_VALUE)
        checks.shape("k", k, q.shape)
        checks.shape("v", v, (*q.shape[:2], *v.shape[2:]))
        if is_known_true(v.shape[2] % q.shape[2] != 0):
            wanted = f"a multiple of the {q.shape[2]} of q"
            checks.fail(f"the heads of v must be {wanted}, but got {v.shape[2]}")
        for name, gate in (("g", g), ("beta", beta)):
            checks.floating(name, gate)
            checks.same_device(name, gate, "q", q)
            checks.shape(name, gate, v.shape[:3])
        if scale is not None and not math.isfinite(scale):
            checks.fail(f"scale must be finite, but got {scale:g}")
        check_bounds(checks, "q", q, cu_seqlens)
        check_state(checks, "q", q, state, _state_shape(q, v, cu_seqlens))

    def fake(self, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        state = v.new_empty(_state_shape(q, v, others[-1]), dtype=widened(v.dtype))
        return v.new_empty(v.shape), state

    def reference(self, *args: Any) -> tuple[Tensor, Tensor]:
        dtype, (scale, states, normalize, cu_seqlens) = args[2].dtype, args[5:]
        q, k, v, g, beta = (each.to(widened(dtype)) for each in args[:5])
        if states is None:
            states = v.new_zeros(_state_shape(q, v, cu_seqlens))
        states = states.to(v.dtype, copy=True)
        if normalize:
            q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        q = q * (q.shape[3] ** -0.5 if scale is None else scale)
        # A trace gives sizes as CPU tensors, which `repeat_interleave` refuses for a GPU's tensor.
        grouped = -1, -1, -1, v.shape[2] // q.shape[2], -1
        q, k = (each.unsqueeze(3).expand(grouped).flatten(2, 3) for each in (q, k))
        packing = None if cu_seqlens is None else Packing.of(cu_seqlens, q.shape[1])
        results = []
        for time, token in enumerate(zip(*(t.unbind(1) for t in (q, k, v, g, beta)), strict=True)):
            if packing is None:
                result, states = _step(states, *token)
            else:
                owner = packing.owners[time : time + 1]
                result, state = _step(states[owner], *token)
                states = states.index_put((owner,), state)
            results.append(result)
        result = torch.stack(results, 1) if results else v.clone()
        return (result if packing is None else packing.marked(result)).to(dtype), states

    def exported(self, q: Tensor, *others: Any) -> Any:
        """Refuses a dynamic length, which an exporter would silently turn into a fixed one."""
        if isinstance(q.shape[1], torch.SymInt):
            self.checks.fail("its formula has a step for each token, so it needs a fixed length")
        return self.reference(q, *others)

    def backward(self, needs: Named, grad: Any, *args: Any) -> Gradients:
        grads = _backward(self.result_grad(grad, args), grad[1], *args, needs.initial_state)
        return dict(zip(_TRAINED, grads, strict=True))

    def flops(self, *args: Any) -> int:
        return _flops(*args)

    def sharding(self, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Rule:
        """Splits heads only if they are not grouped: uneven shards would part keys from values."""
        batch = "batch" if others[-1] is None else None
        head = "head" if is_known_true(q.shape[2] == v.shape[2]) else None
        tokens, state = [batch, None, head, None], [batch, head, None, None]
        labels = dict.fromkeys("qkv", tokens) | {"g": tokens[:3], "beta": tokens[:3]}
        return Rule({**labels, "initial_state": state, "cu_seqlens": [None]}, [tokens, state])
