"""Imports one module as soon as someone else has imported another, without importing that."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Watcher:
    def __init__(self, awaited: str, follower: str) -> None:
        self.awaited, self.follower = awaited, follower
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.awaited or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_both(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self.awaited:  # A loader may serve other modules too.
                importlib.import_module(self.follower)

        spec.loader.exec_module = execute_both  # type: ignore[method-assign]
        return spec


def import_after(awaited: str, follower: str) -> None:
    if awaited in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(awaited, follower))


def alias(former: str, module: str) -> None:
    """Lets an imported module be imported by its former name too."""
    sys.modules[former] = sys.modules[module]
