"""Walking an env into a flat list of nodes, which `reader.py` turns back into objects.

Every object is one node however many others hold it, and is referred to as `[number]`. The walk is breadth
first with no recursion, so a long chain of objects is no trouble. The first nodes are the wrappers from the
outside in, the env, and the caller's own values. Nothing in the env is changed.
"""

from __future__ import annotations

import enum
import io
import logging
import os
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Env, Space, spaces

from zmqvec.envs import shortcuts
from zmqvec.envs.snapshots import (
    arrays,
    boxes,
    carried,
    generators,
    hashes,
    left_out,
    names,
    paths,
    pickling,
    pymunk_calls,
    surfaces,
    tensors,
)
from zmqvec.envs.snapshots.classes import ATOMS, Shape, is_handle, is_homeless, own_dict, shape_of
from zmqvec.envs.snapshots.constants import constant_names
from zmqvec.envs.snapshots.engines import codec_for
from zmqvec.envs.snapshots.errors import ADVICE, SnapshotError, Unfit
from zmqvec.envs.snapshots.identity import Built
from zmqvec.envs.snapshots.names import module_of
from zmqvec.envs.snapshots.parts import content_hash, pack_transitions
from zmqvec.envs.snapshots.paths import ATTRIBUTE, ITEM, UNKNOWN, VARIABLE, Edge
from zmqvec.envs.snapshots.small_values import ITERATORS, SMALL, SMALL_NAMES
from zmqvec.isolation.objects import MISSING
from zmqvec.isolation.packages import is_library
from zmqvec.isolation.pages import address_of
from zmqvec.isolation.per_class import per_class

_PART_BYTES = 1 << 20  # An array this large is more likely a data set than an observation.
_MAX_EDGES = 8
_MAX_NESTED = 40
_MAX_NODES = 2_000_000
_SCALARS = {cls: np.dtype(cls).str for cls in {np.dtype(code).type for code in "?bhilqBHILQefdFD"}}
Node = list[Any]


