"""An env whose module draws its data as it is imported."""

import os
import random

import numpy as np

from tests.support.habits.toy import Toy

MAZE, WALLS, GOAL, PID = np.random.rand(4), np.random.default_rng().random(4), random.random(), os.getpid()


class InADrawnMaze(Toy):
    def value(self):
        return MAZE[0] + WALLS[0] + GOAL + (os.getpid() != PID)
