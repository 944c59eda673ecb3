"""Deciding how many envs go to which worker, in which batches. No I/O."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from zmqvec.client.options import Options, Remote
from zmqvec.client.worker_info import Entry, WorkerInfo
from zmqvec.errors import RefusedError


@dataclass
class Share:
    """One worker's part of the vector env."""

    remote: Remote
    worker: WorkerInfo
    entry: Entry
    num_envs: int = 0

    def room(self, *, now: bool) -> int:
        envs, batches = self.worker.free if now else self.worker.capacity
        return min(envs, batches * self.entry.max_batch_envs)

    def batch_sizes(self, options: Options) -> list[int]:
        if not self.num_envs:
            return []
        least = -(-self.num_envs // self.entry.max_batch_envs)
        wanted = self.remote.processes or options.processes
        if not wanted:
            wanted = min(self.worker.cores, self.worker.free[1] or self.worker.capacity[1])
        count = min(max(wanted, least), self.num_envs)
        return [self.num_envs // count + (batch < self.num_envs % count) for batch in range(count)]


def divide(groups: Sequence[Sequence[Share]], total: int | None) -> None:
    """Set each share's `num_envs`. A group is the workers of one Remote."""
    rest: list[Share] = []
    for group in groups:
        remote = group[0].remote
        listed = len(remote.env_kwargs) if isinstance(remote.env_kwargs, list | tuple) else None
        if own := remote.num_envs or listed:
            _spread(group, own)
        else:
            rest += group
    if total is None:
        for share in rest:
            share.num_envs = share.entry.num_envs
        return
    fixed = sum(share.num_envs for group in groups for share in group)
    if fixed > total or (fixed < total and not rest):
        raise ValueError(f"num_envs is {total}, but the Remotes' own num_envs add up to {fixed}")
    _spread(rest, total - fixed)


def _spread(shares: Sequence[Share], total: int) -> None:
    """Deal envs out in proportion to cores: within the free room if that is enough, else within capacity."""
    for now in (True, False):
        rooms = [share.room(now=now) for share in shares]
        if sum(rooms) >= total:
            break
    else:
        figures = ", ".join(
            f"{share.worker.address} takes {room}" for share, room in zip(shares, rooms, strict=True)
        )
        raise RefusedError(
            f"no room for {total} envs: {figures} at most. Ask for fewer, add workers, or raise --max-envs, "
            "--max-runners and their -per-client forms",
            worker=str(shares[0].worker.address),
        )
    # Each env goes to the worker that has the fewest per core.
    heap = [(0.5 / share.worker.cores, index) for index, share in enumerate(shares) if rooms[index]]
    heapq.heapify(heap)
    for _ in range(total):
        index = heapq.heappop(heap)[1]
        share = shares[index]
        share.num_envs += 1
        if share.num_envs < rooms[index]:
            heapq.heappush(heap, ((share.num_envs + 0.5) / share.worker.cores, index))
