"""Acts as soon as someone else has imported a module, without importing that."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

Action = Callable[[ModuleType], object]


class _Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            for action in self.actions.pop(module.__name__, ()):  # A loader may serve several.
                action(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()
sys.meta_path.insert(0, _watcher)


def after_import(awaited: str, action: Action) -> None:
    if awaited in sys.modules:
        action(sys.modules[awaited])
    else:
        _watcher.actions.setdefault(awaited, []).append(action)


def import_after(awaited: str, follower: str) -> None:
    after_import(awaited, lambda _: importlib.import_module(follower))
