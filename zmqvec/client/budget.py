"""How often one batch may be restarted."""

from __future__ import annotations

from collections import deque

_WINDOW_SECONDS = 600.0


class Budget:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._failures: deque[tuple[float, str]] = deque(maxlen=max_restarts + 1)
        self.in_a_row = 0  # So that failures too slow to fill the window also come to an end.

    def spend(self, cause: str, now: float) -> bool:
        """Count a failure, and tell whether it is one too many."""
        self._failures.append((now, cause))
        self.in_a_row += 1
        recent = sum(now - when < _WINDOW_SECONDS for when, _ in self._failures)
        return max(recent, self.in_a_row) > self._max_restarts

    def succeed(self) -> None:
        self.in_a_row = 0

    def history(self, now: float) -> str:
        causes = "".join(f"\n  {now - when:.0f} s ago: {cause}" for when, cause in self._failures)
        return f"gave up, as max_restarts={self._max_restarts} is spent:{causes}"
