"""Runners that keep their envs after a batch has closed, for the next batch that wants the same."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from zmqvec.runner.supervisor import Process, Supervisor
from zmqvec.worker.capacity import Capacity, Claim, left
from zmqvec.worker.hosted_batch import HostedBatch


class _Kept(NamedTuple):
    signature: object
    until: float


class WarmRunners:
    """They take room, and give way to any batch that needs it.

    Args:
        grace: The seconds that one has to close its envs.
    """

    def __init__(self, supervisor: Supervisor, capacity: Capacity, grace: float) -> None:
        self._supervisor, self._capacity, self._grace = supervisor, capacity, grace
        self._kept: dict[Process, _Kept] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def keep(self, process: Process, batch: HostedBatch) -> None:
        process.kill_at = math.inf
        self._kept[process] = _Kept(batch.signature, time.monotonic() + batch.served.keep_warm)

    def take(self, batch: HostedBatch) -> Process | None:
        """Hand over a runner that has the envs which a batch wants, if there is one."""
        for process, kept in self._kept.items():
            if kept.signature == batch.signature:
                self.forget(process)
                return process
        return None

    def forget(self, process: Process) -> None:
        self._kept.pop(process, None)

    def give_way(self, batch: HostedBatch) -> bool:
        """Stop those that are in the way of a new runner for a batch, and tell whether it can start now."""
        running = [*self._supervisor.processes.values()]
        while self._kept and not self._fits_beside(batch, [each for each in running if not each.leaving]):
            self._stop(next(iter(self._kept)))
        return self._fits_beside(batch, running)

    def _fits_beside(self, batch: HostedBatch, processes: list[Process]) -> bool:
        claims = [batch.claim, *(Claim("", each.size) for each in processes)]
        return min(left(self._capacity.total, claims)) >= 0

    def stop_expired(self, now: float) -> None:
        for process in [process for process, kept in self._kept.items() if kept.until <= now]:
            self._stop(process)

    def stop_all(self) -> None:
        self.stop_expired(math.inf)

    def _stop(self, process: Process) -> None:
        self.forget(process)
        self._supervisor.stop(process, self._grace)
