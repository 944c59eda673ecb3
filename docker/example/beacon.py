"""A small simulator with a camera: steer the white square onto the red beacon."""

import gymnasium
import numpy as np

CELLS = 16
PIXELS = 32  # Along the side of a cell.
MAX_STEPS = 50
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


class Beacon(gymnasium.Env):
    def __init__(self):
        self.observation_space = gymnasium.spaces.Box(0, 255, (CELLS * PIXELS, CELLS * PIXELS, 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.agent, self.beacon = self.np_random.integers(CELLS, size=(2, 2))
        self.steps = 0
        return self.picture(), {}

    def step(self, action):
        self.agent = np.clip(self.agent + MOVES[action], 0, CELLS - 1)
        self.steps += 1
        arrived = np.array_equal(self.agent, self.beacon)
        return self.picture(), float(arrived), arrived, self.steps >= MAX_STEPS, {}

    def picture(self):
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[tuple(self.beacon)] = 255, 0, 0
        cells[tuple(self.agent)] = 255, 255, 255
        return cells.repeat(PIXELS, axis=1).repeat(PIXELS, axis=0)
