"""Objects that a module or a class names in capitals, such as `WALL = Tile()` or `TILES = [Tile(), Tile()]`.

An env compares these by identity, so a restored env must hold the very object and not a copy.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from zmqvec.envs.snapshots.classes import ATOMS
from zmqvec.envs.snapshots.names import module_of
from zmqvec.envs.snapshots.writer import Writer
from zmqvec.isolation.packages import is_library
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


def write_changed_constants(writer: Writer) -> None:
    """Write as state each object that is named in capitals but belongs to a variable that has changed."""
    variables = writer.objects[len(writer.layers)].get("variables")
    unsure = [each for each in writer.constants if id(writer.objects[each]) not in writer.held]
    if not (variables and unsure):
        return
    reached = _reached_from(writer, writer.numbers[id(variables)])
    for number in reached.intersection(unsure):
        _, holder, name, node = writer.nodes[number]
        if is_library(holder.partition(":")[0]):  # A library's own constants belong to no env.
            continue
        # An object with nothing in it is a sentinel, unless its own variable is the one that changed.
        if node[2] or node[3] or any(each.endswith((f":{name}", f".{name}")) for each in variables):
            writer.nodes[number] = node


def _reached_from(writer: Writer, start: int) -> set[int]:
    """Return what a node holds at any depth, but not through the env or an unchanged variable."""
    children = defaultdict(list)
    for number, edges in enumerate(writer.edges):
        if number > len(writer.layers) and id(writer.objects[number]) not in writer.held:
            for holder, *_ in edges:
                children[holder].append(number)
    reached = [start]
    for number in reached:
        reached += children.pop(number, ())
    return set(reached)
