"""A space as a flat list of leaves, and its values as one column per leaf (section 3.2 of the protocol)."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from zmqvec.errors import ProtocolError

Column = Any  # An array with a row per env, or a list with a value per env.

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """A space that has no parts. `dtype` is little-endian, or None if its values are not arrays."""

    path: tuple[Any, ...]
    dtype: np.dtype | None
    shape: tuple[int, ...]
    row_bytes: int

    @property
    def name(self) -> str:
        return "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value

    def empty(self, rows: int) -> Column:
        return [None] * rows if self.dtype is None else np.zeros((rows, *self.shape), self.dtype)

    def view(self, memory: np.ndarray, start: int, rows: int) -> np.ndarray:
        """Return a column that lies in the bytes `memory`, from `start`."""
        return np.ndarray((rows, *self.shape), self.dtype, memory, start)

    def write(self, column: Column, row: int, value: Any) -> None:
        """Store one env's value, with the casting and the shape check of `numpy.stack`."""
        if self.dtype is not None:
            value = np.asarray(value)
            if value.shape != self.shape:
                raise ValueError(
                    f"observation{self.name} has shape {value.shape}; its space has {self.shape}"
                )
            if value.dtype != self.dtype and not np.can_cast(value.dtype, self.dtype, "same_kind"):
                raise TypeError(f"observation{self.name} has dtype {value.dtype}; its space has {self.dtype}")
        column[row] = value


class FlatSpace:
    """Converts between a space's nested values and the flat list of its leaves' columns.

    Leaves are sorted by their keys, so two ends agree on their numbers whatever order their Dicts have.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        leaves = [*_leaves(space, ())]
        order = sorted(range(len(leaves)), key=lambda number: [*map(_plain, leaves[number].path)])
        self.leaves = [leaves[number] for number in order]
        self._in_space_order = sorted(range(len(self.leaves)), key=order.__getitem__)
        self.flat = not isinstance(space, spaces.Dict | spaces.Tuple)
        # The dtype of each leaf whose space is big-endian, by its number.
        self._swapped = {
            number: dtype
            for number, leaf in enumerate(self.leaves)
            if leaf.dtype is not None and (dtype := leaf.pick(space).dtype) != leaf.dtype
        }
        self.is_one_array = self.flat and self.leaves[0].dtype is not None and not self._swapped

    def has_leaves_of(self, other: FlatSpace) -> bool:
        """Tell whether both have the same columns."""
        return self.leaves == other.leaves

    def empty(self, rows: int) -> list[Column]:
        return [leaf.empty(rows) for leaf in self.leaves]

    def nest(self, columns: Sequence[Any]) -> Any:
        """Put one item per leaf into the space's shape."""
        return (
            columns[0]
            if self.flat
            else _nest(self.space, map(columns.__getitem__, self._in_space_order), tuple)
        )

    def as_field(self, columns: Sequence[Any]) -> Any:
        """As `nest`, for a message, which has a list for each Tuple."""
        return (
            columns[0]
            if self.flat
            else _nest(self.space, map(columns.__getitem__, self._in_space_order), list)
        )

    def batched(self, columns: Sequence[Column]) -> Any:
        """Return the columns as Gymnasium's vector envs do."""
        if self._swapped:
            columns = [*columns]
            for number, dtype in self._swapped.items():
                columns[number] = columns[number].astype(dtype)
        if self.flat and type(columns[0]) is not list:
            return columns[0]
        return self.nest([tuple(column) if type(column) is list else column for column in columns])

    def values(self, columns: Sequence[Column], rows: int) -> Any:
        """Return an iterable of each env's own value."""
        if self.flat:
            return columns[0]
        return [self.nest([column[row] for column in columns]) for row in range(rows)]

    def read(self, nested: Any, rows: int, what: str, *, exact: bool) -> list[Column]:
        """Check a peer's columns, in the space's shape. Unless `exact`, only their lengths count."""
        if self.flat and not exact and type(nested) is np.ndarray and nested.shape[:1] == (rows,):
            return [nested]
        try:
            columns = [nested] if self.flat else [leaf.pick(nested) for leaf in self.leaves]
        except (LookupError, TypeError) as error:
            raise ProtocolError(f"`{what}` does not have the parts of its space: {self.space}") from error
        for leaf, column in zip(self.leaves, columns, strict=True):
            is_array = type(column) is np.ndarray and column.ndim > 0
            if not is_array and type(column) is not list:
                raise ProtocolError(f"`{what}{leaf.name}` must be an array or a list, with one row per env")
            if len(column) != rows:
                raise ProtocolError(f"`{what}{leaf.name}` must have {rows} rows, got {len(column)}")
            if not exact:
                continue
            if leaf.dtype is None:
                if is_array:
                    raise ProtocolError(f"`{what}{leaf.name}` must be a list, got an array")
            elif not is_array or column.dtype != leaf.dtype or column.shape[1:] != leaf.shape:
                got = f"{column.dtype} {column.shape}" if is_array else "a list"
                raise ProtocolError(
                    f"`{what}{leaf.name}` must be {leaf.dtype} {(rows, *leaf.shape)}, got {got}"
                )
        return columns


def take(column: Column, rows: Any) -> Column:
    """Return the given rows, a slice or some indices, of a column."""
    return [column[row] for row in rows] if type(column) is list and type(rows) is not slice else column[rows]


def _leaves(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _leaves(part, (*path, key))
    elif isinstance(space, _ARRAY_SPACES):
        dtype, shape = _little_endian(np.dtype(space.dtype)), tuple(space.shape or ())
        yield Leaf(path, dtype, shape, math.prod(shape) * dtype.itemsize)
    else:
        yield Leaf(path, None, (), 0)


def _plain(key: Any) -> tuple[int, str]:
    """Return what a key is sorted by, which is the same after it has travelled."""
    key = key.value if isinstance(key, enum.Enum) else key
    if isinstance(key, numbers.Integral):
        return int(key), ""
    return 0, str(key) if isinstance(key, str | bytes | float | tuple) else ""


def _little_endian(dtype: np.dtype) -> np.dtype:
    return np.dtype(dtype.type) if dtype.byteorder == ">" else dtype


def _nest(space: spaces.Space, items: Iterator[Any], sequence: type) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(part, items, sequence) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return sequence([_nest(part, items, sequence) for part in space.spaces])
    return next(items)
