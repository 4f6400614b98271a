"""The description of an operator, from which `register` derives all that PyTorch asks of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fused_ops._dispatch.checks import Checks
from fused_ops._dispatch.layout import empty_like
from fused_ops._dispatch.samples import Sample
from fused_ops._dispatch.sharding import Rule, aligned_rows
from fused_ops._runtime import torch_private as private

Call = Callable[..., Any]
Named = SimpleNamespace
"""Has an attribute for each parameter, as in `needs.weight` and `in_dims.x`."""
Gradients = Mapping[str, Tensor | None]
"""Gradients by the parameter's name. One that is not needed is ignored, and may be missing."""

OPERATORS: dict[str, "Operator"] = {}
"""The registered public operators, by their full names."""


class Operator(ABC):
    """Describes one operator.

    Where a method has `*args`, a subclass names all the parameters of the schema, in order. With
    several results, `fake`, `reference` and `batched` return a tuple, and `grad` is a tuple too.
    """

    samples: Sequence[Sample] = ()
    """Calls for the self-check and the contract tests."""
    widens_on: Iterable[str] = ()
    """The devices on which autocast makes it return float32, by calling `_<name>_widened`."""
    casts_like_linear = False
    """Whether autocast casts its arguments, as for `F.linear`."""
    intermediates: Sequence[str] = ()
    """What `_<name>_training` returns after the results. The backward gets them after `args`."""
    training: Callable[..., tuple[Tensor, ...]] | None = None
    """A method of `needs` and the arguments, which runs in place of `_<name>_training`."""
    saved_results: Sequence[str] = ()
    """Names for the last results, if the backward uses them. It gets them as intermediates."""
    takes_missing_grads = False
    """Whether `grad` may hold None for a result that nothing used, and not zeros."""
    batched: Callable[..., Any] | None = None
    """A method of `in_dims` and the arguments, for vmap. Without one, `reference` runs there."""
    saving_copy: Call | None = None
    """A call like the operator's, for training, after which the first tensor may be overwritten."""
    flops: Callable[..., int] | None = None
    """A method that counts the floating-point operations of its matrix products, if it has any."""

    def __init__(self, full_name: str) -> None:
        """`full_name` may end in an overload's, as in "gelu_sum.dims"."""
        self.full_name, self.name = full_name, full_name.partition(".")[0]
        self.checks, self.overload = Checks(self.name), private.overload(full_name)
        self.schema = private.Schema(self.overload)
        self.subclass_rules: dict[type, Callable[..., Any]] = {}
        """What runs in its place, above autograd, when a tensor has one of these types."""

    @property
    def has_autocast_rule(self) -> bool:
        return self.casts_like_linear or bool(self.widens_on)

    def named(self, values: Iterable[Any]) -> Named:
        return Named(**dict(zip(self.schema.names, values, strict=True)))

    @abstractmethod
    def check(self, *args: Any, **kwargs: Any) -> None:
        """Raises the errors that csrc/ops would.

        The other methods get only arguments that passed.
        """

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        """An empty tensor with the result's shape, dtype and strides, by default `reference`'s."""
        return map_results(torch.empty_like, self.reference(*args))

    def fake_intermediates(self, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        return ()

    @abstractmethod
    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The result in plain PyTorch: computed in at least float32, and rounded once."""

    def exported(self, *args: Any) -> Any:
        """What a decomposition or an ONNX graph holds."""
        return self.reference(*args)

    def saves(self, needs: Named) -> tuple[str, ...]:
        """The tensors that the needed gradients use. The backward gets None for the others."""
        return (*self.schema.tensors, *self.saved_results, *self.intermediates)

    @abstractmethod
    def backward(self, needs: Named, grad: Any, *args: Any, **kwargs: Any) -> Gradients:
        """The gradients, by our kernels."""

    def differentiable_backward(
        self, needs: Named, grad: Any, *args: Any, **kwargs: Any
    ) -> Gradients:
        """The gradients in plain PyTorch. With intermediates, `grad` ends in theirs, or Nones.

        This starts again from the arguments, so the intermediates never get a gradient.
        """
        named = self.named(args[: len(self.schema.names)])
        grads = as_tuple(grad)[: self.schema.results]
        return differentiate(self.reference, needs, grads, **vars(named))

    @abstractmethod
    def sharding(self, *args: Any, **kwargs: Any) -> Rule:
        """The dimensions along which the work can be split."""

    def is_cast_by_autocast(self, name: str, argument: Any) -> bool:
        """With `casts_like_linear`, whether this argument of that parameter is cast."""
        return True

    def around_kernel(self, call: Call) -> Call:
        """Lets a family step in where the dispatcher reaches autograd, but not the short path."""
        return call

    def around_recording(self, record: Call) -> Call:
        """Lets a family step in where a call is recorded for the backward."""
        return record

    def check_types(self, *args: Any) -> None:
        self.checks.types(self.schema.types, dict(zip(self.schema.names, args, strict=True)))

    def checked_reference(self, *args: Any) -> Any:
        self.check(*args)
        return self.reference(*args)

    def checked_fake(self, *args: Any) -> Any:
        self.check(*args)
        return self.fake(*args)

    def with_defaults(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The dispatcher drops trailing arguments that equal their defaults."""
        defaults = self.schema.defaults
        return lambda *args: function(*args, *defaults[len(args) :])


class RowOperator(Operator):
    """An operator on whole rows: the last dimension of its first tensor, whose layout it keeps.

    Its other tensors are rows too, which broadcast, or vectors that all rows share.
    """

    def fake(self, x: Tensor, *others: Any) -> Any:
        return empty_like(x)

    def sharding(self, *args: Any) -> Rule:
        given = {name: getattr(self.named(args), name) for name in self.schema.tensors}
        leading = torch.broadcast_shapes(*(t.shape[:-1] for t in given.values() if t is not None))
        labels = {
            name: [None] if tensor is None else aligned_rows(tensor, (*leading, 0))
            for name, tensor in given.items()
        }
        return Rule(labels, [[*range(len(leading)), None]] * self.schema.results)


def differentiate(
    formula: Callable[..., Any], needs: Named, grad: Any, /, **arguments: Any
) -> dict[str, Tensor]:
    """A formula's gradients for the arguments that need one. They can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the gradients apart where one argument was computed from another.
        inputs = {name: x.view_as(x) for name, x in arguments.items() if getattr(needs, name)}
        results = as_tuple(formula(*(arguments | inputs).values()))
        pairs = zip(results, as_tuple(grad), strict=True)
        used = [(result, g) for result, g in pairs if result.requires_grad and g is not None]
        outputs, grads = zip(*used, strict=True)
        found = torch.autograd.grad(
            outputs, [*inputs.values()], grads, create_graph=create_graph, allow_unused=True
        )
    return dict(zip(inputs, found, strict=True))


def anywhere_like(tensor: Tensor) -> Tensor:
    """Takes the place of an argument that was not saved, since the operator is linear in it."""
    anywhere = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    anywhere.requires_grad = True  # torch.func forbids requires_grad_().
    return anywhere


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def batch_size(in_dims: Named, *args: Any) -> int:
    pairs = zip(args, vars(in_dims).values(), strict=False)
    return int(next(t.shape[dim] for t, dim in pairs if dim is not None))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def map_results(function: Callable[..., Any], results: Any, *others: Any) -> Any:
    """Applies the function to each result, along with the matching item of each of `others`."""
    if isinstance(results, tuple):
        return tuple(map(function, results, *others))
    return function(results, *others)


def on_meta(arg: Any, dropped_dim: int | None = None) -> Any:
    """A tensor's shape and dtype alone, for `check` and `fake`. Other arguments pass."""
    if not isinstance(arg, Tensor):
        return arg
    shape = [size for d, size in enumerate(arg.shape) if d != dropped_dim]
    return torch.empty(shape, dtype=arg.dtype, device="meta")
