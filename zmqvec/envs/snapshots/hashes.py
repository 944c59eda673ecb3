"""Objects that keep their own hash in an attribute. That of a string differs in every interpreter."""

from __future__ import annotations

import contextlib
import dis
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from zmqvec.envs.snapshots.classes import set_attributes, shape_of
from zmqvec.envs.snapshots.errors import Unfit
from zmqvec.isolation.per_class import per_class

_FUNCTIONS: dict[str, Any] = {"self": lambda value: value, "str": str, "repr": repr, "tuple": tuple}
_FUNCTIONS |= {"frozenset": frozenset, "tobytes": lambda array: array.tobytes()}

Recipe = list[Any]  # A key of _FUNCTIONS, and an attribute's name, several of them, or None for the object.


@per_class
def may_cache_hash(cls: Any) -> bool:
    """Tell whether a class has a hash of its own, and code that calls `hash`."""
    if type(cls.__hash__) is not FunctionType:
        return False
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    functions = [getattr(each, "fget", None) or getattr(each, "func", each) for each in members]
    return any(
        step.opname == "LOAD_GLOBAL" and step.argval == "hash"
        for function in functions
        if type(function) is FunctionType and "hash" in function.__code__.co_names
        for step in dis.get_instructions(function)
    )


def take_out_hash(value: Any, attributes: dict[str, Any]) -> tuple[str, Recipe] | None:
    """Remove a cached hash from `attributes`. Return its name and recipe if the object cannot remake it."""
    numbers = [name for name, item in attributes.items() if isinstance(item, int) and abs(item) >> 32]
    name = next((name for name in numbers if attributes[name] == hash(value)), None)
    if name is None:
        return None
    cached, shape = attributes.pop(name), shape_of(type(value))
    for blank in ({name: None}, {}, {name: 0}, {name: -1}) if shape.base is object else ():
        set_attributes(copy := object.__new__(type(value)), shape, attributes | blank)
        with contextlib.suppress(Exception):  # It needs the attribute.
            if hash(copy) == cached:
                attributes.update(blank)
                return None
    for recipe in _recipes([*attributes][:8]):
        with contextlib.suppress(Exception):  # The value does not suit this recipe.
            if hash_by(recipe, value) == cached:
                return name, recipe
    if _only_numbers([*attributes.values()]):
        attributes[name] = cached
        return None
    raise Unfit(
        f"keeps its hash in `{name}`, which another interpreter would work out differently. Let `__hash__` "
        f"work it out when `{name}` is None, or define `__snapshot__()` and `__restore__(state)` on it"
    )


def hash_by(recipe: Recipe, value: Any) -> int:
    function, names = recipe
    if names is not None:
        value = getattr(value, names) if type(names) is str else tuple(getattr(value, each) for each in names)
    return hash(_FUNCTIONS[function](value))


def _only_numbers(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | tuple | set | frozenset) and depth < 8:
        return all(_only_numbers(item, depth + 1) for item in value)
    return isinstance(value, int | float)


def _recipes(names: list[str]) -> Iterator[Recipe]:
    yield from ([function, name] for name in names for function in _FUNCTIONS)
    yield from ([function, None] for function in _FUNCTIONS if function != "self")
    for count in range(1, len(names) + 1):
        choose = itertools.permutations if count <= 3 else itertools.combinations
        yield from (["self", [*chosen]] for chosen in choose(names, count))
