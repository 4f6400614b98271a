"""The descriptions of the two losses. `options` are the five last parameters of both."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_ops._dispatch.checks import WIDEST_ROW, Checks, widened
from fused_ops._dispatch.layout import is_known_true, same_shape
from fused_ops._dispatch.operator import Gradients, Named, Operator, batch_first, batch_size
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule
from fused_ops._runtime.torch_private import below_autograd
from fused_ops.losses import _formulas as formulas
from fused_ops.losses import _sharded as sharded
from fused_ops.losses._chunks import gain, gradients, loss_and_totals
from fused_ops.losses._formulas import Options
from fused_ops.losses._kernels import logits_gradient

Bias = Tensor | None
_OPTION_COUNT = len(Options._fields)


def _check_target(checks: Checks, target: Tensor, name: str, model: Tensor) -> None:
    checks.integer("target", target)
    checks.same_device("target", target, name, model)
    if not same_shape(target.shape, model.shape[:-1]):
        wanted = f"{list(model.shape[:-1])}, as {name} without its last dimension"
        checks.fail(f"target must have shape {wanted}, but got {list(target.shape)}")


def _empty_loss(x: Tensor, options: Options) -> Tensor:
    return x.new_empty(x.shape[:-1] if options.reduction == "none" else (), dtype=widened(x.dtype))


def _reduced_by_example(losses: Tensor, target: Tensor, options: Options) -> Tensor:
    if options.reduction == "none":
        return losses
    total, count = (
        t.unsqueeze(-1).flatten(1).sum(1) for t in (losses, target != options.ignore_index)
    )
    return total if options.reduction == "sum" else formulas.mean(total, count)


@dataclass(frozen=True)
class LossSample(Sample):
    classes: int = 7
    """The number of classes, in a call that has a weight."""

    def named_options(self, x: Tensor) -> dict[str, Any]:
        """Of every three rows, one is ignored."""
        classes = self.classes if "weight" in self.tensors else x.shape[-1]
        numbers = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1])
        target = torch.where(numbers % 3 == 1, -100, (5 * numbers + 3) % classes)
        return {"target": target, **self.options}

    def companions(self, x: Tensor) -> list[Tensor]:
        shapes = (self.classes, x.shape[-1]), (self.classes,)
        spread = max(x.shape[-1], 1) ** -0.5
        return [x.new_empty(s).normal_(std=spread) for s in shapes[: len(self.tensors) - 1]]

    def scaled(self, columns: int) -> tuple[Sample, int]:
        return replace(self, classes=columns), columns // 8 if self.tensors[1:] else columns


def _eager_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


_EVERY_OPTION = {"reduction": "none", "label_smoothing": 0.25, "softcap": 3.0, "z_loss": 0.125}


class CrossEntropy(Operator):
    intermediates = ("slopes", "sums")
    samples = (
        LossSample("cross_entropy", "cross_entropy", ("logits",), sums=True, eager=_eager_loss),
        LossSample("cross_entropy_none", "cross_entropy", ("logits",), _EVERY_OPTION, sums=True),
    )

    def check(self, logits: Tensor, target: Tensor, *options: Any) -> None:
        self.checks.rows("logits", logits)
        Options(*options).check(self.checks)
        _check_target(self.checks, target, "logits", logits)
        if is_known_true(logits.shape[-1] == 0):
            self.checks.fail("logits must have at least one class, but got 0")

    def fake(self, logits: Tensor, target: Tensor, *options: Any) -> Tensor:
        return _empty_loss(logits, Options(*options))

    def fake_intermediates(self, logits: Tensor, target: Tensor, *options: Any) -> list[Tensor]:
        shapes = (target.numel(), 4), (2 if Options(*options).reduction == "mean" else 0,)
        return [logits.new_empty(shape, dtype=widened(logits.dtype)) for shape in shapes]

    def reference(self, logits: Tensor, target: Tensor, *options: Any) -> Tensor:
        return formulas.cross_entropy(logits, target, Options(*options))

    def backward(
        self, needs: Named, grad: Tensor, logits: Tensor, target: Tensor, *rest: Any
    ) -> Gradients:
        options, (slopes, sums) = Options(*rest[:_OPTION_COUNT]), rest[_OPTION_COUNT:]
        of_rows = grad / sums[1] if options.reduction == "mean" else grad
        return {"logits": logits_gradient(of_rows, logits, target, slopes, options.softcap)}

    def batched(self, in_dims: Named, logits: Tensor, target: Tensor, *given: Any) -> Tensor:
        options, size = Options(*given), batch_size(in_dims, logits, target)
        logits = batch_first(logits, in_dims.logits, size)
        target = batch_first(target, in_dims.target, size)
        losses = self.overload(logits, target, *options._replace(reduction="none"))
        return _reduced_by_example(losses, target, options)

    def sharding(self, logits: Tensor, target: Tensor, *options: Any) -> Rule:
        labels = [*range(target.dim()), sharded.CLASSES]
        return sharded.rule({"logits": labels}, target, logits.shape[-1], Options(*options))


def _gain(x: Tensor, options: Options) -> float:
    """It also makes the target's term about a power of two, which rounds well."""
    return gain(x, options.z_loss) / max(1 - options.label_smoothing, 0.5)


