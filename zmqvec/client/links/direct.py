"""The "direct" path: mailboxes in shared memory for all batches on this host, and a socket to each runner."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from zmqvec.client.batches import PATIENCE_SECONDS, Batch, Flight, Receiver, UnsentError
from zmqvec.client.spec import Spec
from zmqvec.errors import ProtocolError, ZmqVecError
from zmqvec.protocol.messages import is_id
from zmqvec.shm.group import Replies, Route, RunnerGroup
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import explain
from zmqvec.transport.unix_connection import PART, UnixConnection, dial

_LAST_READS = 256  # Enough to empty a socket's buffer.


class DirectLink:
    """It takes no descriptor and no memory until a runner is within reach.

    Args:
        on_attach: Gets a batch, and whether its runner has taken the connection.
        on_severed: Gets a batch whose runner has hung up, and whether it has left a request unanswered.
    """

    path = "direct"

    def __init__(
        self,
        spec: Spec,
        receiver: Receiver,
        poller: Poller,
        on_attach: Callable[[Batch, bool], None],
        on_severed: Callable[[Batch, bool], None],
    ) -> None:
        self._spec, self._receiver, self._poller = spec, receiver, poller
        self._on_attach, self._on_severed = on_attach, on_severed
        self._group: Any = None
        self._connections: dict[Batch, UnixConnection] = {}
        self._numbers: dict[Batch, int] = {}  # Of the runners that have mailboxes.
        # Runners that were given up, each with its number. They may write until they have hung up too.
        self._parting: dict[UnixConnection, int] = {}

    def send(self, flight: Flight) -> None:
        leg, request, reader = flight.leg, flight.request, self._spec.reader
        if leg.prepared is None:
            shares = [(self._numbers[batch], rows) for batch, rows in leg.rows_of.items()]
            leg.prepared = Route(shares, leg.env_ids.count)
        flight.large, widths = reader.block(request)
        message, patience = (
            request.encode(flight.large, reader.schemas),
            0.0 if flight.pending.eager else PATIENCE_SECONDS,
        )
        try:
            self._group.send(flight, message, leg.prepared, widths, patience, flight.sent_at)
        except (OSError, MemoryError) as error:
            raise UnsentError(_shortage(error)) from error

    def _on_bell(self) -> None:
        for flight, reply in self._group.receive() if self._group else ():
            self._receiver.on_reply(flight, reply)

    def _deliver(self, replies: Replies) -> None:
        for flight, reply in replies:
            self._receiver.on_reply(flight, reply)

    def attach(self, batch: Batch, offer: Any) -> bool:
        """Present the token that the reply to `open` offered, and tell whether `on_attach` will follow."""
        if (
            type(offer) is not dict
            or not is_id(offer.get("token"))
            or not (sock := dial(offer.get("socket")))
        ):
            return False
        if self._group is None:
            try:
                self._group = RunnerGroup()
            except (OSError, MemoryError):
                sock.close()
                return False
            if self._group.bell is not None:
                self._poller.add(self._group.bell, self._on_bell, edges=True)
        connection = self._connections[batch] = UnixConnection(
            sock, self._spec.options.limits.max_message_bytes
        )
        connection.watch(self._poller, partial(self._read, batch, connection))
        with contextlib.suppress(EOFError):  # Reading from it reports that.
            connection.control({"token": offer["token"]})
        return True

    def _read(self, batch: Batch, connection: UnixConnection) -> None:
        try:
            for tag, message in [] if connection.closed else connection.receive():
                if self._connections.get(batch) is connection:
                    self._take(batch, connection, tag, message)
        except EOFError:
            self._on_end(batch, connection)
        except (ProtocolError, MemoryError, OSError) as error:
            own = error if isinstance(error, ProtocolError) else ZmqVecError(_shortage(error))
            if self._connections.get(batch) is connection:
                self._receiver.on_lost(batch, own)
            # Nothing more can be read, so its number is never free again.
            self._parting.pop(connection, None)
            connection.close()

    def _take(self, batch: Batch, connection: UnixConnection, tag: int, message: Any) -> None:
        if (number := self._numbers.get(batch)) is None:
            self._numbers[batch] = self._group.join(connection)
            self._on_attach(batch, True)
            return
        self._deliver(self._group.receive(1 << number if tag == PART else 0))
        if tag == PART and self._connections.get(batch) is connection:
            self._deliver(self._group.take_part(number, message))

    def _on_end(self, batch: Batch, connection: UnixConnection) -> None:
        if self._connections.get(batch) is connection and batch in self._numbers:
            self._deliver(self._group.receive(1 << self._numbers[batch]))  # It may have finished first.
        connection.close()
        if self._connections.get(batch) is not connection:
            if (number := self._parting.pop(connection, None)) is not None:
                self._group.forget(number)
            return
        del self._connections[batch]
        if (number := self._numbers.pop(batch, None)) is None:
            self._on_attach(batch, False)
            return
        owes = self._group.leave(number)
        self._group.forget(number)
        self._on_severed(batch, owes)
        self._on_bell()

    def catch_up(self, batch: Batch) -> None:
        """Take all that a runner has done, so that word from its worker does not overtake that."""
        if connection := self._connections.get(batch):
            for _ in range(_LAST_READS):
                self._read(batch, connection)
            self.take_finished()

    def take_finished(self) -> None:
        if self._group:
            self._deliver(self._group.receive(-1))

    def abandon(self, batch: Batch, *, force: bool) -> None:
        if connection := self._connections.pop(batch, None):
            if (number := self._numbers.pop(batch, None)) is None:
                connection.close()
            else:
                self._group.leave(number)  # The next tick takes what the others have finished.
                self._parting[connection] = number
                connection.hang_up()

    def tick(self, now: float) -> None:
        if self._group:
            self._deliver(self._group.tick(now))

    def close(self) -> None:
        for connection in (*self._connections.values(), *self._parting):
            connection.close()
        if group := self._group:
            self._group = None
            if group.bell is not None:
                self._poller.remove(group.bell)
            group.close()


def _shortage(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno is None:
        raise error  # It is not the system's, but a signal handler's TimeoutError.
    return f"in this process, {explain(error)}"
