"""The limits on one message, and the checks that hold msgpack data to them before it is built."""

from __future__ import annotations

import gc
from dataclasses import dataclass
from itertools import compress
from typing import Any

import msgpack

from zmqvec.errors import ProtocolError

MIB = 1 << 20
SMALL = 8192  # Data up to this size cannot make msgpack allocate much, whatever lengths it claims.

_SHORT = 512  # Up to this size, it is quickest to count the bytes that could open a list or a map.

_CONTAINERS = frozenset({list, dict, tuple})
_LISTS = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})
_MAPS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})
_NOT_CONTAINERS = bytes({*range(256)} - _LISTS - _MAPS)


@dataclass(frozen=True)
class Limits:
    """Section 1.4 of the protocol."""

    max_message_bytes: int = 256 * MIB
    max_frames: int = 1024
    max_depth: int = 64
    max_values: int = 1 << 20


class LimitError(ProtocolError):
    """A message passes one of the limits."""


def too_large(size: int, limit: int) -> LimitError:
    return LimitError(
        f"a message of {size:,} bytes is over the limit of {limit:,}; raise max_message_mb in the client and "
        "--max-message-mb on the worker, or use more processes, so that each batch is smaller"
    )


def too_many_values(limits: Limits) -> LimitError:
    return LimitError(
        f"a message holds over the limit of {limits.max_values:,} values; use arrays, not lists"
    )


def too_deep(limits: Limits) -> LimitError:
    return LimitError(f"a value is nested deeper than the limit of {limits.max_depth} levels")


def surely_within(fields: Any, header: bytes, limits: Limits, *, plain: bool) -> bool:
    """Tell cheaply whether some fields, which pack to `header`, can do without `measure`.

    Args:
        plain: They hold only msgpack's own types. From any other object, its class leads to all the program.
    """
    if (size := len(header)) > limits.max_values:  # A value takes at least one byte.
        return False
    if size <= _SHORT and len(header.translate(None, _NOT_CONTAINERS)) <= limits.max_depth:
        return True
    level, depth = [fields], 0
    while plain and level and depth < limits.max_depth:
        level, depth = gc.get_referents(*level), depth + 1
    return not level


def measure(container: Any, limits: Limits, depth: int = 1, messages: int = 1) -> None:
    """Raise LimitError if `container` is nested too deeply, or has too many values for that many messages."""
    room, level = messages * limits.max_values, [container]
    while level:  # A level at a time, so that no Python runs for each value.
        if depth > limits.max_depth:
            raise too_deep(limits)
        if (room := room - sum(map(len, level))) < 0:
            raise too_many_values(limits)
        items, depth = gc.get_referents(*level), depth + 1
        level = [*compress(items, map(_CONTAINERS.__contains__, map(type, items)))]


def check_depth(value: Any, wrapped: dict[int, Any], limits: Limits, depth: int = 1) -> None:
    """Check the depth as `measure` does, and also inside objects: `wrapped` has their contents by `id`."""
    content = wrapped.get(id(value), value)
    if type(content) in _CONTAINERS:
        if depth > limits.max_depth:
            raise too_deep(limits)
        for item in content.values() if type(content) is dict else content:
            check_depth(item, wrapped, limits, depth + 1)


def reader(data: bytes, **options: Any) -> Any:
    """Return a msgpack Unpacker that holds `data`."""
    size = max(len(data), 1)
    unpacker = msgpack.Unpacker(max_buffer_size=size, read_size=size, **options)
    unpacker.feed(data)
    return unpacker


def scan(data: bytes, budget: int, limits: Limits) -> int:
    """Take the values in `data` off `budget` without building any, and return what is left."""
    unpacker = reader(data)
    unread = 1
    while unread:
        unread -= 1
        marker = data[unpacker.tell()]
        if marker in _LISTS:
            count = unpacker.read_array_header()
            unread += count
        elif marker in _MAPS:
            count = unpacker.read_map_header()
            unread += 2 * count
        else:
            unpacker.skip()
            continue
        budget -= count
        if budget < 0:
            raise too_many_values(limits)
    return budget
