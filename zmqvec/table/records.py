"""A step's rows as packed records (section 7.14 of the protocol).

Each small array costs more to unpack and merge than a cheap env costs to step. Records of several batches are
joined as bytes, and only then taken apart, once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.table.infos import PYTHON_NUMBERS, Columns
from zmqvec.table.leaves import Column, FlatSpace
from zmqvec.table.steps import Steps

OUTCOME_BYTES = 10  # A reward and two flags.

_MAX_INFOS = 64
_MAX_RECORDS = 64  # Remembered for one layout.
_MAX_SCRATCH_SIZES, _MAX_SCRATCH_BYTES = 8, 1 << 16
_MAX_KEY_CHARS = 256
_MAX_ROW_BYTES = 1 << 30
_PYTHON_TYPES = {kind.__name__: dtype for kind, dtype in PYTHON_NUMBERS.items()}
_NUMPY_TYPES = {
    name: np.dtype(name)
    for kind, sizes in {"int": (8, 16, 32, 64), "uint": (8, 16, 32, 64), "float": (16, 32, 64)}.items()
    for name in (f"{kind}{bits}" for bits in sizes)
}
_TYPES = _PYTHON_TYPES | _NUMPY_TYPES
_NAMES = {kind: kind.__name__ for kind in PYTHON_NUMBERS} | {
    dtype.type: name for name, dtype in _NUMPY_TYPES.items()
}
_flat = itertools.chain.from_iterable

InfoTypes = tuple[tuple[str, str], ...]  # Each info's key, and the name of its type.
Infos = Sequence[dict[Any, Any]] | Columns  # A dict for each row, or columns.
Rows = Callable[[], dict[int, np.ndarray]]  # Returns a batch's rows of a slot, by the number of their leaf.
_Views = tuple[list[np.ndarray], np.ndarray]


class Record:
    """The parts of one row. `record_of` makes it, so that equal records are the same object."""

    def __init__(self, layout: FlatSpace, obs: bool, infos: InfoTypes, digests: bool) -> None:
        self.layout, self.obs, self.infos, self.digests = layout, obs, infos, digests
        parts: list[Any] = [(leaf.dtype, leaf.shape) for leaf in layout.leaves] if obs else []
        self._outcome = len(parts)
        parts += ["<f8", "?", "?", *(_TYPES[name] for _, name in infos), *["<u4"] * digests]
        self._names = [f"f{number}" for number in range(len(parts))]
        self.dtype = np.dtype(list(zip(self._names, parts, strict=True)))
        self._flags_at = self.dtype.fields[self._names[self._outcome + 1]][1]  # type: ignore[index]
        self._info_names = [(key, f"_{key}") for key, _ in infos]
        self._scratch: dict[int, tuple[memoryview, _Views]] = {}  # By the number of bytes.
        # What a reply says of its records. A nil observation is one in the client's slot.
        self.fields: dict[str, Any] = {} if obs else {"obs": layout.as_field([None] * len(layout.leaves))}
        if infos:
            self.fields["record_infos"] = dict(infos)
        if digests:
            self.fields["record_digests"] = True
        # Forms write those with plain msgpack, and a Dict's keys may be any objects.
        self.has_form = _has_plain_keys(self.fields.get("obs"))

    def columns(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[name] for name in self._names]

    def unpack(self, data: bytes, obs: list[Column] | None) -> Steps:
        """Return read-only views of the data. `obs` stands in if the records have none."""
        columns, at = self.columns(np.frombuffer(data, self.dtype)), self._outcome
        infos = {
            key: {"values": column.tolist()} if name in _PYTHON_TYPES else column
            for (key, name), column in zip(self.infos, columns[at + 3 :], strict=False)
        }
        digests = columns[-1] if self.digests else None
        return Steps(obs or columns[:at], columns[at], columns[at + 1], columns[at + 2], infos, digests)

    def any_ended(self, data: bytes) -> bool:
        at, size = self._flags_at, self.dtype.itemsize
        return bool((data[at::size] + data[at + 1 :: size]).strip(b"\0"))

    def batched(self, data: bytes, obs: list[Column] | None) -> tuple[Any, ...]:
        """Return what a vector env's `step` does."""
        views, everywhere = self._views(data)
        columns, at, infos = [*map(np.ndarray.copy, views)], self._outcome, {}
        if self.infos:
            for (key, mask), column in zip(self._info_names, columns[at + 3 :], strict=False):
                infos[key], infos[mask] = column, everywhere.copy()
        return self.layout.batched(obs or columns[:at]), columns[at], columns[at + 1], columns[at + 2], infos

    def _views(self, data: bytes) -> _Views:
        """Return the columns and a mask of all rows, which last until the next call.

        Copying a few records under views that exist is faster than making views of them.
        """
        if (scratch := self._scratch.get(len(data))) is None:
            keep = len(data) <= _MAX_SCRATCH_BYTES and len(self._scratch) < _MAX_SCRATCH_SIZES
            memory = memoryview(bytearray(data) if keep else data)
            rows = np.frombuffer(memory, self.dtype)
            views = self.columns(rows), np.ones(len(rows), bool)
            if keep:
                self._scratch[len(data)] = memory, views
            return views
        scratch[0][:] = data
        return scratch[1]


