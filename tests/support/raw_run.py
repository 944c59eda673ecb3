"""The request `run`, written from sections 7.15 and 7.16 of the protocol and with none of zmqvec's codec."""

import itertools
import struct
from typing import Any, NamedTuple

import msgpack
import numpy as np


def named(*batches):
    """Return the field `batches`, for pairs of a batch's id and its rows."""
    return b"".join(struct.pack("<16sI", *each) for each in batches)


def items(packed):
    return np.array([*itertools.accumulate(map(len, packed))], "<i8").tobytes() + b"".join(packed)


def encode(op, env_ids, leaves=(), columns=(), args=(), header=()):
    """Return the field `request`. `columns` and `args` hold packed values, and `header` replaces fields."""
    columns, args = dict(columns), dict(args)
    fields = {
        "op": op,
        "envs": np.array(env_ids, "<i8").tobytes(),
        "steps": 1,
        "large": [],
        "schemas": b"\x90",
    }
    fields["leaves"] = [[leaf.dtype.name, leaf.shape[1:]] for leaf in leaves]
    packed = msgpack.packb(fields | {"columns": [*columns], "args": [*args]} | dict(header))
    body = [*(leaf.tobytes() for leaf in leaves), *map(items, columns.values()), *args.values()]
    return b"".join([struct.pack("<I", len(packed)), packed, *body])


class Part(NamedTuple):
    rows: list[int]
    records: bytes
    values: list[Any]
    starts: list[Any]
    fields: dict[str, Any]

    def column(self, offset, dtype, steps=1):
        """Return the field at that offset of each record."""
        count = len(self.rows) * steps
        return np.ndarray(count, dtype, self.records, offset, len(self.records) // count).tolist()


def split(reply):
    """Return the parts of a reply."""
    rows, sizes, times, records, tails, _ = reply["parts"]
    sizes, parts = [*struct.iter_unpack("<4I", sizes)], []
    assert len(times) == 16 * len(sizes)
    rows = [*range(sum(each[0] for each in sizes))] if rows is None else np.frombuffer(rows, "<i4").tolist()
    for count, record_bytes, tail_bytes, _ in sizes:
        _, _, _, _, values, _, starts, *_, fields = msgpack.unpackb(tails[:tail_bytes])
        parts.append(Part(rows[:count], records[:record_bytes], values, starts, fields))
        rows, records, tails = rows[count:], records[record_bytes:], tails[tail_bytes:]
    assert not (rows or records or tails)
    return parts
