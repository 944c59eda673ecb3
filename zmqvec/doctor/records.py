"""What an env gave at one reset or step, and the first difference between two runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

_MAX_KEPT_BYTES = 8192  # Of a larger array, only a digest is kept.


class Record(NamedTuple):
    when: str
    values: dict[str, Any]  # By a path such as `observation['goal']`.

    def without(self, paths: set[str]) -> Record:
        return Record(self.when, {path: value for path, value in self.values.items() if path not in paths})


class Digest(NamedTuple):
    shape: tuple[int, ...]
    text: str


def record(when: str, **values: Any) -> Record:
    return Record(when, {path: leaf for name, value in values.items() for path, leaf in _leaves(name, value)})


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{path}[{key!r}]", item)
    elif isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        for index, item in enumerate(np.atleast_1d(value) if isinstance(value, np.ndarray) else value):
            yield from _leaves(f"{path}[{index}]", item)
    elif (array := np.array(value)).dtype.hasobject:
        yield path, np.array(type(value).__name__)  # Its repr may hold an address.
    elif array.nbytes > _MAX_KEPT_BYTES:
        yield path, Digest(array.shape, xxhash.xxh3_64_hexdigest(array.tobytes()))
    else:
        yield path, array


def first_difference(expected: Sequence[Record], got: Sequence[Record]) -> str | None:
    for ours, theirs in zip(expected, got, strict=True):
        for path in {**ours.values, **theirs.values}:
            if path.startswith("info") and path not in ours.values:
                continue  # It differs between any two runs.
            if difference := _difference(path, ours.values.get(path), theirs.values.get(path)):
                return f"at {ours.when}, {difference}"
    return None


def differing_infos(expected: Record, got: Record) -> set[str]:
    paths = [path for path in expected.values if path.startswith("info")]
    return {path for path in paths if _difference(path, expected.values[path], got.values.get(path))}


def _difference(path: str, expected: Any, got: Any) -> str | None:
    if expected is None or got is None:
        return f"{path} was there in only one of the two runs"
    if expected.shape != got.shape:
        return f"{path} had the shape {got.shape} and not {expected.shape}"
    if isinstance(expected, Digest) or isinstance(got, Digest):
        return None if type(expected) is type(got) and expected == got else f"{path} had other values"
    if expected.tobytes() == got.tobytes():
        return None
    for index in np.ndindex(expected.shape):
        if repr(was := expected[index].item()) != repr(now := got[index].item()):  # So that NaN equals NaN.
            return f"{path}{list(index) if index else ''} was {now!r} and not {was!r}"
    return None
