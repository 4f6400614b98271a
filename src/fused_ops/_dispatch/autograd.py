"""How a call meets autograd. `torch.library.register_autograd` is slow, and breaks `jvp`."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.autocast import narrowed_arguments
from fused_ops._dispatch.operator import Call, Operator
from fused_ops._dispatch.recording import recorder
from fused_ops._dispatch.tensor_options import refuse_trained
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.errors import raise_as_torch_would
from fused_ops._runtime.torch_private import (
    any_requires_grad,
    below_autograd,
    has_tangent,
    in_func_transform,
    is_any_autocast_enabled,
)

_PLAIN_TENSORS = {Tensor, torch.nn.Parameter, type(None)}
_PLAIN_OPTIONS = {bool, int, float, str, torch.dtype, tuple, list, type(None)}


class Autograd:
    """The ways to call one operator. All but `kernel` need every argument."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self._record = operator.around_recording(recorder(operator))
        self._run = private.operator(operator.full_name)

    def kernel(self) -> Call:
        """The function that is registered for the dispatcher's Autograd key."""
        operator, record, run = self.operator, self._record, self._run
        rules, defaults = operator.subclass_rules, operator.schema.defaults
        reference = operator.with_defaults(operator.checked_reference)

        def kernel(*args: Any) -> Any:
            if in_func_transform() or has_tangent(args):
                return reference(*args)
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
                raise_as_torch_would(error)

        return kernel

    def directly(self, otherwise: Call) -> Call:
        """Skips all checks.

        The caller must have seen plain arguments, an ordinary call and no work for autocast.
        """
        record, run, records_unobserved = self._record, self._run, private.records_unobserved

        def call(*args: Any) -> Any:
            try:
                if is_grad_enabled() and any_requires_grad(*args):
                    return record(*args) if records_unobserved() else otherwise(*args)
                with below_autograd():
                    return run(*args)
            except RuntimeError as error:
                raise_as_torch_would(error)

        return call

    def short_path(self, otherwise: Call) -> Call:
        """Does what `kernel` would for the ordinary call, without the dispatcher's detour."""
        operator, schema, directly = self.operator, self.operator.schema, self.directly(otherwise)
        is_compiling, is_ordinary = torch.compiler.is_dynamo_compiling, private.is_ordinary_call
        has_autocast_rule = operator.has_autocast_rule
        plain: set[tuple[type, ...]] = set()

        def are_plain(types: tuple[type, ...]) -> bool:
            pairs = zip(schema.names, types, strict=True)
            if all(
                t in (_PLAIN_TENSORS if n in schema.tensors else _PLAIN_OPTIONS) for n, t in pairs
            ):
                plain.add(types)
            return types in plain

        def call(*args: Any) -> Any:
            if is_compiling():
                refuse_trained(operator, args)
                return otherwise(*args)
            try:
                if (types := (*map(type, args),)) not in plain and not are_plain(types):
                    refuse_trained(operator, args)
                    return otherwise(*args)
                if not is_ordinary():
                    return otherwise(*args)
                if not (has_autocast_rule and is_any_autocast_enabled()):
                    return directly(*args)
                if operator.casts_like_linear:
                    cast = narrowed_arguments(operator, args, args[0].device.type)
                    with private.without_autocast():
                        return directly(*cast)
                return otherwise(*args)
            except (AttributeError, RuntimeError, TypeError) as error:
                operator.check_types(*args)  # This comes last, since it takes microseconds.
                raise_as_torch_would(error)

        return call
