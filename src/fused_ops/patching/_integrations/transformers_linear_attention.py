"""The helper functions in which transformers' hybrid models run a convolution or the delta rule.

A helper is tried if its parameters have the usual names, and replaced only if its values agree.
"""

import functools
import itertools
import logging
from collections.abc import Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.registration import quick_overload
from fused_ops._runtime import torch_private as private
from fused_ops.linear_attention._convolution import MOST_TAPS
from fused_ops.linear_attention._delta_rule import LARGEST_KEY, LARGEST_VALUE
from fused_ops.patching._fusing.probes import is_floating, probe
from fused_ops.patching._integrations.replacements import PROBED_TOKENS, Replacement
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.source import beneath_decorators, parameters_of

_causal_conv1d, _gated_delta_rule = map(quick_overload, ("causal_conv1d", "gated_delta_rule"))
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


def _are_on_one_device(first: Any, *others: Any) -> bool:
    return is_floating(first) and all(
        each is None or (is_floating(each) and each.device == first.device) for each in others
    )


class _DeltaRule(Replacement):
    operator, inputs, ignored = "gated_delta_rule", 5, ("chunk_size",)
    options = "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"

    def probes(self, dtype: torch.dtype) -> Iterator[Sequence[Any]]:
        """Rows from tiny to large reveal the helper's eps, and a wide range of gates reveals any
        clamp.
        """
        for normalizes, heads, tokens in itertools.product(
            (True, False), (4, 2), (PROBED_TOKENS, 3)
        ):
            is_short = tokens < PROBED_TOKENS
            sizes = 10 ** (-3 * probe(1, tokens, 1, 1, seed=0).abs()) if normalizes else 0.15
            q, k = (sizes * probe(1, tokens, heads, 6, seed=seed) for seed in (1, 2))
            g, beta = -(probe(1, tokens, 4, seed=3) ** 4), 2 * probe(1, tokens, 4, seed=4).sigmoid()
            rows = [each.to(dtype) for each in (q, k, probe(1, tokens, 4, 5, seed=5))]
            state = probe(1, 4, 6, 5, seed=6).float() if is_short else None
            yield *rows, g.float(), beta.to(dtype), state, is_short, normalizes

    def variant(self, *given: Any) -> Hashable:
        q, k, v, g, beta, state, _, normalizes = given
        if any(each is None for each in given[:5]) or not _are_on_one_device(*given[:6]):
            return None
        # The helpers compute in float32, even for float64.
        if not (q.dim() == 4 == v.dim() and q.dtype == k.dtype == v.dtype != torch.float64):
            return None
        batch, times, heads, keys = q.shape
        fits = (
            0 < keys <= LARGEST_KEY and 0 < v.shape[3] <= LARGEST_VALUE and 0 < heads <= v.shape[2]
        )
        if not (fits and k.shape == q.shape and v.shape[2] % heads == 0):
            return None
        if not g.shape == beta.shape == v.shape[:3] == (batch, times, v.shape[2]):
            return None
        if state is not None and state.shape != (batch, v.shape[2], keys, v.shape[3]):
            return None
        return bool(normalizes), bool(heads != v.shape[2])

    def run(self, *given: Any) -> Any:
        state, gives_state, normalizes = given[5:]
        if state is not None and is_grad_enabled():
            state = state.clone()  # A cache overwrites it before the backward.
        result, state = _gated_delta_rule(*given[:5], None, state, bool(normalizes), None)
        return result, state if gives_state else None


class _Convolution(Replacement):
    """Its tensors are `[batch, channels, time]`."""

    operator, inputs, options = "causal_conv1d", 2, ("bias", "activation")

    def probes(self, dtype: torch.dtype) -> Iterator[Sequence[Any]]:
        for activation, (tokens, width) in itertools.product(
            _ACTIVATIONS, [(PROBED_TOKENS, 4), (1, 3)]
        ):
            x, weight = 3 * probe(1, tokens, 5, seed=0).mT, probe(5, width, seed=1)
            bias = probe(5, seed=2).to(dtype) if width == 4 else None
            yield x.to(dtype), weight.to(dtype), bias, activation

    def variant(self, *given: Any) -> Hashable:
        x, weight, bias, activation = given
        if weight is None or not _are_on_one_device(x, weight, bias):
            return None
        if not (x.dim() == 3 and weight.dim() == 2 and weight.shape[0] == x.shape[1]):
            return None
        fits = 0 < weight.shape[1] <= MOST_TAPS and (bias is None or bias.shape == x.shape[1:2])
        return (activation,) if fits and (activation is None or type(activation) is str) else None

    def run(self, *given: Any) -> Any:
        x, weight, bias, activation = given
        return self._convolve(x, weight, bias, activation, None)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Any, activation: Any, state: Any) -> Any:
        result = _causal_conv1d(x.mT, weight, bias, _ACTIVATIONS[activation], state, None)[0].mT
        return result.contiguous() if self.keeps_layout else result


