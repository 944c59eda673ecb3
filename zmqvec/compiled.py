"""The compiled twins of a few hot functions, where they were built.

ZMQVEC_LOOP=python chooses the Python ones in any case.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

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