def check_head(checks: Checks, x: Tensor, weight: Tensor, target: Tensor, bias: Bias) -> None:
    checks.rows("x", x)
    checks.layer("", x, x.shape[-1], weight, bias)
    _check_target(checks, target, "x", x)
    classes = weight.shape[0]
    if is_known_true(classes < 1) or is_known_true(classes > WIDEST_ROW):
        checks.fail(f"weight must have from 1 to {WIDEST_ROW} rows, but got {classes}")


def logits_by_example(in_dims: Named, x: Tensor, weight: Tensor, bias: Bias) -> Tensor:
    """Under vmap over the parameters. `x` has the batch first."""
    rows = x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])
    logits = rows @ batch_first(weight, in_dims.weight, len(x)).mT
    if bias is not None:
        logits = logits + batch_first(bias, in_dims.bias, len(x)).unsqueeze(1)
    return logits.view(*x.shape[:-1], logits.shape[-1])


class LinearCrossEntropy(Operator):
    """A mean or a sum has one gradient for all rows, so its forward can do the backward's work."""

    casts_like_linear = True
    intermediates = ("sums", "x_total", "weight_total", "bias_total")
    samples = (
        LossSample(
            "linear_cross_entropy",
            "linear_cross_entropy",
            ("x", "weight"),
            sums=True,
            eager=lambda x, weight, target: _eager_loss(F.linear(x, weight), target),
        ),
        LossSample(
            "linear_cross_entropy_none",
            "linear_cross_entropy",
            ("x", "weight", "bias"),
            _EVERY_OPTION,
            sums=True,
        ),
    )

    def check(self, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *options: Any) -> None:
        check_head(self.checks, x, weight, target, bias)
        Options(*options).check(self.checks)

    def fake(self, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *options: Any) -> Tensor:
        return _empty_loss(x, Options(*options))

    def reference(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *options: Any
    ) -> Tensor:
        return formulas.cross_entropy(F.linear(x, weight, bias), target, Options(*options))

    def flops(self, x: Tensor, weight: Tensor, *_: Any) -> int:
        return 2 * x.numel() * weight.shape[0]

    def training(
        self, needs: Named, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *given: Any
    ) -> tuple[Tensor, ...]:
        self.check(x, weight, target, bias, *given)
        options = Options(*given)
        if options.reduction == "none":
            with below_autograd():
                loss = self.overload(x, weight, target, bias, *options)
            return loss, *(loss.new_empty(0) for _ in self.intermediates)
        unit = x.new_full((), _gain(x, options), dtype=widened(x.dtype))
        wanted = needs.x, needs.weight, needs.bias
        return tuple(loss_and_totals(unit, x, weight, target, bias, *options, *wanted))

    def backward(
        self,
        needs: Named,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Bias,
        *rest: Any,
    ) -> Gradients:
        options, (sums, *totals) = Options(*rest[:_OPTION_COUNT]), rest[_OPTION_COUNT:]
        if options.reduction == "none":
            wanted = needs.x, needs.weight, needs.bias
            _, _, *totals = loss_and_totals(grad, x, weight, target, bias, *options, *wanted)
            return gradients(totals, grad.new_ones(()), x)
        factor = grad / sums[1].clamp(min=1) if options.reduction == "mean" else grad
        return gradients(totals, factor / _gain(x, options), x)

    def batched(
        self, in_dims: Named, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *given: Any
    ) -> Tensor:
        options, size = Options(*given), batch_size(in_dims, x, weight, target, bias)
        x, target = batch_first(x, in_dims.x, size), batch_first(target, in_dims.target, size)
        each_row = options._replace(reduction="none")
        if in_dims.weight is None and in_dims.bias is None:
            losses = self.overload(x, weight, target, bias, *each_row)
        else:
            logits = logits_by_example(in_dims, x, weight, bias)
            losses = torch.ops.fused_ops.cross_entropy(logits, target, *each_row)
        return _reduced_by_example(losses, target, options)

    def sharding(self, x: Tensor, weight: Tensor, target: Tensor, bias: Bias, *given: Any) -> Rule:
        classes, rows = sharded.CLASSES, range(target.dim())
        labels: Any = {"weight": [classes, None], "x": [*rows, None], "bias": [classes]}
        return sharded.rule(labels, target, weight.shape[0], Options(*given))
