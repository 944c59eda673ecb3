"""The usual step and its reply, which differ from the last ones in a few bytes.

Both are ordinary messages. A form writes one with a single `struct` call, and knows one by comparing bytes,
so neither end runs msgpack at every step. Whatever does not match is decoded in full.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import msgpack
import numpy as np

from zmqvec.wire import extensions as ext
from zmqvec.wire.arrays import CODES, write_head
from zmqvec.wire.messages import Draft, open_map, stamp

_STEP_FIELDS = 2  # `op` and `actions`.
_SECONDS = msgpack.packb("seconds") + b"\xcb"


@functools.lru_cache(maxsize=256)
def step_entries(dtype: np.dtype, shape: tuple[int, ...]) -> bytes | None:
    """Return a whole batch's `step` up to the data of its actions, or None unless they are a small array."""
    size = int(np.prod(shape)) * dtype.itemsize
    if dtype not in CODES or not 0 < size < ext.FRAME_MIN_BYTES:
        return None
    actions = msgpack.ExtType(ext.ARRAY, write_head(dtype, shape) + bytes(size))
    return open_map(msgpack.packb({"op": "step", "actions": actions}))[1][:-size]


def step_draft(entries: bytes, actions: bytes) -> Draft:
    return Draft(_STEP_FIELDS, entries + actions)


def step_start(batch: bytes) -> bytes:
    """Return how a sealed `step_draft` starts, up to the 8 bytes of its id."""
    return stamp(_STEP_FIELDS, batch)


class RequestForm:
    """The steps of a whole batch whose actions are like these, for which `step_entries` gave `entries`."""

    def __init__(self, batch: bytes, entries: bytes, actions: np.ndarray) -> None:
        self.batch, self.entries = batch, entries
        self._start, self._dtype, self._shape = step_start(batch), actions.dtype, actions.shape
        self._struct = struct.Struct(f">{len(self._start)}sq{len(entries)}s")
        self._size = self._struct.size + actions.nbytes

    def read(self, header: bytes) -> tuple[int, np.ndarray] | None:
        """Return the request's id and its actions."""
        if len(header) != self._size:
            return None
        start, request_id, entries = self._struct.unpack_from(header)
        if start != self._start or entries != self.entries or request_id < 0:
            return None
        return request_id, np.ndarray(self._shape, self._dtype, bytearray(header[self._struct.size :]))


class ReplyForm:
    """A batch's replies to `step` that have these plain `fields`, `size` bytes of `records`, `seconds`."""

    def __init__(self, batch: bytes, fields: dict[str, Any], size: int, prefix: bytes = b"") -> None:
        count, entries = open_map(msgpack.packb({"op": "step", **fields, "records": bytes(size)}))
        self._start, self._entries = prefix + stamp(count + 1, batch), entries[:-size]
        self._struct = struct.Struct(f">{len(self._start)}sQ{len(self._entries)}s{size}s{len(_SECONDS)}sd")
        self._arguments = batch, fields, size
        self.size = self._struct.size

    def behind(self, prefix: bytes) -> ReplyForm:
        """Return this form as it is on a link that puts `prefix` before it."""
        return ReplyForm(*self._arguments, prefix)

    def write(self, request_id: int, records: bytes, seconds: float) -> bytes:
        return self._struct.pack(self._start, request_id, self._entries, records, _SECONDS, seconds)

    def read(self, header: bytes, request_id: int) -> tuple[bytes, float] | None:
        """Return the records and the seconds, if this is the reply to that request."""
        if len(header) != self.size:
            return None
        start, reply_id, entries, records, name, seconds = self._struct.unpack(header)
        if reply_id == request_id and start == self._start and entries == self._entries and name == _SECONDS:
            return records, seconds
        return None
