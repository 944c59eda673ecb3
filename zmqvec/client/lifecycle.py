"""A batch's way from a search to READY, and what becomes of it when it fails."""

from __future__ import annotations

import logging
import math
import os
import time
from typing import Any

from zmqvec.client.batches import Batch, BatchFailure, Flight, Recovery, State, Wait
from zmqvec.client.budget import Budget
from zmqvec.client.checkpointing import Checkpointer
from zmqvec.client.deadlines import has_passed, no_reply
from zmqvec.client.dispatch import Dispatcher
from zmqvec.client.env_states import EnvStates
from zmqvec.client.links.links import Links
from zmqvec.client.options import wait_advice
from zmqvec.client.rebuilding import Rebuilder, ReplayError
from zmqvec.client.spec import Spec
from zmqvec.client.stats import RESTARTS, Stats
from zmqvec.client.tasks import Task, Tasks
from zmqvec.client.worker_info import OtherRevisionError, WorkerInfo, failure, first_line, locate, name_envs
from zmqvec.client.workers import Workers
from zmqvec.errors import (
    EnvError,
    ProtocolError,
    RefusedError,
    WorkerLostError,
    WorkerTimeoutError,
    ZmqVecError,
    printable,
)
from zmqvec.protocol.messages import ID_BYTES, field, list_field
from zmqvec.protocol.request import EnvSet, members

_MOST_REPLAY_FAILURES = 2  # From snapshots. A runner's death in one may be chance.

logger = logging.getLogger("zmqvec")


