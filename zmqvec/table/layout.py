"""Which columns a table has. Both ends agree on it by name; section 7.15 of the protocol gives its form.

A leaf is named by its path, so the order of a Dict's keys does not matter. Every column is little-endian.
Whatever a layout has no column for travels beside the table, as a batch's extras.
"""

from __future__ import annotations

import enum
import functools
import math
import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgpack
import numpy as np

from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.arrays import CODES, checked_shape, named_dtype
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.limits import MIB, Limits
from zmqvec.protocol.messages import field, list_field
from zmqvec.table.infos import PYTHON_NUMBERS
from zmqvec.table.leaves import FlatSpace, Leaf

MAX_ACTION_FORMS = 8
_MAX_LEAVES, _MAX_LARGE_LEAVES = 256, 64
_MAX_SCHEMAS, _MAX_SCHEMA_KEYS, _MAX_KEY_CHARS = 16, 64, 256
_MAX_INFO_ROW_BYTES = 1 << 16  # Of all schemas together.
_MAX_ROW_BYTES = 1 << 32
LARGE_BYTES = 1 << 15  # A column of this size costs more to copy than to lend.
_LIMITS = Limits(max_message_bytes=MIB, max_frames=0)
_PYTHON_KINDS = {dtype: kind for kind, dtype in PYTHON_NUMBERS.items()}

ActionForm = tuple[Leaf, ...]  # The dtype and shape that a caller gave each leaf of its actions.


class Info(NamedTuple):
    """An info that has a column."""

    key: str
    kind: type  # Python's int, float or bool, a type of NumPy scalar, or ndarray.
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Schema = tuple[Info, ...]  # All keys of one env's info, in order.


@dataclass(frozen=True)
class Layout:
    """The columns of a step's results, and the forms that its actions may have.

    Attributes:
        small: The leaves of the observation that are copied out of the table.
        large: Those that lie in buffers, which are lent to the caller or to ZeroMQ without a copy.
        schemas: The kinds of info that have columns. Each row names the one that it uses.
        digests: Each row has the digest of its episode, for replay.
    """

    small: tuple[Leaf, ...] = ()
    large: tuple[Leaf, ...] = ()
    reward_shape: tuple[int, ...] = ()
    digests: bool = False
    schemas: tuple[Schema, ...] = ()
    actions: tuple[ActionForm, ...] = ()

    def sized_for(self, rows: int) -> Layout:
        """Return this layout with its leaves sorted into small and large for a table of that many rows."""
        leaves = (*self.small, *self.large)
        large = [leaf for leaf in leaves if leaf.row_bytes * rows >= LARGE_BYTES][:_MAX_LARGE_LEAVES]
        return replace(self, small=tuple(leaf for leaf in leaves if leaf not in large), large=tuple(large))

    def extended(self, wish: Layout) -> Layout:
        """Return this layout with as much of the schemas and the reward shape of `wish` as it can take."""
        schemas = self.schemas
        for schema in wish.schemas:
            size = sum(info.row_bytes for each in (*schemas, schema) for info in each)
            if schema not in schemas and len(schemas) < _MAX_SCHEMAS and size <= _MAX_INFO_ROW_BYTES:
                schemas += (schema,)
        fits = not self.reward_shape and 8 * math.prod(wish.reward_shape) <= _MAX_INFO_ROW_BYTES
        return replace(self, schemas=schemas, reward_shape=wish.reward_shape if fits else self.reward_shape)

    @functools.cached_property
    def columns(self) -> list[Any]:
        """The dtype and row shape of the columns that every step has, in their order on the wire."""
        flag, digests = (np.dtype(bool), ()), [(np.dtype("<u8"), ())] * self.digests
        outcome = [(np.dtype(np.uint8), ()), (np.dtype("<f8"), self.reward_shape), flag, flag, *digests]
        return [*outcome, *((leaf.dtype, leaf.shape) for leaf in self.small)]

    @functools.cached_property
    def row_bytes(self) -> int:
        """The most that one row of results can take."""
        others: list[Any] = [*self.large, *(info for schema in self.schemas for info in schema)]
        fixed = sum(math.prod(shape) * dtype.itemsize for dtype, shape in self.columns)
        return fixed + sum(each.row_bytes for each in others)

    @functools.cached_property
    def packed(self) -> bytes:
        """This layout as msgpack, without what is empty."""
        fields = {
            "small": _described(self.small),
            "large": _described(self.large),
            "reward_shape": self.reward_shape,
            "digests": self.digests,
            "schemas": [
                [[info.key, info.dtype.name, info.shape, _kind_name(info.kind)] for info in schema]
                for schema in self.schemas
            ],
            "actions": [*map(_described, self.actions)],
        }
        return msgpack.packb({name: value for name, value in fields.items() if value})


