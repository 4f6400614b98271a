"""How a call meets autograd. `torch.library.register_autograd` is slow, and breaks `jvp`."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.operator import Operator
from fused_ops._dispatch.recording import Call, recorder
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.torch_private import (
    any_requires_grad,
    below_autograd,
    has_tangent,
    in_func_transform,
    is_recomputation_selective,
)

_PLAIN_TENSORS = {Tensor, torch.nn.Parameter, type(None)}
_PLAIN_OPTIONS = {bool, int, float, str, torch.dtype, type(None)}


class Autograd:
    """An operator's two entrances, `kernel` and `short_path`. The second needs every argument."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self._record = recorder(operator)
        self._run = private.operator(operator.name)

    def kernel(self) -> Call:
        """For the dispatcher's Autograd key."""
        operator, record, run = self.operator, self._record, self._run
        rules, defaults = operator.subclass_rules, operator.schema.defaults
        reference, unfused = operator.with_defaults(operator.checked_reference), operator.unfused

        def kernel(*args: Any) -> Any:
            if in_func_transform() or has_tangent(args):
                return reference(*args)
            if (
                unfused
                and is_recomputation_selective()
                and rules.keys().isdisjoint(map(type, args))
            ):
                args += defaults[len(args) :]
                operator.check(*args)
                return unfused(*args)
            try:
                if not (any_requires_grad(*args) and is_grad_enabled()):
                    with below_autograd():
                        return run(*args)
                args += defaults[len(args) :]
                for arg in args if rules else ():
                    if type(arg) in rules:
                        return rules[type(arg)](*args)
                return record(*args)
            except RuntimeError as error:
                _raise_failed_check(error)
                raise

        return kernel

    def short_path(self, otherwise: Call) -> Call:
        """Does what `kernel` would for the ordinary call, without the dispatcher's detour."""
        schema, record, run = self.operator.schema, self._record, self._run
        is_compiling, is_ordinary = torch.compiler.is_dynamo_compiling, private.is_ordinary_call
        records_unobserved = private.records_unobserved

        plain: set[tuple[type, ...]] = set()

        def are_plain(types: tuple[type, ...]) -> bool:
            pairs = zip(schema.names, types, strict=True)
            if all(
                t in (_PLAIN_TENSORS if n in schema.tensors else _PLAIN_OPTIONS) for n, t in pairs
            ):
                plain.add(types)
            return types in plain

        def call(*args: Any) -> Any:
            if (
                not is_compiling()
                and is_ordinary()
                and ((types := (*map(type, args),)) in plain or are_plain(types))
            ):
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
