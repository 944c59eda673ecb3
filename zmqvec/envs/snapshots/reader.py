"""Building the objects of `writer.py`'s nodes for one env, which is changed only by `apply`.

Most objects are built anew, since the env's own may be constants that other envs share. Envs, engines and
objects with `__restore__` are changed in place instead: each has a *twin*, the object that this env has where
the saved env had it. Nothing is imported, and no constructor is run.
"""

from __future__ import annotations

import enum
import logging
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from gymnasium import Space

from zmqvec.envs.snapshots import arrays, generators, left_out, names, paths
from zmqvec.envs.snapshots.classes import ATOMS, IMMUTABLE_BASES, Shape, own_dict, shape_of
from zmqvec.envs.snapshots.constants import constants_near
from zmqvec.envs.snapshots.engines import codec_for, codec_named
from zmqvec.envs.snapshots.errors import ADVICE, SnapshotError, Unfit
from zmqvec.envs.snapshots.parts import content_hash, pack_transitions, unpack_transitions
from zmqvec.envs.snapshots.paths import ITEM, MISSING
from zmqvec.envs.snapshots.small_values import SMALL

_NO_TWIN = f"has no counterpart in this env. Make it in the env's constructor. Or: {ADVICE}"
_LOCKS: dict[str, Callable[[], Any]] = {"lock": threading.Lock, "RLock": threading.RLock}
_EMPTY: dict[str, Any] = {
    "list": list,
    "set": set,
    "deque": deque,
    "dict": dict,
    "ordereddict": OrderedDict,
    "defaultdict": defaultdict,
}


