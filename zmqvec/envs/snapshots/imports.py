"""Running a function as soon as a module has been imported, before whoever imports it can use it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def after_import(name: str, function: Callable[[Any], None]) -> None:
    """Call `function` with this module: now if it is loaded, or else if it ever is."""
    if name in sys.modules:
        function(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, function))


class _Finder:
    """Lets the other finders find one module, and adds a step to their loader."""

    def __init__(self, name: str, function: Callable[[Any], None]) -> None:
        self._name, self._function, self._searching = name, function, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._function)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, function: Callable[[Any], None]) -> None:
        self._loader, self._function = loader, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._function(module)
