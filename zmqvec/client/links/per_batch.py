"""The link to a worker over ZeroMQ, with a message for each batch. Every worker speaks this."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from zmqvec.client.batch_state import BatchState
from zmqvec.client.links.link import Link, LinkContext
from zmqvec.client.requests import Request
from zmqvec.errors import ProtocolError, RefusedError, WorkerLostError, ZmqVecError
from zmqvec.protocol.messages import VERSION, is_id, pack, peek
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.shortage import own_trouble
from zmqvec.transport.zmq_connection import ZmqConnection

CLOSE_SECONDS = 10.0  # How long a worker has to answer a `close`.
_FROZEN_SECONDS = 3600.0  # How long a `close` is kept for a worker that is connected, but silent.
_REACH_SECONDS = 2.0  # How long closing the vector env tries to reach a worker.
# How long a broken connection has to come back. Replay loses nothing by moving, so it waits less.
_GRACE_SECONDS, _REPLAY_GRACE_SECONDS = 3.0, 1.0


class PerBatchLink(Link):
    """Reaches one worker over ZeroMQ, with a message for each batch.

    Args:
        first: The batch that it is made for, whose worker it connects to.
        catch_up: Called with a batch that is on the direct link, before it is given word from its worker.
    """

    def __init__(
        self,
        context: LinkContext,
        first: BatchState,
        keys: ClientKeys | None,
        catch_up: Callable[[BatchState], None],
    ) -> None:
        self._context, self._catch_up = context, catch_up
        options, address = context.spec.options, first.worker.address
        self.path = "ipc" if address.path else "tcp"
        self._connection = ZmqConnection(
            address,
            keys,
            options.limits,
            context.poller,
            resends="resend" in first.worker.features,
            grace=min(_REPLAY_GRACE_SECONDS if options.replays else _GRACE_SECONDS, first.timeouts.connect),
            on_message=self._on_message,
            on_lost=self._on_lost,
        )
        self._batches: dict[bytes, BatchState] = {}  # All that it opened, by id, even the direct ones.
        self._asked: set[BatchState] = set()  # They await a reply from here.
        self._severed: set[BatchState] = set()  # Their direct link has closed.
        self._closing: dict[bytes, float] = {}  # When each unanswered `close` was sent.
        self._close_seconds = min(max(first.worker.lease or 0, CLOSE_SECONDS), _FROZEN_SECONDS)

    @property
    def unchecked(self) -> bool:
        return self._connection.unchecked

    def drain(self) -> bool:
        return self._connection.drain()

    def send(self, batch: BatchState, frames: list[Any], request: Request, now: float) -> None:
        assert batch.id is not None
        if request.op == "open":
            self._batches[batch.id] = batch
            self._connection.expect_back(now)  # Its worker has just answered a hello.
        self._asked.add(batch)
        self._connection.send(batch.id, frames, now, batch.timeout)

    def answered(self, batch: BatchState, now: float) -> None:
        self._asked.discard(batch)
        self._connection.settle(batch.id, now)

    def take_severed(self, batch: BatchState) -> None:
        """Carry the requests of a batch whose runner has hung up, so that its worker can say why."""
        self._severed.add(batch)

    def _on_message(self, frames: list[Any]) -> None:
        problem = None
        try:
            reply = self._context.spec.decoder.decode(frames)
        except ProtocolError as error:
            problem, reply = error, {}
            with contextlib.suppress(ProtocolError):
                reply = peek(frames[0])
        self._on_reply(reply, frames, problem)

    def _on_reply(self, reply: dict[str, Any], frames: list[Any], problem: ProtocolError | None) -> None:
        """Take a reply, or with `problem` as much of one as could be read."""
        batch_id: Any = reply.get("batch")
        if not is_id(batch_id):
            self._on_lost(problem or ProtocolError("a reply names no batch"))
        elif (batch := self._batches.get(batch_id)) is None:
            if batch_id in self._closing and type(op := reply.get("op")) is str:
                self._context.spec.closings.on_message(batch_id, reply, time.monotonic(), last=op == "close")
                if op == "close":
                    self._stop_closing(batch_id)
                elif op == "closing":
                    self._closing[batch_id] = time.monotonic()
        elif problem:
            batch.fail(problem, time.monotonic())
        else:
            self._catch_up(batch)
            if batch.id == batch_id:
                batch.on_reply(reply, time.monotonic())

    def _waiting(self) -> list[BatchState]:
        """Return the batches whose request in flight went this way."""
        return sorted(self._asked, key=lambda batch: batch.number)

    def _on_lost(self, error: ZmqVecError) -> None:
        code = "unauthorized" if isinstance(error, RefusedError) else ""
        for batch in self._waiting():
            own = _unreached(str(error)) if type(error) is WorkerLostError else type(error)(str(error))
            batch.fail(own, time.monotonic(), code=code)

    def abandon(self, batch: BatchState, *, force: bool) -> None:
        assert batch.id is not None
        now = time.monotonic()
        del self._batches[batch.id]
        self._asked.discard(batch)
        self._severed.discard(batch)
        self._closing[batch.id] = now
        request = {"v": VERSION, "op": "close", "id": 0, "batch": batch.id}
        request |= self._context.spec.closings.begin(batch.id, batch.env_ids, force=force)
        request |= {"retire": True} if batch.retires else {}
        self._connection.send(batch.id, pack(request), now, self._close_seconds)

    def _stop_closing(self, batch_id: bytes) -> None:
        del self._closing[batch_id]
        self._context.spec.closings.end(batch_id)
        self._connection.settle(batch_id)

    def tick(self, now: float) -> None:
        connection = self._connection
        # A worker that runs on beyond a broken connection lets the lease run out. A frozen one does not.
        patience = _FROZEN_SECONDS if connection.down_since is None else self._close_seconds
        for batch_id in [batch_id for batch_id, sent in self._closing.items() if now - sent > patience]:
            self._stop_closing(batch_id)
        if connection.down_since is not None:
            for batch in self._severed & self._asked:
                batch.fail(WorkerLostError("the worker is gone, and the runner with it"), now)
        # A simulator may take minutes to build, but its worker must answer the door meanwhile.
        for batch in self._waiting() if connection.dialing_since is not None else ():
            if (
                batch.flight
                and batch.flight.op == "open"
                and connection.unreachable(now, batch.timeouts.connect)
            ):
                batch.fail(_unreached(f"the worker was not reached within {batch.timeouts.connect:g} s"), now)
        connection.tick(now)

    def all_closed(self) -> bool:
        connection = self._connection
        gone = connection.down_since is not None or connection.unreachable(time.monotonic(), _REACH_SECONDS)
        return gone or not self._closing

    def unused(self) -> bool:
        return not (self._batches or self._closing)

    def close(self) -> None:
        self._connection.close()


def _unreached(what: str) -> WorkerLostError:
    """Return the error for a worker out of reach, with the cause if that lies in this process."""
    cause = own_trouble()
    return WorkerLostError(f"{what}: {cause}" if cause else what)
