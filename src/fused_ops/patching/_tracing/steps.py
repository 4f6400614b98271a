"""What instructions do, as a list of steps that refer to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch

UNKNOWN: Any = object()
SMALL = 4
"""The largest size or index that a pattern may name. Its probes have larger sizes."""

MEASURES = {
    *("shape", "ndim", "size", "dim", "numel", "len"),
    *("dtype", "promote_types", "device", "is_cuda", "measure"),
}
CASTS = {"to", "type", "type_as", "float", "cast_if"}
ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "neg"),
    *("pow", "square", "sqrt", "rsqrt", "reciprocal"),
}
CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
CURVES = {"erf", "erfc", "tanh", "sigmoid", "gelu", "silu", "relu", "exp"}
REDUCTIONS = {"mean", "var"}
JOINS = {"cat", "concat", "stack", "interleaved"}
TORCH_NORMS = {"layer_norm", "rms_norm", "group_norm"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "chunk", "split", "unbind"}
COMPLEX_VIEWS = {"view_as_complex", "view_as_real"}
VIEWS = {*RESHAPES, *COMPLEX_VIEWS, "getitem", "unpacked", "unsqueeze", "transpose", "permute"}
# Autocast runs these in float32 on some device. A number divided by a tensor is a `reciprocal`.
WIDENED = {"div", "truediv", "pow", "square", "exp", "rsqrt", "reciprocal", *TORCH_NORMS}
ADAPTED = "adapted layer"
"""The call of a layer with adapters. It may draw random numbers, so such steps keep their order."""
DROPPED = "dropout"
"""Dropout that may be active. It keeps its order too, and no fusion covers it."""
ALLOCATING = {
    ADAPTED,
    *(ARITHMETIC | CLAMPS | CURVES | REDUCTIONS | JOINS | TORCH_NORMS),
    *(
        "linear",
        "head",
        "conv2d",
        "batch_norm",
        "iadd",
        "normalize",
        "interpolate",
        "cross_entropy",
        "repeat_interleave",
        "repeat",
        "sin",
        "cos",
    ),
}
PURE = {
    *(MEASURES | CASTS | VIEWS | ALLOCATING),
    *("contiguous", "double", "squeeze", "expand", "narrow", "pad"),
}
"""The functions and methods of PyTorch that have no effect but their result."""
_MOVES = {*CASTS, *VIEWS, "snapshot", "interleaved"}


class Form(Enum):
    """How a step is written, given its target."""

    VARIABLE = auto()  # It has its value before the first instruction. The target is its name.
    SOURCE = auto()  # The target is an expression, such as a global's name.
    ATTRIBUTE = auto()  # The target is the name of an attribute of the first argument.
    METHOD = auto()  # Likewise, and the other arguments go to that.
    FUNCTION = auto()  # The target is a function.
    CHILD = auto()  # The first argument is a module that is called, and that may do anything.
    OPAQUE = auto()  # An instruction that was not followed. Its arguments are all that it reads.


@dataclass(frozen=True)
class Star:
    """Among arguments or in a tuple: all the items of a value whose length is unknown."""

    value: Any


@dataclass(eq=False, repr=False)
class Step:
    """One operation of a trace.

    Its arguments are steps, constants, and containers or slices of those.
    """

    operation: str
    """Such as "mul", alike for `a * b`, `torch.mul(a, b)` and `a.mul(b)`."""
    form: Form
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    example: Any = UNKNOWN
    """Its value at the time of `patch`, if it is stored somewhere. Only a guard makes it sure."""
    path: str = ""
    """With an example: an expression that finds the value without running any code."""
    instruction: int = 0
    stretch: tuple[int, int] = (0, 0)
    """How many opaque instructions and how many calls of children have come before it."""
    callers: tuple["Step", ...] = ()
    """The inlined children whose code it comes from, the outermost first."""

    def operands(self) -> list["Step"]:
        return steps_in((self.args, self.kwargs))

    def named(self, *parameters: str) -> dict[str, Any]:
        """Its arguments by name, given the names of the first ones."""
        return dict(zip(parameters, self.args, strict=False)) | self.kwargs

    @property
    def is_known(self) -> bool:
        """Whether the example can be relied on.

        That is never so for a tensor, or a parameter that is None.
        """
        is_tensor = self.operation == "read" or isinstance(self.example, torch.Tensor)
        return self.example is not UNKNOWN and not is_tensor

    @cached_property
    def is_measure(self) -> bool:
        """Whether it only tells something about tensors, and gives no access to their values."""
        operands = self.operands() if self.form in (Form.FUNCTION, Form.ATTRIBUTE) else []
        return self.operation in MEASURES or {each.is_measure for each in operands} == {True}

    @property
    def is_cast(self) -> bool:
        """Whether it casts to float32, or to a dtype that is known only at run time.

        Code that names another dtype asks for that precision, which an operator would not give.
        """
        if self.operation not in CASTS or set(self.kwargs) - {"dtype"}:
            return False
        given = [*self.args[1:], *self.kwargs.values()]
        if self.operation not in ("to", "type"):
            return True
        return len(given) == 1 and _is_usual_dtype(given[0])

    @property
    def is_product(self) -> bool:
        return self.operation == "mul" and len(self.values()) == 2

    def values(self) -> list["Step"]:
        """The operands whose elements it uses, without those that give it a size or a dtype."""
        if self.is_measure:
            return []
        count = 2 if self.operation in ("cast_if", "interleaved") else 1
        is_move = self.operation in _MOVES
        operands = steps_in(self.args[:count]) if is_move and self.args else self.operands()
        return [each for each in operands if not each.is_measure]


def before_casts(value: Any) -> Any:
    return before_casts(value.args[0]) if isinstance(value, Step) and value.is_cast else value


def _is_usual_dtype(dtype: Any) -> bool:
    if not isinstance(dtype, Step):
        return dtype is torch.float32
    if dtype.operation == "promote_types":
        return all(map(_is_usual_dtype, leaves((dtype.args, dtype.kwargs))))
    return dtype.operation != "device"


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return Star(map_leaves(function, value.value)) if type(value) is Star else function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def steps_in(value: Any) -> list[Step]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Step)]


def substituted(value: Any, old: Step, new: Step) -> Any:
    return map_leaves(lambda leaf: new if leaf is old else leaf, value)
