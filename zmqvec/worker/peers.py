"""The request `run` (section 7.15): one message in, a request to many runners, and their joined parts out.

The worker only moves bytes between messages and mailboxes. It reads neither a request nor a part.
"""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgpack

from zmqvec.envs.opening import MAX_BATCH_ENVS
from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import ID_BYTES, VERSION, field, list_field, pack
from zmqvec.protocol.records import MOST_LARGE_LEAVES
from zmqvec.protocol.reply import NAMED_BATCH
from zmqvec.shm.group import Replies, Route, RunnerGroup
from zmqvec.shm.mailboxes import MOST_PATIENCE, MOST_RUNNERS
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import explain
from zmqvec.transport.sockets import ZERO_COPY_BYTES
from zmqvec.transport.unix_connection import PART
from zmqvec.worker.hosted_batch import Contact, HostedBatch
from zmqvec.worker.listener import Incoming, Listener, Unsent

UNKNOWN_BATCH = {
    "code": "unknown_batch",
    "message": "the worker does not have this batch; it may have been restarted",
}
_FIELDS = {"token": bytes, "after": int, "seen": int, "batches": bytes, "patience": float, "request": bytes}
_TYPES = tuple(_FIELDS.values())
_MOST_ROUTES = 256
# What a client may have unanswered or unacknowledged: requests, and messages' worth of bytes for each batch.
_REQUESTS, _REQUESTS_PER_ENV, _MESSAGES_PER_BATCH = 256, 4, 4

Fields = dict[str, Any]


