"""One round of rebalancing: revise the beliefs, and say what moves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zmqvec.client.balance.loads import BatchLoad, Move, Offer, by_worker
from zmqvec.client.balance.packing import Host, Pool
from zmqvec.client.balance.speeds import FAR_SLOWER, TOLERANCE, Beliefs, Hosted, median, put_on_trial, revise

_GAIN = 1.1  # How many times cheaper a layout must be, to be worth moving to.
_CALMING_SECONDS = 600.0  # In which one plan's unrest fades.
_BUSIER = 0.3  # The share of its cores by which a worker must be busier than ours, for that to count.
_BUSY_FADING = 0.8  # In each round, so that a pause in another client's steps does not look like free cores.


class Memory(NamedTuple):
    """What one round hands to the next."""

    beliefs: Beliefs = Beliefs()
    busy: Mapping[str, float] = {}  # The share of each worker's cores that other clients used lately.
    wanted: bool = False  # The last round found a better layout too.
    # Each plan doubles the pause before the next, until a worker comes or goes. So neither moves that fail
    # nor beliefs that keep changing can keep envs on the move.
    unrest: float = 0.0
    planned_at: float = -math.inf
    members: frozenset[str] = frozenset()
    # The last search for a layout: all that it depended on, which seldom changes, and what it found.
    question: object = None
    answer: Sequence[BatchLoad] | None = None


def plan(
    batches: Sequence[BatchLoad], offers: Sequence[Offer], memory: Memory, now: float, *, eager: bool = False
) -> tuple[list[Move], Memory]:
    """Return the moves to carry out together, and the memory for the next round, about a second later.

    `eager` decides on what is known, with no waiting for confirmation. Batches on a worker that is not in
    `offers` are left alone.
    """
    offered, hosted = {offer.worker: offer for offer in offers}, by_worker(batches)
    known = memory.beliefs.speeds
    members = frozenset(offered.keys() | hosted.keys())
    changed = members != memory.members or any(
        known[w].instance != offered[w].instance for w in offered if w in known
    )
    beliefs = revise(memory.beliefs, hosted, offered, now, eager)
    busy = {w: max(o.busy_cores / o.cores, memory.busy.get(w, 0) * _BUSY_FADING) for w, o in offered.items()}
    judged = any(known[w].tried and not beliefs.speeds[w].tried for w in hosted if w in known)
    confirmed = eager or memory.wanted or judged
    unrest = 0.0 if changed else memory.unrest
    memory = memory._replace(beliefs=beliefs, busy=busy, wanted=False, unrest=unrest, members=members)

    pool = Pool(batches, _hosts(offered, hosted, memory), beliefs.weights)
    if pool.leaving:
        return _moves(pool, pool.best_layout(_GAIN) or pool.batches), memory
    pausing = now - memory.planned_at < 2**unrest - 2
    if not pool.batches or (pausing and not confirmed):
        return [], memory
    question = [(*batch[:2], *batch[3:]) for batch in pool.batches], pool.hosts, pool.weights
    if question != memory.question:
        memory = memory._replace(question=question, answer=pool.best_layout(_GAIN))
    if layout := memory.answer:
        if not confirmed:
            return [], memory._replace(wanted=True)
        unrest = max(unrest - (now - memory.planned_at) / _CALMING_SECONDS, 0.0) + (not eager)
        return _moves(pool, layout), memory._replace(unrest=unrest, planned_at=now)
    return _start_trials(pool, hosted, memory, now)


def _hosts(offers: Mapping[str, Offer], hosted: Hosted, memory: Memory) -> dict[str, Host]:
    """Say how slow each worker is taken to be, and how many of its cores we may fill.

    Clients that share every worker each spread over all cores. Only where others use clearly more than on our
    workers are those cores left to them. That never drives out a batch: its own step times must do that.
    """
    ours = [(memory.busy[worker], len(hosted[worker])) for worker in hosted if worker in offers]
    usual = median(ours) if ours else 0.0
    hosts = {}
    for worker, offer in offers.items():
        cores = offer.cores
        if (busier := min(memory.busy[worker], 1.0) - usual) > _BUSIER:
            cores = round(cores * (1 - busier))
        cores = max(min(cores, offer.max_batches or cores), min(len(hosted.get(worker, ())), offer.cores))
        slowness = memory.beliefs.speeds[worker].slowness
        if memory.beliefs.speeds[worker].tried:  # It gets no more until the verdict, and keeps what it has.
            offer = offer._replace(origins=frozenset())
        elif slowness >= FAR_SLOWER:  # It adds little, and would hold up every step if it is slower yet.
            slowness *= TOLERANCE
        hosts[worker] = Host(offer._replace(busy_cores=0.0) if offer.busy_cores else offer, slowness, cores)
    return hosts


def _start_trials(pool: Pool, hosted: Hosted, memory: Memory, now: float) -> tuple[list[Move], Memory]:
    """Give an env to each slow worker that has been empty for its time, to see whether it still is slow."""
    speeds = memory.beliefs.speeds
    due = [
        worker
        for worker, host in pool.hosts.items()
        if host.slowness > TOLERANCE
        and worker not in hosted
        and host.cores
        and now >= speeds[worker].held_until
    ]
    if not due:
        return [], memory
    moves = [
        move._replace(reason="to try a slow worker again") for move in _moves(pool, pool.with_trials(due))
    ]
    return moves, memory._replace(beliefs=put_on_trial(memory.beliefs, due))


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
