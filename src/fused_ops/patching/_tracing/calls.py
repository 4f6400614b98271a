"""Follows a call: into a child or a helper, or as one step if PyTorch computes it."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Collection, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fused_ops._runtime.overrides import is_from_torch, stock
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.source import tree_of
from fused_ops.patching._tracing import adapters
from fused_ops.patching._tracing.guards import BASE, is_method, is_plain
from fused_ops.patching._tracing.interpreter import RESULT, Interpreter, Unfilled, unpacked
from fused_ops.patching._tracing.steps import (
    ALLOCATING,
    DROPPED,
    MEASURES,
    PURE,
    SMALL,
    TORCH_NORMS,
    UNKNOWN,
    Form,
    Star,
    Step,
    steps_in,
)
from fused_ops.patching._tracing.trace import Trace, is_constant

DROPOUT, _LINEAR, _BATCH_NORM = stock(F.dropout), stock(nn.Linear.forward), stock(F.batch_norm)
OMITTED = object()
"""Stands for the guess that an argument is None, if the code asks that and has no other default."""
ADAPTERS = object()
"""Stands for the guess that the layers with adapters stay as they are."""
EVALUATING = object()
"""Stands for the guess that batch norms are in evaluation mode."""
# For a rotation's tables the guess is the opposite, so that a norm before it can join the rotation.
_USUALLY_GIVEN = re.compile("rotary|rope")
_DEEPEST = 8
_NEW_TENSORS = "linear", "group_norm", "batch_norm", "conv2d", "iadd"
_BUILTINS = {abs, bool, float, int, len, max, min, pow, slice, tuple}


def pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function of ours as one step, whose only effect is its result."""
    vars(function)["is_one_step"] = True
    return function


def _is_large_size(value: Any) -> bool:
    return isinstance(value, Step) and type(value.example) is int and value.example > SMALL


def _is_absent(value: Any) -> bool:
    return isinstance(value, Step) and value.operation == "read" and value.example is None


class Integrations(NamedTuple):
    """Each function may answer for a library's object, behind guards. Otherwise it gives None."""

    attributes: Sequence[Callable[[Trace, Step, str], Any]] = ()
    callees: Sequence[Callable[[Trace, Step], Any]] = ()
    getters: Sequence[Callable[[Trace, Step, str], Any]] = ()
    """Answers for a method that is called without arguments."""
    children: Sequence[Callable[[Trace, Step, Sequence[Any], dict[str, Any]], Any]] = ()
    """Answers for the call of a module."""
    layers: Sequence[Callable[[Trace, Step, Sequence[Any], dict[str, Any]], Any]] = ()
    """Likewise, for a layer that counts as inlined, and is called instead if its guards fail."""
    items: Sequence[Callable[[Trace, Step, Any], Any]] = ()
    """Answers for a look-up in a container."""
    is_plain_without_parameters: Callable[..., bool] = is_plain
    """The guard for inlining a child such as an activation."""


