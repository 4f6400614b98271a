"""Takes the place of a helper function that no trace can follow, after trying it by value."""

import dis
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled

from fused_ops._dispatch.operator import as_tuple
from fused_ops.patching._fusing.probes import layout_of, probe

PROBED_TOKENS = 70
"""The probes' length, which is more than the usual chunk of 64 tokens."""
_PACKING = "cu_seqlens", "seq_idx"


class Replacement(ABC):
    """Its `call` is called as the helper is, and passes on the calls that it does not take.

    The abstract methods get the inputs and then the options, all by position.
    """

    operator: ClassVar[str]
    inputs: ClassVar[int]
    """How many of the helper's first parameters are tensors. Their names do not matter."""
    options: ClassVar[tuple[str, ...]]
    ignored: ClassVar[tuple[str, ...]] = ()
    """Parameters that change only the rounding. Any further one must have its default."""
    is_trained: ClassVar[bool] = True

    def __init__(self, chain: Sequence[FunctionType], is_layout_hidden: bool) -> None:
        """`chain` is the helper, and the functions that it wraps.

        With `is_layout_hidden`, the caller copies the result before a dropout could see it.
        """
        self._helper, parameters = chain[0], inspect.signature(chain[-1]).parameters.values()
        named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
        self._names = [each.name for each in named]
        self._defaults = {
            each.name: each.default for each in named if each.default is not each.empty
        }
        self._read = [*self._names[: self.inputs], *self.options]
        self._fixed = {*self._names} - {*self._read, *self.ignored}
        self._takes_more = _ignores_further_keywords(chain[-1])
        # transformers may put a package's kernel there, which saves its inputs and has other
        # strides. The code around any other helper may rely on what that one does.
        self.is_interchangeable = chain[0].__globals__["__name__"].startswith("transformers.")
        # Even there, a dropout would show another layout: it draws its mask in the order of memory.
        self.keeps_layout = not (self.is_interchangeable and is_layout_hidden)

        outcomes: dict[Hashable, bool] = {}
        for given in (*self.probes(torch.float32), *self.probes(torch.bfloat16)):
            variant = self.variant(*given)
            outcomes[variant] = outcomes.get(variant, True) and self._agrees(given)
        self.variants = {variant for variant, agrees in outcomes.items() if agrees} - {None}
        """The kinds of call in which the helper computes what `run` does."""
        # Some releases refuse packed sequences, and others let them run into each other.
        bounds = torch.tensor([0, 2, PROBED_TOKENS], dtype=torch.int32, device="cpu")
        owners = (torch.arange(PROBED_TOKENS, device="cpu") >= 2).int()[None]
        first = next(self.probes(torch.float32))
        self._ignores_packing = self._agrees(first, cu_seqlens=bounds, seq_idx=owners)

    @abstractmethod
    def probes(self, dtype: torch.dtype) -> Iterator[Sequence[Any]]:
        """Calls of each variant. The first has one sequence of PROBED_TOKENS."""

    @abstractmethod
    def variant(self, *given: Any) -> Hashable:
        """What kind of call it is. None if the operator does not take it."""

    @abstractmethod
    def run(self, *given: Any) -> Any: ...

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._by_position(args, kwargs)
        if given is None or self.variant(*given) not in self.variants:
            return self._helper(*args, **kwargs)
        if self.is_trained and is_grad_enabled() and not self.is_interchangeable:
            given = [each.clone() if isinstance(each, Tensor) else each for each in given]
        return self.run(*given)

    def _by_position(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            return None
        for name, value in given.items():
            if name in self._fixed:
                if isinstance(value, Tensor) or value != self._defaults.get(name):
                    return None
            elif name not in self._names:
                is_packed = name in _PACKING and value is not None and not self._ignores_packing
                if is_packed or not self._takes_more:
                    return None
        given = {**self._defaults, **given}
        return [given[n] for n in self._read] if all(n in given for n in self._names) else None

    def _agrees(self, given: Sequence[Any], **more: Any) -> bool:
        """Compares the results, what is written to the arguments, and in float32 the gradients."""

        def helper(*values: Any) -> Any:
            options = dict(zip(self.options, values[self.inputs :], strict=True))
            return self._helper(*values[: self.inputs], **options, **more)

        is_wide = given[0].dtype == torch.float32
        try:
            (ours, actual), (theirs, expected) = (
                _outcome(each, given, self.is_trained and is_wide) for each in (self.run, helper)
            )
            pairs = list(zip([*ours, *actual], [*theirs, *expected], strict=True))
        except Exception:  # Another library's function can raise anything.
            return False
        if not all(_are_close(*pair, 1e-4 if is_wide else 5e-2) for pair in pairs):
            return False
        # A copy closes the gaps in a slice, but keeps the order of its dimensions.
        wanted = theirs[0].clone() if self.is_interchangeable else theirs[0]
        return not self.keeps_layout or layout_of(ours[0]) == layout_of(wanted)


def _ignores_further_keywords(function: FunctionType) -> bool:
    name, code = inspect.getfullargspec(function).varkw, function.__code__
    used = (each.argval for each in dis.get_instructions(code) if "FAST" in each.opname)
    return (
        bool(name) and name not in code.co_cellvars and all(name not in as_tuple(u) for u in used)
    )


def _outcome(function: Callable[..., Any], given: Sequence[Any], is_trained: bool) -> Any:
    """The results, and then the tensors afterwards with their gradients."""
    values = [each.clone() if isinstance(each, Tensor) else each for each in given]
    tensors = [each.requires_grad_(is_trained) for each in values if isinstance(each, Tensor)]
    with torch.set_grad_enabled(is_trained):
        results = as_tuple(function(*values))
        used = [each for each in results if each is not None and is_trained]
        loss: Any = sum((each * probe(*each.shape, seed=9)).sum() for each in used)
        return results, [*tensors, *(torch.autograd.grad(loss, tensors) if used else ())]


def _are_close(actual: Any, expected: Any, tolerance: float) -> bool:
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((actual - expected).float().norm() <= tolerance * expected.float().norm())
