"""A reply as transports see it: the parts of some runners, joined unread, and their rows of the block.

A *part* is one runner's answer for some rows of a request: a record for each, and a tail for all else. The
*block* has a column for each large leaf, which runners write in place.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zmqvec.errors import ProtocolError

RUN_VERSION = 2  # Raise this with any change to requests, replies, the mailboxes or a runner's socket.
# For each part: its rows, the bytes of its records and of its tail, and a bit for each of the block's
# columns that it holds itself, compressed.
SIZES = struct.Struct("<4I")
# For each part: the seconds in its envs, and its batch's slowest env with that one's share of the time.
# If a batch answers in several parts, the last has the seconds of its slowest thread and the others have NaN.
TIMES = np.dtype([("seconds", "<f8"), ("env", "<u4"), ("share", "<f4")])
PART_TIMES = struct.Struct("<d8s")  # One item of TIMES, with the env and its share already packed.
OUTCOME_BYTES = 10  # Of one env's reward and two flags.
NAMED_BATCH = struct.Struct("<16sI")  # In `run`, a batch's id and how many rows it has.
_COLUMN_ALIGNMENT = 64

make = tuple.__new__  # Takes a NamedTuple's class and all its fields, and is thrice as fast as calling that.


class Part(NamedTuple):
    """A runner's answer for some rows."""

    rows: Sequence[int]  # Of the request; [-1] if the runner could not read that.
    records: Any
    tail: list[Any]  # Its bytes, and then any raw frames.
    times: bytes
    skipped: int = 0  # As in SIZES.


class Reply(NamedTuple):
    rows: bytes | None  # Its rows of the request, each an int32, in the order of the parts. None means all.
    sizes: bytes
    times: bytes
    records: bytes
    tails: bytes
    block: Sequence[Any] = ()  # The bytes of these rows in each column; empty if the parts hold them.
    frames: Sequence[Any] = ()  # The raw frames of the tail, if there is only one.

    @property
    def parts(self) -> int:
        return len(self.sizes) // SIZES.size

    def split(self, labels: Sequence[Any]) -> list[Reply]:
        """Return a reply for each run of parts with equal labels. Raises ProtocolError."""
        sizes = np.frombuffer(self.sizes, "<u4").reshape(-1, 4)[:, :3]
        ends = [[0, 0, 0], *sizes.cumsum(0, dtype=np.int64).tolist()]
        total = ends[-1][0]
        rows = np.arange(total, dtype=np.int32).tobytes() if self.rows is None else self.rows
        if not total or len(rows) != 4 * total:
            raise ProtocolError("a reply's parts do not have its rows")
        replies, first = [], 0
        for _, run in itertools.groupby(labels):
            stop = first + len([*run])
            (row, record, tail), (row_end, record_end, tail_end) = ends[first], ends[stop]
            skipped = SIZES.unpack_from(self.sizes, first * SIZES.size)[3]
            block = [
                column[: 0 if skipped >> n & 1 else None][
                    len(column) // total * row : len(column) // total * row_end
                ]
                for n, column in enumerate(self.block)
            ]
            replies.append(
                Reply(
                    rows[4 * row : 4 * row_end],
                    self.sizes[first * SIZES.size : stop * SIZES.size],
                    self.times[first * TIMES.itemsize : stop * TIMES.itemsize],
                    self.records[record:record_end],
                    self.tails[tail:tail_end],
                    block,
                )
            )
            first = stop
        return replies


class Tail(NamedTuple):
    """What a part holds beside its records, as a msgpack list. A *slot* is `row * steps + step`."""

    format: bytes  # Of its records.
    info_slots: list[int]
    infos: list[Any]  # Those that have no schema, a dict for each slot.
    info_columns: list[Any]  # Or for one step of many envs: the first slot, their number, and columns.
    values: list[Any]  # For each record, its leaves that are not arrays; or for each row, a call's result.
    start_slots: list[int]
    starts: list[Any]  # How to begin again each episode that began, for the journal.
    compressed: list[bytes]  # An LZ4 block for each column that it holds itself.
    rolled: list[Any]  # Of a rollout: the policy's records, and the first observations that are not arrays.
    called: bool  # A method ran.
    fields: dict[str, Any]  # Whatever else protocol 1's reply would have, such as `error`.

    @classmethod
    def empty(cls, format: bytes = b"", called: bool = False, fields: dict[str, Any] | None = None) -> Tail:
        return cls(format, [], [], [], [], [], [], [], [], called, fields or {})


@functools.lru_cache(maxsize=256)
def block_layout(widths: tuple[int, ...], rows: int) -> tuple[tuple[slice, ...], int]:
    """Return where each column of a block lies, and the block's size. A width is the bytes of one row."""
    columns, size = [], 0
    for width in widths:
        columns.append(slice(size, size + width * rows))
        size += -(-width * rows // _COLUMN_ALIGNMENT) * _COLUMN_ALIGNMENT
    return tuple(columns), size
