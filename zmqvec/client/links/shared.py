"""The "direct" path: one table in shared memory for all batches on this host, and a socket to each runner."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from zmqvec.client.batch_state import BatchState
from zmqvec.client.links.link import PATIENCE_SECONDS, Link, LinkContext
from zmqvec.client.requests import Request
from zmqvec.errors import ProtocolError, RefusedError, ZmqVecError
from zmqvec.protocol.messages import is_id
from zmqvec.table.layout import Layout, find_leaves, table_leaves
from zmqvec.protocol.leaves import Column
from zmqvec.table.reader import Reader
from zmqvec.table.spans import last, members
from zmqvec.transport.shortage import explain
from zmqvec.transport.table_owner import NoTableError, Rows, TableOwner
from zmqvec.transport.unix_connection import LINK_VERSION, PLAIN, UnixConnection, dial

_LAST_READS = 256  # Enough to empty a socket's buffer.


class SharedLink(Link):
    """Made once the spaces are known.

    Args:
        on_attach: Gets a batch, and whether its runner has taken the connection.
        on_severed: Gets a batch whose runner has hung up. Only its worker can say why.
    """

    path = "direct"

    def __init__(
        self,
        context: LinkContext,
        on_attach: Callable[[BatchState, bool], None],
        on_severed: Callable[[BatchState], None],
    ) -> None:
        self._context, self._on_attach, self._on_severed = context, on_attach, on_severed
        spec = context.spec
        leaves = tuple(table_leaves(spec.observations).values())
        layout = Layout(leaves, reward_shape=spec.reward_shape, digests=spec.options.replays)
        self._owner = TableOwner(
            context.poller,
            layout,
            context.partition,
            self._on_rows,
            lambda _, number, frames: self._deliver(context.batches[number], frames, for_rows=True),
            lambda _, number, error: context.batches[number].fail(error, time.monotonic()),
            spares=spec.options.recovers,
        )
        self._connections: dict[BatchState, UnixConnection] = {}
        self._placed: dict[BatchState, dict[int, Column]] = {}  # Where a message's large leaves will be.
        self._reader: Reader | None = None

    def start_step(self, request: Request) -> None:
        now, awaits = request.sent_at, request.awaits
        try:
            self._owner.start(
                request, request.span, request.form, request.turns[0], awaits, now + PATIENCE_SECONDS
            )
        except NoTableError:
            for number in members(request.waiting):
                self._context.batches[number].resend_as_message(now)

    def _on_rows(self, request: Request, rows: Rows) -> None:
        context, reader = self._context, self._reader
        try:
            if reader is None or reader.layout is not rows.layout:
                self._reader = reader = context.reader(rows.layout)
            extras = [context.extras(*each) for each in rows.extras.items()] if rows.extras else ()
            steps = reader.steps(rows.span, rows.columns, rows.large, rows.seconds, extras)
        except (ProtocolError, RefusedError) as error:
            self._blame(request, rows, error)
            return
        steps.slowest = rows.slowest
        if rows.spare:
            steps.spare_obs = dict(zip(reader.large, rows.spare, strict=True))
        context.on_steps(request, steps)

    def _blame(self, request: Request, rows: Rows, error: Exception) -> None:
        """Fail only the batches whose own rows cannot be read."""
        if rows.span.batches.bit_count() == 1:
            self._context.batches[last(rows.span.batches)].fail(error, time.monotonic())
            return
        for half in rows.halves():
            self._on_rows(request, half)

    def send(self, batch: BatchState, frames: list[Any], request: Request, now: float) -> None:
        tag = PLAIN
        if request.op in ("step", "reset") and (lent := self._owner.lend(batch.number)):
            tag, layout, columns = lent
            numbers = find_leaves(self._context.spec.observations, layout.large)
            self._placed[batch] = {
                n: each[: len(request.span)] for n, each in zip(numbers, columns, strict=True)
            }
        with contextlib.suppress(EOFError):  # Reading from it reports that.
            self._connections[batch].send(frames, tag)

    def attach(self, batch: BatchState, offer: Any) -> bool:
        """Present the token that the reply to `open` offered, and tell whether `on_attach` will follow."""
        if type(offer) is not dict or not is_id(offer.get("token")) or type(offer.get("link")) is not int:
            return False
        if offer["link"] != LINK_VERSION or not (sock := dial(offer.get("socket"))):
            return False
        connection = UnixConnection(sock, self._context.spec.options.limits.max_message_bytes)
        self._connections[batch] = connection
        connection.watch(self._context.poller, partial(self._read, batch, connection))
        with contextlib.suppress(EOFError):  # Reading from it reports that.
            connection.control({"token": offer["token"]})
        return True

    def _read(self, batch: BatchState, connection: UnixConnection) -> None:
        attached = self.with_table >> batch.number & 1
        try:
            messages = [] if connection.closed else connection.receive()
        except MemoryError as error:  # The rest of the reply is still on its way, so the connection is lost.
            batch.fail(ZmqVecError(f"in this process, {explain(error)}"), time.monotonic())
            return
        except EOFError:
            self._owner.collect(now_or_never=True)  # It may have finished its step first.
            if not connection.closed:
                self.abandon(batch, force=True)
                if attached:
                    self._on_severed(batch)
                else:
                    self._on_attach(batch, False)
            return
        if messages and not attached:
            self._owner.join(batch.number, connection)
            self.with_table = self._owner.members
            self._on_attach(batch, True)
            return
        for tag, message in messages:
            if connection.closed:
                break
            if tag == PLAIN:
                self._deliver(batch, message, for_rows=False)
            else:
                self._owner.on_message(batch.number, tag, message)

    def _deliver(self, batch: BatchState, frames: list[Any], *, for_rows: bool) -> None:
        now = time.monotonic()
        try:
            reply = self._context.spec.decoder.decode(frames)
        except ProtocolError as error:
            batch.fail(error, now)
            return
        if for_rows:
            batch.on_reply_for_rows(reply, now)
        else:
            batch.on_reply(reply, now, self._placed.pop(batch, None))

    def catch_up(self, batch: BatchState) -> None:
        """Take all that a runner has done, so that word from its worker does not overtake that."""
        if connection := self._connections.get(batch):
            for _ in range(_LAST_READS):
                self._read(batch, connection)
            self._owner.collect(now_or_never=True)

    def abandon(self, batch: BatchState, *, force: bool) -> None:
        if self.with_table >> batch.number & 1:
            self._owner.leave(batch.number)
            self.with_table = self._owner.members
        self._placed.pop(batch, None)
        if connection := self._connections.pop(batch, None):
            connection.close()

    def renumber(self, numbers: dict[int, int]) -> None:
        for number in members(self.with_table):
            self._owner.leave(number)
        super().renumber(numbers)
        for number in members(self.with_table):
            self._owner.join(number, self._connections[self._context.batches[number]])

    def tick(self, now: float) -> None:
        self._owner.tick(now)

    def close(self) -> None:
        self._owner.close()
