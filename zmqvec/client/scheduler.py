"""The client's one loop. Every call submits some batches and waits for some number of them.

A step of whole, idle batches goes into their links' tables, many batches at a time. Everything else is a
message to one batch, which that batch's `BatchState` sends in its turn.
"""

from __future__ import annotations

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium.error import ResetNeeded

from zmqvec.client.arguments import Arguments
from zmqvec.client.batch_state import BatchState, State
from zmqvec.client.checkpoints import Checkpoints
from zmqvec.client.env_states import EnvStates
from zmqvec.client.inbox import Inbox
from zmqvec.client.interrupts import Interrupts
from zmqvec.client.links.per_batch import CLOSE_SECONDS
from zmqvec.client.links.router import Router
from zmqvec.client.options import Timeouts
from zmqvec.client.rebuild import Rebuilder
from zmqvec.client.requests import Call, Request, TableSteps
from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import WorkerInfo, locate, name_envs
from zmqvec.errors import WorkerTimeoutError, ZmqVecError
from zmqvec.protocol.messages import Draft
from zmqvec.table.spans import BatchSet, last, members
from zmqvec.table.steps import Steps

_STARTING = ("reset", "load")  # They need nothing of what their envs were before.
_TICK_SECONDS = 0.05
_AWAY_SECONDS = 0.5
_STRAGGLER_SECONDS = 0.25  # After one batch fails, for the others to answer or to fail with it.
_FINISH_SECONDS = 1.0  # At close, for requests in flight that have timed out.
_QUIET_SECONDS = 5.0  # A `close` that waits longer than this for a step says so.
_SILENCE_SECONDS = 3.0  # At close, for the next word that envs are still closing.

logger = logging.getLogger("zmqvec")


class SomeDidNotOpenError(Exception):
    """Under `min_workers`, the errors of the batches that did not open, while all the others did."""

    def __init__(self, errors: list[Exception]) -> None:
        self.errors = errors


class Watcher(Protocol):
    """Looks after the pool while the scheduler waits."""

    def tick(self, now: float, was_away: bool) -> None: ...

    def close(self) -> None: ...


