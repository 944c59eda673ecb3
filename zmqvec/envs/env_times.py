"""Which of a batch's envs takes the most time."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from zmqvec.envs.loop import step_envs
from zmqvec.isolation.sharing import Job

# On cold caches, timing an env costs up to 1 µs, and a step some twenty times that besides. With this pause
# for each env between timed steps, that is under 1% of the time. Envs slower than that are always timed.
_PAUSE_SECONDS = 100e-6
_STEP_COST_IN_ENVS = 20


class EnvTimes:
    """Times single envs in a sample of a batch's steps, from outside the loop, so that it needs no twin."""

    def __init__(self, size: int) -> None:
        self._seconds, self._timed_steps = [0.0] * size, 0
        self._pause, self._next_at = _PAUSE_SECONDS * (size + _STEP_COST_IN_ENVS), 0.0

    def is_due(self) -> bool:
        """Tell whether the step that begins now is to be timed."""
        if (now := perf_counter()) < self._next_at:
            return False
        self._next_at, self._timed_steps = now + self._pause, self._timed_steps + 1
        if self._timed_steps == 2:  # In the first, one env may have compiled or loaded what all use.
            self._seconds = [0.0] * len(self._seconds)
        return True

    def step_envs(self, *arguments: Any) -> None:
        """Do what the loop's `step_envs` does, and time each of its jobs, which are the last argument."""
        step_envs(*arguments[:-1], self._timed(arguments[-1]))  # type: ignore[call-arg]

    def _timed(self, jobs: Iterable[Job]) -> Iterator[Job]:
        seconds, before = self._seconds, perf_counter()
        for job in jobs:
            yield job  # The loop asks for the next job when it has finished this one.
            now = perf_counter()
            seconds[job[1]] += now - before
            before = now

    def slowest(self) -> bytes:
        """Return the env that has taken the most time and its share of it, as a reply's `slowest`."""
        most = max(self._seconds)
        return struct.pack("<If", self._seconds.index(most), most and most / sum(self._seconds))
