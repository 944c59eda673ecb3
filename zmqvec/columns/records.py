"""A step's rows as packed records (section 7.14 of the protocol).

Each small array costs more to unpack and merge than a cheap env costs to step. Records of several batches are
joined as bytes, and only then taken apart, once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.columns import infos as info_forms
from zmqvec.columns.layout import Column, Layout
from zmqvec.columns.steps import Steps
from zmqvec.errors import ProtocolError

OUTCOME_BYTES = 10  # A reward and two flags.

_MAX_INFOS = 64
_MAX_KEY_CHARS = 256
_MAX_ROW_BYTES = 1 << 30
_PYTHON_TYPES = {"int": np.dtype("<i8"), "float": np.dtype("<f8"), "bool": np.dtype(bool)}
_NUMPY_TYPES = {
    name: np.dtype(name)
    for kind, sizes in {"int": (8, 16, 32, 64), "uint": (8, 16, 32, 64), "float": (16, 32, 64)}.items()
    for name in (f"{kind}{bits}" for bits in sizes)
}
_TYPES = _PYTHON_TYPES | _NUMPY_TYPES
_PYTHON_NAMES = {int: "int", float: "float", bool: "bool"}
_NUMPY_NAMES = {dtype: name for name, dtype in _NUMPY_TYPES.items()}

InfoTypes = tuple[tuple[str, str], ...]  # Each info's key, and the name of its type.


class Record:
    """The parts of one row. `record_of` makes it, so that equal records are the same object."""

    def __init__(self, layout: Layout, obs: bool, infos: InfoTypes, digests: bool) -> None:
        self.layout, self.obs, self.infos, self.digests = layout, obs, infos, digests
        parts: list[Any] = [(leaf.dtype, leaf.shape) for leaf in layout.leaves] if obs else []
        self._outcome = len(parts)
        parts += ["<f8", "?", "?", *(_TYPES[name] for _, name in infos), *["<u4"] * digests]
        self._names = [f"f{number}" for number in range(len(parts))]
        self.dtype = np.dtype(list(zip(self._names, parts, strict=True)))
        self._flags_at = self.dtype.fields[self._names[self._outcome + 1]][1]  # type: ignore[index]
        self._info_names = [(key, f"_{key}") for key, _ in infos]
        # What a reply says of its records. Observations that are not in them are in the client's slot.
        self.fields: dict[str, Any] = {} if obs else {"obs": layout.nest([None] * len(layout.leaves), list)}
        if infos:
            self.fields["record_infos"] = dict(infos)
        if digests:
            self.fields["record_digests"] = True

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
        rows, at = np.frombuffer(data, self.dtype), self._outcome
        columns = [rows[name].copy() for name in self._names]
        infos = {}
        if self.infos:
            everywhere = np.frombuffer(b"\1" * len(rows), bool)
            for (key, mask), column in zip(self._info_names, columns[at + 3 :], strict=False):
                infos[key], infos[mask] = column, everywhere.copy()
        return self.layout.batched(obs or columns[:at]), columns[at], columns[at + 1], columns[at + 2], infos


@functools.lru_cache(maxsize=64)
def record_of(layout: Layout, obs: bool, infos: InfoTypes, digests: bool) -> Record:
    return Record(layout, obs, infos, digests)


def obs_bytes(layout: Layout) -> int | None:
    """Return the size of one observation in a record, or None if it cannot be in one."""
    sizes = [leaf.row_bytes for leaf in layout.leaves]
    return sum(sizes) if sizes and all(sizes) and sum(sizes) < _MAX_ROW_BYTES else None


class Packer:
    """Packs the steps of one batch. `obs` says that their observations go into the records."""

    def __init__(self, layout: Layout, *, obs: bool) -> None:
        self._layout, self.obs = layout, obs
        self._key: object = None

    def pack(self, steps: Steps, *, whole: bool) -> tuple[Record, bytes] | None:
        """The infos go in too if every row has the same numbers. If not, `whole` has this return None."""
        columns = [steps.rewards, steps.terminations, steps.truncations]
        if self.obs:
            columns[:0] = steps.obs
        infos = _add_infos(steps.infos, columns) if steps.infos else ()
        if whole and steps.infos and not infos:
            return None
        if steps.digests is not None:
            columns.append(steps.digests)
        if (key := (infos, steps.digests is not None, len(steps.rewards))) != self._key:
            self._key, self._record = key, record_of(self._layout, self.obs, *key[:2])
            self._rows = np.empty(key[2], self._record.dtype)
            self._views = self._record.columns(self._rows)
        for view, column in zip(self._views, columns, strict=True):
            view[...] = column
        return self._record, self._rows.tobytes()


def _add_infos(infos: info_forms.Columns, columns: list[Column]) -> InfoTypes:
    """Add the infos to `columns` and return their types, unless one of them does not fit into a record."""
    types: list[tuple[str, str]] = []
    found = []
    for key, column in infos.items():
        name = None
        if type(column) is np.ndarray:
            name = _NUMPY_NAMES.get(column.dtype) if column.ndim == 1 else None
        elif len(column) == 1 and len(kinds := set(map(type, column := column.get("values", ())))) == 1:
            name = _PYTHON_NAMES.get(kinds.pop())
            if name == "int" and not -(1 << 63) <= min(column) <= max(column) < 1 << 63:
                return ()
        if name is None or not _fits(key) or len(types) == _MAX_INFOS:
            return ()
        types.append((key, name))
        found.append(column)
    columns += found
    return tuple(types)


def _fits(key: object) -> bool:
    return type(key) is str and key.isascii() and len(key) <= _MAX_KEY_CHARS and key != "final_obs"


class Packed(Steps):
    """Steps that are taken apart only if someone asks for a column."""

    __slots__ = ("_obs", "data", "record")

    def __init__(self, record: Record, data: bytes, obs: list[Column] | None) -> None:
        self.record, self.data, self._obs = record, data, obs

    def __getattr__(self, name: str) -> Any:
        if name not in Steps.__slots__:
            raise AttributeError(name)
        steps = self.record.unpack(self.data, self._obs)
        for part in Steps.__slots__:
            setattr(self, part, getattr(steps, part))
        return getattr(steps, name)

    def any_ended(self) -> bool:
        return self.record.any_ended(self.data)


def read(fields: dict[str, Any], layout: Layout, rows: int, placed: dict[int, np.ndarray] | None) -> Steps:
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
        return Packed(record, data, obs)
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
