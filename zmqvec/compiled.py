"""The compiled twins of a few hot functions, where they were built.

ZMQVEC_LOOP=python chooses the Python ones in any case.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable)


@functools.cache
def compiled_module() -> ModuleType | None:
    if os.environ.get("ZMQVEC_LOOP") == "python":
        return None
    try:
        return importlib.import_module("zmqvec.envs._compiled_loop")
    except ImportError:
        return None


def fastest(twin: F) -> F:
    """Return the compiled function with this one's name if there is one, and otherwise this one."""
    return getattr(compiled_module(), twin.__name__, twin)


@fastest
def add_audit_hook(hook: Callable[[str, tuple[Any, ...]], None], events: tuple[str, ...]) -> None:
    """Have `hook` called for these events, and perhaps for all others.

    Even `id()` is an event, so a hook in Python slows `copy.deepcopy` by half. The twin sorts them out in C.
    """
    sys.addaudithook(hook)
