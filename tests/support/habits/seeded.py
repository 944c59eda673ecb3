"""A module that seeds the global generators as it is imported."""

import random

import numpy as np

from tests.support.habits.toy import Toy

np.random.seed(3)
random.seed(4)


class SeededOnImport(Toy):
    def __init__(self):
        self.drawn = np.random.rand() + random.random()

    def value(self):
        return self.drawn
