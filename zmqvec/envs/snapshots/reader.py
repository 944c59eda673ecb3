"""Building the objects of `writer.py`'s nodes for one env, which is changed only by `apply`.

Most objects are built anew, since the env's own may be constants that other envs share. Envs, engines and
objects with `__restore__` are changed in place instead: each has a *twin*, the object that this env has where
the saved env had it. No constructor is run, except where a class's own pickling calls it.
"""

from __future__ import annotations

import enum
import logging
import os
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from gymnasium import Space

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
from zmqvec.envs.snapshots.classes import ATOMS, IMMUTABLE_BASES, Shape, own_dict, set_attributes, shape_of
from zmqvec.envs.snapshots.constants import constants_near
from zmqvec.envs.snapshots.engines import codec_for, codec_named
from zmqvec.envs.snapshots.errors import ADVICE, SnapshotError, Unfit
from zmqvec.envs.snapshots.identity import Built
from zmqvec.envs.snapshots.parts import content_hash, pack_transitions, unpack_transitions
from zmqvec.envs.snapshots.paths import ITEM
from zmqvec.envs.snapshots.small_values import SMALL
from zmqvec.isolation.objects import MISSING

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
        as_built: Built,
    ) -> None:
        self._layers, self._nodes, self._places, self._parts = layers, state["nodes"], state["places"], parts
        self._find: Any = find
        self._held: dict[int, Any] = state.get("held", {}) if find else {}
        self._newer, self._as_built = newer, as_built
        self._finder = names.Finder(layers, self._carried_class)
        self._carried: dict[str, Any] = state.get("carried") or {}
        self._built: dict[int, Any] = {}
        self._twins: dict[int, Any] = dict(enumerate([*layers, MISSING if twin is None else twin]))
        self._claimed = set(map(id, layers))
        # Containers and objects start empty, so that they can hold each other. These fill them.
        self._unfilled: dict[int, Callable[[], Any]] = {}
        # These need all that the object holds to be complete: hashing its keys, or its `__setstate__`.
        self._unfinished: dict[int, list[Callable[[], None]]] = {}
        self._children: dict[int, list[int]] = defaultdict(list)
        self._busy: set[int] = set()  # Being built or filled.
        self._complete: set[int] = set(range(len(layers)))
        self._last: list[Callable[[], None]] = []
        self._changes: list[Callable[[], None]] = []
        self._engine_changes: list[Callable[[], None]] = []
        self._hook_calls: dict[int, tuple[str, Callable[[], None]]] = {}
        self.at = 0  # The node that is being read.

    def run(self) -> dict[str, Any]:
        """Build everything, and return the caller's own values."""
        try:
            *_, extra = [self.value([number]) for number in range(len(self._layers) + 1)]
            while self._unfilled:
                for number in [*self._unfilled]:
                    self._fill(number)
            if self._unfinished:
                self._complete.intersection_update(range(len(self._layers)))
                self._make_complete([*self._unfinished])
            for finish in self._last:
                finish()
        except Unfit as error:
            raise SnapshotError(f"cannot restore the snapshot: {self._path(self.at)} {error}") from None
        return extra

    def apply(self) -> None:
        for change in (*self._changes, *self._engine_changes):
            change()
        # The innermost go first, so that each `__restore__` finds what it holds already restored.
        for number, (name, call) in sorted(self._hook_calls.items(), reverse=True):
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
        if number not in self._built:
            self.at, node = number, self._nodes[number]
            self._busy.add(number)
            found = self._find(_hashable(self._held[number])) if number in self._held else MISSING
            self._built[number] = _READERS[node[0]](self, *node) if found is MISSING else found
            self._busy.discard(number)
            self.at = before
        return self._built[number]

    def _values(self, saved: list[Any]) -> list[Any]:
        value = self.value
        return [value(item) if type(item) is list else item for item in saved]

    def _completed(self, saved: list[Any]) -> list[Any]:
        """Build values with all that they hold, as far as a circle of holders allows."""
        values = self._values(saved)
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

    def _when_complete(self, finish: Callable[[], None]) -> None:
        self._unfinished.setdefault(self.at, []).append(finish)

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
        twin = self._twin(self.at)
        return twin is not MISSING and paths.follow(twin, paths.ATTRIBUTE, name) is MISSING

    def _fill(self, number: int) -> None:
        if fill := self._unfilled.pop(number, None):
            before, self.at = self.at, number
            self._busy.add(number)
            fill()
            self._busy.discard(number)
            self.at = before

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
            unknown, self._twins[number] = [number], MISSING
            for each in unknown:
                for holder, *_ in self._places.get(each, ()):
                    if holder not in self._twins:
                        self._twins[holder] = MISSING
                        unknown.append(holder)
            # An object comes after its first holder. Only a second pass knows all of its other holders.
            for each in sorted(unknown) * min(len(unknown), 2):
                self._twins[each] = next(
                    (twin for twin in self._candidates(each) if twin is not None), MISSING
                )
        return self._twins[number]

    def _claim(self, fits: Callable[[Any], bool]) -> Any:
        """Return the current object's twin, to be changed in place, or MISSING. Each is given out once."""
        if self.at < len(self._layers):
            return self._layers[self.at]
        for twin in self._candidates(self.at):
            if id(twin) not in self._claimed and fits(twin):
                self._claimed.add(id(twin))
                self._twins[self.at] = twin
                return twin
        return MISSING

    def _class_named(self, name: str, twin_class: Any) -> Any:
        if isinstance(twin_class, type) and names.name_of(twin_class) == name:
            return twin_class
        return self._finder.find_class(name)

    # Envs and other objects.

    def _class_at(self, name: str) -> Any:
        """Return the current object's class, which is its twin's if that has the same name."""
        at = self.at
        return self._class_named(
            name, type(self._twin(at)) if at in self._places or at in self._twins else None
        )

    def _object(self, _: str, name: str, saved: dict[str, Any], contents: Any, pickled: Any = None) -> Any:
        """`pickled` is the attributes that `__getstate__` dropped, and what it returned."""
        at, shape = self.at, shape_of(cls := self._class_at(name))
        if shape.base is None:
            raise Unfit(f"is a {name}, which cannot be built from data here. Use the code that was saved")
        is_layer = at < len(self._layers)
        twin = self._claim(lambda each: type(each) is cls) if shape.in_place or is_layer else MISSING
        if twin is not MISSING:
            value = twin
        elif shape.base in IMMUTABLE_BASES:
            value = shape.base.__new__(cls, _READERS[contents[0]](self, *contents))
        else:
            value = shape.base.__new__(cls)

        def fill() -> None:
            attributes = self._attributes(saved)
            if twin is MISSING:
                if self._newer and name.startswith(self._newer) and type(own := self._twin(at)) is cls:
                    attributes = own_dict(own) | attributes
                set_attributes(value, shape, attributes)
            else:
                self._plan_change(twin, shape, attributes, is_layer, pickled[0] if pickled else [])
            if pickled:
                state = self.value(pickled[1])
                self._hook_calls[at] = (
                    "__setstate__",
                    partial(_set_state, value, state, attributes, pickled[0]),
                )
            if contents is not None and shape.base not in IMMUTABLE_BASES:
                self._fill_container(value, *contents)

        self._unfilled[at] = fill
        return value

    def _plan_change(
        self, twin: Any, shape: Shape, attributes: dict[str, Any], is_layer: bool, dropped: list[str]
    ) -> None:
        at, own = self.at, own_dict(twin)
        kept = shape.skipped.union(left_out.OF_LAYERS if is_layer else {"render_mode"}, dropped)
        if self._newer and shape.name.startswith(self._newer):
            kept |= own.keys() - attributes.keys()
        kept -= attributes.keys() & left_out.METADATA

        def change() -> None:
            if is_layer:
                self._as_built.reset_metadata(at, own)
            attributes.update({name: own[name] for name in kept if name in own})
            own.clear()
            for name, slot in shape.slots.items():
                if name not in dropped and paths.follow(twin, paths.ATTRIBUTE, name) is not MISSING:
                    slot.__delete__(twin)
            set_attributes(twin, shape, attributes)

        self._changes.append(change)

    def _hashed(self, _: str, name: str, recipe: hashes.Recipe, node: list[Any]) -> Any:
        value = self._object(*node)
        shape = shape_of(type(value))
        self._when_complete(lambda: set_attributes(value, shape, {name: hashes.hash_by(recipe, value)}))
        return value

    def _reduced(self, _: str, name: str, fields: list[Any], saved: dict[str, Any]) -> Any:
        at = self.at
        function, arguments = self._completed(fields[:2])
        if at in self._built:  # Its arguments hold it, so it was built along with them.
            return self._built[at]
        value = function(*arguments)
        if names.name_of(type(value)) != name and not name.startswith(("builtins:", "itertools:")):
            raise Unfit(f"is a {name}, but its pickle gives a {type(value).__name__}. {ADVICE}")

        def fill() -> None:
            (state, items, pairs, setter), attributes = self._values(fields[2:]), self._attributes(saved)

            def finish() -> None:
                for item in items or ():
                    value.append(item)
                for key, item in pairs or ():
                    value[key] = item
                if state is not None:
                    pickling.set_state(value, state, setter)
                set_attributes(value, shape_of(type(value)), attributes)

            self._when_complete(finish)

        self._unfilled[at] = fill
        return value

    def _with_attributes(self, value: Any, saved: dict[str, Any]) -> Any:
        if saved:
            self._unfilled[self.at] = lambda: set_attributes(
                value, shape_of(type(value)), self._attributes(saved)
            )
        return value

    def _constant(self, _: str, holder: str, name: str, node: list[Any]) -> Any:
        """Return the module's own object, unless it has changed: then it is state, whatever its name says."""
        if self.at in self._held:  # The caller knows better, and has not found it.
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
        at = self.at
        target = self._claim(lambda each: names.name_of(type(each)) == name)
        if target is MISSING:
            cls: Any = self._finder.find_class(name)
            try:
                target = (shape_of(cls).base or cls).__new__(cls)
            except TypeError:
                raise Unfit(_NO_TWIN) from None
        if not callable(getattr(type(target), "__restore__", None)):
            raise Unfit("was saved by its `__snapshot__`, and has no `__restore__` here. Define one")

        def fill() -> None:
            self._changes.append(partial(own_dict(target).update, self._attributes(saved)))
            self._hook_calls[at] = "__restore__", partial(target.__restore__, self.value(state))

        self._unfilled[at] = fill
        return target

    def _engine(self, _: str, name: str, saved: Any) -> Any:
        names.imported(name.partition(".")[0])
        if (codec := codec_named(name)) is None:
            raise Unfit(f"is a {name}, whose package this process cannot import. Install it")
        twin = self._claim(lambda each: codec_for(type(each)) is codec)
        value, change = codec.load(None if twin is MISSING else twin, saved, self)
        if change:
            self._engine_changes.append(change)  # After those of what it holds, such as a model.
        return value

    def _transitions(self, _: str, name: str) -> Any:
        twin = self._twin(self.at)
        if content_hash(pack_transitions(twin) or b"") == name:
            return twin
        return unpack_transitions(self.part(name))

    def _box(self, _: str, described: list[Any], rng: Any) -> Any:
        space = self._claim(lambda each: boxes.describe(each) == described)
        if space is MISSING:
            space = boxes.build(*described)
            space._np_random = self.value(rng)
        else:
            self._changes.append(partial(vars(space).__setitem__, "_np_random", self.value(rng)))
        return space

    def _space(self, _: str, shape: Any, saved: list[Any]) -> Any:
        """Read format 1's node for an env's space, which has only the generators."""
        twin = self._twin(self.at)
        found = generators.subspaces(twin) if isinstance(twin, Space) else []
        if len(found) != len(saved) or twin.shape != (shape if shape is None else tuple(shape)):
            raise Unfit(
                f"had another structure or shape ({shape}), and is {twin} here. Build the env as it was"
            )
        for space, rng in zip(found, self._values(saved), strict=True):
            self._changes.append(partial(vars(space).__setitem__, "_np_random", rng))
        return twin

    def _left_out(self, _: str, kind: str | None, name: str | None) -> Any:
        twin = self._twin(self.at)
        if twin is not MISSING:
            return twin
        if kind == "logger":
            return logging.getLogger(name)
        if kind == "pygame" and self._is_made_in_play() and surfaces.may_be_observed(self._layers[-1]):
            raise Unfit(
                "is a font or a sound that `reset` or `step` makes, and this env lacks. "
                "Reset the env first, or make it in the constructor"
            )
        if kind == "clock":
            return names.find_named("pygame.time:Clock")()
        return _LOCKS[kind]() if kind in _LOCKS else None

    def _log(self, _: str, path: str | None, encoding: str | None) -> Any:
        """Return the env's own open file, or else go on with the one that was saved."""
        twin = self._twin(self.at)
        if left_out.is_a_log(twin) and twin.closed == (path is None):
            return twin
        try:
            file = open(path or os.devnull, "a" if encoding else "ab", encoding=encoding)  # noqa: SIM115
        except OSError as error:
            raise Unfit(
                f"is a log that cannot be opened here ({error}). Open it in the constructor"
            ) from None
        if path is None:
            file.close()
        return file

    # pygame and pymunk.

    def _surface(self, _: str, name: str, saved: dict[str, Any], content: Any, attributes: Any) -> Any:
        twin = self._twin(self.at)
        if twin is MISSING and self._is_left_to_render(saved):
            return None
        content = self.part(content) if type(content) is str else self.value(content)
        if content is None:  # It is a part of one that was left to `render`.
            return None
        surface = surfaces.load(self._class_at(name), saved, content)
        if surfaces.is_window(twin) or (saved["window"] and not saved["human"]):
            window = surfaces.window(saved["size"])
            self._changes.append(partial(window.blit, surface, (0, 0)))
            return window
        return self._with_attributes(surface, attributes)

    def _is_left_to_render(self, saved: dict[str, Any]) -> bool:
        """Tell whether an env that lacks this surface must make it itself, along with a window or a font."""
        holder, kind, _ = self._places[self.at][0]
        if kind != paths.ATTRIBUTE or self._twin(holder) is MISSING or self._nodes[holder][0] != "object":
            return False
        lazy = self._candidates(self.at) == [None]
        if (saved["window"] and saved["human"]) or (lazy and surfaces.is_shown(self._layers)):
            return True
        beside = [each[0] for each in self._nodes[holder][2].values() if type(each) is list]
        fonts = [
            each for each in beside if type(each) is int and self._nodes[each][:2] == ["left out", "pygame"]
        ]
        return any(self._twin(each) is MISSING for each in fonts) and not self._is_made_in_play()

    def _is_made_in_play(self) -> bool:
        holder, _, name = self._places[self.at][0]
        return name in surfaces.set_in_play(type(self._twin(holder)))

    def _of_pymunk(self, _: str, world: Any, number: int, saved: dict[str, Any]) -> Any:
        member = self.value(world)[number]
        if pymunk_calls.HANDLERS in saved:
            self._last.append(partial(pymunk_calls.set_handlers, member))
        return self._with_attributes(member, saved)

    def _world(self, _: str, record: bytes, members: list[Any]) -> Any:
        self._unfilled[self.at] = partial(self._values, [each[2] for each in members])
        return pymunk_calls.replay(
            record, {number: self._finder.find_class(name) for number, name, _ in members}
        )

    # Containers.

    def _container(self, *node: Any) -> Any:
        value = _EMPTY[node[0]]()
        self._unfilled[self.at] = partial(self._fill_container, value, *node)
        return value

    def _fill_container(self, value: Any, kind: str, first: list[Any], *rest: Any) -> None:
        """Fill it through its built-in class, so that no method of a subclass is run."""
        if kind == "list":
            list.extend(value, self._values(first))
        elif kind == "deque":
            deque.__init__(value, self._values(first), rest[0])
        else:
            keys, items = self._values(first), self._values(rest[0]) if rest else []
            if kind == "defaultdict":
                object.__setattr__(value, "default_factory", self.value(rest[1]))
            insert = partial(_insert, value, kind, keys, items)
            if _hashes_contents(first, keys):
                self._when_complete(partial(self._insert_or_wait, insert))
            else:
                insert()

    def _insert_or_wait(self, insert: Callable[[], None]) -> None:
        try:
            insert()
        except (AttributeError, LookupError, TypeError):  # A key holds this container, so is not complete.
            self._last.append(insert)

    def _frozenset(self, _: str, saved: list[Any]) -> Any:
        members = self._values(saved)
        return frozenset(self._completed(saved) if _hashes_contents(saved, members) else members)

    def _iterator(self, _: str, source: Any, position: int | None) -> Any:
        sequence = self.value(source)
        base: Any = next(
            (each for each in (list, tuple, range, str, bytes) if isinstance(sequence, each)), None
        )
        if base is None:
            raise Unfit(f"is an iterator over a {type(sequence).__name__}. {ADVICE}")
        iterator = base.__iter__(sequence)
        if position is not None:
            self._when_complete(partial(iterator.__setstate__, position))  # Its list is still empty.
        return iterator

    def _weak(self, kind: str, saved: Any, callback: Any = None) -> Any:
        target = self.value(saved)
        make = weakref.ref if kind == "weakref" else weakref.proxy
        return make(set()) if target is None else make(target, self.value(callback))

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
        holder, name, offset, *copy = place
        owner = self.value([holder])
        if owner is None and copy:  # The variable that it was a view of is not the same here.
            return self._array(*copy[0])
        if codec := codec_for(type(owner)):
            owner = codec.arrays(owner)[name]
        elif surfaces.is_surface(type(owner)):
            owner = np.asarray(owner.get_buffer())
        elif type(owner) is not np.ndarray:
            owner = np.asarray(owner)
        # This checks the bounds.
        view = np.ndarray(shape, arrays.plain_dtype(dtype), arrays.flat_bytes(owner), offset, strides)
        view.flags.writeable = writeable
        return view

    def _subarray(self, _: str, name: str, plain: Any, saved: dict[str, Any]) -> Any:
        return self._with_attributes(self.value(plain).view(self._finder.find_class(name)), saved)

    def _tensor(self, _: str, name: str, memory: Any, layout: list[Any], gradient: Any, saved: Any) -> Any:
        tensor = tensors.load(self._finder.find_class(name), self.value(memory), *layout)
        if gradient is not None:
            tensor.grad = self.value(gradient)
        return self._with_attributes(tensor, saved)

    def _storage(self, _: str, content: Any) -> Any:
        return tensors.load_storage(self.part(content) if type(content) is str else content)

    def _objects(self, _: str, shape: list[int], saved: list[Any]) -> Any:
        array = np.empty(len(saved), object)

        def fill() -> None:
            for index, item in enumerate(self._values(saved)):
                array[index] = item

        self._unfilled[self.at] = fill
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

    @cached_property
    def _carried_functions(self) -> dict[int, FunctionType]:
        return carried.loads(self._carried["functions"], self._carried["python"], self._finder.find_class)

    @cached_property
    def _carried_classes(self) -> dict[str, type]:
        return carried.loads(self._carried["classes"], self._carried["python"], self._finder.find_class)

    def _carried_class(self, name: str) -> type | None:
        return self._carried_classes[name] if name in self._carried.get("names", ()) else None

    def _enum(self, _: str, name: str, member: str | int) -> Any:
        cls = self._class_named(name, type(self._twin(self.at)))
        if issubclass(cls, enum.Flag) and type(member) is int:
            return cls(member)
        if member not in getattr(cls, "__members__", ()):
            raise Unfit(f"is {name}.{member}, which does not exist here. Use the code that was saved")
        return cls.__members__[member]

    def _function(
        self, _: str, name: str, mark: str, cells: dict[str, Any], defaults: Any, keywords: Any, saved: Any
    ) -> Any:
        twin = self._twin(self.at)
        at = self.at
        if self._carried.get("preferred", {}).get(at):
            code, scope = (own := self._carried_functions[at]).__code__, own.__globals__
            twin = MISSING
        else:
            copy = lambda: at in self._carried.get("preferred", ()) and self._carried_functions[at]  # noqa: E731
            code, scope = self._finder.find_code(name, mark, tuple(cells), twin, copy)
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

        self._unfilled[self.at] = fill
        return function

    def _cell(self, _: str, *content: Any) -> Any:
        cell = CellType()
        if content:
            self._unfilled[self.at] = lambda: setattr(cell, "cell_contents", self.value(content[0]))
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

        self._unfilled[self.at] = fill
        return value


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key


