"""Envs with the habits that Gymnasium's and Stable-Baselines3's vector envs allow."""

import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Filming(gym.Env):
    """Takes `seconds` to write `path` in `close`. It draws with no render mode, and takes no options."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, path=None, seconds=0.0, in_thread=False, obs=0):
        self._path, self._seconds, self._in_thread, self._obs = path, seconds, in_thread, obs
        self.lock = threading.Lock()

    def reset(self, seed=None):
        return self._obs, {}

    def step(self, action):
        time.sleep(600 * action)
        return 0, 0.0, True, False, {}

    def render(self):
        return np.zeros((2, 2, 3), np.uint8)

    def close(self):
        threading.Thread(target=self._save).start() if self._in_thread else self._save()

    def _save(self):
        time.sleep(self._seconds)
        if self._path:
            Path(self._path).touch()


def normalised(**kwargs):
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1", **kwargs))
