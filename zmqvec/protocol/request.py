"""A request, and its bytes. Every call of a client is one: an op, the envs, and what each env is given.

    length (u32) | header | leaves | columns | arguments

The header is the same from step to step, so each end works it out once. An array is its plain data. A list is
the end of each item (i64) and then the items, each packed alone, so that a runner parses only its own.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgpack
import numpy as np

from zmqvec.errors import ProtocolError
from zmqvec.protocol.arrays import checked_shape, named_dtype
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.leaves import Column, take
from zmqvec.protocol.limits import Limits
from zmqvec.protocol.messages import count_field, list_field
from zmqvec.protocol.messages import field as typed_field
from zmqvec.protocol.records import read_schemas
from zmqvec.protocol.seals import Sealed, write_sealed

EnvSet = int  # Bit `n` stands for env `n`, so that a union or a difference is one operation.

OPS_WITH_ROWS = frozenset({"step", "reset", "load"})  # They are answered with observations.
LENGTH = struct.Struct("<I")
_LIST, _MARKED_COUNT = 0xDD, struct.Struct(">BI")  # The head of a msgpack list.
_MOST_REMEMBERED_IDS, _IDS_PER_SELECTION = 1 << 20, 256
MOST_STEPS = 1 << 20
KEPT_MODELS = 2  # A batch keeps those that its latest rollouts used, and its client counts on that.
_LIMITS = Limits()


def members(bits: int) -> Iterator[int]:
    """Yield the numbers in a set of bits, in ascending order."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


class Selection:
    """Some distinct envs in an order, in every form that a request needs. It is shared, and never changes."""

    __slots__ = ("bits", "count", "ids", "index", "packed")

    def __init__(self, packed: bytes) -> None:
        self.packed, self.ids = packed, np.frombuffer(packed, np.int64)
        self.count, listed = len(self.ids), self.ids.tolist()
        first = listed[0] if listed else 0
        self.index: Any = self.ids  # Picks these envs from a column.
        if listed == [*range(first, first + self.count)]:
            self.index, self.bits = slice(first, first + self.count), (1 << self.count) - 1 << first
        else:
            flags = np.packbits(np.bincount(self.ids), bitorder="little")
            self.bits = int.from_bytes(flags.tobytes(), "little")

    def locate(self, inner: Selection) -> Any:
        """Return an index that picks the envs of `inner` from a column with a row for each of ours."""
        if inner is self:
            return slice(0, self.count)
        if type(self.index) is not slice:
            order = self.ids.argsort()
            return order[self.ids.searchsorted(inner.ids, sorter=order)]
        start = self.index.start
        if type(inner.index) is slice:
            return slice(inner.index.start - start, inner.index.stop - start)
        return inner.ids - start


