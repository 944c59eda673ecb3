"""Envs whose data tries what a reply can hold. The workers of `tests/support/links.py` serve them."""

import collections
import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from tests.support.envs import Counter


class Medley(gym.Env):
    """Small and large leaves, and infos of several schemas. A step depends on its whole episode.

    `picture` is a large leaf in a reply of two rows or more, and `depth` in any.

    Args:
        tag: Tells the envs apart.
        text: It has a leaf that is no array.
        seeded: Its episodes also depend on `np_random`. Without that, a new seed changes nothing.
        fuse: A path. If there is a file, the next step or reset removes it and raises.
    """

    action_space = spaces.Dict(move=spaces.Discrete(5), force=spaces.Box(-1, 1, (2,), np.float32))

    def __init__(self, tag=0, text=False, seeded=True, fuse=None):
        self.observation_space = spaces.Dict(
            picture=spaces.Box(0, 255, (64, 64, 3), np.uint8),
            more=spaces.Tuple([spaces.Box(0, 1, (5000,), np.float32), spaces.Discrete(99)]),
            state=spaces.Box(0, 2**32, (2,), np.int64),
            **({"text": spaces.Text(10, charset="0123456789")} if text else {}),
        )
        self.tag, self._text, self._seeded, self._fuse = tag, text, seeded, fuse

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._blow_fuse()
        self._steps, self._state = 0, self.tag
        return self._advance(0), {"start": self._state}

    def step(self, action):
        self._blow_fuse()
        self._steps += 1
        obs = self._advance(int(action["move"]) + int(1000 * action["force"].sum()))
        state, ending = self._state, self._state // 7 % 10
        infos = [
            {},
            {"steps": self._steps},
            {"steps": self._steps, "speed": state / 3, "alive": True},
            {"joints": np.array([state, 1], np.float32), "heat": np.float32(state)},
            {"steps": self._steps, "name": str(state), "nested": {"state": state}},
        ]
        return obs, state / 7, ending == 0, ending == 1, infos[state % len(infos)]

    def _advance(self, push):
        noise = int(self.np_random.integers(1000)) if self._seeded else 0
        self._state = state = (self._state * 48271 + push + noise + 12345) % (2**31 - 1)
        picture = np.full((64, 64, 3), state % 251, np.uint8)
        depth = np.random.default_rng(state).random(5000, np.float32)
        obs = {
            "picture": picture,
            "more": (depth, np.int64(self._steps)),
            "state": np.array([self.tag, state]),
        }
        return obs | ({"text": str(state)} if self._text else {})

    def _blow_fuse(self):
        if self._fuse and os.path.exists(self._fuse):
            os.remove(self._fuse)
            raise RuntimeError("the fuse has blown")


class Steady(gym.Env):
    """Never ends. Each of the `size` bytes that it observes is its tag plus the sum of its actions.

    Args:
        noise: All bytes but the first are random, and so cannot be compressed.
        infos: Which of the infos in `step` it reports.
        gate: A path. While there is a file, `step` waits.
        seconds: How long each step sleeps.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.Discrete(100)

    def __init__(self, size=4, tag=0, noise=False, infos=None, gate=None, seconds=0, render_mode=None):
        self._seconds = seconds
        self.observation_space, self.render_mode = spaces.Box(0, 255, (size,), np.uint8), render_mode
        self._size, self._tag, self._noise, self._infos, self._gate = size, tag, noise, infos, gate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._total = self._tag
        return self.observe(), {}

    def step(self, action):
        while self._gate and os.path.exists(self._gate):
            time.sleep(0.002)
        if self._seconds:
            time.sleep(self._seconds)
        self._total += int(action)
        infos = {
            None: {},
            "numbers": {"total": self._total, "half": self._total / 2, "pair": np.full(2, self._total)},
            "text": {"text": str(self._total % 10) * self._size},
            "array": {"array": self.observe() if self._infos == "array" else None},
            "by_action": {f"key {int(action)}": self._total},
            "dtype": {"dtype": np.asarray(action).dtype.name},
        }
        return self.observe(), float(action), False, False, infos[self._infos]

    def render(self):
        return self.observe().reshape(-1, 1, 1)

    def observe(self):
        obs = np.full(self._size, self._total % 256, np.uint8)
        if self._noise:
            obs[1:] = self.np_random.integers(0, 256, self._size - 1, np.uint8)
        return obs


class Parrot(gym.Env):
    """Never ends. It observes the start of its latest action, which is text, and reports `keys` numbers."""

    observation_space = spaces.Text(10, charset="0123456789")
    action_space = spaces.Text(1 << 20, charset="0123456789")

    def __init__(self, keys=0):
        self._keys = keys

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return "0", {}

    def step(self, action):
        self.steps += 1
        infos = {f"key {number}": self.steps / (number + 1) for number in range(self._keys)}
        return action[:10], float(self.steps), False, False, infos


class Keyed(gym.Env):
    """Its Dict spaces and its infos list their keys in `order`. It observes `size` of each action."""

    def __init__(self, order="xy", size=1):
        inner = spaces.Dict([(key, spaces.Box(0, 99, (size,), np.int64)) for key in order])
        self.observation_space = spaces.Dict([*inner.items(), ("inner", inner)])
        self.action_space = spaces.Dict([(key, spaces.Discrete(9)) for key in order])
        self._order, self._size = order, size

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self._observe({"x": 1, "y": 2}), {}

    def step(self, action):
        self._steps += 1
        return self._observe(action), 0.0, self._steps == 4, False, {key: action[key] for key in self._order}

    def _observe(self, values):
        obs = {key: np.full(self._size, values[key]) for key in self._order}
        return obs | {"inner": {key: value + 10 for key, value in obs.items()}}


class BigEndian(gym.Env):
    """Its spaces are big-endian. It observes its action, and reports it."""

    action_space = spaces.Box(0, 999, (1,), np.dtype(">u2"))

    def __init__(self, size=1):
        self.observation_space = spaces.Box(0, 999, (size,), np.dtype(">u2"))

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.ones(self.observation_space.shape, ">u2"), {}

    def step(self, action):
        self._steps += 1
        obs = np.full(self.observation_space.shape, action[0], ">u2")
        return obs, float(action[0]), self._steps == 4, False, {"action": action.astype(">f4")}


class Trail(gym.Env):
    """Its infos hold objects that every later step changes. An episode has three steps."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self):
        self._info = {"deque": collections.deque(), "list": [], "array": np.zeros(1), "dict": {"list": []}}

    def reset(self, *, seed=None, options=None):
        self._show(0)
        return 0, self._info

    def step(self, action):
        self._show(self._steps + 1)
        return 0, 0.0, self._steps == 3, False, self._info

    def _show(self, steps):
        self._steps = self._info["array"][0] = steps
        for live in (self._info["deque"], self._info["list"], self._info["dict"]["list"]):
            live.clear()
            live.append(steps)


