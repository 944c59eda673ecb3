"""A CartPole whose steps take time and no CPU, so that more workers are faster even on a small machine."""

import os
import time

import gymnasium as gym

STEP_SECONDS = 0.005


class WaitingCartPole(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        if os.environ.get("WAITING_ENV_BROKEN"):
            raise RuntimeError("this build of the simulator cannot step")
        time.sleep(STEP_SECONDS)
        return super().step(action)