def _hashes_contents(saved: list[Any], keys: list[Any]) -> bool:
    """Tell whether some key is a node whose hash needs what it holds."""
    nodes = (
        key for item, key in zip(saved, keys, strict=True) if type(item) is list and type(item[0]) is int
    )
    return any(getattr(type(key), "__hash__", None) is not vars(object)["__hash__"] for key in nodes)


def _insert(value: Any, kind: str, keys: list[Any], items: list[Any]) -> None:
    if kind == "set":
        set.update(value, keys)
    elif kind == "ordereddict":
        for key, item in zip(keys, items, strict=True):
            OrderedDict.__setitem__(value, key, item)
    else:
        dict.update(value, zip(keys, items, strict=True))


def _set_state(env: Any, state: Any, attributes: dict[str, Any], dropped: list[str]) -> None:
    """Let an env rebuild what its `__getstate__` dropped, and keep all else as it was restored."""
    pickling.set_state(env, state)
    set_attributes(
        env, shape_of(type(env)), {name: attributes[name] for name in attributes if name not in dropped}
    )


# By a node's first item. Each is given the reader and all of the node's items.
_READERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_EMPTY, Reader._container),
    "object": Reader._object,
    "constant": Reader._constant,
    "hooks": Reader._hooks,
    "engine": Reader._engine,
    "hashed": Reader._hashed,
    "reduced": Reader._reduced,
    "box": Reader._box,
    "space": Reader._space,
    "log": Reader._log,
    "surface": Reader._surface,
    "mask": lambda reader, _, *saved: surfaces.mask_from(*saved),
    "event": lambda reader, _, kind, saved: surfaces.event_from(kind, *reader._completed([saved])),
    "pymunk": Reader._of_pymunk,
    "pymunk world": Reader._world,
    "subarray": Reader._subarray,
    "tensor": Reader._tensor,
    "storage": Reader._storage,
    "transitions": Reader._transitions,
    "left out": Reader._left_out,
    "atom": lambda reader, _, value: value,
    "tuple": lambda reader, _, items: tuple(reader._values(items)),
    "frozenset": Reader._frozenset,
    "small": lambda reader, _, name, items: SMALL[name].join(*reader._completed(items)),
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
    "class": lambda reader, _, name: reader._class_named(name, reader._twin(reader.at)),
    "enum": Reader._enum,
    "named": lambda reader, _, name: names.find_named(name),
    "function": Reader._function,
    "cell": Reader._cell,
    "method": Reader._method,
    "bound": lambda reader, _, holder, function: MethodType(reader.value(function), reader.value(holder)),
    "partial": Reader._partial,
}
