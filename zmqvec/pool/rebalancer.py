"""Keeping an eye on the pool between steps: it measures, asks the policy, and starts its moves."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from zmqvec.client.batches import Batch, State
from zmqvec.client.client import Client
from zmqvec.client.stats import IN_ENVS, STEPS
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.errors import WorkerLostError
from zmqvec.pool.background import Background
from zmqvec.pool.directory import Directory
from zmqvec.pool.discovery import Found
from zmqvec.pool.moves import Mover, Transfer, describe
from zmqvec.pool.policy import BatchLoad, Memory, Move, Offer, plan, slow_workers
from zmqvec.pool.recycler import Recycler
from zmqvec.pool.revisions import reads_snapshots_of
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Job, finish

_ROUND_SECONDS = 1.0
# A `hello` costs a new connection, so workers in use, whose steps tell most, are asked seldom.
_LOOKOUT_SECONDS, _REFRESH_SECONDS, _ANSWER_SECONDS = 2.0, 20.0, 1.0
_HURRIED_SECONDS = 0.2  # While a worker is shutting down, for those that did not answer the last time.
_WORKERS_PER_SECOND = 20  # A large pool is asked less often.
_SLOW_ROUND_SECONDS, _SLOW_ROUNDS = 2.0, 2  # For the warning of a slow worker.
_GIVE_WAY_SECONDS = 2.0  # Then a move that is not ready makes way for a worker that is shutting down.

# What the workers said, which were not asked, and the layout at the time.
_Survey = tuple[Found, set[Address], object]

logger = logging.getLogger("zmqvec")


class Rebalancer:
    """Measures the batches between steps, and starts the moves that the policy asks for.

    Args:
        processes: Returns the most batches that the user wants on a worker, if any.
    """

    def __init__(
        self,
        client: Client,
        directory: Directory,
        background: Background,
        processes: Callable[[Address], int | None],
    ) -> None:
        self._client, self._batches, self._spec = client, client.batches, client.spec
        self._directory, self._background, self._processes = directory, background, processes
        self.mover, limit = Mover(client, directory), client.spec.options.recycle_mb
        self._recycler = (
            Recycler(limit, self._batches, self.mover, background, directory.discovery.keys)
            if limit
            else None
        )
        self._lookout: Future[_Survey | None] | None = None
        self._workers: dict[Address, WorkerInfo] = {}
        self._surveyed: object = None  # The `_layout` for which `_workers` tells the free room.
        self._memory, now = Memory(), time.monotonic()
        self._next_round, self._next_lookout, self._next_refresh = now + _ROUND_SECONDS, now, now
        # By batch id, its steps and seconds at the last round, and at the last look for slow workers.
        self._sums, self._slow_sums = dict[bytes | None, np.ndarray](), dict[bytes | None, np.ndarray]()
        self._slow_rounds, self._by_hand, self._handing_over = 0, False, False

    def tick(self, now: float) -> None:
        if self._by_hand:
            return
        if self._recycler:
            self._recycler.tick(now)
        if self._spec.options.rebalance:
            self._look_out(now)
        elif now >= self._next_round and not self._spec.private:
            self._next_round = now + _SLOW_ROUND_SECONDS
            self._warn_of_slow_workers(now)

    def _layout(self) -> object:
        """Return something that changes whenever the room that we take, or a worker's wish to leave, does."""
        return self.mover.ended, [(batch.id, batch.leaving) for batch in self._batches]

    def _look_out(self, now: float) -> None:
        leaving = [batch for batch in self._batches if batch.leaving]
        self._handing_over = bool(leaving)
        if self._lookout and self._lookout.done():
            surveyed, self._lookout = self._lookout.result(), None
            if surveyed:
                self._note(*surveyed)
        if not leaving and now < self._next_round:
            return
        if transfers := self.mover.transfers:
            if any(all(batch not in each.old for each in transfers) for batch in leaving):
                for each in [each for each in transfers if now > each.begun_at + _GIVE_WAY_SECONDS]:
                    if not any(batch.leaving for batch in each.old):
                        self.mover.drop(each, "a worker is shutting down")
            return
        layout = self._layout()
        if not self._lookout and (layout != self._surveyed or now >= self._next_lookout):
            self._start_survey(layout, now)
        if layout == self._surveyed and (leaving or all(each.state is State.READY for each in self._batches)):
            self._next_round = now + _ROUND_SECONDS
            if not self._round(now):
                for batch in leaving:  # Nothing can take it now, so its worker need not wait.
                    self._client.lifecycle.fail(
                        batch, WorkerLostError("the worker is shutting down"), planned=True
                    )

    def _start_survey(self, layout: object, now: float) -> None:
        homes = {batch.worker.address for batch in self._batches}
        pause = len(self._workers) / _WORKERS_PER_SECOND
        whole = layout != self._surveyed or now >= self._next_refresh
        skipped = set() if whole else homes & self._workers.keys()
        self._next_lookout = now + max(_LOOKOUT_SECONDS, pause)
        if whole:
            self._next_refresh = now + max(_REFRESH_SECONDS, 10 * pause)
        self._lookout = self._background.start(self._survey(homes, skipped, layout))

    def _survey(self, homes: set[Address], skipped: set[Address], layout: object) -> Job[_Survey]:
        hurry_at, expected = time.monotonic() + _HURRIED_SECONDS, self._workers.keys() - skipped

        def enough(found: Found) -> bool:
            return self._handing_over and time.monotonic() >= hurry_at and expected <= found.keys()

        found = yield from self._directory.discovery.survey(homes, _ANSWER_SECONDS, enough, skipped)
        return found, skipped, layout

    def _note(self, found: Found, skipped: set[Address], layout: object) -> None:
        answered = {address: worker for address, worker in found.items() if isinstance(worker, WorkerInfo)}
        for worker in answered.values():
            self._directory.snapshot_keys.see(worker)
        self._workers = {
            address: self._workers[address] for address in skipped & self._workers.keys()
        } | answered
        self._surveyed = layout

    def _loads(self, last: dict[bytes | None, np.ndarray], *, force: bool = False) -> list[BatchLoad]:
        """Measure the batches since the figures `last`, and bring those up to date."""
        sums, loads = self._client.stats.sums(self._batches)[[STEPS, IN_ENVS]].T, []
        before = last.copy()
        last.clear()
        last.update({batch.id: own for batch, own in zip(self._batches, sums, strict=True)})
        for batch, own in zip(self._batches, sums, strict=True):
            # A batch that is new since the last round has its forerunners' counts, so it is not measured yet.
            steps, seconds = own - (before.get(batch.id, own) if before else 0)
            measured = steps > 0 and 0 < seconds < math.inf
            loads.append(
                BatchLoad(
                    batch.env_ids,
                    batch.address,
                    float(seconds / steps * len(batch.env_ids)) if measured else None,
                    batch.origin.number,
                    movable=batch.state is State.READY and (self.mover.is_exact(batch) or force),
                    divisible=self.mover.is_divisible(batch),
                )
            )
        return loads

    def _takers(self, batch: Batch, workers: list[WorkerInfo], now: float) -> set[Address]:
        """Return the workers that can take a batch. Another revision is only for one that must leave."""
        directory, exact = self._directory, self.mover.is_exact(batch)
        able = [
            worker
            for worker in workers
            if "handover" in worker.features
            and not directory.obstacle(worker, batch.simulator, 1, (1, 1))
            and (not exact or reads_snapshots_of(worker, batch.worker))
        ]
        same = [worker for worker in able if not directory.revisions.differs(worker, batch.simulator)]
        if batch.leaving and not any(all(w.free) and not directory.health.avoids(w, now) for w in same):
            same = able
        return {worker.address for worker in same}

    def _offers(self, workers: dict[Address, WorkerInfo], now: float, *, force: bool = False) -> list[Offer]:
        spec, homes = self._spec, {batch.worker.address for batch in self._batches}
        leaving = {batch.worker.address for batch in self._batches if batch.leaving}
        # What decides where a batch can go, with the origins that have it.
        kinds: dict[object, tuple[Batch, set[int]]] = {}
        for batch in self._batches:
            kind = batch.simulator, batch.worker.snapshot_keys[:1], self.mover.is_exact(batch), batch.leaving
            kinds.setdefault(kind, (batch, set()))[1].add(batch.origin.number)
        staying = [each for address, each in workers.items() if not (each.draining or address in leaving)]
        able = [
            (self._takers(batch, staying, now), batch.origin.env, origins)
            for batch, origins in kinds.values()
        ]
        offers, seen, shared = [], set(), dict[frozenset[int], frozenset[int]]()
        for address, worker in sorted(workers.items(), key=lambda item: item[0] not in homes):
            if worker.worker_id in seen:  # One worker under two addresses.
                continue
            seen.add(worker.worker_id)
            takes, refuses, sizes = set[int](), set[int](), []
            for takers, env, origins in able:
                (takes if address in takers else refuses).update(origins)
                sizes += [entry.max_batch_envs for entry in worker.catalog if entry.name == env]
            takes -= refuses | (set() if force else self.mover.misfits_on(worker))
            own = frozenset(() if self._directory.health.avoids(worker, now) else takes)
            free_envs, free_batches = (0, 0) if self._directory.health.is_full(worker, now) else worker.free
            offers.append(
                Offer(
                    str(address),
                    worker.worker_id,
                    worker.cores,
                    worker.busy_cores,
                    free_envs,
                    free_batches,
                    min(spec.max_batch_envs, min(sizes, default=1)),
                    self._processes(address),
                    shared.setdefault(own, own),
                    worker.draining or address in leaving,
                )
            )
        return offers

    def _round(self, now: float, *, eager: bool = False, force: bool = False) -> list[Transfer]:
        for batch in self._batches:
            if (refusal := batch.schedule.refusal) and not force:
                self.mover.warn_of_staying(batch, refusal)
        loads, offers = self._loads(self._sums, force=force), self._offers(self._workers, now, force=force)
        moves, self._memory = plan(loads, offers, self._memory, now, eager=eager)
        return [*map(self._begin, moves)]

    def _begin(self, move: Move) -> Transfer:
        workers = {str(address): worker for address, worker in self._workers.items()}
        old = [self._client.dispatcher.batch_of(envs.start) for envs in move.old]
        new = [(envs, workers[address]) for envs, address in move.new]
        fits = all(self.mover.fits(old[0].origin.number, worker) for _, worker in new)
        return self.mover.begin(old, new, move.reason, exact=fits and all(map(self.mover.is_exact, old)))

    def rebalance(self, *, force: bool) -> list[dict[str, Any]]:
        """Do one round now, and wait for its moves."""
        client, mover, self._by_hand = self._client, self.mover, True
        try:
            # A new vector env's first checkpoints may still be on their way.
            client.run(
                lambda: not (mover.transfers or any(batch.takes_checkpoint for batch in self._batches))
            )
            homes = {batch.worker.address for batch in self._batches}
            self._note(*finish(self._survey(homes, set(), self._layout())))
            transfers = self._round(time.monotonic(), eager=True, force=force)
            # After a forced move, the new batches still have to recover.
            client.run(
                lambda: not mover.transfers and all(b.state is State.READY or b.error for b in self._batches)
            )
        finally:
            self._by_hand = False
        return [each for transfer in transfers if transfer.done for each in describe(transfer)]

    def _warn_of_slow_workers(self, now: float) -> None:
        workers = {batch.worker.address: batch.worker for batch in self._batches}
        if len(workers) < 2:
            return
        slow = slow_workers(self._loads(self._slow_sums), self._offers(workers, now))
        self._slow_rounds = self._slow_rounds + 1 if slow else 0
        if self._slow_rounds >= _SLOW_ROUNDS:
            self._next_round, (address, factor) = math.inf, max(slow.items(), key=lambda item: item[1])
            logger.warning(
                "worker %s is %.0f times slower than the others, and every `step` waits for it. With "
                'on_failure="restore" and rebalance=True, its envs would move to them',
                *(address, factor),
            )
