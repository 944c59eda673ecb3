"""Envs with state that outlives an episode, in the places where a snapshot can and cannot reach it."""

import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.support.faulty_envs import Trap


class Climber(gym.Env):
    """Observes `[episodes, steps in this one, level, a sum of all that has ever happened]`.

    Args:
        length: Steps in an episode; by default 2 to 6, at random.
        source: Where else it draws from: "globals", or "entropy", which nothing can repeat.
        trap: The path of a `Trap`.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length=None, source=None, trap=None):
        self._length, self._source, self._trap = length, source, trap
        self.episodes = self.steps = self.level = 0
        self.total = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.steps = self.episodes + 1, 0
        self._end = self._length or int(self.np_random.integers(2, 7))
        self.total += (options or {}).get("bonus", 0)
        return self._observe(), {}

    def step(self, action):
        if self._trap:
            Trap(self._trap).spring(self.steps + 1)
        self.steps += 1
        self.total += int(action) + self.level + self.np_random.random()
        if self._source == "globals":
            self.total += random.random() + np.random.random()
        if self._source == "entropy":
            self.total += np.random.default_rng().random()
        return self._observe(), self.total, self.steps == self._end, False, {}

    def promote(self, levels):
        self.level += levels[0]

    def action_masks(self):
        return np.arange(3) != self.steps % 3

    def _observe(self):
        return np.array([self.episodes, self.steps, self.level, self.total])


def normalised(**kwargs):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Climber(**kwargs)))


class Opaque(Climber):
    """It holds something that cannot be captured."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.world = (number for number in range(3))


class Tuned(Climber):
    """Each way to change it is awkward to do again."""

    @property
    def end(self):
        return self._end

    @end.setter
    def end(self, step):
        self._end = min(step, self._end)  # A new env has none.

    def promote_and_tell(self):
        self.level += 1
        return [0] * (1 << 21)  # Too many values for a message.

    def read_level(self, path):
        self.level = int(Path(path).read_text())


class Fragile(gym.Wrapper):
    """Its `__snapshot__` does what the file `orders` says: "slow", "hang", "abort" or "raise"."""

    def __init__(self, orders, **kwargs):
        super().__init__(Climber(**kwargs))
        self.part = _FragilePart(orders)


class _FragilePart:
    def __init__(self, orders):
        self._orders = Path(orders)

    def __snapshot__(self):
        with open(f"{self._orders}.count", "a") as count:
            count.write(".")
        order = self._orders.read_text()
        if order == "abort":
            os.kill(os.getpid(), 9)
        if order == "raise":
            raise ValueError("not now")
        time.sleep({"slow": 1.5, "hang": 600}.get(order, 0))

    def __restore__(self, state):
        pass
