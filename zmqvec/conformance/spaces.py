"""Space descriptions and their columns (section 3): checking a worker's, and making actions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np

from zmqvec.conformance.values import DTYPES, GRAPH, MAX_BYTES, pack
from zmqvec.conformance.verdicts import Failure, Skip, expect, is_array, is_int, is_list

Space = dict[str, Any]
Path = tuple[Any, ...]  # The keys and indexes that lead to a part of a space.

_ARRAY_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
_DTYPE_NAMES = [dtype.name for dtype in DTYPES.values()]


def validate(space: Any) -> None:
    expect(isinstance(space, dict), "a space as a map", space, "3.1")

    def require(condition: object, expected: str) -> None:
        expect(condition, f"a {space['type']} with {expected}", space, "3.1")

    get = space.get
    match get("type"):
        case "Box":
            require(get("dtype") in _DTYPE_NAMES and _is_shape(get("shape")), "a dtype name and a shape")
            dtypes = {"low": space["dtype"], "high": space["dtype"]}
            dtypes |= {key: "bool" for key in ("bounded_below", "bounded_above") if get(key) is not None}
            for key, dtype in dtypes.items():
                fits = is_array(get(key), dtype) or is_array(get(key), dtype, *space["shape"])
                require(fits, f"`{key}` as a {dtype} array of its shape, or with ndim 0")
        case "Discrete":
            require(is_int(get("n"), 1) and type(get("start") or 0) is int, "integers `n` and `start`")
            require(get("dtype") in (None, *_DTYPE_NAMES), "a dtype name")
        case "MultiDiscrete":
            nvec, start = get("nvec"), get("start")
            require(isinstance(nvec, np.ndarray) and nvec.dtype.kind in "iu", "`nvec` as an integer array")
            require(start is None or is_array(start, nvec.dtype, *nvec.shape), "`start` like `nvec`")
        case "MultiBinary":
            require(is_int(get("n"), 1) or _is_shape(get("n")), "`n` as an integer or a list")
        case "Text":
            require(is_int(get("min_length")) and is_int(get("max_length")), "both lengths")
            require(type(get("charset")) is str, "`charset` as a string")
        case "Tuple" | "OneOf":
            require(type(get("spaces")) is list, "`spaces` as a list")
        case "Dict":
            pairs = get("spaces")
            require(is_list(pairs, list) and {*map(len, pairs)} <= {2}, "`spaces` as a list of pairs")
        case "Sequence":
            validate(get("space"))
        case "Graph":
            validate(get("node_space"))
            if get("edge_space") is not None:
                validate(space["edge_space"])
        case "Opaque":
            require(type(get("name")) is str, "a `name`")
        case other:
            raise Failure("a space's `type` from the table", other, "3.1")
    for part in _parts(space).values():
        validate(part)


def _is_shape(value: Any) -> bool:
    return type(value) is list and all(map(is_int, value))


def _parts(space: Space) -> dict[Any, Space]:
    if space["type"] == "Dict":
        return dict(space["spaces"])
    return dict(enumerate(space["spaces"])) if space["type"] in ("Tuple", "OneOf") else {}


def _layout(space: Space) -> tuple[np.dtype, tuple[int, ...]]:
    """Return the dtype and shape of one value of an array space."""
    if space["type"] == "MultiDiscrete":
        return space["nvec"].dtype, space["nvec"].shape
    if space["type"] == "MultiBinary":
        return np.dtype("int8"), (space["n"],) if is_int(space["n"]) else tuple(space["n"])
    return np.dtype(space.get("dtype") or "int64"), tuple(space["shape"]) if space["type"] == "Box" else ()


def _each_part(space: Space, function: Callable[[Any, Space], Any], sequence: type = tuple) -> Any:
    results = {key: function(key, part) for key, part in _parts(space).items()}
    return results if space["type"] == "Dict" else sequence(results.values())


def sample(space: Space, rng: np.random.Generator) -> Any:
    """Return one value in `space`."""
    kind = space["type"]
    if kind in _ARRAY_SPACES:
        return _sample_array(space, rng)
    if kind in ("Dict", "Tuple"):
        return _each_part(space, lambda _, part: sample(part, rng))
    if kind == "Text":
        length = min(space["min_length"] + 3, space["max_length"], 1 << 20)
        return "".join(space["charset"][i] for i in rng.integers(len(space["charset"]), size=length))
    if kind == "OneOf":
        index = int(rng.integers(len(space["spaces"])))
        return index, sample(space["spaces"][index], rng)
    if kind == "Sequence":
        items = [sample(space["space"], rng) for _ in range(2)]
        return stack(space["space"], items, tuple) if space.get("stack") else tuple(items)
    if kind == "Graph":
        nodes = stack(space["node_space"], [sample(space["node_space"], rng) for _ in range(2)])
        return msgpack.ExtType(GRAPH, pack([nodes, None, None]))
    raise Skip("the checker cannot make actions in an Opaque space")


def _sample_array(space: Space, rng: np.random.Generator) -> np.ndarray:
    dtype, shape = _layout(space)
    if math.prod(shape) > MAX_BYTES // 64:
        raise Skip("the action space is too large for the checker")
    if space["type"] == "Box":
        # Stay near zero, which is sane for an unbounded box.
        centre = np.clip(0.0, space["low"], space["high"])
        values = np.clip(centre + rng.uniform(-2, 2, shape), space["low"], space["high"])
    else:
        start, count = choices(space)
        values = rng.integers(count, size=shape) + start
    return np.asarray(values).astype(dtype)


def choices(space: Space) -> tuple[Any, Any]:
    """Return the first value of a discrete space, and how many it has. Either may be an array."""
    counts = {"Discrete": space.get("n"), "MultiDiscrete": space.get("nvec"), "MultiBinary": 2}
    start = space.get("start")
    return 0 if start is None else start, counts[space["type"]]


def stack(space: Space, rows: Sequence[Any], sequence: type = list) -> Any:
    """Return one value per row as columns."""
    if space["type"] in ("Dict", "Tuple"):
        return _each_part(space, lambda key, part: stack(part, [r[key] for r in rows], sequence), sequence)
    if space["type"] in _ARRAY_SPACES:
        dtype, shape = _layout(space)
        return np.array(rows, dtype).reshape(len(rows), *shape)
    return sequence(rows)


def split(space: Space, columns: Any, n: int) -> list[Any]:
    """Check a worker's columns, and return one value per row."""
    kind = space["type"]
    if kind in _ARRAY_SPACES:
        dtype, shape = _layout(space)
        expect(is_array(columns, dtype, n, *shape), f"a column of {dtype}{[n, *shape]}", columns, "3.2")
        return list(columns)
    if kind not in ("Dict", "Tuple"):
        expect(type(columns) is list and len(columns) == n, f"a list of {n} {kind} values", columns, "3.2")
        return columns
    parts = _parts(space)
    if kind == "Dict":
        fits = isinstance(columns, dict) and columns.keys() >= parts.keys()
        expect(fits, f"a map of columns with the keys {list(parts)}", columns, "3.2")
    else:
        fits = type(columns) is list and len(columns) == len(parts)
        expect(fits, f"a list of {len(parts)} columns", columns, "3.2")
    rows = {key: split(part, columns[key], n) for key, part in parts.items()}
    return [_each_part(space, lambda key, _: rows[key][i]) for i in range(n)]  # noqa: B023