class Reader:
    """`newer` names packages whose version differs. Their objects keep attributes that the state lacks."""

    def __init__(
        self,
        layers: list[Any],
        state: dict[str, Any],
        parts: dict[str, bytes],
        newer: tuple[str, ...],
        find: Callable[[Any], Any] | None,
        twin: Any,
    ) -> None:
        self._layers, self._nodes, self._places, self._parts = layers, state["nodes"], state["places"], parts
        self._find: Any = find
        self._held: dict[int, Any] = state.get("held", {}) if find else {}
        self._newer = newer
        self._finder = names.Finder(layers)
        self._built: dict[int, Any] = {}
        self._twins: dict[int, Any] = dict(enumerate([*layers, MISSING if twin is None else twin]))
        self._claimed = set(map(id, layers))
        # Containers and objects start empty, so that they can hold each other. These fill them.
        self._unfilled: dict[int, Callable[[], None]] = {}
        self._eager = False  # Set while a key is built, since its hash needs its contents.
        self._last: list[Callable[[], None]] = []
        self._changes: list[Callable[[], None]] = []
        self._engine_changes: list[Callable[[], None]] = []
        self._hook_calls: dict[int, tuple[Any, Any]] = {}
        self._at = 0

    def run(self) -> dict[str, Any]:
        """Build everything, and return the caller's own values."""
        try:
            *_, extra = [self.value([number]) for number in range(len(self._layers) + 1)]
            while self._unfilled:
                for number in [*self._unfilled]:
                    self._fill(number)
            for finish in self._last:
                finish()
        except Unfit as error:
            raise SnapshotError(f"cannot restore the snapshot: {self._path(self._at)} {error}") from None
        return extra

    def apply(self) -> None:
        for change in (*self._changes, *self._engine_changes):
            change()
        # The innermost go first, so that each `__restore__` finds what it holds already restored.
        for number, (target, state) in sorted(self._hook_calls.items(), reverse=True):
            try:
                target.__restore__(state)
            except Exception as error:
                raise SnapshotError(
                    f"{self._path(number)} raised {type(error).__name__} in `__restore__`: {error}. "
                    "The env is partly restored, so reset it or restore it again"
                ) from error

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
        if number not in self._built:
            before, self._at = self._at, number
            node = self._nodes[number]
            found = self._find(_hashable(self._held[number])) if number in self._held else MISSING
            self._built[number] = _READERS[node[0]](self, *node) if found is MISSING else found
            self._at = before
        if self._eager:
            self._fill(number)
        return self._built[number]

    def _values(self, saved: list[Any]) -> list[Any]:
        value = self.value
        return [value(item) if type(item) is list else item for item in saved]

    def _keys(self, saved: list[Any]) -> list[Any]:
        """Build values that are about to be hashed."""
        for item in saved:
            if type(item) is list and type(item[0]) is int and self._hashes_contents(item[0]):
                before, self._eager = self._eager, True
                self.value(item)
                self._eager = before
        return self._values(saved)

    def _hashes_contents(self, number: int) -> bool:
        if self._nodes[number][0] in ("tuple", "frozenset"):
            return True
        cls: Any = type(self.value([number]))
        return cls.__hash__ is not object.__hash__

    def _attributes(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Build the current object's attributes, less those that were left out and that its twin lacks."""
        found = {}
        for name, item in saved.items():
            if type(item) is not list:
                found[name] = item
            elif (value := self.value(item)) is not None or not self._lacks(name):
                found[name] = value
        return found

    def _lacks(self, name: str) -> bool:
        twin = self._twin(self._at)
        return twin is not MISSING and paths.follow(twin, paths.ATTRIBUTE, name) is MISSING

    def _fill(self, number: int) -> None:
        if fill := self._unfilled.pop(number, None):
            before, self._at = self._at, number
            fill()
            self._at = before

    def _path(self, number: int) -> str:
        if number > len(self._layers) and number not in self._places:
            return "one of its objects"
        return f"`{paths.describe(number, paths.root_names(self._layers), lambda at: self._places[at][0])}`"

    # Twins.

    def _candidates(self, number: int) -> list[Any]:
        # With `self.current = self.tasks[2]`, the list is the place that does not change.
        edges = sorted(self._places.get(number, ()), key=lambda edge: edge[1] != ITEM)
        holders = [(self._twin(holder), kind, key) for holder, kind, key in edges]
        found = [paths.follow(*step) for step in holders if step[0] is not MISSING]
        return [each for each in found if each is not MISSING]

    def _twin(self, number: int) -> Any:
        if number not in self._twins:
            self._twins[number] = MISSING  # Holders may form a circle.
            found = self._candidates(number)
            self._twins[number] = next((each for each in found if each is not None), MISSING)
        return self._twins[number]

    def _claim(self, fits: Callable[[Any], bool]) -> Any:
        """Return the current object's twin, to be changed in place, or MISSING. Each is given out once."""
        if self._at < len(self._layers):
            return self._layers[self._at]
        for twin in self._candidates(self._at):
            if id(twin) not in self._claimed and fits(twin):
                self._claimed.add(id(twin))
                self._twins[self._at] = twin
                return twin
        return MISSING

    def _class_named(self, name: str, twin_class: Any) -> Any:
        if isinstance(twin_class, type) and names.name_of(twin_class) == name:
            return twin_class
        return self._finder.find_class(name)

    # Envs and other objects.

    def _object(self, _: str, name: str, saved: dict[str, Any], contents: Any) -> Any:
        at = self._at
        cls = self._class_named(
            name, type(self._twin(at)) if at in self._places or at in self._twins else None
        )
        shape = shape_of(cls)
        if shape.base is None:
            raise Unfit(f"is a {name}, which cannot be built from data here. Use the code that was saved")
        is_layer = at < len(self._layers)
        twin = self._claim(lambda each: type(each) is cls) if shape.in_place or is_layer else MISSING
        if twin is not MISSING:
            self._unfilled[at] = lambda: self._plan_change(twin, shape, self._attributes(saved), is_layer)
            return twin
        if shape.base in IMMUTABLE_BASES:
            value = shape.base.__new__(cls, _READERS[contents[0]](self, *contents))
        else:
            value = shape.base.__new__(cls)

        def fill() -> None:
            _set_attributes(value, shape, self._attributes(saved))
            if contents is not None and shape.base not in IMMUTABLE_BASES:
                self._fill_container(value, *contents)

        self._unfilled[at] = fill
        return value

    def _plan_change(self, twin: Any, shape: Shape, attributes: dict[str, Any], is_layer: bool) -> None:
        own = own_dict(twin)
        kept = shape.skipped | (left_out.OF_LAYERS if is_layer else {"render_mode"})
        if self._newer and shape.name.startswith(self._newer):
            kept |= own.keys() - attributes.keys()

        def change() -> None:
            attributes.update({name: own[name] for name in kept if name in own})
            own.clear()
            for name, slot in shape.slots.items():
                if paths.follow(twin, paths.ATTRIBUTE, name) is not MISSING:
                    slot.__delete__(twin)
            _set_attributes(twin, shape, attributes)

        self._changes.append(change)

    def _constant(self, _: str, holder: str, name: str, node: list[Any]) -> Any:
        """Return the module's own object, unless it has changed: then it is state, whatever its name says."""
        if self._at in self._held:  # The caller knows better, and has not found it.
            return self._object(*node)
        found = constants_near(self._finder.find_class(holder)).get(name, MISSING)
        if found is MISSING:  # cloudpickle sends a script's constant only with the code that uses it.
            near = (constants_near(each) for each in self._finder.near() if isinstance(each, type))
            found = next((constants[name] for constants in near if name in constants), MISSING)
        plain = {key: item for key, item in node[2].items() if type(item) is not list}
        own = {key: paths.follow(found, paths.ATTRIBUTE, key) for key in plain}
        alike = found is not MISSING and names.name_of(type(found)) == node[1]
        if alike and ATOMS.issuperset(map(type, own.values())) and own == plain:
            return found
        return self._object(*node)

    def _hooks(self, _: str, name: str, state: Any, saved: dict[str, Any]) -> Any:
        at = self._at
        target = self._claim(lambda each: names.name_of(type(each)) == name)
        if target is MISSING:
            cls = self._finder.find_class(name)
            if (base := shape_of(cls).base) is None:
                raise Unfit(_NO_TWIN)
            target = base.__new__(cls)
        if not callable(getattr(type(target), "__restore__", None)):
            raise Unfit("was saved by its `__snapshot__`, and has no `__restore__` here. Define one")

        def fill() -> None:
            self._changes.append(partial(own_dict(target).update, self._attributes(saved)))
            self._hook_calls[at] = target, self.value(state)

        self._unfilled[at] = fill
        return target

    def _engine(self, _: str, name: str, saved: Any) -> Any:
        if (codec := codec_named(name)) is None:
            raise Unfit(f"is a {name}, whose package this process has not loaded. Import it with the env")
        twin = self._claim(lambda each: codec_for(type(each)) is codec)
        value, change = codec.load(None if twin is MISSING else twin, saved, self)
        if change:
            self._engine_changes.append(change)  # After those of what it holds, such as a model.
        return value

    def _transitions(self, _: str, name: str) -> Any:
        twin = self._twin(self._at)
        if content_hash(pack_transitions(twin) or b"") == name:
            return twin
        return unpack_transitions(self.part(name))

    def _space(self, _: str, shape: Any, saved: list[Any]) -> Any:
        twin = self._twin(self._at)
        found = generators.subspaces(twin) if isinstance(twin, Space) else []
        if len(found) != len(saved) or twin.shape != (shape if shape is None else tuple(shape)):
            raise Unfit(
                f"had another structure or shape ({shape}), and is {twin} here. Build the env as it was"
            )
        for space, rng in zip(found, self._values(saved), strict=True):
            self._changes.append(partial(vars(space).__setitem__, "_np_random", rng))
        return twin

    def _left_out(self, _: str, kind: str | None, name: str | None) -> Any:
        twin = self._twin(self._at)
        if twin is not MISSING:
            return twin
        if kind == "logger":
            return logging.getLogger(name)
        return _LOCKS[kind]() if kind in _LOCKS else None

    # Containers.

    def _container(self, *node: Any) -> Any:
        value = _EMPTY[node[0]]()
        self._unfilled[self._at] = partial(self._fill_container, value, *node)
        return value

    def _fill_container(self, value: Any, kind: str, first: list[Any], *rest: Any) -> None:
        """Fill it through its built-in class, so that no method of a subclass is run."""
        if kind == "list":
            list.extend(value, self._values(first))
        elif kind == "set":
            set.update(value, self._keys(first))
        elif kind == "deque":
            deque.__init__(value, self._values(first), rest[0])
        else:
            pairs = zip(self._keys(first), self._values(rest[0]), strict=True)
            if kind == "ordereddict":
                for key, item in pairs:
                    OrderedDict.__setitem__(value, key, item)
            else:
                dict.update(value, pairs)
            if kind == "defaultdict":
                object.__setattr__(value, "default_factory", self.value(rest[1]))

    def _iterator(self, _: str, source: Any, position: int | None) -> Any:
        sequence = self.value(source)
        if type(sequence) not in (list, tuple, range, str, bytes):
            raise Unfit(f"is an iterator over a {type(sequence).__name__}. {ADVICE}")
        iterator: Any = iter(sequence)
        if position is not None:
            self._last.append(partial(iterator.__setstate__, position))  # Its list is still empty.
        return iterator

    def _weak(self, kind: str, saved: Any) -> Any:
        target = self.value(saved)
        return (weakref.ref if kind == "weakref" else weakref.proxy)(set() if target is None else target)

    # Arrays.

    def _array(self, _: str, dtype: Any, shape: list[int], order: Any, writeable: bool, content: Any) -> Any:
        dtype = arrays.plain_dtype(dtype)

        def is_same(twin: Any) -> bool:
            # A writeable array of its own might be a module's constant, of which the saved env had a copy.
            return (
                type(twin) is np.ndarray
                and (twin.dtype, twin.shape, twin.flags.writeable) == (dtype, tuple(shape), writeable)
                and twin.flags[order]
                and (not writeable or arrays.owner(twin).base is not None)
                and content_hash(arrays.flat_bytes(twin).data) == content
            )

        if type(content) is str:
            if (twin := self._claim(is_same)) is not MISSING:
                return twin  # So envs go on sharing the pages of a large argument.
            content = self.part(content)
        array = np.ndarray(shape, dtype, content, order=order).copy(order)
        if not writeable:
            self._last.append(partial(array.setflags, write=False))  # A view of it may be writeable.
        return array

    def _view(self, _: str, dtype: Any, shape: Any, strides: Any, writeable: bool, *place: Any) -> Any:
        holder, name, offset = place
        owner = self.value([holder])
        if codec := codec_for(type(owner)):
            owner = codec.arrays(owner)[name]
        # This checks the bounds.
        view = np.ndarray(shape, arrays.plain_dtype(dtype), arrays.flat_bytes(owner), offset, strides)
        view.flags.writeable = writeable
        return view

    def _objects(self, _: str, shape: list[int], saved: list[Any]) -> Any:
        array = np.empty(len(saved), object)

        def fill() -> None:
            for index, item in enumerate(self._values(saved)):
                array[index] = item

        self._unfilled[self._at] = fill
        return array.reshape(shape)

    # Generators.

    def _random_state(self, _: str, saved: Any, has_gauss: int, gauss: float) -> Any:
        bits = self._bits(saved)
        rng = np.random.RandomState(bits)
        rng.set_state({**bits.state, "has_gauss": has_gauss, "gauss": gauss})
        return rng

    def _bits(self, saved: Any) -> Any:
        if not isinstance(bits := self.value(saved), np.random.BitGenerator):
            raise ValueError("a generator has no source of bits")
        return bits

    def _random(self, _: str, version: int, words: list[int], gauss: float | None) -> Any:
        rng = random.Random(0)
        rng.setstate((version, tuple(words), gauss))
        return rng

    # Code.

    def _enum(self, _: str, name: str, member: str | int) -> Any:
        cls = self._class_named(name, type(self._twin(self._at)))
        if issubclass(cls, enum.Flag) and type(member) is int:
            return cls(member)
        if member not in getattr(cls, "__members__", ()):
            raise Unfit(f"is {name}.{member}, which does not exist here. Use the code that was saved")
        return cls.__members__[member]

    def _function(
        self, _: str, name: str, mark: str, cells: dict[str, Any], defaults: Any, keywords: Any, saved: Any
    ) -> Any:
        twin = self._twin(self._at)
        code, scope = self._finder.find_code(name, mark, tuple(cells), twin)
        qualified = name.partition(":")[2]
        if not (cells or saved or keywords) and (defaults is None or defaults[0] == "tuple"):
            for same in (scope.get(qualified), twin):  # The env may compare it by identity.
                alike = type(same) is FunctionType and same.__code__ is code
                if alike and getattr(same, "__defaults__", None) == self.value(defaults):
                    return same
        function = FunctionType(code, scope, None, None, tuple(self._values([*cells.values()])))
        function.__qualname__, function.__module__ = qualified, name.partition(":")[0]

        def fill() -> None:
            function.__defaults__, function.__kwdefaults__ = self.value(defaults), self.value(keywords)
            vars(function).update(self._attributes(saved))

        self._unfilled[self._at] = fill
        return function

    def _cell(self, _: str, *content: Any) -> Any:
        cell = CellType()
        if content:
            self._unfilled[self._at] = lambda: setattr(cell, "cell_contents", self.value(content[0]))
        return cell

    def _method(self, _: str, saved: Any, name: str) -> Any:
        holder = self.value(saved)
        cls = holder if isinstance(holder, type) else type(holder)
        found = next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), None)
        if not (callable(found) or isinstance(found, classmethod)) or not hasattr(found, "__get__"):
            raise Unfit(f"is a method `{name}`, which {cls.__name__} lacks here. Use the code that was saved")
        return found.__get__(None if holder is cls else holder, cls)

    def _partial(self, _: str, function: Any, args: Any, keywords: Any) -> Any:
        value: Any = partial(print)

        def fill() -> None:
            value.__setstate__((self.value(function), self.value(args), self.value(keywords), None))

        self._unfilled[self._at] = fill
        return value


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key


