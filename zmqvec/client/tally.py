"""Each batch's counts and seconds, for `stats()`, for balancing the pool and for spacing checkpoints."""

from __future__ import annotations

import itertools
from operator import itemgetter

import numpy as np

from zmqvec.table.spans import Partition, Span
from zmqvec.table.steps import Steps

_RECENT_STEPS = 256


class Tally:
    """Steps are added up only now and then, which is cheaper."""

    def __init__(self, partition: Partition) -> None:
        self._counts = np.zeros((4, partition.num_batches), np.int64)
        self.restarts, self.replayed, self.truncated, self.moves = self._counts
        self._sizes = partition.sizes
        self._sums = np.zeros((3, partition.num_batches))  # Env steps, seconds in the envs, and in all.
        self._recent: list[tuple[Span, bool, bytes, float]] = []

    def add(self, steps: Steps, stepped: bool, seconds: float) -> None:
        """Count a step, or else a reset, that took `seconds` from its request to its reply."""
        self._recent.append((steps.span, stepped, steps.seconds, seconds))
        if len(self._recent) >= _RECENT_STEPS:
            self._sums, self._recent = self.sums(), []

    def hand_down(self, heirs: list[int], sizes: list[int]) -> None:
        """Give each batch's figures to one of a new partition, so that their sums never fall."""
        counts, sums = np.zeros((4, len(sizes)), np.int64), np.zeros((3, len(sizes)))
        np.add.at(counts.T, heirs, self._counts.T)
        np.add.at(sums.T, heirs, self.sums().T)
        self._counts, self._sums, self._recent, self._sizes = counts, sums, [], np.array(sizes)
        self.restarts, self.replayed, self.truncated, self.moves = counts

    def env_seconds(self) -> np.ndarray:
        self._sums, self._recent = self.sums(), []
        return self._sums[1]

    def sums(self) -> np.ndarray:
        """Return each batch's env steps, its seconds in the envs, and its seconds in all."""
        sums = self._sums.copy()
        for span, run in itertools.groupby(sorted(self._recent, key=lambda each: id(each[0])), itemgetter(0)):
            _, stepped, in_envs, in_all = zip(*run, strict=True)
            rows = self._sizes[span.batch_index] if span.whole else len(span)
            sums[0, span.batch_index] += sum(stepped) * rows
            with np.errstate(all="ignore"):  # A worker measured these.
                sums[1, span.batch_index] += np.frombuffer(b"".join(in_envs)).reshape(len(in_all), -1).sum(0)
            sums[2, span.batch_index] += sum(in_all)
        return sums
