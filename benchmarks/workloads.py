"""What is stepped: which env, how many, and with which actions."""

import copy
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks import envs

OWN = "benchmarks.envs:"
ACTION_STEPS = 256


class Workload(NamedTuple):
    name: str
    env: str  # As `zmqvec serve` takes it.
    num_envs: int

    def __str__(self) -> str:
        return f"{self.name} x {self.num_envs:,}"

    def make(self) -> gym.Env:
        """Build one env, without zmqvec."""
        if self.env.startswith(OWN):
            return getattr(envs, self.env.removeprefix(OWN))()
        return gym.make(self.env)


CARTPOLE = Workload("CartPole-v1", "CartPole-v1", 64)
CHEETAH = Workload("HalfCheetah-v5", "HalfCheetah-v5", 32)
PONG = Workload("ALE/Pong-v5", "ale_py:ALE/Pong-v5", 16)
STACKED_PONG = Workload("Pong, 4 x 84 x 84", OWN + "stacked_pong", 16)
CAMERA = Workload("Camera", OWN + "Camera", 32)
TEXT = Workload("Text", OWN + "Text", 64)
GRID_WORLD = Workload("GridWorld", OWN + "GridWorld", 64)
MINIGRID = Workload("MiniGrid", "minigrid:MiniGrid-DoorKey-8x8-v0", 32)
WORKLOADS = (CARTPOLE, CHEETAH, PONG, CAMERA)


def draw_actions(space: gym.Space, num_envs: int, seed: int = 0) -> np.ndarray:
    """Return random actions `[ACTION_STEPS, num_envs, ...]`, which the timed loops cycle through."""
    batched = gym.vector.utils.batch_space(copy.deepcopy(space), num_envs)
    batched.seed(seed)
    return np.stack([batched.sample() for _ in range(ACTION_STEPS)])
