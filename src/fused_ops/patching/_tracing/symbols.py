"""What a method sees while it is traced: symbols for its tensors, stand-ins for all else."""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor
from torch.backends import mps

from fused_ops.patching._tracing.bytecode import count_unpacked, spreads_into_call
from fused_ops.patching._tracing.program import Kind, Lookup, Step, UnsupportedError

if TYPE_CHECKING:
    from fused_ops.patching._tracing.tracer import Tracer

# Other attributes may be None, which a symbol could not show to `is None`.
_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "T", "mT"}


def unpacked(values: Sequence[Any], count: int) -> Sequence[Any]:
    if len(values) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(values)}")
    return values


def chained(*parts: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(item for part in parts for item in part)


class _Opaque:
    """Refuses whatever would otherwise succeed without the tracer seeing it."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnsupportedError("it changes or inspects an object in a way that cannot be followed")

    __setattr__ = __delattr__ = __eq__ = __ne__ = __hash__ = __contains__ = _refuse
    __repr__ = __str__ = __format__ = _refuse


class _Spread(_Opaque):
    """Stands for all the items of `*sizes`, on their way into `view` or `reshape`."""

    _sizes: "Symbol"
    _frame: FrameType

    def __init__(self, sizes: "Symbol", frame: FrameType) -> None:
        vars(self).update(_sizes=sizes, _frame=frame)


class Symbol(_Opaque):
    """A value that is known only at run time."""

    _tracer: "Tracer"
    _step: Step

    def __init__(self, tracer: "Tracer", step: Step) -> None:
        vars(self).update(_tracer=tracer, _step=step)

    def __getattr__(self, name: str) -> Any:
        if name in _ATTRIBUTES or (name == "type" and self._step.target == "device"):
            return self._tracer.record(Kind.ATTRIBUTE, name, self)
        if not callable(getattr(Tensor, name, None)):
            raise UnsupportedError(f"it reads .{name} of a tensor")

        def method(*args: Any, **kwargs: Any) -> Symbol:
            spread = [arg for arg in args if type(arg) is _Spread]
            if spread and name in ("view", "reshape") and spread[0]._frame is sys._getframe(1):
                self._tracer.spreads_under_way -= len(spread)
                parts = (arg._sizes if type(arg) is _Spread else (arg,) for arg in args)
                args = (self._tracer.record(Kind.FUNCTION, chained, *parts),)
            return self._tracer.record(Kind.METHOD, name, self, *args, **kwargs)

        return method

    def __bool__(self) -> bool:
        return self._tracer.decide(self._step)

    def __iter__(self) -> Iterator[Any]:
        """Only `a, b = value` says how many items there are. `view(*sizes)` need not know."""
        frame = sys._getframe(1)
        if spreads_into_call(frame) and self._step.kind != Kind.CHILD:
            self._tracer.spreads_under_way += 1
            return iter([_Spread(self, frame)])
        count = count_unpacked(frame)
        if count is None or self._step.kind == Kind.CHILD:
            raise UnsupportedError("it loops over a tensor, or unpacks a child's result")
        items = self._tracer.record(Kind.FUNCTION, unpacked, self, count)
        return iter([items[index] for index in range(count)])

    def __getitem__(self, index: Any) -> "Symbol":
        return self._tracer.record(Kind.FUNCTION, operator.getitem, self, index)


def _recorder(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        operands = (*others, self) if reflected else (self, *others)
        return self._tracer.record(Kind.FUNCTION, function, *operands)

    return method


def _comparer(function: Callable[[Any, Any], bool]) -> Callable[[Symbol, Any], Any]:
    """A block may hold a workaround for Apple's GPUs, which only torch for macOS can reach."""

    def method(self: Symbol, other: Any) -> Any:
        is_device_type = (self._step.kind, self._step.target) == (Kind.ATTRIBUTE, "type")
        if is_device_type and type(other) is str and other == "mps" and not mps.is_built():
            return function("another", other)
        return self._tracer.record(Kind.FUNCTION, function, self, other)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Symbol, f"__{_name}__", _recorder(getattr(operator, f"__{_name}__")))
    setattr(Symbol, f"__i{_name}__", _recorder(getattr(operator, f"__i{_name}__")))
    setattr(Symbol, f"__r{_name}__", _recorder(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("eq", "ne"):
    setattr(Symbol, f"__{_name}__", _comparer(getattr(operator, _name)))
for _name in ("lt", "le", "gt", "ge", "neg", "invert", "setitem"):
    setattr(Symbol, f"__{_name}__", _recorder(getattr(operator, _name)))


class StandIn(_Opaque):
    """An object that exists already. Whatever is read from it becomes a guard."""

    _tracer: "Tracer"
    _lookup: Lookup

    def __init__(self, tracer: "Tracer", lookup: Lookup) -> None:
        vars(self).update(_tracer=tracer, _lookup=lookup)

    def __getattr__(self, name: str) -> Any:
        return self._tracer.member(self._lookup, name)

    def __getitem__(self, key: Any) -> Any:
        if type(key) not in (int, str):
            raise UnsupportedError("it picks a child or an option by its data")
        return self._tracer.item(self._lookup, key)

    def __len__(self) -> int:
        return int(self._tracer.ask(len, self._lookup))

    def __bool__(self) -> bool:
        return bool(self._tracer.ask(bool, self._lookup))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.call(self._lookup, args, kwargs)
