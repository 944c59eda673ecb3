"""Draws as it is imported, which only an env does."""

import numpy as np

WALLS = np.random.rand()
