"""Envs that draw from generators which no instance holds."""

import gymnasium as gym
import numpy as np

FIXED, FRESH = np.random.default_rng(0), np.random.RandomState()


class OldDraws:
    observation_space, action_space = gym.spaces.Box(0, 1, (2,), float), gym.spaces.Discrete(1)
    rng = np.random.RandomState()

    def reset(self):
        return np.array([self.rng.rand(), FRESH.rand()])

    def step(self, action):
        return self.reset(), 0.0, False, {}


class Draws(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,), float), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return FIXED.random(1), {}


def draw(shape):
    return FIXED.random(shape)


def sync_draws(num_envs):
    return gym.vector.SyncVectorEnv([Draws] * num_envs)
