"""The rows that a batch writes one reset or step into: records, columns of large leaves, and odd values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zmqvec.envs.places import Place, Places
from zmqvec.envs.progress import summed
from zmqvec.protocol.infos import Columns, to_columns, to_list
from zmqvec.protocol.leaves import Column, FlatSpace
from zmqvec.protocol.records import Format, Records, schema_of


class Output:
    """Columns with a row for each env of a request, and what did not fit them.

    Args:
        small: The leaves of `space` that lie in the records, by number.
        large: Columns to use for some other leaves. The rest get their own.
        listed: The leaves that travel as values.

    Attributes:
        odd_infos: By row, the infos that fit no schema.
        odd_columns: A native batch's infos, if they fit no schema.
        odd_rewards: By row, the rewards that have another shape than their column.
        failures: By env number, what the envs raised. Their rows are filler.
        starts: If the client keeps a journal, each row that was reset, with how to do that again.
    """

    def __init__(
        self,
        space: FlatSpace,
        rows: int,
        format: Format,
        small: Sequence[int] = (),
        large: Mapping[int, np.ndarray] | None = None,
        listed: Sequence[int] = (),
        *,
        digests: bool,
    ) -> None:
        self.records = records = Records(format, [space.leaves[n] for n in small], rows, digests=digests)
        self.rewards, self.digests, self.listed = records.rewards, records.digests, listed
        self.terminations, self.truncations = records.terminations, records.truncations
        given = dict(zip(small, records.obs, strict=True)) | dict(large or {})
        self.obs: list[Column] = [
            given[number] if number in given else leaf.empty(rows) for number, leaf in enumerate(space.leaves)
        ]
        self.odd_infos: dict[int, dict[Any, Any]] = {}
        self.places = Places(
            (*map(Place.of, self.obs, [leaf.path for leaf in space.leaves]),),
            None if format.reward_shape else Place.of(self.rewards),
            tuple(
                tuple(Place.of(column, info.key, info.kind) for info, column in zip(schema, own, strict=True))
                for schema, own in zip(format.schemas, records.infos, strict=True)
            ),
            records.schema_numbers.data,
            self.odd_infos,
        )
        self.places_with_flags = self.places._replace(flags=(self.terminations.data, self.truncations.data))
        self.outcomes = self.rewards.data, self.terminations.data, self.truncations.data  # Quicker to read.
        self._zeros = bytes(len(records.memory))
        self.odd_columns: Columns = {}
        self.odd_rewards: dict[int, np.ndarray] = {}
        self.failures: dict[int, BaseException] = {}
        self.starts: list[list[Any]] = []

    def clear(self) -> None:
        """Give every row reward 0, no flags and no info."""
        self.records.memory[:] = self._zeros
        self.odd_infos.clear()
        self.odd_columns, self.odd_rewards, self.failures, self.starts = {}, {}, {}, []

    def write_columns(self, columns: Columns) -> None:
        """Store the infos of all rows at once."""
        whole: list[Any] = [
            column.get("values") if type(column) is dict else column for column in columns.values()
        ]
        schemas = self.records.format.schemas
        if columns and all(map(self._is_uniform, whole)):
            schema = schema_of({key: column[0] for key, column in zip(columns, whole, strict=True)})
            if schema in schemas:
                for place, column in zip(self.records.infos[schemas.index(schema)], whole, strict=True):
                    place[...] = column
                self.records.schema_numbers[:] = schemas.index(schema) + 1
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
        for info in self.odd_infos.values():
            if "final_obs" not in info:
                return info
        return None

    def odd_info_columns(self) -> Columns:
        """Return the infos that fit no schema, as columns."""
        if not self.odd_infos:
            return self.odd_columns
        rows = sorted(self.odd_infos)
        return to_columns([*map(self.odd_infos.get, rows)], rows, len(self.rewards))

    def summed_rewards(self) -> np.ndarray:
        """Return one number for each row: the sum of its reward's parts."""
        return summed(self.shaped_rewards(next((each.shape for each in self.odd_rewards.values()), None)))

    def shaped_rewards(self, shape: tuple[int, ...] | None) -> np.ndarray:
        """Return the rewards, whose rows have `shape` if that is known."""
        if shape is None or shape == self.rewards.shape[1:]:
            return self.rewards
        rewards = np.zeros((len(self.rewards), *shape))
        for row, reward in self.odd_rewards.items():
            rewards[row] = reward
        return rewards
