"""What a client remembers of its envs, so that a new batch can take a lost one's place. No I/O.

For `on_failure="restart"` that is each env's last observation. For `"replay"` it is also how each episode
began, its digest, and one log of the actions of all envs. Noting a step takes the same few array operations,
however many batches were in it.
"""

from __future__ import annotations

import itertools
import operator
import secrets
import struct
from collections.abc import Generator, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.table.leaves import Column, FlatSpace, take
from zmqvec.table.spans import Partition, Span, members
from zmqvec.table.steps import Steps

_ENTRY_BYTES = 400  # What an entry of the log costs beside its actions.
_TRIM_GROWTH, _TRIM_BYTES = 1.25, 1 << 15  # The log is trimmed each time that it has grown by both.
_STEPS_AT_ONCE = 2048  # Of the log, between two pauses in building a `restore`.
_NEVER = np.iinfo(np.int64).max


class _Entry(NamedTuple):
    position: int
    span: Span
    actions: list[Column]
    seconds: bytes
    size: int


@dataclass(slots=True)
class _Start:
    token: Any  # What the worker needs in order to begin the episode again.
    options: Any  # Of the reset.
    first: int  # The position of the episode's first step in the log,
    stop: int = _NEVER  # and the one after its last, if ignored actions may follow that.


@dataclass(slots=True)
class _Spare:
    """The runners' own second copy of some large observations, which saves the client from making one."""

    span: Span
    columns: dict[int, np.ndarray]


