"""Where the loop over a batch's envs stores each value. Its two versions read these tuples by position."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from zmqvec.protocol.leaves import Column


class Place(NamedTuple):
    """A column that has a row for each env."""

    key: Any  # For a leaf of the observation, its path as a tuple. For an info, its key.
    kind: type | None  # The exact type that an info's value must have; None for observations and rewards.
    dtype: np.dtype | None  # None for a list, into which the loop stores only strings.
    shape: tuple[int, ...]  # Of one row.
    column: Any
    memory: memoryview  # Bytes that start with the first row.
    stride: int  # From one row to the next.
    size: int  # The bytes of one row.

    @classmethod
    def of(cls, column: Column, key: Any = None, kind: type | None = None) -> Place:
        """Describe a writable column whose rows lie end to end, or are a field of some Records."""
        if type(column) is list:
            return cls(key, kind, None, (), column, memoryview(b""), 0, 0)
        if column.flags.c_contiguous:
            memory = column.reshape(-1).view(np.uint8).data
        else:
            whole: Any = column.base
            start = column.ctypes.data - np.frombuffer(whole, np.uint8).ctypes.data
            memory = memoryview(whole).cast("B")[start:]
        return cls(
            key, kind, column.dtype, column.shape[1:], column, memory, column.strides[0], column[:1].nbytes
        )


class Places(NamedTuple):
    """All that the loop writes itself."""

    obs: tuple[Place, ...]  # One for each leaf.
    rewards: Place | None  # Of float64, with one number a row; None if rewards are not known to be numbers.
    schemas: tuple[tuple[Place, ...], ...] | None  # The infos that have columns; None to drop all infos.
    schema_numbers: memoryview  # A byte for each row: which of `schemas` holds its info, counted from 1.
    odd_infos: dict[int, dict[Any, Any]]  # By row, the infos that fit no schema.
    # Each row's terminated and truncated, if the loop itself is to end episodes and reset their envs.
    flags: tuple[memoryview, memoryview] | None = None