class Writer:
    """One capture of one env.

    Attributes:
        parts: Large pieces, by name.
        rebuilt: The classes whose own pickling the state relies on.
    """

    def __init__(
        self, layers: list[Any], extra: dict[str, Any], held: Mapping[int, Any], built: Built
    ) -> None:
        self.parts: dict[str, bytes] = {}
        self.rebuilt: set[str] = set()
        self._layers, self._held, self._built = layers, held, built
        self._nodes: list[Node] = []
        self._objects: list[Any] = [*layers, extra]  # Holding them keeps each `id` from being reused.
        self._numbers = {id(value): number for number, value in enumerate(self._objects)}
        self._edges: list[list[Edge]] = [[] for _ in self._objects]
        self._at = 0  # The object that is being written.
        self._wanted: list[int] = []
        self._special: dict[int, _Write] = {}  # For objects that are known by where they are.
        self._nested = 0  # How often one object cannot be made before another is complete.
        # Gymnasium's own envs draw each picture afresh, so their surfaces hold no state.
        self._keeps_pixels = not type(layers[-1]).__module__.startswith("gymnasium.envs.")
        self._constants: list[int] = []
        self._boxes: list[int] = []
        self._views: list[int] = []
        self._storages: dict[int, tensors.Storage] = {}  # By address.
        self._plain: dict[int, np.ndarray] = {}  # For an array of a subclass that owns its memory.
        self._regions: list[tuple[int, str | None, np.ndarray]] = []  # Memory that is not NumPy's.
        self._spans: list[Any] = []  # The same, by address.
        self._engines: list[int] = []
        self._classes: dict[str, tuple[type, int]] = {}  # To be carried, each with a node that needs it.
        self._functions: dict[int, bool] = {}  # The same, with whether the reader should prefer our copy.

    def run(self) -> dict[str, Any]:
        """Return the state's `nodes`, `places`, `held` and `carried`, or raise SnapshotError."""
        try:
            self._walk()
            self._write_shared_boxes()
            self._write_changed_constants()
            if self._views or self._storages:
                self._write_views()
            code = self._carried() if self._classes or self._functions else None
        except Unfit as error:
            raise SnapshotError(
                f"cannot take a snapshot: `{self.path(self._at)}` {error}"
            ) from error.__cause__
        places: dict[int, list[Edge]] = {}  # For what the reader must find in the env, and for its holders.
        for number in self._wanted:
            if number > len(self._layers) and number not in places:
                places[number] = edges = self._edges[number][:_MAX_EDGES]
                self._wanted += [edge[0] for edge in edges]
        found = sorted((self._numbers[each], each) for each in self._numbers.keys() & self._held.keys())
        held = {number: self._held[each] for number, each in found if number > len(self._layers)}
        return {"nodes": self._nodes, "places": places, "held": held, "carried": code}

    @property
    def is_intricate(self) -> bool:
        """Whether reading might recurse too deeply, or meet a circle that it cannot close."""
        return self._nested > _MAX_NESTED

    def path(self, number: int) -> str:
        return paths.describe(number, paths.root_names(self._layers), lambda at: self._edges[at][0])

    def object_at(self, number: int) -> Any:
        return self._objects[number]

    def _walk(self) -> None:
        objects, nodes = self._objects, self._nodes
        while (at := len(nodes)) < len(objects):
            self._at, value = at, objects[at]
            if at > _MAX_NODES:
                raise Unfit(f"is one of more than {_MAX_NODES:,} objects. {ADVICE}")
            if at < len(self._layers):
                nodes.append(self._layer(value))
            else:
                nodes.append((self._special.get(at) or _writer_for(type(value)))(self, value))

    def add_part(self, content: Any) -> str:
        if (name := content_hash(content)) not in self.parts:
            self.parts[name] = bytes(content)
        return name

    def hold(self, value: Any, name: str) -> Any:
        return self._value(value, ATTRIBUTE, name)

    def _value(self, value: Any, kind: int = UNKNOWN, key: Any = "") -> Any:
        """Return what stands for a value that the current object holds at this step."""
        cls = type(value)
        if cls in ATOMS:
            return value
        if cls is tuple and ATOMS.issuperset(map(type, value)):
            return ["tuple", *value]
        if cls in _SCALARS:
            return ["scalar", _SCALARS[cls], value.tobytes()]
        number = self._numbers.get(id(value))
        if number is None:
            number = self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
            self._edges.append([(self._at, kind, key)])
        else:
            self._edges[number].append((self._at, kind, key))
        return [number]

    def _items(self, values: Iterable[Any], kind: int = ITEM) -> list[Any]:
        values = [*values]
        if ATOMS.issuperset(map(type, values)):
            return values
        return [self._value(item, kind, at if kind == ITEM else "[...]") for at, item in enumerate(values)]

    def _attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        value = self._value
        return {
            name: item if type(item) in ATOMS else value(item, ATTRIBUTE, name)
            for name, item in attributes.items()
        }

    def _find_twin(self) -> None:
        self._wanted.append(self._at)

    # Envs and other objects.

    def _layer(self, layer: Any) -> Node:
        shape = shape_of(type(layer))
        if shape.hooks or codec_for(type(layer)):
            return _writer_for(type(layer))(self, layer)
        if shape.base is None:
            return self._refuse(layer)
        changed = self._built.changed_metadata(self._at, own_dict(layer))
        attributes = _attributes_of(layer, shape, left_out.OF_LAYERS.difference(changed))
        if pickling.has_own_pickling(type(layer)) and (node := self._by_own_pickling(layer, attributes)):
            return node
        saved = self._attributes(attributes)
        if shape.name.startswith("gymnasium.envs.toy_text.") and type(attributes.get("P")) is dict:
            self._special[saved["P"][0]] = Writer._transitions
        return ["object", shape.name, saved, None]

    def _box(self, space: Space) -> Node:
        if (described := boxes.describe(space)) is None:
            return self._object(space)
        self._find_twin()
        self._boxes.append(self._at)
        return ["box", described, self.hold(vars(space).get("_np_random"), "_np_random")]

    def _write_shared_boxes(self) -> None:
        """Write in full each Box whose bounds the env also holds itself, and so may change."""
        for number in self._boxes:
            own = vars(self._objects[number])
            if "low" in own and (id(own["low"]) in self._numbers or id(own["high"]) in self._numbers):
                self._at = number
                self._nodes[number] = self._object(self._objects[number])
        self._walk()

    def _transitions(self, table: Any) -> Node:
        if (content := pack_transitions(table)) is None:
            return self._dict(table)
        self._find_twin()
        return ["transitions", self.add_part(content)]

    def _object(self, value: Any) -> Node:
        shape = shape_of(type(value))
        if shape.in_place or shape.homeless or shape.name.startswith("gymnasium.spaces."):
            self._find_twin()
            self._name(type(value))
        contents = None
        if shape.base in _CONTAINERS:
            contents = _CONTAINERS[shape.base](self, value)
        elif shape.base in ATOMS:
            contents = ["atom", shape.base.__getnewargs__(value)[0]]
        attributes = _attributes_of(value, shape)
        cached = hashes.take_out_hash(value, attributes) if hashes.may_cache_hash(type(value)) else None
        node = ["object", shape.name, self._attributes(attributes), contents]
        if cached:
            return ["hashed", *cached, node]
        if shape.by_identity and not shape.in_place:
            for cls in (type(value), *map(type, self._layers)):
                if constant := constant_names(cls).get(id(value)):
                    self._constants.append(self._at)
                    return ["constant", shape_of(cls).name, constant[0], node]
        return node

    def _write_changed_constants(self) -> None:
        """Write as state each object that is named in capitals but belongs to a variable that has changed."""
        variables = self._objects[len(self._layers)].get("variables")
        unsure = [each for each in self._constants if id(self._objects[each]) not in self._held]
        if not (variables and unsure):
            return
        reached = self._reached_from(self._numbers[id(variables)])
        for number in reached.intersection(unsure):
            _, holder, name, node = self._nodes[number]
            if is_library(holder.partition(":")[0]):  # A library's own constants belong to no env.
                continue
            # An object with nothing in it is a sentinel, unless its own variable is the one that changed.
            if node[2] or node[3] or any(each.endswith((f":{name}", f".{name}")) for each in variables):
                self._nodes[number] = node

    def _reached_from(self, start: int) -> set[int]:
        """Return what a node holds at any depth, but not through the env or an unchanged variable."""
        children = defaultdict(list)
        for number, edges in enumerate(self._edges):
            if number > len(self._layers) and id(self._objects[number]) not in self._held:
                for holder, *_ in edges:
                    children[holder].append(number)
        reached = [start]
        for number in reached:
            reached += children.pop(number, ())
        return set(reached)

    def _with_own_pickling(self, value: Any) -> Node:
        attributes = _attributes_of(value, shape_of(type(value)))
        return self._by_own_pickling(value, attributes) or self._object(value)

    def _by_own_pickling(self, value: Any, attributes: dict[str, Any]) -> Node | None:
        """Return a node that relies on a Python class's own pickling, or None if its attributes will do."""
        shape, reduced = shape_of(type(value)), pickling.reduce(value)
        in_place = shape.in_place or self._at < len(self._layers)
        if not isinstance(reduced, pickling.Reduced):
            homeless = reduced is None or reduced.startswith("__main__:")
            return None if homeless or in_place else ["named", reduced]
        if pickling.is_believed(type(value)) and not in_place:
            return self._reduced(value, reduced, {})
        dropped = pickling.to_rebuild(value, attributes, reduced, self._can_capture)
        state = reduced.state if type(reduced.state) is dict else {}
        kept = {
            name: item
            for name, item in attributes.items()
            # A flag that the state changes tells that a handle is gone.
            if name not in dropped and not (type(item) is bool and state.get(name, item) is not item)
        }
        if not in_place:
            return (
                self._reduced(value, reduced, kept)
                if dropped or pickling.is_a_lookup(value, reduced)
                else None
            )
        if not dropped or not pickling.is_plain(reduced):
            return None
        self._find_twin()
        saved = self._value(reduced.state, UNKNOWN, ".__getstate__()")
        return ["object", self._name(type(value)), self._attributes(kept), None, [dropped, saved]]

    def _reduced(self, value: Any, reduced: pickling.Reduced, attributes: dict[str, Any]) -> Node:
        """Write an object as pickle does, with `attributes` to set afterwards, which it might drop."""
        self.rebuilt.add(name := self._name(type(value)))
        saved = self._attributes(attributes)  # First, so that a path names the attribute.
        fields = [self._value(field, UNKNOWN, "") for field in reduced]
        self._nested += not (ATOMS.issuperset(map(type, reduced.arguments)) or pickling.is_plain(reduced))
        return ["reduced", name, fields, saved]

    def _can_capture(self, value: Any) -> bool | None:
        """Tell whether an object can be captured, or with None that what it holds decides."""
        write = _writer_for(type(value))
        if id(value) in self._numbers or type(value) in ATOMS:
            return True
        if write is Writer._stream and (left_out.stream_name(value) or left_out.is_a_log(value)):
            return True
        if write is Writer._other or write is Writer._stream:
            return bool(_name_of_other(value) or (not is_handle(type(value)) and pickling.reduce(value))) or (
                None if _is_builtin_method(value) else False
            )
        return None if write in _HOLDERS else True

    def _hooks(self, value: Any) -> Node:
        for name in ("__snapshot__", "__restore__"):
            if not callable(getattr(type(value), name, None)):
                raise Unfit(f"has no `{name}` method. Define both `__snapshot__` and `__restore__`")
        self._find_twin()
        try:
            state = value.__snapshot__()
        except Exception as error:
            raise Unfit(f"raised {type(error).__name__} in `__snapshot__`: {error}") from error
        own = own_dict(value)
        rng = {name: own.get(name) for name in ("_np_random", "_np_random_seed") if isinstance(value, Env)}
        saved = self._value(state, UNKNOWN, ".__snapshot__()")
        return ["hooks", self._name(type(value)), saved, self._attributes(rng)]

    def _engine(self, value: Any) -> Node:
        codec = codec_for(type(value))
        assert codec is not None
        self._find_twin()
        self._engines.append(self._at)
        return ["engine", codec.name, codec.save(value, self)]

    def _left_out(self, value: Any) -> Node:
        cls = type(value)
        if self._keeps_pixels and surfaces.is_surface(cls) and surfaces.is_open(value):
            return self._surface(value)
        if left_out.is_lone_patch(value):
            return self._with_own_pickling(value)
        self._find_twin()
        if isinstance(value, logging.Logger):
            return ["left out", "logger", value.name]
        if module_of(cls).startswith("pygame") and self._keeps_pixels:
            return ["left out", "clock" if cls.__name__ == "Clock" else "pygame", None]
        return ["left out", cls.__name__ if module_of(cls) == "_thread" else None, None]

    def _stream(self, value: Any) -> Node:
        if name := left_out.stream_name(value):
            return ["named", f"sys:{name}"]
        if not left_out.is_a_log(value):
            return self._other(value)
        self._find_twin()
        encoding = getattr(value, "encoding", None)
        return ["log", None if value.closed else os.path.abspath(value.name), encoding]

    def _surface(self, surface: Any) -> Node:
        self._find_twin()
        if (parent := surface.get_parent()) is not None:
            content = self._value(parent, UNKNOWN, ".get_parent()")
        else:
            self._regions.append((self._at, None, memory := surfaces.pixels(surface)))
            content = memory.tobytes() if memory.size < _PART_BYTES // 16 else self.add_part(memory.data)
        saved = surfaces.save(surface) | {"human": surfaces.is_shown(self._layers)}
        return ["surface", self._name(type(surface)), saved, content, self._attributes(own_dict(surface))]

    def _mask(self, mask: Any) -> Node:
        return ["mask", *mask.get_size(), memoryview(mask).tobytes() if all(mask.get_size()) else b""]

    def _event(self, event: Any) -> Node:
        return ["event", event.type, self._value(event.dict, UNKNOWN, "")]

    def _of_pymunk(self, member: Any) -> Node:
        world, number = pymunk_calls.place_of(member)
        saved = self._attributes(pymunk_calls.attributes_of(member))
        return ["pymunk", self._value(world, UNKNOWN, ""), number, saved]

    def _world(self, world: pymunk_calls.World) -> Node:
        members = [*world.members.items()]
        found = [
            [number, self._name(type(each)), self._value(each, UNKNOWN, "[...]")] for number, each in members
        ]
        return ["pymunk world", bytes(world.record), found]

    def _refuse(self, value: Any) -> Node:
        cls = type(value)
        name = cls.__name__ if module_of(cls) == "builtins" else f"{module_of(cls)}.{cls.__name__}"
        raise Unfit(f"is a {name}, whose state cannot be captured. {ADVICE}")

    # Containers.

    def _only_left_out(self, items: Any) -> bool:
        """Say whether these are all renderers, such as a list of sprites that is None at first."""
        for item in items:
            if type(item) in ATOMS or not shape_of(type(item)).left_out or module_of(type(item)) == "_thread":
                return False
            if (self._keeps_pixels and surfaces.is_surface(type(item))) or left_out.is_lone_patch(item):
                return False
        return bool(items)

    def _list(self, value: Any) -> Node:
        if type(value) is list and self._only_left_out(value):
            return self._left_out(value)
        return ["list", self._items(list.__iter__(value))]

    def _tuple(self, value: Any) -> Node:
        holder, kind, _ = self._edges[self._at][-1]
        self._nested += kind == ITEM and issubclass(type(self._objects[holder]), tuple)
        return ["tuple", self._items(tuple.__iter__(value))]

    def _set(self, value: Any) -> Node:
        base: Any = set if isinstance(value, set) else frozenset
        if base is frozenset and any(
            type(type(each).__hash__) is FunctionType and not isinstance(each, enum.Enum) for each in value
        ):
            self._nested += _MAX_NESTED + 1
        return [base.__name__, self._items(base.__iter__(value), UNKNOWN)]

    def _deque(self, value: Any) -> Node:
        return ["deque", self._items(deque.__iter__(value)), value.maxlen]

    def _dict(self, value: Any) -> Node:
        if type(value) is dict and self._only_left_out(value.values()):
            return self._left_out(value)
        ordered = isinstance(value, OrderedDict)
        pairs = [*(OrderedDict.items(value) if ordered else dict.items(value))]
        keys = self._items([key for key, _ in pairs], UNKNOWN)
        items = [
            self._value(item, ITEM, key) if type(key) in ATOMS else self._value(item, UNKNOWN, "[...]")
            for key, item in pairs
        ]
        if isinstance(value, defaultdict):
            return ["defaultdict", keys, items, self.hold(value.default_factory, "default_factory")]
        return ["ordereddict" if ordered else "dict", keys, items]

    def _small(self, value: Any) -> Node:
        name = SMALL_NAMES[type(value)]
        if name in ("time", "datetime") and value.fold:
            return self._other(value)
        if name in ("bytearray", "array.array"):
            self._regions.append((self._at, None, np.frombuffer(value, np.uint8)))
        return ["small", name, self._items(SMALL[name].split(value), UNKNOWN)]

    def _iterator(self, value: Any) -> Node:
        _, (source,), *position = value.__reduce__()
        return ["iterator", self._value(source), position[0] if position else None]

    def _weakref(self, value: Any) -> Node:
        # By its callback, a WeakSet forgets an object that has gone.
        callback = [self.hold(value.__callback__, "__callback__")] if value.__callback__ is not None else []
        return ["weakref", self._value(value(), UNKNOWN, "()"), *callback]

    def _proxy(self, value: Any) -> Node:
        try:
            return ["proxy", self._value(value.__repr__.__self__)]  # A proxy has no other way to its object.
        except ReferenceError:
            return ["proxy", None]

    # Arrays.

    def _array(self, array: np.ndarray) -> Node:
        if array.dtype.kind == "O":
            return ["objects", array.shape, self._items(array.flat, UNKNOWN)]
        if array.dtype.hasobject:
            return self._other(array)
        if array.base is not None and array.size:
            self._views.append(self._at)
            return []  # Only the end of the walk tells what else shares its memory.
        return self._own_array(array)

    def _own_array(self, array: np.ndarray) -> Node:
        order: Any = "F" if array.flags.fnc else "C"
        content: Any
        if array.nbytes < _PART_BYTES:
            content = array.tobytes(order)
        else:
            content = self.add_part(arrays.flat_bytes(np.asarray(array, order=order)).data)
            self._find_twin()
        return ["array", arrays.save_dtype(array.dtype), array.shape, order, array.flags.writeable, content]

    def _subarray(self, array: Any) -> Node:
        attributes = _attributes_of(array, shape_of(type(array)))
        if isinstance(array, np.memmap) and attributes.get("_mmap") is not None:
            if array.mode in ("r+", "w+"):
                raise Unfit(f"is mapped to {array.filename}, which holds its state. {ADVICE}")
            if array.mode == "r" and array.base is attributes["_mmap"] and array.filename:
                layout = (array.dtype, "r", array.offset, array.shape, "F" if array.flags.fnc else "C")
                return self._reduced(array, pickling.Reduced(np.memmap, (str(array.filename), *layout)), {})
            attributes["_mmap"] = None
        plain = self._value(np.ndarray.view(array, np.ndarray), UNKNOWN, "")
        return ["subarray", self._name(type(array)), plain, self._attributes(attributes)]

    def _tensor(self, tensor: Any) -> Node:
        if not tensors.is_plain(tensor):
            return self._other(tensor)
        start = tensor.untyped_storage().data_ptr()
        storage = self._storages.get(start)
        if storage is None or storage.bytes.size < tensor.untyped_storage().nbytes():
            storage = self._storages[start] = tensors.Storage(tensor)
        gradient = self._value(tensor.grad if tensor.is_leaf else None, UNKNOWN, ".grad")
        memory, saved = self._value(storage, UNKNOWN, ""), self._attributes(own_dict(tensor))
        return ["tensor", self._name(type(tensor)), memory, tensors.save(tensor), gradient, saved]

    def _storage(self, storage: tensors.Storage) -> Node:
        memory = storage.bytes
        self._regions.append((self._at, None, memory))
        return ["storage", memory.tobytes() if memory.size < _PART_BYTES else self.add_part(memory.data)]

    def _write_views(self) -> None:
        """Write each view as a place in an engine or in an array, or as an array if it shares nothing."""
        views = {number: self._objects[number] for number in self._views}
        owners = {number: self._owner(view) for number, view in views.items()}
        for number, storage, owner in self._storages_in_arrays(owners):
            views[number], owners[number] = storage.bytes, owner
        sharers = Counter(map(id, owners.values()))
        for number, owner in owners.items():
            self._at, view = number, views[number]
            start = address_of(view)
            place: Any = None if arrays.owner(owner).base is None else self._place_outside_numpy(start)
            shared = id(owner) in self._numbers or sharers[id(owner)] > 1
            if place is None and owner is not view and shared and owner.flags.forc:
                if id(owner) not in self._numbers:
                    self._value(owner, UNKNOWN, ".base")
                    self._nodes.append(self._own_array(owner))
                place = self._numbers[id(owner)], None, start - address_of(owner)
            elif place is None and owner is not view and id(owner) in self._held and owner.flags.forc:
                # The owner may be a whole data set, so only the view is saved, for a reader that lacks it.
                [holder], copy = self._value(owner, UNKNOWN, ".base"), self._own_array(view)
                self._nodes.append(["atom", None])
                place = holder, None, start - address_of(owner), copy
            if place is None:
                self._nodes[number] = self._own_array(view)
            else:
                dtype = arrays.save_dtype(view.dtype)
                self._nodes[number] = ["view", dtype, view.shape, view.strides, view.flags.writeable, *place]

    def _owner(self, view: np.ndarray) -> np.ndarray:
        owner = arrays.owner(view)
        if type(owner) is np.ndarray:
            return owner
        return self._plain.setdefault(id(owner), np.ndarray.view(owner, np.ndarray))

    def _storages_in_arrays(self, owners: dict[int, np.ndarray]) -> list[tuple[int, Any, np.ndarray]]:
        """Return the storages that `torch.from_numpy` made of an array here, each with that array."""
        storages = [each for each in self._storages.values() if each.may_be_numpys]
        held = (*owners.values(), *self._objects) if storages else ()
        own = [each for each in held if type(each) is np.ndarray and each.base is None and each.flags.forc]
        found = []
        for storage in storages:
            start = address_of(storage.bytes)
            owner = next((each for each in own if 0 <= start - address_of(each) < each.nbytes), None)
            if owner is not None:
                found.append((self._numbers[id(storage)], storage, owner))
        return found

    def _place_outside_numpy(self, start: int) -> tuple[int, str | None, int] | None:
        """Return the node and the engine's array that hold this address, and the offset there."""
        while self._engines:
            value = self._objects[number := self._engines.pop(0)]
            found = codec_for(type(value)).arrays(value)  # type: ignore[union-attr]
            self._regions += [(number, name, array) for name, array in found.items()]
        if len(self._spans) < len(self._regions):
            self._spans = [(address_of(array), array.nbytes, *place) for *place, array in self._regions]
        for base, size, number, name in self._spans:
            if 0 <= start - base < size:
                return number, name, start - base
        return None

    def _scalar(self, value: np.generic) -> Node:
        if value.dtype.hasobject:
            return self._other(value)
        return ["item", self._own_array(np.array(value))]

    def _dtype(self, value: np.dtype) -> Node:
        if value.kind == "T":  # NumPy's strings of any length.
            return self._other(value)
        return ["dtype", arrays.save_dtype(value)]

    # Generators.

    def _generator(self, value: np.random.Generator) -> Node:
        return ["generator", self._value(value.bit_generator, UNKNOWN, ".bit_generator")]

    def _bits(self, value: Any) -> Node:
        return ["bits", *generators.save_bits(value)]

    def _sequence(self, value: np.random.SeedSequence) -> Node:
        return ["seed sequence", *generators.save_sequence(value)]

    def _random_state(self, value: Any) -> Node:
        if value is generators.GLOBALS["numpy"]:
            return ["global generator", "numpy"]
        state = value.get_state(legacy=False)
        return ["random state", self._value(value._bit_generator), state["has_gauss"], state["gauss"]]

    def _random(self, value: random.Random) -> Node:
        if value is generators.GLOBALS["random"]:
            return ["global generator", "random"]
        return ["random", *value.getstate()]

    # Code.

    def _name(self, cls: type) -> str:
        """Return a class's name, and carry the class if the reader may have no way to find it."""
        name = shape_of(cls).name
        if is_homeless(cls) and name not in self._built.code.classes and id(cls) not in self._held:
            self._classes.setdefault(name, (cls, self._at))
        return name

    def _carried(self) -> dict[str, Any]:
        """Pickle the functions together, so that they go on sharing their globals, and then the classes."""

        def of_env(cls: type) -> str | None:
            name = names.name_of(cls)
            return name if is_homeless(cls) and name in self._built.code.classes else None

        found: dict[str, Any] = {"python": carried.PYTHON, "preferred": self._functions}
        try:
            if self._functions:
                self._at = next(iter(self._functions))
                functions = {number: carried.bare(self._objects[number]) for number in self._functions}
                found["functions"] = carried.dumps(
                    functions, lambda cls: self._name(cls) if is_homeless(cls) else None
                )
            if self._classes:
                self._at = next(iter(self._classes.values()))[1]
                found["names"] = [*self._classes]
                found["classes"] = carried.dumps(
                    {name: each[0] for name, each in self._classes.items()}, of_env
                )
        except Exception as error:
            # What this process's own script defines is there when that script is run again.
            scope = vars(sys.modules["__main__"])
            if all(self._objects[each].__globals__ is scope for each in self._functions) and all(
                names.loaded(name) is cls for name, (cls, _) in self._classes.items()
            ):
                return {}
            raise Unfit(
                f"needs code that can be neither imported nor pickled ({error}). Define it in a module"
            ) from error
        return found

    def _class(self, value: type) -> Node:
        self._find_twin()
        return ["class", self._name(value)]

    def _enum(self, value: enum.Enum) -> Node:
        self._find_twin()
        named = type(value).__members__.get(value._name_) is value
        return ["enum", self._name(type(value)), value._name_ if named else int(value._value_)]

    def _module(self, value: ModuleType) -> Node:
        if value.__name__ == "pybullet":  # Its worlds belong to the module.
            raise Unfit(f"is pybullet, whose state cannot be captured. {ADVICE}")
        return ["named", value.__name__]

    def _function(self, value: FunctionType) -> Node:
        name = names.name_of(value)
        if not name.startswith("__main__:") and names.loaded(name) is value:
            return ["named", name]
        self._find_twin()
        module, scope = sys.modules.get(value.__module__), value.__globals__
        in_module = getattr(module, "__dict__", None) is scope
        if (name.startswith("__main__:") or not in_module) and id(value) not in self._held:
            own = self._built.code
            foreign = not in_module and id(scope) not in own.scopes  # Its globals came with it.
            if foreign or value.__code__ not in own.functions:
                self._functions[self._at] = foreign
        variables = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        cells = {variable: self._value(cell, VARIABLE, variable) for variable, cell in variables}
        defaults = [self.hold(getattr(value, each), each) for each in ("__defaults__", "__kwdefaults__")]
        mark = names.fingerprint(value.__code__)
        return ["function", name, mark, cells, *defaults, self._attributes(vars(value))]

    def _cell(self, value: CellType) -> Node:
        content = paths.follow(value, ATTRIBUTE, "cell_contents")
        return ["cell"] if content is MISSING else ["cell", self.hold(content, "cell_contents")]

    def _method(self, value: Any) -> Node:
        holder, name = value.__self__, getattr(value, "__name__", "")
        own = _class_attribute(holder, name)
        function = getattr(value, "__func__", None)
        if function is None or function is getattr(own, "__func__", own):
            return ["method", self.hold(holder, "__self__"), name]
        return ["bound", self.hold(holder, "__self__"), self.hold(function, "__func__")]

    def _other(self, value: Any) -> Node:
        """Write an object whose state Python cannot see, or refuse."""
        cls = type(value)
        if isinstance(getattr(cls, "__members__", None), dict):  # One of pybind11's enums.
            return ["enum", names.name_of(cls), value.name]
        if name := _name_of_other(value):
            return ["named", name]
        if _is_builtin_method(value):
            return self._method(value)
        reduced = None if is_handle(cls) else pickling.reduce(value)
        if not isinstance(reduced, pickling.Reduced):
            return ["named", reduced] if reduced else self._refuse(value)
        attributes = {} if pickling.is_believed(cls) else _attributes_of(value, shape_of(cls))
        dropped = pickling.to_rebuild(value, attributes, reduced, self._can_capture) if attributes else []
        return self._reduced(
            value, reduced, {name: attributes[name] for name in attributes if name not in dropped}
        )

    def _partial(self, value: partial) -> Node:
        fields = [self.hold(getattr(value, name), name) for name in ("func", "args", "keywords")]
        return ["partial", *fields]


