"""Finding a layout whose step is short, and that differs little from the current one.

`_Packer` fills each core up to a time limit, leaving batches where they are if they fit. `Pool.best_layout`
searches for the limit. Times are in steps of a typical env on a typical worker.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zmqvec.client.balance.loads import BatchLoad, Offer, busiest_core, by_worker

# What it is taken to cost, as a share of the step, to have twice the batches that the cores can use.
EXTRA_BATCHES_COST = 0.25
PRECISION = 1.03  # Of the search for the time limit.


class Host(NamedTuple):
    """A worker, as it is believed to be."""

    offer: Offer
    slowness: float
    cores: int  # Those that we may fill.


class Pool:
    """The batches on workers that answered, in the order of their envs, and those workers."""

    def __init__(
        self, batches: Sequence[BatchLoad], hosts: Mapping[str, Host], weights: Mapping[int, float]
    ) -> None:
        self.batches = sorted((b for b in batches if b.worker in hosts), key=lambda b: b.envs.start)
        self.hosts = hosts
        self.weights = weights
        self.leaving = [b for b in self.batches if b.movable and hosts[b.worker].offer.draining]
        self._origins = len({batch.origin for batch in self.batches})

    def work(self, batch: BatchLoad) -> float:
        return len(batch.envs) * self.weights.get(batch.origin, 1.0)

    def cost(self, layout: Sequence[BatchLoad]) -> tuple[float, float]:
        """Return a layout's step time, and that time with a charge for batches that have no core to use."""
        time, cores = 0.0, 0
        for worker, batches in by_worker(layout).items():
            host = self.hosts[worker]
            time = max(time, host.slowness * busiest_core([self.work(b) for b in batches], host.offer.cores))
            cores += min(host.offer.cores, len(batches))
        needed = max(cores, self._origins)
        return time, time * (1 + EXTRA_BATCHES_COST * (len(layout) - needed) / needed)

    def best_layout(self, gain: float) -> list[BatchLoad] | None:
        """Return a layout that empties the draining workers, or else one that costs `gain` times less."""
        time, cost = self.cost(self.batches)
        total = sum(map(self.work, self.batches))
        used = {batch.worker for batch in self.batches}
        usable = [h for w, h in self.hosts.items() if not h.offer.draining and (h.offer.origins or w in used)]
        speed = sum(host.cores / host.slowness for host in usable)
        if not speed:
            return None
        ideal = total / speed
        most = total * max(host.slowness for host in usable) if self.leaving else cost / gain
        if most < ideal:
            return None
        layouts = self._search(ideal, most, rejoin=False)
        if len(self.batches) > self._origins and (layouts or cost > time):
            layouts += self._search(ideal, most, rejoin=True)
        # Among equals the first wins, which is one that moves less.
        best = min(layouts, key=lambda layout: round(self.cost(layout)[1], 9), default=None)
        if self.leaving:
            return best or _Packer(self, math.inf).evacuate()
        return best if best and self.cost(best)[1] <= most else None

    def _search(self, low: float, high: float, *, rejoin: bool) -> list[list[BatchLoad]]:
        """Bisect for the lowest limit that can be met. Return the layouts on the way, the fastest first."""
        layouts: list[list[BatchLoad]] = []
        limit = high
        while True:
            if layout := _Packer(self, limit).pack(rejoin=rejoin):
                layouts.insert(0, layout)
                high = min(limit, self.cost(layout)[0])
            else:
                low = limit
            if high <= low * PRECISION:
                return layouts
            limit = math.sqrt(low * high)


@dataclass(slots=True)
class _Room:
    """What a worker can still take."""

    offer: Offer
    envs: int
    batches: int
    ours: int = 0

    def largest(self, origin: int, *, replacing: bool = False) -> int:
        """Return the size of the largest batch that can be opened, maybe in place of one that was counted."""
        offer = self.offer
        if offer.draining or origin not in offer.origins or self.batches < 1:
            return 0
        if offer.max_batches is not None and self.ours - replacing >= offer.max_batches:
            return 0
        return min(self.envs, offer.max_batch_envs)


