"""The request `step_batches` (section 7.15): one message in, a step of many runners, and one message out.

The worker only moves bytes between messages and a table. It reads neither rows nor extras.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from zmqvec.errors import ProtocolError, ZmqVecError
from zmqvec.protocol import messages
from zmqvec.protocol.messages import VERSION, Draft, Refusal, pack
from zmqvec.protocol.step_batches import OVERHEAD_BYTES, read_batches, write_batches
from zmqvec.table.layout import ActionForm, Layout, read_layout
from zmqvec.table.spans import BatchSet, Partition, Span, members
from zmqvec.transport.poller import Poller
from zmqvec.transport.table_owner import NoTableError, Rows, TableOwner
from zmqvec.transport.unix_connection import UnixConnection
from zmqvec.worker.hosted_batch import Contact, HostedBatch
from zmqvec.worker.listener import Incoming, Listener, Route, Unsent

_MAX_KNOWN_BYTES = 1 << 20
_MAX_PATIENCE = 3600.0
_OVERDUE_POLL_SECONDS = 0.01

Fields = dict[str, Any]


@dataclass(slots=True, eq=False)
class _Request:
    """A `step_batches`, for as long as it is the latest of any of its batches."""

    id: int
    route: Route
    batches: BatchSet  # Those whose latest it is.
    running: BatchSet
    replies: list[tuple[BatchSet, list[Any]]]


class _Lineup:
    """A group's batches as the rows of its tables: numbered from 0, in the order of `place`.

    A batch that joins can change the others' numbers, so it brings a new lineup. Steps that are under way
    finish in the old one.
    """

    def __init__(self, batches: list[HostedBatch], make_owner: Callable[[_Lineup], TableOwner]) -> None:
        self.batches = batches
        self.numbers = {batch: number for number, batch in enumerate(batches)}  # Of those that have not left.
        self.named: dict[BatchSet, tuple[bytes, BatchSet]] = {}  # By numbers: the field `batches`, and bits.
        self.owner = make_owner(self)


class _Group:
    """The batches that one client opened with one `table`.

    Each has a bit for as long as it is here, and requests hold sets of those bits.
    """

    def __init__(self, poller: Poller, listener: Listener, first: HostedBatch, layout: Layout) -> None:
        self.key, self.contact = first.owner, Contact(first.route, first.contact.time)
        self.bits: dict[HostedBatch, BatchSet] = {}
        self.lineups: list[_Lineup] = []  # New steps go to the last.
        self._poller, self._first_layout = poller, layout
        self._listener, self._unsent, self._limit = listener, Unsent(), first.max_message_bytes
        self._sending = {"compression": first.compression, "room": self._limit - 2 * OVERHEAD_BYTES}
        self._connections: dict[HostedBatch, UnixConnection] = {}
        self._requests: list[_Request] = []
        self._pack = msgpack.Packer(buf_size=1024).pack

    def join(self, batch: HostedBatch, connection: UnixConnection) -> None:
        taken = sum(self.bits.values())
        self.bits[batch], self._connections[batch] = ~taken & (taken + 1), connection  # The lowest free bit.
        self.lineups.append(_Lineup(sorted(self.bits, key=lambda each: each.place), self._make_owner))
        self.close_old_lineups()

    def _make_owner(self, lineup: _Lineup) -> TableOwner:
        owner = TableOwner(
            self._poller,
            self.lineups[-1].owner.layout if self.lineups else self._first_layout,
            Partition([batch.size for batch in lineup.batches]),
            functools.partial(self._on_rows, lineup),
            functools.partial(self._on_reply, lineup),
            functools.partial(self._on_fault, lineup),
            sending=self._sending,
        )
        for batch, number in lineup.numbers.items():
            owner.join(number, self._connections[batch])
        return owner

    def close_old_lineups(self) -> None:
        for lineup in self.lineups[:-1]:
            if not lineup.owner.orders:
                self.lineups.remove(lineup)
                lineup.owner.close()

    def leave(self, batch: HostedBatch, error: Fields) -> None:
        for lineup in self.lineups:
            if batch in lineup.numbers:
                lineup.owner.collect(now_or_never=True)
                lineup.owner.leave(lineup.numbers.pop(batch))
        bit = self.bits[batch]
        for request in self._requests:
            if request.running & bit:
                self._answer(request, bit, [error_reply(request.id, batch.id, error)])
        self._supersede(bit)
        for request in self._requests:  # The next batch to have this bit must not get these replies.
            request.replies = [(own & ~bit, frames) for own, frames in request.replies]
        del self.bits[batch], self._connections[batch]

    def on_message(self, batch: HostedBatch, tag: int, message: Any) -> None:
        for lineup in self.lineups:
            if (number := lineup.numbers.get(batch)) is not None:
                lineup.owner.on_message(number, tag, message)

    def select(self, batches: list[HostedBatch]) -> tuple[Span, BatchSet]:
        """Return these batches' rows in the latest lineup, and their bits."""
        lineup = self.lineups[-1]
        span = lineup.owner.partition.span(sum(1 << lineup.numbers[batch] for batch in batches))
        return span, sum(self.bits[batch] for batch in batches)

    def close(self) -> None:
        for lineup in self.lineups:
            lineup.owner.close()

    def step(
        self,
        route: Route,
        request_id: int,
        chosen: tuple[Span, BatchSet],
        form: ActionForm,
        actions: list[Any],
        fields: Fields,
    ) -> float:
        """Start a step, or answer a copy of one. Return the time by which the relay must tick."""
        (span, batches), owner, now = chosen, self.lineups[-1].owner, time.monotonic()
        awaits, patience = fields.get("awaits"), fields.get("patience")
        if type(awaits) is not int or type(patience) is not float or not 0 <= patience <= _MAX_PATIENCE:
            awaits = messages.field(fields, "awaits", int, batches.bit_count())
            patience = min(messages.field(fields, "patience", float, math.inf), _MAX_PATIENCE)
            if not patience >= 0:
                raise ProtocolError(f"`patience` must not be negative, got {patience}")
        repeated = None
        for earlier in self._requests:
            if not earlier.batches & batches:
                continue
            if earlier.id > request_id:
                raise Refusal("bad_id", f"a batch has been in step {earlier.id}, so {request_id} is too low")
            if earlier.id == request_id:
                repeated = earlier
            elif earlier.running & batches:
                raise Refusal("busy", f"step {earlier.id} is still running; a batch takes one at a time")
        self.contact.route, self.contact.time = route, now
        if repeated:
            repeated.route = route
            for own, frames in repeated.replies:
                if own & batches:
                    self._send(route, frames)
            return math.inf
        owner.allow(form)  # A refusal must leave the stored replies as they are.
        self._supersede(batches)  # First, which frees the buffer of their stored reply.
        request = _Request(request_id, route, batches, batches, [])
        try:
            owner.start(request, span, form, actions, awaits, now + patience)
        except NoTableError as error:  # Stored, since a later copy of this request must not run.
            refusal = {"code": "no_table", "message": f"the worker {error}"}
            self._answer(request, batches, [error_reply(request_id, None, refusal)])
        self._requests.append(request)
        return now + patience

    def _supersede(self, batches: BatchSet) -> None:
        for request in self._requests[:]:
            if request.batches & batches:
                request.batches &= ~batches
                if request.batches:
                    request.replies = [each for each in request.replies if each[0] & request.batches]
                else:
                    self._requests.remove(request)

    def _on_rows(self, lineup: _Lineup, request: _Request, rows: Rows) -> None:
        span, layout = rows.span, rows.layout
        count = len(rows.seconds) // 8
        size = len(layout.packed) + len(span.ids) * layout.row_bytes + OVERHEAD_BYTES * (count + 1)
        for frames in rows.extras.values():
            size += sum(map(len, frames))
        if size > self._limit and count > 1:
            for half in rows.halves():
                self._on_rows(lineup, request, half)
            return
        if (named := lineup.named.get(span.batches)) is None:
            if len(lineup.named) * len(lineup.batches) * OVERHEAD_BYTES > _MAX_KNOWN_BYTES:
                lineup.named.clear()
            batches = [lineup.batches[number] for number in members(span.batches)]
            named = lineup.named[span.batches] = (
                write_batches((each.id, each.size) for each in batches),
                sum(self.bits[each] for each in batches),
            )
        names, bits = named
        reply = {
            "v": VERSION,
            "op": "step_batches",
            "id": request.id,
            "batches": names,
            "layout": layout.packed,
        }
        reply["rows"], reply["seconds"], reply["slowest"] = b"".join(rows.columns), rows.seconds, rows.slowest
        if rows.extras:
            before = span.batches  # A batch's position in the reply is the number of those before it.
            reply["extras"] = [
                [(before & (1 << number) - 1).bit_count(), *[memoryview(each) for each in frames]]
                for number, frames in rows.extras.items()
            ]
        frames = []
        for column in rows.large:
            frames.append(column.reshape(-1).view(np.uint8))
        if rows.compressed_bytes is not None and rows.compressed_bytes.tobytes().strip(b"\0"):
            reply["blocks"] = _join_blocks(frames, rows)
        self._answer(request, bits, [self._pack(reply), *frames])

    def _on_reply(self, lineup: _Lineup, request: _Request, number: int, frames: list[Any]) -> None:
        batch = lineup.batches[number]
        self._answer(request, self.bits[batch], Draft.of(frames).seal(batch.id, request.id))

    def _on_fault(self, lineup: _Lineup, request: _Request, number: int, error: ZmqVecError) -> None:
        batch = lineup.batches[number]
        fault = {"code": "runner_died", "message": f"the worker cannot read the runner's rows: {error}"}
        self._answer(request, self.bits[batch], [error_reply(request.id, batch.id, fault)])

    def _answer(self, request: _Request, batches: BatchSet, frames: list[Any]) -> None:
        request.running &= ~batches
        request.replies.append((batches, frames))
        self._send(request.route, frames)

    def _send(self, route: Route, frames: list[Any]) -> None:
        if admitted := self._unsent.admit(route, frames, len(self.bits)):
            self._listener.send(route, admitted)


