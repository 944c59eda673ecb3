"""The figures of the episodes that `zmqvec run` counts."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np


class _Figures(NamedTuple):
    """Of some episodes. Where a reward is an array, so is each figure of the returns."""

    episodes: int = 0
    steps: int = 0
    total: Any = 0.0
    least: Any = math.inf
    most: Any = -math.inf

    @classmethod
    def of(cls, returns: np.ndarray, lengths: np.ndarray) -> _Figures:
        return cls(len(returns), int(lengths.sum()), returns.sum(0), returns.min(0), returns.max(0))

    def plus(self, other: _Figures) -> _Figures:
        return _Figures(
            self.episodes + other.episodes,
            self.steps + other.steps,
            self.total + other.total,
            np.fmin(self.least, other.least),
            np.fmax(self.most, other.most),
        )


class Episodes:
    """Counts every episode that ends. The step after an episode's end is a reset.

    Attributes:
        wanted: How many episodes end the run, if any number does.
        ended: How many have ended so far, less those that can never count.
    """

    wanted: int | None = None

    def __init__(self, num_envs: int) -> None:
        self._returns: np.ndarray = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, int)
        self._counted, self.ended = _Figures(), 0

    def add(self, rewards: np.ndarray, done: np.ndarray, lost: Any = None) -> None:
        """Add a step. `lost` marks the envs whose episode a failure has cut short."""
        if rewards.shape != self._returns.shape:  # The first real reward settles the shape.
            self._returns = np.zeros(rewards.shape)
        self._returns += rewards
        self._lengths += 1
        if done.any():
            if len(envs := np.flatnonzero(done if lost is None else done & ~lost)):
                self._count(envs)
            self._returns[done], self._lengths[done] = 0, -1

    def _count(self, envs: np.ndarray) -> None:
        self._counted = self._counted.plus(_Figures.of(self._returns[envs], self._lengths[envs]))
        self.ended += len(envs)

    def summary(self) -> dict[str, Any]:
        counted = self._counted
        count = counted.episodes or math.nan
        figures = {
            "mean_return": counted.total / count,
            "min_return": counted.least,
            "max_return": counted.most,
            "mean_length": counted.steps / count,
        }
        finite = {
            name: np.where(np.isfinite(value), np.asarray(value, object), None).tolist()  # type: ignore[call-overload]
            for name, value in figures.items()
        }
        return {"episodes": counted.episodes} | finite


class EvenEpisodes(Episodes):
    """Counts in rounds: each env's first episode, then each env's second, and so on.

    Short episodes end sooner, so those that end within some time are no fair sample. A round counts only
    once its longest episode has ended. If `wanted` leaves the last round short, it has the first envs.
    """

    def __init__(self, num_envs: int, wanted: int | None) -> None:
        super().__init__(num_envs)
        self.wanted, self._rounds = wanted, np.zeros(num_envs, int)  # Each env's present one.
        self._open = defaultdict[int, _Figures](_Figures)
        self._next = 0  # The first round that does not count yet.

    def _count(self, envs: np.ndarray) -> None:
        rounds = self._rounds[envs]
        self._rounds[envs] += 1
        for number in set(rounds.tolist()):
            if len(own := envs[(rounds == number) & (envs < self._size_of(number))]):
                figures = _Figures.of(self._returns[own], self._lengths[own])
                self._open[number], self.ended = self._open[number].plus(figures), self.ended + len(own)
        while 0 < self._size_of(self._next) == self._open[self._next].episodes:
            self._counted, self._next = self._counted.plus(self._open.pop(self._next)), self._next + 1

    def _size_of(self, number: int) -> int:
        """Return how many envs have an episode in that round."""
        size = len(self._rounds)
        return size if self.wanted is None else min(size, self.wanted - number * size)

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"episodes_wanted": self.wanted}
