"""Values to frames."""

from __future__ import annotations

import enum
import gc
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
from gymnasium.spaces import GraphInstance, Space

from zmqvec.protocol import extensions as ext
from zmqvec.protocol import pickles
from zmqvec.protocol.arrays import CODES, write_head
from zmqvec.protocol.compression import LZ4, RAW, Compressor
from zmqvec.protocol.limits import Limits, measure, surely_within, too_deep, too_large
from zmqvec.protocol.spaces import describe

_ENVELOPE_BYTES = 64  # Capacity for what `Draft.seal` adds.
_BASE_TYPES: tuple[Any, ...] = (str, bytes, int, float)
_new = tuple.__new__  # Skips ExtType's argument checks, which cost as much as encoding a small array.
_Ext = msgpack.ExtType


class UnencodableError(TypeError):
    """A value has no form on the wire."""


class Encoder:
    """Turns a header's fields into frames. One thread at a time may use it.

    Args:
        frames: Send large arrays as raw frames.
        copy_frames: Copy such arrays, so that the frames stay true when the caller changes its own.
        compression: None, "lz4" or "auto".
        pickle: Pickle what has no exact form. Only for `make_vec`'s private worker and its parent.
        by_name: The receiver of pickles has the same `__main__`.
    """

    def __init__(
        self,
        limits: Limits,
        *,
        frames: bool = False,
        copy_frames: bool = False,
        compression: str | None = None,
        pickle: bool = False,
        by_name: bool = False,
    ) -> None:
        self.limits, self.compresses = limits, bool(frames and compression)
        self._max_frames = limits.max_frames if frames else 0
        self._copy_frames = copy_frames
        self._compressor = Compressor(compression) if compression else None
        self._pickle, self.by_name = pickle, by_name
        self._packer = self._new_packer()
        self._frames: list[Any] = []
        self._frame_bytes = 0
        self._depth = 0
        self._plain = True  # No value of the message has needed `_convert`.

    def encode(self, fields: dict[str, Any]) -> list[Any]:
        """Return the header and the raw frames. Raises UnencodableError or LimitError."""
        limits = self.limits
        self._frame_bytes = self._depth = 0
        header, self._plain = None, True
        try:
            header = self._packer.pack(fields)
            frames = [header, *self._frames]
        except (ValueError, OverflowError, RecursionError, BufferError) as error:
            raise UnencodableError(f"a value cannot be sent: {error}") from error
        finally:
            self._frames.clear()
            # Also after a failure, whose cause may be a value that is nested without end.
            if not (header and surely_within(fields, header, limits, plain=self._plain)):
                measure(fields, limits)
        size = len(header) + self._frame_bytes + _ENVELOPE_BYTES
        if size > limits.max_message_bytes:
            raise too_large(size, limits.max_message_bytes)
        return frames

    def pack_each(self, values: list[Any], messages: int = 1) -> list[bytes]:
        """Return each value's bytes, for that many messages without raw frames. Raises as `encode` does."""
        self._depth = 0
        try:
            return [*map(self._packer.pack, values)]
        except (ValueError, OverflowError, RecursionError, BufferError) as error:
            raise UnencodableError(f"a value cannot be sent: {error}") from error
        finally:
            if (
                gc.get_referents(*values) or len(values) > self.limits.max_values
            ):  # Not just strings or arrays.
                measure(values, self.limits, 2, messages)

    def _new_packer(self) -> Any:
        return msgpack.Packer(
            default=self._convert, strict_types=True, unicode_errors="surrogatepass", buf_size=1024
        )

    def _convert(self, value: Any) -> Any:
        kind, self._plain = type(value), False
        if kind is np.ndarray and value.dtype in CODES:
            if value.nbytes < ext.FRAME_MIN_BYTES or len(self._frames) >= self._max_frames:
                return _new(_Ext, (ext.ARRAY, write_head(value.dtype, value.shape) + value.tobytes()))
            return self._add_frame(value)
        if kind is int and (bits := value.bit_length()) < 8 * ext.MAX_INT_BYTES:
            return _new(_Ext, (ext.BIG_INT, value.to_bytes(bits // 8 + 1, "little", signed=True)))
        if isinstance(value, np.generic) and value.dtype in CODES:
            return _new(_Ext, (ext.SCALAR, CODES[value.dtype] + value.tobytes()))
        if kind is tuple:
            return self._nest(ext.TUPLE, list(value))
        if kind is GraphInstance:
            return self._nest(ext.GRAPH, list(value))
        if self._pickle:
            try:
                return _Ext(ext.PICKLE, pickles.dumps(value, by_name=self.by_name))
            except Exception as error:  # Pickling runs the object's own code.
                raise UnencodableError(f"a {kind.__name__} cannot be pickled: {error}") from error
        return self._convert_to_base(value)

    def _convert_to_base(self, value: Any) -> Any:
        if isinstance(value, Space):
            return self._nest(ext.SPACE, describe(value))
        if isinstance(value, np.random.Generator):
            return self._nest(ext.GENERATOR, value.bit_generator.state)
        if isinstance(value, enum.Enum):
            inner = value.value
            return inner if inner is None or type(inner) in (*_BASE_TYPES, bool) else self._convert(inner)
        for base in _BASE_TYPES:
            if isinstance(value, base) and type(value) is not base:
                return base(value)
        if isinstance(value, tuple):
            return self._convert(tuple(value))
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Sequence):
            return list(value)
        if type(value) is np.ndarray:
            if value.dtype.kind in "OU":
                items = value.reshape(-1).tolist()
                return self._nest(ext.OBJECT_ARRAY, [value.dtype.kind, list(value.shape), items])
            if value.dtype.newbyteorder("<") in CODES:
                return self._convert(value.astype(value.dtype.newbyteorder("<")))
        elif hasattr(value, "__array__") and not isinstance(value, np.generic) and not hasattr(value, "mask"):
            try:
                array = np.asarray(value)
            except Exception as error:  # Such as a tensor on a GPU.
                raise UnencodableError(f"a {type(value).__name__} cannot be sent: {error}") from error
            return self._convert(array)
        raise UnencodableError(
            f"a {type(value).__name__} cannot be sent; use numbers, strings, arrays, lists, tuples and dicts"
        )

    def _nest(self, code: int, content: Any) -> Any:
        self._depth += 1
        if self._depth >= self.limits.max_depth:
            raise too_deep(self.limits)
        payload = self._new_packer().pack(content)
        self._depth -= 1
        return _new(_Ext, (code, payload))

    def _add_frame(self, array: np.ndarray) -> Any:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        block = self._compressor.compress(data) if self._compressor else None
        self._frames.append(block or (data.copy() if self._copy_frames else data))
        self._frame_bytes += array.nbytes
        reference = ext.FRAME_REFERENCE.pack(len(self._frames) - 1, LZ4 if block else RAW)
        return _Ext(ext.FRAMED_ARRAY, write_head(array.dtype, array.shape) + reference)


class NumpyMapEncoder(Encoder):
    """Writes what plain msgpack with msgpack-numpy reads (section 7.7 of the protocol)."""

    def _convert(self, value: Any) -> Any:
        import msgpack_numpy  # Few clients ask for it.

        self._plain = False
        if type(value) is np.ndarray and value.dtype.kind in "OU":
            return value.tolist() if value.ndim else [value.item()]
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype in CODES:
            fields = msgpack_numpy.encode(value)
            shape = {b"shape": list(value.shape)} if fields[b"nd"] else {}
            return {**fields, **shape, b"data": value.tobytes()}
        return super()._convert(value)

    def _nest(self, code: int, content: Any) -> Any:
        return content
