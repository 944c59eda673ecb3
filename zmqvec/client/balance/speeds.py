"""Beliefs about how slow each worker is and how costly each origin's envs are, from noisy step times.

A batch's step is expected to take its envs, times its origin's weight, times its worker's slowness, times a
scale. The scale is found anew in each round, so a cost that changes everywhere at once changes no belief. A
belief stays exactly as it is until the evidence against it has added up (a CUSUM test): in 4 rounds for a
worker 20 times slower, in 15 for 3 times, and never within `TOLERANCE`. Layouts are planned from beliefs
alone, so noise cannot move an env.

A slow worker and one with costly envs look alike. The worker is blamed first. If its envs are as slow in
their new place, the blame passes to them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zmqvec.client.balance.loads import BatchLoad, Offer, by_worker, time_to_finish

TOLERANCE = 1.5  # Times within this factor of what was expected are no evidence.
FAR_SLOWER = 4.0
_LOG_TOLERANCE = math.log(TOLERANCE)
_TRIFLE_SECONDS = 0.0005  # Nor is so small a difference, which waking a runner can make.
_PROOF = 10.0  # The evidence that changes a belief: a sum of log ratios, each less the tolerance.
_MOST_PER_ROUND = 3.0  # So that one stall, however long, proves nothing.
_TRIAL_ROUNDS = 3
_FIRST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 60.0, 3600.0
_SUSPICION_SECONDS = 60.0
_ABSENCE_SECONDS = 600.0  # For which a worker that does not answer is remembered.

Hosted = Mapping[str, Sequence[BatchLoad]]


class Speed(NamedTuple):
    """What is believed of one worker."""

    instance: str
    slowness: float = 1.0  # Its time for an env, as a multiple of a typical worker's.
    evidence: float = 0.0  # Above zero that it is slower than believed, below that it is faster.
    surprises: tuple[float, ...] = ()  # The latest log ratios of measured to expected time in that evidence.
    strikes: int = 0  # How often it was found slow. Each time doubles the hold.
    held_until: float = -math.inf  # Till then it is not tried again, nor believed to have become faster.
    # While it is on trial, with an env to show how slow it is now: the slowness that it had before.
    tried: float = 0.0
    absent_since: float | None = None


class Suspect(NamedTuple):
    """An origin whose envs were on a worker when that was found slow."""

    worker: str
    factor: float  # How many times longer than expected they took.
    seconds: float  # What a unit of their work took.
    until: float
    votes: int = 0  # Rounds in which they were as slow elsewhere, less those in which they were not.


class Beliefs(NamedTuple):
    speeds: Mapping[str, Speed] = {}
    weights: Mapping[int, float] = {}  # The cost of an origin's env, where that is not a typical env's.
    suspects: Mapping[int, Suspect] = {}


def revise(beliefs: Beliefs, hosted: Hosted, offers: Mapping[str, Offer], now: float, eager: bool) -> Beliefs:
    """Return the beliefs after one more round of measurements."""
    speeds = _roll_call(beliefs.speeds, hosted, offers, now)
    weights, suspects = dict(beliefs.weights), {o: s for o, s in beliefs.suspects.items() if now < s.until}
    if suspects:
        _judge_suspects(hosted, offers, speeds, weights, suspects)
    before = dict(speeds)
    for worker, speed in before.items():
        if speed.tried and worker not in hosted:  # Its env never came, or has left.
            speeds[worker] = _believe(speed, math.log(speed.tried))
    found, scale = _surprises(hosted, offers, speeds, weights)
    for worker, surprise in found.items():
        speed = speeds[worker]
        if surprise < 0 and now < speed.held_until and not eager:
            surprise = 0.0
        speeds[worker] = _try(speed, surprise, eager) if speed.tried else _weigh(speed, surprise, eager)

    # The typical worker is the one that most of our envs are on. A new one is taken to be like it.
    shares = [(speeds[w].slowness, sum(len(b.envs) for b in hosted[w])) for w in hosted if w in offers]
    if shares and (typical := median(shares)) != 1:
        speeds = {w: speed._replace(slowness=speed.slowness / typical) for w, speed in speeds.items()}
    for worker, speed in speeds.items():
        if speed.slowness <= max(before[worker].slowness, 1.0) * TOLERANCE:
            continue
        # A trial takes a few of the slow worker's steps, which must be a small part of the time between two.
        hold = min(_FIRST_HOLD_SECONDS * 2 ** min(speed.strikes, 10), _LONGEST_HOLD_SECONDS)
        hold = max(hold, 100 * _TRIAL_ROUNDS * speed.slowness * scale)
        speeds[worker] = speed._replace(strikes=speed.strikes + 1, held_until=now + hold)
        if found.get(worker, 0.0) > 0:
            for batch, _, longest in _spans(hosted[worker], offers[worker].cores, weights):
                seconds = (batch.step_seconds or 0.0) / longest
                if (factor := seconds / scale) > TOLERANCE:
                    suspects[batch.origin] = Suspect(worker, factor, seconds, now + _SUSPICION_SECONDS)
    return Beliefs(speeds, weights, suspects)


def put_on_trial(beliefs: Beliefs, workers: Iterable[str]) -> Beliefs:
    """Let the next few measurements alone decide how slow these workers are."""
    speeds = dict(beliefs.speeds)
    for worker in workers:
        speed = speeds[worker]
        speeds[worker] = speed._replace(slowness=1.0, evidence=0.0, surprises=(), tried=speed.slowness)
    return beliefs._replace(speeds=speeds)


def slow_workers(batches: Sequence[BatchLoad], offers: Sequence[Offer]) -> dict[str, float]:
    """Return the workers that are far slower than the rest in these measurements, with the factor."""
    found, _ = _surprises(by_worker(batches), {offer.worker: offer for offer in offers}, {}, {})
    rest = min(median([(each, 1) for each in found.values()]), 0.0) if found else 0.0
    factors = {worker: math.exp(each - rest) for worker, each in found.items()}
    return {worker: factor for worker, factor in factors.items() if factor >= FAR_SLOWER}


def median(weighted: Sequence[tuple[float, float]]) -> float:
    """Return the lower weighted median of (value, weight) pairs."""
    rest = sum(weight for _, weight in weighted) / 2
    for value, weight in sorted(weighted):
        rest -= weight
        if rest <= 1e-9:
            return value
    raise ValueError("there is no median of nothing")


def _roll_call(
    known: Mapping[str, Speed], hosted: Hosted, offers: Mapping[str, Offer], now: float
) -> dict[str, Speed]:
    """Start afresh with workers that are new or restarted, and forget those that are long gone."""
    speeds = {}
    for worker, speed in known.items():
        if worker not in offers:
            since = now if speed.absent_since is None else speed.absent_since
            if worker in hosted or now - since < _ABSENCE_SECONDS:
                speeds[worker] = speed._replace(absent_since=since)
        elif speed.instance == offers[worker].instance:
            speeds[worker] = speed if speed.absent_since is None else speed._replace(absent_since=None)
    for worker, offer in offers.items():
        if worker not in speeds:
            speeds[worker] = Speed(offer.instance)
    return speeds


def _spans(
    batches: Iterable[BatchLoad], cores: int, weights: Mapping[int, float]
) -> list[tuple[BatchLoad, float, float]]:
    """Return a worker's measured batches, each with its own work, and the most with what it may wait for."""
    timed = [(b, len(b.envs) * weights.get(b.origin, 1.0)) for b in batches if b.step_seconds]
    queue = time_to_finish([work for _, work in timed], cores) if len(timed) > cores else 0.0
    return [(batch, work, queue or work) for batch, work in timed]


