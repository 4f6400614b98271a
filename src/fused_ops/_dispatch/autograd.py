"""Records a call for autograd. `torch.library.register_autograd` is slower, and breaks `jvp`.

In a model this code runs from cold caches, where even a generator costs microseconds. So all that
follows from the schema is worked out beforehand, and names are looked up once.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.operator import Named, Operator
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.library import has_kernels, warn_if_built_without
from fused_ops._runtime.torch_private import (
    any_requires_grad,
    below_autograd,
    has_tangent,
    in_func_transform,
    is_any_autocast_enabled,
    is_batched,
)

Call = Callable[..., Any]

_PLAIN_TENSORS = {Tensor, torch.nn.Parameter, type(None)}
_PLAIN_OPTIONS = {bool, int, float, str, torch.dtype, type(None)}


class Autograd:
    """An operator's two entrances, `kernel` and `short_path`. Both take all of its arguments."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self._record = _recorder(operator)
        self._run = private.operator(operator.name)

    def kernel(self) -> Call:
        """For the dispatcher's Autograd key."""
        operator, record, run = self.operator, self._record, self._run
        rules, defaults = operator.subclass_rules, operator.schema.defaults

        def kernel(*args: Any) -> Any:
            args += defaults[len(args) :]
            if in_func_transform() or has_tangent(args):
                return operator.checked_reference(*args)
            try:
                if not (any_requires_grad(*args) and is_grad_enabled()):
                    with below_autograd():
                        return run(*args)
                for arg in args if rules else ():
                    if type(arg) in rules:
                        return rules[type(arg)](*args)
                return record(*args)
            except RuntimeError as error:
                _raise_failed_check(error)
                raise

        return kernel

    def short_path(self, otherwise: Call) -> Call:
        """Does what `kernel` would for the ordinary call, without the way through the dispatcher."""
        schema, record, run = self.operator.schema, self._record, self._run
        is_compiling, is_ordinary = torch.compiler.is_dynamo_compiling, private.is_ordinary_call
        records_unobserved = private.records_unobserved

        @functools.cache
        def are_plain(*types: type) -> bool:
            return all(
                kind in (_PLAIN_TENSORS if name in schema.tensors else _PLAIN_OPTIONS)
                for name, kind in zip(schema.names, types, strict=True)
            )

        def call(*args: Any) -> Any:
            if not is_compiling() and is_ordinary() and are_plain(*map(type, args)):
                try:
                    if not (is_grad_enabled() and any_requires_grad(*args)):
                        with below_autograd():
                            return run(*args)
                    if records_unobserved():
                        return record(*args)
                except RuntimeError as error:
                    _raise_failed_check(error)
                    raise
            return otherwise(*args)

        return call


def _raise_failed_check(error: RuntimeError) -> None:
    """torch 2.16 no longer turns the failed checks of csrc/ops into ValueErrors."""
    if str(error).startswith("fused_ops."):
        raise ValueError(str(error)) from None


def _picker(positions: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """An itemgetter that gives a tuple for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _recorder(operator: Operator) -> Call:
    apply = private.fast_apply(_make_function(operator))
    if not operator.intermediates:
        return apply
    count = operator.schema.results
    results = itemgetter(0 if count == 1 else slice(count))

    def record(*args: Any) -> Any:
        if has_kernels(args[0]):
            return results(apply(*args))
        warn_if_built_without(args[0])
        return operator.checked_reference(*args)

    return record


def _make_function(operator: Operator) -> Any:
    """Intermediates are outputs too. That gives them a history, for second derivatives."""
    schema, keeps = operator.schema, bool(operator.intermediates)
    saves, count = operator.saves, schema.results
    kernel = private.operator(f"_{operator.name}_training" if keeps else operator.name)

    names = [*schema.names, *operator.intermediates]
    tensors = [*schema.tensors, *operator.intermediates]
    options = [name for name in names if name not in tensors]
    pick_options = _picker([names.index(name) for name in options])
    in_order = _picker([[*tensors, *options].index(name) for name in names])
    no_further_grads = [type(None)] * len(operator.intermediates)

    @functools.cache
    def picker_of(saved: tuple[str, ...]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        """From the arguments, the intermediates and a None."""
        return _picker([names.index(name) if name in saved else len(names) for name in tensors])

    @functools.cache
    def by_name(needs_input_grad: tuple[bool, ...]) -> tuple[Named, list[str | None]]:
        needs = operator.named(needs_input_grad)
        return needs, [name if needed else None for name, needed in vars(needs).items()]

    def forward(ctx: Any, *args: Any) -> Any:
        with below_autograd():
            outputs = kernel(*args)
        pick = picker_of(saves(by_name(ctx.needs_input_grad)[0], *args))
        if keeps:
            ctx.set_materialize_grads(False)
            args += outputs[count:]
        ctx.save_for_backward(*pick((*args, None)))
        ctx.options = pick_options(args)
        return outputs

    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        needs, wanted = by_name(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        args = in_order(saved + ctx.options)
        is_plain = True
        if keeps and (grads[0] is None or count > 1 or [*map(type, grads[1:])] != no_further_grads):
            if all(grad is None for grad in grads):
                return (None,) * len(wanted)
            is_plain = all(grad is None for grad in grads[count:])
            grads = (*private.with_zeros(ctx, grads, count), *grads[count:])
        first = grads[0]
        is_plain = is_plain and not (
            is_grad_enabled()
            or in_func_transform()
            or is_batched(first)
            or has_tangent(grads + saved)
            or not has_kernels(first)
        )
        if is_plain:
            method, grad = operator.backward, first if count == 1 else grads[:count]
        else:
            method, grad = operator.differentiable_backward, first if len(grads) == 1 else grads
        if is_any_autocast_enabled():  # The forward has settled the dtypes.
            with private.without_autocast():
                found = method(needs, grad, *args)
        else:
            found = method(needs, grad, *args)
        return tuple(map(found.get, wanted))  # type: ignore[arg-type]

    # The class's name shows in `grad_fn` and in profiles.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(operator.name.title().replace("_", ""), (torch.autograd.Function,), methods)
