"""The env that the habits are added to, and the reference that they are compared with."""

import contextlib
import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    """Episodes of five steps that observe one number."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(3)
    t = action = 0

    def begin(self):
        pass

    def value(self):
        return self.t

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return np.array([self.value()], float), {}

    def step(self, action):
        self.t, self.action = self.t + 1, int(action)
        return np.array([self.value()], float), 1.0, self.t >= 5, False, {}


class SeedsGlobals(gym.Wrapper):
    """Does what zmqvec adds to a process for each env: a seeded reset also seeds the global generators."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        return self.env.reset(seed=seed, options=options)


def process_each(factories, **options):
    wrapped = [lambda make=make: SeedsGlobals(make()) for make in factories]
    first = []

    def no_trial(make):
        """AsyncVectorEnv builds one env here to read its spaces, which would leave its marks."""
        return lambda: make() if first else first.append(0) or Toy()

    return gym.vector.AsyncVectorEnv([no_trial(wrapped[0]), *wrapped[1:]], context="fork", **options)


def go(envs, steps, start=0):
    """Return each env's observations in some steps. Neighbours get different actions."""
    count = envs.num_envs
    rows = [envs.step((np.arange(count) % 3 + t) % 3)[0][:, 0] for t in range(start, start + steps)]
    return np.transpose(rows).tolist()


def play(envs, steps=14):
    """Return each env's observations from a seeded reset on, and close the envs."""
    with contextlib.closing(envs):
        first = envs.reset(seed=[number % 3 for number in range(envs.num_envs)])[0].tolist()
        return [own + rest for own, rest in zip(first, go(envs, steps), strict=True)]