def _set_attributes(value: Any, shape: Shape, attributes: dict[str, Any]) -> None:
    for name in shape.slots.keys() & attributes.keys():
        shape.slots[name].__set__(value, attributes.pop(name))
    own_dict(value).update(attributes)


# By a node's first item. Each is given the reader and all of the node's items.
_READERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_EMPTY, Reader._container),
    "object": Reader._object,
    "constant": Reader._constant,
    "hooks": Reader._hooks,
    "engine": Reader._engine,
    "space": Reader._space,
    "transitions": Reader._transitions,
    "left out": Reader._left_out,
    "atom": lambda reader, _, value: value,
    "tuple": lambda reader, _, items: tuple(reader._values(items)),
    "frozenset": lambda reader, _, items: frozenset(reader._keys(items)),
    "small": lambda reader, _, name, items: SMALL[name].join(*reader._values(items)),
    "iterator": Reader._iterator,
    "weakref": Reader._weak,
    "proxy": Reader._weak,
    "array": Reader._array,
    "view": Reader._view,
    "objects": Reader._objects,
    "item": lambda reader, _, node: reader._array(*node)[()],
    "dtype": lambda reader, _, saved: arrays.load_dtype(saved),
    "generator": lambda reader, _, bits: np.random.Generator(reader._bits(bits)),
    "bits": lambda reader, _, *saved: generators.load_bits(*saved),
    "seed sequence": lambda reader, _, *saved: generators.load_sequence(*saved),
    "random state": Reader._random_state,
    "random": Reader._random,
    "global generator": lambda reader, _, name: generators.GLOBALS[name],
    "class": lambda reader, _, name: reader._class_named(name, reader._twin(reader._at)),
    "enum": Reader._enum,
    "named": lambda reader, _, name: names.find_loaded(name),
    "function": Reader._function,
    "cell": Reader._cell,
    "method": Reader._method,
    "bound": lambda reader, _, holder, function: MethodType(reader.value(function), reader.value(holder)),
    "partial": Reader._partial,
}
