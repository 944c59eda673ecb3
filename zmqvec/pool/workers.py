"""The pool as a client uses it: finding workers for batches, keeping leases, and learning from failures."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from zmqvec.client.batches import Batch, State
from zmqvec.client.client import Client
from zmqvec.client.worker_info import OtherRevisionError, Simulator, WorkerInfo
from zmqvec.client.workers import Workers
from zmqvec.errors import WorkerLostError
from zmqvec.pool.background import Background
from zmqvec.pool.directory import Directory
from zmqvec.pool.leases import Leases
from zmqvec.pool.rebalancer import Rebalancer
from zmqvec.pool.search import Search
from zmqvec.transport.addresses import Address


class PoolWorkers(Workers):
    """`serve` it to its client before any batch opens.

    Args:
        processes: Returns the most batches that the user wants on a worker, if any.
    """

    inline = False

    def __init__(self, directory: Directory, processes: Callable[[Address], int | None]) -> None:
        self.directory, self.keys, self._processes = directory, directory.discovery.keys, processes
        self._background = Background()
        self._leases = Leases(self._background, self.keys)
        self._search: Search | None = None
        self.rebalancer: Rebalancer | None = None
        self._checked: Simulator | None = None  # What the batch that is opening runs, if it is accepted.

    def serve(self, client: Client) -> None:
        self._client, self._search = client, Search(client, self.directory, self._background)

    def start_watching(self) -> None:
        """All batches have opened, so they may be measured and moved."""
        self.rebalancer = Rebalancer(self._client, self.directory, self._background, self._processes)

    def find(self, batch: Batch) -> None:
        if self._search:
            self._search.search()

    def choose(self, batch: Batch, worker: WorkerInfo) -> bool:
        batch.last_resort = bool(self.directory.revisions.differs(worker, batch.simulator))
        return self.directory.health.is_escape(batch.worker, worker)

    def check(self, batch: Batch, reply: dict[str, Any]) -> None:
        if not self.directory.spec.private:
            revisions = self.directory.revisions
            self._checked = revisions.check(
                batch.worker, batch.simulator, reply, last_resort=batch.last_resort
            )
            self.directory.snapshot_keys.use(batch.worker)

    def opened(self, batch: Batch) -> None:
        batch.simulator = self._checked or batch.simulator
        self.directory.health.succeeded(batch.worker, time.monotonic())
        if batch.id and batch.worker.lease is not None:
            self._leases.keep(batch.id, batch.worker.address, batch.worker.lease)

    def dropped(self, batch: Batch) -> None:
        self._leases.drop(batch.id or b"")

    def blame(self, batch: Batch, error: Exception, code: str, worked_at: float) -> None:
        health, now, opening = self.directory.health, time.monotonic(), batch.state is State.OPENING
        if code == "full":
            health.had_no_room(batch.worker, now)
        elif not isinstance(error, OtherRevisionError):
            if not opening:
                health.succeeded(batch.worker, worked_at)
            lost, cause = (
                isinstance(error, WorkerLostError) and code != "runner_died",
                batch.recovery.causes[-1],
            )
            health.failed(
                batch.worker,
                cause,
                now,
                opened_at=batch.opened_at,
                at_open=opening and not lost,
                worker_lost=lost,
            )

    def tick(self, now: float) -> None:
        self._background.tick()
        if self.rebalancer:
            self.rebalancer.tick(now)

    def rebalance(self, *, force: bool) -> list[dict[str, Any]]:
        return (
            self.rebalancer.rebalance(force=force)
            if self.rebalancer and not self.directory.spec.private
            else []
        )

    def stop_moving(self) -> None:
        if rebalancer := self.rebalancer:
            self.rebalancer = None
            rebalancer.mover.close()

    def close(self) -> None:
        self._background.close()
        if self._search:
            self._search.close()
