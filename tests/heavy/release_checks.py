"""What a client does in test_release.py, and the env that it does it to.

Both versions import this module, so it uses only the public API of the release. `python -m` runs the check
with the release's client.
"""

import json
import sys
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support import release
from tests.support.reference import assert_same, assert_same_rollout

ENV = "tests.heavy.release_checks:Drift"
NUM_ENVS = 6


class Drift(gym.Env):
    """A random walk. Every step draws a number, so one that is lost or repeated shows.

    Args:
        picture: "noise" or "plain" adds a large image to the observation. A plain one travels compressed.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, picture=None, render_mode=None):
        self.observation_space = state = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
        if picture:
            image = gym.spaces.Box(0, 255, (160, 160, 3), np.uint8)
            self.observation_space = gym.spaces.Dict(image=image, state=state)
        self.action_space = gym.spaces.Discrete(3)
        self.picture, self.render_mode = picture, render_mode
        self.metadata = self.metadata | {"on_release": release.holds(zmqvec.__file__)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position = 0, self.np_random.random()
        self.length = int(self.np_random.integers(4, 12))
        return self._observe(), {"length": self.length}

    def step(self, action):
        self.steps += 1
        self.position += int(action) - 1 + self.np_random.random()
        info = {"steps": self.steps, "position": self.position, "pair": np.float32([self.position, action])}
        if self.steps % 3 == 0:
            info |= {"note": f"step {self.steps}", "nested": {"even": self.steps % 2 == 0}}
        return self._observe(), self.position, self.steps == self.length, False, info

    def render(self):
        return np.full((4, 6, 3), self.steps, np.uint8)

    def _observe(self):
        state = np.float32([self.steps, self.position, self.length])
        if not self.picture:
            return state
        image = np.empty((160, 160, 3), np.uint8)
        image[:] = self.np_random.integers(0, 256, image.shape if self.picture == "noise" else 3, np.uint8)
        return {"image": image, "state": state}


def run(address, worker_is_release, keys=None):
    """Open, reset, step, render and close, on the default path and over ZeroMQ."""
    for picture, direct in ((None, True), ("noise", True), (None, False), ("noise", False), ("plain", False)):
        kwargs = {"picture": picture, "render_mode": "rgb_array"}
        reference = SyncVectorEnv([partial(Drift, **kwargs)] * NUM_ENVS)
        options = {"num_envs": NUM_ENVS, "processes": 2, "direct": direct, "keys": keys}
        with zmqvec.connect(address, env_kwargs=kwargs, **options) as envs:
            reference.metadata["on_release"] = worker_is_release  # The rollout compares the metadata too.
            assert assert_same_rollout(envs, reference, 25) > NUM_ENVS
            assert_same(envs.render(), reference.render())


if __name__ == "__main__":
    release.require_imported()
    run(**json.loads(sys.argv[1]))
