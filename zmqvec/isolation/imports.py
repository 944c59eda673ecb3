"""Running something around the imports that load a module."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Around = Callable[[ModuleSpec], AbstractContextManager[None]]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hide from the tracing of a constructor what is not that constructor's own code."""
    trace = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(trace)


def after_import(name: str, function: Callable[[Any], None]) -> None:
    """Call `function` with this module: now if it is loaded, or else before its importer can use it."""

    @contextlib.contextmanager
    def around(_: ModuleSpec) -> Iterator[None]:
        yield
        function(sys.modules[name])

    if name in sys.modules:
        function(sys.modules[name])
    else:
        ImportWatcher(around, name.__eq__)


def watch_import_module(found: Callable[[ModuleType, str], None]) -> None:
    """Give `found` each result of `importlib.import_module`, and the name of the module that asked for it.

    No finder or audit hook hears of a module that is loaded already, and code may have bound `import_module`
    to a name of its own. So this replaces the one function that it calls.
    """
    bootstrap = vars(importlib)["_bootstrap"]
    original = inspect.unwrap(bootstrap._gcd_import)

    @functools.wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        module, frame = original(*arguments, **keywords), sys._getframe(1)
        if frame.f_code is importlib.import_module.__code__ and frame.f_back:
            found(module, str(frame.f_back.f_globals.get("__name__")))
        return module

    bootstrap._gcd_import = watched


class ImportWatcher:
    """Runs `around` for each import that `wants` picks by name, but not for the imports inside that one.

    A process has one watcher for all modules, so a new one without `wants` replaces the last.
    """

    def __init__(self, around: Around, wants: Callable[[str], bool] | None = None) -> None:
        self._around, self._wants, self._thread = around, wants, threading.local()
        sys.meta_path[:] = [self, *(each for each in sys.meta_path if not self._replaces(each))]

    def close(self) -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self]

    @property
    def is_importing(self) -> bool:
        return getattr(self._thread, "importing", False)

    def _replaces(self, finder: Any) -> bool:
        return isinstance(finder, ImportWatcher) and finder._wants is self._wants is None

    @untraced()
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self.is_importing or (self._wants and not self._wants(name)):
            return None
        for finder in [*itertools.dropwhile(lambda each: each is not self, sys.meta_path)][1:]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, spec.loader, self._execute)  # type: ignore[assignment]
                return spec
        return None

    def _execute(self, spec: ModuleSpec, module: Any) -> None:
        before, self._thread.importing = self.is_importing, True
        try:
            with self._around(spec):
                spec.loader.exec_module(module)  # type: ignore[union-attr]
        finally:
            self._thread.importing = before


class _Loader:
    """Stands in for a module's loader until the module runs, which then sees only the real one."""

    def __init__(self, spec: ModuleSpec, loader: Any, execute: Callable[[ModuleSpec, Any], None]) -> None:
        self._spec, self._loader, self._execute = spec, loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._execute(self._spec, module)