class Calls:
    vocabulary: Collection[str] = PURE
    """The functions and methods of PyTorch that become steps."""

    def __init__(
        self, trace: Trace, integrations: Integrations, distrusted: Collection[int]
    ) -> None:
        """`distrusted` has the ids of what not to inline: children, `DROPOUT` and the guesses."""
        self.trace, self._integrations, self._distrusted = trace, integrations, distrusted
        self.inlined: list[Any] = []
        self.overwritten: list[Step] = []
        self._depth = 0
        trace.may_assume_evaluation = id(EVALUATING) not in distrusted

    def is_none(self, value: Any) -> bool:
        is_variable = isinstance(value, Step) and value.form == Form.VARIABLE
        if is_variable and self.trace.dropping and value.target == self.trace.dropping.labels:
            self.trace.guard(f"{value.target} is not None", is_about_call=True)
            return False
        if is_variable and value.operation == "argument" and self._is_omitted(value):
            is_given = bool(_USUALLY_GIVEN.search(value.target))
            self.trace.guard(f"{value.target} is {'not ' * is_given}None", is_about_call=True)
            self.inlined.append(OMITTED)
            return not is_given
        source = value
        while isinstance(source, Step) and source.operation in ("getitem", "unsqueeze"):
            source = source.args[0]
        is_tensor = isinstance(source, Step) and source.operation in ALLOCATING
        return not is_tensor and self.trace.is_none(value)

    def _is_omitted(self, argument: Step) -> bool:
        signature = inspect.signature(self.trace.function, follow_wrapped=False)
        parameter = signature.parameters[argument.target]
        is_optional = parameter.default is None or parameter.default is parameter.empty
        return is_optional and argument.example is UNKNOWN and id(OMITTED) not in self._distrusted

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Step) and owner.is_known:
            answers = (each(self.trace, owner, name) for each in self._integrations.attributes)
            return next(filter(None, answers), None) or self.trace.attribute(owner, name)
        is_device = isinstance(owner, Step) and owner.operation == "device"
        if not isinstance(owner, Step) or not (name in MEASURES or (is_device and name == "type")):
            raise UnsupportedError(f"it reads `.{name}`")
        return self._record("measure" if is_device else name, Form.ATTRIBUTE, name, [owner], {})

    def item(self, container: Step, key: Any) -> Any:
        """None unless a library's container answers."""
        answers = (each(self.trace, container, key) for each in self._integrations.items)
        return next(filter(None, answers), None)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """One of Python's own operators or functions."""
        args = self.trace.plain(args)
        if is_constant(args):
            return function(*args)
        # The result of `[x] + others` would hold `x` without the trace knowing.
        has_sequence = any(type(each) in (tuple, list) for each in args)
        joins_tensors = function is operator.add and not all(s.is_measure for s in steps_in(args))
        if has_sequence and (joins_tensors or function is operator.mul):
            raise UnsupportedError("it joins sequences")
        return self._record(function.__name__, Form.FUNCTION, function, args, {})

    def _record(
        self, operation: str, form: Form, target: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Step:
        # A vocabulary may grow after `patch`, and no pattern depends on such a size.
        sizes = [a for a in args[1:] if operation in ("view", "reshape") and _is_large_size(a)]
        args = [arg if id(arg) in map(id, sizes) else self.trace.plain(arg) for arg in args]
        kwargs = self.trace.plain(kwargs)
        for operand in steps_in((args, kwargs)):
            is_object = operand.is_known and operand.target != "training" and operand not in sizes
            if operand in self.overwritten or is_object:
                raise UnsupportedError(f"it gives `{operation}` something that is no plain tensor")
        return self.trace.add(operation, form, target, *args, **kwargs)

    def method(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(owner, Step) and owner.is_known:
            getters = () if args or kwargs else self._integrations.getters
            found = next(filter(None, (each(self.trace, owner, name) for each in getters)), None)
            return found or self.call(self.attribute(owner, name), args, kwargs)
        if not isinstance(owner, Step) or name not in self.vocabulary:
            raise UnsupportedError(f"it calls `.{name}`")
        return self._record(name, Form.METHOD, name, [owner, *args], kwargs)

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, Step) and callee.operation in PURE and callee.form == Form.ATTRIBUTE:
            return self.method(callee.args[0], callee.target, args, kwargs)
        callee, trace = self.integrated(callee), self.trace
        if isinstance(callee.example, nn.Module):
            return self._call_child(callee, args, kwargs)
        if type(callee.example) is functools.partial:
            parts = (trace.attribute(callee, name) for name in ("func", "args", "keywords"))
            function, first, named = trace.plain(tuple(parts))
            return self.call(function, [*first, *args], named | kwargs)
        example, bound = self.function_behind(callee)
        if bound:
            return self.inline(example, [*bound, *args], kwargs)
        if example is nn.CrossEntropyLoss and is_constant(options := trace.plain((args, kwargs))):
            return trace.constant(example(*options[0], **options[1]))
        if is_from_torch(example):
            return self._call_torch(example, args, kwargs)
        if type(example) is not FunctionType:
            return self._call_builtin(example, args, kwargs)
        if vars(example).get("is_one_step"):
            return self._record(example.__name__, Form.FUNCTION, example, args, kwargs)
        return self.inline(example, args, kwargs)

    def integrated(self, callee: Any) -> Step:
        """What a library's wrapper would call."""
        if not (isinstance(callee, Step) and callee.is_known):
            raise UnsupportedError("it calls what is known only at run time")
        for integration in self._integrations.callees:
            callee = integration(self.trace, callee) or callee
        return callee  # type: ignore[no-any-return]

    def function_behind(self, callee: Step) -> tuple[Any, list[Step]]:
        """The function that a callable runs, behind guards, with the object that it is bound to."""
        example, trace = callee.example, self.trace
        if type(example) is MethodType:
            if callee.form == Form.ATTRIBUTE and callee.args[0].example is example.__self__:
                owner = callee.args[0]
            else:
                trace.check(isinstance, callee, MethodType)
                owner = trace.add("load", Form.ATTRIBUTE, "__self__", callee)
                trace.stored(owner, example.__self__, f"{callee.path}.__self__")
            trace.check(is_method, callee, example.__func__, owner)
            return example.__func__, [owner]
        if inspect.isroutine(example) or isinstance(example, type):
            return trace.pin(callee), []
        function = inspect.getattr_static(type(example), "__call__", None)
        if type(function) is not FunctionType or is_from_torch(function):
            raise UnsupportedError(f"it calls a {type(example).__name__}")
        trace.guard(f"{trace.source(type)}({callee.path}).__call__ is {trace.source(function)}")
        return function, [callee]

    def _call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_known = bool(args) and isinstance(args[0], Step) and args[0].is_known
        if function in (getattr, hasattr) and is_known:
            owner, name = args[0], self.trace.plain(args[1])
            exists = (function is getattr and len(args) == 2) or self.trace.has(owner, name)
            if function is hasattr:
                return exists
            return self.attribute(owner, name) if exists else args[2]
        if function is isinstance and isinstance(args[0], Step):
            pinned = tuple(map(self.trace.pin, steps_in(args[1])))
            if not all(isinstance(each, type) for each in pinned):
                raise UnsupportedError("it tests for a class that is known only at run time")
            if not is_known:
                return self._record("measure", Form.FUNCTION, isinstance, [args[0], pinned], {})
            answer = isinstance(args[0].example, pinned)
            self.trace.guard(f"isinstance({args[0].path}, {self.trace.source(pinned)}) is {answer}")
            return answer
        if kwargs or not (function in _BUILTINS or function.__module__ == "math"):
            raise UnsupportedError(f"it calls `{function.__name__}`")
        are_sizes = all(each.is_measure for each in steps_in(self.trace.plain(args)))
        if not (are_sizes or function is len):
            raise UnsupportedError(f"it calls `{function.__name__}` on more than sizes")
        return self.apply(function, *args)

    def _call_torch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if function is DROPOUT and id(DROPOUT) not in self._distrusted:
            given = inspect.signature(F.dropout).bind(*args, **kwargs).arguments
            p, training = map(self.trace.source, (given.get("p", 0.5), given.get("training", True)))
            if p and training:  # While it is off, it returns its input.
                self.trace.guard(f"({p} == 0 or not {training})")
                self.trace.options.update(step.target for step in steps_in(given.get("p")))
                self.inlined.append(DROPOUT)
                return given["input"]
        if function is DROPOUT:
            given = inspect.signature(F.dropout).bind(*args, **kwargs).arguments
            if self.trace.plain(given.pop("inplace", False)) is False:
                return self._record(DROPPED, Form.FUNCTION, function, [given.pop("input")], given)
        if function is torch.empty_like and len(args) == 1 and not kwargs:
            return Unfilled(args[0], {})
        if name in (
            *TORCH_NORMS,
            "conv2d",
            "batch_norm",
        ):  # The rules must know which parameters exist.
            args = [
                None if _is_absent(each) and self.trace.is_none(each) else each for each in args
            ]
        if name not in self.vocabulary or {"out", "**"} & kwargs.keys():
            raise UnsupportedError(f"it calls `{name}`")
        if name == "batch_norm":
            self._check_that_statistics_are_fixed(function, args, kwargs)
        if name in ("silu", "relu"):
            (first, *flags), kwargs = self.trace.plain([*args, *kwargs.values()]), {}
            may_overwrite = self._is_new(first)
            step = self._record(name, Form.FUNCTION, function, [first], {})
            if any(flags) and not (flags == [True] and may_overwrite):
                raise UnsupportedError(f"its `{name}` works in place")
            self.overwritten += [first] if any(flags) else []
            return step
        return self._record(name, Form.FUNCTION, function, args, kwargs)

    def _check_that_statistics_are_fixed(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """A batch norm in training writes to its statistics.

        The arguments must be as torch's modules give them.
        """
        is_usual = function is _BATCH_NORM and len(args) == 8 and not kwargs
        if not (is_usual and self.trace.may_assume_evaluation):
            raise UnsupportedError("it calls `batch_norm`")
        is_training, _, eps = self.trace.plain((*args[5:],))
        if is_training is not False or None in args[1:3] or not (type(eps) is float and eps > 0):
            raise UnsupportedError("its batch norm may be in training mode")
        self.inlined.append(EVALUATING)

    def _is_new(self, step: Any) -> bool:
        """Whether it is a layer's result that nothing has used. Nobody can tell a write to that."""
        is_shared = any(step in each.operands() for each in self.trace.steps)
        return isinstance(step, Step) and step.operation in _NEW_TENSORS and not is_shared

    def add_in_place(self, total: Any, term: Any) -> Any:
        if "add_" in self.vocabulary:
            return self.method(total, "add_", [term], {})
        if not (self._is_new(total) and total.operation == "batch_norm"):
            raise UnsupportedError("it adds to a tensor in place")
        step = self._record("iadd", Form.FUNCTION, operator.iadd, [total, term], {})
        self.overwritten.append(total)
        return step

    def is_linear(self, module: nn.Module) -> bool:
        """A wrapper counts too. It may be taken off later, and until then the guards fail."""
        has_linear = any(isinstance(each, nn.Linear) for each in module.modules())
        return has_linear and hasattr(module, "in_features")

    def _call_child(self, child: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        module, trace, integrations = child.example, self.trace, self._integrations
        for result in filter(None, (f(trace, child, args, kwargs) for f in integrations.children)):
            return result
        for each in () if id(module) in self._distrusted else integrations.layers:
            if not {*self.overwritten} & {*steps_in(args)} and (
                result := each(trace, child, args, kwargs)
            ):
                self.inlined.append(module)
                return result
        is_simple = len(args) == 1 and not kwargs and args[0] not in self.overwritten
        trusts_adapters = is_simple and id(ADAPTERS) not in self._distrusted
        if trusts_adapters and (step := adapters.step_for(trace, child, args[0])):
            self.inlined.append(ADAPTERS)
            return step
        cls: Any = type(module)
        forward: Any = inspect.getattr_static(cls, "forward")
        if self.is_linear(module):
            cls, forward = nn.Linear, _LINEAR
        is_inlined = cls.__call__ is nn.Module.__call__ and type(forward) is FunctionType
        if id(module) in self._distrusted or not is_inlined:
            raise UnsupportedError(f"it calls a {cls.__name__}")
        is_bare = next(module.parameters(), None) is None
        guard = integrations.is_plain_without_parameters if is_bare else is_plain
        trace.check(guard, child, cls, forward)
        # A patched child does what its own code would. `functools.wraps` may have copied the mark.
        if (base := vars(forward).get(BASE)) and vars(forward)["__wrapped__"] is base.forward:
            forward = base.forward
            trace.guard(f"{trace.source(base)}.forward is {trace.source(forward)}", True)
        self.inlined += [module] if child.operation != "constant" else []
        outer, trace.callers = trace.callers, (*trace.callers, child)
        try:
            if cls is not nn.Linear:
                return self.inline(forward, [child, *args], kwargs)
            (x,) = *args, *kwargs.values()
            weight, bias = (trace.add("read", Form.ATTRIBUTE, n, child) for n in ("weight", "bias"))
            return self.call(trace.attribute(trace.constant(F), "linear"), [x, weight, bias], {})
        finally:
            trace.callers = outer

    def _spread(self, function: FunctionType, args: Sequence[Any]) -> Sequence[Any]:
        """A starred last argument must fill the other parameters, if all of them are needed."""
        code, is_starred = function.__code__, bool(args) and type(args[-1]) is Star
        if not is_starred or function.__defaults__ or code.co_flags & inspect.CO_VARARGS:
            return args
        count = code.co_argcount - len(args) + 1
        whole = self.apply(unpacked, args[-1].value, count)
        return [*args[:-1], *(self.apply(operator.getitem, whole, i) for i in range(count))]

    def inline(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(function) is FunctionType and not kwargs:
            args = self._spread(function, args)
        if type(function) is not FunctionType or self._depth == _DEEPEST or Star in map(type, args):
            raise UnsupportedError("it makes a call that cannot be followed")
        tree, trace = tree_of(function), self.trace
        trace.check_code(function)
        signature = inspect.signature(function, follow_wrapped=False)
        variables = dict(signature.bind(*args, **kwargs).arguments)
        for name, parameter in signature.parameters.items():
            if parameter.default is parameter.empty:  # Only `*args` and `**kwargs` can be missing.
                variables.setdefault(name, {} if parameter.kind == parameter.VAR_KEYWORD else ())
            elif name not in variables:
                if "**" in kwargs:
                    raise UnsupportedError(f"its `{name}` may be among further arguments")
                variables[name] = trace.constant(parameter.default)
        self._depth += 1
        try:
            Interpreter(function, variables, self).run(tree.body)
        finally:
            self._depth -= 1
        return variables.get(RESULT)
