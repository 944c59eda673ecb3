"""Beliefs about how slow each worker is, from noisy step times.

A batch's step is expected to take: its envs x its origin's weight x its worker's slowness x a scale. The
scale is found anew in each round, so a cost that changes everywhere at once changes no belief. A belief
stays exactly as it is until the evidence against it has added up (a CUSUM test): in 4 rounds for a worker
20 times slower, in 15 for 3 times, and never below `TOLERANCE`. Layouts are planned from beliefs alone, so
noise cannot move an env.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zmqvec.client.balance.loads import BatchLoad, Offer, busiest_core, by_worker

TOLERANCE = math.log(1.5)
PROOF = 10.0  # The evidence that changes a belief: a sum of log ratios, each less the tolerance.
MOST_PER_ROUND = 3.0  # So that one stall, however long, proves nothing.
FAR_SLOWER = 4.0


class Speed(NamedTuple):
    """What is believed of one worker."""

    instance: str
    slowness: float = 1.0  # Its time for an env, as a multiple of a typical worker's.
    evidence: float = 0.0  # Above zero that it is slower than believed, below that it is faster.
    surprises: tuple[float, ...] = ()  # The latest log ratios of measured to expected time in that evidence.


def surprises(
    hosted: Mapping[str, Sequence[BatchLoad]],
    offers: Mapping[str, Offer],
    speeds: Mapping[str, Speed],
    weights: Mapping[int, float],
) -> tuple[dict[str, float], float]:
    """Return each measured worker's log ratio of measured to expected time, and the seconds of a typical env.

    Batches that outnumber their cores wait for each other for an unknown time. So a worker counts as slower
    only if all that waiting cannot explain its time, and as faster only if it beats a step with no waiting.
    """
    bounds = {}
    for worker, batches in hosted.items():
        timed = [batch for batch in batches if batch.step_seconds]
        if timed and worker in offers:
            seconds = max(batch.step_seconds or 0.0 for batch in timed)
            seconds /= speeds[worker].slowness if worker in speeds else 1.0
            works = [len(batch.envs) * weights.get(batch.origin, 1.0) for batch in timed]
            least = math.log(seconds / busiest_core(works, offers[worker].cores))
            bounds[worker] = least, math.log(seconds / max(works)), sum(works)
    if not bounds:
        return {}, 0.0
    low = median([(least, work) for least, _, work in bounds.values()])
    high = median([(most, work) for _, most, work in bounds.values()])
    scale = min(
        high, low + math.log(2)
    )  # Waiting in a queue, in any order, takes half its length on average.
    found = {
        worker: max(least - scale, 0.0) + min(most - low, 0.0) for worker, (least, most, _) in bounds.items()
    }
    return found, math.exp(scale)


def weigh(speed: Speed, surprise: float, *, proof: float = PROOF) -> Speed:
    """Add one round's surprise to the evidence, and change the belief if that makes `proof`."""
    if not speed.evidence and abs(surprise) <= TOLERANCE:
        return speed
    sign = math.copysign(1.0, speed.evidence or surprise)
    evidence = abs(speed.evidence) + min(sign * surprise - TOLERANCE, MOST_PER_ROUND)
    if evidence <= 0:
        return weigh(Speed(speed.instance, speed.slowness), surprise, proof=proof)
    latest = (*speed.surprises[-8:], surprise)
    if evidence < proof or sign * surprise <= TOLERANCE:
        return Speed(speed.instance, speed.slowness, sign * evidence, latest)
    slowness = speed.slowness * math.exp(sign * median([(sign * each, 1.0) for each in latest]))
    return Speed(speed.instance, 1.0 if abs(math.log(slowness)) <= TOLERANCE else slowness)


def median(weighted: Sequence[tuple[float, float]]) -> float:
    """Return the lower weighted median of (value, weight) pairs."""
    rest = sum(weight for _, weight in weighted) / 2
    for value, weight in sorted(weighted):
        rest -= weight
        if rest <= 1e-9:
            return value
    raise ValueError("there is no median of nothing")


def slow_workers(batches: Sequence[BatchLoad], offers: Sequence[Offer]) -> dict[str, float]:
    """Return the workers that are far slower than the rest in these measurements, with the factor."""
    found, _ = surprises(by_worker(batches), {offer.worker: offer for offer in offers}, {}, {})
    typical = min(median([(each, 1.0) for each in found.values()]), 0.0) if found else 0.0
    factors = {worker: math.exp(each - typical) for worker, each in found.items()}
    return {worker: factor for worker, factor in factors.items() if factor >= FAR_SLOWER}
