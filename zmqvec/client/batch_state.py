"""One batch's state machine. It has no sockets and no clock: a Port carries its messages and tells the time.

    placing -> opening -> (attaching) -> (restoring) -> ready <-> one request in flight
       ^______________________________________________________________| a failure, if it may recover
                                                                      | else: broken, until a reset

A lane keeps its env ids for life, while the batch behind it, and its worker, may be replaced.
"""

from __future__ import annotations

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from zmqvec.client.budget import Budget
from zmqvec.client.mirror import Mirror, Tally
from zmqvec.client.options import Timeouts
from zmqvec.client.requests import Part, Request
from zmqvec.client.spec import Spec
from zmqvec.client.usual import Usual
from zmqvec.client.worker_info import DISORDER_CODES, LOST_CODES, WorkerInfo, exception, locate, name_envs
from zmqvec.errors import (
    EnvError,
    ProtocolError,
    RefusedError,
    WorkerLostError,
    WorkerTimeoutError,
    ZmqVecError,
    printable,
)
from zmqvec.protocol.messages import ID_BYTES, Draft, field, list_field

_LAST_CHANCE_SECONDS = 2.0  # For an overdue request, before a reset replaces its batch.
_STEPPING = ("step", "reset", "step_many")

logger = logging.getLogger("zmqvec")


class Port(Protocol):
    def send(self, lane: BatchState, frames: list[Any], request: Request, now: float) -> None:
        """Deliver a request; later call `lane.on_reply` or `lane.fail`, but not from within this call."""

    def settle(self, lane: BatchState, now: float) -> None:
        """The request was answered."""

    def attach(self, lane: BatchState, reply: dict[str, Any]) -> bool:
        """The batch is open. True means that a direct link is being made, and `lane.attached` will follow."""

    def abandon(self, lane: BatchState, *, force: bool) -> None:
        """Close the lane's batch, and deliver nothing more from it."""

    def place(self, lane: BatchState) -> None:
        """Look for a worker, and call `lane.open` with it."""