@dataclass(slots=True, order=True)
class _Core:
    """Cores sort by the work that they can still take, the most first."""

    overload: float  # Its work, less the most that fits in the time limit.
    number: int
    room: _Room = field(compare=False)

    def fits(self, weight: float) -> int:
        return int(min(1e-9 - self.overload / weight, 1e9))


class _Packer:
    """One attempt at a layout in which no core works for longer than `limit`."""

    def __init__(self, pool: Pool, limit: float) -> None:
        self._pool = pool
        self._cores: dict[str, list[_Core]] = {}  # A heap for each worker.
        for worker, (offer, slowness, cores) in pool.hosts.items():
            room = _Room(offer, offer.free_envs, offer.free_batches)
            first = len(self._cores) << 16
            self._cores[worker] = [_Core(-limit / slowness, first + n, room) for n in range(cores)]
        self._placed: dict[
            int, tuple[BatchLoad, _Core, bool]
        ] = {}  # By first env. True if it must be opened.
        self._ends: dict[int, int] = {}  # The first env of a placed batch, by the end of its range.

    def pack(self, *, rejoin: bool) -> list[BatchLoad] | None:
        """With `rejoin`, only each origin's largest batch may stay, and it grows over the other parts."""
        loose = [rest for batch in self._merge(self._keep(rejoin)) if (rest := self._join(batch, rejoin))]
        groups: dict[frozenset[int], list[_Core]] = {}
        for worker, cores in self._cores.items():
            groups.setdefault(self._pool.hosts[worker].offer.origins, []).extend(cores)
        for heap in groups.values():
            heapq.heapify(heap)
        for batch in sorted(loose, key=lambda batch: (batch.divisible, -self._pool.work(batch))):
            if not self._spread(batch, [heap for origins, heap in groups.items() if batch.origin in origins]):
                return None
        return self._layout()

    def evacuate(self) -> list[BatchLoad]:
        """When there is no room for all that is on draining workers, move the batches that fit whole."""
        leaving = set(self._pool.leaving)
        for batch in self._pool.batches:
            if batch not in leaving:
                self._place(batch, self._cores[batch.worker][0], new=False)
        firsts = [cores[0] for cores in self._cores.values() if cores]
        able = [core for core in firsts if core.room.batches > 0 and not core.room.offer.draining]
        for batch in self._pool.leaving:
            fitting = [core for core in able if core.room.largest(batch.origin) >= len(batch.envs)]
            core = min(fitting, key=lambda core: core.room.ours / core.room.offer.cores, default=None)
            self._place(batch, core or self._cores[batch.worker][0], new=core is not None)
        return self._layout()

    def _keep(self, rejoin: bool) -> list[BatchLoad]:
        """Leave on each worker what fits there, and return the rest."""
        pool, loose, anchored = self._pool, [], set()
        origin_at = {batch.envs.start: batch.origin for batch in pool.batches}
        firsts = {batch.origin: batch.envs.start for batch in reversed(pool.batches)}
        for batch in sorted(pool.batches, key=lambda batch: (batch.movable, -pool.work(batch))):
            cores = self._cores[batch.worker]
            core, size = cores[0], len(batch.envs)
            fits = core.fits(pool.weights.get(batch.origin, 1.0))
            offer = core.room.offer
            extra = rejoin and batch.divisible and batch.origin in anchored
            if not batch.movable or (fits >= size and not offer.draining and not extra):
                self._place(batch, core, new=False)
            elif (
                batch.divisible
                and not extra
                and core.room.ours < len(cores)
                and (size := min(fits, core.room.largest(batch.origin))) > 0
            ):
                # An origin's last part keeps its tail, so what it sheds lies beside what the others shed.
                last = (
                    batch.envs.start != firsts[batch.origin]
                    and origin_at.get(batch.envs.stop) != batch.origin
                )
                kept, rest = _cut(batch, size, tail=last)
                self._place(kept, core, new=True)
                loose.append(rest)
            else:
                loose.append(batch)
                continue
            anchored.add(batch.origin)
            heapq.heapreplace(cores, core)
        return loose

    @staticmethod
    def _merge(loose: list[BatchLoad]) -> list[BatchLoad]:
        merged: list[BatchLoad] = []
        for batch in sorted(loose, key=lambda batch: batch.envs.start):
            if merged and merged[-1].envs.stop == batch.envs.start and _joinable(merged[-1], batch):
                merged[-1] = batch._replace(envs=range(merged[-1].envs.start, batch.envs.stop))
            else:
                merged.append(batch)
        return merged

    def _join(self, batch: BatchLoad, partly: bool) -> BatchLoad | None:
        """Give envs to the placed batches on either side, if they take all or `partly`. Return the rest."""
        weight = self._pool.weights.get(batch.origin, 1.0)
        for start in (self._ends.get(batch.envs.start), batch.envs.stop):
            if start is None or start not in self._placed:
                continue
            neighbour, core, new = self._placed[start]
            if new or not _joinable(neighbour, batch):  # A new one was cut to fill its core.
                continue
            spare = core.room.largest(batch.origin, replacing=True) - len(neighbour.envs)
            size = min(core.fits(weight), spare, len(batch.envs))
            if size < (1 if partly else len(batch.envs)):
                continue
            taken, batch = _cut(batch, size, tail=start == batch.envs.stop)
            del self._placed[start], self._ends[neighbour.envs.stop]
            core.overload -= self._pool.work(neighbour)
            core.room.ours -= 1
            envs = range(min(start, taken.envs.start), max(neighbour.envs.stop, taken.envs.stop))
            self._place(neighbour._replace(envs=envs), core, new=True)
            if not batch.envs:
                return None
        return batch

    def _spread(self, batch: BatchLoad, heaps: list[list[_Core]]) -> bool:
        """Put envs on the cores with the most room, in as few parts as fit. Return whether all did."""
        weight = self._pool.weights.get(batch.origin, 1.0)
        passed = []
        while batch.envs:
            heap = min(filter(None, heaps), key=lambda heap: heap[0], default=None)
            least = 1 if batch.divisible else len(batch.envs)
            if heap is None or heap[0].fits(weight) < least:
                return False
            core = heapq.heappop(heap)
            size = min(core.fits(weight), core.room.largest(batch.origin), len(batch.envs))
            if size >= least:
                part, batch = _cut(batch, size, tail=False)
                self._place(part, core, new=True)
                heapq.heappush(heap, core)
            elif size > 0:  # Its worker may still take a smaller batch.
                passed.append((heap, core))
        for heap, core in passed:
            heapq.heappush(heap, core)
        return True

    def _place(self, batch: BatchLoad, core: _Core, *, new: bool) -> None:
        room = core.room
        core.overload += self._pool.work(batch)
        room.ours += 1
        if new:
            room.envs -= len(batch.envs)
            room.batches -= 1
            batch = BatchLoad(batch.envs, room.offer.worker, None, batch.origin, True, batch.divisible)
        self._placed[batch.envs.start] = batch, core, new
        self._ends[batch.envs.stop] = batch.envs.start

    def _layout(self) -> list[BatchLoad]:
        return [self._placed[start][0] for start in sorted(self._placed)]


def _cut(batch: BatchLoad, size: int, *, tail: bool) -> tuple[BatchLoad, BatchLoad]:
    """Return `size` envs from the head or the tail of a batch, and the rest."""
    envs = batch.envs
    part, rest = (envs[-size:], envs[:-size]) if tail else (envs[:size], envs[size:])
    return BatchLoad(part, *batch[1:]), BatchLoad(rest, *batch[1:])


def _joinable(one: BatchLoad, other: BatchLoad) -> bool:
    return one.origin == other.origin and one.divisible and other.divisible and one.movable and other.movable
