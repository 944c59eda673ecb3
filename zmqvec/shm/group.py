"""The owner's side of the mailboxes: posting a request to many runners at once, and joining their parts.

The owner is a direct client, or a worker on behalf of one client. It runs no Python for each runner, unless a
request is for only a few of them.
"""

from __future__ import annotations

import contextlib
import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import add, eq
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol.reply import SIZES, TIMES, Reply, block_layout, make
from zmqvec.protocol.request import members
from zmqvec.shm import mailboxes
from zmqvec.shm.arena import Arena, Region
from zmqvec.shm.files import map_shared, shared_file
from zmqvec.shm.mailboxes import (
    AWAITS,
    BY_SOCKET,
    DEPTH,
    ENVELOPE,
    HEAD_BYTES,
    MOST_RUNNERS,
    OUTBOX_BYTES,
    PART_HEAD,
    WEAKLY_ORDERED,
    Cells,
    memory_fence,
)
from zmqvec.transport.unix_connection import UnixConnection

RunnerSet = int  # Bit `n` stands for runner `n`.
Replies = list[tuple[Any, Reply]]  # Each with the key of its request.

_TRIM_SECONDS = 5.0
_MOST_SHARES = 64
_DEPTHS = (0, 1)
# By depth and runner, where each outbox starts.
_OUTBOXES = [
    range(n * OUTBOX_BYTES, MOST_RUNNERS * DEPTH * OUTBOX_BYTES, DEPTH * OUTBOX_BYTES) for n in _DEPTHS
]
_NOTHING = np.empty(0, np.uint8)
_AS_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Route:
    """Some runners in the order of their rows of a request.

    Args:
        shares: Each runner's number and its rows. The rows of a runner that is None are left unanswered.
    """

    def __init__(self, shares: Sequence[tuple[int | None, range]], total: int) -> None:
        self.rows_of = {runner: rows for runner, rows in shares if runner is not None}
        self.runners, self.total = [*self.rows_of], total
        self.bits: RunnerSet = sum(1 << runner for runner in self.runners)
        self.counts = [*map(len, self.rows_of.values())]
        # Their rows, unless those are all.
        self.row_numbers = None if sum(self.counts) == total else [*chain(*self.rows_of.values())]
        self.rows = None if self.row_numbers is None else array("i", self.row_numbers).tobytes()
        # For each depth: the sizes that the runners last gave, the same made to fit the route and the
        # outboxes, views of the records and of the tails, what each part has skipped, and if that is alike.
        self.seen: list[Any] = [(None,)] * DEPTH
        self.cells: list[list[Any]] = [[]] * DEPTH  # Views of the runners' sizes and times.
        self._some: dict[RunnerSet, Route] = {}

    def some(self, runners: RunnerSet) -> Route:
        if runners == self.bits:
            return self
        if (route := self._some.get(runners)) is None:
            if len(self._some) >= _MOST_SHARES:
                self._some.clear()
            shares = sorted(((n, self.rows_of[n]) for n in members(runners)), key=lambda each: each[1].start)
            route = self._some[runners] = Route(shares, self.total)
        return route


@dataclass(slots=True, eq=False)
class _Posted:
    """A request, until each of its runners has answered or left."""

    key: Any
    ticket: int
    route: Route
    region: Region
    block: Region | None
    columns: list[np.ndarray]  # The bytes of each of the block's.
    patient_until: float  # After this, parts are reported as they come.
    unposted: RunnerSet  # They have no free cell yet.
    in_cells: list[RunnerSet]  # By depth.
    size: int
    by_socket: RunnerSet = 0

    @property
    def waiting(self) -> RunnerSet:
        return self.in_cells[0] | self.in_cells[1] | self.by_socket | self.unposted


