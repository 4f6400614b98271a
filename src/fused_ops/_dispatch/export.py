"""For runtimes that lack our operators: their references, in the operations of eager code."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fused_ops._dispatch.formulas import portably
from fused_ops._dispatch.layout import same_shape
from fused_ops._dispatch.operator import OPERATORS, Operator, map_results
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.library import LIBRARY


def decompositions() -> dict[private.Overload, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that turns every operator into ATen's."""
    return {op.overload: op.with_defaults(partial(_decomposed, op)) for op in OPERATORS.values()}


class _NamingLinearLayers(TorchFunctionMode):
    """Quantisers find a layer by the source of its node, which would be our operator."""

    numbers = itertools.count()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.linear:
            return function(*args, **kwargs or {})
        with private.as_source_of_nodes(f"fused_ops_linear_{next(self.numbers)}", function):
            return function(*args, **kwargs or {})


def _decomposed(operator: Operator, *args: Any) -> Any:
    # Below autograd, `F.linear` stays whole, as quantisers expect it.
    with portably(), private.below_autograd(), _NamingLinearLayers():
        return map_results(_laid_out_like, operator.exported(*args), operator.fake(*args))


def _laid_out_like(result: Tensor, fake: Tensor) -> Any:
    """Keeps our operator's strides, since the graph may hold views that rely on them."""
    if fake.is_contiguous():
        return result.contiguous()
    if same_shape(result.stride(), fake.stride()):
        return result
    order = fake.dim_order()
    return result.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def register_for_onnx(operator: Operator) -> None:
    """Serves both exporters: one uses torch.jit.trace, and the other an exported program."""
    op = operator.overload

    @operator.with_defaults
    def portable(*args: Any) -> Any:
        with private.without_jit_trace():
            operator.check(*args)
        with portably():
            return operator.exported(*args)

    def traced(keys: Any, *args: Any) -> Any:
        return portable(*args) if private.is_exporting_to_onnx() else add_to_trace(keys, *args)

    def functional(mode: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not private.is_exporting_to_onnx():
            return mode.__torch_dispatch__(function, types, args, kwargs)
        with mode:
            return portable(*args)

    # Without one of these names, that exporter reports that it does not know the operator.
    if private.TRACER_KEY is not None:
        add_to_trace = torch.library.get_kernel(op, private.TRACER_KEY).call_boxed
        LIBRARY.impl(op, traced, "Tracer", with_keyset=True)
    if mode := private.FunctionalTensorMode:
        torch.library.register_torch_dispatch(op, mode, functional, lib=LIBRARY)