def _has_plain_keys(nested: Any) -> bool:
    if type(nested) is not dict:
        return all(map(_has_plain_keys, nested or ()))
    return all(
        (key.isprintable() if type(key) is str else type(key) is int and key.bit_length() < 64)
        and _has_plain_keys(part)
        for key, part in nested.items()
    )


def record_of(layout: FlatSpace, obs: bool, infos: InfoTypes, digests: bool) -> Record:
    known, key = layout.records, (obs, infos, digests)
    if key not in known:
        if len(known) >= _MAX_RECORDS:
            known.clear()
        known[key] = Record(layout, *key)
    return known[key]


def obs_bytes(layout: FlatSpace) -> int | None:
    """Return the size of one observation in a record, or None if it cannot be in one."""
    sizes = [leaf.row_bytes for leaf in layout.leaves]
    return sum(sizes) if sizes and all(sizes) and sum(sizes) < _MAX_ROW_BYTES else None


class Packer:
    """Packs the steps of one batch. `obs` says that their observations go into the records."""

    def __init__(self, layout: FlatSpace, *, obs: bool) -> None:
        self._layout, self.obs = layout, obs
        self.rows = 0  # Of the latest steps.
        self._like: object = None  # What the record and its memory were made for.

    def blank(self, obs: list[Column] | None) -> Steps:
        """Return as many `rows` as last time, which `pack` need not copy. They last until the next call."""
        self._memory[:] = self._zeros
        steps = self._in_place
        steps.infos = {}
        if obs is not None:
            steps.obs = obs
        return steps

    def pack(self, steps: Steps, infos: Infos = ()) -> tuple[Record, bytes] | None:
        """Returns None unless every row has the same `infos`, and all are numbers."""
        rows, keys, kinds = len(steps.rewards), [], []
        extras: list[Any] = []
        if isinstance(infos, dict):
            keys, extras = [*infos] * rows, [*infos.values()]
            kinds = [
                each.dtype.type if type(each) is np.ndarray and each.ndim == 1 else None for each in extras
            ] * rows
        elif any(infos):
            values, width = [*_flat(map(dict.values, infos))], len(infos[0])
            keys, kinds = [*_flat(infos)], [*map(type, values)]
            extras = [values[at::width] for at in range(width)]
        like = rows, steps.digests is not None, keys, kinds
        if like != self._like and not self._prepare(*like, len(extras)):
            return None
        if steps.digests is not None:
            extras.append(steps.digests)
        views = self._extra_views
        if steps is not self._in_place:
            outcome = [steps.rewards, steps.terminations, steps.truncations]
            views, extras = self._views, [*(steps.obs if self.obs else ()), *outcome, *extras]
        if extras:
            try:
                for view, column in zip(views, extras, strict=True):
                    view[...] = column
            except OverflowError:  # A Python integer of over 64 bits.
                return None
        return self._record, bytes(self._memory)

    def _prepare(self, rows: int, digests: bool, keys: list[Any], kinds: list[Any], width: int) -> bool:
        """`keys` and `kinds` are those of all rows' infos, end to end, and the first row has `width`."""
        if width > _MAX_INFOS or (keys, kinds) != (keys[:width] * rows, kinds[:width] * rows):
            return False
        types = tuple((key, _NAMES.get(kind, "")) for key, kind in zip(keys[:width], kinds, strict=False))
        if not all(name and _fits(key) for key, name in types):
            return False
        self._like, self.rows = (rows, digests, keys, kinds), rows
        self._record = record_of(self._layout, self.obs, types, digests)
        self._zeros = bytes(rows * self._record.dtype.itemsize)
        self._memory = bytearray(self._zeros)
        self._views = views = self._record.columns(np.frombuffer(self._memory, self._record.dtype))
        at = len(self._layout.leaves) if self.obs else 0
        self._in_place = Steps(views[:at], views[at], views[at + 1], views[at + 2], {})
        self._extra_views = views[at + 3 :]
        return True


