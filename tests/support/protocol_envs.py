"""Envs for testing workers from outside. This file also runs on Python 3.8."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Sampler(gym.Env):
    """Refuses actions outside its space, and gives observations that depend on every action so far."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, make_space, render_mode=None):
        self.observation_space, self.action_space = make_space(), make_space()
        self.render_mode = render_mode

    def observe(self, salt=0):
        self.observation_space.seed(int(self.np_random.integers(2**30)) + salt)
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"start": True}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not in {self.action_space}")
        choice = int(action["pair"][0])
        return self.observe(choice + 1), choice, False, False, {"choice": choice, "nested": {"x": np.ones(2)}}

    def render(self):
        return np.zeros((4, 5, 3), np.uint8)


def _fixed_parts():
    return {
        "pair": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])]),
        "image": spaces.Box(0, 255, (48, 64, 3), np.uint8),
        "force": spaces.Box(np.float32([-np.inf, 5]), np.float32([np.inf, 6])),
        "dials": spaces.MultiDiscrete([2, 5], start=[1, -2]),
        "word": spaces.Text(5, charset="abc"),
    }


def nested(render_mode=None):
    return Sampler(lambda: spaces.Dict(_fixed_parts()), render_mode)


def every_space(render_mode=None):
    def make_space():
        return spaces.Dict(
            **_fixed_parts(),
            either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
            items=spaces.Sequence(spaces.Discrete(4)),
            rows=spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
            graph=spaces.Graph(spaces.Box(0, 1, (2,)), None),
        )

    return Sampler(make_space, render_mode)


class Mixed(gym.Env):
    """Has small, large and text leaves, three kinds of info, and vector rewards."""

    action_space = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]))

    def __init__(self, render_mode=None, vectors=False):
        self.observation_space = spaces.Dict(
            count=spaces.Discrete(1000),
            image=spaces.Box(0, 255, (128, 128), np.uint8),
            word=spaces.Text(3, charset="a"),
        )
        self.vectors = vectors

    def observe(self):
        image = np.full((128, 128), self.count % 256, np.uint8)
        return {"count": self.count, "image": image, "word": "a" * (1 + self.count % 3)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = int(self.np_random.integers(500))
        return self.observe(), {}

    def step(self, action):
        self.count = (self.count + 1 + int(np.sum(action["pair"][0]))) % 1000
        infos = [{"count": self.count}, {"half": np.float32(0.5), "pair": np.full(2, self.count)}, {"a": "b"}]
        reward = np.array([1.0, self.count]) if self.vectors else float(self.count)
        return self.observe(), reward, False, False, infos[self.count % 3]


def mixed_vectors(render_mode=None):
    return Mixed(vectors=True)


class OldCounter:
    """Has old Gym's API. Action 1 ends the episode, 2 hits a time limit, and 3 raises."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(1)  # So that sampled actions do none of those.
    count = 0

    def seed(self, seed):
        self.count = seed % 1000

    def reset(self):
        return [self.count]

    def step(self, action):
        if action == 3:
            raise KeyError("no such lever")
        self.count += 1
        return [self.count], 1, action > 0, {"TimeLimit.truncated": action == 2, "handle": range(2)}

    def close(self):
        pass
