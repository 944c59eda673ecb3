"""Deciding which envs move: share them by each worker's measured speed, with damping. No I/O and no clock.

A batch's step is expected to take its envs, times its origin's cost, times its worker's slowness, times a
scale that each round finds anew. Layouts are planned from those estimates, which stay exactly as they are
until the times disagree round after round. So neither noise nor a cost that changes everywhere moves an env.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median, median_low
from typing import NamedTuple

_NOISE = 1.5  # A time within this factor of the expected one agrees with it.
_TRIFLE_SECONDS = 0.0005  # So does one this close, since waking a runner can take as long.
_PROOF, _MOST_PER_ROUND = 14.0, 5.0  # Of evidence. So one stall, however long, proves nothing.
_FAR_SLOWER = 4.0  # From here on a worker is named in a warning, and its share is cut with a margin.
_BUSIER = 0.3  # Where other clients use this share of the cores more than on our workers, they keep them.
_GAIN = 1.1  # How many times cheaper a layout must be, to be worth moving to.
_EXTRA_BATCHES_COST = 0.18  # The share of a step charged for twice the batches that the cores can use.
_RETRY_SECONDS, _RETRY_STEPS, _LONGEST_RETRY_SECONDS = 60.0, 50, 3600.0
_CALMING_SECONDS = 600.0  # In which one plan's unrest fades.
_Factors = Mapping[str | int, float]  # By a worker's name, or by an origin.


class BatchLoad(NamedTuple):
    envs: range
    worker: str
    step_seconds: float | None  # The mean in the runner since the last round, with any waiting for a core.
    origin: int  # Envs of different origins never share a batch.
    movable: bool
    divisible: bool  # If not, it moves whole and is never joined.


class Offer(NamedTuple):
    """One worker that answered."""

    worker: str
    instance: str  # Changes when the worker restarts.
    cores: int
    busy_cores: float  # Used by other clients lately.
    free_envs: int  # Room now. A move needs room for its new batches while the old ones are still open.
    free_batches: int
    max_batch_envs: int
    max_batches: int | None  # The user's `processes`: the most batches of ours here.
    origins: frozenset[int]  # Those that it can take, or none if it is avoided. Share equal sets, for speed.
    draining: bool


class Move(NamedTuple):
    """Neighbouring batches of one origin, and the batches that replace them, each with its worker."""

    old: tuple[range, ...]
    new: tuple[tuple[range, str], ...]
    reason: str


class _Worker(NamedTuple):
    instance: str
    busy: float = 0.0  # The share of its cores that other clients used lately.
    retries: int = 0
    retry_at: float = 0.0  # If it is slow and still empty then, its speed is forgotten.


class Memory(NamedTuple):
    """What one round hands to the next."""

    workers: Mapping[str, _Worker] = {}
    factors: Mapping[str | int, float] = {}  # A worker's slowness, or an origin's cost. The typical one is 1.
    doubts: Mapping[str | int, Sequence[float]] = {}  # Its latest log errors, while all disagree one way.
    seconds: Mapping[tuple[range, str], float | None] = {}  # Of each batch, for rounds shorter than a step.
    unrest: float = 0.0  # Each plan adds 1 and so doubles the pause, until a worker comes or goes.
    planned_at: float = -math.inf
    settled: object = None  # All inputs but the timings, if the last search found nothing better.


def plan(
    batches: Sequence[BatchLoad], offers: Sequence[Offer], memory: Memory, now: float, *, eager: bool = False
) -> tuple[list[Move], Memory]:
    """Return the moves to carry out together, and the memory for the next round, about a second later.

    `eager` trusts one round's times and skips the pause. Batches on a worker that is not in `offers` stay.
    """
    offered = {offer.worker: offer for offer in offers}
    loads = sorted((b for b in batches if b.worker in offered), key=lambda b: b.envs.start)
    memory = _measure(memory, loads, offered, 2 * math.log(_NOISE) if eager else _PROOF)
    memory = _forget(memory, batches, offered, now)
    if not loads:
        return [], memory
    pool = _Pool(loads, offered, memory)
    inputs = [b[:2] + b[3:] for b in loads], [offer[4:] for offer in offers], pool.cores, memory.factors
    urgent, pausing = eager or pool.draining, now - memory.planned_at < 2**memory.unrest - 2
    if not urgent and (pausing or inputs == memory.settled):
        return [], memory
    if not (moves := pool.moves()):
        return [], memory._replace(settled=inputs)
    unrest = max(memory.unrest - (now - memory.planned_at) / _CALMING_SECONDS, 0.0) + (not urgent)
    return moves, memory._replace(unrest=unrest, planned_at=now)


def slow_workers(batches: Sequence[BatchLoad], offers: Sequence[Offer]) -> dict[str, float]:
    """Return the workers that are far slower than the rest in these measurements, with the factor."""
    errors = _errors(batches, {offer.worker: offer for offer in offers}, {})
    found = {name: math.exp(error) for name, error in errors.items() if isinstance(name, str)}
    rest = min(median_low(found.values() or [1.0]), 1.0)
    return {name: factor / rest for name, factor in found.items() if factor / rest >= _FAR_SLOWER}


def _measure(memory: Memory, batches: Sequence[BatchLoad], offers: dict[str, Offer], proof: float) -> Memory:
    """Change each factor whose errors add up to `proof`. The larger an error, the sooner they do."""
    seconds = {b[:2]: b.step_seconds or memory.seconds.get(b[:2]) for b in batches}
    errors = _errors([b._replace(step_seconds=seconds[b[:2]]) for b in batches], offers, memory.factors)
    factors, doubts = dict(memory.factors), dict(memory.doubts)
    for key in errors.keys() & {key for b in batches if b.step_seconds for key in (b.worker, b.origin)}:
        latest = [*(each for each in doubts.pop(key, ()) if each * errors[key] > 0), errors[key]]
        if abs(errors[key]) < math.log(_NOISE):
            continue
        if sum(min(max(abs(each), each**2), _MOST_PER_ROUND) for each in latest) < proof:
            doubts[key] = latest
        elif not 1 / _NOISE < (factor := factors.pop(key, 1.0) * math.exp(_middle(latest))) < _NOISE:
            factors[key] = factor
    if batches and (typical := median_low(factors.get(b.worker, 1.0) for b in batches)) != 1:
        factors |= {w: factors.get(w, 1.0) / typical for w in {*memory.workers, *_by_worker(batches)}}
    return memory._replace(factors=factors, doubts=doubts, seconds=seconds)


def _errors(batches: Sequence[BatchLoad], offers: dict[str, Offer], factors: _Factors) -> _Factors:
    """Return log ratios of measured to expected time: a worker's is what its batches have in common."""
    units = {}  # By batch, the seconds of a core that it implies for a typical env on a typical worker.
    for name, timed in _by_worker(b for b in batches if b.step_seconds and b.worker in offers).items():
        alone = clock = 0.0
        for done, batch in enumerate(sorted(timed, key=lambda b: b.step_seconds or 0.0)):
            end, crowd = batch.step_seconds or 0.0, max(1, (len(timed) - done) / offers[name].cores)
            alone, clock = alone + (end - clock) / crowd, end  # Batches that outnumber the cores take turns.
            units[batch] = alone / factors.get(name, 1.0) / _work(batch, factors)
    scale, errors = median_low(units.values() or [1.0]), defaultdict[str | int, list[float]](list)
    for name, timed in _by_worker(units).items():
        for b in timed:
            trifle = (b.step_seconds or 0.0) * abs(1 - scale / units[b]) < _TRIFLE_SECONDS
            errors[name].append(0.0 if trifle and factors.get(name, 1.0) <= 1 else math.log(units[b] / scale))
        common = _middle(errors[name])
        for batch, error in zip(timed, errors[name], strict=True):
            errors[batch.origin].append(error - common)  # The rest is due to the envs themselves.
    return {key: _middle(each) for key, each in errors.items()}