def _name_of_other(value: Any) -> str | None:
    """Return the name of a function that is not written in Python, or of PyTorch's global generator."""
    if value is names.loaded("torch:default_generator"):
        return "torch:default_generator"
    if not callable(value):
        return None
    name, short = names.name_of(value), getattr(value, "__name__", "")
    candidates = (
        name,
        f"numpy{name}",
        f"numpy:{short}",
        f"{name.partition(':')[0]}:{short}",
        f"builtins{name}",
    )
    return next((each for each in candidates if names.loaded(each) is value), None)


def _is_builtin_method(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None)


def _class_attribute(holder: Any, name: str) -> Any:
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), None)


def _attributes_of(value: Any, shape: Shape, skipped: frozenset[str] = frozenset()) -> dict[str, Any]:
    found = {
        name: item
        for name, item in own_dict(value).items()
        if name not in skipped and name not in shape.skipped
    }
    if type(step := found.get("step")) is MethodType and step.__func__ is shortcuts.step:
        del found["step"]
    for name in shape.slots:
        if (item := paths.follow(value, ATTRIBUTE, name)) is not MISSING:
            found[name] = item
    return found


_Write = Callable[[Writer, Any], Node]
_CONTAINERS: dict[type, _Write] = {
    list: Writer._list,
    tuple: Writer._tuple,
    set: Writer._set,
    frozenset: Writer._set,
    deque: Writer._deque,
    dict: Writer._dict,
    OrderedDict: Writer._dict,
    defaultdict: Writer._dict,
}
_EXACT: dict[type, _Write] = {
    **_CONTAINERS,
    **dict.fromkeys(SMALL_NAMES, Writer._small),
    **dict.fromkeys(ITERATORS, Writer._iterator),
    **dict.fromkeys(generators.BIT_GENERATORS.values(), Writer._bits),
    **dict.fromkeys(weakref.ProxyTypes, Writer._proxy),
    spaces.Box: Writer._box,
    spaces.Discrete: Writer._box,
    tensors.Storage: Writer._storage,
    pymunk_calls.World: Writer._world,
    np.ndarray: Writer._array,
    np.random.Generator: Writer._generator,
    np.random.SeedSequence: Writer._sequence,
    np.random.RandomState: Writer._random_state,
    random.Random: Writer._random,
    FunctionType: Writer._function,
    CellType: Writer._cell,
    MethodType: Writer._method,
    partial: Writer._partial,
    weakref.ref: Writer._weakref,
}
_BY_BASE: dict[type, _Write] = {
    type: Writer._class,
    enum.Enum: Writer._enum,
    ModuleType: Writer._module,
    np.ndarray: Writer._subarray,
    np.generic: Writer._scalar,
    np.dtype: Writer._dtype,
    io.IOBase: Writer._stream,
}
_BY_NAME: dict[str, _Write] = {"pygame.mask:Mask": Writer._mask, "pygame.event:Event": Writer._event}
_HOLDERS = {
    *_CONTAINERS.values(),
    Writer._object,
    Writer._function,
    Writer._cell,
    Writer._method,
    Writer._partial,
}


@per_class
def _writer_for(cls: type) -> _Write:
    if cls in _EXACT:
        return _EXACT[cls]
    shape = shape_of(cls)
    if shape.hooks:
        return Writer._hooks
    if codec_for(cls):
        return Writer._engine
    if shape.left_out:
        return Writer._left_out
    for base, write in _BY_BASE.items():
        if issubclass(cls, base):
            return write
    if shape.name in _BY_NAME:
        return _BY_NAME[shape.name]
    if tensors.is_tensor(cls):
        return Writer._tensor
    if pymunk_calls.is_member(cls):
        return Writer._of_pymunk
    if shape.base is None:
        return Writer._other
    return Writer._with_own_pickling if pickling.has_own_pickling(cls) else Writer._object
