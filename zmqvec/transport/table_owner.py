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

from zmqvec.errors import ProtocolError
from zmqvec.protocol.messages import field
from zmqvec.table.buffers import BUFFERS, Buffers, Loan
from zmqvec.table.layout import MAX_ACTION_FORMS, ActionForm, Layout, read_layout
from zmqvec.table.spans import BatchSet, Partition, Span, members
from zmqvec.table.table import NO_BUFFER, Table, only_rows
from zmqvec.transport.doorbell import HAS_DOORBELL, NEEDS_FENCE, Doorbell, memory_fence
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import CONTROL, RING, UnixConnection

# The last buffer is never lent. When a caller keeps all the others, steps go there and are copied out.
_LAST_RESORT = BUFFERS - 1


class _Shared:
    """A table, with its doorbell and buffers."""

    def __init__(self, layout: Layout, partition: Partition) -> None:
        self.partition, self.table = partition, Table(layout, partition.num_batches, partition.num_envs)
        try:
            self.doorbell = Doorbell() if HAS_DOORBELL else None
        except OSError:
            os.close(self.table.fd)
            raise
        self.buffers = Buffers(self.table.memory, self.table.buffer_places[:_LAST_RESORT], shared=True)
        self.told: BatchSet = 0  # The runners that have mapped it.


@dataclass(slots=True, eq=False)
class Step:
    """One order to some batches, until all have finished or left."""

    context: Any  # Whatever the caller of `start` knows it by.
    shared: _Shared
    span: Span
    waiting: BatchSet
    awaits: int  # How many must have finished before any is reported.
    patient_until: float  # After this time, each is reported as it finishes.
    counted: bool  # Only the last to finish rings.
    loan: Loan | None
    spare: Loan | None


@dataclass(slots=True)
class Rows:
    """What some batches made of a step. Only `large` and `spare` stay as they are after their next step."""

    span: Span
    partition: Partition
    layout: Layout
    columns: list[Any]  # See `Table.results`.
    seconds: bytes  # A float64 for each batch.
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
                compressed_bytes=None if compressed is None else compressed[:, batches],
                extras={batch: frames for batch, frames in self.extras.items() if span.batches >> batch & 1},
            )