class _ConvolutionStep(_Convolution):
    """For decoding. It updates a state, which may hold more inputs than the convolution needs."""

    inputs, is_trained = 3, False

    def probes(self, dtype: torch.dtype) -> Iterator[Sequence[Any]]:
        for x, *others in super().probes(dtype):
            for kept in (3, 4):
                yield x, probe(1, 5, kept, seed=3).to(dtype), *others

    def variant(self, *given: Any) -> Hashable:
        x, state, weight, *options = given
        variant = super().variant(x, weight, *options)
        if not (variant and is_floating(state) and state.device == x.device and state.dim() == 3):
            return None
        fits = state.shape[:2] == x.shape[:2] and 0 < state.shape[2] >= weight.shape[1] - 1
        # The helper rounds the state to the weight's dtype, and would hand on a state's history.
        keeps_bits = state.dtype == x.dtype and weight.dtype in (x.dtype, torch.float32)
        is_trained = is_grad_enabled() and any(t is not None and t.requires_grad for t in given[:4])
        return variant if fits and keeps_bits and x.shape[2] > 0 and not is_trained else None

    def run(self, *given: Any) -> Any:
        x, state, weight, bias, activation = given
        kept = state.shape[2]
        needed = state[..., kept + 1 - weight.shape[1] :].mT
        result = self._convolve(x, weight, bias, activation, needed)
        state.copy_(torch.cat([state, x], 2)[..., -kept:])
        return result


def _class_for(function: FunctionType) -> type[Replacement] | None:
    names = [*parameters_of(function.__code__)]
    if names[3:5] == ["g", "beta"] and {*_DeltaRule.options} <= {*names}:
        return _DeltaRule
    if names[1:4] == ["weight", *_Convolution.options] and "conv" in function.__name__:
        return _Convolution
    return (
        _ConvolutionStep if names[1:5] == ["conv_state", "weight", *_Convolution.options] else None
    )


def resembles(function: FunctionType) -> bool:
    return _class_for(function) is not None


def _hides_layouts(neighbours: Sequence[FunctionType]) -> bool:
    """Whether the layer has a delta rule.

    The convolution's result then goes only to the rule, and the rule's is made contiguous when its
    heads are merged. Other layers may hand the convolution's result to an adapter with dropout.
    """
    return any(_class_for(beneath_decorators(each)[-1]) is _DeltaRule for each in neighbours)


def replacement_for(
    chain: Sequence[FunctionType],
    helpers: Sequence[FunctionType],
    neighbours: Sequence[FunctionType],
) -> Replacement:
    """`chain` ends in a function that `resembles` one of ours, and that calls the `helpers`.

    The `neighbours` are the functions that the layer's own method calls.
    """
    homes = {each.__globals__["__name__"].partition(".")[0] for each in chain} | {"torch"}
    for cell in (cell for wrapper in chain[:-1] for cell in wrapper.__closure__ or ()):
        home = (getattr(cell.cell_contents, "__module__", None) or "torch").partition(".")[0]
        if callable(cell.cell_contents) and home not in homes:
            raise UnsupportedError(f"its `{chain[0].__name__}` runs the package {home}")
    codes = tuple(each.__code__ for each in (*chain, *helpers))
    replacement = _tried(tuple(chain), _hides_layouts(neighbours), codes)
    if not replacement.variants:
        name = chain[0].__name__
        raise UnsupportedError(f"its `{name}` computes something other than {replacement.operator}")
    return replacement


@functools.lru_cache(maxsize=256)
def _tried(chain: Sequence[FunctionType], is_layout_hidden: bool, codes: Hashable) -> Replacement:
    """The `codes` are only part of the cache's key."""
    cls: Any = _class_for(chain[-1])
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The helper would say that the model takes the slow path.
    try:
        with torch.inference_mode(False), private.without_autocast(), torch.device("cpu"):
            return cls(chain, is_layout_hidden)  # type: ignore[no-any-return]
    finally:
        logging.disable(level)