def read_layout(packed: bytes) -> Layout:
    """Check a peer's `Layout.packed`. Raises ProtocolError."""
    fields = Decoder(_LIMITS, opaque=True).decode([packed])
    schemas = [tuple(map(_read_info, each)) for each in list_field(fields, "schemas", None, [list], [])]
    layout = Layout(
        small=_read_leaves(field(fields, "small", list, [])),
        large=_read_leaves(field(fields, "large", list, [])),
        reward_shape=checked_shape(field(fields, "reward_shape", list, [])),
        digests=field(fields, "digests", bool, False),
        schemas=tuple(schemas),
        actions=tuple(map(_read_leaves, list_field(fields, "actions", None, [list], []))),
    )
    if (
        len(schemas) > _MAX_SCHEMAS
        or not all(0 < len(schema) <= _MAX_SCHEMA_KEYS for schema in schemas)
        or len(layout.actions) > MAX_ACTION_FORMS
        or layout.row_bytes > _MAX_ROW_BYTES
    ):
        raise ProtocolError("a layout has too many columns, or columns that are too wide")
    return layout


def table_leaves(space: FlatSpace) -> dict[int, Leaf]:
    """Return the leaves that can have a column, by their number in `space`, with a layout's paths."""
    named = {
        number: leaf._replace(path=path)
        for number, leaf in enumerate(space.leaves[:_MAX_LEAVES])
        if leaf.dtype is not None and leaf.dtype in CODES and None not in (path := (*map(_plain, leaf.path),))
    }
    uses = Counter(leaf.path for leaf in named.values())  # Members of two enums can have one value.
    return {number: leaf for number, leaf in named.items() if uses[leaf.path] == 1}


def find_leaves(space: FlatSpace, leaves: Sequence[Leaf]) -> list[int]:
    """Return the number in `space` of each of a layout's leaves. Raises ProtocolError if it lacks one."""
    known = {leaf: number for number, leaf in table_leaves(space).items()}
    for leaf in leaves:
        if leaf not in known:
            shown = printable(f"{leaf.name}, {leaf.dtype} {leaf.shape}", 200)
            raise ProtocolError(f"a layout has a column that the observation space lacks: {shown}")
    return [known[leaf] for leaf in leaves]


def schema_of(info: Any) -> Schema | None:
    """Return the schema of one env's info, or None unless it holds only numbers and arrays of numbers."""
    if type(info) is not dict or not 0 < len(info) <= _MAX_SCHEMA_KEYS:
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
    return tuple(schema)


def _is_key(key: object) -> bool:
    return type(key) is str and key.isprintable() and len(key) <= _MAX_KEY_CHARS and key != "final_obs"


def _plain(key: Any) -> str | int | None:
    """Return a Dict's key as it arrives from a shared worker, if that is a short string or an integer."""
    key = key.value if isinstance(key, enum.Enum) else key
    if isinstance(key, str):
        return str(key) if key.isprintable() and len(key) <= _MAX_KEY_CHARS else None
    return int(key) if isinstance(key, numbers.Integral) and abs(int(key)) < 1 << 63 else None


def _kind_name(kind: type) -> str:
    return "plain" if kind in PYTHON_NUMBERS else "typed"


def _described(leaves: Sequence[Leaf]) -> list[Any]:
    return [[leaf.path, np.dtype(leaf.dtype).name, leaf.shape] for leaf in leaves]


def _read_leaves(described: list[Any]) -> tuple[Leaf, ...]:
    leaves = []
    for each in described:
        if type(each) is not list or len(each) != 3 or type(each[0]) is not list:
            raise ProtocolError("a layout's leaf must be a list of a path, a dtype and a shape")
        if not all(type(key) in (str, int) and _plain(key) is not None for key in each[0]):
            raise ProtocolError("a path in a layout must hold short strings and integers")
        leaves.append(Leaf(tuple(each[0]), named_dtype(each[1]), checked_shape(each[2])))
    if len(leaves) > _MAX_LEAVES or any(leaf.row_bytes > _MAX_ROW_BYTES for leaf in leaves):
        raise ProtocolError(f"a layout has over {_MAX_LEAVES} leaves, or one that is too wide")
    return tuple(leaves)


def _read_info(described: Any) -> Info:
    if type(described) is not list or len(described) != 4 or not _is_key(described[0]):
        raise ProtocolError("an info in a schema must be a list of a short key, a dtype, a shape and a kind")
    key, dtype, shape = described[0], named_dtype(described[1]), checked_shape(described[2])
    if described[3] == "typed":
        return Info(key, np.ndarray if shape else dtype.type, dtype, shape)
    if described[3] != "plain" or shape or dtype not in _PYTHON_KINDS:
        raise ProtocolError("an info's kind must be typed, or else plain for one int64, float64 or bool")
    return Info(key, _PYTHON_KINDS[dtype], dtype, shape)