class TableOwner:
    """Callbacks get the `context` of a step first, and may call any method.

    Args:
        on_rows: Gets the Rows of batches that have finished.
        on_reply: Gets a batch's number, and the frames of a whole reply that it gave in place of its rows.
        on_fault: Gets a batch's number, and the ProtocolError for what its runner wrote.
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
        on_fault: Callable[[Any, int, ProtocolError], None],
        *,
        spares: bool = False,
        sending: dict[str, Any] | None = None,
    ) -> None:
        self.partition, self.steps = partition, list[Step]()
        self.members: BatchSet = 0
        self._poller, self._layout, self._spares, self._sending = poller, layout, spares, sending or {}
        self._on_rows, self._on_reply, self._on_fault = on_rows, on_reply, on_fault
        self._connections: dict[int, UnixConnection] = {}
        self._current: _Shared | None = None
        self._tables: list[_Shared] = []
        self._now = 0.0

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

    def _stop_waiting(self, batch: int) -> Step | None:
        for step in self.steps:
            if step.waiting >> batch & 1:
                step.waiting &= ~(1 << batch)
                if not step.waiting:
                    self.steps.remove(step)
                return step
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
        """Order a step of whole, idle batches. Raises OSError or ProtocolError, and then has ordered nothing.

        Args:
            actions: A column for each leaf of `form`, with a row for each env of `span`.
            awaits: Report none until this many have finished, or until the time `patient_until`.
        """
        if form not in self._layout.actions:
            self.allow(form)
        batches, shared = span.batches, self._current
        if shared is None or batches & ~shared.told:
            shared = self._table_for(batches)
        table, doorbell, count = shared.table, shared.doorbell, batches.bit_count()
        number = self._layout.actions.index(form)
        for column, given in zip(table.actions[number], actions):  # noqa: B905
            column[span.index] = given
        loan = spare = None
        if table.layout.large:
            loan = shared.buffers.lend(batches)
            spare = shared.buffers.lend(batches) if self._spares else None
        # The countdown can serve one step at a time.
        counted = doorbell is not None and awaits >= count > 1 and not self.steps
        self.steps.append(Step(context, shared, span, batches, awaits, patient_until, counted, loan, spare))
        if doorbell and counted:
            doorbell.expect(count)
        if NEEDS_FENCE:
            memory_fence()
        table.order(
            span, number, loan.number if loan else _LAST_RESORT, spare.number if spare else NO_BUFFER, counted
        )
        if doorbell and batches == shared.told:
            doorbell.ring_runners()
        else:
            for batch in members(batches):
                self._connections[batch].ring()

    def lend(self, batch: int) -> tuple[int, Layout, list[np.ndarray]] | None:
        """Return a buffer for a batch's reply to a message: its number, layout and large columns."""
        if self._layout.sized_for(self.partition.num_envs).large:
            with contextlib.suppress(OSError):
                shared = self._table_for(1 << batch)
                if loan := shared.buffers.lend(1 << batch):
                    index = self.partition.span(1 << batch).index
                    return loan.number, shared.table.layout, shared.table.large(loan.root, index)
        return None

    def _table_for(self, batches: BatchSet) -> _Shared:
        if (shared := self._current) is None:
            self._close_unused()
            shared = self._current = _Shared(self._layout.sized_for(self.partition.num_envs), self.partition)
            self._tables.append(shared)
            if shared.doorbell:
                self._poller.add(shared.doorbell.finish, self.collect, edges=True)
        table = shared.table
        fields = {"op": "table", "layout": table.layout.packed, "size": [table.num_batches, table.num_envs]}
        fds = [table.fd, *(shared.doorbell.fds if shared.doorbell else ())]
        for batch in members(batches & ~shared.told):
            rows = {"batch": batch, "first": self.partition.starts[batch]}
            with contextlib.suppress(EOFError):  # Reading from it reports that.
                self._connections[batch].control(fields | rows | self._sending, fds)
            shared.told |= 1 << batch
        return shared

    def on_message(self, batch: int, tag: int, message: Any) -> None:
        """Take a runner's wish for columns, its ring, or its reply in place of rows."""
        if tag == CONTROL:
            with contextlib.suppress(ProtocolError):  # Its infos then stay extras.
                layout = self._layout.extended(read_layout(field(message, "layout", bytes)))
                if layout != self._layout:
                    self._layout, self._current = layout, None
            return
        if tag != RING and (step := self._stop_waiting(batch)):
            step.patient_until = -math.inf
            self._on_reply(step.context, batch, message)
        self.collect()

    def tick(self, now: float) -> None:
        """Report what has finished of the steps whose patience has run out. No runner may ring for those."""
        self._now = now
        self.collect()
        if len(self._tables) > (self._current is not None):
            self._close_unused()

    def collect(self, *, now_or_never: bool = False) -> None:
        """Report the batches that have finished, as far as their steps allow or with `now_or_never` all."""
        shared = None
        for step in self.steps[:]:
            if step.shared is not shared:
                shared = step.shared
                done, with_extras = shared.table.finished()
            if not (ready := done & step.waiting):
                continue
            if ready == step.waiting:
                self.steps.remove(step)
            elif not (ready.bit_count() >= step.awaits or self._now >= step.patient_until or now_or_never):
                continue
            step.waiting ^= ready
            step.awaits = 1
            self._report(
                step,
                step.span if ready == step.span.batches else shared.partition.span(ready),
                with_extras & ready,
            )

    def _report(self, step: Step, span: Span, with_extras: BatchSet) -> None:
        table, partition, extras = step.shared.table, step.shared.partition, {}
        if NEEDS_FENCE:
            memory_fence()
        try:
            for batch in members(with_extras) if with_extras else ():
                extras[batch] = table.read_extras(partition.envs_of(batch))
            rows = Rows(span, partition, table.layout, *table.results(span), extras)
        except ProtocolError as error:
            for batch in members(span.batches):
                self._on_fault(step.context, batch, error)
            return
        if step.loan:
            rows.large = table.large(step.loan.root, span.index)
        elif table.layout.large:
            buffer = np.frombuffer(table.memory, np.uint8)[table.buffer_places[_LAST_RESORT]]
            rows.large = [column.copy() for column in table.large(buffer, span.index)]
        if step.spare:
            rows.spare = table.large(step.spare.root, span.index)
        if rows.large and self._sending:
            rows.compressed_bytes = table.compressed_bytes[:, span.batch_index]
        self._on_rows(step.context, rows)

    def _close_unused(self) -> None:
        used = {self._current, *(step.shared for step in self.steps)}
        for shared in [each for each in self._tables if each not in used]:
            self._tables.remove(shared)
            shared.buffers.close()
            os.close(shared.table.fd)
            if shared.doorbell:
                self._poller.remove(shared.doorbell.finish)
                shared.doorbell.close()

    def close(self) -> None:
        self._current = None
        self.steps.clear()
        self._close_unused()
