"""One batch's state machine: opening it, its messages in order, its deadlines, and recovering it.

It has no sockets and no clock, so it can be tested under any schedule of faults. It keeps its env ids for
life (a move ends it), while the batch behind it, and its worker, may be replaced.

A step in a table passes it by, unless that step fails or is late. It then takes its own part of the step as a
message to itself, so that failures are handled in one way only.
"""

from __future__ import annotations

import copy
import enum
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from zmqvec.client.budget import Budget
from zmqvec.client.env_states import EnvStates
from zmqvec.client.mixes import OtherRevisionError
from zmqvec.client.options import Timeouts, wait_advice
from zmqvec.client.rebuild import Rebuilder
from zmqvec.client.requests import Request, TableSteps
from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import DISORDER_CODES, LOST_CODES, WorkerInfo, exception, locate, name_envs
from zmqvec.errors import (
    EnvError,
    ProtocolError,
    RefusedError,
    WorkerLostError,
    WorkerTimeoutError,
    ZmqVecError,
)
from zmqvec.protocol import objects
from zmqvec.protocol.messages import ID_BYTES, Draft, field, list_field
from zmqvec.protocol.leaves import Column
from zmqvec.table.spans import Span
from zmqvec.table.steps import read_steps, with_seconds_of

_LAST_CHANCE_SECONDS = 2.0  # For an overdue request, before a reset replaces its batch.
_STEPPING = ("step", "reset", "step_many")
_SLOW = ("reset", "restore", "snapshot", "load")  # They have the timeout of a reset.

logger = logging.getLogger("zmqvec")


class State(enum.Enum):
    PLACING = "looking for a worker"
    OPENING = "waiting for the reply to `open`"
    STANDBY = "open for a move, and not yet a part of the vector"
    ATTACHING = "connecting to the runner, if that is on this host"
    RESTORING = "setting attributes and episodes as they were"
    READY = "taking the caller's requests"
    BROKEN = "failed for good, or until a reset"


# Each state's successors, beside PLACING and BROKEN, to which a failure can lead from any.
_NEXT = {
    State.PLACING: (State.OPENING,),
    State.OPENING: (State.ATTACHING, State.STANDBY),
    State.STANDBY: (State.ATTACHING,),
    State.ATTACHING: (State.RESTORING,),
    State.RESTORING: (State.READY,),
}


class Carrier(Protocol):
    """What a batch needs of the links. None of these calls back before it has returned."""

    def send(self, batch: BatchState, frames: list[Any], request: Request, now: float) -> None:
        """Deliver a message; later call `batch.on_reply` or `batch.fail`."""

    def answered(self, batch: BatchState, now: float) -> None:
        """The message was answered."""

    def keep_lease(self, batch: BatchState) -> None:
        """Renew the lease of a batch that has opened, until it is abandoned."""

    def attach(self, batch: BatchState, reply: dict[str, Any]) -> bool:
        """The batch is open. True means that a direct link is being made; `batch.attached` follows."""

    def abandon(self, batch: BatchState, *, force: bool) -> None:
        """Close the batch, and deliver nothing more from it."""

    def find_worker(self, batch: BatchState) -> None:
        """Look for a worker, and call `batch.open` with it."""


@dataclass(slots=True)
class _Wait:
    """The wait for a reply, a direct link or a worker."""

    since: float
    deadline: float
    excused: bool = False  # It got more time once, because the client had not been listening.
    overdue: bool = False  # The caller has been told that it is late.