def _fits(key: object) -> bool:
    return type(key) is str and key.isascii() and len(key) <= _MAX_KEY_CHARS and key != "final_obs"


class Packed(Steps):
    """Steps that are taken apart only if someone asks for a column."""

    __slots__ = ("_rows", "data", "record")

    def __init__(self, record: Record, data: bytes, rows: Rows | None) -> None:
        """`rows` has the observations, if the records have none."""
        self.record, self.data, self._rows = record, data, rows

    @classmethod
    def beside(cls, record: Record, data: bytes, obs: list[Column]) -> Packed:
        """Return steps whose observations are at hand, so that using or moving them unpacks nothing."""
        packed = cls(record, data, lambda: dict(enumerate(obs)))
        packed.obs = obs
        return packed

    def __getattr__(self, name: str) -> Any:
        if name not in Steps.__slots__:
            raise AttributeError(name)
        steps = self.record.unpack(self.data, [*self._rows().values()] if self._rows else None)
        for part in Steps.__slots__:
            setattr(self, part, getattr(steps, part))
        return getattr(steps, name)

    def any_ended(self) -> bool:
        return self.record.any_ended(self.data)


def read(fields: dict[str, Any], layout: FlatSpace, rows: int, placed: dict[int, np.ndarray] | None) -> Steps:
    """As `Steps.read`, for a reply that has `records`."""
    obs = None
    if "obs" in fields or not obs_bytes(layout):
        obs = layout.read(fields.get("obs"), rows, "obs", exact=True, placed=placed)
    infos, data = fields.get("record_infos"), fields["records"]
    if infos is None:
        infos = {}
    elif type(infos) is not dict or len(infos) > _MAX_INFOS or fields.get("infos") is not None:
        raise ProtocolError(f"`record_infos` must be a map of up to {_MAX_INFOS} keys, in place of `infos`")
    if not all(_fits(key) and type(name) is str and name in _TYPES for key, name in infos.items()):
        raise ProtocolError(f"`record_infos` must map short ASCII keys to one of {', '.join(_TYPES)}")
    record = record_of(layout, obs is None, tuple(infos.items()), fields.get("record_digests") is True)
    if type(data) is not bytes or len(data) != rows * record.dtype.itemsize:
        raise ProtocolError(f"`records` must be binary, with {rows} rows of {record.dtype.itemsize} bytes")
    if fields.get("infos") is None and fields.get("digests") is None:
        return Packed(record, data, None) if obs is None else Packed.beside(record, data, obs)
    steps = record.unpack(data, obs)
    steps.read_extras(fields)
    return steps


def merge(parts: Sequence[Any], placed: dict[int, np.ndarray] | None) -> tuple[Any, ...] | None:
    """As `steps.merge`, for parts in order and a dict of infos; None unless all are packed alike."""
    record = parts[0].record if type(parts[0]) is Packed else None
    alike = [part.data for part in parts if type(part) is Packed and part.record is record]
    if record is None or len(alike) < len(parts):
        return None
    if record.obs:
        return record.batched(b"".join(alike), None)
    if placed and len(placed) == len(record.layout.leaves):
        return record.batched(b"".join(alike), list(placed.values()))
    return None
