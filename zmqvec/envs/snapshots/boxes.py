"""The two commonest spaces as data. An env may change its spaces, but seldom does, so this must be cheap."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from zmqvec.envs.snapshots import arrays, generators, object_nodes
from zmqvec.envs.snapshots.errors import Unfit
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.writer import Node, Writer
from zmqvec.isolation.objects import MISSING

_ARRAYS = ("low", "high", "bounded_below", "bounded_above")
_PLAIN = {
    spaces.Box: {*vars(spaces.Box(0, 1, ())), "low_repr", "high_repr"},
    spaces.Discrete: {*vars(spaces.Discrete(1))},
}


def describe(space: Any) -> list[Any] | None:
    """Return all of a Box or a Discrete but its generator, or None for anything else."""
    if type(space) not in _PLAIN or not (own := vars(space)).keys() <= _PLAIN[type(space)]:
        return None
    if type(space) is spaces.Discrete:
        return [space.dtype.str, int(space.n), int(space.start)]
    for name in _ARRAYS:
        if type(own[name]) is not np.ndarray or own[name].shape != space.shape:
            return None
    return [space.dtype.str, [*space.shape], *(_pack(own[name]) for name in _ARRAYS)]


def build(dtype: str, *fields: Any) -> Any:
    if len(fields) == 2:
        space: Any = spaces.Discrete(1)
        space.dtype = arrays.plain_dtype(dtype)
        space.n, space.start = map(space.dtype.type, fields)
        return space
    shape, *packed = fields
    found = [np.frombuffer(content, arrays.plain_dtype(kind)) for kind, content in packed]
    found = [np.full(shape, each[0]) if len(each) == 1 else each.reshape(shape).copy() for each in found]
    space = spaces.Box(0, 1, tuple(shape), arrays.plain_dtype(dtype))  # type: ignore[arg-type]
    vars(space).update(zip(_ARRAYS, found, strict=True))
    for name, bound in (("low_repr", space.low), ("high_repr", space.high)):
        if vars(space).get(name):
            vars(space)[name] = spaces.box.array_short_repr(bound)
    return space


def _pack(array: np.ndarray) -> list[Any]:
    content, size = array.tobytes(), array.itemsize
    alike = len(content) > 256 and content.startswith(
        memoryview(content)[size:]
    )  # As a picture's bounds are.
    return [array.dtype.str, content[:size] if alike else content]


# Nodes.


def write_box(writer: Writer, space: Space) -> Node:
    if (described := describe(space)) is None:
        return object_nodes.write_object(writer, space)
    writer.find_twin()
    writer.boxes.append(writer.at)
    return ["box", described, writer.hold(vars(space).get("_np_random"), "_np_random")]


def write_shared_boxes(writer: Writer) -> None:
    """Write in full each Box whose bounds the env also holds itself, and so may change."""
    for number in writer.boxes:
        own = vars(writer.objects[number])
        if "low" in own and (id(own["low"]) in writer.numbers or id(own["high"]) in writer.numbers):
            writer.at = number
            writer.nodes[number] = object_nodes.write_object(writer, writer.objects[number])
    writer.walk()


def read_box(reader: Reader, _: str, described: list[Any], rng: Any) -> Any:
    space = reader.claim(lambda each: describe(each) == described)
    if space is MISSING:
        space = build(*described)
        space._np_random = reader.value(rng)
    else:
        reader.changes.append(partial(vars(space).__setitem__, "_np_random", reader.value(rng)))
    return space


def read_space(reader: Reader, _: str, shape: Any, saved: list[Any]) -> Any:
    """Read format 1's node for an env's space, which has only the generators."""
    twin = reader.twin(reader.at)
    found = generators.subspaces(twin) if isinstance(twin, Space) else []
    if len(found) != len(saved) or twin.shape != (shape if shape is None else tuple(shape)):
        raise Unfit(f"had another structure or shape ({shape}), and is {twin} here. Build the env as it was")
    for space, rng in zip(found, reader.values(saved), strict=True):
        reader.changes.append(partial(vars(space).__setitem__, "_np_random", rng))
    return twin
