"""The envelope of a message, errors as data, and typed access to a peer's fields."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import msgpack

from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.decode import MALFORMED, malformed
from zmqvec.protocol.limits import SMALL, reader

VERSION = 1
ID_BYTES = 16
BATCH_OPS = frozenset(
    {"reset", "step", "render", "step_many", "rollout", "invoke", "restore", "snapshot", "load"}
)
REQUIRED: Any = object()

_ENVELOPE = ("v", "op", "id", "batch")
_MAX_HEADER_KEYS = 1024
_STAMP_START = b"\xa1v" + bytes([VERSION]) + b"\xa5batch\xc4\x10"
_STAMP = struct.Struct(">BH11s16s4sQ")  # The start of a map, with `v`, `batch` and `id`.
_TYPE_NAMES: dict[type, str] = {dict: "map", bytes: "binary", type(None): "nil"}

T = TypeVar("T")


class Refusal(Exception):
    """A request that a worker answers with an error (section 6 of the protocol)."""

    def __init__(self, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.error = {"code": code, "message": message, **details}


class Draft:
    """A request that is encoded once, and later sent with whatever batch and request id it is given."""

    __slots__ = ("_count", "_entries", "_raw")

    def __init__(self, count: int, entries: bytes, raw: Sequence[Any] = ()) -> None:
        self._count, self._entries, self._raw = count, entries, raw

    @classmethod
    def of(cls, frames: list[Any]) -> Draft:
        return cls(*open_map(frames[0]), frames[1:])

    def with_field(self, name: str, value: Any) -> Draft:
        return Draft(self._count + 1, self._entries + msgpack.packb(name) + msgpack.packb(value), self._raw)

    def seal(self, batch: bytes, request_id: int) -> list[Any]:
        start = _STAMP.pack(0xDE, self._count + 3, _STAMP_START, batch, b"\xa2id\xcf", request_id)
        return [start + self._entries, *self._raw]

    @property
    def size(self) -> int:
        return len(self._entries) + sum(map(len, self._raw))


def open_map(header: bytes) -> tuple[int, bytes]:
    """Split a header that we encoded into the number of its entries and their bytes."""
    if header[0] < 0x90:
        return header[0] - 0x80, header[1:]
    return int.from_bytes(header[1:3], "big"), header[3:]


def extend(header: bytes, name: str, value: Any) -> bytes:
    """Return a header that we encoded with one more field, without decoding it."""
    count, entries = open_map(header)
    return struct.pack(">BH", 0xDE, count + 1) + entries + msgpack.packb(name) + msgpack.packb(value)


def _skip_extension(code: int, data: bytes) -> tuple[()]:
    return ()


_PEEKING = {"ext_hook": _skip_extension, "strict_map_key": False, "unicode_errors": "replace"}


def peek(header: bytes) -> dict[Any, Any]:
    """Return at least the envelope of a header, at a cost that does not grow with the values in it."""
    try:
        if len(header) <= SMALL:
            fields = msgpack.unpackb(header, **_PEEKING)
        else:
            fields = _peek_long(reader(header, max_array_len=0, max_map_len=0, **_PEEKING), len(header))
    except MALFORMED as error:
        raise malformed(error) from error
    if type(fields) is not dict:
        raise ProtocolError(f"the header must be a map, got {type(fields).__name__}")
    return fields


def _peek_long(unpacker: Any, size: int) -> dict[Any, Any]:
    count = unpacker.read_map_header()
    if count > _MAX_HEADER_KEYS:
        raise ProtocolError(f"the header has {count} keys, over the limit of {_MAX_HEADER_KEYS}")
    fields = {}
    for _ in range(count):
        key = unpacker.unpack()
        if key in _ENVELOPE:
            fields[key] = unpacker.unpack()
        else:
            unpacker.skip()
    if unpacker.tell() != size:
        raise ProtocolError("there is data after the header's map")
    return fields


def is_id(value: object) -> bool:
    """Tell whether `value` can be a batch id or a ticket."""
    return type(value) is bytes and len(value) == ID_BYTES


def envelope(request: dict[Any, Any]) -> dict[str, Any]:
    """Return the envelope of the reply to `request`: as much of it as is valid."""
    reply: dict[str, Any] = {"v": VERSION}
    op, request_id, batch = request.get("op"), request.get("id"), request.get("batch")
    if type(op) is str and len(op) <= 256:
        reply["op"] = op
    if type(request_id) is int and 0 <= request_id < 1 << 63:
        reply["id"] = request_id
    if is_id(batch):
        reply["batch"] = batch
    return reply


def pack(fields: dict[str, Any]) -> list[Any]:
    """Return the frames of a message that holds plain msgpack values only."""
    return [msgpack.packb(fields, unicode_errors="backslashreplace")]


def field(fields: dict[str, Any], name: str, kind: type[T], default: Any = REQUIRED) -> T:
    """Return a field of a peer's map, or raise a ProtocolError that says what it should be."""
    value = fields.get(name)
    if value is None and default is not REQUIRED:
        return default
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind:
        expected, got = (_TYPE_NAMES.get(cls, cls.__name__) for cls in (kind, type(value)))
        raise ProtocolError(f"`{name}` must be of type {expected}, got {got}")
    return value


def count_field(fields: dict[str, Any], name: str, least: int, most: int, default: Any = REQUIRED) -> int:
    value = field(fields, name, int, default)
    if not least <= value <= most:
        raise ProtocolError(f"`{name}` must be from {least} to {most}, got {printable(value, 40)}")
    return value


def list_field(
    fields: dict[str, Any], name: str, length: int | None, kinds: Sequence[type] = (), default: Any = REQUIRED
) -> list[Any]:
    """Return a list of `length` items, each of one of `kinds` if any are given."""
    items = field(fields, name, list, default)
    if items is default:
        return items
    if length is not None and len(items) != length:
        raise ProtocolError(f"`{name}` must have {length} items, got {len(items)}")
    if kinds and not set(map(type, items)).issubset(kinds):
        expected = " or ".join(_TYPE_NAMES.get(cls, cls.__name__) for cls in kinds)
        raise ProtocolError(f"each item of `{name}` must be of type {expected}")
    return items
