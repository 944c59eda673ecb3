"""How often one batch may be restarted."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

_WINDOW_SECONDS = 600.0
_MOST_REFUNDS = 20  # So that an env that fails everywhere does not visit every worker of a large pool.


class _Failure(NamedTuple):
    when: float
    cause: str
    worker: str | None


class Budget:
    """One batch's recent failures, counted against `max_restarts`.

    Attributes:
        in_a_row: Failures since the last success, so that those too slow to fill the window also end.
    """

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._failures: deque[_Failure] = deque(maxlen=max_restarts + 1)
        self.in_a_row = 0
        self._refunded_in_a_row = self._refunds = 0
        self._failed_at = -math.inf

    def spend(self, cause: str, now: float, worker: str | None = None) -> bool:
        """Count a failure, on a worker or in the search for one, and tell whether it is one too many."""
        if not self.in_a_row and now - self._failed_at >= _WINDOW_SECONDS:
            self._refunds = 0
        self._failures.append(_Failure(now, cause, worker))
        self.in_a_row, self._failed_at = self.in_a_row + 1, now
        recent = sum(now - failure.when < _WINDOW_SECONDS for failure in self._failures)
        return max(recent, self.in_a_row - self._refunded_in_a_row) > self._max_restarts

    def refund(self, worker: str) -> None:
        """Take back the failures on a bad worker that the batch is leaving, as they were not its own."""
        failures = [*self._failures]
        kept = [failure for failure in failures if failure.worker != worker]
        if self._refunds < _MOST_REFUNDS and len(kept) < len(failures):
            self._refunds += 1
            in_a_row = failures[::-1][: self.in_a_row - self._refunded_in_a_row]
            self._refunded_in_a_row += sum(failure.worker == worker for failure in in_a_row)
            self._failures = deque(kept, self._failures.maxlen)

    def succeed(self) -> None:
        self.in_a_row = self._refunded_in_a_row = 0

    def history(self, now: float) -> str:
        causes = "".join(f"\n  {now - when:.0f} s ago: {cause}" for when, cause, _ in self._failures)
        others = f", after leaving {self._refunds} workers on which it kept failing" if self._refunds else ""
        return f"gave up, as max_restarts={self._max_restarts} is spent{others}:{causes}"
