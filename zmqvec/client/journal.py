"""What a client remembers of its envs, so that a new batch can take a lost one's place. No I/O.

For `on_failure="restart"` that is each env's last observation. For `"replay"` it is also how each episode
began, its digest, and one log of the actions of all envs. Noting a step takes the same few array operations,
however many batches were in it. For `"restore"` no episode is kept: the log goes back to each batch's older
checkpoint, and also has resets, calls and loads.
"""

from __future__ import annotations

import bisect
import itertools
import operator
import secrets
import struct
from collections.abc import Generator, Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from zmqvec.client import log
from zmqvec.client.requests import Request
from zmqvec.envs.agent_masks import ACTIVE, PRESENT, blank_masks
from zmqvec.errors import ProtocolError
from zmqvec.protocol.infos import arrays_named
from zmqvec.protocol.leaves import Column, FlatSpace
from zmqvec.table.spans import Partition, Span, last, members
from zmqvec.table.steps import Steps

_ENTRY_BYTES = 400  # What an entry of the log costs beside its actions.
_MESSAGE_BYTES = 2000  # The same for a message, beside its encoded size.
_TRIM_GROWTH, _TRIM_BYTES = 1.25, 1 << 15  # The log is trimmed each time that it has grown by both.
_STEPS_AT_ONCE = 2048  # Of the log, between two pauses in building a `restore`.
_NEVER = np.iinfo(np.int64).max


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
    """The last observations, episodes and log of all of one vector env's envs.

    Args:
        cap: The most bytes of actions to keep for a batch; None keeps none.
        episodes: Keep each running episode, so that it can be replayed.
        metadata: The envs'. For games, the latest masks of agents are kept too, for a lost step's flags.
    """

    def __init__(
        self,
        partition: Partition,
        observations: FlatSpace,
        actions: FlatSpace,
        cap: int | None,
        metadata: dict[str, Any],
        *,
        episodes: bool,
    ) -> None:
        self._keeps_episodes = episodes
        self._partition, self.observations, self._actions, self._cap = partition, observations, actions, cap
        envs = partition.num_envs
        self._obs = observations.empty(envs)
        self._masks = {
            name: m for name, m in blank_masks(metadata, envs).items() if name in (ACTIVE, PRESENT)
        }
        self._spares: np.ndarray | None = None  # For each batch, a _Spare that is newer than `_obs`, or None.
        self._log: list[log.Entry] = []
        self.position = self._bytes = 0
        self.logged = 0.0  # About how many bytes have ever been logged for one batch.
        self._keep_from = np.full(partition.num_batches, _NEVER)
        self._trim_at: float = _TRIM_BYTES
        self._digests = np.zeros(envs, np.uint64)
        # For each env, how its episode began, unless it cannot be replayed.
        self._starts: list[_Start | None] = [None] * envs
        self._tokens: list[Any] = [None] * envs  # Its latest start in any case, which vouches for its past.

    def use_spaces(self, observations: FlatSpace, actions: FlatSpace) -> None:
        """Take spaces that list their leaves in another order. Nothing may have been recorded yet."""
        if observations is not self.observations:
            self.observations, self._actions = observations, actions
            self._obs = observations.empty(self._partition.num_envs)

    def record(self, steps: Steps, actions: list[Column] | None, options: list[Any] | None) -> None:
        """Note a step with its `actions`, or else a reset with its `options`."""
        span = steps.span
        if self._cap is not None and steps.digests is None:
            raise ProtocolError("a reply lacks its `digests`")
        self._keep_obs(steps)
        for name, kept in self._masks.items():
            for rows, masks in arrays_named(steps.infos, name):
                if masks.shape[1:] == kept.shape[1:]:
                    kept[span.ids[rows]] = masks
        if self._cap is None or steps.digests is None:
            return
        self._digests[span.index] = steps.digests
        if actions is not None:
            self._add(span, actions, steps.seconds, sum(map(_size, actions)), None)
        for row, start in steps.starts:
            env = span.ids[row]
            self._tokens[env] = start
            if self._keeps_episodes:
                self._starts[env] = _Start(start, options and options[row], self.position)
        if self._bytes > self._trim_at:
            self._trim(self._cap)

    def record_message(self, request: Request, seconds: float) -> None:
        """Log a reset, a call or a load that took `seconds`, if its batch has a checkpoint."""
        if self._cap is not None and self._keep_from[last(request.span.batches)] != _NEVER:
            size = _MESSAGE_BYTES + request.draft.size
            self._add(request.span, [], struct.pack("<d", seconds), size, request.message)
            if self._bytes > self._trim_at:
                self._trim(self._cap)

    def _add(self, span: Span, actions: list[Column], seconds: bytes, size: int, message: Any) -> None:
        self._log.append(log.Entry(self.position, span, actions, seconds, _ENTRY_BYTES + size, message))
        self.position += 1
        self._bytes += _ENTRY_BYTES + size
        self.logged += _ENTRY_BYTES + size / self._partition.num_batches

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

    def copy_spares(self) -> None:
        for batch in range(self._partition.num_batches):
            self._copy_spare(batch)
        self._spares = None

    def follow_partition(self) -> None:
        """Take in that the envs are divided anew. Call `copy_spares` before that, and `keep_from` after."""
        self._keep_from = np.full(self._partition.num_batches, _NEVER)
        for number, entry in enumerate(self._log):
            span, count = self._partition.select(entry.span.ids), len(entry.seconds) // 8
            slowest = struct.pack("<d", max(struct.unpack(f"<{count}d", entry.seconds)))
            self._log[number] = entry._replace(span=span, seconds=slowest * span.batches.bit_count())

    def end(self, envs: np.ndarray) -> None:
        """Note that the episodes of these envs have just ended, so that their later actions were ignored."""
        for env in envs.tolist():
            if start := self._starts[env]:
                start.stop = self.position

    def forget(self, envs: Iterable[int]) -> None:
        """Give up replaying the current episodes of these envs."""
        for env in envs:
            self._starts[env] = None

    def start_afresh(self, envs: Iterable[int], digests: Iterable[int]) -> None:
        """Note that these envs may have another past than the one that they were seen to have."""
        for env, digest in zip(envs, digests, strict=True):
            self._tokens[env], self._digests[env] = None, digest

    def _trim(self, cap: int) -> None:
        """Give up the episodes that are over the cap, and drop the steps that no other episode needs."""
        first = np.array([start.first if start else _NEVER for start in self._starts])
        firsts = self._partition.starts[:-1]
        if self._keeps_episodes and self._bytes > cap:
            too_old = first < self._oldest_within(cap)[self._partition.batch_of]
            self.forget(np.flatnonzero(too_old).tolist())
            first[too_old] = _NEVER
        oldest = np.minimum(np.minimum.reduceat(first, firsts), self._keep_from)
        order = oldest.argsort()
        # A step is needed by the first few batches of `order`: those with an episode older than it.
        needing = [0, *itertools.accumulate(map((1).__lshift__, order.tolist()), operator.or_)]
        counts = oldest[order].searchsorted([entry.position for entry in self._log], "right").tolist()
        kept = zip(self._log, counts, strict=True)
        self._log = [entry for entry, count in kept if entry.span.batches & needing[count]]
        self._bytes = sum([entry.size for entry in self._log])
        self._trim_at = self._bytes * _TRIM_GROWTH + _TRIM_BYTES

    def _oldest_within(self, cap: int) -> np.ndarray:
        """Return for each batch the position from which its steps take no more bytes than the cap."""
        spent, oldest = np.zeros((2, self._partition.num_batches))
        for position, span, _, _, size, _ in reversed(self._log):
            spent[span.batch_index] += _ENTRY_BYTES + (size - _ENTRY_BYTES) / span.batches.bit_count()
            oldest[(spent > cap) & (oldest == 0)] = position + 1
        return oldest

    def keep_from(self, batch: int, position: int | None) -> None:
        """Keep all that is logged for a batch from its older checkpoint on, or with None no longer."""
        self._keep_from[batch] = _NEVER if position is None else position

    def replay_seconds(self, batch: int) -> float:
        """Return how long all that the log holds for a batch took."""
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
        envs = self._partition.envs_of(batch)
        index = slice(envs.start, envs.stop)
        fields = {
            "states": states,
            "seeds": [new_seed() for _ in states],
            "obs": self.observations.as_field([column[index] for column in self._obs]),
        }
        if self._masks:
            fields["agents"] = {name: kept[index] for name, kept in self._masks.items()}
        if self._cap is not None:
            self._trim(self._cap)
            if any(self._starts[index]):
                entries, runs, episodes = self._log[:], list[log.Run](), []
                for first in range(0, len(entries), _STEPS_AT_ONCE):
                    yield
                    runs += log.runs(entries[first : first + _STEPS_AT_ONCE], envs)
                for env in envs:
                    yield
                    episodes.append(self._episode(env, runs))
                fields["episodes"] = episodes
        return fields

    def _episode(self, env: int, runs: list[log.Run]) -> Any:
        if (start := self._starts[env]) is None:
            return None
        return {
            "start": start.token,
            "options": start.options,
            "digest": int(self._digests[env]),
            "actions": log.episode_actions(runs, env, start.first, start.stop, self._actions),
        }

    def log_fields(self, envs: range, first: int, position: int) -> Generator[None, None, dict[str, Any]]:
        """Return what a `load` needs to bring `envs` up to date from a checkpoint, and to check them.

        Args:
            first: The first env of the batch that will get it.
        """
        index = slice(envs.start, envs.stop)
        fields = {"log": [], "digests": self._digests[index].tolist(), "starts": self._tokens[index]}
        entries = self._log[bisect.bisect_left(self._log, position, key=operator.itemgetter(0)) :]
        for start in range(0, len(entries), _STEPS_AT_ONCE):
            yield
            fields["log"] += log.events(entries[start : start + _STEPS_AT_ONCE], envs, first, self._actions)
        return fields


def new_seed() -> int:
    return secrets.randbits(31)  # Some simulators take no more bits.


def _size(column: Column) -> int:
    if type(column) is list:
        return sum(getattr(value, "nbytes", 0) + 32 for value in column)
    return column.nbytes
