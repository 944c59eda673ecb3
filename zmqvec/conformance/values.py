"""The values of section 2, written plainly and read strictly."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import lz4.block
import msgpack
import numpy as np

from zmqvec.conformance.verdicts import Failure, Words, expect, is_list

ARRAY, FRAMED_ARRAY, SCALAR, TUPLE, BIG_INT, OBJECTS, GRAPH, SPACE, GENERATOR = range(1, 10)
MAX_BYTES = 1 << 30  # The most that the checker reads in one frame, whatever limit a worker states.

_SIZES = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}
DTYPES = {(kind, size): np.dtype(f"<{kind}{size}") for kind, sizes in _SIZES.items() for size in sizes}


def array_head(array: np.ndarray) -> bytes:
    kind = array.dtype.kind.encode()
    return struct.pack(f"<cBB{array.ndim}I", kind, array.itemsize, array.ndim, *array.shape)


def in_frame(array: np.ndarray, index: int, codec: int = 0) -> Any:
    return msgpack.ExtType(FRAMED_ARRAY, array_head(array) + struct.pack("<IB", index, codec))


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_to_extension, strict_types=True)


def _to_extension(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(ARRAY, array_head(value) + value.tobytes())
    if isinstance(value, np.generic):
        return msgpack.ExtType(SCALAR, array_head(np.asarray(value))[:2] + value.tobytes())
    if isinstance(value, tuple):
        return msgpack.ExtType(TUPLE, pack(list(value)))
    return msgpack.ExtType(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


class Reader:
    """Decodes one message, and notes which forms it used.

    Attributes:
        codes: The extension codes met.
        codecs: The codec of each raw frame that an array named.
    """

    def __init__(self, frames: Sequence[bytes], numpy_maps: bool = False) -> None:
        self.codes: set[int] = set()
        self.codecs: dict[int, int] = {}
        self._header, *self._frames = frames
        self._numpy_maps = numpy_maps

    def read(self) -> dict[Any, Any]:
        try:
            header = self._unpack(self._header, 1)
        except (ValueError, TypeError, LookupError, struct.error, lz4.block.LZ4BlockError) as error:
            raise Failure("a header of valid values", Words(f"{error!r}"), "2") from error
        expect(isinstance(header, dict), "a header that is one msgpack map", header, "1.1")
        return header

    def _unpack(self, data: bytes, level: int) -> Any:
        return self._walk(msgpack.unpackb(data, strict_map_key=False), level)

    def _walk(self, value: Any, level: int) -> Any:
        expect(level < 200, "nesting within max_depth", Words("200 levels or more"), "1.4")
        if isinstance(value, msgpack.ExtType):
            self.codes.add(value.code)
            return self._extension(value.code, value.data, level)
        if isinstance(value, list):
            return [self._walk(item, level + 1) for item in value]
        if isinstance(value, dict):
            if self._numpy_maps and b"nd" in value:
                dtype = DTYPES[value[b"type"][1], int(value[b"type"][2:])]
                return read_array(dtype, value[b"shape"] if value[b"nd"] else (), value[b"data"])
            return {key: self._walk(item, level + 1) for key, item in value.items()}
        expect(not isinstance(value, msgpack.Timestamp), "no timestamp extension", value, "2")
        return value

    def _extension(self, code: int, data: bytes, level: int) -> Any:
        if code in (ARRAY, FRAMED_ARRAY, SCALAR):
            dtype = DTYPES.get((chr(data[0]), data[1]))
            if dtype is None:
                raise Failure("a kind and item size from the table", [chr(data[0]), data[1]], "2.1")
            if code == SCALAR:
                return read_array(dtype, (), data[2:])[()]
            shape, rest = struct.unpack_from(f"<{data[2]}I", data, 3), data[3 + 4 * data[2] :]
            size = math.prod(shape) * dtype.itemsize
            return read_array(dtype, shape, rest if code == ARRAY else self._frame(rest, size))
        if code == BIG_INT:
            return int.from_bytes(data, "little", signed=True)
        expect(TUPLE <= code <= GENERATOR, "an extension code from 1 to 9", code, "2")
        content = self._unpack(data, level + 1)
        return tuple(content) if code == TUPLE else content

    def _frame(self, reference: bytes, size: int) -> bytes:
        index, codec = struct.unpack("<IB", reference)
        usable = index < len(self._frames) and index not in self.codecs and self._frames[index]
        expect(usable, "a raw frame that is not empty and has one array", Words(f"frame {index}"), "7.1")
        expect(codec in (0, 1) and size <= MAX_BYTES, "codec 0 or 1, within the limits", [codec, size], "7.1")
        self.codecs[index] = codec
        frame = self._frames[index]
        return lz4.block.decompress(frame, uncompressed_size=size) if codec else frame


def read_array(dtype: np.dtype, shape: Sequence[int], data: bytes, section: str = "2.1") -> np.ndarray:
    expect(is_list(list(shape), int) and len(shape) <= 32, "at most 32 sizes", shape, "2.1")
    needed = math.prod(shape) * dtype.itemsize
    expect(len(data) == needed, f"{needed} bytes for {dtype}{list(shape)}", data, section)
    expect(dtype.kind != "b" or not data.strip(b"\0\1"), "bools of 0 or 1", list(data[:20]), "2.1")
    return np.frombuffer(data, dtype).reshape(shape)


def same(a: Any, b: Any) -> bool:
    """Tell whether two decoded values are equal, with NaN equal to itself and tuples to lists."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    numbers = np.ndarray | np.generic | float | int
    if isinstance(a, numbers) and isinstance(b, numbers):
        return bool(np.shape(a) == np.shape(b) and np.all((a == b) | ((a != a) & (b != b))))
    return type(a) is type(b) and a == b