class Peer:
    """The batches that one client opened with one `group`, its requests to them, and its stored replies."""

    def __init__(self, first: HostedBatch, poller: Poller, listener: Listener) -> None:
        self.token, self.key = os.urandom(ID_BYTES), first.owner
        self.contact = Contact(first.route, first.contact.time)
        self.batches: dict[bytes, HostedBatch] = {}
        self.group: RunnerGroup | None = None
        self._poller, self._listener, self._limit = poller, listener, first.max_message_bytes
        self._numbers: dict[HostedBatch, int] = {}  # Of the runners that have mailboxes.
        self._routes: dict[bytes, tuple[Route, int]] = {}  # By the field `batches`, with its largest share.
        self._unrefused: set[HostedBatch] = set()  # They were named in a request while they were ending.
        self._last_id = self._replies = self._envs = 0
        self._stored: deque[tuple[int, list[Any], int]] = deque()  # Each reply's number, frames and bytes.
        self._stored_bytes, self._unsent = 0, Unsent()
        self._pack = msgpack.Packer(buf_size=1024).pack

    def add(self, batch: HostedBatch) -> None:
        batch.share(self.contact)
        self.batches[batch.id], self._envs = batch, self._envs + batch.size

    def give_mailboxes(self, batch: HostedBatch) -> int:
        """Return the number of a batch's runner in the group. Raises OSError or MemoryError."""
        if batch not in self._numbers:
            if self.group is None:
                self.group = group = RunnerGroup()
                if group.bell is not None:
                    self._poller.add(group.bell, self._on_bell, edges=True)
            assert batch.process is not None
            self._numbers[batch] = self.group.join(batch.process.link)
        return self._numbers[batch]

    def remove(self, batch: HostedBatch, error: Fields) -> None:
        """Take out a batch whose runner is gone, warm or its client's own."""
        del self.batches[batch.id]
        self._routes.clear()
        self._envs -= batch.size
        if self.group and (number := self._numbers.pop(batch, None)) is not None:
            self.send_replies(self.group.receive(1 << number))
            if self.group.leave(number) or batch in self._unrefused:
                self.refuse(batch.id, error)
            self._unrefused.discard(batch)
            self.group.forget(number)
            self.send_replies(self.group.receive())

    def refuse(self, batch_id: bytes, error: Fields) -> None:
        self._listener.send(self.contact.route, _refusal(batch_id, error))

    def run(self, incoming: Incoming, request_id: int, values: list[Any], widths: Any, find: Any) -> None:
        """Post a request, unless it is a copy or has overtaken one."""
        _, after, seen, names, patience, message = values
        contact, stored, now = self.contact, self._stored, time.monotonic()
        while stored and stored[0][0] <= seen:
            self._stored_bytes -= stored.popleft()[2]
        route, largest = self._routes.get(names) or self._find_route(incoming, names, find)
        if not 0 <= patience <= MOST_PATIENCE or (widths and sum(widths) * largest > self._limit):
            raise ProtocolError(
                f"`patience` must be from 0 to {MOST_PATIENCE:g}, and a batch's rows must fit a message"
            )
        if stored and (incoming.route != contact.route or (request_id <= self._last_id and not after)):
            for _, frames, _ in stored:
                self._transmit(incoming.route, frames)
        contact.route, contact.time = incoming.route, now
        if not after <= self._last_id < request_id:
            return
        self._last_id = request_id
        if not (route.bits and (group := self.group)):
            return
        size = len(message) + sum(widths) * route.total
        if (
            len(stored) + group.unanswered >= _REQUESTS + _REQUESTS_PER_ENV * self._envs
            or self._stored_bytes + group.bytes_held + size
            > _MESSAGES_PER_BATCH * len(self.batches) * self._limit
        ):
            self._refuse_all(names, "busy", "its client has too much unanswered or unacknowledged")
            return
        try:
            group.send(request_id, message, route, widths, patience, now)
        except (OSError, MemoryError) as error:
            self._refuse_all(names, "no_memory", f"in the worker, {explain(error)}")

    def _refuse_all(self, names: bytes, code: str, message: str) -> None:
        """End these batches' use of the group, since a later request must not run in place of this one."""
        for batch_id, _ in NAMED_BATCH.iter_unpack(names):
            if batch := self.batches.get(batch_id):
                batch.refusal = {"code": code, "message": message}
                self.refuse(batch_id, batch.refusal)
        self._routes.clear()

    def _find_route(self, incoming: Incoming, names: bytes, find: Any) -> tuple[Route, int]:
        named, shares, start = read_names(names), list[tuple[int | None, range]](), 0
        for batch_id, rows in named:
            number, batch = None, self.batches.get(batch_id)
            if batch and rows > batch.size:
                raise ProtocolError(f"a batch of {batch.size} envs cannot have {rows} rows")
            if batch is None or batch.ending or batch.refusal:
                # One that is ending may yet answer earlier requests, and says this when it has ended.
                if batch and self.group and batch.ending and self.group.owes(self._numbers.get(batch)):
                    self._unrefused.add(batch)
                else:
                    self._listener.send(
                        incoming.route, _refusal(batch_id, why_absent(find(batch_id), self.key))
                    )
            else:
                try:
                    number = self.give_mailboxes(batch)
                except (OSError, MemoryError) as error:
                    batch.refusal = {"code": "no_memory", "message": f"in the worker, {explain(error)}"}
                    self._listener.send(incoming.route, _refusal(batch_id, batch.refusal))
            shares.append((number, range(start, start := start + rows)))
        found = Route(shares, start), max(rows for _, rows in named)
        if len(found[0].runners) == len(named):
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            self._routes[names] = found
        return found

    def forget_routes(self) -> None:
        self._routes.clear()

    def on_message(self, batch: HostedBatch, tag: int, frames: Any) -> None:
        """Take a runner's ring, or a part that came over its socket. Raises ProtocolError."""
        if self.group and (number := self._numbers.get(batch)) is not None:
            self.send_replies(self.group.receive(1 << number if tag == PART else 0))
            if tag == PART:
                self.send_replies(self.group.take_part(number, frames))

    def _on_bell(self) -> None:
        if self.group:
            self.send_replies(self.group.receive())

    def send_replies(self, replies: Replies) -> None:
        for request_id, reply in replies:
            rows, sizes, times, records, tails, block, raw = reply
            self._replies += 1
            head = {"v": VERSION, "op": "run", "id": request_id, "token": self.token, "number": self._replies}
            head["parts"] = [rows, sizes, times, records, tails, len(block)]
            frames = [self._pack(head), *block, *raw]
            size = sum(map(len, frames))
            if size > self._limit and reply.parts > 1:
                self._replies -= 1
                halves = reply.split([2 * number < reply.parts for number in range(reply.parts)])
                self.send_replies([(request_id, half) for half in halves])
                continue
            self._stored.append((self._replies, frames, size))
            self._stored_bytes += size
            if size < ZERO_COPY_BYTES:
                self._listener.send(self.contact.route, frames)
            else:
                self._transmit(self.contact.route, frames)

    def _transmit(self, route: Any, frames: list[Any]) -> None:
        if admitted := self._unsent.admit(route, frames, self._envs + 1):
            self._listener.send(route, admitted)

    def close(self) -> None:
        if group := self.group:
            self.group = None
            if group.bell is not None:
                self._poller.remove(group.bell)
            group.close()


