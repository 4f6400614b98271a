"""The one way in which a part of `patch` gives up, and the place where it does."""

import ast
import linecache
from types import FunctionType
from typing import NamedTuple


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int
    text: str

    @classmethod
    def of(cls, function: FunctionType, node: ast.AST) -> "Line":
        file = function.__code__.co_filename
        number = min(filter(None, (getattr(n, "lineno", 0) for n in ast.walk(node))), default=0)
        return cls(file, number, linecache.getline(file, number).strip())

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: `{self.text}`"


class UnsupportedError(Exception):
    """Its message says why code is left alone, and completes a sentence after "since"."""

    line: Line | None = None
    """The obstacle's line, if it is inside a function that was being inlined."""
