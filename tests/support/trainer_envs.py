"""Envs with state that outlives an episode, for the trainers' tests."""

import gymnasium as gym
import numpy as np


def normalised_cartpole():
    env = gym.make("CartPole-v1", max_episode_steps=40)
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


class Masked(gym.Env):
    """Asking for its mask draws a new one, so a call that is lost or repeated shows ever after."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(4)

    def __init__(self):
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.mask = self.episodes + 1, np.ones(4, bool)
        return self._observe(), {"episodes": self.episodes}

    def action_masks(self):
        self.mask = np.arange(4) != self.np_random.integers(4)
        return self.mask

    def step(self, action):
        assert self.mask[action]
        return self._observe(), float(action), bool(self.np_random.random() < 0.1), False, {}

    def _observe(self):
        return np.array([self.episodes / 10, self.np_random.random()], np.float32)
