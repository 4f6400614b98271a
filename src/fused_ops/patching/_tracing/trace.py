"""Collects steps and guards, and reads the objects of the model without running their code."""

import builtins
import functools
import inspect
import math
import operator
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_ops._runtime.overrides import is_from_torch
from fused_ops._runtime.torch_private import BUFFERS, CHILDREN, PARAMETERS
from fused_ops.patching._syntax.errors import UnsupportedError
from fused_ops.patching._syntax.names import Names
from fused_ops.patching._syntax.source import function_from
from fused_ops.patching._tracing.guards import Guard, is_same
from fused_ops.patching._tracing.steps import UNKNOWN, Form, Step, leaves, map_leaves
from fused_ops.patching._tracing.writer import Writer

PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)
_MOST_MODULES = 16
_PASSIVE_DESCRIPTORS = (types.FunctionType, types.MemberDescriptorType, staticmethod)


def is_constant(value: Any) -> bool:
    return all(type(leaf) in PLAIN for leaf in leaves(value))


def is_ours(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("fused_ops.patching.")


def storage_of(owner: Any, name: str) -> str | None:
    """Which of a module's dictionaries has the attribute."""
    if isinstance(owner, nn.Module) and name not in vars(owner) and not hasattr(type(owner), name):
        return next((s for s in (CHILDREN, PARAMETERS, BUFFERS) if name in vars(owner)[s]), None)
    return None


def is_sequential(value: Any) -> bool:
    """Also for a subclass that only fills itself."""
    methods = "forward", "__iter__", "__getitem__"
    return all(getattr(type(value), name, None) is getattr(nn.Sequential, name) for name in methods)


def is_computed(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs code, as a property or a parametrisation does."""
    if isinstance(owner, types.ModuleType | type):
        return False
    if inspect.getattr_static(owner, name, UNKNOWN) is UNKNOWN:
        return getattr(type(owner), "__getattr__", None) not in (None, nn.Module.__getattr__)
    member = inspect.getattr_static(type(owner), name, None)
    is_descriptor = hasattr(type(member), "__get__")
    return is_descriptor and not isinstance(member, _PASSIVE_DESCRIPTORS) and not callable(member)


class Dropping(NamedTuple):
    """Describes a method whose logits are to be dropped."""

    head: nn.Module | None
    labels: str
    """The name of the parameter that takes the labels."""


class Trace:
    def __init__(
        self,
        function: types.FunctionType,
        names: Names,
        options: set[str],
        dropping: Dropping | None,
    ) -> None:
        self.function, self.names = function, names
        self.dropping = dropping
        """With it, the trace is of a call with labels in training: only that has no logits."""
        self.steps: list[Step] = []
        self.guards: dict[Guard, tuple[int, int]] = {}
        """In order, since one may rely on those before it. Each has the stretch that needs it."""
        self.options = options
        """Gets the names of the attributes whose values mattered."""
        self.instruction, self.stretch = 0, (0, 0)
        self.callers: tuple[Step, ...] = ()
        self.may_assume_evaluation = False
        """Whether to trace a batch norm as if it were in evaluation mode, behind a guard."""

    def add(self, operation: str, form: Form, target: Any, /, *args: Any, **kwargs: Any) -> Step:
        step = Step(operation, form, target, args, kwargs)
        step.instruction, step.stretch, step.callers = self.instruction, self.stretch, self.callers
        self.steps.append(step)
        return step

    def stored(self, step: Step, example: Any, path: str) -> Step:
        step.example, step.path = example, path
        return step

    def source(self, value: Any) -> str:
        """The step as source code, for use in a guard."""
        return value.path if isinstance(value, Step) else Writer(self.names).source(value)

    def guard(self, source: str, is_about_code: bool = False, is_about_call: bool = False) -> None:
        self.guards[Guard(source, is_about_code, is_about_call)] = self.stretch

    def checker(self, variables: Iterable[str]) -> Any:
        """A function of these variables, which says whether the guards on the module hold."""
        guards = [guard.source for guard in self.guards if not guard.is_about_call]
        source = f"def holds({', '.join(variables)}): return {' and '.join(guards) or True}"
        return function_from(source, self.function, self.names.constants)

    def check(self, function: Any, *args: Any, is_about_code: bool = False) -> None:
        self.guard(f"{self.source(function)}({', '.join(map(self.source, args))})", is_about_code)

    def check_code(self, function: types.FunctionType) -> None:
        """Guards the function's code, since a reloader such as IPython's replaces that in place."""
        if not is_from_torch(function) and not is_ours(function):
            code = self.names.constant(function.__code__, f"code_of_{function.__name__}")
            self.guard(f"{self.source(function)}.__code__ is {code}", is_about_code=True)

    def pin(self, step: Step) -> Any:
        """The example, behind a guard that the step is still that very function or class."""
        if step.operation != "constant":
            root = step
            while root.form == Form.ATTRIBUTE:
                root = root.args[0]
            self.guard(f"{step.path} is {self.source(step.example)}", root.form == Form.SOURCE)
        return step.example

    def constant(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        name = self.names.constant(value)
        return self.stored(self.add("constant", Form.SOURCE, name), value, name)

    def plain(self, value: Any) -> Any:
        """Turns the options in a value into constants, behind guards."""

        def leaf(item: Any) -> Any:
            if not (isinstance(item, Step) and item.is_known):
                return item
            if item.target == "training":  # The mode changes too often to be taken as fixed.
                if self.dropping:
                    self.guard(f"{item.path} is True", is_about_call=True)
                elif self._assumes_evaluation_of(item.args[0].example):
                    self.guard(f"{item.path} is False", is_about_call=True)
                    return False
                return bool(self.dropping) or item
            if not is_constant(item.example):
                return item
            self.options.add(item.target)
            if item.example is None or type(item.example) is bool:
                self.guard(f"{item.path} is {item.example}")
            elif type(item.example) in PLAIN:
                self.check(is_same, item, item.example)
            else:
                self.guard(f"{item.path} == {self.source(item.example)}")
            return map_leaves(lambda same: same, item.example)

        return map_leaves(leaf, value)

    def _assumes_evaluation_of(self, module: Any) -> bool:
        """Not deep in a large child, or one trace would cover a whole convolutional network."""
        if not (self.may_assume_evaluation and storage_of(module, "running_mean") == BUFFERS):
            return False
        return all(len([*each.example.modules()]) <= _MOST_MODULES for each in self.callers[:1])

    def outer_variable(self, function: types.FunctionType, name: str) -> Any:
        """The step for a variable that a function finds in its closure, its globals or the
        builtins.
        """
        code, own = function.__code__, self.function.__code__
        if name in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(name)]
            example, path = cell.cell_contents, f"{self.names.constant(cell, name)}.cell_contents"
        elif name in function.__globals__:
            home = function.__globals__
            title = home.get("__name__", "globals").rpartition(".")[2]
            example, path = home[name], f"{self.names.constant(home, title)}[{name!r}]"
            is_hidden = name in (*own.co_varnames, *own.co_cellvars, *own.co_freevars)
            path = name if home is self.function.__globals__ and not is_hidden else path
        else:
            return self.constant(getattr(builtins, name))
        # Nobody gives `torch` or `F` another meaning.
        if isinstance(example, types.ModuleType) or is_ours(function):
            return self.constant(example)
        path = name if function is self.function else path
        return self.stored(self.add("load", Form.SOURCE, path), example, path)

    def attribute(self, owner: Step, name: str) -> Any:
        """The step for an attribute of a known object."""
        step = self.add("load", Form.ATTRIBUTE, name, owner)
        if storage := storage_of(owner.example, name):
            if owner.form == Form.VARIABLE and owner.operation != "argument":
                self.check(isinstance, owner, nn.Module)
            # Where there is no such entry, a test for None must fail whichever answer it wants.
            example = vars(owner.example)[storage][name]
            absent = ", 0" if example is None else ""
            step.operation = "load" if storage == CHILDREN else "read"
            return self.stored(step, example, f"{owner.path}.{storage}.get({name!r}{absent})")
        if is_computed(owner.example, name):
            if name not in getattr(owner.example, "parametrizations", ()):
                raise UnsupportedError(f"it reads the property `{name}`")
            step.operation = "read"
            return self.stored(step, torch.empty(0, device="cpu"), "None")
        example = getattr(owner.example, name)
        if any(owner.example is each for each in (torch, math)) and type(example) in PLAIN:
            return example
        if type(example) not in PLAIN:
            self.options.add(name)
        step.operation = "read" if isinstance(example, Tensor) else "load"
        path = f"{owner.path}.{name}" if name.isidentifier() else f"getattr({owner.path}, {name!r})"
        return self.stored(step, example, path)

    def has(self, owner: Step, name: str) -> bool:
        if is_computed(owner.example, name):
            raise UnsupportedError(f"it asks whether the property `{name}` exists")
        self.options.add(name)
        exists = hasattr(owner.example, name)
        if storage := storage_of(owner.example, name):  # `hasattr` would run a parametrisation.
            self.guard(f"{name!r} in {owner.path}.{storage}")
        else:
            self.guard(f"{'' if exists else 'not '}hasattr({owner.path}, {name!r})")
        return exists

    def items(self, container: Step) -> list[Step]:
        """The steps for the items of a known sequence."""
        example = container.example
        if type(example) not in (tuple, list, nn.ModuleList) and not is_sequential(example):
            raise UnsupportedError(f"it looks into a {type(example).__name__}")
        if isinstance(example, nn.Module):  # Indexing it would take microseconds.
            names = [*vars(example)[CHILDREN]]
            self.guard(f"[*{container.path}.{CHILDREN}] == {names}")
            return [self.attribute(container, name) for name in names]
        self.guard(f"len({container.path}) == {len(example)}")
        load = functools.partial(self.add, "load", Form.FUNCTION, operator.getitem, container)
        return [self.stored(load(i), x, f"{container.path}[{i}]") for i, x in enumerate(example)]

    def is_none(self, value: Any) -> bool:
        if not isinstance(value, Step):
            return value is None
        if value.example is UNKNOWN:
            raise UnsupportedError("it tests for None what is known only at run time")
        self.options.add(value.target)
        self.guard(f"{value.path} is {'None' if value.example is None else 'not None'}")
        return value.example is None