class Scheduler:
    """Sends calls to their batches, and runs the client's one loop until they are answered.

    Args:
        make_router: Gets the list of batches, which `add_batch` fills later, and `on_steps`.
        on_close: Called last, whatever happens.
    """

    def __init__(
        self,
        spec: Spec,
        envs: EnvStates,
        arguments: Arguments,
        make_router: Callable[[Sequence[BatchState], Callable[[Request, Steps], None]], Router],
        on_close: Callable[[], None],
    ) -> None:
        self.spec, self.envs, self.arguments = spec, envs, arguments
        self.batches: list[BatchState] = []
        self.table_steps, self.rebuilder = TableSteps(), Rebuilder(spec, envs)
        self.router = make_router(self.batches, self._on_steps)
        self.interrupts = Interrupts(enabled=not self.router.inline)
        self.inbox = Inbox(envs.partition)
        self.pid, self.closed = os.getpid(), False
        self.watcher: Watcher | None = None
        self.switching = False  # A move is waiting for all batches to be idle.
        self._on_close = on_close
        self._last_tick = self._left_at = time.monotonic()
        self._shortest_timeout = 0.0

    def add_batch(
        self,
        env: str,
        worker: WorkerInfo,
        timeouts: Timeouts,
        opening: Callable[[range, WorkerInfo, str | None], Draft],
    ) -> None:
        """Add the next batch of the partition; see `BatchState`."""
        shared = self.spec, self.envs, self.rebuilder, self.table_steps, self.router
        self.batches.append(BatchState(len(self.batches), env, worker, timeouts, opening, *shared))

    def open(self) -> None:
        """Open every batch."""
        batches = self.batches
        self._shortest_timeout = min(min(each.timeouts.request, each.timeouts.reset) for each in batches)
        patient = self.spec.options.min_workers is not None  # `connect` may go on without those that fail.

        def must_stop() -> bool:
            return not patient and any(each.error for each in batches)

        with self.interrupts:
            for batch in batches:
                batch.open(batch.worker, time.monotonic())
            self.run(lambda: all(each.state is State.READY or each.error for each in batches) or must_stop())
        if errors := [batch.error for batch in batches if batch.error]:
            raise SomeDidNotOpenError(errors) if patient else errors[0]

    def replace_batches(self, batches: list[BatchState], checkpoints: list[Checkpoints]) -> None:
        """Divide the envs among these batches. All must be idle, and those that go must be closed."""
        numbers = {batch.number: number for number, batch in enumerate(batches)}
        self.envs.divide([len(batch.env_ids) for batch in batches])
        self.batches[:], self.table_steps.routine = batches, 0
        for number, batch in enumerate(batches):
            batch.renumber(number)
        self.router.renumber(numbers)
        self.rebuilder.follow_partition(checkpoints)
        self.arguments.follow_partition()
        self.inbox.follow_partition()
        for batch in batches:
            batch.advance(time.monotonic())

    # Submitting. If anything is amiss, these raise before a single request is sent.

    def submit_step(self, call: Call, name: str, given: Any) -> None:
        """Start a step with the actions that the caller has `given` to its method `name`."""
        span, table_steps = call.span, self.table_steps
        actions, form = self.arguments.actions(given, len(span.ids))
        # Whole, idle batches go by their link's table, if that can take the actions. Others get messages.
        idle = table_steps.routine & ~table_steps.busy
        in_tables = span.whole & idle & self.router.with_table if form else 0
        others = span.batches ^ in_tables
        # `submit` also checks the call, which only `recv` and the mode can forbid to a routine batch.
        if others or self.inbox.owed or self.spec.mode.refuses_done:
            self.submit(call, name, self.arguments.step_messages(call, others, [actions]))
        while in_tables:
            link = self.router.link_of[last(in_tables)]
            own = self.envs.partition.span(in_tables & link.with_table)
            in_tables ^= own.batches
            request = Request("step", own, call)
            columns = actions if own is span else [column[span.locate(own)] for column in actions]
            request.form, request.turns = form, [[*map(np.ndarray.copy, columns)]]
            table_steps.start(request, time.monotonic())
            link.start_step(request)

    def submit(self, call: Call, name: str, messages: Sequence[Request], *, overtakes: bool = False) -> None:
        """Check that a call's envs can take it, and queue its messages.

        Args:
            name: Of the method that was called, for errors.
            overtakes: It is a reset after a failure, which need not wait for `recv` or for a late batch.
        """
        span, unready = call.span, []
        for request in messages:
            batch = self.batches[last(request.span.batches)]
            kept = request.span.ids[[not chosen for chosen in request.mask]].tolist() if request.mask else []
            if batch.error and (call.op not in _STARTING or kept):
                raise batch.error.with_traceback(None)
            unready += [env for env in kept if self.envs.new >> env & 1]
        owed = self.inbox.owed & span.envs
        if owed and not overtakes:
            self.inbox.check_idle(span, name)
        stepping = call.op in ("step", "step_many")
        if unready := self.envs.unready(span) if stepping else unready:
            raise ResetNeeded(f"Cannot call `{name}` before a reset of {name_envs(unready)}.")
        if owed and (stepping or call.op in _STARTING):
            self.inbox.drop(owed)
        for request in messages:
            request.replaces = overtakes
            self.batches[last(request.span.batches)].submit(request, time.monotonic())

    def _on_steps(self, request: Request, steps: Steps) -> None:
        """Take the rows that a link has read from a table."""
        span, now = steps.span, time.monotonic()
        self.envs.record_step(steps, request.actions_for(span))
        self.envs.tally.add(request, steps, 1, now)
        self.table_steps.end(request, span.batches)
        assert request.call is not None
        request.call.add_result(span, steps)
        if waited := span.batches & ~self.table_steps.routine:  # They have a message queued, or were late.
            for number in members(waited):
                self.batches[number].advance(now)

    # Waiting.

    def run(self, until: Callable[[], Any], deadline: float = math.inf) -> None:
        """Handle replies and deadlines until the condition holds, or the time has come."""
        self.envs.tally.away = self._left_at, time.monotonic()
        while not until():
            now = time.monotonic()
            if now - self._last_tick >= _TICK_SECONDS or now >= deadline:
                self._tick(now)
                if now >= deadline:
                    break
            else:
                self.router.poll(_TICK_SECONDS if deadline - now > _TICK_SECONDS else deadline - now)
            if self.interrupts.pending:
                self.interrupts.deliver()
        self._left_at = time.monotonic()

    def _tick(self, now: float) -> None:
        was_away, self._last_tick = now - self._last_tick > _AWAY_SECONDS, now
        self.router.tick(now)
        for number in members(self._needing_attention(now)):
            self.batches[number].tick(now, was_away=was_away)
        if self.watcher:
            self.watcher.tick(now, was_away)
        if self.spec.options.takes_snapshots and self.envs.journal and not (self.closed or self.switching):
            for number in members(self.rebuilder.due()):
                self.batches[number].take_snapshot(now)

    def _needing_attention(self, now: float) -> BatchSet:
        batches = self.arguments.everyone.batches & ~self.table_steps.routine
        for request in self.table_steps.requests:
            if now - request.sent_at > self._shortest_timeout:
                batches |= request.waiting
        return batches

    def wait(self, call: Call, timeout: float | None = None) -> None:
        """Wait for all of a call. If that times out, the call can be waited for again."""
        deadline = math.inf
        if call.stall or timeout is not None:
            now, call.stall = time.monotonic(), None
            deadline = deadline if timeout is None else now + timeout
            # Our own deadline must come first, so only a batch that would be late before then gets more time.
            for number in members(call.waiting & self._needing_attention(deadline + 1)):
                self.batches[number].resume(now, None if timeout is None else timeout + 1)
        self.run(call.settled, deadline)
        if call.errors:
            self.run(lambda: not call.waiting, min(deadline, time.monotonic() + _STRAGGLER_SECONDS))
            raise _combined([error for error, _ in call.errors])
        if call.waiting:
            raise self._stalled(call, timeout)

    def _stalled(self, call: Call, timeout: float | None) -> Exception:
        late = [self.batches[number] for number in members(call.waiting)]
        for batch in late:
            batch.give_up_waiting()
        envs = [self.envs.partition.part(call.span, batch.number).ids.tolist() for batch in late]
        message = f"The call to `{call.name}_wait` has timed out after {timeout} second(s)."
        error = call.stall = call.stall or locate(WorkerTimeoutError(message), late[0].address, envs[0])
        if isinstance(error, ZmqVecError):
            error.env_ids = tuple(sorted(env for own in envs for env in own))
        return error

    def wait_ready(self, min_envs: int, timeout: float | None) -> None:
        """Wait until the inbox has that many envs for `recv`, and raise any error that it has."""
        inbox, now = self.inbox, time.monotonic()
        for number in members(self.arguments.everyone.batches & ~self.table_steps.routine):
            if inbox.owed & self.batches[number].span.envs:
                self.batches[number].resume(now)
        if inbox.has(min_envs):  # Others may have finished too, and a hung one must be noticed even so.
            self.run(lambda: False, now)
        else:
            self.run(lambda: inbox.has(min_envs), math.inf if timeout is None else now + timeout)
        inbox.raise_trouble()

    def _finish_requests(self, started: float, timeout: float | None) -> None:
        """Wait for the caller's requests in flight, since a busy runner is killed with its envs unclosed.

        Each has until its own deadline, unless `timeout` says how long all have.
        """
        batches = self.batches
        self.run(
            lambda: not any(batch.flight and batch.flight.call for batch in batches),
            started + (_FINISH_SECONDS if timeout is None else timeout),
        )
        if timeout is None:
            last = max((batch.busy_until(time.monotonic()) for batch in batches), default=0.0)

            def busy() -> list[int]:
                now = time.monotonic()
                return [env for batch in batches if batch.busy_until(now) for env in batch.env_ids]

            self.run(lambda: not busy(), min(last, started + _QUIET_SECONDS))
            if time.monotonic() < last and (envs := busy()):
                logger.warning("`close` is waiting for %s to finish. Ctrl-C kills them", name_envs(envs))
                self.run(lambda: not busy(), last)

    def close(self, timeout: float | None = None, *, terminate: bool = False) -> None:
        if self.closed or os.getpid() != self.pid:
            return
        self.closed = self.spec.closings.begun = True
        started, batches = time.monotonic(), self.batches
        sound = [batch for batch in batches if not batch.error]
        slowest = max((batch.timeouts.request for batch in batches), default=0)
        try:
            if watcher := self.watcher:
                self.watcher = None
                watcher.close()
            if not terminate and not self.router.inline:
                self._finish_requests(started, timeout)
            if timeout is None:
                started = time.monotonic()
            deadline = started + (min(max(slowest, 2), CLOSE_SECONDS) if timeout is None else timeout)
            closings = self.spec.closings
            closings.grace = None if timeout is None else float(timeout)
            busy = [
                env
                for batch in sound
                if (batch.flight and batch.flight.call) or isinstance(batch.error, WorkerTimeoutError)
                for env in batch.env_ids
            ]
            for batch in batches:
                batch.close(force=terminate)
            self.run(self.router.all_closed, max(deadline, time.monotonic() + _FINISH_SECONDS))
            # A worker times each env's `close` itself, and says so meanwhile.
            last = started + max(slowest, CLOSE_SECONDS) * (self.envs.partition.num_envs + 1)
            while timeout is None and not self.router.all_closed():
                if time.monotonic() >= (deadline := min(closings.heard_at + _SILENCE_SECONDS, last)):
                    break
                self.run(self.router.all_closed, deadline)
            if not terminate and not self.router.inline:
                closings.give_up(busy, waiting=not self.router.all_closed())
        finally:
            try:
                for batch in batches:
                    batch.close(force=True)
                self.router.close()
            finally:
                self._on_close()
        while self.spec.warnings:
            warnings.warn(self.spec.warnings.pop(), stacklevel=4)


def _combined(errors: list[Exception]) -> Exception:
    """Return the first error, made to name the envs of the others too."""
    ours = sorted(
        (error for error in errors if isinstance(error, ZmqVecError)), key=lambda error: error.env_ids
    )
    if not ours:
        return errors[0]
    first, others = ours[0], ours[1:]
    if others:
        lines = "".join(f"\n  {str(error).splitlines()[0]}" for error in others[:8])
        first.args = (f"{first}\n\n{len(others)} more batches failed:{lines}",)
        first.env_ids = tuple(sorted({env for error in ours for env in error.env_ids}))
    return first
