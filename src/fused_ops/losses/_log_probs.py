"""The description of linear_log_probs. `options` are its three last parameters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import widened
from fused_ops._dispatch.operator import Gradients, Named, Operator, batch_first, batch_size
from fused_ops._dispatch.sharding import Rule
from fused_ops._runtime.torch_private import below_autograd
from fused_ops.losses import _formulas as formulas
from fused_ops.losses._chunks import gain, gradients, log_probs_and_totals
from fused_ops.losses._operators import Bias, LossSample, check_head, logits_by_example


def _eager(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return formulas.log_probs(F.linear(x, weight), target, -100, 1.0, None)


def _has_frozen_head(needs: Named) -> bool:
    return not (needs.weight or needs.bias)


class LinearLogProbs(Operator):
    """With a frozen head, the forward finds each row's gradient but for a factor.

    That saves making the logits again, unless the entropy gets a gradient too.
    """

    casts_like_linear = True
    takes_missing_grads = True
    intermediates = ("x_total",)
    samples = (
        LossSample(
            "linear_log_probs", "linear_log_probs", ("x", "weight"), sums=True, eager=_eager
        ),
        LossSample(
            "linear_log_probs_capped",
            "linear_log_probs",
            ("x", "weight", "bias"),
            {"temperature": 0.75, "softcap": 3.0},
            sums=True,
        ),
    )

    def check(self, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *options: Any) -> None:
        check_head(self.checks, x, weight, target, bias)
        _, temperature, softcap = options
        if not 1e-6 <= temperature <= 1e6:
            self.checks.fail(f"temperature must be in [1e-06, 1e+06], but got {temperature:g}")
        formulas.check_softcap(self.checks, softcap)

    def fake(self, x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape[:-1], dtype=widened(x.dtype)) for _ in range(2))

    def reference(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *options: Any
    ) -> tuple[Tensor, Tensor]:
        return formulas.log_probs(F.linear(x, weight, bias), target, *options)

    def flops(self, x: Tensor, weight: Tensor, *_: Any) -> int:
        return 2 * x.numel() * weight.shape[0]

    def training(self, needs: Named, *args: Any) -> tuple[Tensor, ...]:
        self.check(*args)
        x, temperature = args[0], args[5]
        if not _has_frozen_head(needs):
            with below_autograd():
                results = self.overload(*args)
            return *results, results[0].new_empty(0)
        unit = x.new_full((), gain(x) * temperature, dtype=widened(x.dtype))
        return tuple(log_probs_and_totals(unit, None, *args, True, False, False)[:3])

    def backward(self, needs: Named, grads: Any, *given: Any) -> Gradients:
        (grad, entropy_grad), (*args, x_total) = grads, given
        x, _, target, _, ignore_index, temperature, _ = args
        if entropy_grad is None and _has_frozen_head(needs):
            # An ignored row has no gradient, even if its factor is not finite.
            factors = torch.where(target == ignore_index, 0, grad / (gain(x) * temperature))
            return gradients([x_total], factors.flatten(), x)
        grad = entropy_grad.new_zeros(()) if grad is None else grad
        wanted = needs.x, needs.weight, needs.bias
        _, _, *totals = log_probs_and_totals(grad, entropy_grad, *args, *wanted)
        return gradients(totals, grad.new_ones(()), x)

    def batched(
        self, in_dims: Named, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *options: Any
    ) -> Any:
        size = batch_size(in_dims, x, weight, target, bias)
        x, target = batch_first(x, in_dims.x, size), batch_first(target, in_dims.target, size)
        if in_dims.weight is None and in_dims.bias is None:
            return self.overload(x, weight, target, bias, *options)
        return formulas.log_probs(logits_by_example(in_dims, x, weight, bias), target, *options)

    def sharding(self, x: Tensor, weight: Tensor, target: Tensor, *_: Any) -> Rule:
        rows = range(target.dim())
        labels: Any = {"x": [*rows, None], "weight": [None, None], "target": rows, "bias": [None]}
        return Rule(labels, [rows, rows])
