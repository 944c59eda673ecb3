"""Naming some of a vector's envs, in all the forms that a step needs, so that no step loops over batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# Sets are integers, whose bit `n` stands for batch or env `n`. A union or a difference is then one operation.
BatchSet = int
EnvSet = int

_CACHED_SPANS, _CACHED_ROWS = 4096, 1 << 20


def members(bits: int) -> Iterator[int]:
    """Yield the numbers in a BatchSet or an EnvSet, in ascending order."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def last(bits: int) -> int:
    """Return the highest number in a set, which is often its only one."""
    return bits.bit_length() - 1


def renumbered(bits: BatchSet, numbers: dict[int, int]) -> BatchSet:
    return sum(1 << numbers[number] for number in members(bits))


@dataclass(slots=True, eq=False)
class Span:
    """Some envs, in an order. A `Partition` makes it, and it is shared, so nothing may change it."""

    ids: np.ndarray
    index: slice | np.ndarray  # Picks these envs from a column; a slice if they are consecutive.
    envs: EnvSet
    batches: BatchSet  # Those that hold any of the envs.
    batch_index: slice | np.ndarray  # Picks those batches from an array with an item for each batch.
    whole: BatchSet  # Those of them whose envs are all here, in ascending order.

    def __len__(self) -> int:
        return len(self.ids)

    def locate(self, inner: Span) -> Any:
        """Return an index that picks the envs of `inner` from a column with a row for each of ours."""
        if inner is self:
            return slice(0, len(self.ids))
        if type(self.index) is not slice:
            order = self.ids.argsort()
            return order[self.ids.searchsorted(inner.ids, sorter=order)]
        start = self.index.start
        if type(inner.index) is slice:
            return slice(inner.index.start - start, inner.index.stop - start)
        return inner.ids - start


class Partition:
    """How envs are divided into batches: batch `n` has the next `sizes[n]` env ids, perhaps none."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.divide(sizes)

    def divide(self, sizes: Sequence[int]) -> None:
        """Divide the envs anew. Of an earlier Span, only `ids`, `index` and `envs` are then still true."""
        self.sizes = np.array(sizes, np.int64)
        self.starts = [0, *itertools.accumulate(sizes)]
        self.num_batches, self.num_envs = len(sizes), self.starts[-1]
        self.batch_of = np.repeat(np.arange(len(sizes)), sizes)
        self._ids = np.arange(self.num_envs)
        self._cache: dict[BatchSet | bytes, Span] = {}
        self._cached_rows = 0

    def span(self, batches: BatchSet) -> Span:
        """Return all envs of these batches, in ascending order."""
        if (span := self._cache.get(batches)) is None:
            numbers, starts, envs = [*members(batches)], self.starts, 0
            for number in numbers:
                envs |= (1 << starts[number + 1]) - (1 << starts[number])
            first, stop = (starts[numbers[0]], starts[numbers[-1] + 1]) if numbers else (0, 0)
            index: Any = slice(first, stop)
            if envs.bit_count() < stop - first:
                index = np.concatenate([self._ids[starts[n] : starts[n + 1]] for n in numbers])
            span = Span(self._ids[index], index, envs, batches, _index(numbers), batches)
            self._remember(batches, span)
        return span

    def select(self, ids: np.ndarray) -> Span:
        """Return these envs, in this order. Raises ValueError unless they are distinct ids of this vector."""
        ids = ids.astype(np.int64)
        if (span := self._cache.get(key := ids.tobytes())) is None:
            self._remember(key, span := self._select(ids))
        return span

    def _select(self, ids: np.ndarray) -> Span:
        listed = ids.tolist()
        if listed and not 0 <= min(listed) <= max(listed) < self.num_envs:
            outside = next(env for env in listed if not 0 <= env < self.num_envs)
            raise ValueError(f"env_ids must be from 0 to {self.num_envs - 1}, got {outside}")
        numbers = self.batch_of[ids].tolist()
        around = self.span(sum(1 << number for number in set(numbers)))
        if around.ids.tolist() == listed:
            return around
        if len(set(listed)) < len(listed):
            raise ValueError(f"env_ids must not repeat an env, got {listed}")
        chosen: dict[int, list[int]] = {}
        for number, env in zip(numbers, listed, strict=True):
            chosen.setdefault(number, []).append(env)
        whole = sum(1 << number for number, own in chosen.items() if own == [*self.envs_of(number)])
        envs = sum(1 << env for env in listed)
        return Span(ids, _index(listed), envs, around.batches, around.batch_index, whole)

    def _remember(self, key: BatchSet | bytes, span: Span) -> None:
        self._cached_rows += len(span.ids)
        if len(self._cache) >= _CACHED_SPANS or self._cached_rows > _CACHED_ROWS:
            self._cache.clear()
            self._cached_rows = len(span.ids)
        self._cache[key] = span

    def of_envs(self, envs: EnvSet) -> Span:
        return self.select(np.array([*members(envs)], np.int64))

    def envs_of(self, batch: int) -> range:
        return range(self.starts[batch], self.starts[batch + 1])

    def part(self, span: Span, batch: int) -> Span:
        """Return the envs of `span` that lie in one batch, in their order."""
        if span.whole >> batch & 1:
            return self.span(1 << batch)
        return self.select(span.ids[self.batch_of[span.ids] == batch])

    def union(self, spans: Sequence[Span]) -> Span:
        """Return the envs of spans that share none, in ascending order if there are several."""
        if len(spans) == 1:
            return spans[0]
        batches = whole = 0
        for span in spans:
            batches, whole = batches | span.batches, whole | span.whole
        if batches == whole:
            return self.span(batches)
        return self.select(np.sort(np.concatenate([span.ids for span in spans])))


def _index(numbers: list[int]) -> slice | np.ndarray:
    first = numbers[0] if numbers else 0
    stop = first + len(numbers)
    return slice(first, stop) if numbers == [*range(first, stop)] else np.array(numbers)
