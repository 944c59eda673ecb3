"""Classes and functions that another process could not import, which a state carries as pickles.

They are those of a script's `__main__` and those defined inside a function. Any that the env's own code
refers to come with the env, and are not carried.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import cloudpickle

from zmqvec.envs.snapshots.errors import Unfit

PYTHON = sys.implementation.cache_tag  # Pickled code runs on no other version.


def dumps(value: Any, name_for: Callable[[type], str | None]) -> bytes:
    """Pickle by value, except for the classes to which `name_for` gives a name."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, each: Any) -> str | None:
            return name_for(each) if isinstance(each, type) else None

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(data: bytes, python: str, find_class: Callable[[str], type]) -> Any:
    if python != PYTHON:
        raise Unfit(f"needs code that the snapshot holds for {python}, and this is {PYTHON}. Use that Python")

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(find_class)

    return Unpickler(io.BytesIO(data)).load()


def bare(function: FunctionType) -> FunctionType:
    """Return a function's code and globals, without its closure and defaults, which are nodes."""
    cells = tuple(CellType() for _ in function.__code__.co_freevars)
    copy = FunctionType(function.__code__, function.__globals__, None, None, cells)
    copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
    return copy
