"""Stepping many runners through one table: a direct client's own batches, or on a worker one client's.

A runner that was given up may still write its rows. So when a batch leaves, or the layout grows, the next
step gets a new table, and the steps under way finish in the old one. A runner learns of a table with its
first order there.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError, ZmqVecError
from zmqvec.protocol.messages import field
from zmqvec.table.buffers import BUFFERS, Buffers, Loan
from zmqvec.table.layout import MAX_ACTION_FORMS, ActionForm, Layout, read_layout
from zmqvec.table.spans import BatchSet, Partition, Span, last, members
from zmqvec.table.table import NO_BUFFER, Table, only_rows
from zmqvec.transport.doorbell import HAS_DOORBELL, NEEDS_FENCE, Doorbell, memory_fence
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import explain, explained
from zmqvec.transport.unix_connection import CONTROL, RING, UnixConnection

# The last buffer is never lent. When a caller keeps all the others, steps go there and are copied out.
_LAST_RESORT = BUFFERS - 1


class NoTableError(Exception):
    """There is no memory or no descriptor for a table just now."""


class _LiveTable:
    """A table, with its doorbell and buffers."""

    def __init__(self, layout: Layout, partition: Partition) -> None:
        self.partition = partition
        self.table = Table(layout, partition.num_batches, partition.num_envs)
        try:
            self.doorbell = Doorbell() if HAS_DOORBELL else None
        except OSError:
            os.close(self.table.fd)
            raise
        self.buffers = Buffers(self.table.memory, self.table.buffer_places[:_LAST_RESORT], shared=True)
        self.told: BatchSet = 0  # The runners that have mapped it.


@dataclass(slots=True, eq=False)
class Order:
    """One order to some batches, until all have finished or left."""

    context: Any  # Whatever the caller of `start` knows it by.
    live: _LiveTable
    span: Span
    waiting: BatchSet
    awaits: int  # How many must have finished before any is reported.
    patient_until: float  # After this time, each is reported as it finishes.
    counted: bool  # Only the last to finish rings.
    loan: Loan | None
    spare: Loan | None


@dataclass(slots=True)
class Rows:
    """What some batches made of a step. Only `large` and `spare` stay as they are after their next one."""

    span: Span
    partition: Partition
    layout: Layout
    columns: list[Any]  # See `Table.results`.
    seconds: bytes  # A float64 for each batch.
    slowest: bytes  # Eight bytes for each batch: its slowest env, and that one's share of the time.
    extras: dict[int, list[Any]]  # By batch, the frames of a message.
    large: Sequence[np.ndarray] = ()
    spare: Sequence[np.ndarray] = ()  # A second copy of `large`, if one was asked for and there was room.
    compressed_bytes: np.ndarray | None = None  # For each large leaf and batch; 0 for rows that are plain.

    def halves(self) -> Iterator[Rows]:
        """Yield the first half of the batches, and then the rest."""
        numbers = [*members(self.span.batches)]
        for batches in (slice(len(numbers) // 2), slice(len(numbers) // 2, None)):
            span = self.partition.span(sum(1 << number for number in numbers[batches]))
            rows, compressed = self.span.locate(span), self.compressed_bytes
            yield replace(
                self,
                span=span,
                columns=only_rows(self.layout, self.columns, rows),
                large=[column[rows] for column in self.large],
                spare=[column[rows] for column in self.spare],
                seconds=np.frombuffer(self.seconds)[batches].tobytes(),
                slowest=np.frombuffer(self.slowest, np.uint64)[batches].tobytes(),
                compressed_bytes=None if compressed is None else compressed[:, batches],
                extras={batch: frames for batch, frames in self.extras.items() if span.batches >> batch & 1},
            )


class TableOwner:
    """Callbacks get the `context` of a step first, and may call any method.

    Args:
        on_rows: Gets the Rows of batches that have finished.
        on_reply: Gets a batch's number, and the frames of a whole reply that it gave in place of its rows.
        on_fault: Gets a batch's number, and why its rows cannot be read: what its runner wrote, or no memory.
        spares: Have the runners write a second copy of large leaves, for the journal.
        sending: For rows that go on over ZeroMQ: the `compression` to use and the `room` in a message.
    """

    def __init__(
        self,
        poller: Poller,
        layout: Layout,
        partition: Partition,
        on_rows: Callable[[Any, Rows], None],
        on_reply: Callable[[Any, int, list[Any]], None],
        on_fault: Callable[[Any, int, ZmqVecError], None],
        *,
        spares: bool = False,
        sending: dict[str, Any] | None = None,
    ) -> None:
        self.partition, self.orders = partition, list[Order]()
        self.members: BatchSet = 0
        self._poller, self._layout, self._spares, self._sending = poller, layout, spares, sending or {}
        self._on_rows, self._on_reply, self._on_fault = on_rows, on_reply, on_fault
        self._connections: dict[int, UnixConnection] = {}
        self._current: _LiveTable | None = None
        self._tables: list[_LiveTable] = []
        self._now = 0.0

    @property
    def layout(self) -> Layout:
        """That of the next table, with the columns that actions and infos have asked for so far."""
        return self._layout

    def join(self, batch: int, connection: UnixConnection, partition: Partition | None = None) -> None:
        """Add a batch, whose connection the caller reads. `partition` is needed if that has changed."""
        self._connections[batch] = connection
        self.members |= 1 << batch
        if partition:
            self.partition, self._current = partition, None

    def leave(self, batch: int) -> None:
        """Give up a batch, and report nothing more of it."""
        del self._connections[batch]
        self.members &= ~(1 << batch)
        self._current = None
        self._stop_waiting(batch)

    def _stop_waiting(self, batch: int) -> Order | None:
        for order in self.orders:
            if order.waiting >> batch & 1:
                order.waiting &= ~(1 << batch)
                if not order.waiting:
                    self.orders.remove(order)
                return order
        return None

    def allow(self, form: ActionForm) -> None:
        """Give actions of this form columns in the next table. Raises ProtocolError if there are too many."""
        if form not in self._layout.actions:
            if len(self._layout.actions) == MAX_ACTION_FORMS:
                raise ProtocolError(f"a table takes actions in at most {MAX_ACTION_FORMS} forms")
            self._layout, self._current = replace(self._layout, actions=(*self._layout.actions, form)), None

    def start(
        self,
        context: Any,
        span: Span,
        form: ActionForm,
        actions: Sequence[np.ndarray],
        awaits: int,
        patient_until: float,
    ) -> None:
        """Order a step of whole, idle batches. With NoTableError or ProtocolError, nothing was ordered.

        Args:
            actions: A column for each leaf of `form`, with a row for each env of `span`.
            awaits: Report none until this many have finished, or until the time `patient_until`.
        """
        if form not in self._layout.actions:
            self.allow(form)
        batches, live = span.batches, self._current
        if live is None or batches & ~live.told:
            live = self._table_for(batches)
        table, doorbell, count = live.table, live.doorbell, batches.bit_count()
        number = self._layout.actions.index(form)
        for column, given in zip(table.actions[number], actions):  # noqa: B905
            column[span.index] = given
        loan = spare = None
        if table.layout.large:
            loan = live.buffers.lend(batches)
            spare = live.buffers.lend(batches) if self._spares else None
        # The countdown can serve one step at a time.
        counted = doorbell is not None and awaits >= count > 1 and not self.orders
        self.orders.append(Order(context, live, span, batches, awaits, patient_until, counted, loan, spare))
        if doorbell and counted:
            doorbell.expect(count)
        if NEEDS_FENCE:
            memory_fence()
        table.order(
            span, number, loan.number if loan else _LAST_RESORT, spare.number if spare else NO_BUFFER, counted
        )
        if doorbell and batches == live.told:
            doorbell.ring_runners()
        else:
            for batch in members(batches):
                self._connections[batch].ring()

    def lend(self, batch: int) -> tuple[int, Layout, list[np.ndarray]] | None:
        """Return a buffer for a batch's reply to a message: its number, layout and large columns."""
        if self._layout.sized_for(self.partition.num_envs).large:
            with contextlib.suppress(NoTableError):
                live = self._table_for(1 << batch)
                if loan := live.buffers.lend(1 << batch):
                    index = self.partition.span(1 << batch).index
                    return loan.number, live.table.layout, live.table.large(loan.root, index)
        return None

    @explained(NoTableError, "cannot make a table")
    def _table_for(self, batches: BatchSet) -> _LiveTable:
        if (live := self._current) is None:
            self._close_unused()
            live = self._current = _LiveTable(self._layout.sized_for(self.partition.num_envs), self.partition)
            self._tables.append(live)
            if live.doorbell:
                self._poller.add(live.doorbell.finish, self.collect, edges=True)
        table = live.table
        fields = {"op": "table", "layout": table.layout.packed, "size": [table.num_batches, table.num_envs]}
        fds = [table.fd, *(live.doorbell.fds if live.doorbell else ())]
        for batch in members(batches & ~live.told):
            rows = {"batch": batch, "first": self.partition.starts[batch]}
            with contextlib.suppress(EOFError):  # Reading from it reports that.
                self._connections[batch].control(fields | rows | self._sending, fds)
            live.told |= 1 << batch
        return live

    def on_message(self, batch: int, tag: int, message: Any) -> None:
        """Take a runner's wish for columns, its ring, or its reply in place of rows."""
        if tag == CONTROL:
            with contextlib.suppress(ProtocolError):  # Its infos then stay extras.
                layout = self._layout.extended(read_layout(field(message, "layout", bytes)))
                if layout != self._layout:
                    self._layout, self._current = layout, None
            return
        if tag != RING and (order := self._stop_waiting(batch)):
            order.patient_until = -math.inf
            self._on_reply(order.context, batch, message)
        self.collect()

    def tick(self, now: float) -> None:
        """Report what has finished of the steps whose patience has run out. No runner may ring for those."""
        self._now = now
        self.collect()
        if len(self._tables) > (self._current is not None):
            self._close_unused()

    def collect(self, *, now_or_never: bool = False) -> None:
        """Report the batches that have finished, as far as their steps allow or with `now_or_never` all."""
        live = None
        for order in self.orders[:]:
            if order.live is not live:
                live = order.live
                done, with_extras = live.table.finished()
            if not (ready := done & order.waiting):
                continue
            if ready == order.waiting:
                self.orders.remove(order)
            elif not (ready.bit_count() >= order.awaits or self._now >= order.patient_until or now_or_never):
                continue
            order.waiting ^= ready
            order.awaits = 1
            span = order.span if ready == order.span.batches else live.partition.span(ready)
            try:
                self._report(order, span, with_extras & ready)
            except MemoryError as error:
                for batch in members(ready):
                    self._on_fault(order.context, batch, ZmqVecError(explain(error)))

    def _report(self, order: Order, span: Span, with_extras: BatchSet) -> None:
        table, partition, extras = order.live.table, order.live.partition, {}
        if NEEDS_FENCE:
            memory_fence()
        try:
            for batch in members(with_extras) if with_extras else ():
                extras[batch] = table.read_extras(partition.envs_of(batch))
            rows = Rows(span, partition, table.layout, *table.results(span), extras)
        except ProtocolError as error:
            if span.batches.bit_count() == 1:
                self._on_fault(order.context, last(span.batches), error)
                return
            for batch in members(span.batches):  # One by one, so that only the culprit fails.
                self._report(order, partition.span(1 << batch), with_extras & 1 << batch)
            return
        if order.loan:
            rows.large = table.large(order.loan.root, span.index)
        elif table.layout.large:
            buffer = np.frombuffer(table.memory, np.uint8)[table.buffer_places[_LAST_RESORT]]
            rows.large = [column.copy() for column in table.large(buffer, span.index)]
        if order.spare:
            rows.spare = table.large(order.spare.root, span.index)
        if rows.large and self._sending:
            rows.compressed_bytes = table.compressed_bytes[:, span.batch_index]
        self._on_rows(order.context, rows)

    def _close_unused(self) -> None:
        used = {self._current, *(order.live for order in self.orders)}
        for live in [each for each in self._tables if each not in used]:
            self._tables.remove(live)
            live.buffers.close()
            os.close(live.table.fd)
            if live.doorbell:
                self._poller.remove(live.doorbell.finish)
                live.doorbell.close()

    def close(self) -> None:
        self._current = None
        self.orders.clear()
        self._close_unused()
