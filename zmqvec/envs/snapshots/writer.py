"""Walking an env into a flat list of nodes, which `reader.py` turns back into objects.

Every object is one node however many others hold it, and is referred to as `[number]`. The walk is breadth
first with no recursion, so a long chain of objects is no trouble. The first nodes are the wrappers from the
outside in, the env, and the caller's own values. Nothing in the env is changed.
"""

from __future__ import annotations

import enum
import io
import logging
import random
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Env, Space

from zmqvec.envs import shortcuts
from zmqvec.envs.snapshots import arrays, generators, left_out, names, paths
from zmqvec.envs.snapshots.caches import per_class
from zmqvec.envs.snapshots.classes import ATOMS, Shape, own_dict, shape_of
from zmqvec.envs.snapshots.constants import constant_names
from zmqvec.envs.snapshots.engines import codec_for
from zmqvec.envs.snapshots.errors import ADVICE, SnapshotError, Unfit
from zmqvec.envs.snapshots.parts import content_hash, pack_transitions
from zmqvec.envs.snapshots.paths import ATTRIBUTE, ITEM, MISSING, UNKNOWN, VARIABLE, Edge
from zmqvec.envs.snapshots.small_values import ITERATORS, SMALL, SMALL_NAMES

_PART_BYTES = 1 << 20  # An array this large is more likely a data set than an observation.
_MAX_EDGES = 8
_MAX_NODES = 2_000_000
_SCALARS = {cls: np.dtype(cls).str for cls in {np.dtype(code).type for code in "?bhilqBHILQefdFD"}}
Node = list[Any]


