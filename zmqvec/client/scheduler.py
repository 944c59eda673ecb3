"""Submitting calls to the lanes, the client's one poll loop, and collecting results."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from zmqvec.client.inbox import Inbox
from zmqvec.client.inline import Inline
from zmqvec.client.interrupts import Interrupts
from zmqvec.client.requests import Call, Part, Request
from zmqvec.client.selection import Selection
from zmqvec.client.spec import Spec
from zmqvec.client.switchboard import FAREWELL_SECONDS, Switchboard
from zmqvec.client.worker_info import locate, name_envs
from zmqvec.errors import WorkerTimeoutError, ZmqVecError
from zmqvec.protocol.messages import Draft
from zmqvec.table import records
from zmqvec.table.buffers import Slot
from zmqvec.table.steps import Steps, merge

_TICK_SECONDS = 0.02
_AWAY_SECONDS = 0.5
_STRAGGLER_SECONDS = 0.25  # After one batch fails, for the others to answer or to fail with it.
_FINISH_SECONDS = 1.0  # At close, for requests in flight.


class Scheduler:
    def __init__(self, spec: Spec, port: Switchboard | Inline) -> None:
        self.spec, self.port, self.lanes = spec, port, port.lanes
        self.interrupts = Interrupts(enabled=isinstance(port, Switchboard))
        self.troubled = False  # The caller has seen a failure or an interrupt since its last full reset.
        self.pid = os.getpid()
        self.on_close: Callable[[], None] = lambda: None
        self.inbox = Inbox()
        self._last_tick = time.monotonic()
        self._manual_resets = spec.options.autoreset_mode == "disabled"
        self.closed = False

    def run(self, until: Callable[[], Any], deadline: float = math.inf) -> bool:
        """Handle replies and deadlines until the condition holds, and return whether it does."""
        port, interrupts = self.port, self.interrupts
        while not until():
            now = time.monotonic()
            if now - self._last_tick >= _TICK_SECONDS or now >= deadline:
                port.catch_up()
                was_away, self._last_tick = now - self._last_tick > _AWAY_SECONDS, now
                port.tick(now)
                for lane in self.lanes:
                    lane.tick(now, was_away=was_away)
                if now >= deadline:
                    return bool(until())
                continue
            port.poll(min(_TICK_SECONDS, deadline - now))
            if interrupts.pending:
                interrupts.deliver()
        return True

    def open(self) -> None:
        """Open every lane's batch."""
        with self.interrupts:
            for lane in self.lanes:
                lane.open(lane.offer, time.monotonic())
            self.run(
                lambda: all(lane.settled for lane in self.lanes) or any(lane.broken for lane in self.lanes)
            )
        for lane in self.lanes:
            if lane.broken:
                raise lane.broken

    def submit(
        self,
        op: str,
        name: str,
        selection: Selection,
        drafts: Sequence[Draft],
        *,
        masks: Sequence[list[bool]] | None = None,
        turns: int | None = None,
        for_recv: bool = False,
        slot: Slot | None = None,
        now: float = 0.0,
    ) -> Call:
        """Send each part its draft. If anything is amiss, this raises before a single request is sent.

        `slot` and `now` are for a step that `Express` has begun.
        """
        parts = selection.parts
        call = Call(name, selection.in_order, self.inbox if for_recv else None)
        call.turns = turns
        stepping = op in ("step", "step_many")
        for number, part in enumerate(parts):
            lane = part.lane
            if lane.broken or lane.outstanding or lane.mirror.new or self._manual_resets:
                self._check(op, name, part, masks[number] if masks else None)
            if stepping:
                timeout = lane.mirror.step_timeout(part.rows)
            else:
                timeout = lane.timeouts.reset if op == "reset" else lane.timeouts.request
            request = Request(op, drafts[number], timeout, part, call)
            if op == "reset":
                request.masked, request.replaces = masks is not None, self.troubled
        if (buffers := self.port.buffers) and buffers.pool and op in ("step", "reset"):
            # What comes over ZeroMQ can be handed on as it is, unless it must be joined with other batches'.
            joined = len(parts) > 1 and not for_recv
            writers = [each for each in call.requests if joined or self.port.is_direct(each.part.lane)]
            buffers.place(writers, slot)
        now = now or time.monotonic()
        for request in call.requests:
            lane = request.part.lane
            if lane.outstanding and (stepping or op == "reset"):
                self.inbox.pass_over(request.part)
            if for_recv:
                self.inbox.add(request)
            lane.submit(request, now)
        if for_recv:
            call.requests = []  # The lanes hold them, and no cycle then keeps a slot from being freed.
        return call

    def _check(self, op: str, name: str, part: Part, mask: list[bool] | None) -> None:
        lane, rows = part.lane, part.rows or range(len(part.env_ids))
        kept = [row for row, chosen in zip(rows, mask, strict=True) if not chosen] if mask else []
        if lane.broken and (op != "reset" or kept):
            self.troubled = True
            raise lane.broken.with_traceback(None)
        if not (op == "reset" and self.troubled):
            self.inbox.check_idle(part, name)
        if op in ("step", "step_many"):
            finished = self._manual_resets
            unready = [row for row in rows if row in lane.mirror.new or (finished and lane.mirror.done[row])]
        else:
            unready = [row for row in kept if row in lane.mirror.new]
        if unready:
            raise ResetNeeded(
                f"Cannot call `{name}` before a reset of {name_envs([lane.env_ids[row] for row in unready])}."
            )

    def wait(self, call: Call, timeout: float | None = None) -> None:
        """Wait for all of a call. If that times out, the call can be waited for again."""
        if call.stall or timeout is not None:
            call.stall = None
            for request in call.requests:
                if not request.done:
                    request.part.lane.resume(time.monotonic(), None if timeout is None else timeout + 1)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.run(lambda: not call.pending or call.errors or call.stall, deadline)
        if not call.pending and not call.errors:
            return
        if call.errors:
            self.run(lambda: not call.pending, min(deadline, time.monotonic() + _STRAGGLER_SECONDS))
            self.inbox.keep(call)
            raise _combined(call.errors)
        late = [request.part for request in call.requests if not request.done]
        for part in late:
            part.lane.give_up_waiting()
        error = call.stall or locate(
            WorkerTimeoutError(f"The call to `{call.name}_wait` has timed out after {timeout} second(s)."),
            late[0].lane.worker,
            late[0].env_ids,
        )
        call.stall = error
        if isinstance(error, ZmqVecError):
            error.env_ids = tuple(sorted(env for part in late for env in part.env_ids))
        raise error

    def results(self, call: Call) -> tuple[Any, ...]:
        """Merge the results of a finished `reset` or `step`."""
        requests = call.requests
        buffers = self.port.buffers
        placed = buffers.gather(requests) if buffers and call.in_order else None
        return self.merged(
            [each.result for each in requests], [each.part.where for each in requests], call.in_order, placed
        )

    def merged(
        self, parts: list[Steps], positions: Sequence[Sequence[int]], in_order: bool, placed: Any = None
    ) -> tuple[Any, ...]:
        spec = self.spec
        while spec.warnings:
            warnings.warn(spec.warnings.pop(), stacklevel=4)
        if not parts:
            parts, positions = [Steps.blank(spec.observations.empty(0), 0)], [range(0)]
        as_list = spec.options.infos == "list"
        if in_order and not as_list and (results := records.merge(parts, placed)):
            return results
        return merge(parts, positions, spec.observations, as_list=as_list, in_order=in_order, placed=placed)

    def wait_ready(self, min_envs: int, timeout: float | None) -> None:
        inbox, now = self.inbox, time.monotonic()
        if self.troubled:
            for lane in self.lanes:
                if lane.outstanding:
                    lane.resume(now)
        if inbox.ready:  # Others may have finished too, and a hung one must be noticed even so.
            self.run(lambda: False, now)
        self.run(partial(inbox.has, min_envs), math.inf if timeout is None else now + timeout)
        inbox.raise_trouble()

    def ready_results(self) -> tuple[Any, ...]:
        """Merge what is ready for `recv`. It stays ready until the inbox is cleared."""
        ready, buffers = self.inbox.ready, self.port.buffers
        if len(ready) == 1 and not (only := ready[0]).dropped and only.part.rows is None:
            lane, placed = only.part.lane, buffers.gather(ready) if buffers else None
            return (*self.merged([only.result], [lane.whole.where], True, placed), lane.id_array.copy())
        ready = sorted(ready, key=lambda request: request.part.env_ids[0])
        env_ids: list[int] = []
        parts, positions = [], []
        for request in ready:
            steps, ids = request.result, request.part.env_ids
            if request.dropped:
                rows = [row for row, env in enumerate(ids) if env not in request.dropped]
                if not rows:
                    continue
                steps, ids = steps.take(rows), [ids[row] for row in rows]
            parts.append(steps)
            positions.append(range(len(env_ids), len(env_ids) + len(ids)))
            env_ids += ids
        whole = ready and not any(request.dropped for request in ready)
        placed = buffers.gather(ready) if buffers and whole else None
        return (*self.merged(parts, positions, True, placed), np.array(env_ids, np.int64))

    def close(self, timeout: float | None = None, *, terminate: bool = False) -> None:
        if self.closed or os.getpid() != self.pid:
            return
        self.closed = True
        started = time.monotonic()
        slowest = max((lane.timeouts.request for lane in self.lanes), default=0)
        deadline = started + (min(max(slowest, 2), FAREWELL_SECONDS) if timeout is None else timeout)
        try:
            if not terminate and isinstance(self.port, Switchboard):
                finish = started + _FINISH_SECONDS if timeout is None else deadline
                self.run(lambda: not any(lane.flight and lane.flight.call for lane in self.lanes), finish)
            for lane in self.lanes:
                lane.close(force=terminate)
            self.run(lambda: self.port.parted, max(deadline, time.monotonic() + _FINISH_SECONDS))
        finally:
            try:
                for lane in self.lanes:
                    lane.close(force=True)
                self.port.close()
            finally:
                self.on_close()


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
