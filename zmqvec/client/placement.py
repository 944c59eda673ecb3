"""Deciding how many envs go to which worker, in which batches. No I/O."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zmqvec.client.options import Options, Remote, own_num_envs
from zmqvec.client.worker_info import Entry, WorkerInfo
from zmqvec.errors import RefusedError, printable


@dataclass
class Share:
    """One worker's part of one Remote's envs. The worker is another's if the Remote's own is down.

    Attributes:
        fraction: Its part of our envs on that worker, and so of the runners that we use there by default.
    """

    remote: Remote
    worker: WorkerInfo
    entry: Entry
    num_envs: int = 0
    fraction: float = 1.0

    def room(self, *, now: bool) -> int:
        envs, batches = self.worker.free if now else self.worker.capacity
        return min(envs, batches * self.entry.max_batch_envs)

    def batch_sizes(self, options: Options) -> list[int]:
        if not self.num_envs:
            return []
        least = -(-self.num_envs // self.entry.max_batch_envs)
        wanted = self.remote.processes or options.processes
        if not wanted:
            runners = min(self.worker.cores, self.worker.free[1] or self.worker.capacity[1])
            wanted = int(runners * self.fraction)
        count = min(max(wanted, least), self.num_envs)
        return [self.num_envs // count + (batch < self.num_envs % count) for batch in range(count)]


def divide(groups: Sequence[Sequence[Share]], total: int | None) -> None:
    """Set each share's `num_envs`. A group is the workers of one Remote."""
    rest: list[Share] = []
    for group in groups:
        if own := own_num_envs(group[0].remote):
            _spread(group, own)
        else:
            rest += group
    if total is None:
        for share in rest:
            share.num_envs = share.entry.num_envs
        return
    fixed = sum(share.num_envs for group in groups for share in group)
    _spread(rest, _left_over(total, fixed, bool(rest)))


def _left_over(total: int, fixed: int, has_takers: bool) -> int:
    if fixed > total or (fixed < total and not has_takers):
        raise ValueError(f"num_envs is {total}, but the Remotes' own num_envs add up to {fixed}")
    return total - fixed


def fixed_counts(remotes: Sequence[Remote], total: int | None) -> list[int]:
    """Return how many env ids each Remote stands for under `min_workers`, whoever answers.

    Those without a number of their own count for equal parts of the rest. That only settles at which ids the
    others' envs lie: the rest runs on whichever of these workers answer.
    """
    counts = [own_num_envs(remote) for remote in remotes]
    for remote, count in zip(remotes, counts, strict=True):
        if not count and (remote.seed is not None or remote.env_kwargs):
            raise ValueError(
                f"with min_workers, Remote({remote.address!r}) needs its own num_envs, so that the same envs "
                "get its seed and env_kwargs whoever answers"
            )
    takers, fixed = counts.count(None), sum(count or 0 for count in counts)
    if total is None and (takers or not remotes):
        raise ValueError("min_workers needs num_envs, so that the vector does not depend on who answers")
    rest = _left_over(fixed if total is None else total, fixed, bool(takers) or not remotes)
    parts = (rest // takers + (taker < rest % takers) for taker in range(takers))
    return [count or next(parts) for count in counts]


def divide_among(
    present: Sequence[tuple[Remote, Sequence[WorkerInfo]]], total: int | None, env: str | None
) -> list[list[Share]]:
    """As `divide`, when some Remotes have no worker. Returns the groups in the order of their env ids."""
    counts = fixed_counts([remote for remote, _ in present], total)
    own = [[Share(remote, worker, worker.entry(env)) for worker in workers] for remote, workers in present]
    if len(names := {share.entry.name for group in own for share in group}) > 1:
        raise ValueError(
            f"with min_workers, pass env=, since the workers serve {printable(' and '.join(sorted(names)))}"
        )
    numbered = [bool(own_num_envs(remote)) for remote, _ in present]
    taken = Counter[str]()

    def place(candidates: Sequence[Share], count: int) -> list[Share]:
        shares = [*{each.worker.worker_id: replace(each) for each in candidates}.values()]
        _spread(shares, count, taken)
        taken.update({share.worker.worker_id: share.num_envs for share in shares})
        return [share for share in shares if share.num_envs]

    everyone = [share for group in own for share in group]
    groups = {at: place(group, counts[at]) for at, group in enumerate(own) if numbered[at] and group}
    plain = [at for at in range(len(own)) if not numbered[at]]
    takers = [share for at in plain for share in own[at]] or [
        replace(share, remote=Remote(share.remote.address)) for share in everyone
    ]
    rest = place(takers, sum(counts[at] for at in plain))
    for at, (remote, workers) in enumerate(present):
        if numbered[at] and not workers:
            groups[at] = place([replace(share, remote=remote) for share in everyone], counts[at])
    result = []
    for is_numbered, run in itertools.groupby(range(len(own)), numbered.__getitem__):
        if is_numbered:
            result += [groups[at] for at in run]
        else:
            result += [[share] for share in _take(rest, sum(counts[at] for at in run))]
    for share in itertools.chain(*result):
        share.fraction = share.num_envs / taken[share.worker.worker_id]
    return result


def _take(shares: list[Share], count: int) -> list[Share]:
    """Remove the first `count` envs from a list of shares, and return them."""
    taken = []
    while count:
        taken.append(replace(shares[0], num_envs=min(shares[0].num_envs, count)))
        count, shares[0].num_envs = count - taken[-1].num_envs, shares[0].num_envs - taken[-1].num_envs
        if not shares[0].num_envs:
            del shares[0]
    return taken


def _spread(shares: Sequence[Share], total: int, taken: Counter[str] | None = None) -> None:
    """Deal envs out in proportion to cores: within the free room if that is enough, else within capacity.

    `taken` has the envs that each worker was given before, by its id.
    """
    before = [taken[share.worker.worker_id] if taken else 0 for share in shares]
    for now in (True, False):
        rooms = [max(share.room(now=now) - used, 0) for share, used in zip(shares, before, strict=True)]
        if sum(rooms) >= total:
            break
    else:
        figures = ", ".join(
            f"{share.worker.address} takes {room}" for share, room in zip(shares, rooms, strict=True)
        )
        raise RefusedError(
            f"no room for {total} envs: {figures} at most. Ask for fewer, add workers, or raise --max-envs, "
            "--max-runners and their -per-client forms. Waiting with wait= cannot help",
            worker=str(shares[0].worker.address),
        )
    # Each env goes to the worker that has the fewest per core.
    heap = [((before[at] + 0.5) / share.worker.cores, at) for at, share in enumerate(shares) if rooms[at]]
    heapq.heapify(heap)
    for _ in range(total):
        index = heapq.heappop(heap)[1]
        share = shares[index]
        share.num_envs += 1
        if share.num_envs < rooms[index]:
            heapq.heappush(heap, ((before[index] + share.num_envs + 0.5) / share.worker.cores, index))
