"""Large pieces of a state that rarely change, which are stored once under a hash of their content."""

from __future__ import annotations

from typing import Any

import msgpack
import numpy as np
import xxhash

_SCALAR = 2  # The msgpack extension for a NumPy scalar: three characters of dtype, and its bytes.


def content_hash(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def pack_transitions(table: Any) -> bytes | None:
    """Return the `P` of a toy text env, or None if it is something else. Taxi's has 3,000 lists."""
    try:
        return msgpack.packb(table, default=_pack_scalar) if type(table) is dict else None
    except (TypeError, ValueError):
        return None


def unpack_transitions(content: bytes) -> dict[Any, Any]:
    table = msgpack.unpackb(content, use_list=False, strict_map_key=False, ext_hook=_unpack_scalar)
    return {state: {action: [*ends] for action, ends in row.items()} for state, row in table.items()}


def _pack_scalar(value: Any) -> msgpack.ExtType:
    if not isinstance(value, np.integer | np.floating | np.bool_) or len(value.dtype.str) != 3:
        raise TypeError(type(value).__name__)
    return msgpack.ExtType(_SCALAR, value.dtype.str.encode() + value.tobytes())


def _unpack_scalar(_: int, data: bytes) -> Any:
    return np.frombuffer(data[3:], data[:3].decode())[0]