class RunnerGroup:
    """The runners that share one set of mailboxes. Raises OSError or MemoryError for want of either.

    Attributes:
        bell: A descriptor that signals an edge when `receive` has something; None if runners' sockets do.
        due: When `tick` next has something to do.
        unanswered, bytes_held: How many requests are under way, and the size of them and their blocks.
    """

    def __init__(self) -> None:
        with contextlib.ExitStack() as stack:
            self._file = shared_file(HEAD_BYTES)
            stack.callback(os.close, self._file)
            self._cells = Cells.of(map_shared(self._file, 0, HEAD_BYTES))
            self._arena = stack.enter_context(contextlib.closing(Arena(shared=True)))
            self._bells: list[int] = []  # They are never read: watch for edges.
            for _ in range(2 * mailboxes.HAS_BELLS):
                self._bells.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
                stack.callback(os.close, self._bells[-1])
            self.close = stack.pop_all().close
        self.bell = self._bells[1] if self._bells else None
        self.due, self._trim_at = math.inf, 0.0
        self._connections: dict[int, UnixConnection] = {}
        self._numbers: RunnerSet = 0  # Those that some process may still write under.
        self._width, self._outboxes = 0, memoryview(b"")
        # NumPy's code is slow on cold caches, so a step reads the cells through plain views. For each depth:
        # its places and tickets as far as the width, and each runner's sizes and times.
        self._rows: list[tuple[Any, ...]] = []
        self._views: list[list[dict[int, memoryview]]] = [[{} for _ in _DEPTHS] for _ in ("sizes", "times")]
        self._posted: list[_Posted] = []
        self._busy, self._unposted = [0] * DEPTH, 0
        self._ticket = self.unanswered = self.bytes_held = 0

    def join(self, connection: UnixConnection) -> int:
        """Give a runner its cells, and return its number. The caller goes on reading its connection."""
        number = (~self._numbers & (self._numbers + 1)).bit_length() - 1
        if number >= MOST_RUNNERS:
            raise MemoryError(f"one client can have {MOST_RUNNERS} runners on a host")
        if (number + 1) * DEPTH * OUTBOX_BYTES > len(self._outboxes):
            size = DEPTH * OUTBOX_BYTES << number.bit_length()
            self._outboxes = map_shared(self._file, HEAD_BYTES, size, grow=True)
        self._cells.ordered[:, number] = self._cells.answered[:, number] = 0
        with contextlib.suppress(EOFError):  # Reading from it reports that.
            connection.control(
                {"op": "mailboxes", "number": number}, [self._file, self._arena.fd, *self._bells]
            )
        self._connections[number], self._numbers = connection, self._numbers | 1 << number
        self._width = max(self._width, number + 1)
        self._rows = [
            (*[cells[depth, : self._width].data for cells in self._cells[:3]],) for depth in _DEPTHS
        ]
        for views, own in zip(self._views, self._cells.reports(number), strict=True):
            views[0][number], views[1][number] = own
        return number

    def leave(self, runner: int) -> bool:
        """Give a runner up, and tell whether it has left anything unanswered.

        Call `receive` next, since the others of those requests may have finished.
        """
        del self._connections[runner]
        others, unanswered = ~(1 << runner), False
        for posted in self._posted[:]:
            if posted.waiting >> runner & 1:
                unanswered = True
                for region in filter(None, (posted.region, posted.block)):
                    self._arena.retire(region)
                posted.in_cells = [runners & others for runners in posted.in_cells]
                posted.by_socket, posted.unposted = posted.by_socket & others, posted.unposted & others
                self._lose_patience(posted)
                self._end_if_answered(posted)
        self._busy = [runners & others for runners in self._busy]
        self._unposted &= others
        return unanswered

    def owes(self, runner: int | None) -> bool:
        """Tell whether a runner has yet to answer anything."""
        return runner is not None and any(posted.waiting >> runner & 1 for posted in self._posted)

    def forget(self, runner: int) -> None:
        """Let another have the number of a runner that has left, now that it can write no more."""
        self._numbers &= ~(1 << runner)
        self._cells.ordered[:, runner] = self._cells.answered[:, runner] = 0

    def send(
        self, key: Any, message: Any, route: Route, widths: Sequence[int], patience: float, now: float
    ) -> None:
        """Post a request. If this raises OSError or MemoryError, no runner has seen it.

        Args:
            widths: For each column of its block, the bytes of one env.
            patience: How long parts that are ready may wait for the others.
        """
        block, columns, size, runners = None, [], 0, route.bits
        if widths:
            places, size = block_layout(tuple(widths), route.total)
            block, memory = self._arena.lend(size)
            columns = [*map(memory.__getitem__, places)]
        end, size = ENVELOPE.size + len(message), size + len(message)
        region = self._arena.take(end)
        region.memory[ENVELOPE.size : end] = message
        self._ticket = ticket = self._ticket + 1
        oldest, awaits = (
            self._posted[0].ticket if self._posted else ticket,
            len(route.runners) if patience else 1,
        )
        place = block.place if block else 0
        ENVELOPE.pack_into(region.memory, 0, awaits, self._width, len(message), place, oldest, patience)
        until = now + patience if awaits > 1 else -math.inf
        posted = _Posted(key, ticket, route, region, block, columns, until, runners, [0, 0], size)
        self._posted.append(posted)
        self.unanswered, self.bytes_held = self.unanswered + 1, self.bytes_held + size
        if awaits > 1 and until < self.due:
            self.due = until
        self._post(posted, self._unposted)
        self._unposted |= posted.unposted

    def _post(self, posted: _Posted, blocked: RunnerSet) -> None:
        """Put a request into the free cells of its runners. The `blocked` have an earlier one waiting."""
        busy, route, wanted = self._busy, posted.route, posted.unposted & ~blocked
        # It is cheapest to collect from one depth.
        for depth in (1, 0) if busy[0] & wanted and not busy[1] & wanted else (0, 1):
            if not (runners := wanted & ~busy[depth]):
                continue
            if runners != route.bits:
                self._lose_patience(posted)
                route = posted.route.some(runners)
            places, ordered, _ = self._rows[depth]
            any(map(places.__setitem__, route.runners, repeat(posted.region.place)))
            if WEAKLY_ORDERED:
                memory_fence()
            any(map(ordered.__setitem__, route.runners, repeat(posted.ticket)))
            # The common bell would also wake every runner that has no share.
            if self._bells and 2 * len(route.runners) > len(self._connections):
                os.eventfd_write(self._bells[0], 1)
            else:
                for runner in route.runners:
                    self._connections[runner].ring()
            busy[depth] |= runners
            posted.in_cells[depth] |= runners
            posted.unposted ^= runners
            if not (wanted := wanted ^ runners):
                return
            route = posted.route
        self._lose_patience(posted)

    def _lose_patience(self, posted: _Posted) -> None:
        """From now on, have each runner ring as it answers."""
        if posted.patient_until != -math.inf:
            posted.patient_until = -math.inf
            AWAITS.pack_into(posted.region.memory, 0, 1)
            memory_fence()

    def receive(self, urgent: RunnerSet = 0) -> Replies:
        """Return what has been answered, as far as patience allows, and all that `urgent` runners have.

        Each runner's parts come in the order of its requests.
        """
        busy, done = self._busy, [0, 0]
        replies: Replies = []
        for depth in _DEPTHS:
            if busy[depth]:
                _, ordered, answered = self._rows[depth]
                if ordered == answered:
                    done[depth] = busy[depth]
                else:
                    flags = bytes(map(eq, ordered, answered))[::-1].translate(_AS_DIGITS)
                    done[depth] = busy[depth] & int(flags, 2)
        if not (done[0] or done[1]):
            return replies
        if WEAKLY_ORDERED:
            memory_fence()
        urgent |= done[0] & done[1] | self._unposted
        behind = 0  # The runners that owe an earlier request.
        for posted in self._posted[:]:
            in_cells = posted.in_cells
            if not (in_cells[0] & done[0] or in_cells[1] & done[1]):
                behind |= in_cells[0] | in_cells[1]
                continue
            for depth in _DEPTHS:
                ready = in_cells[depth] & done[depth] & ~behind
                if ready and (
                    ready == in_cells[depth] or posted.patient_until == -math.inf or ready & urgent
                ):
                    if ready != in_cells[depth]:
                        self._lose_patience(posted)
                    self._collect(posted, depth, ready, replies)
                    in_cells[depth] ^= ready
                    busy[depth] ^= ready
            behind |= in_cells[0] | in_cells[1]
            if not (in_cells[0] or in_cells[1]):
                self._end_if_answered(posted)
        if self._unposted:
            self._unposted = 0
            for posted in self._posted:
                if posted.unposted:
                    self._post(posted, self._unposted)
                    self._unposted |= posted.unposted
        return replies

    def _collect(self, posted: _Posted, depth: int, runners: RunnerSet, replies: Replies) -> None:
        route = posted.route if runners == posted.route.bits else posted.route.some(runners)
        sizes, times = route.cells[depth] or self._find_cells(route, depth)
        given = b"".join(sizes)
        if given != route.seen[depth][0]:
            table = memoryview(given).cast("I").tolist()
            if table[::4] != route.counts and BY_SOCKET in table[::4]:
                deferred = sum(
                    1 << n for n, rows in zip(route.runners, table[::4], strict=True) if rows == BY_SOCKET
                )
                posted.by_socket |= deferred
                if runners != deferred:
                    self._collect(posted, depth, runners ^ deferred, replies)
                return
            route.seen[depth] = self._find_parts(route, depth, given, table)
        _, sound, records, tails, skipped, alike = route.seen[depth]
        block = self._block(posted, route.row_numbers, skipped[0] if alike else 0) if posted.columns else ()
        timed = b"".join(times)
        reply = make(Reply, (route.rows, sound, timed, b"".join(records), b"".join(tails), block, ()))
        if alike:
            replies.append((posted.key, reply))
        else:
            replies += [(posted.key, each) for each in reply.split(skipped)]

    def _find_cells(self, route: Route, depth: int) -> list[Any]:
        """Return an item of `Route.cells`."""
        sizes, times = self._views
        route.cells[depth] = [
            [*map(sizes[depth].get, route.runners)],
            [*map(times[depth].get, route.runners)],
        ]
        return route.cells[depth]

    def _find_parts(self, route: Route, depth: int, given: bytes, table: list[int]) -> tuple[Any, ...]:
        """Return an item of `Route.seen`. `table` has the numbers in `given`."""
        sound, wholes = given, [*map(add, table[1::4], table[2::4])]
        if table[::4] != route.counts or max(wholes) > OUTBOX_BYTES:
            table[::4] = route.counts
            for at in [4 * n for n, whole in enumerate(wholes) if whole > OUTBOX_BYTES]:
                table[at + 1] = table[at + 2] = 0
            sound = np.array(table, np.uint32).tobytes()
        starts = [*map(_OUTBOXES[depth].__getitem__, route.runners)]
        view, skipped = self._outboxes.__getitem__, table[3::4]
        middles = [*map(add, starts, table[1::4])]
        records = [*map(view, map(slice, starts, middles))]
        tails = [*map(view, map(slice, middles, map(add, middles, table[2::4])))]
        return given, sound, records, tails, skipped, len({*skipped}) == 1

    def _block(self, posted: _Posted, rows: list[int] | None, skipped: int) -> list[np.ndarray]:
        """Return these rows of each column. The `skipped` columns are empty, since the parts hold them."""
        block = posted.columns
        if rows:
            index = slice(rows[0], rows[-1] + 1) if rows == [*range(rows[0], rows[-1] + 1)] else rows
            block = [column.reshape(posted.route.total, -1)[index].reshape(-1) for column in block]
        if skipped:
            block = [_NOTHING if skipped >> n & 1 else column for n, column in enumerate(block)]
        return [*map(np.ndarray.copy, block)] if self._arena.overdrawn else block

    def _end_if_answered(self, posted: _Posted) -> None:
        if not (posted.by_socket or posted.unposted or any(posted.in_cells)):
            self._posted.remove(posted)
            self.unanswered, self.bytes_held = self.unanswered - 1, self.bytes_held - posted.size
            posted.region.free.append(posted.region)

    def take_part(self, runner: int, frames: list[Any]) -> Replies:
        """Take a part from a runner's socket, after `receive(1 << runner)`. Raises ProtocolError."""
        head, start = frames[0], PART_HEAD.size + SIZES.size + TIMES.itemsize
        if len(frames) < 3 or len(head) <= start or (len(head) - start) % 4:
            raise ProtocolError("a part needs a head, records and a tail")
        (ticket, last), skipped = PART_HEAD.unpack_from(head), SIZES.unpack_from(head, PART_HEAD.size)[3]
        posted = next((each for each in self._posted if each.ticket == ticket), None)
        if posted is None or not posted.by_socket >> runner & 1:
            raise ProtocolError("a part answers no request")
        own, rows = posted.route.rows_of[runner], np.frombuffer(head, np.int32, offset=start).tolist()
        if len(rows) > len(own) or not all(map(own.__contains__, rows)):
            rows = [*own]  # A runner that cannot read a request does not know its rows.
        block = self._block(posted, rows, skipped)
        sizes, times = (
            SIZES.pack(len(rows), len(frames[1]), len(frames[2]), skipped),
            head[:start][-TIMES.itemsize :],
        )
        numbers = None if rows == [*range(posted.route.total)] else np.array(rows, np.int32).tobytes()
        if last:
            posted.by_socket ^= 1 << runner
            self._end_if_answered(posted)
        return [
            (posted.key, Reply(numbers, sizes, times, bytes(frames[1]), bytes(frames[2]), block, frames[3:]))
        ]

    def tick(self, now: float) -> Replies:
        """Return the parts that have waited long enough for the others of their request."""
        if now >= self._trim_at:
            self._trim_at = now + _TRIM_SECONDS
            self._arena.trim()
        for posted in self._posted:
            if now >= posted.patient_until:
                self._lose_patience(posted)
        self.due = min(
            (each.patient_until for each in self._posted if each.patient_until > now), default=math.inf
        )
        return self.receive()
