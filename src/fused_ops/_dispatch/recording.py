"""Makes an operator's `autograd.Function` from its description.

In a model this code runs from cold caches, where each further function costs microseconds. So all
that follows from the schema is worked out beforehand, and names are looked up once.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.operator import Call, Named, Operator
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.errors import raise_as_torch_would
from fused_ops._runtime.library import has_kernels, warn_if_built_without
from fused_ops._runtime.torch_private import (
    below_autograd,
    has_tangent,
    in_func_transform,
    is_any_autocast_enabled,
    is_batched,
)

Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def _picker(positions: Sequence[int]) -> Picker:
    """An itemgetter that gives a tuple for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def recorder(operator: Operator) -> Call:
    """Runs the operator on all of its arguments, and records that for the backward."""
    if not operator.intermediates:
        return function_of(
            operator.name, *passes_of(operator, private.operator(operator.full_name))
        )
    kernel = operator.training or private.operator(f"_{operator.name}_training")
    apply, count = function_of(operator.name, *passes_of(operator, kernel)), operator.schema.results
    results = itemgetter(0 if count == 1 else slice(count))

    def record(*args: Any) -> Any:
        if not has_kernels(args[0]):
            warn_if_built_without(args[0])
            return operator.checked_reference(*args)
        return results(apply(*args))

    return record


def function_of(name: str, forward: Call, backward: Call) -> Call:
    """Makes an autograd Function, and returns its `apply`.

    The name shows in `grad_fn` and in profiles.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return private.fast_apply(function)


def passes_of(operator: Operator, kernel: Call) -> tuple[Call, Call]:
    """Makes the forward and the backward.

    Intermediates are returned as outputs too, which gives them the history that second derivatives
    need.
    """
    schema, keeps = operator.schema, bool(operator.intermediates)
    count = schema.results
    takes_missing_grads, takes_needs = operator.takes_missing_grads, bool(operator.training)

    saved_outputs = [*operator.saved_results, *operator.intermediates]
    first_saved = count - len(operator.saved_results)
    names, tensors = [*schema.names, *saved_outputs], [*schema.tensors, *saved_outputs]
    options = [name for name in names if name not in tensors]
    pick_options = _picker([names.index(name) for name in options])
    in_order = _picker([[*tensors, *options].index(name) for name in names])
    no_further_grads = [type(None)] * len(operator.intermediates)

    @functools.cache
    def picker_of(saved: tuple[str, ...]) -> Picker:
        """From the arguments, the intermediates and a None."""
        return _picker([names.index(name) if name in saved else len(names) for name in tensors])

    plans: dict[tuple[bool, ...], tuple[Named, list[str | None], Picker]] = {}

    def plan(needs_input_grad: tuple[bool, ...]) -> tuple[Named, list[str | None], Picker]:
        needs = operator.named(needs_input_grad)
        wanted = [name if needed else None for name, needed in vars(needs).items()]
        return plans.setdefault(needs_input_grad, (needs, wanted, picker_of(operator.saves(needs))))

    def forward(ctx: Any, *args: Any) -> Any:
        needs, _, pick = plans.get(ctx.needs_input_grad) or plan(ctx.needs_input_grad)
        if keeps:  # A private operator, which has no Python kernel to go around.
            outputs = kernel(needs, *args) if takes_needs else kernel(*args)
        else:
            with below_autograd():
                outputs = kernel(*args)
        if keeps or takes_missing_grads:
            ctx.materialize_grads = False
        if saved_outputs:
            args += outputs[first_saved:]
        ctx.to_save = pick((*args, None))  # All that `save_for_backward` does.
        ctx.options = pick_options(args)
        return outputs

    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        needs, wanted, _ = plans.get(ctx.needs_input_grad) or plan(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        args = in_order(saved + ctx.options)
        first = grads[0]
        if first is None and (first := next((g for g in grads if g is not None), None)) is None:
            return (None,) * len(wanted)
        is_plain = True
        if keeps and (grads[0] is None or count > 1 or [*map(type, grads[1:])] != no_further_grads):
            is_plain = all(grad is None for grad in grads[count:])
            if not takes_missing_grads:
                grads = (*private.with_zeros(ctx, grads, count), *grads[count:])
                first = grads[0]
        is_plain = is_plain and not (
            is_grad_enabled()
            or in_func_transform()
            or is_batched(first)
            or (count > 1 and any(grad is not None and is_batched(grad) for grad in grads))
            or has_tangent(grads + saved)
            or not has_kernels(first)
        )
        if is_plain:
            method, grad = operator.backward, first if count == 1 else grads[:count]
        else:
            method, grad = operator.differentiable_backward, first if len(grads) == 1 else grads
        try:
            if is_any_autocast_enabled():  # The forward has settled the dtypes.
                with private.without_autocast():
                    found = method(needs, grad, *args)
            else:
                found = method(needs, grad, *args)
        except RuntimeError as error:
            raise_as_torch_would(error)
        return tuple(map(found.get, wanted))  # type: ignore[arg-type]

    return forward, backward
