"""The results of one step or reset of some envs, and the merging of several batches' results."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zmqvec.columns import infos as info_forms
from zmqvec.columns.layout import OUTCOME, Column, Layout, take
from zmqvec.errors import ProtocolError

_FLOAT, _BOOL = np.dtype(np.float64), np.dtype(bool)


@dataclass(slots=True)
class Steps:
    """One row per env. A reset has zero rewards and no flags."""

    obs: list[Column]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: info_forms.Columns

    @classmethod
    def blank(cls, obs: list[Column], rows: int) -> Steps:
        return cls(obs, np.zeros(rows), np.zeros(rows, _BOOL), np.zeros(rows, _BOOL), {})

    def fields(
        self, layout: Layout, *, reset: bool, record: np.dtype | None = None, placed: Container[int] = ()
    ) -> dict[str, Any]:
        """Return the fields of a reply.

        Args:
            record: Pack a step's rows as this: `layout.record`, or OUTCOME to leave the observations out.
            placed: The leaves that the client finds in its own slot, which are therefore sent as nil.
        """
        fields: dict[str, Any] = {}
        obs = self.obs
        if reset or record is None or record is OUTCOME:
            sent = [None if leaf in placed else column for leaf, column in enumerate(obs)] if placed else obs
            fields["obs"], obs = layout.nest(sent, list), []
        if record is not None and not reset:
            records = np.empty(len(self.rewards), record)
            columns = (*obs, self.rewards, self.terminations, self.truncations)
            for name, column in zip(record.names or (), columns, strict=True):
                records[name] = column
            fields["records"] = records.tobytes()
        elif not reset:
            fields |= {
                "rewards": self.rewards,
                "terminations": self.terminations,
                "truncations": self.truncations,
            }
        if self.infos:
            fields["infos"] = self.infos
        return fields

    @classmethod
    def read(
        cls,
        fields: dict[str, Any],
        layout: Layout,
        rows: int,
        *,
        reset: bool,
        placed: dict[int, np.ndarray] | None = None,
    ) -> Steps:
        """Check the fields of a peer's reply. Columns that came as records are read-only.

        Args:
            placed: The rows of a slot that the peer may have written, by the number of their leaf.
        """
        data, record, obs = fields.get("records"), layout.record, []
        if data is None or "obs" in fields:
            record, obs = OUTCOME, layout.read(fields.get("obs"), rows, "obs", exact=True, placed=placed)
        if data is not None:
            if record is None or type(data) is not bytes or len(data) != rows * record.itemsize:
                raise ProtocolError(f"`records` must be binary, with {rows} rows of {record}")
            pick: Any = np.frombuffer(data, record).__getitem__
            *packed, rewards, terminations, truncations = map(pick, record.names or ())
            steps = cls(obs or packed, rewards, terminations, truncations, {})
        elif reset:
            steps = cls.blank(obs, rows)
        else:
            steps = cls(
                obs,
                _vector(fields, "rewards", _FLOAT, rows),
                _vector(fields, "terminations", _BOOL, rows),
                _vector(fields, "truncations", _BOOL, rows),
                {},
            )
        if (infos := fields.get("infos")) is not None:
            steps.infos = info_forms.read(infos, rows)
        return steps

    def take(self, rows: list[int]) -> Steps:
        infos = info_forms.to_list(self.infos, len(self.rewards))
        return Steps(
            [take(column, rows) for column in self.obs],
            self.rewards[rows],
            self.terminations[rows],
            self.truncations[rows],
            info_forms.to_columns([infos[row] for row in rows]),
        )


def _vector(fields: dict[str, Any], name: str, dtype: np.dtype, rows: int) -> np.ndarray:
    array = fields.get(name)
    if type(array) is not np.ndarray or array.dtype != dtype or array.shape != (rows,):
        got = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise ProtocolError(f"`{name}` must be a {dtype} array of shape ({rows},), got {got}")
    return array


def join(columns: Sequence[Column], order: np.ndarray | None = None) -> Column:
    """Return a new column of the given ones, end to end, then rearranged by `order`."""
    if type(columns[0]) is list:
        joined: Column = [value for column in columns for value in column]
    else:
        joined = np.concatenate(columns)
    return joined if order is None else take(joined, order)


def merge(
    parts: Sequence[Steps],
    positions: Sequence[Sequence[int]],
    layout: Layout,
    *,
    as_list: bool,
    in_order: bool,
    placed: dict[int, np.ndarray] | None = None,
) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
    """Return what a vector env's `step` does.

    Args:
        positions: Where each part's rows go.
        as_list: Give a list of infos, not Gymnasium's dict.
        in_order: The positions count up from 0, so nothing need be rearranged.
        placed: Observation columns that are whole already, by the number of their leaf.
    """
    order = None if in_order else np.argsort(np.concatenate([np.asarray(where) for where in positions]))
    obs = [
        placed[leaf] if placed and leaf in placed else join([part.obs[leaf] for part in parts], order)
        for leaf in range(len(layout.leaves))
    ]
    rewards = join([part.rewards for part in parts], order)
    infos: Any
    if as_list:
        infos = join([info_forms.to_list(part.infos, len(part.rewards)) for part in parts], order)
    else:
        reported = [(part.infos, where) for part, where in zip(parts, positions, strict=True) if part.infos]
        infos = info_forms.to_batched(reported, len(rewards)) if reported else {}
    return (
        layout.batched(obs),
        rewards,
        join([part.terminations for part in parts], order),
        join([part.truncations for part in parts], order),
        infos,
    )
