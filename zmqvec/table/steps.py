"""The results of one step or reset of some envs, and the merging of several batches' results."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.table import infos as info_forms
from zmqvec.table.leaves import Column, FlatSpace, take

_FLOAT, _BOOL, _DIGEST = np.dtype(np.float64), np.dtype(bool), np.dtype(np.uint32)


@dataclass(slots=True)
class Steps:
    """One row per env. A reset has zero rewards and no flags."""

    obs: list[Column]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: info_forms.Columns
    digests: np.ndarray | None = None  # Of each row's episode so far, for replay.

    @classmethod
    def blank(cls, obs: list[Column], rows: int) -> Steps:
        return cls(obs, np.zeros(rows), np.zeros(rows, _BOOL), np.zeros(rows, _BOOL), {})

    def fields(self, layout: FlatSpace, *, reset: bool, placed: Container[int] = ()) -> dict[str, Any]:
        """Return the fields of a reply. The leaves in `placed`, which the client has already, are nil."""
        obs = [None if leaf in placed else column for leaf, column in enumerate(self.obs)]
        fields: dict[str, Any] = {"obs": layout.as_field(obs)}
        if not reset:
            fields["rewards"] = self.rewards
            fields["terminations"], fields["truncations"] = self.terminations, self.truncations
        if self.infos:
            fields["infos"] = self.infos
        if self.digests is not None:
            fields["digests"] = self.digests
        return fields

    @classmethod
    def read(
        cls,
        fields: dict[str, Any],
        layout: FlatSpace,
        rows: int,
        *,
        reset: bool,
        placed: dict[int, np.ndarray] | None = None,
    ) -> Steps:
        """Check the fields of a peer's reply.

        Args:
            placed: The rows of a slot that the peer may have written, by the number of their leaf.
        """
        obs = layout.read(fields.get("obs"), rows, "obs", exact=True, placed=placed)
        if reset:
            steps = cls.blank(obs, rows)
        else:
            steps = cls(
                obs,
                _vector(fields, "rewards", _FLOAT, rows),
                _vector(fields, "terminations", _BOOL, rows),
                _vector(fields, "truncations", _BOOL, rows),
                {},
            )
        steps.read_extras(fields)
        return steps

    def read_extras(self, fields: dict[str, Any]) -> None:
        if (infos := fields.get("infos")) is not None:
            self.infos = info_forms.read(infos, len(self.rewards))
        if fields.get("digests") is not None:
            self.digests = _vector(fields, "digests", _DIGEST, len(self.rewards))

    def any_ended(self) -> bool:
        return bool(self.terminations.any() or self.truncations.any())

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
    layout: FlatSpace,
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
