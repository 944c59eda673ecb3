"""A runner's bounded spin before it blocks.

Waking a sleeping core takes as long as stepping dozens of cheap envs, and far longer in a virtual machine on
a busy host. A runner spins only while each runner has a core. The client never does: it would keep a core
from the runners.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from zmqvec.transport.poller import Callback, Poller

_LEAST_SECONDS, _MOST_SECONDS = 0.001, 0.005
_CREDIT = 4  # Spins in a row that may come to nothing.
_LOOK_SECONDS = 0.1
_MOST_QUEUED = 0.4  # Our own worker and client keep a runner waiting for up to a third of its time.
_give_way = getattr(os, "sched_yield", lambda: None)


class Contention:
    """Tells whether this process has lately had to queue for a core.

    Giving way costs a spinner its place in that queue, so on a busy machine it is better off asleep.
    """

    def __init__(self, schedstat: Path = Path("/proc/self/schedstat")) -> None:
        self._schedstat = schedstat
        self._ran = self._queued = 0

    def look(self) -> bool:
        """Judge the time since the last look. A system that does not tell counts as quiet."""
        try:
            ran, queued, *_ = map(int, self._schedstat.read_bytes().split())
        except (OSError, ValueError):
            return False
        running, queueing = ran - self._ran, queued - self._queued
        self._ran, self._queued = ran, queued
        return queueing > _MOST_QUEUED * (running + queueing)


class Spinner:
    """Spins only while waits have lately been short, and gives way to any process that has work to do."""

    def __init__(self, poller: Poller) -> None:
        self._poll = poller.wait
        self._credit = 0
        self._contention, self._contended, self._look_at = Contention(), False, 0.0
        self.woke_at = time.monotonic()

    def wait(self, *, may_spin: bool) -> list[Callback]:
        """Return what is ready."""
        now = time.monotonic()
        # Batches drift apart in proportion to their work, and then their results have to travel.
        end = now + min(_LEAST_SECONDS + now - self.woke_at, _MOST_SECONDS)
        if may_spin and now > self._look_at:
            self._contended, self._look_at = self._contention.look(), now + _LOOK_SECONDS
        ready = None
        if self._credit and may_spin and not self._contended:
            self._credit -= 1
            while not (ready := self._poll(0)) and time.monotonic() < end:
                _give_way()
        ready = ready or self._poll(None)
        self.woke_at = time.monotonic()
        if self.woke_at < end:
            self._credit = _CREDIT
        return ready
