"""Building the objects of `writer.py`'s nodes for one env, which is changed only by `apply`.

Most objects are built anew, since the env's own may be constants that other envs share. Envs, engines and
objects with `__restore__` are changed in place instead: each has a *twin*, the object that this env has where
the saved env had it. No constructor is run, except where a class's own pickling calls it.

How a node is built depends on its kind, and is up to the functions that `kinds.py` lists.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from zmqvec.envs.snapshots import carried, names, paths
from zmqvec.envs.snapshots.classes import set_attributes, shape_of
from zmqvec.envs.snapshots.errors import SnapshotError, Unfit
from zmqvec.envs.snapshots.identity import Built
from zmqvec.envs.snapshots.paths import ITEM
from zmqvec.isolation.objects import MISSING


class Reader:
    """One restore of one env.

    Args:
        newer: Names packages whose version differs. Their objects keep attributes that the state lacks.
        readers: The function that builds each kind of node, which is `kinds.READERS`.
    """

    def __init__(
        self,
        layers: list[Any],
        state: dict[str, Any],
        parts: dict[str, bytes],
        newer: tuple[str, ...],
        find: Callable[[Any], Any] | None,
        twin: Any,
        as_built: Built,
        readers: dict[str, Callable[..., Any]],
    ) -> None:
        self.layers, self.nodes, self.places, self._parts = layers, state["nodes"], state["places"], parts
        self._find: Any = find
        self.held: dict[int, Any] = state.get("held", {}) if find else {}
        self.newer, self.as_built, self.readers = newer, as_built, readers
        self.finder = names.Finder(layers, self._carried_class)
        self.carried: dict[str, Any] = state.get("carried") or {}
        self.built: dict[int, Any] = {}
        self._twins: dict[int, Any] = dict(enumerate([*layers, MISSING if twin is None else twin]))
        self._claimed = set(map(id, layers))
        # Containers and objects start empty, so that they can hold each other. These fill them.
        self.unfilled: dict[int, Callable[[], Any]] = {}
        # These need all that the object holds to be complete: hashing its keys, or its `__setstate__`.
        self._unfinished: dict[int, list[Callable[[], None]]] = {}
        self._children: dict[int, list[int]] = defaultdict(list)
        self._busy: set[int] = set()  # Being built or filled.
        self._complete: set[int] = set(range(len(layers)))
        self.last: list[Callable[[], None]] = []  # Run once every object is complete.
        # What `apply` does to the env, in this order.
        self.changes: list[Callable[[], None]] = []
        self.engine_changes: list[Callable[[], None]] = []
        self.hook_calls: dict[int, tuple[str, Callable[[], None]]] = {}
        self.at = 0  # The node that is being read.

    def run(self) -> dict[str, Any]:
        """Build everything, and return the caller's own values."""
        try:
            *_, extra = [self.value([number]) for number in range(len(self.layers) + 1)]
            while self.unfilled:
                for number in [*self.unfilled]:
                    self._fill(number)
            if self._unfinished:
                self._complete.intersection_update(range(len(self.layers)))
                self._make_complete([*self._unfinished])
            for finish in self.last:
                finish()
        except Unfit as error:
            raise SnapshotError(f"cannot restore the snapshot: {self._path(self.at)} {error}") from None
        return extra

    def apply(self) -> None:
        for change in (*self.changes, *self.engine_changes):
            change()
        # The innermost go first, so that each `__restore__` finds what it holds already restored.
        for number, (name, call) in sorted(self.hook_calls.items(), reverse=True):
            try:
                call()
            except Exception as error:
                raise SnapshotError(
                    f"{self._path(number)} raised {type(error).__name__} in `{name}`: {error}. "
                    "The env is partly restored, so reset it or restore it again"
                ) from error

    def release(self) -> None:
        """Let go of all objects, which this reader's cycles would keep alive after the env drops them."""
        vars(self).clear()

    def part(self, name: str) -> bytes:
        if name not in self._parts:
            raise SnapshotError(
                f"the snapshot is damaged: its part {name} is missing. Use another copy of it"
            )
        return self._parts[name]

    def value(self, saved: Any) -> Any:
        if type(saved) is not list:
            return saved
        number = saved[0]
        if number == "tuple":
            return tuple(saved[1:])
        if number == "scalar":
            return np.frombuffer(saved[2], saved[1])[0]
        before = self.at
        self._children[before].append(number)
        if number not in self.built:
            self.at, node = number, self.nodes[number]
            self._busy.add(number)
            found = self._find(_hashable(self.held[number])) if number in self.held else MISSING
            self.built[number] = self.readers[node[0]](self, *node) if found is MISSING else found
            self._busy.discard(number)
            self.at = before
        return self.built[number]

    def values(self, saved: list[Any]) -> list[Any]:
        value = self.value
        return [value(item) if type(item) is list else item for item in saved]

    def completed(self, saved: list[Any]) -> list[Any]:
        """Build values with all that they hold, as far as a circle of holders allows."""
        values = self.values(saved)
        self._make_complete([item[0] for item in saved if type(item) is list and type(item[0]) is int])
        return values

    def _make_complete(self, numbers: list[int]) -> None:
        """Fill all that these nodes hold, and then finish each after what it holds, with no recursion."""
        stack, seen, order = [(number, False) for number in reversed(numbers)], set(), []
        while stack:
            number, is_ready = stack.pop()
            if is_ready:
                order.append(number)
            elif number not in seen and number not in self._complete:
                seen.add(number)
                if number not in self._busy:
                    self._fill(number)
                    stack += [(number, True), *((each, False) for each in reversed(self._children[number]))]
        before = self.at
        for number in order:
            self.at = number
            for finish in self._unfinished.pop(number, ()):
                finish()
        self.at = before
        if len(order) == len(seen):
            self._complete |= seen

    def when_complete(self, finish: Callable[[], None]) -> None:
        self._unfinished.setdefault(self.at, []).append(finish)

    def attributes(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Build the current object's attributes, less those that were left out and that its twin lacks."""
        found = {}
        for name, item in saved.items():
            if type(item) is not list:
                found[name] = item
            elif (value := self.value(item)) is not None or not self._lacks(name):
                found[name] = value
        return found

    def with_attributes(self, value: Any, saved: dict[str, Any]) -> Any:
        """Return the current object, which gets these attributes when it is filled."""
        if saved:
            self.unfilled[self.at] = lambda: set_attributes(
                value, shape_of(type(value)), self.attributes(saved)
            )
        return value

    def _lacks(self, name: str) -> bool:
        twin = self.twin(self.at)
        return twin is not MISSING and paths.follow(twin, paths.ATTRIBUTE, name) is MISSING

    def _fill(self, number: int) -> None:
        if fill := self.unfilled.pop(number, None):
            before, self.at = self.at, number
            self._busy.add(number)
            fill()
            self._busy.discard(number)
            self.at = before

    def _path(self, number: int) -> str:
        if number > len(self.layers) and number not in self.places:
            return "one of its objects"
        return f"`{paths.describe(number, paths.root_names(self.layers), lambda at: self.places[at][0])}`"

    # Twins.

    def candidates(self, number: int) -> list[Any]:
        # With `self.current = self.tasks[2]`, the list is the place that does not change.
        edges = sorted(self.places.get(number, ()), key=lambda edge: edge[1] != ITEM)
        holders = [(self.twin(holder), kind, key) for holder, kind, key in edges]
        found = [paths.follow(*step) for step in holders if step[0] is not MISSING]
        return [each for each in found if each is not MISSING]

    def twin(self, number: int) -> Any:
        """Return what this env has where the saved env had a node's object, or MISSING."""
        if number not in self._twins:
            unknown, self._twins[number] = [number], MISSING
            for each in unknown:
                for holder, *_ in self.places.get(each, ()):
                    if holder not in self._twins:
                        self._twins[holder] = MISSING
                        unknown.append(holder)
            # An object comes after its first holder. Only a second pass knows all of its other holders.
            for each in sorted(unknown) * min(len(unknown), 2):
                self._twins[each] = next(
                    (twin for twin in self.candidates(each) if twin is not None), MISSING
                )
        return self._twins[number]

    def claim(self, fits: Callable[[Any], bool]) -> Any:
        """Return the current object's twin, to be changed in place, or MISSING. Each is given out once."""
        if self.at < len(self.layers):
            return self.layers[self.at]
        for twin in self.candidates(self.at):
            if id(twin) not in self._claimed and fits(twin):
                self._claimed.add(id(twin))
                self._twins[self.at] = twin
                return twin
        return MISSING

    # Classes, and the code that the state carries.

    def class_named(self, name: str, twin_class: Any) -> Any:
        if isinstance(twin_class, type) and names.name_of(twin_class) == name:
            return twin_class
        return self.finder.find_class(name)

    def class_at(self, name: str) -> Any:
        """Return the current object's class, which is its twin's if that has the same name."""
        at = self.at
        return self.class_named(name, type(self.twin(at)) if at in self.places or at in self._twins else None)

    @cached_property
    def carried_functions(self) -> dict[int, FunctionType]:
        return carried.loads(self.carried["functions"], self.carried["python"], self.finder.find_class)

    @cached_property
    def _carried_classes(self) -> dict[str, type]:
        return carried.loads(self.carried["classes"], self.carried["python"], self.finder.find_class)

    def _carried_class(self, name: str) -> type | None:
        return self._carried_classes[name] if name in self.carried.get("names", ()) else None


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key
