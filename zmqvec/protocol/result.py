"""What some envs made of a request, and reading that from a reply. No number from a runner is trusted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol import infos as info_forms
from zmqvec.protocol.compression import decompress
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.infos import InfoParts
from zmqvec.protocol.leaves import Column, FlatSpace, take
from zmqvec.protocol.limits import too_large
from zmqvec.protocol.records import (
    Records,
    Schema,
    extended,
    large_leaves,
    pack_schemas,
    read_format,
    record_bytes,
    sort_leaves,
)
from zmqvec.protocol.reply import SIZES, Reply, Tail
from zmqvec.protocol.request import OPS_WITH_ROWS, Request, Selection
from zmqvec.protocol.steps import LazyList, Steps, shaped_rewards

_TAIL_TYPES = (bytes, *[list] * 8, bool, dict)
_MOST_KEPT, _MOST_KEPT_BYTES = 64, 1 << 18
_flatten = itertools.chain.from_iterable
_copy = np.ndarray.copy


@dataclass(slots=True)
class Result:
    """A row for each of `env_ids`, in memory that nothing else will write. A reset has no reward or flag.

    Attributes:
        steps: All that a rollout or a request for several steps gave. The rows are then of the last.
        digests: Of each env's episode so far.
        starts: As in `Steps`.
        values: For a request that has no observations, what each env gave.
        fields: Whatever else the reply of one batch had, such as an `error`.
        sizes, times: As in `Reply`.
    """

    env_ids: Selection
    obs: list[Column]
    rewards: Any
    terminations: Any
    truncations: Any
    infos: InfoParts
    digests: np.ndarray | None = None
    sizes: bytes = b""
    times: bytes = b""
    starts: Sequence[tuple[int, int, Any]] = ()
    steps: Steps | None = None
    values: Sequence[Any] = ()
    fields: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def blank(cls, env_ids: Selection, obs: list[Column]) -> Result:
        rows = env_ids.count
        return cls(env_ids, obs, np.zeros(rows), np.zeros(rows, bool), np.zeros(rows, bool), [])

    @classmethod
    def without_rows(cls, env_ids: Selection, fields: dict[str, Any], values: Sequence[Any] = ()) -> Result:
        return cls(env_ids, [], None, None, None, [], values=values, fields=fields)

    @classmethod
    def of_steps(cls, env_ids: Selection, steps: Steps, digests: np.ndarray | None = None) -> Result:
        obs = [column[-1].copy() for column in steps.obs]  # A view would keep all steps alive.
        last = steps.rewards[-1], steps.terminations[-1], steps.truncations[-1]
        return cls(env_ids, obs, *last, [], digests, steps=steps)

    def all_steps(self) -> Steps:
        return self.steps or Steps.stacked([self])

    def only(self, env_ids: Selection) -> Result:
        """Return the results of some of these envs."""
        rows = np.arange(self.env_ids.count)[self.env_ids.locate(env_ids)]
        own = replace(self, env_ids=env_ids, sizes=b"", values=self.values and take([*self.values], rows))
        if self.rewards is not None:

            def pick(parts: InfoParts) -> InfoParts:
                infos = info_forms.parts_to_list(parts, self.env_ids.count)
                return [(info_forms.to_columns([infos[row] for row in rows]), range(len(rows)))]

            new_rows = {row: new for new, row in enumerate(rows.tolist())}
            own.obs = [take(column, rows) for column in self.obs]
            own.rewards = self.rewards[rows]
            own.terminations, own.truncations = self.terminations[rows], self.truncations[rows]
            own.infos = pick(self.infos)
            own.digests = None if self.digests is None else self.digests[rows]
            own.starts = [(0, new_rows[row], start) for _, row, start in self.starts if row in new_rows]
            own.steps = self.steps and self.steps.only(rows, pick)
        return own


class UnlikePartsError(ProtocolError):
    """A reply's parts cannot be read together. Those with equal `labels` can."""

    def __init__(self, labels: Sequence[Any]) -> None:
        super().__init__("a reply's parts differ")
        self.labels = labels


