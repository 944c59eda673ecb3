"""Each batch's counts and seconds, for `stats()`, for balancing the pool and for spacing checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from zmqvec.client.breakdown import Breakdown, Timing
from zmqvec.client.requests import Request
from zmqvec.table.spans import Partition, Span
from zmqvec.table.steps import SLOWEST, Steps

_RECENT_REPLIES = 256
# The rows of `Tally.sums`: env steps; then seconds in the envs, from request to reply, and as in `Breakdown`.
STEPS, IN_ENVS, IN_ALL, TRANSPORT, WAITING = range(5)


class Tally:
    """Replies are only noted as they come. Adding many up at once is cheaper, as the caches are then warm.

    Attributes:
        away: As in `Timing`. The client's loop keeps it up.
    """

    def __init__(self, partition: Partition, *, inline: bool) -> None:
        self.away = (0.0, 0.0)
        self._counts = np.zeros((4, partition.num_batches), np.int64)
        self.restarts, self.replayed, self.truncated, self.moves = self._counts
        self._sizes, self._breakdown = partition.sizes, Breakdown(inline=inline)
        self._sums = np.zeros((5, partition.num_batches))
        self._slowest: np.ndarray = np.zeros(partition.num_batches, SLOWEST)
        self._recent: list[tuple[Any, ...]] = []  # Timings, as plain tuples, which are quicker to make.

    def add(self, request: Request, steps: Steps, turns: int, now: float) -> None:
        """Note a reply that holds `turns` steps, before its call has taken it."""
        span, asked, sent, call = steps.span, request.span, request.sent_at, request.call
        assert call is not None
        number, ends_call = None if call.first_ready else call.number, call.waiting == span.batches
        self._recent.append(
            (span, asked, turns, steps.seconds, steps.slowest, sent, now, self.away, number, ends_call)
        )
        if len(self._recent) >= _RECENT_REPLIES:
            self._add_up()

    def sums(self) -> np.ndarray:
        """Return a column for each batch, with the rows that are named above."""
        self._add_up()
        return self._sums.copy()

    def slowest(self) -> list[tuple[int, float]]:
        """Return each batch's latest `slowest`, as its worker gave that."""
        self._add_up()
        return self._slowest.tolist()

    def hand_down(self, heirs: list[int], sizes: list[int]) -> None:
        """Give each batch's figures to one of a new partition, so that their sums never fall."""
        counts, sums = np.zeros((4, len(sizes)), np.int64), np.zeros((5, len(sizes)))
        np.add.at(counts.T, heirs, self._counts.T)
        np.add.at(sums.T, heirs, self.sums().T)
        self._counts, self._sums, self._sizes = counts, sums, np.array(sizes)
        self._slowest = np.zeros(len(sizes), SLOWEST)
        self.restarts, self.replayed, self.truncated, self.moves = counts

    def _add_up(self) -> None:
        timings, self._recent, sums = [*map(Timing._make, self._recent)], [], self._sums
        with np.errstate(all="ignore"):  # A worker measured the seconds in the envs.
            for span, (own,) in _by_span(zip(timings)):
                at, rows = span.batch_index, self._sizes[span.batch_index] if span.whole else len(span)
                sums[STEPS, at] += sum([each.turns for each in own]) * rows
                sums[IN_ENVS, at] += _in_envs(own).sum(0)
                sums[IN_ALL, at] += sum([each.came_at - each.sent_at for each in own])
            for span, (own, transport, rest) in _by_span(self._breakdown.split(timings)):
                at = span.batch_index
                sums[TRANSPORT, at] += sum(transport)
                sums[WAITING, at] += np.fmax(np.array(rest)[:, None] - np.fmax(_in_envs(own), 0), 0).sum(0)
                self._slowest[at] = np.frombuffer(own[-1].slowest or bytes(SLOWEST.itemsize), SLOWEST)


def _by_span(rows: Iterable[tuple[Any, ...]]) -> list[tuple[Span, list[tuple[Any, ...]]]]:
    """Group rows that begin with a Timing, and return each group's columns. The latest group comes last."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[0].span].append(row)
    ordered = sorted(groups.items(), key=lambda group: group[1][-1][0].came_at)
    return [(span, [*zip(*own, strict=True)]) for span, own in ordered]


def _in_envs(timings: Sequence[Timing]) -> np.ndarray:
    """Return the seconds in the envs, with a row for each reply and a column for each of its batches."""
    return np.frombuffer(b"".join([each.seconds for each in timings])).reshape(len(timings), -1)
