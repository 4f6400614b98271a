"""What the descriptions of the operators that run along sequences share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.layout import is_known_true
from fused_ops._dispatch.operator import Gradients, Named, Operator


class Recurrence(Operator):
    """An operator that returns a result for each token, and then the final state."""

    takes_missing_grads = True

    def differentiable_backward(self, needs: Named, grad: Any, *args: Any) -> Gradients:
        """A final state alone may depend on none of the tensors that need a gradient."""
        return super().differentiable_backward(
            needs, (self.result_grad(grad, args), grad[1]), *args
        )

    def result_grad(self, grad: Any, args: Any) -> Tensor:
        return torch.zeros_like(self.fake(*args)[0]) if grad[0] is None else grad[0]


def sequence_count(model: Tensor, cu_seqlens: Tensor | None) -> int:
    return model.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def check_bounds(checks: Checks, name: str, model: Tensor, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is None:
        return
    checks.integer("cu_seqlens", cu_seqlens)
    checks.same_device("cu_seqlens", cu_seqlens, name, model)
    if cu_seqlens.dim() != 1 or is_known_true(cu_seqlens.shape[0] < 2):
        checks.fail(f"cu_seqlens must have shape [sequences + 1], but got {[*cu_seqlens.shape]}")
    if is_known_true(model.shape[0] != 1):
        checks.fail(f"with cu_seqlens the batch must be 1, but got {model.shape[0]}")


def check_state(checks: Checks, name: str, model: Tensor, state: Tensor | None, shape: Any) -> None:
    if state is not None:
        checks.floating("initial_state", state)
        checks.same_device("initial_state", state, name, model)
        checks.shape("initial_state", state, shape)


class Packing(NamedTuple):
    """Describes packed sequences to the references, which may not read `cu_seqlens` on the host."""

    bounds: Tensor
    owners: Tensor
    """For each token, the index of its sequence."""
    is_valid: Tensor

    @staticmethod
    def of(cu_seqlens: Tensor, times: int) -> "Packing":
        given, tokens = cu_seqlens.long(), torch.arange(times, device=cu_seqlens.device)
        is_valid = (given[0] == 0) & (given[-1] == times) & (given[:-1] <= given[1:]).all()
        return Packing(given.clamp(0, times), (tokens[:, None] >= given[1:-1]).sum(1), is_valid)

    def marked(self, result: Tensor) -> Tensor:
        """Gives NaN if the bounds are not valid, as the GPU's kernels do."""
        return result.where(self.is_valid, torch.nan)