class ResultReader:
    """Reads all parts of a reply at once, at a cost for each odd value and none for each part.

    Attributes:
        schemas: All that runners have used, packed. Requests pass them on, so that the runners agree.
        row_bytes, tail_bytes: The most that a step's records, and its tail, have had for each row.
    """

    def __init__(self, space: FlatSpace, decoder: Decoder, *, digests: bool) -> None:
        self._space, self._decoder, self._digests = space, decoder, digests
        self._schemas: tuple[Schema, ...] = ()
        self.schemas, self.row_bytes, self.tail_bytes = pack_schemas(()), 0, 0
        self._blocks: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        # Copying under views that exist is faster than making views. A tail without values repeats byte for
        # byte, so by those bytes and the rows, a reply's records are found without any parsing.
        self._records: dict[object, tuple[Records, list[np.ndarray], list[int], list[int]]] = {}

    def block(self, request: Request) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the leaves that go into the block of a request's reply, and each one's bytes for an env."""
        rows = request.env_ids.count * request.steps if request.op in OPS_WITH_ROWS else 0
        if (found := self._blocks.get(rows)) is None:
            if len(self._blocks) >= _MOST_KEPT * _MOST_KEPT:
                self._blocks.clear()
            large = large_leaves(self._space, rows)
            found = self._blocks[rows] = large, tuple(self._space.leaves[n].row_bytes for n in large)
        return found if request.steps == 1 else (found[0], tuple(n * request.steps for n in found[1]))

    def read(self, request: Request, large: tuple[int, ...], env_ids: Selection, reply: Reply) -> Result:
        """Return what a reply says of `env_ids`, which are its rows. Raises ProtocolError or RefusedError."""
        _, sizes, times, data, tails, _, _ = reply
        known = (
            self._records.get((tails, env_ids.count, large))
            if request.steps == 1 and not request.policy
            else None
        )
        if known is None or len(data) != len(known[0].memory) or request.op not in OPS_WITH_ROWS:
            return self._parse(request, large, env_ids, reply)
        records, columns, order, _ = known
        records.memory[:] = data
        own = [*map(_copy, columns)]
        if large:
            own += self._large(large, (env_ids.count,), reply, ())
        infos = records.read_infos(slice(None)) if records.infos else []
        obs, digests = [*map(own.__getitem__, order)], own[3] if self._digests else None
        return Result(env_ids, obs, own[0], own[1], own[2], infos, digests, sizes, times)

    def _tails(self, reply: Reply) -> Tail:
        """Return the tails of all parts, with a tuple for each field."""
        head = b"\x81\xa0\xdd" + reply.parts.to_bytes(4, "big")
        tails = self._decoder.decode([head + reply.tails, *reply.frames])[""]
        if {*map(type, tails)} != {list} or {*map(len, tails)} != {len(_TAIL_TYPES)}:
            raise ProtocolError(f"a part's tail must be a list of {len(_TAIL_TYPES)} items")
        if (*map(type, _flatten(tails)),) != _TAIL_TYPES * len(tails):
            raise ProtocolError("an item of a part's tail has the wrong type")
        joined = Tail._make(zip(*tails, strict=True))
        if len(tails) > 1 and (any(joined.fields) or len({*joined.format}) > 1):
            pairs = enumerate(zip(joined.format, joined.fields, strict=True))
            raise UnlikePartsError([number if fields else format for number, (format, fields) in pairs])
        return joined

    def _parse(self, request: Request, large: tuple[int, ...], env_ids: Selection, reply: Reply) -> Result:
        tails: Any = self._tails(reply)
        fields, values = tails.fields[0], [*_flatten(tails.values)]
        count, steps, is_single = env_ids.count, request.steps, request.steps == 1 and not request.policy
        if True in tails.called:
            fields["called"] = True
        if request.op not in OPS_WITH_ROWS or (not reply.records and fields):
            return Result.without_rows(env_ids, fields, values)
        known = self._records_for(tails.format[0], count * steps, large, len(reply.records), keep=is_single)
        records, columns, order, listed = known
        records.memory[:] = reply.records
        if len(values) != len(listed) * count * steps:
            raise ProtocolError("a part lacks the observations that are not arrays")
        if request.op == "step":
            self.row_bytes = max(self.row_bytes, records.size)
            if not any(tails.compressed):
                size = len(reply.tails) - (
                    request.policy.fit.record_bytes(steps) * count if request.policy else 0
                )
                self.tail_bytes = max(self.tail_bytes, size // (count * steps))
        odd = _Odd(tails, reply, count, steps) if any(map(any, tails[1:6])) or fields else _NOTHING_ODD
        rows = (count,) if is_single else (count, steps)
        own = (
            [*map(_copy, columns)] if is_single else [each.reshape(rows + each.shape[1:]) for each in columns]
        )
        own += self._large(large, rows, reply, tails.compressed) if large else ()
        own += [self._listed(number, values[at :: len(listed)], rows) for at, number in enumerate(listed)]
        if is_single:
            obs, digests = [*map(own.__getitem__, order)], own[3] if self._digests else None
            infos = odd.infos_beside(records, 0, 1)
            result = Result(env_ids, obs, odd.rewards.get(0, own[0]), own[1], own[2], infos, digests)
            result.starts = odd.starts
            if (
                odd is _NOTHING_ODD
                and not (values or any(tails.compressed))
                and len(reply.records) <= _MOST_KEPT_BYTES
            ):
                self._keep((reply.tails, count, large), known)
        else:
            result = self._several(env_ids, records, own, order, odd)
            if request.policy and result.steps:
                self._read_rolled(result.steps, request.policy.fit.record(steps), tails.rolled)
        result.fields, result.sizes, result.times = fields, reply.sizes, reply.times
        return result

    def _several(self, env_ids: Selection, records: Records, own: list[Any], order: Any, odd: _Odd) -> Result:
        """Return the result of several steps, whose columns `own` has by env and then step."""
        own = [
            [*map(list, zip(*each, strict=True))] if type(each) is list else each.swapaxes(0, 1)
            for each in own
        ]
        rewards, steps = own[0], len(own[0])
        records.check_schema_numbers()
        if odd.rewards:
            shape = next(iter(odd.rewards.values())).shape[1:]
            rewards = np.stack([shaped_rewards(odd.rewards.get(n, rewards[n]), shape) for n in range(steps)])
        infos = LazyList(steps, lambda step: odd.infos_beside(records, step, steps))
        all_steps = Steps([*map(own.__getitem__, order)], rewards, own[1], own[2], infos, odd.starts)
        return Result.of_steps(env_ids, all_steps, own[3][-1] if self._digests else None)

    def _read_rolled(self, steps: Steps, layout: np.dtype, rolled: Sequence[list[Any]]) -> None:
        """Add what the policy made of each env, and the observations that it began with."""
        count, leaves = steps.rewards.shape[1], self._space.leaves
        if [*map(type, _flatten(rolled))] != [bytes, list] * len(rolled):
            raise ProtocolError("a part of a rollout must have the policy's records and a list of values")
        data, values = b"".join(map(itemgetter(0), rolled)), [*_flatten(map(itemgetter(1), rolled))]
        listed = [number for number, leaf in enumerate(leaves) if leaf.dtype is None]
        if len(data) != count * layout.itemsize or len(values) != count * len(listed):
            raise ProtocolError(
                f"a rollout must have the policy's {layout.itemsize} bytes for each of {count} envs"
            )
        steps.records = records = np.frombuffer(data, layout)
        steps.first_obs = [
            values[listed.index(number) :: len(listed)] if leaf.dtype is None else records[f"obs.{number}"]
            for number, leaf in enumerate(leaves)
        ]

    def _keep(self, key: object, known: Any) -> None:
        if len(self._records) >= _MOST_KEPT:
            self._records.clear()
        self._records[key] = known

    def _records_for(self, packed: bytes, count: int, large: Any, size: int, *, keep: bool) -> Any:
        """Return records, their columns, the order of the leaves, and the numbers of those in the tail.

        The order says where each leaf is among the columns, then the large leaves, then those in the tail.
        With `keep`, the records are used again for later replies.
        """
        key = count, packed, large
        if keep and (known := self._records.get(key)) and len(known[0].memory) == size:
            return known
        small, listed = sort_leaves(self._space, large)
        format, leaves = read_format(packed), [self._space.leaves[number] for number in small]
        if (needed := count * record_bytes(format, leaves, digests=self._digests)) != size:
            raise ProtocolError(f"{count} records of their format have {needed} bytes, got {size}")
        if (schemas := extended(self._schemas, format.schemas)) != self._schemas:
            self._schemas, self.schemas = schemas, pack_schemas(schemas)
        records = Records(format, leaves, count, digests=self._digests)
        columns = [records.rewards, records.terminations, records.truncations]
        columns += [] if records.digests is None else [records.digests]
        order = (np.argsort([*small, *large, *listed]) + len(columns)).tolist()
        known = records, columns + records.obs, order, listed
        if keep and size <= _MOST_KEPT_BYTES:
            self._keep(key, known)
        return known

    def _listed(self, number: int, values: list[Any], rows: tuple[int, ...]) -> Column:
        """Return the column of a leaf that came as values. An array does so if its dtype has no code."""
        if (leaf := self._space.leaves[number]).dtype is None:
            return (
                values
                if len(rows) == 1
                else [values[at : at + rows[1]] for at in range(0, len(values), rows[1])]
            )
        try:
            return np.array(values, leaf.dtype).reshape(rows + leaf.shape)
        except (TypeError, ValueError, OverflowError) as error:
            raise ProtocolError(f"observation{leaf.name} does not fit its space: {error}") from error

    def _large(self, large: Sequence[int], rows: tuple[int, ...], reply: Reply, packed: Any) -> list[Any]:
        """Return the block's columns. `rows` is the number of envs, and perhaps that of steps."""
        if len(reply.block) != len(large):
            raise ProtocolError(f"a reply needs a column for each of {len(large)} large leaves")
        columns: list[Any] = []
        skipped, unpacked = SIZES.unpack_from(reply.sizes)[3] if packed else 0, 0
        for number in large:
            leaf, data = self._space.leaves[number], reply.block[len(columns)]
            size = leaf.row_bytes * rows[0] * (rows[1] if len(rows) > 1 else 1)
            if skipped >> len(columns) & 1:
                data, unpacked = self._decompress(reply, packed, unpacked, size, rows[0]), unpacked + 1
            if len(data) != size:
                raise ProtocolError(f"observation{leaf.name} must have {size} bytes, got {len(data)}")
            column = np.ndarray(rows + leaf.shape, leaf.dtype, data)
            columns.append(column if column.flags.behaved else column.copy())
        return columns

    def _decompress(self, reply: Reply, packed: Any, at: int, size: int, count: int) -> np.ndarray:
        rows = memoryview(reply.sizes).cast("I").tolist()[::4]
        if size > (limit := self._decoder.limits.max_message_bytes * reply.parts):
            raise too_large(size, limit)
        blocks = [*map(itemgetter(at), packed)] if min(map(len, packed), default=0) > at else []
        if {*map(type, blocks)} != {bytes} or sum(rows) != count:
            raise ProtocolError("a part lacks a column that it has compressed")
        return decompress(b"".join(blocks), [*map(len, blocks)], [*map((size // count).__mul__, rows)])


class _Odd:
    """What the tails of a reply hold beside its records, by step. Raises ProtocolError.

    Attributes:
        rewards: Those that have another shape than the records'.
        starts: As in `Steps`.
    """

    def __init__(self, tails: Any = None, reply: Any = None, count: int = 0, steps: int = 1) -> None:
        self._infos: dict[int, InfoParts] = {}
        self.rewards: dict[int, np.ndarray] = {}
        self.starts: list[tuple[int, int, Any]] = []
        try:
            if tails:
                self._read(tails, reply, count, steps)
        except (LookupError, TypeError, ValueError) as error:
            raise ProtocolError(f"a part's tail names rows that it does not have: {error}") from error

    def _read(self, tails: Any, reply: Reply, count: int, steps: int) -> None:
        rows = [*range(count)] if reply.rows is None else memoryview(reply.rows).cast("i").tolist()
        position = (
            range(count).index
            if reply.rows is None
            else dict(zip(rows, range(count), strict=True)).__getitem__
        )
        for step, where, infos in _by_step(tails.info_slots, tails.infos, steps, rows, position):
            if {*map(type, infos)} != {dict}:
                raise ProtocolError("each of a part's infos must be a map")
            self._infos[step] = [(info_forms.to_columns(infos), where)]
        for slot, size, columns in _flatten(tails.info_columns):
            first = position(slot // steps)
            if type(size) is not int or not 0 < size <= count - first:
                raise ValueError("columns pass the last row")
            part = info_forms.read(columns, size), range(first, first + size)
            self._infos.setdefault(slot % steps, []).append(part)
        for step, where, starts in _by_step(tails.start_slots, tails.starts, steps, rows, position):
            self.starts += zip(itertools.repeat(step), where, starts)
        self.starts.sort(key=itemgetter(0))
        for step, rewards in tails.fields[0].get("rewards") or ():
            self.rewards[range(steps)[step]] = read_rewards(rewards, count)

    def infos_beside(self, records: Records, step: int, steps: int) -> InfoParts:
        """Return one step's infos: these, and those in the records."""
        parts = records.read_infos(slice(step, None, steps)) if records.infos else []
        if step in self._infos:  # Gymnasium's keys are in the order of the envs.
            parts = sorted(parts + self._infos[step], key=lambda part: part[1][0])
        return parts


_NOTHING_ODD = _Odd()


def _by_step(
    slots: Any, items: Any, steps: int, rows: list[int], position: Callable[[int], int]
) -> list[Any]:
    """Return each step that has items, with their positions and the items."""
    if not (any(slots) or any(items)):
        return []
    slots, items = [*_flatten(slots)], [*_flatten(items)]
    if steps == 1 and slots == rows and len(items) == len(rows):
        return [(0, range(len(rows)), items)]
    if len(slots) != len(items) or {*map(type, slots)} - {int}:
        raise ValueError("each item needs a slot")
    if steps == 1:
        return [(0, [*map(position, slots)], items)]
    found: dict[int, Any] = {}
    for slot, item in zip(slots, items, strict=True):
        _, where, own = found.setdefault(slot % steps, (slot % steps, [], []))
        where.append(position(slot // steps))
        own.append(item)
    return [*found.values()]


def read_rewards(rewards: Any, rows: int) -> np.ndarray:
    """Check a reply's rewards, which may be arrays of any one shape."""
    return read_vector(rewards, "rewards", np.float64, (rows, *getattr(rewards, "shape", ())[1:]))


def read_vector(array: Any, name: str, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    if type(array) is not np.ndarray or array.dtype != dtype or array.shape != shape:
        got = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise ProtocolError(f"`{name}` must be a {np.dtype(dtype)} array of {shape[0]} rows, got {got}")
    return array


def join(
    env_ids: Selection, parts: Sequence[Result], obs: list[Column], reward_shape: tuple[int, ...]
) -> Result:
    """Return the results of `env_ids`, in order and in the columns `obs`. The parts hold each env once."""
    joined, placed = Result.blank(env_ids, obs), []
    joined.rewards = shaped_rewards(joined.rewards, reward_shape)
    for part in parts:
        where = env_ids.locate(part.env_ids)
        positions = range(where.start, where.stop) if type(where) is slice else where.tolist()
        for column, own in zip(joined.obs, part.obs, strict=True):
            if type(column) is list:
                for position, value in zip(positions, own, strict=True):
                    column[position] = value
            else:
                column[where] = own
        joined.rewards[where] = shaped_rewards(part.rewards, reward_shape)
        joined.terminations[where], joined.truncations[where] = part.terminations, part.truncations
        placed.append((part.infos, positions))
    joined.infos = join_infos(placed)
    return joined


def join_infos(placed: Sequence[tuple[InfoParts, Sequence[int]]]) -> InfoParts:
    """Return the infos of several results as one's. Each comes with the positions of its result's rows."""
    joined: InfoParts = []
    for parts, positions in placed:
        for columns, rows in parts:
            whole = type(rows) is range and len(rows) == len(positions)
            joined.append((columns, positions if whole else [positions[row] for row in rows]))
    return sorted(joined, key=lambda each: each[1][0])  # Gymnasium's keys are in the order of the envs.