class Peers:
    """All of a worker's groups.

    Args:
        find: Returns the batch with an id, whether it is live or has lately ended.

    Attributes:
        due: When `tick` next has something to do.
    """

    def __init__(
        self, poller: Poller, listener: Listener, find: Callable[[bytes], HostedBatch | None]
    ) -> None:
        self._poller, self._listener, self._find = poller, listener, find
        self._by_group: dict[object, Peer] = {}
        self._by_token: dict[bytes, Peer] = {}
        self._of_batch: dict[HostedBatch, Peer] = {}
        self.due = math.inf

    def join(self, batch: HostedBatch, *, likely_direct: bool) -> bytes:
        """Add a batch that has opened, and return the token of its group.

        After OSError or MemoryError, it can be tried again.
        """
        key = batch.owner, batch.group, batch.max_message_bytes
        if (peer := self._by_group.get(key)) is None:
            peer = self._by_group[key] = Peer(batch, self._poller, self._listener)
            self._by_token[peer.token] = peer
        if batch not in self._of_batch:
            self._of_batch[batch] = peer
            peer.add(batch)
        if not likely_direct:
            peer.give_mailboxes(batch)
        return peer.token

    def on_ending(self, batch: HostedBatch) -> None:
        """Post nothing more to a batch."""
        if peer := self._of_batch.get(batch):
            peer.forget_routes()

    def leave(self, batch: HostedBatch, error: Fields) -> None:
        """`error` is for the requests that the batch has not answered."""
        if peer := self._of_batch.pop(batch, None):
            peer.remove(batch, error)
            if not peer.batches:
                del (
                    self._by_token[peer.token],
                    self._by_group[batch.owner, batch.group, batch.max_message_bytes],
                )
                peer.close()

    def on_message(self, batch: HostedBatch, tag: int, frames: Any) -> None:
        if peer := self._of_batch.get(batch):
            peer.on_message(batch, tag, frames)

    def run(self, incoming: Incoming, request_id: int, request: Fields) -> None:
        """Raises ProtocolError."""
        values: list[Any] = [*map(request.get, _FIELDS)]
        widths = request.get("widths")
        if (*map(type, values),) != _TYPES:
            values = [field(request, name, kind) for name, kind in _FIELDS.items()]
        if widths != [] and not (
            len(widths := list_field(request, "widths", None, [int], [])) <= MOST_LARGE_LEAVES
            and min(widths, default=1) > 0
        ):
            raise ProtocolError(f"`widths` must have up to {MOST_LARGE_LEAVES} numbers above 0")
        peer = self._by_token.get(values[0])
        if peer is None or peer.key != incoming.key:
            for batch_id, _ in read_names(values[3]):
                self._listener.send(
                    incoming.route, _refusal(batch_id, why_absent(self._find(batch_id), incoming.key))
                )
            return
        peer.run(incoming, request_id, values, widths, self._find)
        if peer.group and peer.group.due < self.due:
            self.due = peer.group.due

    def tick(self, now: float) -> None:
        """Send the parts that have waited long enough for the others of their request."""
        self.due = math.inf
        for peer in self._by_token.values():
            if peer.group:
                peer.send_replies(peer.group.tick(now))
                self.due = min(self.due, peer.group.due)

    def close(self) -> None:
        for peer in self._by_token.values():
            peer.close()


def read_names(names: bytes) -> list[tuple[bytes, int]]:
    """Return each batch's id and rows, from the field `batches`."""
    named = [] if len(names) % NAMED_BATCH.size else [*NAMED_BATCH.iter_unpack(names)]
    if not 0 < len(named) == len(dict(named)) <= MOST_RUNNERS or not all(
        0 < n <= MAX_BATCH_ENVS for _, n in named
    ):
        raise ProtocolError(
            f"`batches` must have {NAMED_BATCH.size} bytes for each of some distinct batches with rows"
        )
    return named


def why_absent(batch: HostedBatch | None, key: bytes | None) -> Fields:
    if batch is None or batch.owner != key:
        return UNKNOWN_BATCH
    return (
        batch.ending or batch.refusal or {"code": "bad_request", "message": "the batch is not in this group"}
    )


def _refusal(batch_id: bytes, error: Fields) -> list[Any]:
    return pack({"v": VERSION, "op": "run", "batch": batch_id, "error": error})