def _forget(memory: Memory, batches: Sequence[BatchLoad], offers: dict[str, Offer], now: float) -> Memory:
    """Forget the speed of each worker that has gone, has restarted, or has been left empty for its time."""
    hosted, slow = _by_worker(batches), {key for key, factor in memory.factors.items() if factor > _NOISE}
    workers = {n: w for n, w in memory.workers.items() if n in hosted or (n in slow and now < w.retry_at)}
    lost = {name for name in memory.workers if name not in workers and (name in slow or name not in offers)}
    for name, offer in offers.items():
        known = memory.workers.get(name, _Worker(offer.instance))
        if (restarted := known.instance != offer.instance) or name in lost:
            known = _Worker(offer.instance, retries=0 if restarted else min(known.retries + 1, 10))
            lost.add(name)
        elif name in hosted:  # A retry takes a few slow steps, so the pause is long beside them.
            pause = max(_RETRY_SECONDS, *(_RETRY_STEPS * (memory.seconds[b[:2]] or 0) for b in hosted[name]))
            known = known._replace(retry_at=now + min(pause * 2**known.retries, _LONGEST_RETRY_SECONDS))
        # It fades, so that a pause in another client's steps does not look like free cores.
        workers[name] = known._replace(busy=max(min(offer.busy_cores / offer.cores, 1.0), 0.8 * known.busy))
    factors = {key: factor for key, factor in memory.factors.items() if key not in lost}
    doubts = {key: errors for key, errors in memory.doubts.items() if key not in lost}
    unrest = 0.0 if lost or workers.keys() != memory.workers.keys() else memory.unrest
    return memory._replace(workers=workers, factors=factors, doubts=doubts, unrest=unrest)