def _join_blocks(frames: list[Any], rows: Rows) -> list[bytes | None]:
    """Cut each frame down to its batches' blocks, and return the field `blocks`."""
    assert rows.compressed_bytes is not None
    blocks: list[bytes | None] = []
    counts = rows.partition.sizes[rows.span.batch_index].tolist()
    for number, (leaf, claimed) in enumerate(
        zip(rows.layout.large, rows.compressed_bytes.tolist(), strict=True)
    ):
        full = [*map(leaf.row_bytes.__mul__, counts)]
        sizes = [size if 0 < size < whole else whole for size, whole in zip(claimed, full, strict=True)]
        if sizes == full:
            blocks.append(None)
            continue
        data, starts = frames[number].data, itertools.accumulate(full, initial=0)
        frames[number] = b"".join(
            [data[start : start + size] for size, start in zip(sizes, starts, strict=False)]
        )
        blocks.append(struct.pack(f"<{len(sizes)}I", *sizes))
    return blocks


def error_reply(request_id: int, batch_id: bytes | None, error: Fields) -> bytes:
    return pack({"v": VERSION, "op": "step_batches", "id": request_id, "batch": batch_id, "error": error})[0]


class Relay:
    """Keeps the batches that can step together in groups, and hands each `step_batches` to its group.

    Args:
        find: Returns the batch with an id, live or ended.
    """

    def __init__(
        self, poller: Poller, listener: Listener, find: Callable[[bytes], HostedBatch | None]
    ) -> None:
        self._poller, self._listener, self._find = poller, listener, find
        self._groups: dict[Hashable, _Group] = {}
        self._key_of: dict[HostedBatch, Hashable] = {}
        self._known: dict[bytes, tuple[_Group, tuple[Span, BatchSet]]] = {}  # By the field `batches`.
        self._known_bytes = 0
        self.due = math.inf  # When `tick` must be called.

    def join(self, batch: HostedBatch, connection: UnixConnection, layout: Layout) -> None:
        """Add a batch that has opened with a `table`. Others may have the same `place`."""
        sending = batch.compression, batch.max_message_bytes
        key = (batch.owner, batch.table, frozenset(layout.small), layout.digests, sending)
        if key not in self._groups:
            self._groups[key] = _Group(self._poller, self._listener, batch, layout)
        group, self._key_of[batch] = self._groups[key], key
        group.join(batch, connection)
        batch.share(group.contact)
        self._known.clear()

    def leave(self, batch: HostedBatch, error: Fields) -> None:
        """Take a batch out of its group, if it has one. `error` answers a step that it has not finished."""
        if (key := self._key_of.pop(batch, None)) is not None:
            self._groups[key].leave(batch, error)
            self._known.clear()
            if not self._groups[key].bits:
                self._groups.pop(key).close()

    def on_message(self, batch: HostedBatch, tag: int, message: Any) -> None:
        if (key := self._key_of.get(batch)) is not None:
            self._groups[key].on_message(batch, tag, message)

    def step(self, incoming: Incoming, request_id: int, fields: Fields) -> None:
        """Run a `step_batches`. Raises Refusal or ProtocolError, and then no batch has stepped."""
        names, layout, data = messages.binary_fields(fields, ("batches", "layout", "actions"))
        form, known = _action_form(layout), self._known.get(names)
        if known and known[0].key == incoming.key:
            group, chosen = known
            due = group.step(
                incoming.route, request_id, chosen, form, _split(data, layout, len(chosen[0].ids)), fields
            )
            self.due = min(self.due, due)
            return
        named = read_batches(names)
        actions = _split(data, layout, sum(size for _, size in named))
        errors = [self._obstacle(batch_id, size, incoming.key) for batch_id, size in named]
        found = (self._find(name) for (name, _), error in zip(named, errors, strict=True) if not error)
        usable = [each for each in found if each]
        keys, places = {self._key_of[each] for each in usable}, [each.place for each in usable]
        if len(keys) > 1 or places != sorted(set(places)):
            raise ProtocolError(
                "the batches must share a table and their spaces, and be in the order of `place`"
            )
        if keys:
            group = self._groups[keys.pop()]
            chosen = group.select(usable)
            if any(errors):
                rows = np.repeat([not error for error in errors], [size for _, size in named])
                actions = [column[rows] for column in actions]
            else:
                self._remember(names, group, chosen)
            self.due = min(self.due, group.step(incoming.route, request_id, chosen, form, actions, fields))
        for (batch_id, _), error in zip(named, errors, strict=True):
            if error:
                self._listener.send(incoming.route, [error_reply(request_id, batch_id, error)])

    def _obstacle(self, batch_id: bytes, size: int, key: bytes | None) -> Fields | None:
        batch = self._find(batch_id)
        if batch is None or batch.owner != key:
            return UNKNOWN_BATCH
        if batch not in self._key_of and batch.ending:
            return batch.ending
        if batch not in self._key_of or batch.size != size:
            return {
                "code": "bad_request",
                "message": f"it is not an open batch of {size} envs with a `table`",
            }
        return None

    def _remember(self, names: bytes, group: _Group, chosen: tuple[Span, BatchSet]) -> None:
        self._known_bytes += len(names) + chosen[0].ids.nbytes
        if self._known_bytes > _MAX_KNOWN_BYTES:
            self._known.clear()
            self._known_bytes = 0
        self._known[names] = group, chosen

    def tick(self, now: float) -> None:
        """Send the rows that have waited long enough for the other batches of their step."""
        self.due = math.inf
        for group in self._groups.values():
            for lineup in group.lineups:
                lineup.owner.tick(now)
                for order in lineup.owner.orders:
                    if order.counted or order.patient_until > now:  # No runner may ring when it has rows.
                        self.due = min(self.due, max(order.patient_until, now + _OVERDUE_POLL_SECONDS))
            group.close_old_lineups()

    def close(self) -> None:
        for group in self._groups.values():
            group.close()


UNKNOWN_BATCH = {
    "code": "unknown_batch",
    "message": "the worker does not have this batch; it may have been restarted",
}


@functools.lru_cache(maxsize=64)
def _action_form(packed: bytes) -> ActionForm:
    forms = read_layout(packed).actions
    if len(forms) != 1:
        raise ProtocolError("the `layout` of a request must have one form of `actions`")
    return forms[0]


def _split(data: bytes, layout: bytes, rows: int) -> list[np.ndarray]:
    """Return a column for each leaf of a request's actions."""
    places, size = _action_places(layout, rows)
    if size != len(data):
        raise ProtocolError(
            f"`actions` must have {size} bytes for {rows} rows of its layout, got {len(data)}"
        )
    return [np.ndarray(shape, dtype, data, start) for shape, dtype, start in places]


@functools.lru_cache(maxsize=64)
def _action_places(layout: bytes, rows: int) -> tuple[list[Any], int]:
    form = _action_form(layout)
    *starts, size = itertools.accumulate((rows * leaf.row_bytes for leaf in form), initial=0)
    return [((rows, *leaf.shape), leaf.dtype, start) for leaf, start in zip(form, starts, strict=True)], size
