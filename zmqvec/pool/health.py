"""Which workers keep failing one vector env's batches, and for how long each is avoided. No I/O, no clock.

A worker is known by its address, so one that dies and comes back keeps its record. Its first failure is put
down to chance. From the second on it is avoided, each time for longer. Only a long stretch of work clears
the record, because a simulator that crashes in `step` still answers `open`, `restore` and `reset`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from zmqvec.client.worker_info import WorkerInfo
from zmqvec.transport.addresses import Address

FIRST_SECONDS, _GROWTH, _MOST_SECONDS = 10.0, 3, 1800.0  # For which a worker is avoided.
_CLEARED_SECONDS = 600.0  # Of work without a failure.
_STRIKES_TO_AVOID = 2
# After a worker refused a batch for lack of room: it is not asked again, and then others come first.
_FULL_SECONDS, _CROWDED_SECONDS = 0.5, 60.0
_MOST_RECORDS = 10_000


@dataclass
class _Record:
    strikes: int = 0
    cause: str = ""
    failed_at: float = -math.inf
    avoided_until: float = -math.inf
    until_restart_of: str | None = None  # The `worker_id` whose end also ends the avoidance.
    working_since: float | None = None
    full_at: float = -math.inf


_CLEAN = _Record()


class Health:
    def __init__(self) -> None:
        self._records: dict[Address, _Record] = {}

    def _record(self, worker: WorkerInfo) -> _Record:
        """Return the record to write in. The one that was written longest ago makes way, if need be."""
        record = self._records[worker.address] = self._records.pop(worker.address, _Record())
        if len(self._records) > _MOST_RECORDS:
            del self._records[next(iter(self._records))]
        return record

    def failed(
        self,
        worker: WorkerInfo,
        cause: str,
        now: float,
        *,
        opened_at: float = math.inf,
        at_open: bool = False,
        worker_lost: bool = False,
    ) -> None:
        """Note that a batch failed on a worker, for another reason than lack of room.

        Args:
            opened_at: When the batch was sent there. One that was there before the worker's latest failure
                adds nothing to it: a worker that dies with 16 batches has failed once.
            at_open: The worker could not build the envs, which a second try would not change.
            worker_lost: The worker itself went away, so a restart is no sign that it was repaired.
        """
        record = self._record(worker)
        record.working_since = None
        if opened_at < record.failed_at and (record.strikes >= _STRIKES_TO_AVOID or not at_open):
            return
        record.strikes = max(record.strikes + 1, _STRIKES_TO_AVOID * at_open)
        record.cause, record.failed_at = cause, now
        record.until_restart_of = None if worker_lost else worker.worker_id
        if (times := record.strikes - _STRIKES_TO_AVOID) >= 0:
            record.avoided_until = now + min(FIRST_SECONDS * _GROWTH ** min(times, 20), _MOST_SECONDS)

    def succeeded(self, worker: WorkerInfo, now: float) -> None:
        """Note that a batch was working there at that time. Two such notes far apart clear the record."""
        if (record := self._records.get(worker.address)) is None or now < record.failed_at:
            return
        if record.working_since is None:
            record.working_since = now
        elif now - record.working_since >= _CLEARED_SECONDS:
            del self._records[worker.address]

    def avoids(self, worker: WorkerInfo, now: float) -> str | None:
        """Return the worker's latest failure, if it should get no batch while another worker can."""
        record = self._records.get(worker.address, _CLEAN)
        restarted = record.until_restart_of not in (None, worker.worker_id)
        return (record.cause or "it failed") if now < record.avoided_until and not restarted else None

    def strikes(self, worker: WorkerInfo) -> int:
        """Return how often it has failed since its record was last clear."""
        return self._records.get(worker.address, _CLEAN).strikes

    def keeps_failing(self, worker: WorkerInfo) -> bool:
        """Tell whether it is avoided, or was and has not yet cleared its record."""
        return self.strikes(worker) >= _STRIKES_TO_AVOID

    def is_escape(self, old: WorkerInfo, new: WorkerInfo) -> bool:
        """Tell whether a batch that goes from `old` to `new` leaves a bad worker for one that may be good."""
        return self.keeps_failing(old) and not self.keeps_failing(new)

    def had_no_room(self, worker: WorkerInfo, now: float) -> None:
        """Note that a worker refused a batch that its `hello` had room for. That is no fault."""
        self._record(worker).full_at = now

    def is_full(self, worker: WorkerInfo, now: float) -> bool:
        return now - self._records.get(worker.address, _CLEAN).full_at < _FULL_SECONDS

    def is_crowded(self, worker: WorkerInfo, now: float) -> bool:
        return now - self._records.get(worker.address, _CLEAN).full_at < _CROWDED_SECONDS
