"""Numbers that tell whether two values are equal, also when they lie in different processes."""

from __future__ import annotations

import contextlib
import enum
import io
import marshal
import pickle
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from zmqvec.isolation.caches import Cache
from zmqvec.isolation.generators import is_unseeded
from zmqvec.isolation.objects import ATOMS, Kind, graph_of, is_shared_memory, is_tensor, kind_of, parts_of
from zmqvec.isolation.packages import package_of
from zmqvec.protocol.pickles import C_CACHE, is_by_name

# Their objects are shared, and their `repr` is their value.
_VALUES = frozenset({"pathlib", "datetime", "decimal", "fractions", "re", "uuid", "torch"})


def fingerprint(value: Any) -> int:
    """Return a number that is equal for equal values, in any process."""
    digest = xxhash.xxh3_64()
    for piece in _pieces(value, single=False):
        digest.update(piece)
    return digest.intdigest()


def fingerprints(value: Any, most: int) -> list[int]:
    """Return a number for each part of a value, or just one if it has more parts than `most`.

    Here all generators that no one seeded count as equal, since each is as good as another.
    """
    if graph_of(value).items > most:
        return [fingerprint(value)]
    return [*map(xxhash.xxh3_64_intdigest, _pieces(value, single=True))]


def _pieces(value: Any, *, single: bool) -> Iterator[Any]:
    objects = graph_of(value).objects
    numbers = {id(each): number for number, each in enumerate(objects)}

    def name(part: Any) -> bytes:
        if id(part) in numbers:
            return b"#%d" % numbers[id(part)]
        if type(part) is frozenset:
            return b"".join(sorted(map(name, part)))
        if type(part) is tuple:
            return b"(%s)" % b",".join(map(name, part))
        if type(part) in ATOMS:
            return _plain([part]) or ascii(part).encode()
        return _name_of_fixed(part)

    yield _name_of_fixed(type(value))
    yield name(value)
    for each in objects:
        yield _name_of_fixed(type(each))
        if (kind := kind_of(each)) is Kind.ARRAY:
            yield from _array_pieces(each)
        elif kind is Kind.OPAQUE:
            yield b"unseeded" if single and is_unseeded(each) else pickled(each)
        elif isinstance(each, set | frozenset):
            yield b"".join(sorted(map(name, parts_of(each))))
        elif not single and (whole := _plain(parts := parts_of(each))):
            yield whole
        else:
            yield from map(name, parts_of(each) if single else parts)


def _plain(parts: Iterable[Any]) -> bytes | None:
    """Return atoms as bytes, quickly. Version 2 of marshal does not record which of them are one object."""
    try:
        return marshal.dumps(parts, 2) if ATOMS.issuperset(map(type, parts)) else None  # type: ignore
    except ValueError:
        return None


def _array_pieces(array: np.ndarray) -> list[Any]:
    return [
        f"{array.dtype}{array.shape}".encode(),
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).data,
    ]


def pickled(value: Any) -> bytes:
    """Return an opaque object's state as bytes that can only be compared, or none if it has no pickle."""
    # Without a memo, the bytes do not depend on which equal strings are one object. But a circle needs one.
    for fast in (True, False):
        with contextlib.suppress(Exception):  # Pickling runs the object's own code.
            pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
            pickler.fast = fast
            pickler.dump(value)
            return file.getvalue()
    return b""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and not is_shared_memory(value):  # Its own pickle has the address of its memory.
            return bytes, (b"".join(_array_pieces(value.detach().to_dense().numpy())),)
        is_code = isinstance(value, type | types.FunctionType)
        if (is_code and not is_by_name(value)) or (not is_code and kind_of(value) is Kind.SHARED):
            return bytes, (_name_of_fixed(value),)
        return NotImplemented


def _name_of_fixed(value: Any) -> bytes:
    """Name code by where it is defined, and what is shared by its class, or its value if that is small."""
    inner = getattr(value, "fget" if isinstance(value, property) else "__func__", None)
    if isinstance(value, staticmethod | classmethod | property):
        return _name_of_fixed(inner)
    if isinstance(value, Cache | C_CACHE):
        return _name_of_fixed(value.__wrapped__)
    if type(value) is types.FunctionType:
        code = value.__code__
        line = code.co_firstlineno if code.co_name == "<lambda>" else ""
        return ascii((value.__globals__.get("__name__"), code.co_name, value.__qualname__, line)).encode()
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return ascii(
            (getattr(value, "__module__", ""), getattr(value, "__qualname__", value.__name__))
        ).encode()
    if type(value) is np.ndarray and not value.flags.writeable and not is_shared_memory(value):
        return b"%s%d" % (_array_pieces(value)[0], xxhash.xxh3_64_intdigest(_array_pieces(value)[1]))
    small = isinstance(value, enum.Enum | slice | np.dtype) or package_of(type(value).__module__) in _VALUES
    return _name_of_fixed(type(value)) + (ascii(value).encode() if small else b"")
