"""The table in shared memory: what lies where. Its owner and each runner map it, and all call this.

    for each batch    an order from the owner, whose first byte the runner turns into its status; seconds;
                      the sizes of its compressed leaves
    for each env      actions, in each form; the layout's columns; the columns of each schema of infos
    buffers           several copies of the large leaves' columns, so that one is lent while the next fills

A table never changes its layout or its rows; its owner makes another. Runners are not trusted to write sense,
so the owner checks every number that it reads here.
"""

from __future__ import annotations

import itertools
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.table.buffers import BUFFERS, shared_file
from zmqvec.table.layout import Layout
from zmqvec.table.leaves import Leaf
from zmqvec.table.spans import BatchSet, Span

# A batch's status.
IDLE, ORDERED, DONE, DONE_WITH_EXTRAS = range(4)
NO_BUFFER = 255

_ORDER_BYTES = 8
_ALIGNMENT = 64
_IS_DONE = bytes(b"01"[status in (DONE, DONE_WITH_EXTRAS)] for status in range(256))
_HAS_EXTRAS = bytes(b"01"[status == DONE_WITH_EXTRAS] for status in range(256))


class Table:
    """Makes a new table, or with `fd` maps one. Raises OSError, or ValueError if the file is too short."""

    def __init__(self, layout: Layout, num_batches: int, num_envs: int, fd: int | None = None) -> None:
        self.layout, self.num_batches, self.num_envs = layout, num_batches, num_envs
        groups: list[list[tuple[Any, tuple[int, ...]]]] = [
            [("<i8", (num_batches,)), ("<f8", (num_batches,)), ("<u4", (len(layout.large), num_batches))],
            [(dtype, (num_envs, *shape)) for dtype, shape in layout.columns],
            *([(each.dtype, (num_envs, *each.shape)) for each in schema] for schema in layout.schemas),
            *([(each.dtype, (num_envs, *each.shape)) for each in form] for form in layout.actions),
        ]
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for group in groups for dtype, shape in group]
        *starts, end = _offsets(sizes, _ALIGNMENT)
        first_buffer = _offsets([end], mmap.PAGESIZE)[-1]
        self._large_starts, buffer_bytes = buffer_offsets(layout.large, num_envs)
        size = first_buffer + BUFFERS * buffer_bytes
        self.fd = shared_file(size) if fd is None else fd
        try:
            self.memory = mmap.mmap(self.fd, size)
        except BaseException:
            if fd is None:
                os.close(self.fd)
            raise
        whole, at = np.frombuffer(self.memory, np.uint8), iter(starts)
        arrays = [[np.ndarray(shape, dtype, whole, next(at)) for dtype, shape in group] for group in groups]
        (self._orders, self.seconds, self.compressed_bytes), self.columns = arrays[:2]
        self.infos, self.actions = arrays[2 : 2 + len(layout.schemas)], arrays[2 + len(layout.schemas) :]
        self.buffer_places = [
            slice(start, start + buffer_bytes) for start in range(first_buffer, size, buffer_bytes or 1)
        ]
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
        """Return the batches whose rows are ready, and those of them that have also sent extras."""
        statuses = self.memory[self._statuses]
        return int(statuses.translate(_IS_DONE), 2), int(statuses.translate(_HAS_EXTRAS), 2)

    def results(self, span: Span) -> list[np.ndarray]:
        """Return copies of these rows: the layout's columns, then those of each schema that a row names."""
        columns = [*self.columns]
        if self.infos:
            for number in schemas_named(self.layout, columns[0][span.index]):
                columns += self.infos[number - 1]
        index = span.index
        return [column[index].copy() for column in columns]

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