class _Pool:
    """The search for a layout. Times are in steps of a typical env on a typical worker."""

    def __init__(self, batches: Sequence[BatchLoad], offers: dict[str, Offer], memory: Memory) -> None:
        self.batches, self.offers, self.factors = batches, offers, memory.factors
        self.draining = any(b.movable and offers[b.worker].draining for b in batches)
        self.slowness, self.cores = dict[str, float](), dict[str, int]()
        ours = Counter(b.worker for b in batches)
        usual = median_low(memory.workers[b.worker].busy for b in batches)
        for name, offer in offers.items():
            slowness, busier = memory.factors.get(name, 1.0), memory.workers[name].busy - usual
            # A far slower worker adds little, and would hold up every step if it is slower yet.
            self.slowness[name] = slowness * (_NOISE if slowness >= _FAR_SLOWER else 1)
            free = round(offer.cores * (1 - busier)) if busier > _BUSIER else offer.cores
            self.cores[name] = max(min(free, offer.max_batches or free), min(ours[name], offer.cores))

    def cost(self, layout: Sequence[BatchLoad]) -> float:
        """Return a layout's step time, with a charge for batches that have no core to use."""
        time, used = 0.0, 0
        for name, batches in _by_worker(layout).items():
            works, cores = sorted(_work(b, self.factors) for b in batches), self.offers[name].cores
            time = max(time, self.slowness[name] * (works[-1] + sum(works[:-cores]) / cores))
            used += min(cores, len(batches))
        needed = max(used, len({batch.origin for batch in layout}))
        return round(time * (1 + _EXTRA_BATCHES_COST * (len(layout) / needed - 1)), 9)

    def best_layout(self) -> Sequence[BatchLoad]:
        """Return a layout that empties the draining workers, a clearly better one, or the current one."""
        total, layouts = sum(_work(b, self.factors) for b in self.batches), []
        ideal = total / sum(self.cores[name] / self.slowness[name] for name in self.offers)
        most = total * max(self.slowness.values()) if self.draining else self.cost(self.batches) / _GAIN
        for pieces in (self.batches, self.joined()):
            low, high, limit = ideal / 1.03, most, most
            while high > low * 1.02:  # Bisect for the shortest time in which the envs fit.
                layouts.append(layout := self.pack(pieces, limit))
                low, high = (low, limit) if layout else (limit, high)
                limit = math.sqrt(low * high)
        if best := min(filter(None, layouts), key=self.cost, default=[]):
            return best if self.draining or self.cost(best) <= most else self.batches
        return self.pack(self.batches, most, whole=True) if self.draining else self.batches

    def joined(self) -> list[BatchLoad]:
        """Join neighbours of one origin that are movable and divisible, on the worker of the larger."""
        joined = [self.batches[0]]
        for batch in self.batches[1:]:
            if joined[-1].envs.stop == batch.envs.start and joined[-1][3:] == batch[3:] and all(batch[4:]):
                envs = range(joined[-1].envs.start, batch.envs.stop)
                batch = max(joined.pop(), batch, key=lambda b: len(b.envs))._replace(envs=envs)
            joined.append(batch)
        return joined

    def pack(self, pieces: Sequence[BatchLoad], limit: float, *, whole: bool = False) -> list[BatchLoad]:
        """Fit the envs in `limit` on each core, or return []. With `whole`, what does not fit whole stays."""
        layout, current, room = list[BatchLoad](), set(self.batches), dict(self.offers)
        ours, cores = Counter(b.worker for b in pieces), {}
        for name, offer in room.items():  # Heaps, in which the core with the most time left comes first.
            count = offer.cores if whole else self.cores[name]  # As a last resort, busy cores will do.
            cores[name] = [(-limit / self.slowness[name], number, name) for number in range(count)]

        def put(batch: BatchLoad, heap: list[tuple[float, int, str]], *, split: bool) -> BatchLoad:
            """Give the first core as much of a batch as the limits allow, and return the rest."""
            (load, number, name), size = heap[0], len(batch.envs)
            offer, each = room[name], _work(batch, self.factors) / size
            fits = min(0 if offer.draining else int(1e-9 - load / each), size) if batch.movable else size
            if fits < size or name != batch.worker or batch not in current:
                full = offer.free_batches < 1 or ours[name] >= (offer.max_batches or math.inf)
                fits = min(fits, offer.free_envs, offer.max_batch_envs)
                if full or batch.origin not in offer.origins or fits < (1 if split else size):
                    return batch
                envs, batches = offer.free_envs - fits, offer.free_batches - 1
                room[name] = offer._replace(free_envs=envs, free_batches=batches)
            ours[name] += 1
            heapq.heapreplace(heap, (load + fits * each, number, name))
            layout.append(batch._replace(envs=batch.envs[:fits], worker=name))
            return batch._replace(envs=batch.envs[fits:])

        loose, heaps = [], defaultdict(list)  # First each worker keeps what it can, cut to fit an idle core.
        for batch in sorted(pieces, key=lambda b: (b.movable, b.divisible, -_work(b, self.factors))):
            ours[batch.worker] -= 1
            idle = cores[batch.worker][0][0] == -limit / self.slowness[batch.worker]
            loose.append(put(batch, cores[batch.worker], split=idle and batch.divisible and not whole))
        for core in sorted(core for heap in cores.values() for core in heap):
            heaps[room[core[2]].origins].append(core)
        for batch in sorted(loose, key=lambda b: len(b.envs)) if whole else loose:  # Then the rest is spread.
            able = [heap for origins, heap in heaps.items() if batch.origin in origins]
            while batch.envs and (heap := min(filter(None, able), key=lambda heap: heap[0], default=[])):
                if batch == (batch := put(batch, heap, split=batch.divisible and not whole)):
                    heapq.heappop(heap)
            if batch.envs and not whole:
                return []
            layout += [batch] if batch.envs else []
        return sorted(layout, key=lambda batch: batch.envs.start)

    def moves(self) -> list[Move]:
        """Return the smallest moves that turn the current batches into the best layout."""
        moves, parts, old, new = [], iter(self.best_layout()), list[BatchLoad](), list[BatchLoad]()
        for batch in self.batches:
            old.append(batch)
            while not new or new[-1].envs.stop < batch.envs.stop:
                new.append(next(parts))
            if new[-1].envs.stop == batch.envs.stop:
                if old != new:
                    places = tuple((b.envs, b.worker) for b in new)
                    moves.append(Move(tuple(b.envs for b in old), places, self.reason(old, new)))
                old, new = [], []
        return moves

    def reason(self, old: Sequence[BatchLoad], new: Sequence[BatchLoad]) -> str:
        source = max((b.worker for b in old), key=lambda w: (self.offers[w].draining, self.slowness[w]))
        if self.offers[source].draining:
            return f"{source} is draining"
        if (factor := self.factors.get(source, 1) / min(self.factors.get(b.worker, 1) for b in new)) > _NOISE:
            return f"{source} is {factor:.1f} times slower"
        return "to join parts again" if len(new) < len(old) else "to even out the load"


def _work(batch: BatchLoad, factors: _Factors) -> float:
    return len(batch.envs) * factors.get(batch.origin, 1.0)


def _by_worker(batches: Iterable[BatchLoad]) -> dict[str, list[BatchLoad]]:
    hosted: dict[str, list[BatchLoad]] = {}
    for batch in batches:
        hosted.setdefault(batch.worker, []).append(batch)
    return hosted


def _middle(errors: Sequence[float]) -> float:
    """Return the median error. Of two in the middle, that is the smaller, or none if they disagree."""
    return median(errors if len(errors) % 2 else [*errors, 0.0])
