"""From a table's columns and some batches' extras to Steps, whether by shared memory or by ZeroMQ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.table import infos as info_forms
from zmqvec.table.infos import PYTHON_NUMBERS, Columns, InfoParts, PythonNumbers
from zmqvec.table.layout import Layout, Schema, find_leaves
from zmqvec.table.leaves import FlatSpace
from zmqvec.table.spans import Span
from zmqvec.table.steps import Steps, read_rewards, read_starts, shaped_rewards
from zmqvec.table.table import schemas_named

_MAX_SCRATCHES, _MAX_SCRATCH_BYTES = 64, 1 << 16

# Each is one batch, and the fields that it sent beside its rows; None if its rows will be dropped.
Extras = Sequence[tuple[Span, dict[str, Any] | None]]


class Reader:
    """Reads rows of one layout as observations of `space`. It raises ProtocolError for bad data."""

    def __init__(self, layout: Layout, space: FlatSpace) -> None:
        self.layout, self._space = layout, space
        self._small, self.large = find_leaves(space, layout.small), find_leaves(space, layout.large)
        self._untabled = sorted({*range(len(space.leaves))} - {*self._small, *self.large})
        self._fixed = len(layout.columns)
        # Where each leaf is among the fixed columns after the first, followed by the large ones.
        at = {
            number: self._fixed - 1 - len(layout.small) + n
            for n, number in enumerate(self._small + self.large)
        }
        self._leaf_places = [at.get(number, 0) for number in range(len(space.leaves))]
        self._scratch: dict[tuple[int, ...], tuple[memoryview, list[np.ndarray]]] = {}

    def split(self, data: bytes, rows: int) -> list[np.ndarray]:
        """Return what `Table.results` did, from those columns' bytes. It lasts until the next call.

        Copying a few bytes under views that exist is faster than making views of them.
        """
        layout = self.layout
        named = schemas_named(layout, np.frombuffer(data[:rows], np.uint8)) if layout.schemas else ()
        if (scratch := self._scratch.get(key := (len(data), rows, *named))) is not None:
            scratch[0][:] = data
            return scratch[1]
        forms = layout.columns + [(info.dtype, info.shape) for n in named for info in layout.schemas[n - 1]]
        *starts, end = itertools.accumulate((rows * d.itemsize * math.prod(s) for d, s in forms), initial=0)
        if end != len(data):
            raise ProtocolError(f"`rows` must have {end} bytes for its layout, got {len(data)}")
        memory = bytearray(data)
        columns = [np.ndarray((rows, *s), d, memory, at) for (d, s), at in zip(forms, starts, strict=True)]
        if end <= _MAX_SCRATCH_BYTES and len(self._scratch) < _MAX_SCRATCHES:
            self._scratch[key] = memoryview(memory), columns
        return columns

    def steps(
        self,
        span: Span,
        columns: list[np.ndarray],
        large: Sequence[np.ndarray],
        seconds: bytes,
        extras: Extras,
    ) -> Steps:
        """Copy `columns`, from `Table.results` or `split`, and take over those of the `large` leaves."""
        # After the schema numbers come rewards, terminations, truncations, perhaps digests, and leaves.
        own = [*map(np.ndarray.copy, columns[1 : self._fixed]), *large]
        steps = Steps(span, [*map(own.__getitem__, self._leaf_places)], own[0], own[1], own[2], [], seconds)
        if len(columns) > self._fixed:
            steps.infos = read_infos(self.layout, columns[0], [*map(np.ndarray.copy, columns[self._fixed :])])
        if self.layout.digests:
            steps.digests = own[3]
        if extras or self._untabled:
            self._add_extras(steps, extras)
        return steps

    def _add_extras(self, steps: Steps, extras: Extras) -> None:
        span, space, starts = steps.span, self._space, []
        if self._untabled and len(extras) < span.batches.bit_count():
            raise ProtocolError(
                "a batch sent no extras, though its layout leaves out part of its observation"
            )
        for number in self._untabled:
            steps.obs[number] = space.leaves[number].empty(len(span))
        for part, fields in extras:
            if fields is None:
                continue
            where = span.locate(part)
            first, count = int(where.start if type(where) is slice else where[0]), len(part)
            rows = slice(first, first + count)
            if self._untabled:
                placed = {number: steps.obs[number][rows] for number in self._small + self.large}
                obs = space.read(fields.get("obs"), count, "obs", exact=True, placed=placed)
                for number in self._untabled:
                    steps.obs[number][rows] = obs[number]
            if fields.get("rewards") is not None:
                rewards = read_rewards(fields, count)
                steps.rewards = (
                    steps.rewards if steps.rewards.any() else np.zeros((len(span), *rewards.shape[1:]))
                )
                steps.rewards[rows] = shaped_rewards(rewards, steps.rewards.shape[1:])
            if fields.get("infos") is not None:
                steps.infos.append((info_forms.read(fields["infos"], count), range(first, first + count)))
            if "starts" in fields:
                starts += [(first + row, start) for row, start in read_starts(fields, count)]
        steps.starts = starts


def read_infos(layout: Layout, numbers: np.ndarray, columns: Sequence[np.ndarray]) -> InfoParts:
    """Return the infos of rows that name these schemas, from the columns of each named schema in turn."""
    data, parts = numbers.tobytes(), []
    if data.count(data[0]) == len(data) and 0 < data[0] <= len(layout.schemas):
        return [(_as_columns(layout.schemas[data[0] - 1], columns), range(len(data)))]
    for number in schemas_named(layout, numbers):
        schema, rows = layout.schemas[number - 1], np.flatnonzero(numbers == number)
        own, columns = columns[: len(schema)], columns[len(schema) :]
        parts.append((_as_columns(schema, [column[rows] for column in own]), rows.tolist()))
    return sorted(parts, key=lambda part: part[1][0])


def _as_columns(schema: Schema, arrays: Sequence[np.ndarray]) -> Columns:
    columns: Columns = {}
    for info, array in zip(schema, arrays, strict=False):
        if info.kind in PYTHON_NUMBERS:
            columns[info.key] = PythonNumbers(array)
        else:  # Gymnasium batches NumPy's bools as objects.
            columns[info.key] = {"values": list(array)} if info.kind is np.bool_ else array
    return columns
