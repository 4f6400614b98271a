"""Makes a checkpoint's recomputation take the path that its forward took.

A module's paths save different tensors. A hook or an option may change between the two passes, and
the backward would then get one path's tensors in place of another's.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.compiler import is_dynamo_compiling

from fused_ops._runtime.torch_private import checkpoint_of, saved_tensor_hooks

# Then by module: what a checkpoint's forward decided, and what a recomputation has yet to read.
_decided: "WeakKeyDictionary[Any, dict[int, list[Any]]]" = WeakKeyDictionary()
_unread: "WeakKeyDictionary[Any, dict[int, Any]]" = WeakKeyDictionary()


def _as_it_is(condition: Any) -> Any:
    return condition


def decider(owner: object) -> Callable[[Any], Any]:
    """Every condition that picks a module's or a function's path must pass through its result."""
    hooks = None if is_dynamo_compiling() else saved_tensor_hooks()
    if not hooks or not (found := checkpoint_of(hooks)):
        return _as_it_is
    checkpoint, recomputation = found
    decided = _decided.setdefault(checkpoint, {}).setdefault(id(owner), [])
    if recomputation:
        unread = _unread.setdefault(recomputation, {}).setdefault(id(owner), iter(decided))
        return lambda _: next(unread, False)  # With none, it was patched after its forward.

    def record(condition: Any) -> Any:
        decided.append(condition)
        return condition

    return record
