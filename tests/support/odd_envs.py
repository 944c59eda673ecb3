"""Envs with unusual generators, seeds or sizes."""

import random

import gymnasium as gym
import numpy as np


class OwnGenerator(gym.Env):
    """It keeps another kind of generator in `np_random`. Its normal draws leave one cached."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, kind=np.random.RandomState):
        self._kind = kind

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = self._kind(seed)
        self._steps = 0
        return self._draw(), {}

    def step(self, action):
        self._steps += 1
        return self._draw(), 1.0, self._steps == 4, False, {}

    def _draw(self):
        rng = self.np_random
        return np.array([rng.gauss(0, 1) if isinstance(rng, random.Random) else rng.normal()])


class Scenes(gym.Env):
    """A seed is the number of a scene, which later resets keep. It shows that, and a random number."""

    observation_space = gym.spaces.Box(0, 10, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)
    _scene = 0

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed > 9:
            raise ValueError(f"there is no scene {seed}")
        super().reset(seed=seed)
        self._scene = self._scene if seed is None else seed
        return self.step(0)[0], {}

    def step(self, action):
        return np.array([self._scene, self.np_random.random()]), 1.0, False, False, {}


class Bulky(gym.Env):
    """The action 1 gives an info of 100 MiB."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {"map": np.zeros(100 << 20, np.uint8)} if action else {}
