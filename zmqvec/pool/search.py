"""Finding new homes for lost batches. That is done in the background, so the other batches keep stepping."""

from __future__ import annotations

import contextlib
import socket
import time
from collections import Counter

from zmqvec.client.batches import Batch, State
from zmqvec.client.client import Client
from zmqvec.client.options import wait_advice
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import printable
from zmqvec.pool.background import Background
from zmqvec.pool.directory import FULL, Directory
from zmqvec.pool.discovery import Found
from zmqvec.pool.revisions import reads_snapshots_of
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Job
from zmqvec.transport.shortage import SYSTEM_ERRORS, explain

_ROUND_SECONDS = 2.0  # Then names are resolved again.
_HOME_PATIENCE = 0.25  # For a batch's own worker to answer, when another could take it.
_PAUSE_SECONDS = 0.1


class Search:
    def __init__(self, client: Client, directory: Directory, background: Background) -> None:
        self._directory, self._lifecycle, self._batches = directory, client.lifecycle, client.batches
        self._options, self._poller = client.spec.options, client.links.poller
        self._waker, self._woken = socket.socketpair()
        self._poller.add(self._woken.fileno(), self._on_result)
        self._background = background
        self._seekers: list[Batch] = []  # Those that the round under way is for.
        self._found: Found = {}
        self._problem = ""
        self._restores = self._options.takes_snapshots

    def search(self, pause: float = 0.0) -> None:
        """Start a round for the batches that are placing, unless one is under way."""
        if self._seekers:
            return
        self._seekers = [batch for batch in self._batches if batch.state is State.PLACING]
        if self._seekers:
            self._background.start(self._survey(time.monotonic() + pause))

    def _survey(self, started: float) -> Job[None]:
        self._found, self._problem = {}, "no worker's name resolves"
        homes = {batch.worker.address for batch in self._seekers}
        health = self._directory.health

        def enough(found: Found) -> bool:
            now = time.monotonic()
            good = {
                address
                for address, worker in found.items()
                if isinstance(worker, WorkerInfo)
                and not health.avoids(worker, now)
                and any(
                    not (self._obstacle(batch, worker, worker.free, now) or any(self._risks(batch, worker)))
                    for batch in self._seekers
                )
            }
            return homes <= good or (bool(good) and now > started + _HOME_PATIENCE)

        try:
            while time.monotonic() < started:
                yield [], started
            self._found = yield from self._directory.discovery.survey(homes, _ROUND_SECONDS, enough)
        except SYSTEM_ERRORS as error:
            self._problem = f"the workers could not be listed: {explain(error)}"
        except Exception as error:  # A pool's `addresses` is someone else's code.
            self._problem = f"listing the workers raised {error!r}"
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def _on_result(self) -> None:
        self._woken.recv(1)
        seekers, self._seekers = self._seekers, []
        free = {
            address: worker.free for address, worker in self._found.items() if isinstance(worker, WorkerInfo)
        }
        for worker in self._found.values():
            if isinstance(worker, WorkerInfo):
                self._directory.snapshot_keys.see(worker)
        for batch in seekers:
            if batch.state is State.PLACING:
                self._place(batch, free)
        self.search(_PAUSE_SECONDS if any(batch.state is State.PLACING for batch in seekers) else 0)

    def _place(self, batch: Batch, free: dict[Address, tuple[int, int]]) -> None:
        usable, obstacles, now = [], [], time.monotonic()
        for address, worker in self._found.items():
            if not isinstance(worker, WorkerInfo):
                obstacles.append(str(worker))
            elif why := self._obstacle(batch, worker, free[address], now):
                obstacles.append(f"worker {address} {why}")
            else:
                usable.append(worker)
        if not usable:
            full = any(each.endswith(FULL) for each in obstacles)
            advice = f". {wait_advice(self._options.wait)}" if full else ""
            batch.obstacle = (printable("; ".join(obstacles)) or self._problem) + advice
            return
        best = self._best(batch, usable, now)
        free[best.address] = (free[best.address][0] - len(batch.env_ids), free[best.address][1] - 1)
        self._lifecycle.open(batch, best)

    def _best(self, batch: Batch, usable: list[WorkerInfo], now: float) -> WorkerInfo:
        health, ours, working = self._directory.health, Counter[Address](), set()
        for each in self._batches:
            ours[each.worker.address] += len(each.env_ids) if each.id else 0
            if each.state is State.READY and not health.strikes(each.worker):
                working.add(each.worker.address)
        flees = health.keeps_failing(batch.worker)

        def rank(worker: WorkerInfo) -> tuple[float, ...]:
            avoided, strikes = bool(health.avoids(worker, now)), health.strikes(worker)
            return (
                strikes if avoided else 0,
                *self._risks(batch, worker),
                health.is_crowded(worker, now),
                worker.address != batch.worker.address or flees,
                self._directory.snapshot_keys.unreadable(worker) if self._restores else 0,
                flees and worker.address not in working,  # It has been through enough to try an unknown one.
                strikes if flees else 0,
                ours[worker.address] / worker.cores,
            )

        return min(usable, key=rank)

    def _risks(self, batch: Batch, worker: WorkerInfo) -> tuple[bool, bool]:
        """Tell whether a worker has another revision, and whether it cannot read the batch's snapshots."""
        differs = bool(self._directory.revisions.differs(worker, batch.simulator))
        return differs, self._restores and not reads_snapshots_of(worker, batch.worker)

    def _obstacle(self, batch: Batch, worker: WorkerInfo, free: tuple[int, int], now: float) -> str | None:
        room = (0, 0) if self._directory.health.is_full(worker, now) else free
        return self._directory.obstacle(worker, batch.simulator, len(batch.env_ids), room)

    def close(self) -> None:
        self._poller.remove(self._woken.fileno())
        self._waker.close()
        self._woken.close()
