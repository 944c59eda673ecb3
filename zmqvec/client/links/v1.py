"""The link to a worker in protocol 1, which every worker speaks: a message for each batch, one at a time.

It also opens and closes the batches whose requests go another way, and hears their worker's notices.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from zmqvec.client.batches import Batch, Flight, Receiver, State, UnsentError
from zmqvec.client.closing import CloseTracker
from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import failure
from zmqvec.errors import ProtocolError, RefusedError, WorkerLostError, ZmqVecError
from zmqvec.protocol import v1
from zmqvec.protocol.messages import ID_BYTES, VERSION, Draft, is_id, pack, peek
from zmqvec.protocol.request import Request
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import own_trouble
from zmqvec.transport.zmq_connection import ZmqConnection

CLOSE_SECONDS = 10.0  # How long a worker has to answer a `close`.
_FROZEN_SECONDS = 3600.0  # How long a `close` is kept for a worker that is connected, but silent.
_REACH_SECONDS = 2.0  # How long closing the vector env tries to reach a worker.
# How long a broken connection has to come back. Replay loses nothing by moving, so it waits less.
_GRACE_SECONDS, _REPLAY_GRACE_SECONDS = 3.0, 1.0


@dataclass(slots=True)
class _Hosted:
    """A batch that was opened here."""

    batch: Batch
    request_id: int = -1
    asked: bool = False  # It has not answered that request.
    severed: bool = False  # Its direct link has closed.
    # Its share of each flight. The first is the one that was sent.
    queue: deque[tuple[Flight, Request, Draft]] = field(default_factory=deque)


class V1Link:
    """Reaches one worker over ZeroMQ.

    Args:
        first: The batch that it is made for, whose worker it connects to.
        catch_up: Called with a batch before it is given word from its worker.

    Attributes:
        runs: Each `RemoteLink` that sends over this connection, by its token.
    """

    def __init__(
        self,
        first: Batch,
        spec: Spec,
        receiver: Receiver,
        poller: Poller,
        close_tracker: CloseTracker,
        keys: ClientKeys | None,
        catch_up: Callable[[Batch], None],
    ) -> None:
        self._spec, self._receiver = spec, receiver
        self._close_tracker, self._catch_up = close_tracker, catch_up
        options, worker = spec.options, first.worker
        self.path = "ipc" if worker.address.path else "tcp"
        grace = _REPLAY_GRACE_SECONDS if options.replays else _GRACE_SECONDS
        self.connection = ZmqConnection(
            worker.address,
            keys,
            options.limits,
            poller,
            resends="resend" in worker.features,
            grace=min(grace, first.origin.timeouts.connect),
            on_message=self._on_message,
            on_lost=self._on_lost,
        )
        self.runs: dict[bytes, Any] = {}
        self._group = b""
        self._hosted: dict[bytes | None, _Hosted] = {}  # By id.
        self._closing: dict[bytes, float] = {}  # When each unanswered `close` was sent.
        self._close_seconds = min(max(worker.lease or 0, CLOSE_SECONDS), _FROZEN_SECONDS)

    def open(self, batch: Batch, draft: Draft) -> None:
        if not self._hosted:  # The worker may still have the old group, whose replies we no longer count.
            self._group = os.urandom(ID_BYTES)
            self.runs.clear()
        if "run" in batch.worker.features:
            draft = draft.with_field("group", self._group)
        hosted = self._hosted[batch.id] = _Hosted(batch)
        self.connection.expect_back(time.monotonic())  # Its worker has just answered a hello.
        self._ask(hosted, draft, batch.origin.timeouts.open)

    def _ask(self, hosted: _Hosted, draft: Draft, timeout: float) -> None:
        hosted.asked, hosted.request_id, batch_id = True, hosted.request_id + 1, hosted.batch.id or b""
        self.connection.send(batch_id, draft.seal(batch_id, hosted.request_id), time.monotonic(), timeout)

    def send(self, flight: Flight) -> None:
        spec, leg = self._spec, flight.leg
        if leg.prepared is None:
            leg.prepared = [v1.share(leg.env_ids, rows, batch.env_ids) for batch, rows in leg.rows_of.items()]
        shares = [flight.request.only(env_ids) for env_ids, _ in leg.prepared]
        try:
            fields = [v1.fields(each, spec.actions, spec.observations, spec.decoder) for each in shares]
            drafts = [spec.draft(own | envs) for own, (_, envs) in zip(fields, leg.prepared, strict=True)]
        except (ValueError, ProtocolError) as error:  # It is only just within the limits in its own form.
            raise UnsentError(str(error)) from error
        for batch, request, draft in zip(leg.rows_of, shares, drafts, strict=True):
            hosted = self._hosted[batch.id]
            if hosted.severed:
                self.take_severed(batch, owes=True)
                continue
            hosted.queue.append((flight, request, draft))
            if not hosted.asked:
                self._ask(hosted, draft, batch.origin.timeouts.request)

    def take_severed(self, batch: Batch, *, owes: bool) -> None:
        """Take a batch whose runner has hung up. Only its worker knows why, and tells any request."""
        hosted = self._hosted[batch.id]
        hosted.severed = True
        if owes and not hosted.asked:  # Any op will do, since it never runs.
            self._ask(hosted, self._spec.draft({"op": "render"}), batch.origin.timeouts.request)

    def _on_message(self, frames: list[Any]) -> None:
        try:
            reply, problem = self._spec.decoder.decode(frames), None
        except ProtocolError as error:
            reply, problem = {}, error
            with contextlib.suppress(ProtocolError):
                reply = peek(frames[0])
        batch_id: Any = reply.get("batch")
        op, token = reply.get("op"), reply.get("token")
        op = op if type(op) is str else None
        if op == "run" and type(token) is bytes and not problem:
            try:
                if run := self.runs.get(token):
                    run.on_message(reply, frames[1:])
            except ProtocolError as error:
                self._on_lost(error)
        elif not is_id(batch_id) and not problem and reply.get("error") is not None:
            self._on_lost(*failure(reply["error"], range(0), "run")[:2])
        elif not is_id(batch_id):
            self._on_lost(problem or ProtocolError("a reply names no batch"))
        elif (hosted := self._hosted.get(batch_id)) is None:
            self._on_closing(batch_id, op, reply)
        elif problem:
            self._receiver.on_lost(hosted.batch, problem)
        else:
            self._catch_up(hosted.batch)
            if hosted.batch.id == batch_id:
                self._on_reply(hosted, op, reply)

    def _on_reply(self, hosted: _Hosted, op: str | None, reply: dict[str, Any]) -> None:
        batch, reply_id = hosted.batch, reply.get("id")
        if reply_id is None and op == "notice":
            self._receiver.on_lost(batch, WorkerLostError("the worker is shutting down"), "draining")
        elif reply_id is None and op == "leaving":
            batch.leaving = True
        elif reply_id is None and op == "progress":
            self.connection.heard_at = time.monotonic()
            self._receiver.on_progress(batch)
        elif reply_id is None and op == "run":
            self._lose(batch, reply)
        elif hosted.asked and type(reply_id) is int and reply_id == hosted.request_id:
            hosted.asked = False
            self.connection.settle(batch.id, time.monotonic())
            if hosted.severed:
                self._lose(batch, reply)
            elif hosted.queue:
                self._on_answer(hosted, reply)
            else:
                self._receiver.on_open(batch, reply)
        # Anything else is a second copy of a reply, after a resend.

    def _lose(self, batch: Batch, reply: dict[str, Any]) -> None:
        error, code, _ = failure(reply.get("error"), batch.env_ids, "run")
        self._receiver.on_lost(batch, error, code)

    def _on_answer(self, hosted: _Hosted, reply: dict[str, Any]) -> None:
        flight, request, _ = hosted.queue.popleft()
        try:
            result = v1.result(request, reply, self._spec.observations)
        except (ProtocolError, RefusedError) as error:
            self._receiver.on_lost(hosted.batch, error)
            return
        self._receiver.on_result(flight, result)
        if hosted.queue and not hosted.asked:
            self._ask(hosted, hosted.queue[0][2], hosted.batch.origin.timeouts.request)

    def _on_closing(self, batch_id: bytes, op: str | None, reply: dict[str, Any]) -> None:
        if batch_id in self._closing and op:
            self._close_tracker.on_message(batch_id, reply, time.monotonic(), last=op == "close")
            if op == "close":
                self._stop_closing(batch_id)
            elif op == "closing":
                self._closing[batch_id] = time.monotonic()

    def _on_lost(self, error: Exception, code: str = "") -> None:
        code = code or ("unauthorized" if isinstance(error, RefusedError) else "")
        waiting = [hosted.batch for hosted in self._hosted.values() if hosted.asked]
        waiting += [batch for run in self.runs.values() for batch in run.waiting()]
        for batch in sorted(waiting, key=lambda batch: batch.env_ids.start):
            own = _unreached(str(error)) if type(error) is WorkerLostError else type(error)(str(error))
            self._receiver.on_lost(batch, own, code)

    def abandon(self, batch: Batch, *, force: bool) -> None:
        assert batch.id is not None
        self._hosted.pop(batch.id).queue.clear()
        self._closing[batch.id] = now = time.monotonic()
        request = {"v": VERSION, "op": "close", "id": 0, "batch": batch.id}
        request |= self._close_tracker.begin(batch.id, batch.env_ids, force=force)
        request |= {"retire": True} if batch.retires else {}
        self.connection.send(batch.id, pack(request), now, self._close_seconds)

    def _stop_closing(self, batch_id: bytes) -> None:
        del self._closing[batch_id]
        self._close_tracker.end(batch_id)
        self.connection.settle(batch_id)

    def tick(self, now: float) -> None:
        connection = self.connection
        # A worker that runs on beyond a broken connection lets the lease run out. A frozen one does not.
        patience = _FROZEN_SECONDS if connection.down_since is None else self._close_seconds
        for batch_id in [batch_id for batch_id, sent in self._closing.items() if now - sent > patience]:
            self._stop_closing(batch_id)
        if connection.down_since is not None or connection.dialing_since is not None:
            for hosted in [each for each in self._hosted.values() if each.asked]:
                batch, seconds = hosted.batch, hosted.batch.origin.timeouts.connect
                if hosted.severed and connection.down_since is not None:
                    self._receiver.on_lost(
                        batch, WorkerLostError("the worker is gone, and the runner with it")
                    )
                # A simulator may take minutes to build, but its worker must answer the door meanwhile.
                elif batch.state is State.OPENING and connection.unreachable(now, seconds):
                    self._receiver.on_lost(
                        batch, _unreached(f"the worker was not reached within {seconds:g} s")
                    )
        connection.tick(now)

    def all_closed(self) -> bool:
        """Tell whether every abandoned batch is known to be closed, or out of reach."""
        connection = self.connection
        gone = connection.down_since is not None or connection.unreachable(time.monotonic(), _REACH_SECONDS)
        return gone or not self._closing

    def unused(self) -> bool:
        return not (self._hosted or self._closing)


def _unreached(what: str) -> ZmqVecError:
    """Return the error for a worker out of reach, with the cause if that lies in this process."""
    cause = own_trouble()
    return WorkerLostError(f"{what}: {cause}" if cause else what)
