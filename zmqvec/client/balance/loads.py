"""What the policy is told, and what it answers."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class BatchLoad(NamedTuple):
    """One current batch."""

    envs: range
    worker: str
    # Mean wall time of a step inside the runner since the last round, which includes waiting for a core.
    step_seconds: float | None
    origin: int  # Envs of different origins never share a batch.
    movable: bool
    divisible: bool  # If not, it moves whole and is never joined.


class Offer(NamedTuple):
    """One worker that answered."""

    worker: str
    instance: str  # Changes when the worker restarts.
    cores: int
    busy_cores: float  # Used by other clients lately.
    # Room now. A move needs room for its new batches while the old ones are still open.
    free_envs: int
    free_batches: int
    max_batch_envs: int
    max_batches: int | None  # The user's `processes`: the most batches of ours here.
    # Those that it can take, or none if it is avoided. Sharing equal sets saves comparing them.
    origins: frozenset[int]
    draining: bool


class Move(NamedTuple):
    """Neighbouring batches of one origin, and the batches that replace them, each with its worker."""

    old: tuple[range, ...]
    new: tuple[tuple[range, str], ...]
    reason: str


def by_worker(batches: Iterable[BatchLoad]) -> dict[str, list[BatchLoad]]:
    hosted: dict[str, list[BatchLoad]] = {}
    for batch in batches:
        hosted.setdefault(batch.worker, []).append(batch)
    return hosted


def time_to_finish(works: Sequence[float], cores: int) -> float:
    """Return how long batches with these amounts of work take on `cores`, queueing or taking turns."""
    if len(works) <= cores:
        return max(works)
    works = sorted(works, reverse=True)
    queues = [0.0] * cores
    for work in works:
        heapq.heapreplace(queues, queues[0] + work)
    # Taking turns, the largest is slowed for as long as there are more batches left than cores.
    return max(*queues, works[0] + sum(works[cores:]) / cores)
