"""A runner's bounded spin before it blocks.

Waking a sleeping core takes as long as stepping dozens of cheap envs, and far longer in a virtual machine on
a busy host. A runner spins only while each runner has a core. The client never does: it would keep a core
from the runners.
"""

from __future__ import annotations

import os
import select
import time

_LEAST_SECONDS, _MOST_SECONDS = 0.001, 0.005
_CREDIT = 4  # Spins in a row that may come to nothing.


class Spinner:
    """Spins only while waits have lately been short, and gives way to any process that has work to do."""

    def __init__(self, poll: select.poll) -> None:
        self._poll = poll.poll
        self._credit = 0
        self._woke_at = time.monotonic()

    def wait(self, *, may_spin: bool) -> list[tuple[int, int]]:
        """Return what is ready."""
        now = time.monotonic()
        # Batches drift apart in proportion to their work, so the spin may be half as long as the last piece.
        end = now + min(max((now - self._woke_at) / 2, _LEAST_SECONDS), _MOST_SECONDS)
        ready = None
        if self._credit and may_spin:
            self._credit -= 1
            while not (ready := self._poll(0)) and time.monotonic() < end:
                os.sched_yield()
        ready = ready or self._poll()
        self._woke_at = time.monotonic()
        if self._woke_at < end:
            self._credit = _CREDIT
        return ready