class Writer:
    """One capture of one env. `run` fills the attributes, or raises SnapshotError.

    Attributes:
        nodes: One for each object.
        places: For an object that the reader must find in the env, and for its holders, the steps to it.
        parts: Large pieces, by name.
    """

    def __init__(self, layers: list[Any], extra: dict[str, Any]) -> None:
        self.nodes: list[Node] = []
        self.places: dict[int, list[Edge]] = {}
        self.parts: dict[str, bytes] = {}
        self._layers = layers
        self._objects: list[Any] = [*layers, extra]  # Holding them keeps each `id` from being reused.
        self._numbers = {id(value): number for number, value in enumerate(self._objects)}
        self._edges: list[list[Edge]] = [[] for _ in self._objects]
        self._at = 0  # The object that is being written.
        self._wanted: list[int] = []
        self._special: dict[int, _Write] = {}  # For objects that are known by where they are.
        self._views: list[int] = []
        self._engines: list[int] = []
        self._engine_arrays: dict[int, list[tuple[int, int, str]]] = {}

    def run(self) -> None:
        try:
            self._walk()
            if self._views:
                self._write_views()
        except Unfit as error:
            path = paths.describe(self._at, paths.root_names(self._layers), lambda at: self._edges[at][0])
            raise SnapshotError(f"cannot take a snapshot: `{path}` {error}") from error.__cause__
        for number in self._wanted:
            if number > len(self._layers) and number not in self.places:
                self.places[number] = edges = self._edges[number][:_MAX_EDGES]
                self._wanted += [edge[0] for edge in edges]

    def _walk(self) -> None:
        objects, nodes = self._objects, self.nodes
        while (at := len(nodes)) < len(objects):
            self._at, value = at, objects[at]
            if at > _MAX_NODES:
                raise Unfit(f"is one of more than {_MAX_NODES:,} objects. {ADVICE}")
            if at < len(self._layers):
                nodes.append(self._layer(value))
            else:
                nodes.append((self._special.get(at) or _writer_for(type(value)))(self, value))

    def keys_among(self, held: Mapping[int, Any]) -> dict[int, Any]:
        """Return by node the keys that `held` has by `id`."""
        found = sorted((self._numbers[each], each) for each in self._numbers.keys() & held.keys())
        return {number: held[each] for number, each in found if number > len(self._layers)}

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
        attributes = _attributes_of(layer, shape, left_out.OF_LAYERS)
        saved = self._attributes(attributes)
        for name in left_out.SPACES:
            if isinstance(attributes.get(name), Space):
                self._special[saved[name][0]] = Writer._space
        if shape.name.startswith("gymnasium.envs.toy_text.") and type(attributes.get("P")) is dict:
            self._special[saved["P"][0]] = Writer._transitions
        return ["object", shape.name, saved, None]

    def _space(self, space: Space) -> Node:
        self._find_twin()
        found = [vars(each).get("_np_random") for each in generators.subspaces(space)]
        return ["space", space.shape, self._items(found, UNKNOWN)]

    def _transitions(self, table: Any) -> Node:
        if (content := pack_transitions(table)) is None:
            return self._dict(table)
        self._find_twin()
        return ["transitions", self.add_part(content)]

    def _object(self, value: Any) -> Node:
        shape = shape_of(type(value))
        if shape.in_place or "<locals>" in shape.name or shape.name.startswith("__main__:"):
            self._find_twin()
        contents = None
        if shape.base in _CONTAINERS:
            contents = _CONTAINERS[shape.base](self, value)
        elif shape.base in ATOMS:
            contents = ["atom", shape.base.__getnewargs__(value)[0]]
        node = ["object", shape.name, self._attributes(_attributes_of(value, shape)), contents]
        if shape.by_identity and not shape.in_place:
            for cls in (type(value), *map(type, self._layers)):
                if constant := constant_names(cls).get(id(value)):
                    return ["constant", shape_of(cls).name, constant[0], node]
        return node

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
        return ["hooks", shape_of(type(value)).name, saved, self._attributes(rng)]

    def _engine(self, value: Any) -> Node:
        codec = codec_for(type(value))
        assert codec is not None
        self._find_twin()
        self._engines.append(self._at)
        return ["engine", codec.name, codec.save(value, self)]

    def _left_out(self, value: Any) -> Node:
        self._find_twin()
        if isinstance(value, logging.Logger):
            return ["left out", "logger", value.name]
        return ["left out", type(value).__name__ if type(value).__module__ == "_thread" else None, None]

    def _stream(self, value: Any) -> Node:
        name = left_out.stream_name(value)
        return ["named", f"sys:{name}"] if name else self._refuse(value)

    def _refuse(self, value: Any) -> Node:
        cls = type(value)
        name = cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"
        raise Unfit(f"is a {name}, whose state cannot be captured. {ADVICE}")

    # Containers.

    def _only_left_out(self, items: Any) -> bool:
        """Say whether these are all renderers, such as a list of sprites that is None at first."""
        for item in items:
            if type(item) in ATOMS or not shape_of(type(item)).left_out or type(item).__module__ == "_thread":
                return False
        return bool(items)

    def _list(self, value: Any) -> Node:
        if type(value) is list and self._only_left_out(value):
            return self._left_out(value)
        return ["list", self._items(list.__iter__(value))]

    def _tuple(self, value: Any) -> Node:
        return ["tuple", self._items(tuple.__iter__(value))]

    def _set(self, value: Any) -> Node:
        base: Any = set if isinstance(value, set) else frozenset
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
        return ["small", name, self._items(SMALL[name].split(value), UNKNOWN)]

    def _iterator(self, value: Any) -> Node:
        _, (source,), *position = value.__reduce__()
        return ["iterator", self._value(source), position[0] if position else None]

    def _weakref(self, value: Any) -> Node:
        return ["weakref", self._value(value(), UNKNOWN, "()")]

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
            raise Unfit(f"has the dtype {array.dtype}, which cannot be captured. {ADVICE}")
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

    def _write_views(self) -> None:
        """Write each view as a place in an engine or in an array, or as an array if it shares nothing."""
        owners = {number: arrays.owner(self._objects[number]) for number in self._views}
        sharers: dict[int, int] = defaultdict(int)
        for owner in owners.values():
            sharers[id(owner)] += 1
        for number, owner in owners.items():
            self._at, view = number, self._objects[number]
            start = arrays.address(view)
            place = None if owner.base is None else self._place_in_engine(start)
            shared = id(owner) in self._numbers or sharers[id(owner)] > 1
            if place is None and owner is not view and shared and owner.flags.forc:
                if id(owner) not in self._numbers:
                    self._value(owner, UNKNOWN, ".base")
                    self.nodes.append(self._own_array(owner))
                place = self._numbers[id(owner)], None, start - arrays.address(owner)
            if place is None:
                self.nodes[number] = self._own_array(view)
            else:
                dtype = arrays.save_dtype(view.dtype)
                self.nodes[number] = ["view", dtype, view.shape, view.strides, view.flags.writeable, *place]

    def _place_in_engine(self, start: int) -> tuple[int, str | None, int] | None:
        """Return the engine and the array of it that hold this address, and the offset in that array."""
        for number in self._engines:
            if number not in self._engine_arrays:
                value = self._objects[number]
                found = codec_for(type(value)).arrays(value)  # type: ignore[union-attr]
                self._engine_arrays[number] = [(arrays.address(a), a.nbytes, key) for key, a in found.items()]
            for base, size, name in self._engine_arrays[number]:
                if 0 <= start - base < size:
                    return number, name, start - base
        return None

    def _scalar(self, value: np.generic) -> Node:
        if value.dtype.hasobject:
            return self._refuse(value)
        return ["item", self._own_array(np.array(value))]

    def _dtype(self, value: np.dtype) -> Node:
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

    def _class(self, value: type) -> Node:
        self._find_twin()
        return ["class", names.name_of(value)]

    def _enum(self, value: enum.Enum) -> Node:
        self._find_twin()
        named = type(value).__members__.get(value._name_) is value
        return ["enum", names.name_of(type(value)), value._name_ if named else int(value._value_)]

    def _module(self, value: ModuleType) -> Node:
        if value.__name__ == "pybullet":  # Its worlds belong to the module.
            raise Unfit(f"is pybullet, whose state cannot be captured. {ADVICE}")
        return ["named", value.__name__]

    def _function(self, value: FunctionType) -> Node:
        name = names.name_of(value)
        if not name.startswith("__main__:") and names.loaded(name) is value:
            return ["named", name]
        self._find_twin()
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
        """Write an enum or a function that is not written in Python, or refuse."""
        if isinstance(getattr(type(value), "__members__", None), dict):  # One of pybind11's enums.
            return ["enum", names.name_of(type(value)), value.name]
        if callable(value):
            name = names.name_of(value)
            for candidate in (name, f"numpy{name}", f"numpy:{getattr(value, '__name__', '')}"):
                if names.loaded(candidate) is value:
                    return ["named", candidate]
            if type(value) is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
                return self._method(value)
        return self._refuse(value)

    def _partial(self, value: partial) -> Node:
        fields = [self.hold(getattr(value, name), name) for name in ("func", "args", "keywords")]
        return ["partial", *fields]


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
    np.generic: Writer._scalar,
    np.dtype: Writer._dtype,
    io.IOBase: Writer._stream,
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
    return Writer._other if shape.base is None else Writer._object
