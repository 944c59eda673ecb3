"""Frames to values. Nothing that a peer sends is trusted: every failure is a ProtocolError."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
from gymnasium.spaces import GraphInstance

from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol import extensions as ext
from zmqvec.protocol import spaces
from zmqvec.protocol.arrays import DTYPES, checked_shape, from_frame, from_numpy_map, read_head, wrong_size
from zmqvec.protocol.limits import (
    SMALL,
    LimitError,
    Limits,
    check_depth,
    measure,
    reader,
    scan,
    surely_within,
    too_deep,
    too_large,
)

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# What msgpack and NumPy raise for input that is malformed, or more than this process can hold.
MALFORMED = (
    msgpack.UnpackException,
    ArithmeticError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)


class Decoder:
    """Turns frames into a header's fields. One thread at a time may use it.

    Arrays are writable. One that came in a raw frame shares that frame's memory where it can.

    Args:
        numpy_maps: Also read msgpack-numpy's form of arrays.
        pickle: Unpickle. Only for `make_vec`'s private worker and its parent.
        opaque: Leave extensions as they are, for a reader that only passes them on.
    """

    def __init__(
        self, limits: Limits, *, numpy_maps: bool = False, pickle: bool = False, opaque: bool = False
    ) -> None:
        self.limits = limits
        self._pickle = pickle
        self._object_hook = from_numpy_map if numpy_maps else None
        self._opaque = opaque
        self._frames: Sequence[Any] = ()
        self._used: set[int] = set()
        self._size = self._scratch = self._depth = 0
        self._plain = True  # The message has had no extension so far.
        self._values_left: int | None = None
        self._wrappers: list[tuple[Any, Any]] = []  # Objects that hold further values, and those values.

    def decode(self, frames: Sequence[Any]) -> dict[str, Any]:
        limits = self.limits
        header = frames[0]
        self._size = len(header)
        self._scratch = self._depth = 0
        self._plain = not self._opaque
        # A value takes at least one byte, so only a long header can hold too many.
        self._values_left = limits.max_values if self._size > limits.max_values else None
        if len(frames) > 1 or self._size > limits.max_message_bytes:
            check_frames(frames, limits)
            self._frames = frames
            self._used.clear()
        try:
            fields = self._unpack(header)
            if self._wrappers:
                check_depth(fields, {id(outer): inner for outer, inner in self._wrappers}, limits)
        except MALFORMED as error:
            raise malformed(error) from error
        finally:
            self._frames = ()
            self._wrappers.clear()
        if type(fields) is not dict:
            raise ProtocolError(f"the header must be a map, got {type(fields).__name__}")
        if not surely_within(fields, header, limits, plain=self._plain):
            measure(fields, limits)
        return fields

    def _unpack(self, data: bytes) -> Any:
        if self._values_left is not None:
            self._values_left = scan(data, self._values_left, self.limits)
        elif len(data) > SMALL:
            # This fails on lengths that the data does not bear out, before they are allocated.
            reader(data).skip()
        return msgpack.unpackb(
            data,
            ext_hook=msgpack.ExtType if self._opaque else self._extension,
            object_hook=self._object_hook,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            timestamp=1,
        )

    def _extension(self, code: int, data: bytes) -> Any:
        self._plain = False
        if code == ext.ARRAY:
            start = 3 + 4 * data[2]
            dtype, shape, size = read_head(data[:start])
            if len(data) - start != size:
                raise wrong_size(dtype, shape, len(data) - start)
            return np.ndarray(shape, dtype, data, start).copy()
        if code == ext.BIG_INT:
            if not 1 <= len(data) <= ext.MAX_INT_BYTES:
                raise ProtocolError(f"a big integer has 1 to {ext.MAX_INT_BYTES} bytes, got {len(data)}")
            return int.from_bytes(data, "little", signed=True)
        if code == ext.FRAMED_ARRAY:
            return self._framed_array(data)
        if code == ext.SCALAR:
            if data[:2] not in DTYPES or len(data) != 2 + data[1]:
                raise ProtocolError(f"{data[:20].hex()} is not a scalar")
            return np.frombuffer(data, DTYPES[data[:2]], 1, 2)[0]
        if code == ext.TUPLE:
            return tuple(self._nested(data, list))
        if code == ext.OBJECT_ARRAY:
            kind, sizes, items = self._nested(data, list)
            return self._wrapper(self._object_array(kind, sizes, items), items)
        if code == ext.GRAPH:
            parts = self._nested(data, list)
            return self._wrapper(GraphInstance(*parts), parts)
        if code == ext.SPACE:
            described = self._nested(data, dict)
            return self._wrapper(spaces.build(described, self.limits, self._spend), described)
        if code == ext.GENERATOR:
            return generator(self._nested(data, dict))
        if code == ext.PICKLE and self._pickle:
            try:
                return pickle.loads(data)
            except Exception as error:  # Unpickling runs the object's own code.
                raise ProtocolError(f"cannot unpickle a value: {type(error).__name__}: {error}") from error
        raise ProtocolError(f"msgpack extension {code} is not accepted")

    def _wrapper(self, outer: Any, inner: Any) -> Any:
        self._wrappers.append((outer, inner))
        return outer

    def _nested(self, data: bytes, expected: type) -> Any:
        self._depth += 1
        if self._depth >= self.limits.max_depth:
            raise too_deep(self.limits)
        self._spend(len(data))
        content = self._unpack(data)
        if type(content) is not expected:
            raise ProtocolError(f"an extension must hold a {expected.__name__}, got {type(content).__name__}")
        self._depth -= 1
        return content

    def _spend(self, size: int) -> None:
        """Account for memory that the message makes us use beyond its own size."""
        self._scratch += size
        if self._scratch > self.limits.max_message_bytes:
            raise too_large(self._scratch, self.limits.max_message_bytes)

    def _framed_array(self, data: bytes) -> np.ndarray:
        start = len(data) - ext.FRAME_REFERENCE.size
        dtype, shape, size = read_head(data[: max(start, 0)])
        index, codec = ext.FRAME_REFERENCE.unpack_from(data, start)
        if index + 1 >= len(self._frames) or index in self._used:
            raise ProtocolError(f"an array names frame {index}, which is missing or belongs to another")
        self._used.add(index)
        self._size += size
        if self._size > self.limits.max_message_bytes:
            raise too_large(self._size, self.limits.max_message_bytes)
        return from_frame(self._frames[index + 1], codec, dtype, shape, size)

    def _object_array(self, kind: Any, sizes: Any, items: Any) -> np.ndarray:
        shape = checked_shape(sizes)
        if kind not in ("O", "U") or type(items) is not list or len(items) != math.prod(shape):
            raise ProtocolError(f"an array of objects needs the kind O or U, and the items of shape {shape}")
        if kind == "O":
            return np.fromiter(items, object, len(items)).reshape(shape)
        if not all(type(item) is str for item in items):
            raise ProtocolError("an array of kind U must hold strings")
        self._spend(4 * len(items) * max(map(len, items), default=0))
        return np.array(items, str).reshape(shape)


def check_frames(frames: Sequence[Any], limits: Limits) -> None:
    if len(frames) - 1 > limits.max_frames:
        raise LimitError(f"a message has {len(frames) - 1} raw frames, over the limit of {limits.max_frames}")
    size = sum(map(len, frames))
    if size > limits.max_message_bytes:
        raise too_large(size, limits.max_message_bytes)


def malformed(error: Exception) -> ProtocolError:
    if isinstance(error, msgpack.StackError):
        return too_deep(Limits())
    if isinstance(error, MemoryError):
        return LimitError("a message needs more memory than this process can get; send smaller ones")
    return ProtocolError(f"malformed message: {type(error).__name__} {printable(str(error), 200)}")


def generator(state: dict[str, Any]) -> np.random.Generator:
    """Return a generator in the given `bit_generator.state`."""
    name = state.get("bit_generator")
    if not isinstance(name, str) or name not in _BIT_GENERATORS:
        raise ProtocolError(f"a random generator must be one of {', '.join(_BIT_GENERATORS)}")
    # NumPy indexes its buffers with these positions, and does not check them.
    inner = state.get("state")
    position = inner.get("pos", 0) if isinstance(inner, dict) else 0
    if not 0 <= position <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
        raise ProtocolError("a random generator's position is out of range")
    bits = getattr(np.random, name)(0)
    bits.state = state
    return np.random.Generator(bits)
