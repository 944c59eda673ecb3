"""What lies where in the mailboxes, and a runner's side of them.

Each runner has DEPTH cells. The owner posts a request by writing its place and then its ticket into a cell of
each runner that has a share in it. A runner answers by writing its part into that cell's outbox, then its
sizes, and last the same ticket. Every word has one writer, so a runner that is killed half way has simply not
answered. A bell is only a hint to look.

A part that is too large for the outbox, or that answers only some of the runner's rows, goes over the
runner's socket. The cell then says so at once, which frees it for the next request.
"""

from __future__ import annotations

import os
import platform
import select
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zmqvec.protocol.reply import SIZES, TIMES, Part, make
from zmqvec.shm.arena import ArenaView
from zmqvec.shm.files import map_shared
from zmqvec.transport.unix_connection import PART, UnixConnection

DEPTH = 2  # One request running, and one queued.
MOST_RUNNERS = 4096
MOST_PATIENCE = 3600.0  # Seconds.
OUTBOX_BYTES = 1 << 18
HEAD_BYTES = 1 << 19  # The cells. The outboxes follow, by runner and then depth.
BY_SOCKET = 0xFFFFFFFF  # In place of a part's number of rows.
# Before a request's bytes: how many runners must have answered before one rings; how many cells a row has;
# the request's size; the place of its block, or 0; the oldest ticket that is unanswered; its patience.
ENVELOPE = struct.Struct("<5qd")
AWAITS = struct.Struct("<q")
PART_HEAD = struct.Struct("<q?")  # Over the socket: the ticket, and whether this is the runner's last part.
_NO_BLOCK = memoryview(b"")

HAS_BELLS = hasattr(os, "eventfd") and hasattr(select, "epoll")  # Other systems ring over the sockets.
WEAKLY_ORDERED = platform.machine().lower() not in (
    "x86_64",
    "amd64",
)  # Those keep writes, and reads, in order.


def memory_fence() -> None:
    """Keep this thread's earlier use of shared memory ahead of its later use."""
    lock = threading.Lock()  # Releasing a lock and then taking it orders both.
    lock.acquire()
    lock.release()
    lock.acquire()


class BadMailboxesError(Exception):
    """Their owner has sent or written nonsense."""


class Cells(NamedTuple):
    """Each is indexed by depth and runner."""

    places: np.ndarray
    ordered: np.ndarray
    answered: np.ndarray
    sizes: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, memory: memoryview) -> Cells:
        arrays, start = [], 0
        for dtype in ("<i8", "<i8", "<i8", f"V{SIZES.size}", f"V{TIMES.itemsize}"):
            arrays.append(np.ndarray((DEPTH, MOST_RUNNERS), dtype, memory, start))
            start += arrays[-1].nbytes
        return cls(*arrays)

    def reports(self, runner: int) -> list[list[memoryview]]:
        """Return the bytes of a runner's sizes, and of its times, each by depth."""
        return [[row[runner:][:1].view(np.uint8).data for row in each] for each in (self.sizes, self.times)]


class Order(NamedTuple):
    """A request that a runner has found in a cell. Its memory is the runner's until it has answered."""

    ticket: int
    depth: int
    region: memoryview
    message: memoryview
    block: memoryview
    patience: float  # How long rows that are ready may wait for the others.
    oldest: int  # As in ENVELOPE.