class BatchState:
    """One batch: its requests in order, their deadlines, and its way back after a failure.

    Args:
        number: Its place among the vector's batches.
        env: The name of its env in a worker's catalog.
        opening: Returns the `open` request for some envs, a worker and a purpose: "restart", "move" or None.
    """

    def __init__(
        self,
        number: int,
        env: str,
        worker: WorkerInfo,
        timeouts: Timeouts,
        opening: Callable[[range, WorkerInfo, str | None], Draft],
        spec: Spec,
        envs: EnvStates,
        rebuilder: Rebuilder,
        table_steps: TableSteps,
        carrier: Carrier,
    ) -> None:
        self.number, self.env, self.worker, self.timeouts = number, env, worker, timeouts
        self.span, self.env_ids = envs.partition.span(1 << number), envs.partition.envs_of(number)
        self.simulator = spec.simulator(env, self.env_ids)
        self._last_resort = False  # The worker that it is opened on is known to have another revision.
        self.origin = number  # The batch that its envs began in.
        self.leaving = False  # Its worker is shutting down, and waits for it to be moved.
        self.retires = False  # Its runner must not be kept warm for another batch.
        self._stands_by, self._open_reply = False, dict[str, Any]()
        self._moved: str | None = None  # The move for which it is being rebuilt, in words.
        self.state = State.PLACING
        self.id: bytes | None = None  # Of the batch on its worker.
        self.pid: int | None = None
        self.error: Exception | None = None  # Why it is broken.
        self._opening, self._spec, self._envs, self._rebuilder = opening, spec, envs, rebuilder
        self._table_steps, self._carrier = table_steps, carrier
        self._request_id = 0
        self._message: Request | None = None  # The one in flight.
        self._wait: _Wait | None = None
        self._queue: deque[Request] = deque()  # The caller's requests.
        self._setup: deque[Request] = deque()  # Our own. They go first.
        self._drafting: Iterator[list[Request] | None] | None = None  # What rebuilds it, while that is made.
        self._snapshot_due = False
        self._budget = Budget(spec.options.max_restarts)
        self._ever_opened = self._restores = False
        self._obstacle = "no worker answered"  # Why it is still placing.
        self._causes: list[str] = []  # Of the recovery under way.
        self._raised = False  # The caller got one of those causes as an error.
        self._strikes = 0  # Failures of the current request that its envs may have caused.
        self._suspects: Span | None = None  # Envs that failed it twice, and may lose their episodes.
        self._opened_at, self._search_wait = 0.0, _Wait(0, 0)

    @property
    def address(self) -> str:
        return str(self.worker.address)

    @property
    def flight(self) -> Request | None:
        """The request that it is working on, as a message or in a table."""
        return self._message or self._table_steps.of(self.number)

    @property
    def is_idle(self) -> bool:
        return self.state in (State.READY, State.STANDBY) and not (
            self.flight or self._queue or self._snapshot_due
        )

    @property
    def takes_checkpoint(self) -> bool:
        return bool(self._message and _is_checkpoint(self._message))

    @property
    def timeout(self) -> float:
        """The time that the message in flight was given."""
        return self._wait.deadline - self._wait.since if self._wait else math.inf

    def _enter(self, state: State) -> None:
        assert state in (State.PLACING, State.BROKEN, *_NEXT.get(self.state, ())), f"{self.state} to {state}"
        self.state = state
        self._table_steps.mark(self.number, routine=False)

    # Moving.

    def successor(self, number: int, env_ids: range, worker: WorkerInfo) -> BatchState:
        """Return a batch for envs of our origin, which stands by once it is open. Any failure breaks it."""
        shared = self._spec, self._envs, self._rebuilder, self._table_steps, self._carrier
        batch = BatchState(self.number, self.env, worker, self.timeouts, self._opening, *shared)
        batch.number, batch.origin, batch.env_ids, batch._stands_by = number, self.origin, env_ids, True
        batch.span = self._envs.partition.select(np.array(env_ids))
        batch.simulator = self.simulator
        batch._budget = copy.deepcopy(self._budget)
        return batch

    def renumber(self, number: int) -> None:
        """Take this place in a new partition."""
        self.number, self.span = number, self._envs.partition.span(1 << number)

    def take_over(self, now: float, *, rebuild_after: str | None) -> None:
        """Stop standing by. Unless its envs were loaded, `rebuild_after` has the move in words."""
        self._stands_by, self._restores, self._moved = False, bool(rebuild_after), rebuild_after
        self._start(self._open_reply, now, set_attributes=bool(rebuild_after))
        self.advance(now)

    # Sending.

    def open(self, worker: WorkerInfo, now: float) -> None:
        if escapes := self._spec.health.is_escape(self.worker, worker):
            self._budget.refund(self.address)
        # Replay would only repeat the failure, so these episodes end here. But a better worker gets one try.
        if self._suspects and not (escapes and self._strikes == 2):
            self._rebuilder.give_up(self.number, self._suspects)
        self._suspects, self._opened_at = None, now
        self._last_resort = bool(self._spec.revisions.differs(worker, self.simulator))
        self._enter(State.OPENING)
        self.worker, self.id, self._request_id = worker, os.urandom(ID_BYTES), -1
        request = Request("open", self.span)
        purpose = "restart" if self._ever_opened else "move" if self._stands_by else None
        request.draft = self._opening(self.env_ids, worker, purpose)
        self._send(request, self.timeouts.open, now)

    def not_placed(self, obstacle: str) -> None:
        """Note why a search found no worker, for the error if no later one does."""
        self._obstacle = obstacle

    def attached(self, now: float) -> None:
        """The direct link is up, or will not be."""
        self._enter(State.RESTORING)
        self.advance(now)

    def submit(self, request: Request, now: float) -> None:
        """Queue a message. Only a reset or a load may be given to a broken batch."""
        self._queue.append(request)
        if self.state is State.BROKEN:
            self.error, request.replaces = None, False
            self._budget = Budget(self._spec.options.max_restarts)
            self._replace(now)
            return
        if self._wait and self._wait.overdue:
            timeout = self._timeout_of(request)
            self._wait.deadline = now + (min(timeout, _LAST_CHANCE_SECONDS) if request.replaces else timeout)
        self.advance(now)

    def advance(self, now: float) -> None:
        """Send the next message, unless something is under way."""
        if self.state in (State.RESTORING, State.READY, State.STANDBY) and not self.flight:
            self._wait = None
            if self._drafting:
                self._draft_restore(self._drafting)
            if self.state is State.RESTORING and not (self._setup or self._drafting):
                self._enter(State.READY)
                self._snapshot_due = self._rebuilder.lacks_checkpoint(self.number)
            if self._snapshot_due and self.state is State.READY:
                self._snapshot_due = False
                if snapshot := self._rebuilder.snapshot_request(self.number, self.worker):
                    self._setup.append(snapshot)
            if self._setup or (self._queue and not self._drafting):
                self._send(request := (self._setup or self._queue).popleft(), self._timeout_of(request), now)
        # After a failure, the first request to succeed must come by here, to be counted as one.
        apart = self._wait or self._queue or self._budget.in_a_row or self._envs.new & self.span.envs
        apart = apart or self._snapshot_due
        self._table_steps.mark(self.number, routine=self.state is State.READY and not apart)

    def take_snapshot(self, now: float) -> None:
        """Take a checkpoint before the next of the caller's requests."""
        if self.state is State.READY and not self.takes_checkpoint:
            self._snapshot_due = True
            self.advance(now)

    def _timeout_option(self, request: Request) -> str:
        if request.op == "open" or _is_checkpoint(request):
            return "open_timeout"
        own = self._envs.partition.part(request.span, self.number)
        resets = request.op in _STEPPING and self._envs.will_reset(own)
        return "reset_timeout" if resets or request.op in _SLOW else "timeout"

    def _draft_restore(self, drafting: Iterator[list[Request] | None]) -> None:
        """Work on what rebuilds the batch for a moment, and queue it if it is ready. `tick` comes back."""
        self._drafting = self._rebuilder.requests(self.number, self.worker)  # In case of an exception.
        if (drafted := next(drafting)) is None:
            self._drafting = drafting
        else:
            self._drafting = None
            self._setup.extend(drafted)

    def _timeout_of(self, request: Request) -> float:
        timeouts = self.timeouts
        options = {
            "timeout": timeouts.request,
            "reset_timeout": timeouts.reset,
            "open_timeout": timeouts.open,
        }
        return options[self._timeout_option(request)] + 4 * request.replays

    def _send(self, request: Request, timeout: float, now: float) -> None:
        self._message, self._wait, request.sent_at = request, _Wait(now, now + timeout), now
        self._request_id += 1
        self._transmit(now)

    def _transmit(self, now: float) -> None:
        if self._message and self.id:
            self._carrier.send(self, self._message.draft.seal(self.id, self._request_id), self._message, now)

    def resend_as_message(self, now: float) -> None:
        """Send the request in flight once more, as a message, because its link cannot carry it."""
        if self._leave_table():
            self._request_id += 1
        self._transmit(now)

    def _leave_table(self) -> bool:
        """Make our part of a step in a table the message in flight, and tell whether there was one."""
        if (step := self._table_steps.of(self.number)) is None:
            return False
        self._watch()
        self._table_steps.end(step, self.span.batches)
        self._message = self._spec.step_request(self.span, step.call, [step.actions_for(self.span)])
        self._message.sent_at = step.sent_at
        return True

    # Replies.

    def on_reply(self, reply: dict[str, Any], now: float, placed: dict[int, Column] | None = None) -> None:
        """Take a message from the batch. `placed` has the columns that its runner may have written."""
        reply_id = reply.get("id")
        if self._message and type(reply_id) is int and reply_id == self._request_id:
            self._carrier.answered(self, now)
            self._take(self._message, reply, now, placed)
        elif reply_id is None and type(op := reply.get("op")) is str and op == "notice":
            self.fail(WorkerLostError("the worker is shutting down"), now, planned=True)
        elif reply_id is None and type(op) is str and op == "leaving":
            self.leaving = True
        # Anything else is a second copy of a reply, after a resend.

    def on_reply_for_rows(self, reply: dict[str, Any], now: float) -> None:
        """Take the whole reply, usually an error, that the batch gave in place of its rows of a table."""
        if self._leave_table() and self._message:
            self._take(self._message, reply, now, None)

    def _take(self, request: Request, reply: dict[str, Any], now: float, placed: Any) -> None:
        try:
            if reply.get("error") is not None:
                self._on_error(request, reply, now, placed)
                return
            if request.call is None and request.op in ("load", "restore"):
                self._on_rebuilt(request, reply, now)
                return
            result = self._result(request, reply, now, placed)
            self._spec.note_warnings(reply)
        except (ProtocolError, RefusedError) as error:
            self.fail(error, now)
            return
        if request.call:
            request.call.add_result(request.span, result)
        self._complete(request, now)

    def _complete(self, request: Request, now: float) -> None:
        self._message = None
        if request.call:
            self._budget.succeed()
            self._strikes = 0
        self.advance(now)

    def _result(self, request: Request, reply: dict[str, Any], now: float, placed: Any) -> Any:
        op, count = request.op, len(request.span)
        if request.read:
            return request.read(reply)
        if op == "snapshot":
            return self._rebuilder.read_snapshots(reply, count)
        if op == "load":
            steps = read_steps(reply, self._spec.observations, request.span, reset=True, placed=None)
            self._envs.record_load(request, steps, list_field(reply, "states", count, [str]))
            self._envs.tally.add(request, steps, 0, now)
            return steps
        if op in ("step", "reset", "step_many"):
            return self._steps(request, reply, now, placed)
        if op == "render":
            return list_field(reply, "frames", count)
        if op == "invoke":
            results = list_field(reply, "results", count)
            self._note_change(request, reply, now)
            return objects.build(results) if reply.get("objects") is True else results
        self._on_open(reply, now)
        return None

    def _on_rebuilt(self, request: Request, reply: dict[str, Any], now: float) -> None:
        assert request.read is not None
        if (how := request.read(reply)) is None:
            self._drafting = self._rebuilder.requests(self.number, self.worker)
        else:
            self._recovered(how)
        self._complete(request, now)

    def _steps(self, request: Request, reply: dict[str, Any], now: float, placed: Any) -> Any:
        """Read and note the reply to a `reset` or a `step`, or as a list that to a `step_many`."""
        space, span, envs = self._spec.observations, request.span, self._envs
        if request.op == "reset":
            steps = read_steps(reply, space, span, reset=True, placed=placed)
            envs.record_reset(request, steps)
            envs.tally.add(request, steps, 0, now)
            return steps
        many, turns = request.op == "step_many", []
        each_turn = list_field(reply, "steps", len(request.turns), [dict]) if many else [reply]
        for fields, actions in zip(each_turn, request.turns, strict=True):
            turns.append(steps := read_steps(fields, space, span, reset=False, placed=placed))
            envs.record_step(steps, actions, len(turns) - 1)
        envs.tally.add(request, with_seconds_of(turns) if many else steps, len(turns), now)
        return turns if many else steps

    def _note_change(self, request: Request, reply: dict[str, Any], now: float) -> None:
        called, raised = reply.get("called") is True, reply.get("error") is not None
        self._rebuilder.record_invoke(request, now - request.sent_at, called=called, raised=raised)

    def _on_open(self, reply: dict[str, Any], now: float) -> None:
        simulator = self.simulator
        if not self._spec.private:
            revisions, last_resort = self._spec.revisions, self._last_resort
            simulator = revisions.check(self.worker, simulator, reply, last_resort=last_resort)
            self._spec.snapshot_keys.use(self.worker)
        self._spec.agree(reply, self.address, self.env_ids)
        self.simulator = simulator
        self._spec.health.succeeded(self.worker, now)
        self.pid = field(reply, "pid", int, None)
        self._envs.start_journal()
        self._rebuilder.on_open(self.env_ids.start, reply)
        self._carrier.keep_lease(self)
        if self._stands_by:
            self._enter(State.STANDBY)
            self._open_reply = reply
        else:
            self._start(reply, now, set_attributes=True)

    def _start(self, reply: dict[str, Any], now: float, *, set_attributes: bool) -> None:
        if set_attributes:
            self._setup.extend(self._rebuilder.attribute_requests(self.span))
        if self._restores:
            self._drafting = self._rebuilder.requests(self.number, self.worker)
        elif self._causes:
            lost = self._rebuilder.losses(self.number, between_episodes=False)
            if self._raised:  # The error has told the caller more than a flag would.
                self._envs.forget_loss(self.span.envs)
            self._recovered(f"was replaced at a reset\n{lost}")
        self._ever_opened, self._restores = True, self._spec.options.recovers
        self._enter(State.ATTACHING)
        self._wait = _Wait(now, now + self.timeouts.connect)
        if not self._carrier.attach(self, reply):
            self._enter(State.RESTORING)

    def _recovered(self, how: str) -> None:
        self._envs.tally.restarts[self.number] += bool(self._causes)
        what, *notes = how.strip().split("\n")
        causes = ". ".join(["; ".join(filter(None, [self._moved, *self._causes])), *notes])
        logger.warning("%s %s, on %s, after: %s", name_envs(self.env_ids), what, self.address, causes)
        self._causes, self._moved, self._raised = [], None, False

    def _on_error(self, request: Request, reply: dict[str, Any], now: float, placed: Any) -> None:
        error, span, call = exception(reply["error"]), request.span, request.call
        details = reply["error"] if type(reply["error"]) is dict else {}
        code = details["code"] if type(details.get("code")) is str else "bad_message"
        stepping, raised = request.op in _STEPPING, isinstance(error, EnvError)
        culprits = self._culprits(span, details.get("envs")) if raised else span
        if call is None and not isinstance(error, ZmqVecError):
            error = ProtocolError(f"`{request.op}` got an error that does not fit it: {error}")
        lost = code in LOST_CODES or code in DISORDER_CODES or code == "unauthorized"
        if call is None and self._survives(request, error, now, lost=lost):
            return
        if lost or call is None or (stepping and raised and self._spec.options.recovers):
            self.fail(error, now, culprits if raised else None, code=code, planned=code == "draining")
            return
        if request.op == "load" and request.read is None and (raised or code == "too_large"):
            self._envs.record_failure(span, span)  # Some of them may have their new state.
            self._rebuilder.drop_checkpoints(self.number)
        elif not stepping:
            if request.op == "invoke" and (raised or reply.get("called") is True):
                self._note_change(request, reply, now)
            elif request.op == "snapshot" and code == "unsupported" and self._spec.options.takes_snapshots:
                self._rebuilder.no_snapshot(self.number, _first_line(error))
        elif raised and request.op != "step_many" and "obs" in reply:
            steps = self._steps(request, reply, now, placed)
            if others := span.envs & ~culprits.envs:
                steps = steps.only(self._envs.partition.of_envs(others))
                call.add_result(steps.span, steps)
            self._envs.record_failure(span, culprits)
        elif raised or code == "too_large":
            self._envs.record_failure(span, span)
            self._rebuilder.drop_checkpoints(self.number)
        call.add_error(span, locate(error, self.address, culprits.ids.tolist()))
        self._complete(request, now)

    def _culprits(self, span: Span, rows: Any) -> Span:
        """Return those of a request's envs that an error names, or all if it names none of them."""
        named = {self.env_ids.start + row for row in rows if type(row) is int} if type(rows) is list else ()
        ids = sorted({*span.ids.tolist()}.intersection(named))
        return self._envs.partition.select(np.array(ids)) if ids else span

    def _survives(self, request: Request, error: Exception, now: float, *, lost: bool) -> bool:
        """Go on after an error in one of the batch's own requests, and tell whether that was possible."""
        snapshot_follows = request.op == "invoke" and self._rebuilder.checkpoints[self.number].kept
        if request.op == "load" and not lost:
            self._rebuilder.load_failed(self.number, _first_line(error), for_sure=True)
            self._abandon(force=False)  # Its envs may be half loaded.
            self._look_for_worker(now)
        elif snapshot_follows and isinstance(error, EnvError):
            self._complete(request, now)  # A new env may refuse an attribute that the snapshot will bring.
        elif _is_checkpoint(request) and not lost:
            self._rebuilder.no_snapshot(self.number, _first_line(error))
            self._complete(request, now)
        else:
            return False
        return True

    # Deadlines.

    def _watch(self) -> _Wait | None:
        """Return the wait that is going on. A step in a table gets its own only now that it is asked for."""
        if self._wait is None and (step := self._table_steps.of(self.number)):
            self._wait = _Wait(step.sent_at, step.sent_at + self._timeout_of(step))
            self._table_steps.mark(self.number, routine=False)
        return self._wait

    def _wait_of_caller(self) -> _Wait | None:
        """Return the wait for a request whose lateness is the caller's to deal with."""
        flight = self.flight
        return self._watch() if flight and flight.call and not self._spec.options.recovers else None

    def resume(self, now: float, timeout: float | None = None) -> None:
        """Give an overdue request, or with `timeout` any request that would raise, that much time again."""
        if (timeout is not None or self._wait) and (wait := self._wait_of_caller()) and self.flight:
            if timeout is not None:
                wait.deadline = now + timeout
            elif wait.overdue and math.isinf(wait.deadline):
                wait.deadline = now + self._timeout_of(self.flight)

    def give_up_waiting(self) -> None:
        """The caller's own timeout has passed, so a reset need not wait long for this request."""
        if wait := self._wait_of_caller():
            wait.overdue = True

    def busy_until(self, now: float) -> float:
        """Return the deadline of the caller's request in flight; 0 if there is none, or it has passed."""
        if not ((flight := self.flight) and flight.call and (wait := self._watch())):
            return 0.0
        # A poll with a short timeout makes a request overdue long before the vector env's own has passed.
        deadline = wait.since + self._timeout_of(flight) if wait.overdue else wait.deadline
        return deadline if deadline > now else 0.0

    def tick(self, now: float, *, was_away: bool) -> None:
        """Act on the deadline. `was_away` says that nothing has been read or resent for a while."""
        if self._drafting:
            self.advance(now)
        if (wait := self._watch()) is None or now <= wait.deadline:
            return
        if was_away and not wait.excused:
            wait.excused, wait.deadline = True, now + min(wait.deadline - wait.since, _LAST_CHANCE_SECONDS)
            return
        if self.state is State.PLACING:
            self.fail(WorkerLostError(f"found no worker for the batch: {self._obstacle}"), now)
            return
        request = self.flight
        op = request.op if request else "attach"
        option = self._timeout_option(request) if request else "connect_timeout"
        error = WorkerTimeoutError(f"no reply to `{op}` in {now - wait.since:.3g} s; see the option {option}")
        if not (request and self._wait_of_caller()) or any(each.replaces for each in self._queue):
            self.fail(error, now)
            return
        wait.overdue, wait.deadline = True, math.inf
        locate(error, self.address, self._envs.partition.part(request.span, self.number).ids.tolist())
        for each in (request, *self._queue):
            if each.call:
                each.call.stall = error

    # Failures.

    def fail(
        self,
        error: Exception,
        now: float,
        culprits: Span | None = None,
        *,
        code: str = "",
        planned: bool = False,
    ) -> None:
        """The batch is lost. `culprits` are the envs to blame; `planned` means an orderly shutdown."""
        if self.state is State.BROKEN:
            return
        culprits = culprits or self.span
        locate(error, self.address, culprits.ids.tolist())
        self._raised |= bool(self._wait and self._wait.overdue)
        request = self._abandon(force=not planned and not isinstance(error, EnvError))
        self._causes = [*self._causes[-4:], _first_line(error)]
        if in_checkpoint := bool(request and _is_checkpoint(request) and not planned):
            self._rebuilder.checkpoints[self.number].fail(hung=isinstance(error, WorkerTimeoutError))
        if code == "full":
            self._spec.health.had_no_room(self.worker, now)
            error.args = (f"{error}. {wait_advice(self._spec.options.wait)}",)
        elif not (planned or self.state is State.PLACING or isinstance(error, OtherRevisionError)):
            self._blame_worker(error, code, request, now)
        worker = None if self.state is State.PLACING else self.address
        if not self._ever_opened or code == "unauthorized" or self._spec.closings.begun:
            self._break(error)
        elif isinstance(error, OtherRevisionError):
            self._obstacle = str(error)
            self._look_for_worker(now)  # At no cost to the budget, since each such worker is found out once.
        elif self.state is State.OPENING and code == "full":
            self._enter(State.PLACING)  # The same search goes on, at no cost to the budget.
            self._wait, self._obstacle = self._search_wait, str(error)
            self._carrier.find_worker(self)
        elif not self._spec.options.recovers:
            while self._queue and not self._queue[0].replaces:
                self._reject_next(error)
            if self._queue:
                self._queue[0].replaces = False
                self._replace(now)
            else:
                self._break(error)
        elif not (planned or in_checkpoint) and self._budget.spend(self._causes[-1], now, worker):
            error.args = (f"{self._budget.history(now)}\n\n{error}",)
            self._break(error)
        else:
            # Only a failure that the envs could have caused counts against the step.
            envs_fault = code == "runner_died" or isinstance(error, EnvError | WorkerTimeoutError)
            if request and envs_fault and request.op == "load" and not request.call:
                self._rebuilder.load_failed(self.number, self._causes[-1], for_sure=False)
            elif request and envs_fault and request.op != "open" and not in_checkpoint:
                self._strikes += 1
                self._suspects = culprits if self._strikes > 1 else None
            self._look_for_worker(now)

    def _blame_worker(self, error: Exception, code: str, request: Request | None, now: float) -> None:
        health, opening = self._spec.health, self.state is State.OPENING
        if not opening:
            health.succeeded(self.worker, request.sent_at if request else now)
        lost = isinstance(error, WorkerLostError) and code != "runner_died"
        health.failed(
            self.worker,
            self._causes[-1],
            now,
            opened_at=self._opened_at,
            at_open=opening and not lost,
            worker_lost=lost,
        )

    def _abandon(self, *, force: bool) -> Request | None:
        """Close the batch, and return the request that was in flight. If it is the caller's, it is next."""
        self._leave_table()
        request, self._message, self._wait = self._message, None, None
        if self.id is not None:
            self._carrier.abandon(self, force=force)
        self.id = self._drafting = None
        self.leaving = self.retires = self._snapshot_due = False
        self._setup.clear()
        if request and request.call:
            self._queue.appendleft(request)
        return request

    def _break(self, error: Exception) -> None:
        self._enter(State.BROKEN)
        self.error = error
        while self._queue:
            self._reject_next(error)

    def _reject_next(self, error: Exception) -> None:
        if (request := self._queue.popleft()).call:
            request.call.add_error(request.span, error)
            self._raised = True

    def _replace(self, now: float) -> None:
        """Start over with a new batch, whose envs all need a reset."""
        self._envs.start_over(self.span)
        self._rebuilder.start_over(self.number)
        self._restores = False
        self._look_for_worker(now)

    def _look_for_worker(self, now: float) -> None:
        patience = self._spec.options.wait
        self._enter(State.PLACING)
        self._wait = _Wait(now, now + self.timeouts.connect + (math.inf if patience is None else patience))
        self._search_wait = self._wait
        self._carrier.find_worker(self)

    def close(self, *, force: bool) -> None:
        self._abandon(force=force or bool(self.flight and not self.takes_checkpoint))
        self._break(ZmqVecError("the env is closed"))


def _is_checkpoint(request: Request) -> bool:
    return request.op == "snapshot" and request.call is None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
