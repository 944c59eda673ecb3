"""Pickling for a process's own helpers. Nothing here is ever sent to, or taken from, a shared worker."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import cloudpickle

from zmqvec.protocol.limits import MIB


def dumps(value: Any, *, by_name: bool = False) -> bytes:
    """Pickle `value`. `by_name` says that the receiver has our `__main__`, so its classes need no copy."""
    if by_name:
        with contextlib.suppress(Exception):  # A lambda or a local class has no name to go by.
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Keeps what a traceback needs: each function's file name, and its source if that is in no file."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not CodeType:
            return super().reducer_override(value)
        name = value.co_filename
        lines = None if os.path.isfile(name) else linecache.getlines(name)
        return _load_code, (marshal.dumps(value), lines)


def _load_code(data: bytes, lines: list[str] | None) -> CodeType:
    code = marshal.loads(data)
    if lines and code.co_filename not in linecache.cache:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def is_large(value: Any) -> bool:
    """Tell whether a batch holds this object once, where each of its envs would otherwise get a copy."""
    try:
        return bool(value.nbytes >= MIB if hasattr(type(value), "nbytes") else sys.getsizeof(value) >= MIB)
    except Exception:  # Both run the object's own code.
        return False


class Copies:
    """Pickles values so that each loads as a copy of its own, except for large objects, which they share."""

    def __init__(self) -> None:
        self._large: dict[int, Any] = {}  # By id. Holding them keeps the ids apart.
        self._own: dict[int, tuple[Any, bytes, list[int]]] = {}  # A value, its pickle, its large objects.
        self._shared: dict[tuple[int, ...], bytes] = {}

    def dumps(self, values: Sequence[Any]) -> tuple[bytes, list[bytes]]:
        """Return the arguments of `load_copies`. Calls that need the same bytes get the same objects."""
        for value in values:
            if id(value) not in self._own:
                self._own[id(value)] = (value, *self._split(value))
        own = [self._own[id(value)] for value in values]
        keys = tuple(dict.fromkeys(key for _, _, keys in own for key in keys))
        if keys not in self._shared:
            self._shared[keys] = dumps({key: self._large[key] for key in keys})
        return self._shared[keys], [blob for _, blob, _ in own]

    def _split(self, value: Any, *, whole: bool = False) -> tuple[bytes, list[int]]:
        file, found = io.BytesIO(), {}

        class Splitter(_Pickler):
            def persistent_id(self, each: Any) -> int | None:
                if file.tell() > MIB:
                    raise _LargeInSum
                if not (whole or is_large(each)):
                    return None
                found[id(each)] = each
                return id(each)

        try:
            Splitter(file).dump(value)
        except _LargeInSum:
            return self._split(value, whole=True)
        self._large |= found
        return file.getvalue(), [*found]


class _LargeInSum(Exception):
    """A value is large by its many small parts, so all of it is shared."""


def load_copies(shared: bytes, blobs: Sequence[bytes], copy_large: Callable[[Any], Any]) -> list[Any]:
    """Return the values that `Copies.dumps` was given. Each gets its large objects through `copy_large`."""
    large = pickle.loads(shared)

    def load(blob: bytes) -> Any:
        class Joiner(pickle.Unpickler):
            persistent_load = staticmethod(functools.cache(lambda key: copy_large(large[key])))

        return Joiner(io.BytesIO(blob)).load()

    return [*map(load, blobs)]
