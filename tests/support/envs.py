"""Small real envs for tests. A worker serves one as `tests.support.envs:Counter`."""

import os
import random
import threading
import time
from collections import OrderedDict

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes `[episodes, steps in this one, sum of its actions, a random number]`, and pays the action.

    Args:
        length: Steps in an episode. By default each episode draws 2 to 6; long ones end as truncated.
        tag: Reported in every info and drawn in every frame, to tell the envs apart.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    POISON = 99  # An action that raises.

    def __init__(self, length=None, tag=0, render_mode=None):
        self.observation_space = spaces.Box(0, 2**40, (4,), np.int64)
        self.action_space = spaces.Discrete(10)
        self.length, self.tag, self.render_mode = length, tag, render_mode
        self.episodes = self.steps = self.total = 0
        self.gate = None  # While this is the path of a missing file, `reset` and `step` wait.
        self.lock = threading.Lock()  # Cannot be sent.
        self.threads = {threading.get_ident()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._enter()
        self.options = options
        self.episodes, self.steps, self.total = self.episodes + 1, 0, 0
        self.limit = self.length or int(self.np_random.integers(2, 7))
        return self._observe(), {"tag": self.tag, "limit": self.limit}

    def step(self, action):
        self._enter()
        if action == self.POISON:
            raise ZeroDivisionError("the action was poison")
        self.steps, self.total = self.steps + 1, self.total + int(action)
        over = self.steps >= self.limit
        info = {"tag": self.tag, "steps": self.steps}
        return self._observe(), float(action), over and self.limit < 5, over and self.limit >= 5, info

    def render(self):
        self._enter()
        return np.full((4, 6, 3), (self.tag, self.steps, 255), np.uint8)

    def describe(self, *args, **kwargs):
        return self.tag, args, kwargs

    def thread_ids(self):
        self._enter()
        return sorted(self.threads)

    def global_draws(self):
        return random.random(), np.random.random()

    def math_threads(self):
        return [os.environ.get(f"{library}_NUM_THREADS") for library in ("OMP", "OPENBLAS", "MKL")]

    def _observe(self):
        return np.array([self.episodes, self.steps, self.total, self.np_random.integers(2**40)])

    def _enter(self):
        self.threads.add(threading.get_ident())
        deadline = time.monotonic() + 60
        while self.gate and not os.path.exists(self.gate) and time.monotonic() < deadline:
            time.sleep(0.002)


def _box(*shape):
    return spaces.Box(-1, 1, shape, np.float32)


SPACES = {
    "box": lambda: spaces.Box(np.array([-np.inf, 0, -2]), np.array([np.inf, np.inf, 2]), dtype=np.float64),
    "scalar_box": _box,
    "half_box": lambda: spaces.Box(-1, 1, (2, 3), np.float16),
    "empty_box": lambda: _box(0),
    "discrete": lambda: spaces.Discrete(5, start=-2),
    "multi_discrete": lambda: spaces.MultiDiscrete([[2, 3], [4, 5]], np.int16, start=[[0, -1], [2, 3]]),
    "multi_binary": lambda: spaces.MultiBinary([2, 3]),
    "text": lambda: spaces.Text(9, min_length=0, charset="ab\0é😀"),
    "tuple": lambda: spaces.Tuple([spaces.Discrete(3), _box(2), spaces.Tuple([spaces.MultiBinary(2)])]),
    "dict": lambda: spaces.Dict(
        OrderedDict(z=_box(2), a=spaces.Dict(text=spaces.Text(4, charset="abc"), n=spaces.Discrete(3)))
    ),
    "sequence": lambda: spaces.Sequence(spaces.Dict(x=_box(2), n=spaces.Discrete(4))),
    "stacked_sequence": lambda: spaces.Sequence(_box(2), stack=True),
    "graph": lambda: spaces.Graph(_box(3), spaces.Discrete(4)),
    "one_of": lambda: spaces.OneOf([spaces.Discrete(3), _box(2), spaces.Text(3, charset="xyz")]),
}


class Sampler(gym.Env):
    """Observes samples of one of SPACES, and keeps the actions that it was given."""

    def __init__(self, space="box"):
        self.observation_space, self.action_space = SPACES[space](), SPACES[space]()
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self._observe(), {}

    def step(self, action):
        self.actions.append(action)
        return self._observe(), 1, self.np_random.random() < 0.3, False, {}

    def _observe(self):
        if isinstance(self.observation_space, spaces.Graph):
            return self.observation_space.sample(num_nodes=int(self.np_random.integers(1, 6)))
        return self.observation_space.sample()


class Puppet(gym.Env):
    """Returns whatever `obs`, `reward` and `info` were last set to."""

    def __init__(self):
        self.observation_space, self.action_space = _box(2), spaces.Discrete(2)
        self.obs, self.reward, self.info = np.zeros(2, np.float32), 0.0, {}

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, self.reward, False, False, self.info

    def report_lock(self):
        self.info = {"lock": threading.Lock(), "fine": 1}


class Frugal(gym.Env):
    """Ends at its third step, and reuses one buffer and one info dict: its own, or `shared` by all."""

    buffer, info = np.zeros(2), {"nested": {}}

    def __init__(self, tag=0, shared=False):
        part = spaces.Box(0, 99, (2,), np.float64)
        self.observation_space = spaces.Dict(
            fixed=part, loose=spaces.Sequence(spaces.Box(0, 99, (), np.float64), stack=True)
        )
        self.action_space, self.tag = spaces.Discrete(2), tag
        if not shared:
            self.buffer, self.info = np.zeros(2), {"nested": {}}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self._write(), self.info

    def step(self, action):
        self.steps += 1
        return self._write(), 0.0, self.steps == 3, False, self.info

    def _write(self):
        self.buffer[:] = self.tag, self.steps
        self.info["steps"] = self.info["nested"]["steps"] = self.steps
        self.info["buffer"] = self.buffer
        return {"fixed": self.buffer, "loose": self.buffer}


class Camera(gym.Env):
    """Pictures that are large enough for a reply's block: plain, or with `noise`."""

    def __init__(self, noise=False, nested=False, length=7):
        picture = spaces.Box(0, 255, (160, 160, 3), np.uint8)
        self.observation_space, self.action_space = picture, spaces.Discrete(10)
        if nested:
            depth = spaces.Box(0, 255, (160, 160), np.float32)
            self.observation_space = spaces.Dict(rgb=picture, more=spaces.Tuple([depth, spaces.Discrete(99)]))
        self.noise, self.nested, self.length = noise, nested, length
        self.picture = np.zeros(picture.shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(0), {}

    def step(self, action):
        self.steps += 1
        return self._observe(action), float(action), self.steps == self.length, False, {}

    def _observe(self, action):
        self.picture[:] = self.np_random.integers(0, 256, self.picture.shape if self.noise else 3, np.uint8)
        self.picture[-1, -1] = self.steps, action, 0
        if self.nested:
            return {"rgb": self.picture.copy(), "more": (self.picture[..., 0] / np.float32(3), self.steps)}
        return self.picture.copy()


class Screens(gym.Env):
    """Shows two large arrays. Each is noise if its bit of the action is set, and else nearly blank."""

    def __init__(self, key="depth"):
        colour, depth = spaces.Box(0, 255, (128, 128), np.uint8), spaces.Box(0, 1, (4096,), np.float32)
        self.observation_space = spaces.Tuple([colour, spaces.Dict({key: depth})])
        self.action_space, self._key = spaces.Discrete(4), key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        colour = self.np_random.integers(0, 256, (128, 128), np.uint8)
        depth = self.np_random.random(4096, np.float32)
        colour[1:] *= bool(action & 1)
        depth[4:] *= bool(action & 2)
        return (colour, {self._key: depth}), float(action), False, False, {"first": int(colour[0, 0])}


def wrapped_cartpole():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    return gym.wrappers.ClipReward(gym.wrappers.TimeAwareObservation(env), 0, 1)
