"""The client's core: requests go in, and each of their envs is answered once. It blocks only in `poll`."""

from __future__ import annotations

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from zmqvec.client.answers import Answers
from zmqvec.client.batches import Batch, BatchFailure, Flight, State
from zmqvec.client.deadlines import Deadlines
from zmqvec.client.dispatch import Dispatcher
from zmqvec.client.env_states import EnvStates
from zmqvec.client.interrupts import Interrupts
from zmqvec.client.lifecycle import Lifecycle
from zmqvec.client.links.links import Links
from zmqvec.client.links.v1 import CLOSE_SECONDS
from zmqvec.client.pending import Pending
from zmqvec.client.spec import Spec
from zmqvec.client.stats import MOST_RECENT, Stats
from zmqvec.client.worker_info import combined, locate, name_envs
from zmqvec.client.workers import Workers
from zmqvec.errors import ProtocolError, RefusedError, WorkerTimeoutError, ZmqVecError
from zmqvec.protocol.limits import too_large
from zmqvec.protocol.reply import Reply
from zmqvec.protocol.request import EnvSet, Request, Selections, members
from zmqvec.protocol.result import Result, UnlikePartsError

TICK_SECONDS = 0.05
_AWAY_SECONDS = 0.5
_STRAGGLER_SECONDS = 0.25  # After one batch fails, for the others to answer or to fail with it.
_FINISH_SECONDS = 1.0  # At close, for requests in flight that have timed out.
_QUIET_SECONDS = 5.0  # A `close` that waits longer than this for a step says so.
_SILENCE_SECONDS = 3.0  # At close, for the next word that envs are still closing.

logger = logging.getLogger("zmqvec")


