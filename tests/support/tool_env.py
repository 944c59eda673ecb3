"""An env that misbehaves on request, and tells what its process was given."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.support.workers import wait_until

TOOL = "tests.support.tool_env:Tool"
CRASH, HANG, RAISE = 1, 2, 3
SEEN_AT_IMPORT = {
    name: value for name, value in os.environ.items() if name.startswith(("SIM_", "ZMQVEC_SLOT"))
}


class Tool(gym.Env):
    """Observes its step count. `gate` names a file that its constructor waits for."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = gym.spaces.Discrete(1)  # So that sampled actions do no harm.

    def __init__(self, gain=1, size=1, gate=None, say=None, render_mode=None):
        self.observation_space = gym.spaces.Box(0, np.inf, (size,))
        self.gain, self.render_mode, self.pid, self.seen = gain, render_mode, os.getpid(), SEEN_AT_IMPORT
        self._count = 0
        if say:
            print(say)
        if gate:
            wait_until(Path(gate).exists, "the gate", 100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._count = 0
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        if action == CRASH:
            os._exit(3)
        if action == HANG:
            time.sleep(100)
        if action == RAISE:
            raise RuntimeError("the engine broke")
        self._count += 1
        return np.full(self.observation_space.shape, self._count, np.float32), self.gain, False, False, {}

    def double(self):
        self.gain *= 2
        return self.gain

    def render(self):
        return np.full((31, 45, 3), (200, 0, min(255, 20 * self._count)), np.uint8)


def noisy(render_mode=None):
    return Tool(say="a banner", render_mode=render_mode)
