"""The link to a worker that has `step_batches`: one request steps all its batches, and one reply answers."""

from __future__ import annotations

import functools
import itertools
import struct
import time
from typing import Any

import msgpack
import numpy as np

from zmqvec.client.batch_state import BatchState
from zmqvec.client.links.link import PATIENCE_SECONDS
from zmqvec.client.links.per_batch import PerBatchLink
from zmqvec.client.requests import Request
from zmqvec.errors import ProtocolError, RefusedError
from zmqvec.protocol.arrays import from_frame
from zmqvec.protocol.compression import RAW, decompress
from zmqvec.protocol.limits import too_large
from zmqvec.protocol.messages import VERSION, binary_fields, is_id, list_field
from zmqvec.protocol.step_batches import MAX_PLACES, read_batches, write_batches
from zmqvec.table.layout import ActionForm, Layout, read_layout
from zmqvec.table.reader import Reader
from zmqvec.table.spans import BatchSet, Span, members
from zmqvec.table.steps import Steps, read_slowest

_REMEMBERED = 1024
_REPLY_FIELDS = ("batches", "layout", "rows", "seconds")
_step_ids = itertools.count(1)  # They only have to rise.


class RemoteLink(PerBatchLink):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps: dict[int, Request] = {}  # Under way, by id.
        self._timeout, self._pack = 0.0, msgpack.Packer().pack
        # The field `batches`, by the batches that it names and the other way round.
        self._names: dict[BatchSet, bytes] = {}
        self._spans: dict[bytes, Span] = {}
        self._given_up: dict[bytes, int] = {}  # The numbers of batches that a step under way may still name.
        self._reader: tuple[bytes, Reader] | None = None  # For the latest field `layout`.

    def opened(self, batch: BatchState) -> None:
        if "step_batches" in batch.worker.features and batch.number < MAX_PLACES:
            self.with_table |= 1 << batch.number
            self._timeout = min(self._timeout or batch.timeouts.request, batch.timeouts.request)

    def start_step(self, request: Request) -> None:
        self._steps[step_id := next(_step_ids)] = request
        message = functools.partial(self._message, step_id, request)
        self._connection.send(step_id, message, request.sent_at, self._timeout)

    def _message(self, step_id: int, request: Request) -> list[Any]:
        """Return the request for those batches of a step that have not answered yet."""
        batches = request.waiting
        actions = request.actions_for(self._context.partition.span(batches))
        if (names := self._names.get(batches)) is None:
            named = (self._context.batches[number] for number in members(batches))
            names = write_batches((batch.id or b"", len(batch.env_ids)) for batch in named)
            if len(self._names) >= _REMEMBERED:
                self._names.clear()
            self._names[batches] = names
        fields = {"v": VERSION, "op": "step_batches", "id": step_id, "batches": names}
        fields["layout"], fields["actions"] = _packed(request.form), b"".join(actions)
        fields["awaits"], fields["patience"] = request.awaits, PATIENCE_SECONDS
        return [self._pack(fields)]

    def _on_reply(self, reply: dict[str, Any], frames: list[Any], problem: ProtocolError | None) -> None:
        if type(op := reply.get("op")) is not str or op != "step_batches":
            super()._on_reply(reply, frames, problem)
            return
        step_id, now = reply.get("id"), time.monotonic()
        if type(step_id) is not int or (request := self._steps.get(step_id)) is None:
            return  # A second copy of a reply, after a resend.
        try:
            if problem:
                raise problem
            if reply.get("batch") is not None or reply.get("error") is not None:
                self._on_whole_reply(request, reply, now)
            elif steps := self._read_steps(request, reply, frames[1:]):
                self._context.on_steps(request, steps)
        except (ProtocolError, RefusedError) as error:
            for number in members(request.waiting):
                self._context.batches[number].fail(type(error)(str(error)), now)
        if not request.waiting and step_id in self._steps:
            del self._steps[step_id]
            self._connection.settle(step_id, now)

    def _on_whole_reply(self, request: Request, reply: dict[str, Any], now: float) -> None:
        """Take a reply that has no rows: one batch's own, or an error for all."""
        named, error = reply.get("batch"), reply.get("error")
        if named is not None and not is_id(named):
            raise ProtocolError("`batch` must be 16 bytes of msgpack binary")
        for number in members(request.waiting):
            batch = self._context.batches[number]
            if named is None and type(error) is dict and str(error.get("code")) == "no_table":
                batch.resend_as_message(now)
            elif named in (None, batch.id):
                batch.on_reply_for_rows(reply, now)

    def _read_steps(self, request: Request, reply: dict[str, Any], frames: list[Any]) -> Steps | None:
        """Return those rows of a reply that the step still awaits."""
        context, (names, packed, rows, seconds) = self._context, binary_fields(reply, _REPLY_FIELDS)
        if self._reader is None or self._reader[0] != packed:
            self._reader = packed, context.reader(read_layout(packed))
        reader = self._reader[1]
        if (span := self._spans.get(names)) is None:
            span = self._span_of(names)
        if not span.batches & request.waiting:
            return None
        if len(seconds) != 8 * (count := span.batches.bit_count()):
            raise ProtocolError(f"`seconds` must hold {count} numbers of 8 bytes")
        columns = reader.split(rows, len(span.ids))
        large = self._large(reader.layout, span, reply, frames) if reader.large else ()
        extras = self._extras(span, reply, request) if "extras" in reply else ()
        if not span.batches & request.waiting:
            return None
        steps = reader.steps(span, columns, large, seconds, extras)
        steps.slowest = read_slowest(reply, count)
        if span.batches & ~request.waiting:  # A batch that we gave up has answered with the others.
            steps = steps.only(context.partition.span(span.batches & request.waiting))
        return steps

    def _span_of(self, names: bytes) -> Span:
        """Return the envs that a reply's `batches` names, which may include batches that we have given up."""
        named = read_batches(names)
        numbers = [self._number_of(batch_id, size) for batch_id, size in named]
        if numbers != sorted(set(numbers)):
            raise ProtocolError("a reply's batches must be in the order of its request")
        if len(self._spans) >= _REMEMBERED:
            self._spans.clear()
        span = self._spans[names] = self._context.partition.span(sum(1 << number for number in numbers))
        return span

    def _number_of(self, batch_id: bytes, size: int) -> int:
        number = self._batches[batch_id].number if batch_id in self._batches else self._given_up.get(batch_id)
        if number is None or size != self._context.partition.sizes[number]:
            raise ProtocolError("a reply names a batch that was not in its request")
        return number

    def _large(
        self, layout: Layout, span: Span, reply: dict[str, Any], frames: list[Any]
    ) -> list[np.ndarray]:
        blocks = list_field(
            reply, "blocks", len(layout.large), [bytes, type(None)], [None] * len(layout.large)
        )
        limit = self._context.spec.options.limits.max_message_bytes
        if (size := len(span) * sum(leaf.row_bytes for leaf in layout.large)) > limit:
            raise too_large(size, limit)
        if len(frames) != len(layout.large):
            raise ProtocolError(f"a reply needs a frame for each of {len(layout.large)} large leaves")
        columns = []
        for leaf, frame, sizes in zip(layout.large, frames, blocks, strict=True):
            assert leaf.dtype is not None
            if sizes is not None:
                full = (self._context.partition.sizes[span.batch_index] * leaf.row_bytes).tolist()
                if len(sizes) != 4 * len(full):
                    raise ProtocolError(f"each of `blocks` must hold {len(full)} numbers of 4 bytes")
                frame = decompress(frame, struct.unpack(f"<{len(full)}I", sizes), full, plain=True)
            columns.append(
                from_frame(frame, RAW, leaf.dtype, (len(span), *leaf.shape), len(span) * leaf.row_bytes)
            )
        return columns

    def _extras(self, span: Span, reply: dict[str, Any], request: Request) -> list[Any]:
        """Decode a reply's extras, and fail each batch whose own cannot be read."""
        numbers, extras = dict(enumerate(members(span.batches))), []
        for each in list_field(reply, "extras", None, [list], []):
            position, *frames = each or [None]
            if type(position) is not int or position not in numbers or {*map(type, frames)} != {bytes}:
                raise ProtocolError("each of `extras` must be the position of a batch, once, and its frames")
            number = numbers.pop(position)
            try:
                extras.append(self._context.extras(number, frames))
            except ProtocolError as error:
                if request.waiting >> number & 1:
                    self._context.batches[number].fail(error, time.monotonic())
                extras.append((self._context.batches[number].span, None))
        return extras

    def renumber(self, numbers: dict[int, int]) -> None:
        super().renumber(numbers)
        for remembered in (self._names, self._spans, self._given_up):
            remembered.clear()

    def _waiting(self) -> list[BatchState]:
        stepping = [number for request in self._steps.values() for number in members(request.waiting)]
        return [*super()._waiting(), *(self._context.batches[number] for number in stepping)]

    def abandon(self, batch: BatchState, *, force: bool) -> None:
        self.with_table &= ~(1 << batch.number)
        self._names.clear()
        for step_id, request in [*self._steps.items()]:
            if not request.waiting:
                del self._steps[step_id]
                self._connection.settle(step_id)
        if not self._steps:
            self._given_up.clear()
        elif batch.id:
            self._given_up[batch.id] = batch.number
        super().abandon(batch, force=force)


@functools.lru_cache(maxsize=64)
def _packed(form: ActionForm) -> bytes:
    return Layout(actions=(form,)).packed