class Lifecycle:
    """Only the envs of a batch that is not ready wait for it: their requests stay in its queue.

    Attributes:
        unready: The batches that have a deadline of their own, also those that stand by.
        unproven: The envs of the batches that have answered nothing of the caller's since a failure.
    """

    def __init__(
        self,
        spec: Spec,
        envs: EnvStates,
        dispatcher: Dispatcher,
        links: Links,
        stats: Stats,
        workers: Workers,
    ) -> None:
        self._spec, self._envs, self._dispatcher, self._links = spec, envs, dispatcher, links
        self._stats, self._workers = stats, workers
        self.rebuilder = Rebuilder(spec, envs, dispatcher, stats)
        self.checkpointer = Checkpointer(spec, envs, dispatcher, stats)
        self.tasks = Tasks()
        self.unready: dict[Batch, None] = {}
        self.broken: EnvSet = 0
        self.unproven: EnvSet = 0

    def _enter(self, batch: Batch, state: State, seconds: float | None = None) -> None:
        now = time.monotonic()
        batch.state, batch.wait = state, None if seconds is None else Wait(now, now + seconds)
        self.unready.pop(batch, None)
        if batch.wait:
            self.unready[batch] = None
        if not batch.stands_by:
            self.broken = self.broken | batch.envs if state is State.BROKEN else self.broken & ~batch.envs
        self._dispatcher.reroute()

    def open(self, batch: Batch, worker: WorkerInfo) -> None:
        if escapes := self._workers.choose(batch, worker):
            batch.budget.refund(batch.address)
        # A replay would only repeat the failure, so these episodes end here. But after exactly two failures,
        # a healthier worker gets one more try.
        if batch.suspects and not (escapes and batch.strikes == 2):
            self.rebuilder.give_up(batch, batch.suspects)
        batch.suspects, batch.opened_at = 0, time.monotonic()
        batch.worker, batch.id, batch.models = worker, os.urandom(ID_BYTES), ()
        self._enter(batch, State.OPENING, batch.origin.timeouts.open)
        purpose = "restart" if batch.has_served else "move" if batch.stands_by else None
        self._links.open(batch, batch.origin.opening(batch.env_ids, worker, purpose))

    def on_open(self, batch: Batch, reply: dict[str, Any]) -> None:
        if reply.get("error") is not None:
            error, code, culprits = failure(reply["error"], batch.env_ids, "open")
            self.fail(batch, error, culprits, code=code)
            return
        try:
            self._workers.check(batch, reply)
            self._spec.agree(reply, batch.address, batch.env_ids)
            self._spec.note_warnings(reply)
            batch.pid = field(reply, "pid", int, None)
            names = list_field(reply, "normalisers", None, [str], [])
            batch.normalisers = [printable(name, 80) for name in names[:8]]
            self._workers.opened(batch)
            self._envs.start_journal([len(each.env_ids) for each in self._dispatcher.batches])
            if "run" not in batch.worker.features:
                self._envs.follow_for_policies()
            self._enter(batch, State.ATTACHING, batch.origin.timeouts.connect)
            self._links.attach(batch, reply)
        except (ProtocolError, RefusedError) as error:
            self.fail(batch, error)

    def on_attach(self, batch: Batch) -> None:
        if batch.stands_by:
            self._enter(batch, State.STANDBY)
        else:
            self.start(batch)

    def start(self, batch: Batch) -> None:
        """Make the envs of an open batch what they should be, and then give it the caller's requests."""
        self._enter(batch, State.REBUILDING)
        batch.has_served, self.tasks[batch] = True, self._rebuild(batch)

    def _rebuild(self, batch: Batch) -> Task[None]:
        rebuilder, recovery = self.rebuilder, batch.recovery
        try:
            yield from rebuilder.set_attributes(batch)
            if batch.has_past:
                how = yield from rebuilder.rebuild(batch)
                yield from rebuilder.set_sampling(batch)
                self._report(batch, how)
            elif recovery.causes:
                lost = rebuilder.losses(batch, between_episodes=False)
                if recovery.told:  # The error has told the caller more than a flag would.
                    self._envs.forget_loss(batch.envs)
                self._report(batch, f"was replaced at a reset\n{lost}")
        except ReplayError as error:
            recovery.problem = str(error)
            self.checkpointer.drop(batch)
            self._abandon(batch, force=False)
            self._look_for_worker(batch)
        except BatchFailure as failed:
            self.fail(batch, failed.error, failed.culprits)
        except GeneratorExit:
            raise
        except BaseException:  # Such as an alarm's handler. Nothing would go on with this batch.
            self.fail(batch, ZmqVecError("its rebuilding was interrupted"), planned=True)
            raise
        else:
            self.make_ready(batch)

    def make_ready(self, batch: Batch) -> None:
        batch.has_served, batch.has_past, batch.recovery = True, self._spec.options.recovers, Recovery()
        self._enter(batch, State.READY)
        self.checkpointer.take_first(batch)
        self._dispatcher.release(batch)

    def _report(self, batch: Batch, how: str) -> None:
        recovery = batch.recovery
        self._stats.count(batch, RESTARTS, bool(recovery.causes))
        what, *notes = how.strip().split("\n")
        causes = ". ".join(["; ".join(filter(None, [recovery.moved, *recovery.causes])), *notes])
        logger.warning("%s %s, on %s, after: %s", name_envs(batch.env_ids), what, batch.address, causes)

    def note_success(self, envs: EnvSet) -> None:
        """Note that these envs have answered a request of the caller's."""
        for batch in self._dispatcher.batches:
            if batch.envs & envs & self.unproven:
                batch.unproven &= ~envs
                if not batch.unproven:
                    batch.budget.succeed()
                    batch.strikes, self.unproven = 0, self.unproven & ~batch.envs

    def tick(self, now: float, *, was_away: bool) -> None:
        for batch in [*self.unready]:
            if batch.wait and has_passed(batch.wait, now, was_away=was_away):
                if batch.state is State.PLACING:
                    self.fail(batch, WorkerLostError(f"found no worker for the batch: {batch.obstacle}"))
                elif batch.state is State.OPENING:
                    self.fail(batch, no_reply("open", now - batch.wait.since, "open_timeout"))
                else:
                    self.fail(batch, no_reply("attach", now - batch.wait.since, "connect_timeout"))

    def fail(
        self, batch: Batch, error: Exception, culprits: EnvSet = 0, *, code: str = "", planned: bool = False
    ) -> None:
        """The batch is lost. `culprits` are the envs to blame; `planned` means an orderly shutdown."""
        if batch.state is State.BROKEN:
            return
        now, recovery, planned = time.monotonic(), batch.recovery, planned or code == "draining"
        locate(error, batch.address, [*members(culprits or batch.envs)])
        flights = self._dispatcher.flights_of(batch)
        flight = flights[0] if flights else None
        running = flight.waiting & batch.envs if flight else 0
        recovery.told |= any(each.waits[batch].overdue for each in flights if batch in (each.waits or ()))  # type: ignore[index]
        recovery.causes = [*recovery.causes[-4:], first_line(error)]
        self._abandon(batch, force=not planned and not isinstance(error, EnvError))
        if in_checkpoint := bool(flight and flight.pending.is_checkpoint and not planned):
            batch.schedule.fail(hung=isinstance(error, WorkerTimeoutError))
        if not (planned or batch.state is State.PLACING):
            self._workers.blame(batch, error, code, flight.sent_at if flight else now)
        if code == "full" and batch.has_served:  # A new batch has had its wait for room in `connect`.
            error.args = (f"{error}. {wait_advice(self._spec.options.wait)}",)
        worker = None if batch.state is State.PLACING else batch.address
        if not batch.has_served or code == "unauthorized" or self._links.close_tracker.begun:
            self._break(batch, error)
        elif isinstance(error, OtherRevisionError):
            batch.obstacle = str(error)
            self._look_for_worker(batch)  # At no cost to the budget: each such worker is found out once.
        elif batch.state is State.OPENING and code == "full":
            batch.obstacle = str(error)
            self._look_for_worker(batch, batch.search)  # The same search goes on, at no cost to the budget.
        elif not self._spec.options.recovers:
            self._replace_or_break(batch, error)
        elif not (planned or in_checkpoint) and batch.budget.spend(recovery.causes[-1], now, worker):
            error.args = (f"{batch.budget.history(now)}\n\n{error}",)
            self._break(batch, error)
        else:
            self.unproven |= batch.envs
            # Only a failure that the envs could have caused counts against their request.
            envs_fault = code == "runner_died" or isinstance(error, EnvError | WorkerTimeoutError)
            if envs_fault and not in_checkpoint and (flight or batch.state is State.REBUILDING):
                self._strike(batch, flight, culprits, running)
            self._look_for_worker(batch)

    def _strike(self, batch: Batch, flight: Flight | None, culprits: EnvSet, running: EnvSet) -> None:
        if flight and flight.request.op == "replay" and self._spec.options.takes_snapshots:
            batch.recovery.replay_failures += 1
            if batch.recovery.replay_failures >= _MOST_REPLAY_FAILURES:
                batch.recovery.problem = batch.recovery.causes[-1]
                self.checkpointer.drop(batch)
            return
        batch.strikes += 1
        batch.suspects = (culprits or batch.envs) if batch.strikes > 1 else 0
        if flight and not flight.pending.own:
            batch.unproven = culprits or running

    def _abandon(self, batch: Batch, *, force: bool) -> None:
        """Close the batch on its worker. The caller's requests in flight go back into its queue."""
        self.tasks.pop(batch, None)
        self._dispatcher.withdraw(batch, WorkerLostError("the batch is lost"))
        if batch.id is not None:
            self._workers.dropped(batch)
            self._links.abandon(batch, force=force)
        batch.id = None
        batch.leaving = batch.retires = batch.paused = False

    def _replace_or_break(self, batch: Batch, error: Exception) -> None:
        """Fail the batch's requests, up to a reset that may take its place."""
        # A reset of only some envs must not hide that the others are lost too.
        told = batch.recovery.told or isinstance(error, WorkerTimeoutError)
        while batch.queue:
            pending, _ = batch.queue[0]
            if (own := pending.replaces & batch.envs) and (told or own == batch.envs):
                pending.replaces ^= own
                self.replace(batch)
                return
            batch.reject(*batch.queue.popleft(), error)
            told = True
        self._break(batch, error)

    def _break(self, batch: Batch, error: Exception) -> None:
        self._enter(batch, State.BROKEN)
        batch.error = error
        while batch.queue:
            batch.reject(*batch.queue.popleft(), error)

    def replace(self, batch: Batch) -> None:
        """Start over with a new batch, whose envs all need a reset."""
        if batch.error:
            batch.error, batch.budget = None, Budget(self._spec.options.max_restarts)
        self._envs.start_over(batch.envs)
        self.checkpointer.drop(batch)
        batch.has_past, batch.recovery = False, Recovery(batch.recovery.causes, batch.recovery.told)
        batch.strikes = batch.suspects = batch.unproven = 0
        self._look_for_worker(batch)

    def _look_for_worker(self, batch: Batch, search: Wait | None = None) -> None:
        wait = self._spec.options.wait
        self._enter(
            batch, State.PLACING, batch.origin.timeouts.connect + (math.inf if wait is None else wait)
        )
        batch.wait = batch.search = search or batch.wait
        if worker := self._workers.find(batch):
            self.open(batch, worker)

    def close(self, batch: Batch, *, force: bool) -> None:
        busy = any(not flight.pending.is_checkpoint for flight in self._dispatcher.flights_of(batch))
        self._abandon(batch, force=force or busy or batch.state is State.OPENING)
        self._break(batch, ZmqVecError("the env is closed"))
