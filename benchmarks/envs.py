"""Envs that each isolate one cost."""

import os
import time
from typing import Any

import gymnasium as gym
import numpy as np

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Camera(gym.Env):
    """Shows a picture of noise and is free to step, so all the time goes to moving pixels."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (224, 224, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._picture = self.np_random.integers(0, 256, (224, 224, 3), np.uint8)
        return self._picture, {}

    def step(self, action: Any) -> Step:
        return self._picture, 0.0, False, False, {}


class Text(gym.Env):
    """Repeats its action, as its observation and in its info, so all the time goes to moving strings."""

    observation_space = action_space = gym.spaces.Text(9)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        return "start", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return action, 0.0, False, False, {"said": action}


class _Mark:
    def __snapshot__(self) -> None:
        with open(os.environ["SNAPSHOT_MARKS"], "ab") as marks:
            marks.write(b".")

    def __restore__(self, state: None) -> None:
        pass


def marked() -> gym.Env:
    """Build the env that MARKED_ENV names. Each snapshot of it adds a byte to the file SNAPSHOT_MARKS."""
    env = gym.make(os.environ["MARKED_ENV"])
    env.unwrapped.mark = _Mark()
    return env


MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
REWARDS = {"goal": 1.0, "step": -0.01}


class GridWorld(gym.Env):
    """A small env as people write them. It is so quick that whatever is added to each step shows."""

    metadata = {"render_modes": []}  # noqa: RUF012
    size = 8

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, self.size, (4,), np.float32)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.x, self.y, *self.goal = self.np_random.integers(self.size, size=4).tolist()
        self.steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        right, down = MOVES[action]
        self.x = min(max(self.x + right, 0), self.size - 1)
        self.y = min(max(self.y + down, 0), self.size - 1)
        self.steps += 1
        arrived = [self.x, self.y] == self.goal
        return self._observe(), REWARDS["goal" if arrived else "step"], arrived, self.steps >= 100, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.x, self.y, *self.goal], np.float32)


class _Waiting(gym.Env):
    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (4,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Step:
        self.wait()
        return np.zeros(4, np.float32), 0.0, False, False, {}

    def wait(self) -> None:
        raise NotImplementedError


class Napping(_Waiting):
    """Waits 0.5 ms in every step."""

    def wait(self) -> None:
        time.sleep(0.0005)


class Uneven(_Waiting):
    """Waits 1 ms in a step, and 50 ms one time in twenty."""

    def wait(self) -> None:
        time.sleep(0.05 if self.np_random.random() < 1 / 20 else 0.001)


class Asleep(_Waiting):
    """Hangs in its first step, using no CPU."""

    def wait(self) -> None:
        time.sleep(60)


class Spinning(_Waiting):
    """Hangs in its first step, using all the CPU it can get."""

    def wait(self) -> None:
        end = time.monotonic() + 60
        while time.monotonic() < end:
            pass


def stacked_pong() -> gym.Env:
    """Pong as a CNN usually gets it: the last four frames, grey and small."""
    env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)
