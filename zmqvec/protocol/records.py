"""Records: the fixed-size results of one env's step, which runners write and the client reads as columns.

    schema (u8) | terminated | truncated | padding | reward (f64) | digest (u64) | small leaves | info

Each field starts at a multiple of 8 bytes. A *schema* lists an info's keys and types. A record names the one
that its info has, counted from 1, so all schemas share the same bytes. An info with no schema is in the tail.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol.arrays import CODES, checked_shape, named_dtype
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.extensions import FRAME_MIN_BYTES
from zmqvec.protocol.infos import PYTHON_NUMBERS, Columns, InfoParts, PythonNumbers
from zmqvec.protocol.leaves import FlatSpace, Leaf
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.protocol.messages import field

LARGE_BYTES = FRAME_MIN_BYTES  # Only the block's columns are lent, and compressed.
MOST_LARGE_LEAVES = 32
_MOST_SCHEMAS, _MOST_KEYS, _MOST_KEY_CHARS = 16, 64, 256
_MOST_INFO_BYTES = 1 << 12  # Every record pays for the widest schema, whether or not it has an info.
_LIMITS = Limits(max_message_bytes=MIB, max_frames=0)
_PYTHON_KINDS = {dtype: kind for kind, dtype in PYTHON_NUMBERS.items()}
_FLAGS_BYTES = 8


class Info(NamedTuple):
    """One entry of a schema."""

    key: str
    kind: type  # Python's int, float or bool, a type of NumPy scalar, or ndarray.
    dtype: np.dtype
    shape: tuple[int, ...]


Schema = tuple[Info, ...]  # All keys of one env's info, in order.


class Format(NamedTuple):
    """What a runner chooses about its records."""

    reward_shape: tuple[int, ...] = ()
    schemas: tuple[Schema, ...] = ()


class Records:
    """Memory for `count` records, and a view of each field as a column.

    Attributes:
        obs: A column for each of `leaves`.
        infos: The columns of each schema.
    """

    def __init__(self, format: Format, leaves: Sequence[Leaf], count: int, *, digests: bool) -> None:
        self.format, self.size = format, record_bytes(format, leaves, digests=digests)
        self.memory = bytearray(self.size * count)
        self.schema_numbers = self._column(0, np.uint8, ())
        self.terminations, self.truncations = self._column(1, bool, ()), self._column(2, bool, ())
        forms = _fixed_forms(format, leaves, digests)
        self.rewards, *self.obs = self._columns(_FLAGS_BYTES, forms)
        self.digests = self.obs.pop(0) if digests else None
        start = _FLAGS_BYTES + _width(forms)
        self.infos = [self._columns(start, [info[2:] for info in schema]) for schema in format.schemas]

    def _column(self, start: int, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        strides, step = [], np.dtype(dtype).itemsize
        for size in reversed(shape):
            strides.append(step)
            step *= size
        count = len(self.memory) // self.size
        return np.ndarray(
            (count, *shape), dtype, self.memory, start * bool(count), (self.size, *strides[::-1])
        )

    def _columns(self, start: int, forms: Sequence[Any]) -> list[np.ndarray]:
        columns = []
        for form in forms:
            columns.append(self._column(start, *form))
            start += _width([form])
        return columns

    def check_schema_numbers(self) -> None:
        """Raise the ProtocolError now that `read_infos` would."""
        if self.infos and self.schema_numbers.max() > len(self.infos):
            self.read_infos(slice(None))

    def read_infos(self, rows: slice) -> InfoParts:
        """Return copies of the infos in some records. Raises ProtocolError."""
        numbers = self.schema_numbers[rows]
        data = numbers.tobytes()
        parts: InfoParts = []
        for number in dict.fromkeys(data.replace(b"\0", b"")):
            if number > len(self.infos):
                raise ProtocolError(f"a record names schema {number}, but its format has {len(self.infos)}")
            own = None if data.count(number) == len(data) else (numbers == number).nonzero()[0]
            columns: Columns = {}
            for info, column in zip(self.format.schemas[number - 1], self.infos[number - 1], strict=True):
                array = column[rows].copy() if own is None else column[rows][own]
                if info.kind in PYTHON_NUMBERS:
                    columns[info.key] = PythonNumbers(array)
                else:  # Gymnasium batches NumPy's bools as objects.
                    columns[info.key] = {"values": list(array)} if info.kind is np.bool_ else array
            parts.append((columns, range(len(data)) if own is None else own.tolist()))
        return parts


def _fixed_forms(format: Format, leaves: Sequence[Leaf], digests: bool) -> list[Any]:
    numbers = [(np.dtype("<f8"), format.reward_shape), *[(np.dtype("<u8"), ())] * digests]
    return [*numbers, *((leaf.dtype, leaf.shape) for leaf in leaves)]


def _width(forms: Sequence[Any]) -> int:
    return sum(-(-math.prod(shape) * dtype.itemsize // 8) * 8 for dtype, shape in forms)


def record_bytes(format: Format, leaves: Sequence[Leaf], *, digests: bool) -> int:
    widest = max((_width([info[2:] for info in schema]) for schema in format.schemas), default=0)
    return _FLAGS_BYTES + _width(_fixed_forms(format, leaves, digests)) + widest


def large_leaves(space: FlatSpace, rows: int) -> tuple[int, ...]:
    """Return the numbers of the leaves that belong in the block of a reply with that many rows."""
    large = [
        n
        for n, leaf in enumerate(space.leaves)
        if leaf.dtype in CODES and leaf.row_bytes * rows >= LARGE_BYTES
    ]
    return tuple(large[:MOST_LARGE_LEAVES])


def sort_leaves(space: FlatSpace, large: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the numbers of the leaves that are in records, and of those that are values in the tail."""
    others = [number for number in range(len(space.leaves)) if number not in large]
    small = [number for number in others if space.leaves[number].dtype in CODES]
    return small, [number for number in others if number not in small]


