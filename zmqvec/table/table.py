"""The table in shared memory: what lies where. Its owner and each runner map it, and all call this.

    for each batch    an order from the owner, whose first byte the runner turns into its status; seconds;
                      its slowest env; the sizes of its compressed leaves
    for each env      actions, in each form; the layout's columns; the columns of each schema of infos
    buffers           several copies of the large leaves' columns, so that one is lent while the next fills
    extras            for each batch, a message with whatever its last step had no column for

A table never changes its layout or its rows; its owner makes another. Runners are not trusted to write sense,
so the owner checks every number that it reads here.
"""

from __future__ import annotations

import itertools
import math
import mmap
import os
import struct
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol.decode import MALFORMED, malformed
from zmqvec.protocol.limits import Limits
from zmqvec.table.buffers import BUFFERS, shared_file
from zmqvec.table.layout import Layout
from zmqvec.table.leaves import Leaf
from zmqvec.table.spans import BatchSet, Span

# A batch's status.
IDLE, ORDERED, DONE, DONE_WITH_EXTRAS = range(4)
NO_BUFFER = 255
STATUS, COUNTED = 0, 4  # Their places in `order_of`.

_ORDER_BYTES = 8
_ALIGNMENT = 64
_MAX_VIEWS = 1024
_EXTRAS_ROW_BYTES = 1 << 15  # Pages take memory only once they are written.
_LENGTH = struct.Struct("<Q")
_IS_DONE = bytes(b"01"[status == DONE] for status in range(256))
_HAS_EXTRAS = bytes(b"01"[status == DONE_WITH_EXTRAS] for status in range(256))


