"""The return of each env's episode so far, from which a worker counts episodes and their returns."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from zmqvec.envs.results import Results


class Returns:
    """Reads only a step's rewards and flags, so it is the same for every kind of batch and autoreset mode.

    A reward that is an array counts as the sum of its parts.
    """

    def __init__(self, size: int) -> None:
        self._running = np.zeros(size)
        self._everyone = range(size)
        self._lost: set[int] = set()

    def so_far(self, env: int) -> float:
        return float(self._running[env])

    def begin(self, envs: Sequence[int], earned: float = 0.0) -> None:
        """Start the episodes of `envs`, or take them up at a point where they had `earned` this much."""
        self._running[envs] = earned
        self._lost.difference_update(envs)

    def lose(self, envs: Sequence[int]) -> None:
        """Leave out the present episodes of `envs`, which a failure cut short."""
        self._lost.update(envs)

    def add_step(self, envs: Sequence[int], out: Results) -> list[float] | None:
        """Add a step, with a row for each of `envs`. Return the returns of the episodes that it ended."""
        running, whole, rewards = self._running, envs == self._everyone, out.rewards
        try:
            if out.odd_rewards:
                rewards = np.zeros(len(rewards))
                rewards[[*out.odd_rewards]] = [*map(np.sum, out.odd_rewards.values())]
            elif rewards.ndim > 1:
                rewards = rewards.reshape(len(rewards), -1).sum(1)
            if whole:
                running += rewards
            else:
                running[envs] += rewards
        except (FloatingPointError, RuntimeWarning):
            pass  # Infinite rewards, in a process that has made NumPy's warnings errors.
        if 1 not in out.terminations.tobytes() and 1 not in out.truncations.tobytes():
            return None  # Several times quicker than NumPy's `any`.
        (rows,) = (out.terminations | out.truncations).nonzero()
        ended = rows if whole else np.asarray(envs)[rows]
        finished: list[float] = running[ended].tolist()
        running[ended] = 0.0
        if self._lost:
            finished = [own for env, own in zip(ended, finished, strict=True) if env not in self._lost]
            self._lost.difference_update(ended)
        return finished


def finite_sum(returns: list[float]) -> float:
    """Add up the returns that are finite, since one that is not would spoil a running total for good."""
    total = sum(returns)
    return total if math.isfinite(total) else sum(filter(math.isfinite, returns))
