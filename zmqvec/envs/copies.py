"""Copies of what an env returns, which it or its neighbour in the batch may overwrite at any time."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np

_ATOMS = frozenset(
    {int, float, bool, str, bytes, type(None), *(t for t in np.sctypeDict.values() if t is not np.void)}
)
_CONTAINERS = (np.ndarray, dict, list, tuple)

all_atoms = _ATOMS.issuperset  # Tells whether values of these types need no copying.


def own_copy(value: Any) -> Any:
    """Return a copy that the env cannot change, as far as the value can be copied."""
    if type(value) in _ATOMS:
        return value
    if type(value) is np.ndarray and value.dtype.kind != "O":
        return value.copy()
    try:
        return deepcopy(value)
    except Exception:  # An info may hold a handle or a lock.
        if not isinstance(value, dict):
            return value
        return {key: item if isinstance(item, dict) else own_copy(item) for key, item in value.items()}


def own_info(info: Any) -> dict[Any, Any]:
    """Copy an info's data. Other objects stay as they are, since one may hold the whole simulator."""
    if type(info) is dict and not info:
        return {}
    if all_atoms(map(type, info.values())):
        return {**info}
    return {key: own_copy(value) if isinstance(value, _CONTAINERS) else value for key, value in info.items()}
