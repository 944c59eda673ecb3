"""One round of rebalancing: update the beliefs, and say what moves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from zmqvec.client.balance.loads import BatchLoad, Move, Offer, by_worker
from zmqvec.client.balance.packing import Host, Pool
from zmqvec.client.balance.speeds import Speed, surprises, weigh

GAIN = 1.1  # How many times cheaper a layout must be, to be worth moving to.


@dataclass(frozen=True)
class Memory:
    """What one round hands to the next."""

    speeds: Mapping[str, Speed] = field(default_factory=dict)
    wanted: bool = False  # The last round found a better layout too.


def plan(
    batches: Sequence[BatchLoad], offers: Sequence[Offer], memory: Memory, now: float, *, eager: bool = False
) -> tuple[list[Move], Memory]:
    """Return the moves to carry out together, and the memory for the next round, about a second later.

    `eager` decides on what is known, with no waiting for confirmation. Batches on a worker that is not in
    `offers` are left alone.
    """
    offered = {offer.worker: offer for offer in offers}
    speeds = {}
    for worker, offer in offered.items():
        known = memory.speeds.get(worker)
        speeds[worker] = known if known and known.instance == offer.instance else Speed(offer.instance)
    for worker, surprise in surprises(by_worker(batches), offered, speeds, {})[0].items():
        speeds[worker] = (
            weigh(speeds[worker], surprise, proof=0) if eager else weigh(speeds[worker], surprise)
        )
    hosts = {w: Host(o, speeds[w].slowness, o.cores) for w, o in offered.items()}
    pool = Pool(batches, hosts, {})
    layout = pool.best_layout(GAIN) if pool.batches else None
    if layout is None or not (eager or pool.leaving or memory.wanted):
        return [], Memory(speeds, layout is not None)
    return _moves(pool, layout), Memory(speeds)


def _moves(pool: Pool, layout: Sequence[BatchLoad]) -> list[Move]:
    """Return the smallest moves that turn the current batches into `layout`."""
    moves = []
    parts = iter(layout)
    old: list[BatchLoad] = []
    new: list[BatchLoad] = []
    for batch in pool.batches:
        old.append(batch)
        while not new or new[-1].envs.stop < batch.envs.stop:
            new.append(next(parts))
        if new[-1].envs.stop == batch.envs.stop:
            if len(old) > 1 or len(new) > 1 or new[0].worker != batch.worker:
                places = tuple((part.envs, part.worker) for part in new)
                moves.append(Move(tuple(b.envs for b in old), places, _reason(pool, old, new)))
            old, new = [], []
    return moves


def _reason(pool: Pool, old: Sequence[BatchLoad], new: Sequence[BatchLoad]) -> str:
    sources = [pool.hosts[batch.worker] for batch in old]
    if draining := [host for host in sources if host.offer.draining]:
        return f"{draining[0].offer.worker} is draining"
    slowest = max(sources, key=lambda host: host.slowness)
    factor = slowest.slowness / min(pool.hosts[batch.worker].slowness for batch in new)
    if factor > 1.5:
        return f"{slowest.offer.worker} is {factor:.1f} times slower"
    return "to join parts again" if len(new) < len(old) else "to even out the load"
