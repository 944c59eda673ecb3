"""Pickling for a process's own helpers. Nothing here is ever sent to, or taken from, a shared worker."""

from __future__ import annotations

import ast
import contextlib
import copyreg
import functools
import io
import itertools
import linecache
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from zmqvec.protocol.limits import MIB

C_CACHE: Any = type(functools.cache(len))

_whole_classes: weakref.WeakSet[type] = weakref.WeakSet()


def dumps(value: Any, *, by_name: bool = False) -> bytes:
    """Pickle `value`. `by_name` says that the receiver has our `__main__`, so its classes need no copy."""
    if by_name:
        with contextlib.suppress(Exception):  # A lambda or a local class has no name to go by.
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.Pickler):
    """Keeps what a traceback needs: each function's file name, and its source if that is in no file."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            name = value.co_filename
            lines = None if os.path.isfile(name) else linecache.getlines(name)
            return _load_code, (marshal.dumps(value), lines)
        if type(value) is C_CACHE and not is_by_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, type) and type(reduced) is tuple and len(reduced) == 6:  # A class by value.
            _whole_classes.add(value)
            return *reduced[:5], functools.partial(_fill_class_once, reduced[5])
        return reduced


def _fill_class_once(fill: Callable[[type, Any], Any], cls: type, state: Any) -> None:
    """cloudpickle would overwrite a class's variables and methods whenever one of its objects arrives."""
    if cls not in _whole_classes:
        fill(cls, state)
        _whole_classes.add(cls)


def _reduce_count(count: Any) -> tuple[Any, ...]:
    return itertools.count, ast.literal_eval(f"({repr(count).removeprefix('count(')[:-1]},)")


if sys.version_info >= (3, 14):  # It can neither copy nor pickle a counter, with which many envs give ids.
    copyreg.pickle(itertools.count, _reduce_count)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _load_code(data: bytes, lines: list[str] | None) -> CodeType:
    code = marshal.loads(data)
    if lines and code.co_filename not in linecache.cache:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def is_large(value: Any) -> bool:
    """Tell whether an object is too large to be copied or sent without need."""
    try:
        return bool(value.nbytes >= MIB if hasattr(type(value), "nbytes") else sys.getsizeof(value) >= MIB)
    except Exception:  # Both run the object's own code.
        return False


def is_by_name(code: Any) -> bool:
    """Tell whether another process can import a class or a function by its name."""
    found = None if code.__module__ == "__main__" else sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__func__", found) is code
