"""What a client remembers of its envs, so that new ones can take their place.

For `on_failure="restart"` that is each env's last observation. For `"replay"` and `"restore"` it is also a
log of the answered requests, and each env's digest and *base*: the start of its episode, or a snapshot.
Noting a step takes the same few array operations, however many batches were in it.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from zmqvec.envs.agent_masks import ACTIVE, PRESENT, blank_masks
from zmqvec.protocol.infos import arrays_named
from zmqvec.protocol.leaves import Column, FlatSpace
from zmqvec.protocol.records import large_leaves
from zmqvec.protocol.request import EnvSet, Request, Selection, members
from zmqvec.protocol.result import Result
from zmqvec.protocol.seals import Sealed

NEVER = np.iinfo(np.int64).max
_ENTRY_BYTES = 400  # What an entry of the log costs beside its request.
_TRIM_GROWTH, _TRIM_BYTES = 1.25, 1 << 15  # The log is trimmed each time that it has grown by both.


class Entry(NamedTuple):
    position: int  # Each of its steps takes one, and any other request one.
    request: Request
    answered: Selection  # Those of the request's envs that this entry is for.
    times: bytes  # As in `Reply`.
    size: int


class Checkpoint(NamedTuple):
    position: int  # In the log: the first that came after it.
    snapshot: Sealed


class _Images:
    """A result's images. To copy them would slow every step, so they show the caller's own edits."""

    __slots__ = ("columns", "env_ids")

    def __init__(self, env_ids: Selection, columns: list[Column]) -> None:
        self.env_ids, self.columns = env_ids, columns


class Journal:
    """The last observations, bases and log of all of one vector's envs.

    Args:
        metadata: The envs'. For games, the latest masks of agents are kept too, for a lost step's flags.
        cap: The most bytes of requests to keep for a batch; None keeps no log.
        episodes: An env's base is the start of its episode. Otherwise it is a checkpoint.

    Attributes:
        since: For each env, the position from which its base needs the log; NEVER if it has no base.
        starts: For each env, how its latest episode began, as its runner said. That vouches for its past.
        options: For each env, those of the reset that began its episode, packed.
        checkpoints: Each env's latest two. Recovery uses the older, so that digests check a whole interval.
        logged: About how many bytes have ever been logged for one batch.
    """

    def __init__(
        self, num_envs: int, space: FlatSpace, metadata: dict[str, Any], cap: int | None, *, episodes: bool
    ) -> None:
        self._space, self._cap, self.episodes = space, cap, episodes
        self._images = [n for n in large_leaves(space, num_envs) if len(space.leaves[n].shape) > 1]
        self._obs = {n: leaf.empty(num_envs) for n, leaf in enumerate(space.leaves) if n not in self._images}
        self._latest_images = np.full(num_envs, None)
        masks = blank_masks(metadata, num_envs)
        self.agents = {name: mask for name, mask in masks.items() if name in (ACTIVE, PRESENT)}
        self.log: list[Entry] = []
        self.position = self._bytes = 0
        self.logged, self._trim_at = 0.0, float(_TRIM_BYTES)
        self.since, self.digests = np.full(num_envs, NEVER), np.zeros(num_envs, np.uint64)
        self.starts: list[Any] = [None] * num_envs
        self.options: list[bytes | None] = [None] * num_envs
        self.checkpoints: list[Sequence[Checkpoint]] = [()] * num_envs
        self.place([num_envs])

    def place(self, sizes: Sequence[int]) -> None:
        """Take the sizes of the batches, since the cap is for each."""
        self._num_batches, self._batch_sizes = len(sizes), np.repeat(sizes, sizes)

    def record(self, request: Request, result: Result) -> None:
        """Note the answer to a step, a reset or a load."""
        env_ids = result.env_ids
        self._keep_obs(result)
        if self._cap is None:
            return
        assert result.digests is not None
        self.digests[env_ids.index] = result.digests
        position, options = self.position, request.columns.get("options")
        if request.op == "step" or not self.episodes:
            self.add(request, env_ids, result.times)
        if options:
            options = request.only(env_ids).columns["options"]
        for step, row, start in result.steps.starts if result.steps else result.starts:
            self.starts[env := env_ids.ids.item(row)] = start
            if self.episodes:
                self.since[env] = min(position + step + 1, self.position)
                self.options[env] = options[row] if options else None

    def add(self, request: Request, answered: Selection, times: bytes = b"") -> None:
        """Log a request that has changed these envs."""
        if self._bytes > self._trim_at:
            self.trim()
        size = request.size() * answered.count // request.env_ids.count
        self.log.append(Entry(self.position, request, answered, times, size))
        self.position += request.steps
        self._bytes += _ENTRY_BYTES + size
        self.logged += _ENTRY_BYTES + size / self._num_batches

    def _keep_obs(self, result: Result) -> None:
        env_ids = result.env_ids
        for number, kept in self._obs.items():
            column = result.obs[number]
            if type(column) is not list:
                kept[env_ids.index] = column
                continue
            own = column if {*map(type, column)} == {str} else deepcopy(column)
            for env, value in zip(env_ids.ids.tolist(), own, strict=True):
                kept[env] = value
        if self._images:
            self._latest_images[env_ids.index] = _Images(env_ids, [result.obs[n] for n in self._images])
        for name, kept in self.agents.items():
            for infos in result.steps.infos if result.steps else [result.infos]:
                for rows, masks in arrays_named(infos, name):
                    if masks.shape[1:] == kept.shape[1:]:
                        kept[env_ids.ids[rows]] = masks

    def last_observations(self, envs: range) -> list[Column]:
        columns = {number: kept[envs.start : envs.stop] for number, kept in self._obs.items()}
        for at, number in enumerate(self._images):
            columns[number] = self._space.leaves[number].empty(len(envs))
            for row, env in enumerate(envs):
                if images := self._latest_images[env]:
                    columns[number][row] = images.columns[at][images.env_ids.ids == env][0]
        return [column for _, column in sorted(columns.items())]

    def add_checkpoints(self, env_ids: Selection, snapshots: Sequence[Sealed], digests: list[int]) -> None:
        """Keep snapshots that were taken after all that is logged for their envs."""
        for env, snapshot, digest in zip(env_ids.ids.tolist(), snapshots, digests, strict=True):
            if not self.checkpoints[env]:  # It may have another past than the one that it was seen to have.
                self.starts[env], self.digests[env] = None, digest
            kept = self.checkpoints[env] = (*self.checkpoints[env][-1:], Checkpoint(self.position, snapshot))
            self.since[env] = kept[0].position

    def has_checkpoints(self, envs: range) -> bool:
        return all(self.checkpoints[envs.start : envs.stop])

    def forget(self, envs: EnvSet) -> None:
        """Give up the bases of these envs."""
        for env in members(envs):
            self.since[env], self.checkpoints[env] = NEVER, ()

    def trim(self) -> None:
        """Give up the episodes that are over the cap, and drop the entries that no base needs."""
        if self.episodes and self._cap is not None and self._bytes > self._cap:
            self.since[self.since < self._oldest_within(self._cap)] = NEVER
        order = self.since.argsort()[::-1]
        later, needing, kept = [*zip(self.since[order].tolist(), order.tolist(), strict=True)], 0, []
        for entry in self.log:
            end = entry.position + entry.request.steps
            while later and later[-1][0] < end:
                needing |= 1 << later.pop()[1]
            if entry.answered.bits & needing:
                kept.append(entry)
        self.log, self._bytes = kept, sum([_ENTRY_BYTES + entry.size for entry in kept])
        self._trim_at = self._bytes * _TRIM_GROWTH + _TRIM_BYTES

    def _oldest_within(self, cap: int) -> np.ndarray:
        """Return for each env the position from which its batch's steps take no more bytes than the cap."""
        spent, oldest = np.zeros((2, len(self.since)))
        for position, request, answered, _, size in reversed(self.log):
            spent[answered.index] += _ENTRY_BYTES + size / answered.count * self._batch_sizes[answered.index]
            oldest[(spent > cap) & (oldest == 0)] = position + request.steps
        return oldest


def new_seed() -> int:
    return secrets.randbits(31)  # Some simulators take no more bits.
