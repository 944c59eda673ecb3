"""The return of each env's episode so far, from which a worker counts episodes and their returns."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from zmqvec.envs.loop import add_rewards
from zmqvec.envs.output import Output


class Returns:
    """Reads only a step's rewards and flags, so it is the same for every kind of batch and autoreset mode.

    A reward that is an array counts as the sum of its parts.
    """

    def __init__(self, size: int) -> None:
        self._running = [0.0] * size
        self._lost: set[int] = set()

    def so_far(self, env: int) -> float:
        return self._running[env]

    def begin(self, envs: Sequence[int], earned: float = 0.0) -> None:
        """Start the episodes of `envs`, or take them up at a point where they had `earned` this much."""
        for env in envs:
            self._running[env] = float(earned)
        self._lost.difference_update(envs)

    def lose(self, envs: Sequence[int]) -> None:
        """Leave out the present episodes of `envs`, which a failure cut short."""
        self._lost.update(envs)

    def add_step(self, envs: Sequence[int], out: Output) -> Collection[float]:
        """Add a step, with a row for each of `envs`. Return the returns of the episodes that it ended."""
        rewards, terminations, truncations = out.outcomes
        if out.odd_rewards or rewards.ndim > 1:
            rewards = _summed(out).data
        ended = add_rewards(self._running, envs, rewards, terminations, truncations)
        if not self._lost:
            return ended.values()
        finished = [own for env, own in ended.items() if env not in self._lost]
        self._lost.difference_update(ended)
        return finished


def _summed(out: Output) -> np.ndarray:
    with np.errstate(all="ignore"):  # Rewards may be infinite.
        if not out.odd_rewards:
            return out.rewards.reshape(len(out.rewards), -1).sum(1)
        rewards = np.zeros(len(out.rewards))
        rewards[[*out.odd_rewards]] = [*map(np.sum, out.odd_rewards.values())]
        return rewards


def finite_sum(returns: Collection[float]) -> float:
    """Add up the returns that are finite, since one that is not would spoil a running total for good."""
    total = sum(returns)
    return total if math.isfinite(total) else sum(filter(math.isfinite, returns))
