"""Running something around each import that loads a module, but not around the imports inside that one."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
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


class ImportWatcher:
    """A finder that finds nothing by itself. A process has one, for the batch that it hosts."""

    def __init__(self, around: Around) -> None:
        self._around, self._thread = around, threading.local()
        sys.meta_path[:] = [self, *(each for each in sys.meta_path if not isinstance(each, ImportWatcher))]

    @untraced()
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if getattr(self._thread, "importing", False):
            return None
        for finder in sys.meta_path:
            if (
                finder is not self
                and hasattr(finder, "find_spec")
                and (spec := finder.find_spec(name, path, target))
            ):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, spec.loader, self._execute)  # type: ignore[assignment]
                return spec
        return None

    def _execute(self, spec: ModuleSpec, module: Any) -> None:
        before, self._thread.importing = getattr(self._thread, "importing", False), True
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
