"""The usual step and its reply, which differ from the last ones in a few bytes.

Both are ordinary messages. A form writes one with a single `struct` call, and knows one by comparing bytes,
so neither end runs msgpack at every step. Whatever does not match is decoded in full.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol import extensions as ext
from zmqvec.protocol.arrays import CODES, frame_reference, from_frame, write_head
from zmqvec.protocol.compression import RAW, codec_of
from zmqvec.protocol.messages import VERSION, Draft, open_map, stamp

_STEP_FIELDS = 2  # `op` and `actions`.
_SECONDS = msgpack.packb("seconds") + b"\xcb"
# What `Draft.seal` makes of a `step_draft`, but for the rare sizes that msgpack has codes of their own for.
# Its groups are the batch, the id, and the length of the actions' extension in either of two sizes.
_SEALED_STEP = re.compile(
    rb"\xde\x00\x05\xa1v\x01\xa5batch\xc4\x10(.{16})\xa2id\xcf([\x00-\x7f].{7})"
    rb"\xa2op\xa4step\xa7actions(?:\xc7(.)|\xc8(..))\x01",
    re.DOTALL,
)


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


def step_envelope(header: bytes) -> dict[str, Any] | None:
    """Return the `envelope` of a sealed `step_draft` without decoding it. None leaves a header to `peek`."""
    if found := _SEALED_STEP.match(header):
        batch, request_id, short, long = found.groups()
        if len(header) == found.end() + int.from_bytes(short or long, "big"):
            return {"v": VERSION, "op": "step", "id": int.from_bytes(request_id, "big"), "batch": batch}
    return None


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


class FramedForm:
    """As `ReplyForm`, where observations like these `columns` follow the header, in a raw frame each.

    Args:
        nest: Puts one item for each column into the shape of the space.
    """

    def __init__(
        self,
        batch: bytes,
        fields: dict[str, Any],
        size: int,
        columns: Sequence[np.ndarray],
        nest: Callable[[list[Any]], Any],
    ) -> None:
        self._batch, self._fields, self._records_size, self._nest = batch, fields, size, nest
        self._arrays = [(column.dtype, column.shape, column.nbytes) for column in columns]
        self._sizes = [column.nbytes for column in columns]
        self._use([RAW] * len(columns))
        self.size = self._form.size  # Of the header.

    @staticmethod
    def suits(columns: Sequence[Any]) -> bool:
        """Tell whether all of these are arrays that travel as raw frames."""
        return all(
            type(column) is np.ndarray and column.dtype in CODES and column.nbytes >= ext.FRAME_MIN_BYTES
            for column in columns
        )

    def _use(self, codecs: list[int]) -> None:
        obs = [
            frame_reference(dtype, shape, index, codecs[index])
            for index, (dtype, shape, _) in enumerate(self._arrays)
        ]
        self._codecs = codecs
        self._form = ReplyForm(self._batch, self._fields | {"obs": self._nest(obs)}, self._records_size)

    def _form_before(self, raw: Sequence[Any]) -> ReplyForm:
        if (codecs := [*map(codec_of, map(len, raw), self._sizes)]) != self._codecs:
            self._use(codecs)
        return self._form

    def write(self, request_id: int, records: bytes, seconds: float, raw: Sequence[Any]) -> list[Any]:
        return [self._form_before(raw).write(request_id, records, seconds), *raw]

    def read(self, frames: Sequence[Any], request_id: int) -> tuple[bytes, float, list[np.ndarray]] | None:
        """Return the records, the seconds and the observations, if this is the reply to that request."""
        header, *raw = frames
        if len(raw) != len(self._sizes) or not (found := self._form_before(raw).read(header, request_id)):
            return None
        parts = zip(raw, self._codecs, self._arrays, strict=True)
        try:
            return *found, [from_frame(frame, codec, *array) for frame, codec, array in parts]
        except (ProtocolError, MemoryError):  # The decoder will say what is wrong.
            return None
