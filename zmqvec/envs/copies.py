"""Copies of what an env returns, which it or its neighbour in the batch may overwrite at any time."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Space

PLAIN_TYPES = frozenset({int, float, bool, str, bytes, type(None)})  # msgpack has a form for each.
_ATOMS = PLAIN_TYPES | {kind for kind in np.sctypeDict.values() if kind is not np.void}
# What a shared worker can send, beside whatever has `__array__`.
_DATA = (Mapping, Sequence, int, float, enum.Enum, Space, np.random.Generator)


class Unsendable:
    """Stands for an object that will arrive as its repr. A copy might be of the whole simulator."""

    def __init__(self, value: Any) -> None:
        self.type_name, self._text = type(value).__name__, as_text(value, repr)

    def __repr__(self) -> str:
        return self._text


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


def own_info(info: Any, pickles: bool) -> dict[Any, Any]:
    """Return an info as it is now. `pickles` says that any object may be sent, and not only data."""
    if _ATOMS.issuperset(map(type, info.values())):
        return {**info}
    return {
        key: own_copy(value) if pickles or _is_data(value) else Unsendable(value)
        for key, value in info.items()
    }


def _is_data(value: Any) -> bool:
    return value is None or isinstance(value, _DATA) or hasattr(value, "__array__")


def as_text(value: Any, show: Callable[[Any], str]) -> str:
    try:
        return show(value)
    except Exception:
        return f"<{type(value).__name__}>"
