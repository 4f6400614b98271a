"""Gives out the names that new code uses, so that none hides a name of the user's."""

import itertools
import re
from types import FunctionType
from typing import Any

from fused_ops.patching._syntax.source import with_nested


class Names:
    def __init__(self, function: FunctionType | None = None) -> None:
        self.constants: dict[str, Any] = {}
        """The objects that the new code encloses."""
        self.temporaries: set[str] = set()
        self._by_id: dict[int, str] = {}
        self._taken = {
            name
            for code in (with_nested(function.__code__) if function else ())
            for name in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
        }

    def variable(self, hint: str) -> str:
        stem = "_" + re.sub(r"\W", "", hint).strip("_")
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        name = next(n for n in itertools.chain([stem], numbered) if n not in self._taken)
        self._taken.add(name)
        return name

    def temporary(self, hint: str) -> str:
        self.temporaries.add(name := self.variable(hint))
        return name

    def constant(self, value: Any, hint: str = "") -> str:
        if id(value) not in self._by_id:
            title = str(value) if type(value).__name__ == "dtype" else type(value).__name__
            name = self.variable(hint or getattr(value, "__name__", title).rpartition(".")[2])
            self._by_id[id(value)], self.constants[name] = name, value
        return self._by_id[id(value)]
