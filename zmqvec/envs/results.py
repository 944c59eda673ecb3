"""The rows that a batch writes one reset or step into: part of a table, or else arrays of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.table.infos import Columns, parts_to_list, to_columns, to_list
from zmqvec.table.layout import Layout, schema_of
from zmqvec.table.leaves import Column, FlatSpace
from zmqvec.table.places import Place, Places
from zmqvec.table.reader import read_infos
from zmqvec.table.table import schemas_named


class Results:
    """Columns with a row for each env of a request, and what did not fit them.

    Args:
        columns: Those of `layout.columns`, as far as the digests.
        obs: A column for each leaf of `space`.
        infos: The columns of each of the layout's schemas.

    Attributes:
        odd_infos: By row, the infos that fit no schema.
        odd_columns: A native batch's infos, if they fit no schema.
        odd_rewards: By row, the rewards that have another shape than their column.
        failures: By env number, what the envs raised. Their rows are filler.
        starts: The reply's field of that name, if the client keeps a journal.
    """

    def __init__(
        self,
        layout: Layout,
        space: FlatSpace,
        columns: Sequence[np.ndarray],
        obs: list[Column],
        infos: Sequence[Sequence[np.ndarray]] = (),
    ) -> None:
        self._layout, self._infos, self.obs = layout, infos, obs
        self._numbers, self.rewards, self.terminations, self.truncations = columns[:4]
        self.digests = columns[4] if layout.digests else None
        self._zeros = [(memory := Place.of(column).memory, bytes(len(memory))) for column in columns[:4]]
        arrays = all(leaf.dtype is not None for leaf in space.leaves)
        self.places = Places(
            (*map(Place.of, obs, [leaf.path for leaf in space.leaves]),) if arrays else None,
            None if layout.reward_shape else Place.of(self.rewards),
            tuple(
                tuple(Place.of(column, info.key, info.kind) for info, column in zip(schema, own, strict=True))
                for schema, own in zip(layout.schemas, infos, strict=True)
            ),
            self._zeros[0][0],
        )
        self.odd_infos: dict[int, dict[Any, Any]] = {}
        self.odd_columns: Columns = {}
        self.odd_rewards: dict[int, np.ndarray] = {}
        self.failures: dict[int, BaseException] = {}
        self.starts: list[list[Any]] = []

    @classmethod
    def private(
        cls, layout: Layout, space: FlatSpace, rows: int, placed: dict[int, np.ndarray] | None = None
    ) -> Results:
        """Return rows in new memory, but for the leaves that are `placed`, by number, in the client's."""
        given, leaves = placed or {}, enumerate(space.leaves)
        obs = [given[number][:rows] if number in given else leaf.empty(rows) for number, leaf in leaves]
        return cls(layout, space, [np.zeros((rows, *shape), dtype) for dtype, shape in layout.columns], obs)

    def clear(self) -> None:
        """Give every row reward 0, no flags and no info."""
        for memory, zeros in self._zeros:
            memory[:] = zeros
        self.odd_infos, self.odd_columns, self.odd_rewards, self.failures, self.starts = {}, {}, {}, {}, []

    def write_columns(self, columns: Columns) -> None:
        """Store the infos of all rows at once."""
        whole: list[Any] = [
            column.get("values") if type(column) is dict else column for column in columns.values()
        ]
        if columns and all(map(self._is_uniform, whole)):
            schema = schema_of({key: column[0] for key, column in zip(columns, whole, strict=True)})
            if schema in self._layout.schemas:
                number = self._layout.schemas.index(schema)
                for place, column in zip(self._infos[number], whole, strict=True):
                    place[...] = column
                self._numbers[:] = number + 1
                return
        self.odd_columns = columns

    def _is_uniform(self, column: Any) -> bool:
        if column is None or len(column) != len(self.rewards):
            return False
        return type(column) is np.ndarray or {*map(type, column)} in ({bool}, {float})

    def first_odd_info(self) -> dict[Any, Any] | None:
        """Return an info that might be worth a schema."""
        if self.odd_columns:
            return to_list(self.odd_columns, len(self.rewards))[0]
        return next((info for info in self.odd_infos.values() if "final_obs" not in info), None)

    def info_columns(self, *, odd_only: bool) -> Columns:
        """Return the infos as a reply has them."""
        if self.odd_columns:
            return self.odd_columns
        infos = self.odd_infos
        if not odd_only and (named := schemas_named(self._layout, self._numbers)):
            stored = [column for number in named for column in self._infos[number - 1]]
            rows = parts_to_list(read_infos(self._layout, self._numbers, stored), len(self.rewards))
            infos = dict(enumerate(rows)) | infos
        rows_with_info = sorted(infos)
        return (
            to_columns([*map(infos.get, rows_with_info)], rows_with_info, len(self.rewards)) if infos else {}
        )

    def shaped_rewards(self, shape: tuple[int, ...] | None) -> np.ndarray:
        """Return the rewards, whose rows have `shape` if that is known."""
        if shape is None or shape == self.rewards.shape[1:]:
            return self.rewards
        rewards = np.zeros((len(self.rewards), *shape))
        for row, reward in self.odd_rewards.items():
            rewards[row] = reward
        return rewards
