"""Envs that each hold a run up in one way. `zmqvec run --seed 0` gives env `i` the seed `i`."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Idle(gym.Env):
    """Does nothing, and never ends."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, False, False, self.work() or {}

    def observe(self):
        return 0

    def work(self):
        """Take the step's time, and return its info."""


class Heavy(Idle):
    def work(self):
        time.sleep(0.1)


class OneStraggler(Idle):
    def work(self):
        time.sleep(0.15 * (self.np_random_seed == 2))


class SlowToStart(Idle):
    """The first step of env 0 is slow, as if it compiled something."""

    warm = False

    def work(self):
        time.sleep(0.01 if self.warm or self.np_random_seed else 1)
        self.warm = True


class Noise(Idle):
    observation_space = spaces.Box(0, 255, (50_000,), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 256, 50_000, np.uint8)


class Talkative(Idle):
    """Its info is made once, so that all its cost is zmqvec's."""

    info = {f"joint {number}": f"at {number}" for number in range(1500)}  # noqa: RUF012

    def work(self):
        return self.info


class NoiseInInfos(Idle):
    def work(self):
        return {"depth": self.np_random.integers(0, 256, 50_000, np.uint8)}
