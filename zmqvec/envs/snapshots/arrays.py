"""NumPy's dtypes and memory as data."""

from __future__ import annotations

from typing import Any

import numpy as np

from zmqvec.envs.snapshots.errors import ADVICE, Unfit


def save_dtype(dtype: np.dtype) -> Any:
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]  # type: ignore[index]
        formats, offsets = [save_dtype(each[0]) for each in fields], [each[1] for each in fields]
        return {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    if dtype.subdtype is not None:
        return [save_dtype(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.kind not in "biufcmMOSUV" or dtype.isbuiltin == 2:
        raise Unfit(f"has the dtype {dtype}, which cannot be captured. {ADVICE}")
    return dtype.str


def load_dtype(saved: Any) -> np.dtype:
    if type(saved) is dict:
        return np.dtype({**saved, "formats": [*map(load_dtype, saved["formats"])]})  # type: ignore
    return np.dtype((load_dtype(saved[0]), tuple(saved[1])) if type(saved) is list else saved)


def plain_dtype(saved: Any) -> np.dtype:
    """Return a dtype that bytes may be read as. One with objects would take them for pointers."""
    if (dtype := load_dtype(saved)).hasobject:
        raise ValueError("an array of objects is given as bytes")
    return dtype


def owner(array: np.ndarray) -> np.ndarray:
    """Return the array whose memory this is a view of."""
    found = below = array
    while (below := getattr(below, "base", None)) is not None:  # type: ignore[assignment]
        if isinstance(below, np.ndarray):
            found = below
    return found


def flat_bytes(array: np.ndarray) -> np.ndarray:
    """Return the memory of a contiguous array."""
    return array.ravel("K").view(np.uint8)