def _surprises(
    hosted: Hosted, offers: Mapping[str, Offer], speeds: Mapping[str, Speed], weights: Mapping[int, float]
) -> tuple[dict[str, float], float]:
    """Return each measured worker's log ratio of measured to expected time, and a typical env's seconds.

    A worker is given the benefit of the doubt. It counts as slower or faster only if most of its batches are.
    Where they outnumber its cores, it counts as slower only if waiting for each other cannot explain their
    time, and as faster only if they beat a step with no waiting.
    """
    bounds = {}
    for worker, batches in hosted.items():
        if worker not in offers or not (spans := _spans(batches, offers[worker].cores, weights)):
            continue
        slowness = speeds[worker].slowness if speeds else 1.0
        seconds = max(batch.step_seconds or 0.0 for batch, _, _ in spans)
        works = [work for _, work, _ in spans]
        if crowded := len(spans) > offers[worker].cores:
            least, most = seconds / spans[0][2], seconds / max(works)
        else:
            units = sorted((batch.step_seconds or 0.0) / work for batch, work, _ in spans)
            least, most = units[(len(units) - 1) // 2], units[len(units) // 2]
        bounds[worker] = least / slowness, most / slowness, sum(works), seconds, crowded, slowness
    if not bounds:
        return {}, 0.0
    low = median([(each[0], each[2]) for each in bounds.values()])
    # Batches that queue for a core, in any order, wait for half of the queue on average.
    high = min(median([(each[1], each[2]) for each in bounds.values()]), 2 * low)
    found = {}
    for worker, (least, most, _, seconds, crowded, slowness) in bounds.items():
        ratio = most / low if most < low else max(least / (low if crowded else high), 1.0)
        trifle = abs(seconds - seconds / ratio) < _TRIFLE_SECONDS and (ratio > 1 or slowness <= 1)
        found[worker] = 0.0 if trifle else math.log(ratio)
    return found, low


def _weigh(speed: Speed, surprise: float, eager: bool) -> Speed:
    """Add one round's surprise to the evidence, and change the belief if that is proof."""
    sign = math.copysign(1.0, speed.evidence or surprise)
    # One that is known to be slow gets little tolerance for being slower yet: it would hold up every step.
    excess = sign * surprise - (0.1 if sign > 0 and speed.slowness > TOLERANCE else _LOG_TOLERANCE)
    evidence = abs(speed.evidence) + min(excess, _MOST_PER_ROUND)
    if evidence <= 0:
        if not speed.evidence:
            return speed
        return _weigh(speed._replace(evidence=0.0, surprises=()), surprise, eager)
    latest = (*speed.surprises[-6:], surprise)
    if excess <= 0 or evidence < (_LOG_TOLERANCE if eager else _PROOF):
        return speed._replace(evidence=sign * evidence, surprises=latest)
    return _believe(speed, sign * median([(sign * each, 1) for each in latest]))


def _try(speed: Speed, surprise: float, eager: bool) -> Speed:
    """Note one round of a trial, and give the verdict after the last."""
    latest = (*speed.surprises, surprise)
    if len(latest) < _TRIAL_ROUNDS and not eager:
        return speed._replace(surprises=latest)
    found = median([(each, 1) for each in latest])
    # One env for a few steps says whether it is still far slower, but hardly by how much.
    return _believe(speed, max(found, math.log(speed.tried)) if found > math.log(FAR_SLOWER) else found)


def _believe(speed: Speed, surprise: float) -> Speed:
    slowness = speed.slowness * math.exp(surprise)
    if 1 / TOLERANCE <= slowness <= TOLERANCE:
        slowness = 1.0
    return speed._replace(slowness=slowness, evidence=0.0, surprises=(), tried=0.0)


def _judge_suspects(
    hosted: Hosted,
    offers: Mapping[str, Offer],
    speeds: dict[str, Speed],
    weights: dict[int, float],
    suspects: dict[int, Suspect],
) -> None:
    """Pass the blame from a worker to the envs that left it, if they are as slow elsewhere."""
    slow: dict[int, bool] = {}
    for worker in hosted.keys() & offers.keys():
        for batch, work, longest in _spans(hosted[worker], offers[worker].cores, weights):
            suspect = suspects.get(batch.origin)
            if suspect and suspect.worker != worker:
                if_guilty, if_not = work * suspect.seconds, longest * suspect.seconds / suspect.factor
                if if_guilty > if_not * TOLERANCE:  # Or else waiting for a core hides the difference.
                    as_slow = (batch.step_seconds or 0.0) > math.sqrt(if_guilty * if_not)
                    slow[batch.origin] = as_slow and slow.get(batch.origin, True)
    for origin, as_slow in slow.items():
        suspect = suspects.pop(origin)
        votes = suspect.votes + (1 if as_slow else -1)
        if abs(votes) < 2:
            suspects[origin] = suspect._replace(votes=votes)
        elif as_slow:
            weights[origin] = weights.get(origin, 1.0) * suspect.factor
            if suspect.worker in speeds:
                speeds[suspect.worker] = Speed(speeds[suspect.worker].instance)
