"""From a request's bytes to a batch's part of the reply."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from zmqvec.envs.batch import EnvFailures
from zmqvec.envs.copies import PLAIN_TYPES, own_copy
from zmqvec.envs.execute import Executor, Fields
from zmqvec.envs.output import Output
from zmqvec.envs.replies import Replies
from zmqvec.errors import ProtocolError
from zmqvec.protocol.compression import Compressor
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.extensions import FRAME_MIN_BYTES
from zmqvec.protocol.leaves import Column, take
from zmqvec.protocol.limits import too_large
from zmqvec.protocol.messages import Refusal
from zmqvec.protocol.records import (
    Format,
    Schema,
    extended,
    large_leaves,
    pack_format,
    record_bytes,
    schema_of,
    sort_leaves,
)
from zmqvec.protocol.reply import PART_TIMES, Part, Tail, block_layout, make
from zmqvec.protocol.request import LENGTH, OPS_WITH_ROWS, Header

_MOST_KEPT, _MOST_KEPT_BYTES = 32, 1 << 24
_FEW_INFOS = 4  # From this many on, NumPy's values are cheaper to send as columns.


@dataclass(slots=True)
class Share:
    """Some envs' share of a request, and then what they made of it.

    Attributes:
        rows: Of the request.
        leaves: By step and then env.
        block: The memory of the request's block.
        format: Of its records.
        tail: None while it has nothing but records.
    """

    header: Header
    rows: Sequence[int]
    envs: Sequence[int]
    leaves: list[Any]
    fields: Fields
    block: Any
    format: Format
    records: Any = b""
    tail: Tail | None = None
    seconds: float = 0.0

    def only(self, positions: list[int]) -> Share:
        """Return the share of the envs at these positions, before it has run."""
        leaves = [[take(step, positions) for step in leaf] for leaf in self.leaves]
        fields = self.fields | {name: take(self.fields[name], positions) for name in self.header.columns}
        rows, envs = ([each[at] for at in positions] for each in (self.rows, self.envs))
        return Share(self.header, rows, envs, leaves, fields, self.block, self.format)

    def odd(self) -> Tail:
        if self.tail is None:
            self.tail = Tail.empty(pack_format(self.format))
        return self.tail


class PartMaker:
    """Only `run` may be called from the envs' threads. It and `encode` raise nothing for bad input.

    Args:
        on_error: Gets the `op` and the `error` of each request that fails.
    """

    def __init__(
        self, executor: Executor, decoder: Decoder, replies: Replies, on_error: Callable[[str, Fields], None]
    ) -> None:
        self._executor, self._batch, self._decoder, self._replies = executor, executor.batch, decoder, replies
        self._on_error = on_error
        self.compressor: Compressor | None = None
        self._headers: dict[bytes, Header] = {}
        self._latest: tuple[bytes, Any] = (b"", None)  # Comparing a header is quicker than hashing it.
        self._formats: dict[object, Format] = {}
        self._outputs: dict[object, tuple[Output, Format, Any]] = {}
        self._plain_tails: dict[int, tuple[Format, list[Any]]] = {}  # By the format's `id`.
        self._wish: Schema | None = None  # Of the latest info that could have had one.

    def answer(self, message: memoryview, block: Any) -> Part:
        """Run all of the batch's share of a request in this thread."""
        try:
            share = self.read(message, block)
        except ProtocolError as error:
            return self.refusal(error)
        self.run(share, reuse=True)
        return self.encode(share)

    def refusal(self, error: ProtocolError) -> Part:
        """Return the part for a request that cannot be read. Only its owner knows its rows."""
        tail = Tail.empty(fields=self._replies.error(error))
        return Part([-1], b"", self._replies.encode_tail(tail, has_rows=True)[0], bytes(PART_TIMES.size))

    def read(self, message: memoryview, block: Any) -> Share:
        """Raises ProtocolError."""
        start, header = self._latest
        if not header or message[: len(start)].tobytes() != start:
            start = message[: LENGTH.size + int.from_bytes(message[: LENGTH.size], "little")].tobytes()
            if (header := self._headers.get(start)) is None:
                header = _keep(self._headers, start, self._read_header(start[LENGTH.size :]))
            self._latest = start, header
        shape = self._batch.rewards.shape
        if self._wish or (format := self._formats.get((header.packed_schemas, shape))) is None:
            format = Format(self._batch.rewards.expected, header.schemas)
            if self._wish and (schemas := extended(header.schemas, [self._wish])) != header.schemas:
                format = format._replace(schemas=schemas)
            else:
                self._wish, format = None, _keep(self._formats, (header.packed_schemas, shape), format)
        leaves, fields = header.read(message, self._decoder)
        return Share(header, header.rows, header.envs, leaves, fields, block, format)

    def _read_header(self, data: bytes) -> Header:
        batch = self._batch
        header = Header(data, batch.rules.first_env, batch.size)
        rows = header.total * header.steps * (header.op in OPS_WITH_ROWS)
        if header.large != large_leaves(batch.observations, rows):
            raise ProtocolError("a request's `large` does not fit the observation space")
        if header.op == "step" and header.num_leaves != len(batch.actions.leaves) * (not header.has_policy):
            raise ProtocolError(f"the actions do not have the parts of their space: {batch.actions.space}")
        if header.steps == 1 and not header.has_policy:
            return header
        if batch.rules.autoreset.refuses_done:
            raise ProtocolError("several steps need an autoreset mode that goes on after an episode ends")
        arrays = [leaf for leaf in batch.observations.leaves if leaf.dtype is not None]
        size = record_bytes(Format(batch.rewards.expected, header.schemas), arrays, digests=True)
        limit = self._replies.encoder.limits.max_message_bytes
        if (size := size * len(header.envs) * header.steps) > limit:
            raise ProtocolError(f"the reply would not fit: {too_large(size, limit)}")
        return header

    def run(self, share: Share, *, reuse: bool = False) -> None:
        """Execute a share. With `reuse`, its records last only until the next is run."""
        header, started = share.header, time.perf_counter()
        try:
            if header.op not in OPS_WITH_ROWS:
                leaves = [leaf[0] for leaf in share.leaves]
                self._add_fields(
                    share, self._executor.execute(header.op, share.envs, share.fields, leaves, None)
                )
            elif header.steps == 1 and reuse and not header.has_policy:
                where = (header.rows, header.total) if header.large else len(share.envs)
                key = where, id(share.format), id(share.block)
                out = kept[0] if (kept := self._outputs.get(key)) else self._output_in_place(share, key)
                leaves = share.leaves
                self._run_step(
                    share, 0, [leaves[0][0]] if len(leaves) == 1 else [leaf[0] for leaf in leaves], out
                )
                share.records = out.records.memory
            else:
                self._run_apart(share, reuse=reuse)
        except (Refusal, ProtocolError, EnvFailures) as error:
            share.records, share.tail = b"", None
            self._add_fields(share, self._replies.error(error))
        share.seconds = time.perf_counter() - started

    def _new_output(self, share: Share, large: dict[int, np.ndarray], key: object) -> Output:
        """Unless `key` is None, keep it under that."""
        space, digests = self._batch.observations, self._batch.rules.digests
        small, listed = sort_leaves(space, share.header.large)
        out = Output(space, len(share.envs), share.format, small, large, listed, digests=digests)
        own = [space.leaves[n].row_bytes for n in share.header.large if n not in large]
        if key and (out.records.size + sum(own)) * len(share.envs) * _MOST_KEPT <= _MOST_KEPT_BYTES:
            _keep(self._outputs, key, (out, share.format, share.block))  # Their ids must stay theirs.
        return out

    def _output_in_place(self, share: Share, key: object) -> Output:
        rows = slice(share.rows[0], share.rows[-1] + 1)
        return self._new_output(
            share, {n: column[rows, 0] for n, column in self._columns(share).items()}, key
        )

    def _columns(self, share: Share) -> dict[int, np.ndarray]:
        """Return the block's columns by their leaves' numbers, each by env and step."""
        header, leaves = share.header, self._batch.observations.leaves
        places, size = block_layout(
            (*[leaves[n].row_bytes * header.steps for n in header.large],), header.total
        )
        if size > len(share.block):
            raise ProtocolError("a request's block is too small for its observations")
        return {
            n: np.ndarray(
                (header.total, header.steps, *leaves[n].shape), leaves[n].dtype, share.block, at.start
            )
            for n, at in zip(header.large, places, strict=True)
        }

    def _run_apart(self, share: Share, *, reuse: bool) -> None:
        """Run each step in rows of our own, and copy them to where they belong."""
        columns, steps, rows = self._columns(share), share.header.steps, share.rows
        key = (len(rows), id(share.format), share.header.large) if reuse else None
        out = known[0] if (known := self._outputs.get(key)) else self._new_output(share, {}, key)
        records = np.frombuffer(out.records.memory, f"V{out.records.size}")
        kept, values = np.empty((len(rows), steps), records.dtype), []
        index = slice(rows.start, rows.stop) if type(rows) is range else rows

        def run_step(step: int, leaves: list[Column]) -> Output:
            self._run_step(share, step, leaves, out)
            if out.failures and steps > 1:
                raise EnvFailures(out.failures)
            kept[:, step] = records
            for number, column in columns.items():
                column[index, step] = out.obs[number]
            if out.listed:
                values.append(share.odd().values[:])
                share.odd().values.clear()
            return out

        if share.header.has_policy:
            room = self._replies.encoder.limits.max_message_bytes - kept.nbytes
            room -= sum(column[0].nbytes for column in columns.values()) * len(rows)
            _, acted, first_obs = self._executor.policies.roll(
                share.envs, share.fields, steps, room, run_step
            )
            listed = zip(*[column for column in first_obs if type(column) is list], strict=True)
            share.odd().rolled.extend([acted.tobytes(), [*chain.from_iterable(listed)]])
        else:
            for step in range(steps):
                run_step(step, [leaf[step] for leaf in share.leaves])
        share.records = kept.tobytes()
        if values:  # Each env's steps lie together, as its records do.
            by_env = np.fromiter((v for each in values for v in each), object).reshape(steps, len(rows), -1)
            share.odd().values.extend(by_env.swapaxes(0, 1).ravel().tolist())

    def _run_step(self, share: Share, step: int, leaves: list[Column], out: Output) -> None:
        out.clear()
        if fields := self._executor.execute(share.header.op, share.envs, share.fields, leaves, out):
            self._add_fields(share, fields)
        if out.odd_infos or out.listed or out.starts or out.failures or out.odd_rewards or out.odd_columns:
            self._add_odd(share, step, out)

    def _add_fields(self, share: Share, fields: Fields) -> None:
        tail = share.odd()
        tail.values.extend(fields.pop("results", ()))
        if fields.pop("called", False):
            tail = share.tail = tail._replace(called=True)
        tail.fields.update(fields)

    def _add_odd(self, share: Share, step: int, out: Output) -> None:
        """Put into the tail what one step's records have no field for."""
        tail, rows, steps, infos = share.odd(), share.rows, share.header.steps, out.odd_infos
        slots = rows if steps == 1 else [row * steps + step for row in rows]
        if len(out.listed) == 1:
            tail.values.extend(out.obs[out.listed[0]])
        elif out.listed:
            tail.values.extend(chain.from_iterable(zip(*map(out.obs.__getitem__, out.listed), strict=True)))
        if infos or out.odd_columns:
            first: Any = out.first_odd_info()
            self._wish = schema_of(first) or self._wish
            many = len(infos) >= _FEW_INFOS and type(rows) is range and first
            if out.odd_columns or (many and not PLAIN_TYPES.issuperset(map(type, first.values()))):
                columns = out.odd_info_columns()
                own = own_copy(columns) if out.odd_columns and steps > 1 else columns
                tail.info_columns.append([slots[0], len(rows), own])
            else:
                numbers = sorted(infos)
                tail.info_slots.extend(slots if len(infos) == len(rows) else map(slots.__getitem__, numbers))
                tail.infos.extend(map(infos.get, numbers))
        for number, start in out.starts:
            tail.start_slots.append(slots[number])
            tail.starts.append(start)
        if out.odd_rewards:
            tail.fields.setdefault("rewards", []).append(
                [step, out.shaped_rewards(self._batch.rewards.shape)]
            )
        if out.failures:
            tail.fields["error"] = self._replies.env_error(out.failures)

    def merge(self, shares: list[Share]) -> Share | None:
        """Return one share for those of all threads, which have run; or None if one must go by itself."""
        tails = [share.tail for share in shares if share.tail]
        if any(tail.fields for tail in tails):
            return None
        header, order = shares[0].header, np.argsort([row for share in shares for row in share.rows])
        whole = Share(header, header.rows, header.envs, [], {}, shares[0].block, shares[0].format)
        whole.seconds = max(share.seconds for share in shares)
        records = np.frombuffer(b"".join([share.records for share in shares]), np.uint8)
        whole.records = records.reshape(len(order), -1)[order].tobytes()
        if tails:
            tail = whole.tail = whole.odd()._replace(called=any(each.called for each in tails))
            values = np.fromiter((value for each in tails for value in each.values), object)
            tail.values.extend(values.reshape(len(order), -1)[order].ravel().tolist())
            infos = [pair for each in tails for pair in zip(each.info_slots, each.infos, strict=True)]
            for slot, info in sorted(infos, key=lambda pair: pair[0]):
                tail.info_slots.append(slot)
                tail.infos.append(info)
            for each in tails:
                tail.start_slots.extend(each.start_slots)
                tail.starts.extend(each.starts)
        return whole

    def encode(self, share: Share) -> Part:
        header, records, skipped = share.header, share.records, 0
        if self.compressor and header.large and records:
            skipped = self._compress(share, self.compressor)
        if share.tail is None and (plain := self._plain_tails.get(id(share.format))):
            frames = plain[1]
        else:
            keep, beside = share.tail is None, len(records)
            for number in header.large if records else ():
                beside += self._batch.observations.leaves[number].row_bytes * len(share.rows) * header.steps
            tail = share.odd()
            frames, sent = self._replies.encode_tail(tail, has_rows=header.op in OPS_WITH_ROWS, beside=beside)
            if "error" in sent.fields:
                self._on_error(header.op, sent.fields["error"])
            if sent is not tail:
                records, skipped = b"", 0
            elif keep:
                _keep(self._plain_tails, id(share.format), (share.format, frames))
        return make(
            Part, (share.rows, records, frames, PART_TIMES.pack(share.seconds, self._batch.slowest), skipped)
        )

    def _compress(self, share: Share, compressor: Compressor) -> int:
        """Move the columns that shrink from the block into the tail, and return a bit for each of those."""
        skipped, rows = 0, share.rows
        for at, column in enumerate(self._columns(share).values()):
            data = (
                column[slice(rows.start, rows.stop) if type(rows) is range else rows]
                .reshape(-1)
                .view(np.uint8)
            )
            if len(data) >= FRAME_MIN_BYTES and (block := compressor.compress(data)):
                share.odd().compressed.append(block)
                skipped |= 1 << at
        return skipped


def _keep(known: dict[Any, Any], key: object, value: Any) -> Any:
    if len(known) >= _MOST_KEPT:
        known.clear()
    known[key] = value
    return value
