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

from zmqvec.client.balance.loads import BatchLoad, Offer, by_worker, time_to_finish

# What it is taken to cost, as a share of the step, to have twice the batches that the cores can use.
EXTRA_BATCHES_COST = 0.18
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
            time = max(
                time, host.slowness * time_to_finish([self.work(b) for b in batches], host.offer.cores)
            )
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
            return self._evacuate() if self.leaving else None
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
            return best or self._evacuate()
        return best if best and self.cost(best)[1] <= most else None

    def with_trials(self, workers: Sequence[str]) -> list[BatchLoad]:
        """Return a layout in which each of these workers has one env, or a small indivisible batch."""
        rooms, layout = self.rooms(), set(self.batches)
        donors = [batch for batch in self.batches if batch.movable]
        donors.sort(key=lambda b: (b.divisible, len(b.envs) if b.divisible else -len(b.envs)), reverse=True)
        for worker in workers:
            for index, batch in enumerate(donors):
                lent, kept = _cut(batch, 1 if batch.divisible else len(batch.envs), tail=True)
                home = rooms[batch.worker]
                if rooms[worker].largest(batch.origin) < len(lent.envs):
                    continue
                if home.largest(batch.origin, replacing=True) >= len(kept.envs):
                    layout.remove(donors.pop(index))
                    layout.add(rooms[worker].open(lent))
                    home.ours -= 1
                    if kept.envs:
                        layout.add(home.open(kept))
                    break
        return sorted(layout, key=lambda batch: batch.envs.start)

    def _evacuate(self) -> list[BatchLoad]:
        """When no layout has room for all that is on draining workers, move the batches that fit whole."""
        able = [room for room in self.rooms().values() if room.batches > 0 and not room.offer.draining]
        moved = {}
        for batch in self.leaving:
            if fitting := [room for room in able if room.largest(batch.origin) >= len(batch.envs)]:
                moved[batch] = min(fitting, key=lambda room: room.ours / room.offer.cores).open(batch)
        return [moved.get(batch, batch) for batch in self.batches]

    def rooms(self) -> dict[str, _Room]:
        rooms = {w: _Room(h.offer, h.offer.free_envs, h.offer.free_batches) for w, h in self.hosts.items()}
        for batch in self.batches:
            rooms[batch.worker].ours += 1
        return rooms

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

    def open(self, batch: BatchLoad) -> BatchLoad:
        """Take room for a new batch with these envs, and return it."""
        self.envs -= len(batch.envs)
        self.batches -= 1
        self.ours += 1
        return BatchLoad(batch.envs, self.offer.worker, None, batch.origin, True, batch.divisible)


@dataclass(slots=True, order=True)
class _Core:
    """Cores sort by the work that they can still take, the most first."""

    overload: float  # Its work, less the most that fits in the time limit.
    number: int
    room: _Room = field(compare=False)
    idle: bool = field(default=True, compare=False)

    def fits(self, weight: float) -> int:
        return int(1e-9 - self.overload / weight)


class _Packer:
    """One attempt at a layout in which no core works for longer than `limit`."""

    def __init__(self, pool: Pool, limit: float) -> None:
        self._pool, self._limit = pool, limit
        self._cores: dict[str, list[_Core]] = {}  # A heap for each worker.
        for worker, room in pool.rooms().items():
            _, slowness, cores = pool.hosts[worker]
            first = len(self._cores) << 16
            self._cores[worker] = [_Core(-limit / slowness, first + n, room) for n in range(cores)]
        self._placed: dict[int, tuple[BatchLoad, _Core, bool]] = {}  # By first env. True: it must be opened.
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
        hosted = by_worker(batch for batch, _, _ in self._placed.values())
        layout = [batch for worker in hosted for batch in self._even_out(worker, hosted[worker])]
        return sorted(layout, key=lambda batch: batch.envs.start)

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
                and core.idle
                and (size := min(fits, core.room.largest(batch.origin, replacing=True))) > 0
            ):
                # An origin's last part keeps its tail, so what it sheds lies beside what the others shed.
                last = (
                    batch.envs.start != firsts[batch.origin]
                    and origin_at.get(batch.envs.stop) != batch.origin
                )
                kept, rest = _cut(batch, size, tail=last)
                core.room.ours -= 1
                self._place(kept, core, new=True)
                loose.append(rest)
            else:
                core.room.ours -= 1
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
        core.overload += self._pool.work(batch)
        core.idle = False
        if new:
            batch = core.room.open(batch)
        self._placed[batch.envs.start] = batch, core, new
        self._ends[batch.envs.stop] = batch.envs.start

    def _even_out(self, worker: str, batches: list[BatchLoad]) -> list[BatchLoad]:
        """Halve large batches that lie among many small ones, as nothing gives them a core of their own."""
        pool, (offer, slowness, _) = self._pool, self._pool.hosts[worker]
        while len(batches) > offer.cores:
            largest = max(batches, key=pool.work)
            works = [pool.work(batch) for batch in batches]
            room, size = self._cores[worker][0].room, len(largest.envs)
            if (
                slowness * time_to_finish(works, offer.cores) <= self._limit * PRECISION
                or pool.work(largest) * len(works) < 1.3 * sum(works)
                or not (largest.movable and largest.divisible and size > 1)
                or room.batches < 2
                or room.largest(largest.origin) < size
            ):
                break
            batches.remove(largest)
            room.ours -= 1
            batches += map(room.open, _cut(largest, size // 2, tail=False))
        return batches


def _cut(batch: BatchLoad, size: int, *, tail: bool) -> tuple[BatchLoad, BatchLoad]:
    """Return `size` envs from the head or the tail of a batch, and the rest."""
    envs = batch.envs
    part, rest = (envs[-size:], envs[:-size]) if tail else (envs[:size], envs[size:])
    return BatchLoad(part, *batch[1:]), BatchLoad(rest, *batch[1:])


def _joinable(one: BatchLoad, other: BatchLoad) -> bool:
    return one.origin == other.origin and one.divisible and other.divisible and one.movable and other.movable