def leaves(space: Space) -> dict[Path, tuple[np.dtype, tuple[int, ...]] | None]:
    """Return the dtype and shape of each column of a space by its path, or None if it is no array."""
    parts = leaf_spaces(space).items()
    return {path: _layout(part) if part["type"] in _ARRAY_SPACES else None for path, part in parts}


def leaf_spaces(space: Space, path: Path = ()) -> dict[Path, Space]:
    """Return the space of each column by its path."""
    if space["type"] not in ("Dict", "Tuple"):
        return {path: space}
    parts = _parts(space).items()
    return dict(each for key, part in parts for each in leaf_spaces(part, (*path, key)).items())


def by_path(space: Space, columns: Any) -> dict[Path, Any]:
    """The reverse of `nest`."""
    return {path: functools.reduce(operator.getitem, path, columns) for path in leaves(space)}


def nest(space: Space, columns: dict[Path, Any], path: Path = ()) -> Any:
    """Return columns, given by their paths, in the shape of their space."""
    if space["type"] not in ("Dict", "Tuple"):
        return columns.get(path)
    return _each_part(space, lambda key, part: nest(part, columns, (*path, key)), list)


def map_arrays(columns: Any, function: Callable[[np.ndarray], Any]) -> Any:
    """Return `columns` with `function` applied to each array column. Skips the check if there is none."""
    found = False

    def walk(value: Any) -> Any:
        nonlocal found
        if isinstance(value, np.ndarray) and value.size:
            found = True
            return function(value)
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return [walk(item) for item in value] if isinstance(value, list) else value

    result = walk(columns)
    if not found:
        raise Skip("the action space has no array column")
    return result


def split_infos(infos: Any, n: int) -> list[dict[Any, Any]]:
    """Check either form of `infos`, and return one map per row."""
    if not isinstance(infos, dict):
        expect(infos is None or is_list(infos, dict, n), f"`infos` as {n} maps, or as columns", infos, "3.3")
        return infos or [{} for _ in range(n)]
    result: list[dict[Any, Any]] = [{} for _ in range(n)]
    for key, column in infos.items():
        fields = column if isinstance(column, dict) else {"array": column}
        rows = list(range(n)) if fields.get("rows") is None else fields["rows"]
        ascending = is_list(rows, int) and rows == sorted(set(rows) & set(range(n)))
        expect(ascending, f"`rows` as a list, ascending and below {n}", {key: column}, "3.3")
        values: Any = fields.get("values")
        if isinstance(fields.get("columns"), dict):
            values = split_infos(fields["columns"], len(rows))
        elif isinstance(fields.get("array"), np.ndarray) and fields["array"].ndim:
            values = list(fields["array"])
        fits = type(values) is list and len(values) == len(rows)
        expect(fits, f"an info column with {len(rows)} rows", {key: column}, "3.3")
        for row, value in zip(rows, values, strict=True):
            result[row][key] = value
    return result
