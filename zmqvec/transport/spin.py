"""A bounded spin before blocking: waking a sleeping core costs about as much as stepping a few cheap envs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_SPIN_SECONDS = float(os.environ.get("ZMQVEC_SPIN_US", 300)) / 1e6 if hasattr(os, "sched_yield") else 0.0
_CREDIT = 4  # Spins in a row that may come to nothing.


class Spinner:
    """Spins only while waits have lately been short, and gives way to any process that has work to do."""

    def __init__(self) -> None:
        self._credit = 0

    def wait(self, poll: Callable[[Any], list[T]], timeout: Any) -> list[T]:
        """Return `poll(timeout)`, or an earlier `poll(0)` that found something."""
        end = time.monotonic() + _SPIN_SECONDS
        if self._credit:
            while time.monotonic() < end:
                if ready := poll(0):
                    self._credit = _CREDIT
                    return ready
                os.sched_yield()
            self._credit -= 1
        ready = poll(timeout)
        if time.monotonic() < end:
            self._credit = _CREDIT
        return ready
