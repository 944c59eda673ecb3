"""Gymnasium's spaces as plain data (section 3.1 of the protocol)."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol.arrays import checked_shape, named_dtype
from zmqvec.protocol.limits import LimitError, Limits, too_large


class Opaque(spaces.Space):
    """Stands for a space of a class that only the worker has. Its values travel; it cannot sample."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: Any) -> bool:
        return True

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise NotImplementedError(f"{self.name} exists only in the worker, so it cannot be sampled here")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name

    def __repr__(self) -> str:
        return f"Opaque({self.name})"


def describe(space: spaces.Space) -> dict[str, Any]:
    """Return `space` as a map. A subclass is described as its base class."""
    fields = _fields(space)
    if getattr(space, "_np_random", None) is not None:
        fields["rng"] = space.np_random
    return fields


def _fields(space: spaces.Space) -> dict[str, Any]:
    match space:
        case spaces.Box():
            bounds = {"low": space.low, "high": space.high}
            if space.low.dtype.kind != "f":
                bounds |= {"bounded_below": space.bounded_below, "bounded_above": space.bounded_above}
            compact = {name: _compact(np.asarray(array)) for name, array in bounds.items()}
            return {"type": "Box", "dtype": space.low.dtype.name, "shape": list(space.shape), **compact}
        case spaces.Discrete():
            dtype = np.dtype(space.dtype).name
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": space.n if isinstance(space.n, int) else list(space.n)}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", "charset": "".join(space.character_list), **lengths}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
        case spaces.OneOf():
            return {"type": "OneOf", "spaces": [describe(part) for part in space.spaces]}
        case spaces.Dict():
            pairs = [[key, describe(part)] for key, part in space.spaces.items()]
            return {"type": "Dict", "spaces": pairs, "sort_keys": getattr(space, "sort_keys", True)}
        case spaces.Sequence():
            return {"type": "Sequence", "space": describe(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            edges = None if space.edge_space is None else describe(space.edge_space)
            return {"type": "Graph", "node_space": describe(space.node_space), "edge_space": edges}
    return {"type": "Opaque", "name": space.name if isinstance(space, Opaque) else type(space).__name__}


def _compact(array: np.ndarray) -> np.ndarray:
    first = array.reshape(-1)[:1]
    # Bytes are compared, as -0.0 == 0.0.
    return first.reshape(()) if array.size and array.tobytes() == first.tobytes() * array.size else array


def build_all(described: Iterable[Any], limits: Limits) -> list[spaces.Space]:
    """As `build`, with one allowance of memory for all of the spaces."""
    spend = _allowance(limits)
    return [build(fields, limits, spend) for fields in described]


def _allowance(limits: Limits) -> Callable[[int], None]:
    spent = 0

    def spend(size: int) -> None:
        nonlocal spent
        spent += size
        if spent > limits.max_message_bytes:
            raise too_large(spent, limits.max_message_bytes)

    return spend


def build(fields: Any, limits: Limits, spend: Callable[[int], None] | None = None) -> spaces.Space:
    """Return the space that a peer described. `spend` is told of each allocation, and may raise."""
    try:
        return _build(fields, spend or _allowance(limits))
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ProtocolError(f"invalid space: {type(error).__name__}: {printable(str(error), 300)}") from error
    except MemoryError as error:
        raise LimitError("a space needs more memory than this process can get") from error


def _build(given: Any, spend: Callable[[int], None]) -> spaces.Space:
    if isinstance(given, spaces.Space):
        return given
    fields = {key: value for key, value in given.items() if value is not None}
    space: spaces.Space
    match fields["type"]:
        case "Box":
            space = _box(fields, spend)
        case "Discrete":
            dtype = named_dtype(fields.get("dtype", "int64"))
            # Gymnasium 1.1 has no `dtype` argument.
            narrow: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}
            space = spaces.Discrete(fields["n"], start=fields.get("start", 0), **narrow)
        case "MultiDiscrete":
            space = spaces.MultiDiscrete(fields["nvec"], fields["nvec"].dtype, start=fields.get("start"))
        case "MultiBinary":
            n = fields["n"]
            spend(math.prod(checked_shape([n] if isinstance(n, int) else n)))
            space = spaces.MultiBinary(n)
        case "Text":
            spend(100 * len(fields["charset"]))
            space = spaces.Text(
                fields["max_length"], min_length=fields["min_length"], charset=fields["charset"]
            )
        case "Tuple":
            space = spaces.Tuple([_build(part, spend) for part in fields["spaces"]])
        case "OneOf":
            space = spaces.OneOf([_build(part, spend) for part in fields["spaces"]])
        case "Dict":
            ordered: Any = OrderedDict((key, _build(part, spend)) for key, part in fields["spaces"])
            space = spaces.Dict(ordered)
            vars(space)["sort_keys"] = bool(fields.get("sort_keys", True))
        case "Sequence":
            space = spaces.Sequence(_build(fields["space"], spend), stack=bool(fields.get("stack")))
        case "Graph":
            nodes: Any = _build(fields["node_space"], spend)
            edges: Any = _build(fields["edge_space"], spend) if "edge_space" in fields else None
            space = spaces.Graph(nodes, edges)
        case "Opaque":
            space = Opaque(printable(fields["name"], 200))
        case other:
            raise ValueError(f"unknown type {other!r}")
    if isinstance(fields.get("rng"), np.random.Generator):
        space._np_random = fields["rng"]
    return space


def _box(fields: dict[str, Any], spend: Callable[[int], None]) -> spaces.Box:
    dtype, shape = named_dtype(fields["dtype"]), checked_shape(fields["shape"])
    spend(math.prod(shape) * dtype.itemsize)

    def full(name: str, expected: np.dtype) -> np.ndarray:
        array = fields[name]
        if not isinstance(array, np.ndarray) or array.dtype != expected or array.shape not in (shape, ()):
            raise ValueError(f"`{name}` must be a {expected} array of shape {shape} or ()")
        return np.array(np.broadcast_to(array, shape), order="C")

    box = spaces.Box(full("low", dtype), full("high", dtype), shape, dtype.type)
    for name in ("bounded_below", "bounded_above"):
        if name in fields:
            setattr(box, name, full(name, np.dtype(bool)))
    return box
