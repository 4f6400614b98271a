"""Connects a described operator to PyTorch's dispatcher."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from fused_ops._dispatch import autocast, export, tensor_options
from fused_ops._dispatch.autograd import Autograd
from fused_ops._dispatch.operator import OPERATORS, Operator, as_tuple, map_results, on_meta
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.errors import raise_as_torch_would
from fused_ops._runtime.late_imports import after_import
from fused_ops._runtime.library import LIBRARY, warn_if_built_without

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

AUTOGRADS: dict[Operator, Autograd] = {}
"""The autograd wrappers of the public operators, and of their widened forms for autocast."""
_SUBCLASSES: dict[type, Callable[..., Any]] = {}
_OTHER_BACKENDS = ("CompositeExplicitAutograd", "NestedTensorCPU", "NestedTensorCUDA")


def register(operator: Operator) -> Callable[..., Any]:
    """Registers the operator, and returns the quickest way to call it, with all arguments by
    position.
    """
    OPERATORS[operator.full_name] = operator
    _connect(operator)
    if operator.widens_on:
        twin = autocast.widened_twin(operator)
        _connect(twin)
        autocast.register_widening(operator, twin)
    if operator.casts_like_linear:
        autocast.register_narrowing(operator)
    if operator.intermediates and not operator.training:
        _connect_training(operator)
    if operator.flops:
        count_flops(operator.name, operator.with_defaults(operator.flops))
    if operator.full_name != operator.name:
        return quick_overload(operator.full_name)
    tensor_options.guard_packet(operator)
    return AUTOGRADS[operator].short_path(getattr(torch.ops.fused_ops, operator.name))


def quick_overload(name: str) -> Callable[..., Any]:
    """What `register` returned, but graphs name the operator's overload."""
    return AUTOGRADS[OPERATORS[name]].short_path(OPERATORS[name].overload)


def register_private(
    name: str, fake: Callable[..., Any], flops: Callable[..., int] | None = None
) -> Callable[..., Any]:
    """For helper operators, which only run on our kernels and are never differentiated."""
    torch.library.register_fake(f"fused_ops::{name}", fake, lib=LIBRARY)
    private.customise_calls(private.overload(name), raise_as_torch_would)
    if flops:
        count_flops(name, flops)
    return private.operator(name)


def count_flops(name: str, flops: Callable[..., int]) -> None:
    """`FlopCounterMode`'s module imports Triton, so this waits until someone wants it."""
    op = getattr(torch.ops.fused_ops, name)
    after_import(
        "torch.utils.flop_counter",
        lambda counter: counter.register_flop_formula(op, get_raw=True)(
            lambda *args, out_val: flops(*args)
        ),
    )


def register_subclass(subclass: type, run: Callable[..., Any]) -> None:
    """Calls on such tensors go to `run(operator, *args)`, for later operators too."""
    _SUBCLASSES[subclass] = run
    for operator in AUTOGRADS:
        _connect_subclass(operator, subclass)


def _connect_subclass(operator: Operator, subclass: type) -> None:
    run = operator.with_defaults(partial(_SUBCLASSES[subclass], operator))
    # Where gradients are needed it runs above autograd, which then follows what it does.
    operator.subclass_rules[subclass] = run
    torch.library.register_torch_dispatch(
        operator.overload, subclass, lambda cls, op, types, args, kwargs: run(*args), lib=LIBRARY
    )


def _connect_training(operator: Operator) -> None:
    def fake(*args: Any) -> tuple[Any, ...]:
        return *as_tuple(operator.checked_fake(*args)), *operator.fake_intermediates(*args)

    def without_kernel(*args: Any) -> NoReturn:
        operator.check(*args)  # It names the argument, such as a sparse one.
        operator.checks.fail("it has no kernel for these tensors", NotImplementedError)

    name = f"_{operator.name}_training"
    register_private(name, fake, operator.flops)
    for key in _OTHER_BACKENDS:
        LIBRARY.impl(name, without_kernel, key)
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "AutogradNestedTensor")


def _batched(operator: Any, info: Any, in_dims: Sequence[int | None], *given: Any) -> Any:
    args = *given, *operator.schema.defaults[len(given) :]
    dims = *in_dims, *[None] * (len(args) - len(given))
    # An error should give the shapes of one example, which are what the caller sees.
    operator.check(*map(on_meta, args, dims))
    results = operator.batched(operator.named(dims), *args)
    return results, map_results(lambda _: 0, results)


def _connect(operator: Operator) -> None:
    op = operator.overload

    def without_kernel(*args: Any) -> Any:
        empty = operator.checked_fake(*args)  # Compiled graphs rely on its strides.
        warn_if_built_without(as_tuple(empty)[0])
        return map_results(torch.Tensor.copy_, empty, operator.reference(*args))

    AUTOGRADS[operator] = Autograd(operator)
    private.tag_as_pt2_compliant(op)
    # Compiled graphs and `inference_mode` reach the library without passing our Python kernels.
    private.customise_calls(op, raise_as_torch_would)
    torch.library.register_fake(op, operator.with_defaults(operator.checked_fake), lib=LIBRARY)
    if operator.batched:
        torch.library.register_vmap(op, partial(_batched, operator), lib=LIBRARY)
    else:
        reference = operator.with_defaults(operator.checked_reference)
        LIBRARY.impl(op, reference, "FuncTorchBatchedDecomposition")
    for name in _OTHER_BACKENDS:
        LIBRARY.impl(op, operator.with_defaults(without_kernel), name)
    LIBRARY.impl(op, operator.around_kernel(AUTOGRADS[operator].kernel()), "Autograd")
    export.register_for_onnx(operator)
    for subclass in _SUBCLASSES:
        _connect_subclass(operator, subclass)


def reference_of(
    function: Callable[Parameters, Result], overload_for: Callable[..., str] | None = None
) -> Callable[Parameters, Result]:
    """Makes the function in `fused_ops.reference` that matches an operator's public function.

    `overload_for` gets the arguments, and gives the full name of an overload that takes them all.
    """
    signature = inspect.signature(function)

    def reference(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = [*bound.arguments.values()]
        operator = OPERATORS[overload_for(*values) if overload_for else function.__name__]
        operator.check_types(*values)
        result: Result = operator.checked_reference(*values)
        return result

    reference.__module__, reference.__doc__ = "fused_ops.reference", function.__doc__
    reference.__name__ = reference.__qualname__ = function.__name__
    vars(reference)["__signature__"] = signature
    return reference