class Mailbox:
    """One runner's cells. It takes over `fds`: the mailboxes, the arena, and perhaps the two bells.

    Its methods raise BadMailboxesError, and EOFError if the owner is gone.

    Attributes:
        bell: A descriptor that signals an edge when there may be work; None if the socket does.
    """

    def __init__(self, number: int, fds: Sequence[int], connection: UnixConnection) -> None:
        self._fds, self._number, self._connection = [*fds], number, connection
        try:
            if len(fds) not in (2, 4) or not 0 <= number < MOST_RUNNERS:
                raise ValueError("mailboxes come with a runner's number, two files and perhaps two bells")
            cells = Cells.of(map_shared(fds[0], 0, HEAD_BYTES))
            outboxes = map_shared(fds[0], HEAD_BYTES + number * DEPTH * OUTBOX_BYTES, DEPTH * OUTBOX_BYTES)
        except (OSError, ValueError) as error:
            self.close()
            raise BadMailboxesError(str(error)) from error
        os.close(self._fds.pop(0))
        bells: Sequence[int | None] = fds[2:] or (None, None)
        self._arena, (self.bell, self._owners_bell) = ArenaView(fds[1]), bells
        self._outboxes = [outboxes[at * OUTBOX_BYTES : (at + 1) * OUTBOX_BYTES] for at in range(DEPTH)]
        self._ordered, self._places = cells.ordered[:, number].data, cells.places[:, number].data
        self._answered = [row.data for row in cells.answered]
        self._sizes, self._times = cells.reports(number)
        self._taken = self._last_by_socket = 0  # Tickets rise.

    def take(self) -> Order | None:
        """Return the next request, if there is one."""
        ordered, taken = self._ordered, self._taken
        if ordered[0] <= taken >= ordered[1]:
            return None
        if WEAKLY_ORDERED:
            memory_fence()
        # Read again, since the first look could have missed a ticket and seen the next.
        first, second = ordered[0], ordered[1]
        depth, ticket = (1, second) if first <= taken or taken < second < first else (0, first)
        if WEAKLY_ORDERED:
            memory_fence()
        self._taken, place = ticket, self._places[depth]
        region = self._arena.mapped.get(place) or self._map(place)
        _, _, size, place, oldest, patience = ENVELOPE.unpack_from(region)
        block = (self._arena.mapped.get(place) or self._map(place)) if place else _NO_BLOCK
        message = region[ENVELOPE.size : ENVELOPE.size + size]
        return make(Order, (ticket, depth, region, message, block, patience, oldest))

    def _map(self, place: int) -> memoryview:
        try:
            return self._arena.map(place)
        except (ValueError, OverflowError) as error:
            raise BadMailboxesError(str(error)) from error

    def answer(self, order: Order, part: Part) -> None:
        """Give the one part for all of this runner's rows."""
        rows, records, tail, times, skipped = part
        middle = len(records)
        end = middle + len(tail[0])
        # The socket takes a part that is too large, that has raw frames, that would overtake one which may
        # still be in the socket, or whose request could not be read.
        if end > OUTBOX_BYTES or len(tail) > 1 or self._last_by_socket >= order.oldest or rows[0] < 0:
            self.defer(order)
            self.send(order, part, last=True)
            return
        outbox = self._outboxes[depth := order.depth]
        outbox[:middle], outbox[middle:end] = records, tail[0]
        SIZES.pack_into(self._sizes[depth], 0, len(rows), middle, end - middle, skipped)
        self._times[depth][:] = times
        self._publish(order)

    def defer(self, order: Order) -> None:
        """Say that the parts of this request will come by `send`."""
        self._last_by_socket = max(self._last_by_socket, order.ticket)
        SIZES.pack_into(self._sizes[order.depth], 0, BY_SOCKET, 0, 0, 0)
        self._publish(order)

    def send(self, order: Order, part: Part, *, last: bool) -> None:
        rows, records, (tail, *frames), times, skipped = part
        sizes = SIZES.pack(len(rows), len(records), len(tail), skipped)
        head = PART_HEAD.pack(order.ticket, last) + sizes + times + np.array(rows, np.int32).tobytes()
        self._connection.send([head, records, tail, *frames], PART)

    def _publish(self, order: Order) -> None:
        answered, ticket = self._answered[order.depth], order.ticket
        if WEAKLY_ORDERED:
            memory_fence()
        answered[self._number] = ticket
        memory_fence()  # Without it, the last two runners could each see the other as still at work.
        # The owner may have lost patience. If it has even reused the region, it is awake anyway.
        awaits, width = ENVELOPE.unpack_from(order.region)[:2]
        if awaits > 1 and answered[:width].tolist().count(ticket) < awaits:
            return
        if self._owners_bell is None:
            self._connection.ring()
        else:
            os.eventfd_write(self._owners_bell, 1)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
