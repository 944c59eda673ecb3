"""An example of a costly simulator: slow to start, one instance per process, and with a port of its own.

Serve it with `zmqvec serve --config server/worker.toml`. The task is to push a sled to the origin.
"""

import os
import time

import gymnasium as gym
import numpy as np

# Real engines read such variables when they are imported. The worker sets them before that.
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "none")
PORT = int(os.environ.get("SIM_PORT", "9000"))


class Sled(gym.Env):
    """Observes position and speed; the action is a force."""

    _running = False

    def __init__(self, start_seconds=2.0, friction=0.1):
        if Sled._running:
            raise RuntimeError("the engine allows one instance per process; set envs_per_process = 1")
        Sled._running = True
        print(f"starting the engine on GPU {GPU}, port {PORT}")  # This goes to the worker's log.
        time.sleep(start_seconds)
        self.friction = friction
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._position, self._speed, self._steps = self.np_random.uniform(-1, 1), 0.0, 0
        return self._observe(), {"slot": int(os.environ.get("ZMQVEC_SLOT", "0")), "port": PORT}

    def step(self, action):
        self._speed += 0.1 * float(np.clip(action[0], -1, 1)) - self.friction * self._speed
        self._position += 0.1 * self._speed
        self._steps += 1
        return self._observe(), -abs(self._position), False, self._steps >= 200, {}

    def _observe(self):
        return np.array([self._position, self._speed], np.float32)

    def close(self):
        Sled._running = False
