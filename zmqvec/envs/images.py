"""Finding the image in an observation, and making a small RGB picture of it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from zmqvec.protocol.leaves import FlatSpace, Leaf

_LEAST_SIDE = 16  # A smaller grid, such as MiniGrid's 7 x 7 x 3, holds codes and not colours.


class ImageLeaf(NamedTuple):
    """A part of an observation that is an image, or a stack of them."""

    leaf: Leaf
    white: float  # The value of a pixel at its brightest.
    channels_last: bool

    def pixels(self, obs: Any) -> np.ndarray:
        """Return the newest frame as height x width x (1 or 3), which may be a view of `obs`."""
        image = np.asarray(self.leaf.pick(obs)).reshape(self.leaf.shape)
        if not self.channels_last:
            image = image[..., None] if image.ndim == 2 else np.moveaxis(image, -3, -1)
        image = image[(-1,) * (image.ndim - 3)]
        channels = image.shape[-1]
        if channels % 3 == 0:
            return image[..., -3:]
        if channels == 4 and self.channels_last:
            return image[..., :3]  # RGBA.
        return image[..., -1:]  # A stack of grey frames.


def find_image(space: FlatSpace) -> ImageLeaf | None:
    """Return the leaf of an observation space that makes the best picture: in bytes, and then the largest."""
    found = [image for leaf in space.leaves if (image := _as_image(leaf, leaf.pick(space.space)))]
    return max(found, key=lambda each: (each.leaf.dtype == np.uint8, each.leaf.row_bytes), default=None)


def _as_image(leaf: Leaf, space: Any) -> ImageLeaf | None:
    if not isinstance(space, Box) or len(leaf.shape) < 2 or not leaf.row_bytes:
        return None
    channels_last = leaf.shape[-1] < _LEAST_SIDE
    sides = leaf.shape[-3:-1] if channels_last else leaf.shape[-2:]
    if len(sides) < 2 or min(sides) < _LEAST_SIDE:
        return None
    black, white = float(space.low.min()), float(space.high.max())
    return ImageLeaf(leaf, white, channels_last) if black == 0 and white in (1, 255) else None


def shrink(pixels: np.ndarray, size: int, white: float = 255) -> np.ndarray:
    """Return uint8 RGB with no side over `size`, from height x width x (1 or 3).

    Each pixel is the mean of a block, since sampling would drop thin lines.
    """
    block = math.ceil(max(pixels.shape[:2]) / size)
    down, across = (min(block, side) for side in pixels.shape[:2])
    with np.errstate(all="ignore"):  # An env may have NaN in its pixels, and NumPy set to raise.
        sums = _sum_rows(_sum_rows(pixels, down).swapaxes(0, 1), across).swapaxes(0, 1)
        means = (sums * (255 / white / (down * across))).round().clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(means, (*means.shape[:2], 3)))


def _sum_rows(pixels: np.ndarray, count: int) -> np.ndarray:
    """Add up each `count` rows. Rows that are left over are dropped."""
    pixels = pixels[: len(pixels) // count * count]
    sums = pixels[::count].astype(np.float32)
    for first in range(1, count):
        sums += pixels[first::count]
    return sums
