"""When a batch takes the automatic snapshots of `on_failure="restore"`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_STEPPING_PER_SNAPSHOT = 100  # The envs step for this many times what their last snapshot took.
_MOST_FAILURES = 3  # In a row, of snapshots in which the runner was lost. Then the batch takes no more.
_HANG = 2  # A hang costs a whole timeout, so it counts as this many. One alone may be the network's doing.
_RETRY_SECONDS = 1.0  # Of stepping, after a refusal. This doubles with each.


@dataclass(eq=False)
class Schedule:
    """One batch's. The snapshots themselves are in the journal.

    Attributes:
        refusal: Why it has none, if it cannot take them.
    """

    refusal: str | None = None
    taken_at: float = 0.0  # The seconds that the batch had spent in its envs by then.
    interval: float = 0.0  # The next is due after so many more.
    logged: float = 0.0  # What the journal had logged for it by then, in bytes.
    _failures: int = 0

    @property
    def hopeless(self) -> bool:
        return self._failures >= _MOST_FAILURES

    @property
    def interrupted(self) -> bool:
        """The latest try lost its runner. The next follows at once, so that two mishaps do not add up."""
        return self._failures > 0

    def took(self, seconds: float) -> None:
        """Note a snapshot that took so long."""
        self.refusal, self._failures = None, 0
        self.interval = _STEPPING_PER_SNAPSHOT * seconds if 0 <= seconds < 1e6 else 0.0

    def refuse(self, why: str, *, for_good: bool = False) -> None:
        """Note that a snapshot could not be had."""
        self.refusal = why
        self.interval = math.inf if for_good else max(2 * self.interval, _RETRY_SECONDS)

    def fail(self, *, hung: bool) -> None:
        """Note that the runner was lost while it took a snapshot."""
        self._failures += _HANG if hung else 1


def due(
    schedules: Sequence[Schedule], seconds: Sequence[float], logged: float, most_bytes: float
) -> list[int]:
    """Return the positions of the batches that should take a snapshot now.

    A step waits for its slowest batch, so once one is due, all that are half way there go with it.

    Args:
        seconds: What each batch has spent in its envs.
        logged: The bytes that the journal has ever logged for a batch.
        most_bytes: Of those, between two snapshots.
    """
    shares = [
        max(
            0.0,  # First, so that it wins over a NaN, which a worker's seconds may be.
            (spent - own.taken_at) / max(own.interval, 1e-9),
            0 if own.refusal else (logged - own.logged) / max(most_bytes, 1),
        )
        for own, spent in zip(schedules, seconds, strict=True)
    ]
    return [at for at, share in enumerate(shares) if share >= 0.5] if max(shares) >= 1 else []
