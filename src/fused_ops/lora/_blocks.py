"""What a patched model runs: a group of layers, a gate or a whole MLP, each as one autograd node.

These are no operators, since they take any number of adapters, and dropout. They serve eager calls
on plain tensors, without autocast.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.formulas import gated_product
from fused_ops._dispatch.layout import as_rows
from fused_ops._dispatch.operator import Named, differentiate
from fused_ops._dispatch.recording import function_of
from fused_ops._runtime import torch_private as private
from fused_ops._runtime.errors import raise_as_torch_would
from fused_ops.linear._backward import gate_gradients
from fused_ops.linear._last_layer import last_layer_node, placeholder_for
from fused_ops.lora import _kernels as kernels
from fused_ops.lora._group import Group


class Block(NamedTuple):
    first: Group
    activation: str | None = None
    """With one, the first group is a gate's layer and a value's."""
    last: Group | None = None
    """The one layer that takes their product."""

    def flat(self) -> list[Any]:
        return self.first.flat() + self.last.flat() if self.last else self.first.flat()

    def refilled(self, values: Sequence[Any]) -> "Block":
        first, activation, last = self
        if last:
            last = last.refilled(values[-2 - 3 * len(last.scales) :])
        return Block(first.refilled(values), activation, last)

    def formula(self, x: Tensor) -> tuple[Tensor, ...]:
        results = self.first.formula(x)
        if self.activation:
            results = [gated_product(results[0], results[1], self.activation)]
        return tuple(self.last.formula(results[0]) if self.last else results)


def run(block: Block, x: Tensor, copies: bool) -> Sequence[Tensor]:
    """If it `copies`, the backward does not mind that x is overwritten meanwhile."""
    tensors = block.flat()
    try:
        if not (is_grad_enabled() and private.any_requires_grad(x, *tensors)):
            return _up_to_last_layer(block, x, keeps=False, copies=False).finish()
        if block.last and private.saved_tensor_hooks():
            placeholder, _, finish = _MLP(x, block, copies, True, *tensors)
            return [_LAST_LAYER(placeholder, lambda: finish()[0])]
        node = _MLP if block.last else _GATE if block.activation else _LINEAR
        results: Sequence[Tensor] = node(x, block, copies, False, *tensors)[:-2]
        return results
    except RuntimeError as error:
        raise_as_torch_would(error)


class _Progress(NamedTuple):
    finish: "partial[list[Tensor]]"
    """Gives the results."""
    copy: Tensor
    intermediates: tuple[Tensor | None, ...]
    """The first group's `low`, the gate, the value, and the last group's `low`."""


def _up_to_last_layer(block: Block, x: Tensor, keeps: bool, copies: bool) -> _Progress:
    first, activation, last = block
    low, copy, ups = first.reduce(x, copies)
    layers = x, first.weights, first.biases, low, ups
    if not activation:
        return _Progress(partial(kernels.project, *layers), copy, (low, None, None, None))
    product, *both = kernels.gate(*layers, activation, keeps)
    if not last:
        return _Progress(partial(list, [product]), copy, (low, *both, None))
    last_low, _, ups = last.reduce(product)
    finish = partial(kernels.project, product, last.weights, last.biases, last_low, ups)
    return _Progress(finish, copy, (low, *both, last_low))


def _forward(ctx: Any, x: Tensor, block: Block, copies: bool, defers: bool, *tensors: Any) -> Any:
    """Returns the results or a placeholder, the copy of x, and the deferred rest of the work.

    As an output, the copy has a history, which second derivatives need.
    """
    finish, copy, intermediates = _up_to_last_layer(block, x, keeps=True, copies=copies)
    needs = ctx.needs = block.refilled(ctx.needs_input_grad[4:])
    if block.first.weights[0] is None:  # No gradient needs the result of a layer that has run.
        tensors = None, None, *tensors[2:]
    ctx.to_save, ctx.materialize_grads = (copy if copies else x, *intermediates, *tensors), False
    ctx.trained_results = 1 if block.activation else len(block.first.counts)
    if defers and block.last:
        return placeholder_for(finish.args[0], block.last.weights[0]), copy, finish
    results = finish()
    if not (ctx.needs_input_grad[0] or block.activation):
        trained = _trained_layers(needs.first)
        ctx.trained_results = len(trained)
        ctx.mark_non_differentiable(*(y for i, y in enumerate(results) if i not in trained))
    return *results, copy, None


def _trained_layers(needs: Group) -> set[int]:
    layers = range(len(needs.counts))
    owners = [*layers, *layers, *needs.owners() * 3]
    return {layer for layer, needed in zip(owners, needs.flat(), strict=True) if needed}


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    *grads, copy_grad, _ = grads  # type: ignore[assignment]
    saved, needs, needs_x = ctx.saved_tensors, ctx.needs, ctx.needs_input_grad[0]
    block, given = needs.refilled(saved[5:]), [grad for grad in grads if grad is not None]
    x_grad, found = None, [None] * len(saved[5:])
    if given:
        is_special = (
            is_grad_enabled()
            or private.in_func_transform()
            or any(map(private.is_batched, given))
            or private.has_tangent(tuple(given))
        )
        # A result that nothing used leaves its layer without gradients, which the formula knows.
        is_unused = len(given) < ctx.trained_results
        method = _by_formula if is_special or is_unused else _by_kernels
        try:
            with private.without_autocast():
                x_grad, found = method(block, needs, needs_x, grads, *saved[:5])
        except RuntimeError as error:
            raise_as_torch_would(error)
    if copy_grad is not None and needs_x:
        x_grad = copy_grad if x_grad is None else x_grad + copy_grad
    return x_grad, None, None, None, *found


def _by_kernels(
    block: Block, needs: Block, needs_x: bool, grads: Sequence[Any], x: Tensor, *saved: Any
) -> tuple[Tensor | None, list[Any]]:
    (first, activation, last), (low, gate, value, last_low) = block, saved
    of_last = []
    if last and needs.last:
        trains = needs.last.weights[0], any(needs.last.a), any(needs.last.b)
        halves, *found = kernels.mlp_backward(
            grads, gate, value, activation, last.weights, *last[2:], last_low, *trains
        )
        grads, of_last = halves, _flat_gradients(last, needs.last, grads, *found)
        del found  # It has the product, whose memory the other gradients may take.
    elif activation:
        both = gate_gradients(
            as_rows(grads[0]), None, gate, value, activation, "first", False, False
        )[0]
        grads = both.view(*x.shape[:-1], -1).chunk(2, -1)
    elif not needs_x:
        # A frozen layer then has no gradient. Only if it has adapters does a kernel read one.
        layers = zip(grads, first.counts, first.weights, strict=True)
        grads = [
            low.new_zeros(len(low) * bool(n), len(w)) if g is None else g for g, n, w in layers
        ]
    rows, trains_b = x if any(needs.first.a) else None, any(needs.first.b)
    x_grad, *found = kernels.backward(
        grads, rows, first.weights, *first[2:], low, trains_b, needs_x
    )
    return x_grad if needs_x else None, _flat_gradients(
        first, needs.first, grads, x, *found
    ) + of_last


def _flat_gradients(
    group: Group,
    needs: Group,
    grads: Sequence[Tensor],
    x: Tensor,
    a_grads: Sequence[Tensor],
    b_grads: Sequence[Tensor],
) -> list[Any]:
    """Adds those of any trained weights and biases, in the order of `Group.flat`."""
    layers, none = len(group.counts), [None] * len(group.scales)
    found: list[Any] = [*[None] * (2 * layers), *(a_grads or none), *(b_grads or none), *none]
    for layer in range(layers) if any(needs.weights) or any(needs.biases) else ():
        rows = as_rows(grads[layer])
        if needs.weights[layer]:
            found[layer] = rows.t().mm(as_rows(x))
        if needs.biases[layer]:
            found[layers + layer] = rows if group.weights[layer] is None else rows.sum(0)
    return found


def _by_formula(
    block: Block, needs: Block, needs_x: bool, grads: Sequence[Any], x: Tensor, *_: Any
) -> tuple[Tensor | None, list[Any]]:
    """These gradients can be differentiated again."""
    tensors = {f"tensor_{index}": each for index, each in enumerate(block.flat())}
    wanted = Named(x=needs_x)
    for (name, tensor), needed in zip(tensors.items(), needs.flat(), strict=True):
        setattr(wanted, name, needed and tensor is not None)
    found = differentiate(
        lambda x, *flat: block.refilled(flat).formula(x), wanted, tuple(grads), x=x, **tensors
    )
    flat = [*map(found.get, tensors)]
    if block.first.weights[0] is None and needs.first.biases[0]:
        flat[1] = grads[0].reshape(-1, grads[0].shape[-1])
    return found.get("x"), flat


_LINEAR, _GATE, _MLP = (
    function_of(name, _forward, _backward) for name in ("lora_linears", "lora_gate", "lora_mlp")
)
_LAST_LAYER = last_layer_node("lora_mlp")
