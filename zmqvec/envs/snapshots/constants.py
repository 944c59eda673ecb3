"""Objects that a module or a class names in capitals, such as `WALL = Tile()` or `TILES = [Tile(), Tile()]`.

An env compares these by identity, so a restored env must hold the very object and not a copy.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from zmqvec.envs.snapshots.classes import ATOMS
from zmqvec.envs.snapshots.names import module_of
from zmqvec.isolation.per_class import per_class

_MAX_ITEMS = 4096


@per_class
def constants_near(cls: type) -> dict[str, Any]:
    """Return, by name, the constants of this class and its bases, and those that their methods can see."""
    scopes: dict[int, Any] = {}
    for base in cls.__mro__[:-1]:
        methods = [each for each in vars(base).values() if type(each) is FunctionType]
        module = getattr(sys.modules.get(module_of(base)), "__dict__", {})
        for scope in (vars(base), *(method.__globals__ for method in methods), module):
            scopes[id(scope)] = scope
    return dict(reversed([pair for scope in scopes.values() for pair in _constants(scope)]))


@per_class
def constant_names(cls: type) -> dict[int, tuple[str, Any]]:
    """Return the same by `id`. Each object is held too, so that its `id` stays its own."""
    return {id(value): (name, value) for name, value in constants_near(cls).items()}


def _constants(scope: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(scope.items()):
        if type(name) is not str or not name.isupper() or type(value) in ATOMS:
            continue
        if type(value) not in (list, tuple, dict):
            yield name, value
        elif len(value) <= _MAX_ITEMS:
            for index, item in enumerate([*value.values(), *value] if type(value) is dict else value):
                if type(item) not in ATOMS:
                    yield f"{name}[{index}]", item
