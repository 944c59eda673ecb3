"""Many frames as one picture."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np


def tile(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Lay frames out row by row. Smaller frames, and the end of the last row, are padded with black."""
    if not frames or not all(isinstance(frame, np.ndarray) and frame.ndim == 3 for frame in frames):
        raise ValueError(
            "a tiled picture needs one or more envs, each of which renders a [height, width, 3] array"
        )
    columns = math.ceil(math.sqrt(len(frames)))
    rows = math.ceil(len(frames) / columns)
    height, width = (max(frame.shape[axis] for frame in frames) for axis in (0, 1))
    picture = np.zeros((rows * height, columns * width, frames[0].shape[2]), frames[0].dtype)
    for index, frame in enumerate(frames):
        top, left = index // columns * height, index % columns * width
        picture[top : top + frame.shape[0], left : left + frame.shape[1]] = frame
    return picture