def schema_of(info: Any) -> Schema | None:
    """Return the schema of one env's info, or None unless it holds only numbers and small arrays of them."""
    if type(info) is not dict or not 0 < len(info) <= _MOST_KEYS:
        return None
    schema = []
    for key, value in info.items():
        kind = type(value)
        if kind in PYTHON_NUMBERS:
            dtype, shape = PYTHON_NUMBERS[kind], ()
        elif isinstance(value, np.generic | np.ndarray) and value.dtype in CODES:
            dtype, shape = named_dtype(value.dtype.name), value.shape
            if kind is not (np.ndarray if shape else dtype.type):
                return None
        else:
            return None
        if not _is_key(key):
            return None
        schema.append(Info(key, kind, dtype, shape))
    return tuple(schema) if _width([info[2:] for info in schema]) <= _MOST_INFO_BYTES else None


def extended(schemas: tuple[Schema, ...], more: Sequence[Schema]) -> tuple[Schema, ...]:
    """Return `schemas` and as many of `more` as a format has room for."""
    return tuple(dict.fromkeys([*schemas, *more]))[:_MOST_SCHEMAS]


def _is_key(key: object) -> bool:
    return type(key) is str and key.isprintable() and len(key) <= _MOST_KEY_CHARS and key != "final_obs"


def pack_schemas(schemas: Sequence[Schema]) -> bytes:
    return msgpack.packb(
        [[[i.key, i.dtype.name, i.shape, i.kind in PYTHON_NUMBERS] for i in schema] for schema in schemas]
    )


@functools.lru_cache(maxsize=64)
def pack_format(format: Format) -> bytes:
    return msgpack.packb({"reward_shape": format.reward_shape, "schemas": pack_schemas(format.schemas)})


@functools.lru_cache(maxsize=64)
def read_format(packed: bytes) -> Format:
    """Check what a peer's `pack_format` gave. Raises ProtocolError."""
    fields = Decoder(_LIMITS, opaque=True).decode([packed])
    return Format(checked_shape(fields.get("reward_shape")), read_schemas(field(fields, "schemas", bytes)))


@functools.lru_cache(maxsize=64)
def read_schemas(packed: bytes) -> tuple[Schema, ...]:
    """Check what a peer's `pack_schemas` gave. Raises ProtocolError."""
    described = Decoder(_LIMITS, opaque=True).decode([b"\x81\xa0" + packed])[""]
    if type(described) is not list or len(described) > _MOST_SCHEMAS or {*map(type, described)} - {list}:
        raise ProtocolError(f"schemas must be a list of up to {_MOST_SCHEMAS} lists")
    schemas = tuple(tuple(map(_read_info, each)) for each in described)
    for schema in schemas:
        if not 0 < len(schema) <= _MOST_KEYS or _width([info[2:] for info in schema]) > _MOST_INFO_BYTES:
            raise ProtocolError(f"a schema has 1 to {_MOST_KEYS} keys, and {_MOST_INFO_BYTES} bytes at most")
    return schemas


def _read_info(described: Any) -> Info:
    if type(described) is not list or len(described) != 4 or not _is_key(described[0]):
        raise ProtocolError("an info in a schema must be a list of a short key, a dtype, a shape and a flag")
    key, dtype, shape = described[0], named_dtype(described[1]), checked_shape(described[2])
    if described[3] is not True:
        return Info(key, np.ndarray if shape else dtype.type, dtype, shape)
    if shape or dtype not in _PYTHON_KINDS:
        raise ProtocolError("an info that is one of Python's numbers must be one int64, float64 or bool")
    return Info(key, _PYTHON_KINDS[dtype], dtype, shape)
