"""A table in shared memory where runners count their steps, so that the worker sees direct ones too."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

MAX_RUNNERS = 4096
_ROW_BYTES = 64  # A cache line each, so that runners do not slow one another.
_COUNTS = struct.Struct("5d")
TABLE_BYTES = (MAX_RUNNERS + 1) * _ROW_BYTES  # The last row is the worker's.


class Counts(NamedTuple):
    steps: float = 0.0  # Of single envs.
    requests: float = 0.0  # Steps of the batch.
    seconds: float = 0.0  # Spent in the envs.
    episodes: float = 0.0  # Finished ones: not those that a failure cut short, or that a replay ends again.
    returns: float = 0.0  # The sum of those episodes' returns.

    def plus(self, other: Counts) -> Counts:
        return Counts(*(a + b for a, b in zip(self, other, strict=True)))


class Counters:
    def __init__(self, fd: int) -> None:
        self._table = memoryview(mmap.mmap(fd, TABLE_BYTES)).cast("d")

    @property
    def crowded(self) -> bool:
        """More batches are open than may spin."""
        return self._table[-1] > 0

    @crowded.setter
    def crowded(self, crowded: bool) -> None:
        self._table[-1] = crowded

    def writer(self, slot: int) -> Callable[[float, float, float, float, float], None]:
        """Return a function that sets the slot's Counts."""
        return partial(_COUNTS.pack_into, self._table, slot * _ROW_BYTES)

    def busy_since(self, slot: int) -> memoryview[float]:
        """Return a cell with the `time.monotonic()` at which the runner began its work, or 0 if idle."""
        end = (slot + 1) * _ROW_BYTES // 8
        return self._table[end - 1 : end]

    def in_policy(self, slot: int) -> memoryview[float]:
        """Return a cell with the `time.monotonic()` at which a client's policy began its work, or else 0."""
        end = (slot + 1) * _ROW_BYTES // 8 - 1
        return self._table[end - 1 : end]

    def read(self, slot: int) -> Counts:
        start = slot * _ROW_BYTES // 8
        return Counts(*self._table[start : start + len(Counts._fields)])
