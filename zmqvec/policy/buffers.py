"""Memory for a model's inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from zmqvec.policy.signature import Tensor

_ALIGNMENT = 64  # Vectorised code treats an unaligned start apart, and may then give other bits.


def aligned_zeros(
    tensors: Mapping[str, Tensor], rows: tuple[int, ...]
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Return an array for each tensor with `rows` as its first axes, and flat ones that hold all floats."""
    arrays, floats = {}, []
    for dtype in {each.dtype for each in tensors.values()}:
        own = {name: each for name, each in tensors.items() if each.dtype == dtype}
        sizes = [-(-math.prod(rows) * each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in own.values()]
        memory = np.zeros(sum(sizes) + _ALIGNMENT, np.uint8)
        at = -memory.ctypes.data % _ALIGNMENT
        if dtype.kind == "f":
            floats.append(memory[at : at + sum(sizes)].view(dtype))
        for (name, each), size in zip(own.items(), sizes, strict=True):
            arrays[name], at = np.ndarray(rows + each.shape, dtype, memory, at), at + size
    return {name: arrays[name] for name in tensors}, floats