class Table:
    """Makes a new table, or with `fd` maps one. Raises OSError, or ValueError if the file is too short."""

    def __init__(self, layout: Layout, num_batches: int, num_envs: int, fd: int | None = None) -> None:
        self.layout, self.num_batches, self.num_envs = layout, num_batches, num_envs
        groups: list[list[tuple[Any, tuple[int, ...]]]] = [
            [(dtype, (num_batches,)) for dtype in ("<i8", "<f8", np.uint64)],
            [("<u4", (len(layout.large), num_batches))],
            [(dtype, (num_envs, *shape)) for dtype, shape in layout.columns],
            *([(each.dtype, (num_envs, *each.shape)) for each in schema] for schema in layout.schemas),
            *([(each.dtype, (num_envs, *each.shape)) for each in form] for form in layout.actions),
        ]
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for group in groups for dtype, shape in group]
        *starts, end = _offsets(sizes, _ALIGNMENT)
        first_buffer = _offsets([end], mmap.PAGESIZE)[-1]
        self._large_starts, buffer_bytes = buffer_offsets(layout.large, num_envs)
        self._first_extras = first_buffer + BUFFERS * buffer_bytes
        self._extras_row_bytes = _EXTRAS_ROW_BYTES + layout.row_bytes  # A final observation always fits.
        size = self._first_extras + num_envs * self._extras_row_bytes
        self.fd = shared_file(size) if fd is None else fd
        try:
            self.memory = mmap.mmap(self.fd, size)
        except BaseException:
            if fd is None:
                os.close(self.fd)
            raise
        whole, at = np.frombuffer(self.memory, np.uint8), iter(starts)
        arrays = [[np.ndarray(shape, dtype, whole, next(at)) for dtype, shape in group] for group in groups]
        (self._orders, self.seconds, self.slowest), (self.compressed_bytes,), self.columns, *rest = arrays
        self.infos, self.actions = rest[: len(layout.schemas)], rest[len(layout.schemas) :]
        self.buffer_places = [
            slice(start, start + buffer_bytes)
            for start in range(first_buffer, self._first_extras, buffer_bytes or 1)
        ]
        self._views: dict[Span, tuple[list[list[np.ndarray]], np.ndarray, np.ndarray]] = {}
        self._statuses = slice(_ORDER_BYTES * (num_batches - 1), None, -_ORDER_BYTES)  # The last batch first.

    def order(self, span: Span, form: int, buffer: int, spare: int, counted: bool) -> None:
        """Order a step of these batches.

        Args:
            form: Which of the layout's forms their actions have.
            buffer: Where their large leaves go.
            spare: Where a second copy of those goes, or NO_BUFFER.
            counted: Only the last of them to finish is to ring the owner.
        """
        self._orders[span.batch_index] = ORDERED | form << 8 | buffer << 16 | spare << 24 | counted << 32

    def order_of(self, batch: int) -> memoryview:
        """Return a batch's status, form, buffer, spare and counted, as bytes that a runner can write."""
        return memoryview(self.memory)[batch * _ORDER_BYTES :][:5]

    def finished(self) -> tuple[BatchSet, BatchSet]:
        """Return the batches whose rows are ready, and those of them that also have extras."""
        statuses = self.memory[self._statuses]
        with_extras = int(statuses.translate(_HAS_EXTRAS), 2) if DONE_WITH_EXTRAS in statuses else 0
        return int(statuses.translate(_IS_DONE), 2) | with_extras, with_extras

    def write_extras(self, envs: range, frames: list[Any]) -> bool:
        """Store a message for the batch of these envs, and tell whether there was room."""
        data = msgpack.packb([memoryview(frame) for frame in frames])
        if _LENGTH.size + len(data) > len(envs) * self._extras_row_bytes:
            return False
        start = self._first_extras + envs.start * self._extras_row_bytes
        self.memory[start : start + _LENGTH.size + len(data)] = _LENGTH.pack(len(data)) + data
        return True

    def read_extras(self, envs: range) -> list[bytes]:
        """Return the frames that `write_extras` stored. Raises ProtocolError."""
        start = self._first_extras + envs.start * self._extras_row_bytes + _LENGTH.size
        size = min(
            _LENGTH.unpack_from(self.memory, start - _LENGTH.size)[0], len(envs) * self._extras_row_bytes
        )
        try:
            frames = msgpack.unpackb(self.memory[start : start + size], max_array_len=Limits.max_frames + 1)
        except MALFORMED as error:
            raise malformed(error) from error
        if type(frames) is not list or {*map(type, frames)} != {bytes}:
            raise ProtocolError("a batch's extras must be the frames of a message")
        return frames

    def results(self, span: Span) -> tuple[list[np.ndarray], bytes, bytes]:
        """Return these batches' rows, which the next step will overwrite, and their `seconds` and `slowest`.

        The rows are the layout's columns, and then those of each schema that any of them names.
        """
        if (views := self._views.get(span)) is None:
            columns = [[column[span.index] for column in each] for each in (self.columns, *self.infos)]
            views = columns, self.seconds[span.batch_index], self.slowest[span.batch_index]
            if type(span.index) is type(span.batch_index) is slice and len(self._views) < _MAX_VIEWS:
                self._views[span] = views
        groups, seconds, slowest = views
        rows = groups[0]
        if self.infos:
            for number in schemas_named(self.layout, rows[0]):
                rows = rows + groups[number]
        return rows, seconds.tobytes(), slowest.tobytes()

    def large(self, buffer: np.ndarray, index: slice | np.ndarray) -> list[np.ndarray]:
        """Return these rows of each large leaf in a buffer. They are views if `index` is a slice."""
        places = zip(self.layout.large, self._large_starts, strict=True)
        return [leaf.view(buffer, start, self.num_envs)[index] for leaf, start in places]


def schemas_named(layout: Layout, numbers: np.ndarray) -> list[int]:
    """Return the schemas that some rows name, ascending. They count from 1, as 0 is for a row without one."""
    named = sorted({*numbers.tobytes()} - {0})
    if named and named[-1] > len(layout.schemas):
        raise ProtocolError(f"a row names schema {named[-1]}, but the layout has {len(layout.schemas)}")
    return named


def only_rows(layout: Layout, columns: list[np.ndarray], rows: Any) -> list[np.ndarray]:
    """Return some rows of what `Table.results` gave, without the schemas that none of them names."""
    kept, rest = columns[: len(layout.columns)], columns[len(layout.columns) :]
    for number in schemas_named(layout, columns[0]):
        width = len(layout.schemas[number - 1])
        kept, rest = kept + rest[:width] * (number in columns[0][rows]), rest[width:]
    return [column[rows] for column in kept]


def buffer_offsets(leaves: Sequence[Leaf], rows: int) -> tuple[list[int], int]:
    """Return where each leaf's column starts in a buffer, and the buffer's size, in whole pages."""
    *starts, size = _offsets([leaf.row_bytes * rows for leaf in leaves], mmap.PAGESIZE)
    return starts, size


def _offsets(sizes: Sequence[int], alignment: int) -> list[int]:
    return [0, *itertools.accumulate(-(-size // alignment) * alignment for size in sizes)]
