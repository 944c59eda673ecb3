"""Finding the image in an observation, and shrinking it."""

import numpy as np
import pytest
from gymnasium import spaces

from zmqvec.envs.images import find_image, shrink
from zmqvec.protocol.leaves import FlatSpace

RGB, OLDER = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
GREY, OLDER_GREY = RGB[..., 0], OLDER[..., 0]
FIRST, OLDER_FIRST = np.moveaxis(RGB, 2, 0), np.moveaxis(OLDER, 2, 0)
FORMS = {
    "rgb": (RGB, RGB),
    "rgba": (np.dstack([RGB, OLDER_GREY]), RGB),
    "channels first": (FIRST, RGB),
    "grey": (GREY, GREY),
    "grey with a channel": (GREY[..., None], GREY),
    "stack of grey": (np.stack([OLDER_GREY] * 3 + [GREY]), GREY),
    "stack of rgb": (np.stack([OLDER, RGB]), RGB),
    "stack of channels first": (np.stack([OLDER_FIRST, FIRST]), RGB),
    "stacked in the first channels": (np.concatenate([OLDER_FIRST, FIRST]), RGB),
    "stacked in the last channels": (np.dstack([OLDER, RGB]), RGB),
    "floats": (RGB / np.float32(255), RGB),
}


def picture(space, obs):
    image = find_image(FlatSpace(space))
    return shrink(image.pixels(obs), 100, image.white)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_image_gives_its_newest_frame(form):
    obs, expected = FORMS[form]
    got = picture(spaces.Box(0, 255 if obs.dtype == np.uint8 else 1, obs.shape, obs.dtype), obs)
    assert (got.dtype, got.shape) == (np.uint8, RGB.shape) and (got == np.atleast_3d(expected)).all()


def test_the_best_leaf_is_chosen():
    depth, rgb = spaces.Box(0, 1, (64, 64)), spaces.Box(0, 255, RGB.shape, np.uint8)
    space = spaces.Dict(a=depth, b=spaces.Tuple([spaces.Text(3), rgb]))
    assert (picture(space, {"a": depth.sample(), "b": ("x", RGB)}) == RGB).all()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (128,), np.uint8),
        spaces.Box(0, 255, (4, 128), np.uint8),
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Box(0, 255, (20, 20, 0), np.uint8),
        spaces.Box(-np.inf, np.inf, (32, 32)),
        spaces.MultiBinary([32, 32]),
    ],
    ids=str,
)
def test_other_arrays_are_no_images(space):
    assert find_image(FlatSpace(space)) is None


def test_shrinking_keeps_thin_lines_and_fits_any_shape():
    lined = np.zeros((400, 600, 3), np.uint8)
    lined[301] = 255
    small = shrink(lined, 256)
    assert small.shape == (133, 200, 3) and (small[100] == 85).all()
    assert shrink(np.full((2, 999, 1), np.nan), 10).shape == (1, 9, 3)
