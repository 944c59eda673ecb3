"""Naming the classes' and modules' variables that an env changes as it runs, to explain a difference."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from zmqvec.envs.games import Game, game_layers
from zmqvec.envs.shortcuts import wrappers

_LIBRARIES = ("builtins", "typing", "abc", "collections", "numpy", "gymnasium")


def shared_values(env: Any) -> dict[str, str]:
    """Return, as text, the variables of the classes of an env and its attributes, and of their modules."""
    layers = [*wrappers(env), getattr(env, "unwrapped", env)]
    if isinstance(layers[-1], Game):
        layers += game_layers(layers[-1].pettingzoo_env)
    objects = [*layers, *(value for layer in layers for value in getattr(layer, "__dict__", {}).values())]
    found: dict[str, str] = {}
    for cls in {base for value in objects for base in type(value).__mro__}:
        if str(cls.__module__).partition(".")[0] not in _LIBRARIES:
            modules = [each.__globals__ for each in vars(cls).values() if hasattr(each, "__globals__")]
            for owner, scope in (
                (cls.__name__, vars(cls)),
                *((each.get("__name__"), each) for each in modules),
            ):
                found |= {
                    f"{owner}.{name}": _text(value) for name, value in scope.items() if name[:2] != "__"
                }
    return found


def _text(value: Any, depth: int = 0) -> str:
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return str(hash(value.tobytes()))
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if depth > 1 or callable(value) or type(value).__name__ == "module":
        return ""
    if isinstance(value, list | tuple | set | deque):
        return repr([_text(item, depth + 1) for item in value])
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return repr([_text(item, depth + 1) for item in items.values()])
