"""The link to a worker that has `run`: one message asks all its batches, and one reply usually answers."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import msgpack

from zmqvec.client.batches import PATIENCE_SECONDS, Batch, Flight, Receiver
from zmqvec.client.spec import Spec
from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import VERSION
from zmqvec.protocol.reply import NAMED_BATCH, SIZES, Reply, make
from zmqvec.transport.zmq_connection import ZmqConnection

_PARTS = [bytes, bytes, bytes, bytes, int]  # After the rows.


class RemoteLink:
    """Reaches the batches of one group, over the connection to their worker.

    A message names the request before it, and replies are numbered. So whatever is lost or sent twice, each
    end takes the other's messages once and in order.
    """

    def __init__(
        self, spec: Spec, receiver: Receiver, connection: ZmqConnection, token: bytes, path: str
    ) -> None:
        self._spec, self._receiver, self._connection = spec, receiver, connection
        self._token, self.path = token, path
        self._flights: dict[int, Flight] = {}
        self._seen = 0
        self._pack = msgpack.Packer().pack

    def send(self, flight: Flight) -> None:
        leg, request, reader = flight.leg, flight.request, self._spec.reader
        if leg.prepared is None:
            names = b"".join([NAMED_BATCH.pack(batch.id, len(rows)) for batch, rows in leg.rows_of.items()])
            leg.prepared = names, min([batch.origin.timeouts.request for batch in leg.rows_of])
        names, timeout = leg.prepared
        flight.large, widths = reader.block(request)
        fields = {
            "v": VERSION,
            "op": "run",
            "id": flight.id,
            "token": self._token,
            "batches": names,
            "widths": widths,
            "patience": 0.0 if flight.pending.eager else PATIENCE_SECONDS,
            "request": request.encode(flight.large, reader.schemas),
        }
        self._flights[flight.id] = flight
        self._connection.send(flight.id, partial(self._message, fields), flight.sent_at, timeout)

    def _message(self, fields: dict[str, Any]) -> list[Any]:
        """Return a request's frames, each time that it is sent."""
        own = fields["id"]
        fields["after"] = max(filter(own.__gt__, self._flights), default=0) if len(self._flights) > 1 else 0
        fields["seen"] = self._seen
        return [self._pack(fields)]

    def on_message(self, message: dict[str, Any], frames: list[Any]) -> None:
        """Take a reply to `run`, and its raw frames. Raises ProtocolError."""
        flight_id, number, parts = message.get("id"), message.get("number"), message.get("parts")
        if type(flight_id) is not int or type(number) is not int or type(parts) is not list:
            raise ProtocolError("a reply to `run` needs `id`, `number` and `parts`")
        if number != self._seen + 1:
            return  # A second copy, or it has overtaken one. Both come again after a resend.
        self._seen = number
        if (flight := self._flights.get(flight_id)) is None:
            return
        if [*map(type, parts[1:])] != _PARTS or not (parts[0] is None or type(parts[0]) is bytes):
            raise ProtocolError("`parts` must hold rows, sizes, times, records, tails and a number of frames")
        rows, sizes, times, records, tails, columns = parts
        if not sizes or len(sizes) % SIZES.size or len(times) != len(sizes):
            raise ProtocolError(f"a reply needs {SIZES.size} bytes of sizes and of times for each part")
        self._receiver.on_reply(
            flight, make(Reply, (rows, sizes, times, records, tails, frames[:columns], frames[columns:]))
        )
        if not flight.waiting:
            self._flights.pop(flight_id, None)
            self._connection.settle(flight_id, time.monotonic())

    def waiting(self) -> list[Batch]:
        """Return the batches that owe an answer."""
        flights = self._flights.values()
        return [*{batch: None for each in flights for batch in each.leg.rows_of if each.waiting & batch.envs}]

    def abandon(self, batch: Batch, *, force: bool) -> None:
        for flight in [each for each in self._flights.values() if not each.waiting]:
            del self._flights[flight.id]
            self._connection.settle(flight.id)
