"""The dtypes that may travel, and the forms of an array: our head, a raw frame, and msgpack-numpy's map."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.compression import LZ4, RAW, decompress

MAX_NDIM = 32
_MAX_EMPTY_EXTENT = 1 << 32
DTYPES = {
    bytes((ord(kind), size)): np.dtype(f"<{kind}{size}")
    for kind, sizes in {"b": [1], "i": [1, 2, 4, 8], "u": [1, 2, 4, 8], "f": [2, 4, 8], "c": [8, 16]}.items()
    for size in sizes
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_NAMED = {name: dtype for dtype in CODES for name in (dtype.name, dtype.str)}


def named_dtype(name: object) -> np.dtype:
    """Look up a peer's dtype name, which NumPy itself must never parse."""
    if not isinstance(name, str) or name not in _NAMED:
        raise ProtocolError(f"the dtype {printable(name, 40)} cannot travel; use a number or bool dtype")
    return _NAMED[name]


def checked_shape(shape: object) -> tuple[int, ...]:
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > MAX_NDIM
        or not all(type(size) is int and 0 <= size < 1 << 32 for size in shape)
    ):
        raise ProtocolError(f"a shape is a list of up to {MAX_NDIM} sizes, got {printable(shape, 80)}")
    # An empty array has no data to bound its other sizes, and NumPy overflows when it stacks huge ones.
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_EXTENT:
        raise ProtocolError(f"the other sizes of the empty shape {tuple(shape)} multiply to over 2^32")
    return tuple(shape)


@functools.lru_cache(maxsize=1024)
def write_head(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return CODES[dtype] + struct.pack(f"<B{len(shape)}I", len(shape), *shape)


@functools.lru_cache(maxsize=1024)
def read_head(head: bytes) -> tuple[np.dtype, tuple[int, ...], int]:
    """Return the dtype, the shape and the number of bytes of data."""
    if len(head) < 3 or head[:2] not in DTYPES or head[2] > MAX_NDIM or len(head) != 3 + 4 * head[2]:
        raise ProtocolError(f"{head[:40].hex()} is not an array head")
    dtype, shape = DTYPES[head[:2]], checked_shape(struct.unpack_from(f"<{head[2]}I", head, 3))
    return dtype, shape, math.prod(shape) * dtype.itemsize


def wrong_size(dtype: np.dtype, shape: tuple[int, ...], got: int) -> ProtocolError:
    needed = math.prod(shape) * dtype.itemsize
    return ProtocolError(f"a {dtype} array of shape {shape} needs {needed} bytes, got {got}")


def from_frame(frame: Any, codec: int, dtype: np.dtype, shape: tuple[int, ...], size: int) -> np.ndarray:
    """Return a writable array of `size` bytes, which shares the frame's memory where it can."""
    if codec == LZ4 and size:
        frame = decompress(frame, [len(frame)], [size])
    elif codec != RAW:
        raise ProtocolError(f"unknown codec {codec}, or an empty frame")
    if len(frame) != size or not size:
        raise wrong_size(dtype, shape, len(frame))
    array = np.frombuffer(frame, dtype).reshape(shape)
    return array if array.flags.behaved else array.copy()


def from_numpy_map(fields: dict[Any, Any]) -> Any:
    """Read msgpack-numpy's form of an array or scalar; any other map is returned as it is.

    That package's own decode hook unpickles what a peer tells it to, so it is never used.
    """
    if b"nd" not in fields or b"data" not in fields:
        return fields
    name, data = fields.get(b"type"), fields[b"data"]
    dtype = named_dtype(name.decode("latin-1") if isinstance(name, bytes) else name)
    shape = checked_shape(fields.get(b"shape")) if fields[b"nd"] else ()
    if fields.get(b"kind") or not isinstance(data, bytes):
        raise ProtocolError("a msgpack-numpy array needs an empty `kind` and binary `data`")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise wrong_size(dtype, shape, len(data))
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array if fields[b"nd"] else array[()]