class NativeTrail(VectorEnv):
    """Its observations, rewards and infos are objects that every later step changes. It never ends."""

    single_action_space = spaces.Discrete(2)
    single_observation_space = spaces.Sequence(spaces.Discrete(99), stack=True)

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._steps, self._lists = np.zeros(num_envs, int), [[] for _ in range(num_envs)]

    def reset(self, *, seed=None, options=None):
        return [*self._steps[:, None]], {}

    def step(self, actions):
        self._steps += 1
        for own in self._lists:
            own[:] = self._steps[:1].tolist()
        flags = np.zeros(self.num_envs, bool)
        infos = {"steps": self._steps, "list": self._lists}
        return [*self._steps[:, None]], self._steps, flags, flags, infos


class Phases(gym.Env):
    """Each reset gives `rebound`, which is itself or one of its wrappers, a new `step` that pays the seed."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rebound.step = lambda action: (0, float(seed), False, False, {})
        return 0, {}

    def step(self, action):
        return 0, -1.0, False, False, {}


def phases(depth=0):
    env = gym.make(EnvSpec("Phases-v0", Phases))
    env.unwrapped.rebound = [env.env.env, env.env, env][depth]
    return env


class Objectives(Counter):
    """Pays the action times 1, 2 and so on, in an array of `shape`, or as a number if that is empty.

    Args:
        declared: The shape of its `reward_space`, if it has one.
    """

    def __init__(self, shape=(2,), declared=None, length=3):
        super().__init__(length)
        self._weights = 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        if declared is not None:
            self.reward_space = spaces.Box(0, 99, tuple(declared))

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * self._weights, *rest


class Total(gym.RewardWrapper):
    def reward(self, reward):
        return float(reward.sum())


def summed(wrapper):
    """An env that declares a vector, inside a wrapper that makes a number of it."""
    env = Objectives(declared=(2,))
    env = gym.wrappers.TransformReward(env, np.sum) if wrapper == "gymnasium" else Total(env)
    if wrapper == "forwarding":  # As all of Gymnasium's wrappers did before its version 1.
        env.reward_space = env.unwrapped.reward_space
    return env


class NativeObjectives(VectorEnv):
    """Pays as `Objectives` does. An episode has three steps."""

    single_observation_space = single_action_space = spaces.Discrete(10)

    def __init__(self, num_envs, shape=(2,), seed=None):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._weights = 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)

    def reset(self, *, seed=None, options=None):
        self._steps = np.zeros(self.num_envs, int)
        return self._steps, {}

    def step(self, actions):
        self._steps = (self._steps + 1) % 4
        rewards = np.multiply.outer(actions * (self._steps > 0), self._weights)
        return self._steps, rewards, self._steps == 3, np.zeros(self.num_envs, bool), {}


SERVED = [
    *(Medley, Steady, Parrot, Keyed, BigEndian, Trail, NativeTrail),
    *(phases, Objectives, summed, NativeObjectives),
]