class Selections:
    """Makes the selections of one vector's envs, and remembers them, so that they can be keys."""

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self._room = num_envs, _MOST_REMEMBERED_IDS
        self._known: dict[bytes | EnvSet, Selection] = {}
        self.everyone = Selection(np.arange(num_envs, dtype=np.int64).tobytes())
        self._forget()

    def _forget(self) -> None:
        self._known, self._room = {self.everyone.packed: self.everyone}, _MOST_REMEMBERED_IDS

    def of(self, env_ids: Any) -> Selection:
        """Return these envs, in this order. Raises ValueError unless they are distinct ids of this vector."""
        ids = np.asarray(env_ids, np.int64)
        if (found := self._known.get(packed := ids.tobytes())) is None:
            listed = ids.tolist()
            if listed and not 0 <= min(listed) <= max(listed) < self.num_envs:
                outside = next(env for env in listed if not 0 <= env < self.num_envs)
                raise ValueError(f"env_ids must be from 0 to {self.num_envs - 1}, got {outside}")
            if len(set(listed)) < len(listed):
                raise ValueError(f"env_ids must not repeat an env, got {listed}")
            self._room -= len(listed) + _IDS_PER_SELECTION
            if self._room < 0:
                self._forget()
            found = self._known[packed] = Selection(packed)
        return found

    def of_bits(self, envs: EnvSet) -> Selection:
        """Return these envs in ascending order."""
        if (found := self._known.get(envs)) is None:
            flags = np.frombuffer(envs.to_bytes(self.num_envs // 8 + 1, "little"), np.uint8)
            found = self.of(np.unpackbits(flags, bitorder="little").nonzero()[0])
            self._known[envs] = found
        return found

    def within(self, selection: Selection, envs: EnvSet) -> Selection:
        """Return those envs of a selection that are in a set, in their order."""
        if not selection.bits & ~envs:
            return selection
        chosen = self.of_bits(selection.bits & envs)
        if type(selection.index) is slice:
            return chosen
        return self.of(selection.ids[np.sort(selection.locate(chosen))])


class CarriedPolicy(NamedTuple):
    """What the client needs in order to send a rollout's request, and to read its replies.

    Attributes:
        model: The field `model`, packed. It goes only to the batches that lack it.
        fit: The `Fit` of the model to the spaces.
    """

    model: bytes
    fit: Any


@dataclass(slots=True)
class Request:
    """It shares nothing with the caller, so it can be sent again and kept in the journal.

    Attributes:
        leaves: The actions of a step, or the observations of a `restore`: a column for each leaf of the
            space. Row `t * count + i` is step `t` of env `i`. A list has each item packed.
        columns: Further fields with an item for each env, each item packed.
        args: The fields that all envs share, each packed.
        snapshots: Of a `load`, one for each env.
        seconds: How long the steps that it plays again took the first time.
        policy: Of a rollout, which is a step with this in place of `leaves`.
        needs: A feature without which a batch's worker is not sent it.
    """

    op: str
    env_ids: Selection
    leaves: Sequence[Column] = ()
    steps: int = 1
    columns: dict[str, list[bytes]] = field(default_factory=dict)
    args: dict[str, bytes] = field(default_factory=dict)
    snapshots: Sequence[Sealed] = ()
    seconds: float = 0.0
    policy: CarriedPolicy | None = None
    needs: str = ""
    _size: int = field(default=0, init=False)

    def size(self) -> int:
        """Return about how many bytes it has."""
        if self._size:
            return self._size
        size = 8 * self.env_ids.count + (sum(map(len, self.args.values())) if self.args else 0)
        column: Column
        for column in (*self.leaves, *self.columns.values()) if self.columns else self.leaves:
            size += sum(map(len, column), 8 * len(column)) if type(column) is list else column.nbytes
        if self.snapshots:
            parts = {name: len(part) for row in self.snapshots for name, part in row.parts.items()}
            size += sum(parts.values()) + sum(
                len(row.state) + 80 * len(row.parts) + 128 for row in self.snapshots
            )
        self._size = size
        return size

    def only(self, env_ids: Selection) -> Request:
        """Return the request for some of its envs, in that order."""
        if env_ids is self.env_ids:
            return self
        rows = each_step = self.env_ids.locate(env_ids)
        if self.steps > 1 and self.leaves:
            each_step = np.arange(self.steps * self.env_ids.count).reshape(self.steps, -1)[:, rows].ravel()
        leaves = [take(column, each_step) for column in self.leaves]
        columns = {name: take(column, rows) for name, column in self.columns.items()}
        snapshots = self.snapshots and take([*self.snapshots], rows)
        rest = self.seconds, self.policy, self.needs
        return Request(self.op, env_ids, leaves, self.steps, columns, self.args, snapshots, *rest)

    def steps_between(self, first: int, stop: int) -> Request:
        """Return the request for some of its steps."""
        if stop - first == self.steps:
            return self
        rows = slice(first * self.env_ids.count, stop * self.env_ids.count)
        return replace(self, leaves=[column[rows] for column in self.leaves], steps=stop - first)

    def forms(self) -> list[Any]:
        """Return what steps must share to be joined, since each action must keep its very type."""
        return [None if type(column) is list else (column.dtype, column.shape[1:]) for column in self.leaves]

    @staticmethod
    def joined(requests: Sequence[Request]) -> Request:
        """Return one request for consecutive steps of the same envs, with the same `forms`."""
        leaves = [
            [*itertools.chain(*columns)] if type(columns[0]) is list else np.concatenate(columns)
            for columns in zip(*[request.leaves for request in requests], strict=True)
        ]
        return replace(requests[0], leaves=leaves, steps=sum([request.steps for request in requests]))

    def with_snapshots_packed(self) -> Request:
        """Return it with its snapshots as the protocol's fields, in which a shared part stands once."""
        sealed = write_sealed(self.snapshots)
        columns = self.columns | {"snapshots": [*map(msgpack.packb, sealed["snapshots"])]}
        args = self.args | {"parts": msgpack.packb(sealed["parts"])}
        return replace(self, columns=columns, args=args, snapshots=())

    def encode(self, large: tuple[int, ...] = (), schemas: bytes = b"\x90") -> bytes:
        """Return its bytes.

        Args:
            large: The leaves of the observation, by number, that go into the reply's block.
            schemas: Those that the reply's records should have, packed.
        """
        if self.snapshots:
            return self.with_snapshots_packed().encode(large, schemas)
        forms: list[Any] = []
        chunks: list[Any] = [b""]
        column: Column
        for column in (*self.leaves, *self.columns.values()) if self.columns else self.leaves:
            if type(column) is list:
                forms.append(None)
                chunks.append(struct.pack(f"<{len(column)}q", *itertools.accumulate(map(len, column))))
                chunks += column
            else:
                forms.append((column.dtype, column.shape[1:]))
                chunks.append(column.tobytes())
        names: Any = ((), ())
        if self.columns or self.args:
            names = tuple(self.columns), tuple(self.args)
            chunks += self.args.values()
        chunks[0] = _header(self.env_ids.packed, self.op, self.steps, large, schemas, names, *forms)
        return b"".join(chunks)


@functools.lru_cache(maxsize=256)
def _header(ids: bytes, *others: Any) -> bytes:
    header = msgpack.packb(_fields(*others) | {"envs": ids})
    return LENGTH.pack(len(header)) + header


@functools.lru_cache(maxsize=256)
def _fields(op: str, steps: int, large: Any, schemas: bytes, names: Any, *forms: Any) -> dict[str, Any]:
    leaves = [form and [form[0].name, form[1]] for form in forms[: len(forms) - len(names[0])]]
    fields = {"op": op, "steps": steps, "large": large, "schemas": schemas, "leaves": leaves}
    return fields | {"columns": names[0], "args": names[1]}


def unpack_each(decoder: Decoder, items: Sequence[Any], count: int | None = None) -> list[Any]:
    """Decode values that were packed singly. `count` is needed if an item may hold several."""
    head = _MARKED_COUNT.pack(_LIST, len(items) if count is None else count)
    values: list[Any] = decoder.decode([b"".join([b"\x81\xa0", head, *items])])[""]
    return values


@functools.lru_cache(maxsize=16)
def _read_fields(data: bytes) -> tuple[Any, ...]:
    """Check all of a header but its envs, which alone change from one `send` to the next."""
    fields = Decoder(_LIMITS, opaque=True).decode([data])
    op, schemas = typed_field(fields, "op", str), typed_field(fields, "schemas", bytes)
    steps = count_field(fields, "steps", 1, MOST_STEPS if op == "step" else 1)
    columns, args = (list_field(fields, name, None, [str]) for name in ("columns", "args"))
    if not {*columns}.isdisjoint(args):
        raise ProtocolError("a request's field cannot be both a column and an argument")
    large = tuple(list_field(fields, "large", None, [int]))
    forms = [*map(_read_form, list_field(fields, "leaves", None, [list, type(None)]))]
    return op, steps, large, schemas, read_schemas(schemas), columns, args, forms


def _read_form(form: list[Any] | None) -> Any:
    """Return the dtype and shape of one action, its size, and its strides."""
    if form is None:
        return None
    if len(form) != 2:
        raise ProtocolError("a leaf's form must be a dtype and a shape")
    dtype, shape = named_dtype(form[0]), checked_shape(form[1])
    size, *strides = [math.prod(shape[axis:]) * dtype.itemsize for axis in range(len(shape) + 1)]
    return dtype, shape, size, strides


class Header:
    """A request's header, checked, as one batch reads it. Raises ProtocolError.

    Attributes:
        total: How many envs the request has.
        rows: This batch's, which are consecutive.
        envs: The numbers in the batch of those envs.
    """

    def __init__(self, data: bytes, first_env: int, size: int) -> None:
        fields = Decoder(_LIMITS, opaque=True).decode([data])
        packed, fields["envs"] = typed_field(fields, "envs", bytes), None
        checked = _read_fields(msgpack.packb(fields, unicode_errors="surrogatepass"))
        self.op, self.steps, self.large, self.packed_schemas, self.schemas, self.columns = checked[:6]
        self._args, forms = checked[6:]
        self.has_policy = self.op == "step" and "model_id" in self._args
        ids = memoryview(packed)[: len(packed) & ~7].cast("q")
        is_own = bytes(map(range(first_env, first_env + size).__contains__, ids))
        first, count = is_own.find(1), is_own.count(1)
        own = [*map((-first_env).__add__, ids[first : first + count])]
        if not count or is_own.rfind(1) >= first + count or len(set(own)) < count:
            raise ProtocolError("a request must name some of a batch's envs, once each and side by side")
        self.total, self.rows = len(ids), range(first, first + count)
        self.envs: Sequence[int] = range(size) if own == [*range(size)] else own
        self._start, self.num_leaves = LENGTH.size + len(data), len(forms)
        self._leaves = [form and self._own_actions(*form) for form in forms]

    def _own_actions(self, dtype: np.dtype, shape: tuple[int, ...], size: int, strides: list[int]) -> Any:
        """Return the shape, dtype, offset and strides of the batch's own actions, and the bytes of all."""
        own, each_step = (self.steps, len(self.rows), *shape), self.total * size
        return own, dtype, self.rows.start * size, (each_step, size, *strides), self.steps * each_step

    def read(self, message: memoryview, decoder: Decoder) -> tuple[list[Any], dict[str, Any]]:
        """Return the batch's own leaves, by step and env, and its own fields. They are copies."""
        at, fields = self._start, {}
        leaves: list[Any] = []
        try:
            for form in self._leaves:
                if form is None:
                    at, steps = self._read_items(message, at, self.steps, decoder)
                    leaves.append(steps)
                else:
                    shape, dtype, offset, strides, size = form
                    if at + size > len(message):  # NumPy's own check of strides can overflow.
                        raise ValueError("it lacks some actions")
                    leaves.append(np.ndarray(shape, dtype, message, at + offset, strides).copy())
                    at += size
            for name in self.columns:
                at, (fields[name],) = self._read_items(message, at, 1, decoder)
        except (TypeError, ValueError, OverflowError) as error:
            raise ProtocolError(f"a request is shorter than its header says: {error}") from error
        if self._args:
            fields |= zip(self._args, unpack_each(decoder, [message[at:]], len(self._args)), strict=True)
        return leaves, fields

    def _read_items(
        self, message: memoryview, at: int, steps: int, decoder: Decoder
    ) -> tuple[int, list[Any]]:
        ends = np.ndarray(steps * self.total, np.int64, message, at)
        data, count = message[at + ends.nbytes :], len(self.envs)
        own = [
            data[ends.item(row - 1) if row else 0 : ends.item(row + count - 1)]
            for row in range(self.rows.start, len(ends), self.total)
        ]
        if not sum(map(len, own)) <= len(data) >= ends.item(-1) >= 0:
            raise ValueError("the items of a list overlap, or pass its end")
        return at + ends.nbytes + ends.item(-1), [unpack_each(decoder, [each], count) for each in own]