class Client:
    """One thread at a time may use it, inside `interrupts`. It is the `Receiver` of its links.

    Args:
        on_close: Called last, whatever happens.
    """

    def __init__(
        self, spec: Spec, batches: Sequence[Batch], workers: Workers, on_close: Callable[[], None]
    ) -> None:
        self.spec, self.workers, self._on_close = spec, workers, on_close
        self.selections = Selections(batches[-1].env_ids.stop)
        timeouts = [batch.origin.timeouts for batch in batches]
        self.envs = EnvStates(spec, self.selections, timeouts)
        self.stats = Stats(self.selections.num_envs, inline=workers.inline)
        self.dispatcher = Dispatcher(self.selections, spec.most_request_bytes)
        self.batches, self._flights = self.dispatcher.batches, self.dispatcher.flights
        self.place(batches)
        shortest = min(min(each.request, each.reset, each.open) for each in timeouts)
        self.deadlines = Deadlines(spec.options, self.dispatcher, self.envs, shortest)
        self.links = Links(spec, self, self.dispatcher.reroute, workers.keys, inline=workers.inline)
        self.lifecycle = life = Lifecycle(spec, self.envs, self.dispatcher, self.links, self.stats, workers)
        self._answers = Answers(spec, self.envs, self.selections, life.rebuilder, life.checkpointer)
        self.interrupts = Interrupts(enabled=not workers.inline)
        self.pid, self.closed, self._has_work = os.getpid(), False, False
        self._last_tick = self._left_at = self._back_at = self._last_left_at = time.monotonic()

    def place(self, batches: Sequence[Batch]) -> None:
        """Divide the envs among these batches. Those that go must have nothing in flight."""
        self.dispatcher.place(batches)
        self.stats.place(self.batches)
        if self.envs.journal:
            self.envs.journal.place([len(batch.env_ids) for batch in self.batches])

    def submit(
        self, request: Request, name: str = "", *, eager: bool = False, overtakes: bool = False
    ) -> Pending:
        """Have each env run a request after its earlier ones. Call `check` first.

        Args:
            overtakes: It is a reset or a load after a failure, which need not wait for a late batch.
        """
        envs = request.env_ids.bits
        pending = Pending(request, envs, name, eager, envs if overtakes else 0)
        if self.deadlines.any_overdue:
            (self.deadlines.hurry if overtakes else self.deadlines.resume)(envs, time.monotonic())
        if self.lifecycle.broken & envs:
            for batch in self.batches:
                if batch.error and batch.envs & envs:
                    pending.replaces &= ~batch.envs
                    self.lifecycle.replace(batch)
        self.dispatcher.send(pending, request)
        return pending

    def check(self, request: Request, name: str) -> None:
        """Raise if a request cannot be sent as it is. `name` is of the caller's method."""
        spec, env_ids, kept = self.spec, request.env_ids, 0
        if "mask" in request.columns:
            kept = sum(
                1 << env
                for env in env_ids.ids[[not own for own in spec.unpack(request.columns["mask"])]].tolist()
            )
        # A reset or a load needs nothing of what its envs were before.
        if needed := self.lifecycle.broken & (kept if request.op in ("reset", "load") else env_ids.bits):
            raise self.dispatcher.batch_of(next(members(needed))).error.with_traceback(None)  # type: ignore[union-attr]
        if request.op == "step" and (self.envs.new or spec.mode.refuses_done):
            unready = self.envs.unready(env_ids)
        else:
            unready = [*members(kept & self.envs.new)] if kept else []
        if unready:
            raise ResetNeeded(f"Cannot call `{name}` before a reset of {name_envs(unready)}.")
        if "subsets" not in spec.features or request.size() > spec.most_request_bytes:
            for batch, ids in self.dispatcher.shares(env_ids):
                if ids.tolist() != [*batch.env_ids]:
                    spec.require("subsets", "choosing some of a batch's envs")
                if (size := request.only(self.selections.of(ids)).size()) > spec.most_request_bytes:
                    raise ValueError(
                        f"the request cannot be sent: {too_large(size, spec.most_message_bytes)}"
                    )

    def fileno(self) -> int:
        """Return a descriptor that can be read when `poll` has work. Poll after `submit`, and each tick."""
        return self.links.poller.fileno()

    def poll(self, timeout: float) -> None:
        """Handle what has arrived and what is due, waiting up to `timeout`, and never over a tick."""
        if self._has_work or self.dispatcher.unsent:
            timeout = 0
        for connection in self.links.polled:
            if connection.unchecked and (connection.drain() or connection.unchecked):
                timeout = 0  # The caller may be content now, but a busy link must not starve the others.
        for callback in self.links.poller.wait(timeout if timeout < TICK_SECONDS else TICK_SECONDS):
            callback()
        if (now := time.monotonic()) - self._last_tick >= TICK_SECONDS:
            self._tick(now)
        while self.dispatcher.unsent:
            flight, error = self.dispatcher.unsent.pop()
            self._fail(flight, flight.waiting, ZmqVecError(str(error)))
        self._has_work = bool(self.lifecycle.tasks) and self.lifecycle.tasks.advance()
        if self.interrupts.pending:
            self.interrupts.deliver()

    def _tick(self, now: float) -> None:
        was_away, self._last_tick = now - self._last_tick > _AWAY_SECONDS, now
        self.links.tick(now)
        self.lifecycle.tick(now, was_away=was_away)
        for batch, error in self.deadlines.missed(now, was_away=was_away).items():
            self.lifecycle.fail(batch, error)
        self.workers.tick(now)
        if self.spec.options.takes_snapshots and not self.closed:
            self.lifecycle.checkpointer.take_due()

    def run(self, until: Callable[[], Any], deadline: float = math.inf) -> None:
        """Poll until the condition holds. If the time has come already, that is once."""
        self._left_at, self._back_at = self._last_left_at, time.monotonic()
        while not until():
            self.poll(max(left := deadline - time.monotonic(), 0))
            if left <= 0:
                break
        self._last_left_at = time.monotonic()

    def wait(self, pending: Pending, timeout: float | None = None) -> None:
        """Wait for all of a request, and raise its errors. If that times out, it can be waited for again."""
        self._left_at, self._back_at, pending.stall = self._last_left_at, time.monotonic(), None
        deadline = math.inf if timeout is None else self._back_at + timeout
        if timeout is not None:
            self.deadlines.allow(pending.waiting, deadline + 1)  # The caller's own deadline must come first.
        elif self.deadlines.any_overdue:
            self.deadlines.resume(pending.waiting, self._back_at)
        while not (pending.errors or pending.stall) and (
            pending.waiting or (pending.rest and self._go_on(pending))
        ):
            self.poll(left if (left := deadline - time.monotonic()) > 0 else 0)
            if left <= 0 and pending.waiting:
                self.links.take_finished()
                if pending.waiting or not pending.rest:
                    break
        self._last_left_at = time.monotonic()
        if pending.errors:
            self.run(lambda: not pending.waiting, min(deadline, time.monotonic() + _STRAGGLER_SECONDS))
            raise combined([error for error, _ in pending.errors])
        if pending.waiting:
            self.deadlines.give_up_waiting(pending.waiting)
            raise self._stalled(
                pending, f"The call to `{pending.name}_wait` has timed out after {timeout} second(s)."
            )

    def wait_for_any(self, envs: EnvSet, enough: Callable[[], Any], timeout: float | None) -> None:
        """Wait for answers from some of these envs until there are `enough`, or the timeout has passed."""
        now = time.monotonic()
        if self.deadlines.any_overdue:
            self.deadlines.resume(envs, now)
        if enough():  # Others may have finished too, and a hung one must be noticed even so.
            self.run(lambda: False, now)
        else:
            self.run(enough, math.inf if timeout is None else now + timeout)

    def _go_on(self, pending: Pending) -> bool:
        """Send the next steps of a request that goes in pieces, and tell whether there were any."""
        if not (request := next(pending.rest or iter(()), None)):
            return False
        pending.earlier, pending.results = (*pending.earlier, (pending.request.steps, pending.results)), []
        pending.request, pending.waiting = request, request.env_ids.bits
        self.dispatcher.send(pending, request)
        return True

    def _stalled(self, pending: Pending, message: str) -> Exception:
        late, error = [*members(pending.waiting)], pending.stall
        if error is None:
            batch = self.dispatcher.batch_of(late[0])
            error = locate(
                WorkerTimeoutError(message), batch.address, [*members(pending.waiting & batch.envs)]
            )
        if isinstance(error, ZmqVecError):
            error.env_ids = tuple(late)
        return error

    # What the links call.

    def on_reply(self, flight: Flight, reply: Reply) -> None:
        env_ids, waiting = flight.leg.env_ids, flight.waiting
        try:
            if reply.rows is not None:
                env_ids = self.dispatcher.envs_at(flight.leg, reply.rows)
            result = self.spec.reader.read(flight.request, flight.large, env_ids, reply)
        except (ProtocolError, RefusedError) as error:
            labels = error.labels if isinstance(error, UnlikePartsError) else range(reply.parts)
            if reply.rows is None:  # Its sizes may claim any number.
                reply = reply._replace(rows=np.arange(env_ids.count, dtype=np.int32).tobytes())
            try:  # So that a part that cannot be read fails only its own batch.
                pieces = reply.split(labels) if reply.parts > 1 else []
            except ProtocolError:
                pieces = []
            for piece in pieces:
                self.on_reply(flight, piece)
            if not pieces:
                self._fail(flight, env_ids.bits & waiting, error)
        else:
            self.on_result(flight, result)

    def on_result(self, flight: Flight, result: Result) -> None:
        request, pending, envs, states = flight.request, flight.pending, result.env_ids.bits, self.envs
        if envs & ~flight.waiting:  # A batch that we gave up has answered with the others.
            if not (envs := envs & flight.waiting):
                return
            result = result.only(self.selections.within(result.env_ids, envs))
        if request.op == "step" and not result.fields:
            if not self.spec.rewards_settled:
                self.spec.note_rewards(result)
            if states.follows_steps or states.unflagged or states.unseen:
                states.record_step(request, result, pending.turn)
            pending.results.append(result)
        else:
            try:
                self._answers.take(flight, result)
            except BatchFailure as failed:
                self._fail(flight, envs, failed.error, failed.culprits, failed.code)
                return
            except (ProtocolError, RefusedError) as error:
                self._fail(flight, envs, error)
                return
        flight.waiting ^= envs
        pending.waiting &= ~envs
        if not flight.waiting:
            del self._flights[flight.id]
        now = time.monotonic()
        if self._flights:
            self.dispatcher.note_start(flight, envs, now)
        if self.lifecycle.unproven & envs and not pending.own:
            self.lifecycle.note_success(envs)
        if result.rewards is not None:
            steps, recent = request.steps if request.op == "step" else 0, self.stats.recent
            call = flight.id, pending.eager, not pending.waiting
            recent.append(
                (
                    result.env_ids,
                    result.times,
                    steps,
                    *call,
                    max(flight.starts.values()) if request.policy and flight.starts else flight.sent_at,
                    now,
                    self._left_at,
                    self._back_at,
                )
            )
            if len(recent) >= MOST_RECENT:
                self.stats.add_up()

    def _fail(
        self, flight: Flight, envs: EnvSet, error: Exception, culprits: EnvSet = 0, code: str = ""
    ) -> None:
        batches = [batch for batch in flight.leg.rows_of if batch.envs & envs]
        for batch in batches:
            own = error if len(batches) == 1 else type(error)(str(error))  # Each names its own envs.
            self.lifecycle.fail(batch, own, culprits, code=code)

    def on_open(self, batch: Batch, reply: dict[str, Any]) -> None:
        self.lifecycle.on_open(batch, reply)

    def on_attach(self, batch: Batch) -> None:
        self.lifecycle.on_attach(batch)

    def on_progress(self, batch: Batch) -> None:
        self.deadlines.note_progress(batch, time.monotonic())

    def on_lost(self, batch: Batch, error: Exception, code: str = "") -> None:
        self.lifecycle.fail(batch, error, code=code)

    # Closing.

    def _callers_busy(self) -> list[Batch]:
        flights = [flight for flight in self._flights.values() if not flight.pending.own]
        return [batch for batch in self.batches if any(each.waiting & batch.envs for each in flights)]

    def _finish_requests(self, started: float, timeout: float | None) -> None:
        """Wait for the caller's requests in flight, since a busy runner is killed with its envs unclosed.

        Each has until its own deadline, unless `timeout` says how long all have.
        """

        def busy() -> list[int]:
            return [env for batch in self.deadlines.busy(time.monotonic()) for env in batch.env_ids]

        self.run(
            lambda: not self._callers_busy(), started + (_FINISH_SECONDS if timeout is None else timeout)
        )
        if timeout is None:
            self.run(lambda: not busy(), started + _QUIET_SECONDS)
            if envs := busy():
                logger.warning("`close` is waiting for %s to finish. Ctrl-C kills them", name_envs(envs))
                self.run(lambda: not busy())

    def close(self, timeout: float | None = None, *, terminate: bool = False) -> None:
        if self.closed or os.getpid() != self.pid:
            return
        close_tracker, all_closed, patient = (
            self.links.close_tracker,
            self.links.all_closed,
            not (terminate or self.workers.inline),
        )
        self.closed = close_tracker.begun = True
        started, sound = (
            time.monotonic(),
            [batch for batch in self.batches if batch.state is not State.BROKEN],
        )
        slowest = max(batch.origin.timeouts.request for batch in self.batches)
        try:
            self.workers.stop_moving()
            if patient:
                self._finish_requests(started, timeout)
            if timeout is None:
                started = time.monotonic()
            deadline = started + (min(max(slowest, 2), CLOSE_SECONDS) if timeout is None else timeout)
            close_tracker.grace, busy = None if timeout is None else float(timeout), self._callers_busy()
            killed = [each for each in sound if each in busy or isinstance(each.error, WorkerTimeoutError)]
            for batch in self.batches:
                self.lifecycle.close(batch, force=terminate)
            self.run(all_closed, max(deadline, time.monotonic() + _FINISH_SECONDS))
            # A worker times each env's `close` itself, and says so meanwhile.
            last = started + max(slowest, CLOSE_SECONDS) * (self.selections.num_envs + 1)
            while timeout is None and not all_closed():
                if time.monotonic() >= (deadline := min(close_tracker.heard_at + _SILENCE_SECONDS, last)):
                    break
                self.run(all_closed, deadline)
            if patient:
                close_tracker.give_up(
                    [env for batch in killed for env in batch.env_ids], waiting=not all_closed()
                )
        finally:
            try:
                for batch in self.batches:
                    self.lifecycle.close(batch, force=True)
                self.workers.close()
                self.links.close()
            finally:
                self._on_close()
        while self.spec.warnings:
            warnings.warn(self.spec.warnings.pop(), stacklevel=4)
