"""Deciding how many envs go to which worker, in which batches. No I/O."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from zmqvec.client.options import Options, Remote, Tasks, own_num_envs
from zmqvec.client.worker_info import Alone, Entry, WorkerInfo
from zmqvec.errors import RefusedError, printable

Answered = Sequence[tuple[Remote, Sequence[WorkerInfo]]]  # Each Remote, with its workers that answered.


@dataclass
class Share:
    """One worker's part of one Remote's envs. The worker is another's if the Remote's own is down.

    Attributes:
        fraction: Its part of our envs on that worker, and so of the runners that we use there by default.
        fraction_of_remote: Its part of that Remote's envs there, and so of a given `processes`.
        together: Its envs are one native env whose results depend on its size, so by default it is not split.
    """

    remote: Remote
    worker: WorkerInfo
    entry: Entry
    num_envs: int = 0
    fraction: float = 1.0
    fraction_of_remote: float = 1.0
    together: bool = False

    def room(self, *, now: bool) -> int:
        envs, batches = self.worker.free if now else self.worker.capacity
        return min(envs, batches * self.entry.max_batch_envs)

    def batch_sizes(self, options: Options) -> list[int]:
        if not self.num_envs:
            return []
        count = self.batches_wanted(options)
        if self.entry.alone and not options.share and count < self.num_envs:
            self._check_room_for_each(self.entry.alone, options)
            count = self.num_envs
        return [self.num_envs // count + (batch < self.num_envs % count) for batch in range(count)]

    def batches_wanted(self, options: Options) -> int:
        """Return the number of batches for envs that can share a process."""
        least = -(-self.num_envs // self.entry.max_batch_envs)
        if given := self.remote.processes or options.processes:
            wanted = int(given * self.fraction_of_remote)
        else:
            runners = min(self.worker.cores, self.worker.free[1] or self.worker.capacity[1])
            wanted = 1 if self.together else int(runners * self.fraction)
        return min(max(wanted, least), self.num_envs)

    def _check_room_for_each(self, alone: Alone, options: Options) -> None:
        if given := self.remote.processes or options.processes:
            obstacle = f"processes is {given}. Leave that out"
        elif self.num_envs > self.worker.capacity[1]:
            obstacle = (
                f"the worker gives a client {self.worker.capacity[1]} processes (--max-runners). Raise that"
            )
        elif self.num_envs > alone.max_batches:
            obstacle = f"the machine's memory holds about {alone.max_batches}. Ask for fewer"
        else:
            return
        raise RefusedError(
            f"each of {self.num_envs} envs needs a process of its own, since {alone.cause}. "
            f"But {obstacle}, or pass share=True if the envs may share all their state",
            worker=str(self.worker.address),
        )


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
    """Return how many env ids each Remote stands for under `min_workers` or a list of tasks.

    Those without a number of their own count for equal parts of the rest. That only settles at which ids the
    others' envs lie: the rest runs on whichever of these workers answer.
    """
    counts = [own_num_envs(remote) for remote in remotes]
    for remote, count in zip(remotes, counts, strict=True):
        if not count and (remote.seed is not None or remote.env_kwargs or remote.env):
            raise ValueError(
                f"with min_workers or a list as env, Remote({remote.address!r}) needs its own num_envs, so "
                "that the same envs get its seed, env and env_kwargs whoever hosts them"
            )
    takers, fixed = counts.count(None), sum(count or 0 for count in counts)
    if total is None and (takers or not remotes):
        raise ValueError("min_workers needs num_envs, so that the vector does not depend on who answers")
    rest = _left_over(fixed if total is None else total, fixed, bool(takers) or not remotes)
    parts = (rest // takers + (taker < rest % takers) for taker in range(takers))
    return [count or next(parts) for count in counts]


class _Run(NamedTuple):
    """Neighbouring env ids that have one task, and belong to one Remote or else to none in particular."""

    owner: int | None  # The Remote's place in the list.
    task: str
    size: int


def divide_among(
    present: Answered, total: int | None, env: Tasks, *, stand_ins: bool = True
) -> list[list[Share]]:
    """As `divide`, when some Remotes have no worker, or `env` lists a task for each env.

    Returns the groups in the order of their env ids. A share has one task.

    Args:
        stand_ins: Other workers may take the envs of a Remote whose own cannot.
    """
    runs = _runs(present, total, env)
    hosts = [_hosts(present, run, stand_ins=stand_ins) for run in runs]
    # Runs that the same workers can take are dealt out as one, so that few of them are cut between workers.
    lots: dict[tuple[int | None, tuple[str, ...]], list[int]] = {}
    for number, (run, own) in enumerate(zip(runs, hosts, strict=True)):
        lots.setdefault((run.owner, tuple(share.worker.worker_id for share in own)), []).append(number)

    def freedom(lot: tuple[int | None, tuple[str, ...]]) -> tuple[int, int]:
        """Lots that have less choice are dealt first."""
        owner, workers = lot
        return (1, len(workers)) if owner is None else (0 if present[owner][1] else 2, 0)

    taken, shares = Counter[str](), [list[Share]() for _ in runs]
    for lot in sorted(lots, key=freedom):
        dealt = hosts[lots[lot][0]]
        _spread(dealt, sum(runs[number].size for number in lots[lot]), taken)
        taken.update({share.worker.worker_id: share.num_envs for share in dealt})
        dealt = [share for share in dealt if share.num_envs]
        for number in lots[lot]:
            shares[number] = _take(dealt, runs[number].size)
    groups: list[list[Share]] = []
    of_remote = Counter[tuple[int | None, str]]()
    for run, own in zip(runs, shares, strict=True):
        of_remote.update({(run.owner, share.worker.worker_id): share.num_envs for share in own})
    for number, (run, own) in enumerate(zip(runs, shares, strict=True)):
        for share in own:
            share.entry = share.worker.entry(run.task)
            share.fraction = share.num_envs / taken[share.worker.worker_id]
            share.fraction_of_remote = share.num_envs / of_remote[run.owner, share.worker.worker_id]
        if run.owner is None:
            groups += [[share] for share in own]
        elif number and runs[number - 1].owner == run.owner:
            groups[-1] += own
        else:
            groups.append(own)
    return groups


def _runs(present: Answered, total: int | None, env: Tasks) -> list[_Run]:
    owners: list[int | None] = []
    for at, count in enumerate(fixed_counts([remote for remote, _ in present], total)):
        owners += [at if own_num_envs(present[at][0]) else None] * count
    if isinstance(env, tuple):
        tasks: Sequence[str | None] = env
    else:
        tasks = [env if owner is None else present[owner][0].env or env for owner in owners]
    return [
        _Run(owner, task or _only_task(present), len([*same]))
        for (owner, task), same in itertools.groupby(zip(owners, tasks, strict=True))
    ]


def _only_task(present: Answered) -> str:
    """Return the env that is meant where none was named."""
    unnamed = [worker for remote, workers in present if not remote.env for worker in workers]
    names = {worker.entry(None).name for worker in unnamed} or {
        entry.name for _, workers in present for worker in workers for entry in worker.catalog
    }
    if len(names) > 1:
        raise ValueError(
            f"with min_workers, pass env=, since the workers serve {printable(' and '.join(sorted(names)))}"
        )
    return names.pop()


def _hosts(present: Answered, run: _Run, *, stand_ins: bool) -> list[Share]:
    """Return an empty share for each worker that may take a run. Raises RefusedError if there is none."""
    everyone = [(remote, worker) for remote, workers in present for worker in workers]
    if run.owner is None:
        own = [(remote, worker) for remote, worker in everyone if not own_num_envs(remote)]
        others = [(Remote(remote.address), worker) for remote, worker in everyone]
    else:
        remote, workers = present[run.owner]
        own, others = [(remote, each) for each in workers], [(remote, each) for _, each in everyone]
    for pairs in (own, others) if stand_ins else (own,):
        serving = {
            worker.worker_id: Share(remote, worker, worker.entry(run.task))
            for remote, worker in pairs
            if any(entry.name == run.task for entry in worker.catalog)
        }
        if serving:
            return [*serving.values()]
    (own or others)[0][1].entry(run.task)  # This raises, and says what that worker does serve.
    raise AssertionError(run)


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