class Journal:
    """Args:
    cap: The most bytes of actions to keep for a batch; None keeps none.
    """

    def __init__(
        self, partition: Partition, observations: FlatSpace, actions: FlatSpace, cap: int | None
    ) -> None:
        self._partition, self.observations, self._actions, self._cap = partition, observations, actions, cap
        envs = partition.num_envs
        self._obs = observations.empty(envs)
        self._spares: np.ndarray | None = None  # For each batch, a _Spare that is newer than `_obs`, or None.
        self._log: list[_Entry] = []
        self._position = self._bytes = 0
        self._trim_at: float = _TRIM_BYTES
        self._digests = np.zeros(envs, np.uint64)
        # For each env, how its episode began, unless it cannot be replayed.
        self._starts: list[_Start | None] = [None] * envs

    def record(self, steps: Steps, actions: list[Column] | None, options: list[Any] | None) -> None:
        """Note a step with its `actions`, or else a reset with its `options`."""
        span = steps.span
        if self._cap is not None and steps.digests is None:
            raise ProtocolError("a reply lacks its `digests`")
        self._keep_obs(steps)
        if self._cap is None or steps.digests is None:
            return
        self._digests[span.index] = steps.digests
        if actions is not None:
            size = _ENTRY_BYTES + sum(map(_size, actions))
            self._log.append(_Entry(self._position, span, actions, steps.seconds, size))
            self._position += 1
            self._bytes += size
        for row, start in steps.starts:
            self._starts[span.ids[row]] = _Start(start, options and options[row], self._position)
        if self._bytes > self._trim_at:
            self._trim(self._cap)

    def _keep_obs(self, steps: Steps) -> None:
        """Copy these observations, since the caller may write into what it is given."""
        span, spare = steps.span, steps.spare_obs or {}
        if spare and self._spares is None:
            self._spares = np.full(self._partition.num_batches, None)
        if self._spares is not None:
            for batch in members(span.batches & ~span.whole):
                self._copy_spare(batch)
            self._spares[span.batch_index] = _Spare(span, spare) if spare else None
        for number, column in enumerate(steps.obs):
            if type(column) is list:
                for env, value in zip(span.ids.tolist(), deepcopy(column), strict=True):
                    self._obs[number][env] = value
            elif number not in spare:
                self._obs[number][span.index] = column

    def _copy_spare(self, batch: int) -> None:
        if self._spares is not None and (spare := self._spares[batch]):
            own, self._spares[batch] = self._partition.span(1 << batch), None
            for number, column in spare.columns.items():
                self._obs[number][own.index] = column[spare.span.locate(own)]

    def end(self, envs: np.ndarray) -> None:
        """Note that the episodes of these envs have just ended, so that their later actions were ignored."""
        for env in envs.tolist():
            if start := self._starts[env]:
                start.stop = self._position

    def forget(self, envs: Iterable[int]) -> None:
        """Give up replaying the current episodes of these envs."""
        for env in envs:
            self._starts[env] = None

    def _trim(self, cap: int) -> None:
        """Give up the episodes that are over the cap, and drop the steps that no other episode needs."""
        first = np.array([start.first if start else _NEVER for start in self._starts])
        if self._bytes > cap:
            too_old = first < self._oldest_within(cap)[self._partition.batch_of]
            self.forget(np.flatnonzero(too_old).tolist())
            first[too_old] = _NEVER
        oldest = np.minimum.reduceat(first, self._partition.starts[:-1])
        order = oldest.argsort()
        # A step is needed by the first few batches of `order`: those with an episode older than it.
        needing = [0, *itertools.accumulate(map((1).__lshift__, order.tolist()), operator.or_)]
        counts = oldest[order].searchsorted([entry.position for entry in self._log], "right").tolist()
        kept = zip(self._log, counts, strict=True)
        self._log = [entry for entry, count in kept if entry.span.batches & needing[count]]
        self._bytes = sum([entry.size for entry in self._log])
        self._trim_at = self._bytes * _TRIM_GROWTH + _TRIM_BYTES

    def _oldest_within(self, cap: int) -> np.ndarray:
        """Return for each batch the position from which its steps take no more than `cap` bytes."""
        spent, oldest = np.zeros((2, self._partition.num_batches))
        for position, span, _, _, size in reversed(self._log):
            spent[span.batch_index] += _ENTRY_BYTES + (size - _ENTRY_BYTES) / span.batches.bit_count()
            oldest[(spent > cap) & (oldest == 0)] = position + 1
        return oldest

    def replay_seconds(self, batch: int) -> float:
        """Return how long the steps that the log holds for a batch took."""
        bit = 1 << batch
        taken = (
            struct.unpack_from("<d", entry.seconds, 8 * (entry.span.batches & bit - 1).bit_count())[0]
            for entry in self._log
            if entry.span.batches & bit
        )
        return sum(seconds for seconds in taken if 0 < seconds < 1e6)  # A worker measured them.

    def restore_fields(self, batch: int, states: list[str]) -> Generator[None, None, dict[str, Any]]:
        """Return the fields of a `restore` request. It yields often, and other batches may step meanwhile."""
        self._copy_spare(batch)
        index = slice(*self._partition.starts[batch : batch + 2])
        fields = {
            "states": states,
            "seeds": [secrets.randbits(31) for _ in states],  # Some simulators take no more bits.
            "obs": self.observations.as_field([column[index] for column in self._obs]),
        }
        if self._cap is not None:
            self._trim(self._cap)
            if any(self._starts[index]):
                log, runs, episodes = self._log[:], list[Any](), []
                for first in range(0, len(log), _STEPS_AT_ONCE):
                    yield
                    runs += self._runs(batch, log[first : first + _STEPS_AT_ONCE])
                for env in self._partition.envs_of(batch):
                    yield
                    episodes.append(self._episode(env, runs))
                fields["episodes"] = episodes
        return fields

    def _runs(self, batch: int, log: list[_Entry]) -> Iterator[tuple[np.ndarray, list[int], list[Any]]]:
        """Yield a batch's steps in like runs: their positions, envs, and columns by step and row."""
        own = []
        for entry in log:
            if entry.span.batches >> batch & 1:
                part = self._partition.part(entry.span, batch)
                rows = entry.span.locate(part)
                own.append((entry.position, part, [take(column, rows) for column in entry.actions]))
        for (part, _), run in itertools.groupby(own, lambda step: (step[1], [*map(_form, step[2])])):
            positions, _, steps = zip(*run, strict=True)
            columns = [each if type(each[0]) is list else np.array(each) for each in zip(*steps, strict=True)]
            yield np.array(positions), part.ids.tolist(), columns

    def _episode(self, env: int, runs: list[tuple[np.ndarray, list[int], list[Any]]]) -> Any:
        if (start := self._starts[env]) is None:
            return None
        pieces = []
        for positions, envs, columns in runs:
            if env in envs and positions[-1] >= start.first and positions[0] < start.stop:
                steps, row = (
                    slice(*positions.searchsorted([start.first, start.stop])),
                    envs.index(env),
                )
                pieces.append(
                    [
                        [step[row] for step in each[steps]] if type(each) is tuple else each[steps, row]
                        for each in columns
                    ]
                )
        # An env must get each action in the very type that it first had, so only like steps are joined.
        chunks = [
            self._actions.as_field([_join(column) for column in zip(*run, strict=True)])
            for _, run in itertools.groupby(pieces, lambda piece: [*map(_form, piece)])
        ]
        return {
            "start": start.token,
            "options": start.options,
            "digest": int(self._digests[env]),
            "actions": chunks,
        }


def _size(column: Column) -> int:
    if type(column) is list:
        return sum(getattr(value, "nbytes", 0) + 32 for value in column)
    return column.nbytes


def _form(column: Column) -> Any:
    return None if type(column) is list else (column.dtype, column.shape[1:])


def _join(pieces: tuple[Column, ...]) -> Column:
    return [*itertools.chain(*pieces)] if type(pieces[0]) is list else np.concatenate(pieces)
