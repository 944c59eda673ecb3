"""From a table's columns and some batches' extras to Steps, whether by shared memory or by ZeroMQ."""

from __future__ import annotations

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

Extras = Sequence[
    tuple[Span, dict[str, Any]]
]  # Each is one batch, and the fields that it sent beside its rows.


class Reader:
    """Reads rows of one layout as observations of `space`. It raises ProtocolError for bad data."""

    def __init__(self, layout: Layout, space: FlatSpace) -> None:
        self.layout, self._space = layout, space
        self._small, self.large = find_leaves(space, layout.small), find_leaves(space, layout.large)
        self._apart = sorted({*range(len(space.leaves))} - {*self._small, *self.large})
        self._first_obs = len(layout.columns) - len(layout.small)

    def split(self, data: bytes, rows: int) -> list[np.ndarray]:
        """Return what `Table.results` did, from those columns' bytes end to end."""
        layout = self.layout
        forms = [*layout.columns]
        if layout.schemas:
            for number in schemas_named(layout, np.frombuffer(data[:rows], np.uint8)):
                forms += [(info.dtype, info.shape) for info in layout.schemas[number - 1]]
        columns, start = [], 0
        for dtype, shape in forms:
            end = start + rows * dtype.itemsize * math.prod(shape)
            if end <= len(data):
                columns.append(np.ndarray((rows, *shape), dtype, data, start).copy())
            start = end
        if start != len(data):
            raise ProtocolError(f"`rows` must have {start} bytes for its layout, got {len(data)}")
        return columns

    def steps(
        self,
        span: Span,
        columns: list[np.ndarray],
        large: Sequence[np.ndarray],
        seconds: np.ndarray,
        extras: Extras,
    ) -> Steps:
        """Take over `columns`, from `Table.results` or `split`, and those of the `large` leaves."""
        layout, first_info = self.layout, len(self.layout.columns)
        obs: list[Any] = [None] * len(self._space.leaves)
        for number, column in zip(self._small + self.large, (*columns[self._first_obs : first_info], *large)):  # noqa: B905
            obs[number] = column
        infos = read_infos(layout, columns[0], columns[first_info:]) if len(columns) > first_info else []
        digests = columns[4] if layout.digests else None
        steps = Steps(span, obs, columns[1], columns[2], columns[3], infos, seconds, digests)
        if extras or self._apart:
            self._add_extras(steps, extras)
        return steps

    def _add_extras(self, steps: Steps, extras: Extras) -> None:
        span, space, starts = steps.span, self._space, []
        if self._apart and len(extras) < span.batches.bit_count():
            raise ProtocolError(
                "a batch sent no extras, though its layout leaves out part of its observation"
            )
        for number in self._apart:
            steps.obs[number] = space.leaves[number].empty(len(span))
        for part, fields in extras:
            where = span.locate(part)
            first, count = int(where.start if type(where) is slice else where[0]), len(part)
            rows = slice(first, first + count)
            if self._apart:
                placed = {number: steps.obs[number][rows] for number in self._small + self.large}
                obs = space.read(fields.get("obs"), count, "obs", exact=True, placed=placed)
                for number in self._apart:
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