class BatchState:
    """Args:
    env: The name of its env in a worker's catalog.
    opening: Returns its `open` request for a worker; the flag says that it replaces a lost batch.
    """

    def __init__(
        self,
        env_ids: range,
        env: str,
        offer: WorkerInfo,
        timeouts: Timeouts,
        opening: Callable[[WorkerInfo, bool], Draft],
        spec: Spec,
        port: Port,
    ) -> None:
        self.env_ids, self.env, self.offer, self.timeouts = env_ids, env, offer, timeouts
        self._opening, self._spec, self._port = opening, spec, port
        self.whole = Part(self, None, env_ids, range(len(env_ids)), slice(None))
        self.id_array = np.array(env_ids, np.int64)
        self.batch: bytes | None = None
        self.id = 0  # Of the latest request.
        self.usual: Usual | None = None
        self.flight: Request | None = None
        self.placing = False
        self.obstacle = "no worker answered"  # Why it is still placing.
        self.broken: Exception | None = None
        self.outstanding: list[Request] = []  # Those whose results are for `recv`.
        self.tally = Tally()
        self.pid: int | None = None
        self.mirror = Mirror(len(env_ids), spec, timeouts, self.tally)
        self._recovers = spec.options.on_failure != "raise"
        self._budget = Budget(spec.options.max_restarts)
        self._queue: deque[Request] = deque()
        self._chores: deque[Request] = deque()
        self._attaching = self._ever_opened = self._excused = self._overdue = False
        self._sent_at, self._deadline = 0.0, math.inf
        self._causes: list[str] = []  # Of the recovery under way.
        self._strikes = 0  # Failures of the current request that its envs may have caused.

    @property
    def worker(self) -> str:
        return str(self.offer.address)

    @property
    def settled(self) -> bool:
        """Nothing is under way."""
        return not (self.flight or self.placing or self._attaching)

    def open(self, offer: WorkerInfo, now: float) -> None:
        self.offer, self.placing = offer, False
        self.batch, self.id = os.urandom(ID_BYTES), -1
        self._chore("open", self._opening(offer, self._ever_opened), self.timeouts.open)
        self._advance(now)

    def submit(self, request: Request, now: float) -> None:
        """Queue a request. Only a reset may be given to a broken lane."""
        self._queue.append(request)
        if self.broken:
            self.broken, request.replaces = None, False
            self._budget = Budget(self._spec.options.max_restarts)
            self._replace(now)
        elif self.flight is None:
            self._advance(now)
        elif self._overdue:
            self._deadline = now + (
                min(request.timeout, _LAST_CHANCE_SECONDS) if request.replaces else request.timeout
            )

    def resume(self, now: float, timeout: float | None = None) -> None:
        """Give an overdue request, or with `timeout` any request that would raise, that much time again."""
        if self.flight and self.flight.call and not self._recovers:
            if timeout is not None:
                self._deadline = now + timeout
            elif self._overdue and math.isinf(self._deadline):
                self._deadline = now + self.flight.timeout

    def give_up_waiting(self) -> None:
        """The caller's own timeout has passed, so a reset need not wait long for this request."""
        self._overdue = self.flight is not None and self.flight.call is not None and not self._recovers

    def _chore(self, op: str, draft: Draft, timeout: float) -> None:
        self._chores.append(Request(op, draft, timeout, self.whole))

    def _advance(self, now: float) -> None:
        if self.flight or self._attaching or self.batch is None:
            return
        if not (waiting := self._chores or self._queue):
            self._deadline = math.inf
            return
        self.flight = request = waiting.popleft()
        self.id += 1
        self._sent_at, self._deadline = now, now + request.timeout
        self._excused = self._overdue = False
        self._port.send(self, request.draft.seal(self.batch, self.id), request, now)

    def on_usual_reply(self, frames: list[Any], now: float) -> bool:
        """Take in a step's reply that has the form of an earlier one. False leaves it to `on_reply`."""
        request, usual = self.flight, self.usual
        if request is None or usual is None or request.op != "step" or request.part.rows is not None:
            return False
        if (found := usual.read(frames, request, self.id)) is None:
            return False
        self._port.settle(self, now)
        request.result, seconds = found
        if self.mirror.follows_steps:
            self.mirror.follow_step(request.draft, None, request.result, seconds)
        self.count_step(seconds, now - self._sent_at)
        self._complete(request, None, now)
        return True

    def count_step(self, env_seconds: float, seconds: float) -> None:
        """Count a usual step of the whole batch."""
        tally = self.tally
        tally.steps += len(self.env_ids)
        tally.env_seconds += env_seconds
        tally.total_seconds += seconds

    def on_reply(self, reply: dict[str, Any], now: float) -> None:
        request, reply_id = self.flight, reply.get("id")
        if request is None or type(reply_id) is not int or reply_id != self.id:
            if reply_id is None and type(op := reply.get("op")) is str and op == "notice":
                self.fail(WorkerLostError("the worker is shutting down"), now, planned=True)
            return  # Otherwise a second copy of a reply, after a resend.
        self._port.settle(self, now)
        try:
            if reply.get("error") is not None:
                self._on_error(request, reply, now)
            else:
                self._accept(request, reply, now)
                self._complete(request, None, now)
        except (ProtocolError, RefusedError) as error:
            self.fail(error, now)

    def _complete(self, request: Request, error: Exception | None, now: float) -> None:
        self.flight = None
        if request.call:
            self._budget.in_a_row = self._strikes = 0
        request.finish(error)
        self._advance(now)

    def _accept(self, request: Request, reply: dict[str, Any], now: float) -> None:
        op, count = request.op, len(request.part.env_ids)
        if op in ("step", "reset"):
            request.result = self.mirror.take_steps(request, reply)
            if self.batch is not None:
                self.usual = Usual.learn(self.batch, request, self.usual)
            self.tally.total_seconds += now - self._sent_at
        elif op == "step_many":
            each = list_field(reply, "steps", request.call.turns if request.call else None, [dict])
            request.result = [
                self.mirror.take_steps(request, fields, turn) for turn, fields in enumerate(each)
            ]
            self.tally.total_seconds += now - self._sent_at
        elif op == "render":
            request.result = list_field(reply, "frames", count)
        elif op in ("invoke", "set"):
            request.result = list_field(reply, "results", count)
            if request.call:
                self.mirror.take_invocation(request, reply, succeeded=True)
        elif op == "open":
            self._on_open(reply, now)
        else:
            replayed = list_field(reply, "replayed", count, [bool], [False] * count)
            self._recovered(self.mirror.take_restoration(replayed))
        if "warnings" in reply:
            for text in field(reply, "warnings", list, [])[:100]:
                # Shown only after the lane's state is whole, since a filter may turn it into an exception.
                self._spec.warnings.add(printable(text, 500))

    def _on_open(self, reply: dict[str, Any], now: float) -> None:
        mirror = self.mirror
        self._spec.agree(reply, self.worker, self.env_ids)
        self.pid = field(reply, "pid", int, None)
        for rows, draft in mirror.attribute_drafts():
            part = self.whole._replace(rows=rows, env_ids=[self.env_ids[row] for row in rows])
            self._chores.append(Request("set", draft, self.timeouts.request, part))
        if journal := mirror.journal:
            self._chore(
                "restore", mirror.restore_draft(journal), self.timeouts.reset + 4 * journal.replay_seconds
            )
        else:
            mirror.start_journal()
            if self._causes:
                self._recovered("was replaced at a reset")
        self._ever_opened = True
        self._attaching = self._port.attach(self, reply)
        self._deadline = now + self.timeouts.connect

    def attached(self, now: float) -> None:
        """The direct link is up, or will not be."""
        self._attaching = False
        self._advance(now)

    def _recovered(self, how: str) -> None:
        self.tally.restarts += 1
        logger.warning(
            "%s %s, on %s, after: %s", name_envs(self.env_ids), how, self.worker, "; ".join(self._causes)
        )
        self._causes = []

    def _on_error(self, request: Request, reply: dict[str, Any], now: float) -> None:
        error = exception(reply["error"])
        details = reply["error"] if type(reply["error"]) is dict else {}
        code = details["code"] if type(details.get("code")) is str else "bad_message"
        rows: Sequence[int] = request.part.rows or range(len(self.env_ids))
        culprits = rows
        if isinstance(error, EnvError) and type(named := details.get("envs")) is list:
            culprits = sorted({row for row in named if type(row) is int}.intersection(rows)) or rows
        stepping = request.op in _STEPPING
        if request.call is None and not isinstance(error, ZmqVecError):
            error = ProtocolError(f"`{request.op}` got an error that does not fit it: {error}")
        if code in LOST_CODES or code in DISORDER_CODES or code == "unauthorized" or request.call is None:
            self.fail(
                error,
                now,
                culprits if isinstance(error, EnvError) else None,
                code=code,
                planned=code == "draining",
            )
            return
        if stepping and isinstance(error, EnvError) and self._recovers:
            self.fail(error, now, culprits)
            return
        request.result = None
        if not stepping:
            if isinstance(error, EnvError):
                self.mirror.take_invocation(request, reply, succeeded=False)
        elif code in ("env_error", "too_large"):
            if code == "env_error" and request.op != "step_many" and ("obs" in reply or "records" in reply):
                request.result = self.mirror.take_steps(request, reply)
                request.dropped |= {self.env_ids[row] for row in culprits}
            self.mirror.new.update(rows if request.result is None else culprits)
            self.mirror.forget(rows)
        self._complete(request, locate(error, self.worker, [self.env_ids[row] for row in culprits]), now)

    def tick(self, now: float, *, was_away: bool) -> None:
        """Act on the deadline. `was_away` says that nothing has been read or resent for a while."""
        if now <= self._deadline:
            return
        if was_away and not self._excused:
            self._excused = True
            self._deadline = now + min(self._deadline - self._sent_at, _LAST_CHANCE_SECONDS)
            return
        request = self.flight
        if self.placing:
            self.fail(WorkerLostError(f"found no worker for the batch: {self.obstacle}"), now)
        elif (
            request is None
            or request.call is None
            or self._recovers
            or any(each.replaces for each in self._queue)
        ):
            self.fail(self._timeout(now), now)
        else:
            self._overdue, self._deadline = True, math.inf
            error = locate(self._timeout(now), self.worker, request.part.env_ids)
            for each in (request, *self._queue):
                if each.call:
                    (each.call.inbox or each.call).stall = error

    def _timeout(self, now: float) -> WorkerTimeoutError:
        op = self.flight.op if self.flight else "attach"
        option = {"open": "open_timeout", "attach": "connect_timeout", "reset": "reset_timeout"}.get(
            op, "timeout"
        )
        return WorkerTimeoutError(
            f"no reply to `{op}` in {now - self._sent_at:.3g} s; see the option {option}"
        )

    def fail(
        self,
        error: Exception,
        now: float,
        culprits: Sequence[int] | None = None,
        *,
        code: str = "",
        planned: bool = False,
    ) -> None:
        """The batch is lost. `culprits` are the rows to blame; `planned` means an orderly shutdown."""
        if self.broken:
            return
        request, rows = self.flight, culprits or range(len(self.env_ids))
        locate(error, self.worker, [self.env_ids[row] for row in rows])
        if self.batch is not None:
            self._port.abandon(self, force=not planned and not isinstance(error, EnvError))
        self.batch = self.flight = self.usual = None
        self.placing = self._attaching = self._overdue = False
        self._chores.clear()
        if request and request.call:
            request.slot = request.rows_in_slot = None  # The old runner may still write there.
            self._queue.appendleft(request)
        self._causes = [*self._causes[-4:], str(error).partition("\n")[0]]
        if not self._ever_opened or code == "unauthorized":
            self._break(error)
        elif not self._recovers:
            while self._queue and not self._queue[0].replaces:
                self._queue.popleft().finish(error)
            if self._queue:
                self._queue[0].replaces = False
                self._replace(now)
            else:
                self._break(error)
        elif not planned and self._budget.spend(self._causes[-1], now):
            error.args = (f"{self._budget.history(now)}\n\n{error}",)
            self._break(error)
        else:
            # Only a failure that the envs could have caused counts against the step.
            if (
                request
                and request.op != "open"
                and (code == "runner_died" or isinstance(error, EnvError | WorkerTimeoutError))
            ):
                self._strikes += 1
                if self._strikes > 1:
                    self.mirror.forget(rows)
            self._look_for_worker(now)

    def _break(self, error: Exception) -> None:
        self.broken, self._deadline = error, math.inf
        while self._queue:
            self._queue.popleft().finish(error)

    def _replace(self, now: float) -> None:
        """Start over with a new batch, whose envs all need a reset."""
        self.mirror.start_over()
        self._look_for_worker(now)

    def _look_for_worker(self, now: float) -> None:
        wait = self._spec.options.wait
        self.placing, self._excused = True, False
        self._sent_at, self._deadline = (
            now,
            now + self.timeouts.connect + (math.inf if wait is None else wait),
        )
        self._port.place(self)

    def close(self, *, force: bool) -> None:
        if self.batch is not None:
            self._port.abandon(self, force=force or self.flight is not None)
        self.batch = self.flight = self.usual = None
        self.placing = self._attaching = False
        self._break(ZmqVecError("the env is closed"))
