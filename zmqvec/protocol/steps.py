"""The results of several steps in a row, as whole columns. `step_many` and rollouts have them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from zmqvec.errors import RefusedError
from zmqvec.protocol.infos import InfoParts
from zmqvec.protocol.leaves import Column

T = TypeVar("T")


class LazyList(Sequence[T]):
    """A sequence whose items are each built when they are first read. A copy or a pickle of it is a list."""

    def __init__(self, length: int, build: Callable[[int], T]) -> None:
        self._positions, self._build, self._built = range(length), build, dict[int, T]()

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in self._positions[index]]
        if (position := self._positions[index]) not in self._built:
            self._built[position] = self._build(position)
        return self._built[position]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def __repr__(self) -> str:
        return f"<a sequence of {len(self)}, each built when it is read>"


@dataclass(slots=True)
class Steps:
    """Each array is by step and then env. A leaf that is no array has a list of values for each step.

    Attributes:
        infos: For each step, a list that may be added to.
        starts: Each step and row that was reset, in order, with how to do that again.
        records: Of a rollout, what the policy made of each env, as `Fit.record` has it.
        first_obs: Of a rollout, the observations before its first step.
    """

    obs: list[Any]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: Sequence[InfoParts]
    starts: Sequence[tuple[int, int, Any]] = ()
    records: Any = None
    first_obs: list[Column] = field(default_factory=list)

    @classmethod
    def stacked(cls, results: Sequence[Any]) -> Steps:
        """Return the steps of one `Result` each. Raises RefusedError if their rewards differ in shape."""
        columns = zip(*[each.obs for each in results], strict=True)
        shapes = [each.rewards.shape[1:] for each in results if each.rewards.any()]
        shape = shapes[0] if shapes else results[-1].rewards.shape[1:]
        return cls(
            [[*own] if type(own[0]) is list else np.stack(own) for own in columns],
            np.stack([shaped_rewards(each.rewards, shape) for each in results]),
            np.stack([each.terminations for each in results]),
            np.stack([each.truncations for each in results]),
            [each.infos for each in results],
        )

    def only(self, rows: np.ndarray, infos: Callable[[InfoParts], InfoParts]) -> Steps:
        """Return the steps of some rows. `infos` picks those from one step's."""
        new_rows = {row: new for new, row in enumerate(rows.tolist())}
        return Steps(
            [
                [[step[row] for row in rows] for step in column] if type(column) is list else column[:, rows]
                for column in self.obs
            ],
            self.rewards[:, rows],
            self.terminations[:, rows],
            self.truncations[:, rows],
            [*map(infos, self.infos)],
            [(step, new_rows[row], start) for step, row, start in self.starts if row in new_rows],
            None if self.records is None else self.records[rows],
            [[each[row] for row in rows] if type(each) is list else each[rows] for each in self.first_obs],
        )


def shaped_rewards(rewards: np.ndarray, shape: tuple[int, ...], axes: int = 1) -> np.ndarray:
    """Return rewards that each have `shape`. A batch that has seen no real reward yet gives zeros of any.

    Args:
        axes: How many come before those of one reward.
    """
    if rewards.shape[axes:] == shape:
        return rewards
    if rewards.any():
        raise RefusedError(
            f"the envs' rewards must have one shape, got {rewards.shape[axes:]} beside {shape}"
        )
    return np.zeros((*rewards.shape[:axes], *shape))
