"""Walking an env into a flat list of nodes, which `reader.py` turns back into objects.

Every object is one node however many others hold it, and is referred to as `[number]`. The walk is breadth
first with no recursion, so a long chain of objects is no trouble. The first nodes are the wrappers from the
outside in, the env, and the caller's own values. Nothing in the env is changed.

What a node holds depends on its kind, and is up to the functions that `kinds.py` lists.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from zmqvec.envs.snapshots import paths, tensors
from zmqvec.envs.snapshots.classes import ATOMS, is_homeless, shape_of
from zmqvec.envs.snapshots.errors import ADVICE, Unfit
from zmqvec.envs.snapshots.identity import Built
from zmqvec.envs.snapshots.parts import content_hash
from zmqvec.envs.snapshots.paths import ATTRIBUTE, ITEM, UNKNOWN, Edge

PART_BYTES = 1 << 20  # An array this large is more likely a data set than an observation.
_MAX_EDGES = 8
MAX_NESTED = 40
_MAX_NODES = 2_000_000
_SCALARS = {cls: np.dtype(cls).str for cls in {np.dtype(code).type for code in "?bhilqBHILQefdFD"}}
Node = list[Any]
Write = Callable[["Writer", Any], Node]  # Returns the node of the object that is being written.


class Writer:
    """One capture of one env.

    Args:
        writer_for: Returns the function that writes the objects of a class.

    Attributes:
        parts: Large pieces, by name.
        rebuilt: The classes whose own pickling the state relies on.
    """

    def __init__(
        self,
        layers: list[Any],
        extra: dict[str, Any],
        held: Mapping[int, Any],
        built: Built,
        writer_for: Callable[[type], Write],
    ) -> None:
        self.parts: dict[str, bytes] = {}
        self.rebuilt: set[str] = set()
        self.layers, self.held, self.built, self.writer_for = layers, held, built, writer_for
        self.nodes: list[Node] = []
        self.objects: list[Any] = [*layers, extra]  # Holding them keeps each `id` from being reused.
        self.numbers = {id(value): number for number, value in enumerate(self.objects)}
        self.edges: list[list[Edge]] = [[] for _ in self.objects]
        self.at = 0  # The object that is being written.
        self._wanted: list[int] = []
        self.special: dict[int, Write] = {}  # For objects that are known by where they are.
        self.nested = 0  # How often one object cannot be made before another is complete.
        # Gymnasium's own envs draw each picture afresh, so their surfaces hold no state.
        self.keeps_pixels = not type(layers[-1]).__module__.startswith("gymnasium.envs.")
        # These are dealt with after the walk, since only its end tells what else holds or shares them.
        self.constants: list[int] = []
        self.boxes: list[int] = []
        self.views: list[int] = []
        self.storages: dict[int, tensors.Storage] = {}  # By address.
        self.regions: list[tuple[int, str | None, np.ndarray]] = []  # Memory that is not NumPy's.
        self.engines: list[int] = []
        self.classes: dict[str, tuple[type, int]] = {}  # To be carried, each with a node that needs it.
        self.functions: dict[int, bool] = {}  # The same, with whether the reader should prefer our copy.

    def finish(self) -> dict[str, Any]:
        """Return the state's `nodes`, `places` and `held`, once all nodes are written."""
        places: dict[int, list[Edge]] = {}  # For what the reader must find in the env, and for its holders.
        for number in self._wanted:
            if number > len(self.layers) and number not in places:
                places[number] = edges = self.edges[number][:_MAX_EDGES]
                self._wanted += [edge[0] for edge in edges]
        found = sorted((self.numbers[each], each) for each in self.numbers.keys() & self.held.keys())
        held = {number: self.held[each] for number, each in found if number > len(self.layers)}
        return {"nodes": self.nodes, "places": places, "held": held}

    @property
    def is_intricate(self) -> bool:
        """Whether reading might recurse too deeply, or meet a circle that it cannot close."""
        return self.nested > MAX_NESTED

    def path(self, number: int) -> str:
        return paths.describe(number, paths.root_names(self.layers), lambda at: self.edges[at][0])

    def object_at(self, number: int) -> Any:
        return self.objects[number]

    def walk(self) -> None:
        """Write a node for each object that has none yet, and for all that those hold."""
        objects, nodes = self.objects, self.nodes
        while (at := len(nodes)) < len(objects):
            self.at, value = at, objects[at]
            if at > _MAX_NODES:
                raise Unfit(f"is one of more than {_MAX_NODES:,} objects. {ADVICE}")
            nodes.append((self.special.get(at) or self.writer_for(type(value)))(self, value))

    def add_part(self, content: Any) -> str:
        if (name := content_hash(content)) not in self.parts:
            self.parts[name] = bytes(content)
        return name

    def hold(self, value: Any, name: str) -> Any:
        return self.value(value, ATTRIBUTE, name)

    def value(self, value: Any, kind: int = UNKNOWN, key: Any = "") -> Any:
        """Return what stands for a value that the current object holds at this step."""
        cls = type(value)
        if cls in ATOMS:
            return value
        if cls is tuple and ATOMS.issuperset(map(type, value)):
            return ["tuple", *value]
        if cls in _SCALARS:
            return ["scalar", _SCALARS[cls], value.tobytes()]
        number = self.numbers.get(id(value))
        if number is None:
            number = self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
            self.edges.append([(self.at, kind, key)])
        else:
            self.edges[number].append((self.at, kind, key))
        return [number]

    def items(self, values: Iterable[Any], kind: int = ITEM) -> list[Any]:
        values = [*values]
        if ATOMS.issuperset(map(type, values)):
            return values
        return [self.value(item, kind, at if kind == ITEM else "[...]") for at, item in enumerate(values)]

    def attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        value = self.value
        return {
            name: item if type(item) in ATOMS else value(item, ATTRIBUTE, name)
            for name, item in attributes.items()
        }

    def find_twin(self) -> None:
        """Keep the current object's place, by which a reader finds its counterpart in another env."""
        self._wanted.append(self.at)

    def class_name(self, cls: type) -> str:
        """Return a class's name, and carry the class if the reader may have no way to find it."""
        name = shape_of(cls).name
        if is_homeless(cls) and name not in self.built.code.classes and id(cls) not in self.held:
            self.classes.setdefault(name, (cls, self.at))
        return name
