"""Writing and reading the nodes of envs, other objects and containers.

An object is saved as its attributes and, if it derives from a container, its contents. Some rely on their own
pickling instead, as `pickling.py` decides.
"""

from __future__ import annotations

import enum
import logging
import os
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Env

from zmqvec.envs import shortcuts
from zmqvec.envs.snapshots import code_nodes, hashes, left_out, names, paths, pickling, surfaces
from zmqvec.envs.snapshots.classes import (
    ATOMS,
    IMMUTABLE_BASES,
    Shape,
    is_handle,
    own_dict,
    set_attributes,
    shape_of,
)
from zmqvec.envs.snapshots.constants import constant_names, constants_near
from zmqvec.envs.snapshots.engines import codec_for, codec_named
from zmqvec.envs.snapshots.errors import ADVICE, Unfit
from zmqvec.envs.snapshots.names import module_of
from zmqvec.envs.snapshots.parts import content_hash, pack_transitions, unpack_transitions
from zmqvec.envs.snapshots.paths import ATTRIBUTE, ITEM, UNKNOWN
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.small_values import SMALL, SMALL_NAMES
from zmqvec.envs.snapshots.writer import MAX_NESTED, Node, Write, Writer
from zmqvec.isolation.objects import MISSING

_NO_TWIN = f"has no counterpart in this env. Make it in the env's constructor. Or: {ADVICE}"
_LOCKS: dict[str, Callable[[], Any]] = {"lock": threading.Lock, "RLock": threading.RLock}
EMPTY: dict[str, Any] = {
    "list": list,
    "set": set,
    "deque": deque,
    "dict": dict,
    "ordereddict": OrderedDict,
    "defaultdict": defaultdict,
}


# Envs and other objects.


def write_layer(writer: Writer, layer: Any) -> Node:
    shape = shape_of(type(layer))
    if shape.hooks or codec_for(type(layer)):
        return writer.writer_for(type(layer))(writer, layer)
    if shape.base is None:
        return _refuse(writer, layer)
    changed = writer.built.changed_metadata(writer.at, own_dict(layer))
    attributes = attributes_of(layer, shape, left_out.OF_LAYERS.difference(changed))
    if pickling.has_own_pickling(type(layer)) and (node := _by_own_pickling(writer, layer, attributes)):
        return node
    saved = writer.attributes(attributes)
    if shape.name.startswith("gymnasium.envs.toy_text.") and type(attributes.get("P")) is dict:
        writer.special[saved["P"][0]] = write_transitions
    return ["object", shape.name, saved, None]


def write_object(writer: Writer, value: Any) -> Node:
    shape = shape_of(type(value))
    if shape.in_place or shape.homeless or shape.name.startswith("gymnasium.spaces."):
        writer.find_twin()
        writer.class_name(type(value))
    contents = None
    if shape.base in CONTAINERS:
        contents = CONTAINERS[shape.base](writer, value)
    elif shape.base in ATOMS:
        contents = ["atom", shape.base.__getnewargs__(value)[0]]
    attributes = attributes_of(value, shape)
    cached = hashes.take_out_hash(value, attributes) if hashes.may_cache_hash(type(value)) else None
    node = ["object", shape.name, writer.attributes(attributes), contents]
    if cached:
        return ["hashed", *cached, node]
    if shape.by_identity and not shape.in_place:
        for cls in (type(value), *map(type, writer.layers)):
            if constant := constant_names(cls).get(id(value)):
                writer.constants.append(writer.at)
                return ["constant", shape_of(cls).name, constant[0], node]
    return node


def read_object(
    reader: Reader, _: str, name: str, saved: dict[str, Any], contents: Any, pickled: Any = None
) -> Any:
    """`pickled` is the attributes that `__getstate__` dropped, and what it returned."""
    at, shape = reader.at, shape_of(cls := reader.class_at(name))
    if shape.base is None:
        raise Unfit(f"is a {name}, which cannot be built from data here. Use the code that was saved")
    is_layer = at < len(reader.layers)
    twin = reader.claim(lambda each: type(each) is cls) if shape.in_place or is_layer else MISSING
    if twin is not MISSING:
        value = twin
    elif shape.base in IMMUTABLE_BASES:
        value = shape.base.__new__(cls, reader.readers[contents[0]](reader, *contents))
    else:
        value = shape.base.__new__(cls)

    def fill() -> None:
        attributes = reader.attributes(saved)
        if twin is MISSING:
            if reader.newer and name.startswith(reader.newer) and type(own := reader.twin(at)) is cls:
                attributes = own_dict(own) | attributes
            set_attributes(value, shape, attributes)
        else:
            _plan_change(reader, twin, shape, attributes, is_layer, pickled[0] if pickled else [])
        if pickled:
            state = reader.value(pickled[1])
            reader.hook_calls[at] = (
                "__setstate__",
                partial(_set_state, value, state, attributes, pickled[0]),
            )
        if contents is not None and shape.base not in IMMUTABLE_BASES:
            _fill_container(reader, value, *contents)

    reader.unfilled[at] = fill
    return value


def _plan_change(
    reader: Reader, twin: Any, shape: Shape, attributes: dict[str, Any], is_layer: bool, dropped: list[str]
) -> None:
    at, own = reader.at, own_dict(twin)
    kept = shape.skipped.union(left_out.OF_LAYERS if is_layer else {"render_mode"}, dropped)
    if reader.newer and shape.name.startswith(reader.newer):
        kept |= own.keys() - attributes.keys()
    kept -= attributes.keys() & left_out.METADATA

    def change() -> None:
        if is_layer:
            reader.as_built.reset_metadata(at, own)
        attributes.update({name: own[name] for name in kept if name in own})
        own.clear()
        for name, slot in shape.slots.items():
            if name not in dropped and paths.follow(twin, paths.ATTRIBUTE, name) is not MISSING:
                slot.__delete__(twin)
        set_attributes(twin, shape, attributes)

    reader.changes.append(change)


def _set_state(env: Any, state: Any, attributes: dict[str, Any], dropped: list[str]) -> None:
    """Let an env rebuild what its `__getstate__` dropped, and keep all else as it was restored."""
    pickling.set_state(env, state)
    set_attributes(
        env, shape_of(type(env)), {name: attributes[name] for name in attributes if name not in dropped}
    )


def read_hashed(reader: Reader, _: str, name: str, recipe: hashes.Recipe, node: list[Any]) -> Any:
    value = read_object(reader, *node)
    shape = shape_of(type(value))
    reader.when_complete(lambda: set_attributes(value, shape, {name: hashes.hash_by(recipe, value)}))
    return value


def read_constant(reader: Reader, _: str, holder: str, name: str, node: list[Any]) -> Any:
    """Return the module's own object, unless it has changed: then it is state, whatever its name says."""
    if reader.at in reader.held:  # The caller knows better, and has not found it.
        return read_object(reader, *node)
    found = constants_near(reader.finder.find_class(holder)).get(name, MISSING)
    if found is MISSING:  # cloudpickle sends a script's constant only with the code that uses it.
        near = (constants_near(each) for each in reader.finder.near() if isinstance(each, type))
        found = next((constants[name] for constants in near if name in constants), MISSING)
    plain = {key: item for key, item in node[2].items() if type(item) is not list}
    own = {key: paths.follow(found, paths.ATTRIBUTE, key) for key in plain}
    alike = found is not MISSING and names.name_of(type(found)) == node[1]
    if alike and ATOMS.issuperset(map(type, own.values())) and own == plain:
        return found
    return read_object(reader, *node)


def write_hooks(writer: Writer, value: Any) -> Node:
    for name in ("__snapshot__", "__restore__"):
        if not callable(getattr(type(value), name, None)):
            raise Unfit(f"has no `{name}` method. Define both `__snapshot__` and `__restore__`")
    writer.find_twin()
    try:
        state = value.__snapshot__()
    except Exception as error:
        raise Unfit(f"raised {type(error).__name__} in `__snapshot__`: {error}") from error
    own = own_dict(value)
    rng = {name: own.get(name) for name in ("_np_random", "_np_random_seed") if isinstance(value, Env)}
    saved = writer.value(state, UNKNOWN, ".__snapshot__()")
    return ["hooks", writer.class_name(type(value)), saved, writer.attributes(rng)]


def read_hooks(reader: Reader, _: str, name: str, state: Any, saved: dict[str, Any]) -> Any:
    at = reader.at
    target = reader.claim(lambda each: names.name_of(type(each)) == name)
    if target is MISSING:
        cls: Any = reader.finder.find_class(name)
        try:
            target = (shape_of(cls).base or cls).__new__(cls)
        except TypeError:
            raise Unfit(_NO_TWIN) from None
    if not callable(getattr(type(target), "__restore__", None)):
        raise Unfit("was saved by its `__snapshot__`, and has no `__restore__` here. Define one")

    def fill() -> None:
        reader.changes.append(partial(own_dict(target).update, reader.attributes(saved)))
        reader.hook_calls[at] = "__restore__", partial(target.__restore__, reader.value(state))

    reader.unfilled[at] = fill
    return target


def write_engine(writer: Writer, value: Any) -> Node:
    codec = codec_for(type(value))
    assert codec is not None
    writer.find_twin()
    writer.engines.append(writer.at)
    return ["engine", codec.name, codec.save(value, writer)]


def read_engine(reader: Reader, _: str, name: str, saved: Any) -> Any:
    names.imported(name.partition(".")[0])
    if (codec := codec_named(name)) is None:
        raise Unfit(f"is a {name}, whose package this process cannot import. Install it")
    twin = reader.claim(lambda each: codec_for(type(each)) is codec)
    value, change = codec.load(None if twin is MISSING else twin, saved, reader)
    if change:
        reader.engine_changes.append(change)  # After those of what it holds, such as a model.
    return value


def write_transitions(writer: Writer, table: Any) -> Node:
    if (content := pack_transitions(table)) is None:
        return write_dict(writer, table)
    writer.find_twin()
    return ["transitions", writer.add_part(content)]


def read_transitions(reader: Reader, _: str, name: str) -> Any:
    twin = reader.twin(reader.at)
    if content_hash(pack_transitions(twin) or b"") == name:
        return twin
    return unpack_transitions(reader.part(name))


def attributes_of(value: Any, shape: Shape, skipped: frozenset[str] = frozenset()) -> dict[str, Any]:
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


# Objects that rely on their own pickling.


def write_with_own_pickling(writer: Writer, value: Any) -> Node:
    attributes = attributes_of(value, shape_of(type(value)))
    return _by_own_pickling(writer, value, attributes) or write_object(writer, value)


def _by_own_pickling(writer: Writer, value: Any, attributes: dict[str, Any]) -> Node | None:
    """Return a node that relies on a Python class's own pickling, or None if its attributes will do."""
    shape, reduced = shape_of(type(value)), pickling.reduce(value)
    in_place = shape.in_place or writer.at < len(writer.layers)
    if not isinstance(reduced, pickling.Reduced):
        homeless = reduced is None or reduced.startswith("__main__:")
        return None if homeless or in_place else ["named", reduced]
    if pickling.is_believed(type(value)) and not in_place:
        return write_reduced(writer, value, reduced, {})
    dropped = pickling.to_rebuild(value, attributes, reduced, partial(_can_capture, writer))
    state = reduced.state if type(reduced.state) is dict else {}
    kept = {
        name: item
        for name, item in attributes.items()
        # A flag that the state changes tells that a handle is gone.
        if name not in dropped and not (type(item) is bool and state.get(name, item) is not item)
    }
    if not in_place:
        return (
            write_reduced(writer, value, reduced, kept)
            if dropped or pickling.is_a_lookup(value, reduced)
            else None
        )
    if not dropped or not pickling.is_plain(reduced):
        return None
    writer.find_twin()
    saved = writer.value(reduced.state, UNKNOWN, ".__getstate__()")
    return ["object", writer.class_name(type(value)), writer.attributes(kept), None, [dropped, saved]]


def write_other(writer: Writer, value: Any) -> Node:
    """Write an object whose state Python cannot see, or refuse."""
    cls = type(value)
    if isinstance(getattr(cls, "__members__", None), dict):  # One of pybind11's enums.
        return ["enum", names.name_of(cls), value.name]
    if name := _name_of_other(value):
        return ["named", name]
    if _is_builtin_method(value):
        return code_nodes.write_method(writer, value)
    reduced = None if is_handle(cls) else pickling.reduce(value)
    if not isinstance(reduced, pickling.Reduced):
        return ["named", reduced] if reduced else _refuse(writer, value)
    attributes = {} if pickling.is_believed(cls) else attributes_of(value, shape_of(cls))
    dropped = (
        pickling.to_rebuild(value, attributes, reduced, partial(_can_capture, writer)) if attributes else []
    )
    return write_reduced(
        writer, value, reduced, {name: attributes[name] for name in attributes if name not in dropped}
    )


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


def write_reduced(writer: Writer, value: Any, reduced: pickling.Reduced, attributes: dict[str, Any]) -> Node:
    """Write an object as pickle does, with `attributes` to set afterwards, which it might drop."""
    writer.rebuilt.add(name := writer.class_name(type(value)))
    saved = writer.attributes(attributes)  # First, so that a path names the attribute.
    fields = [writer.value(field, UNKNOWN, "") for field in reduced]
    writer.nested += not (ATOMS.issuperset(map(type, reduced.arguments)) or pickling.is_plain(reduced))
    return ["reduced", name, fields, saved]


def read_reduced(reader: Reader, _: str, name: str, fields: list[Any], saved: dict[str, Any]) -> Any:
    at = reader.at
    function, arguments = reader.completed(fields[:2])
    if at in reader.built:  # Its arguments hold it, so it was built along with them.
        return reader.built[at]
    value = function(*arguments)
    if names.name_of(type(value)) != name and not name.startswith(("builtins:", "itertools:")):
        raise Unfit(f"is a {name}, but its pickle gives a {type(value).__name__}. {ADVICE}")

    def fill() -> None:
        (state, items, pairs, setter), attributes = reader.values(fields[2:]), reader.attributes(saved)

        def finish() -> None:
            for item in items or ():
                value.append(item)
            for key, item in pairs or ():
                value[key] = item
            if state is not None:
                pickling.set_state(value, state, setter)
            set_attributes(value, shape_of(type(value)), attributes)

        reader.when_complete(finish)

    reader.unfilled[at] = fill
    return value


def _can_capture(writer: Writer, value: Any) -> bool | None:
    """Tell whether an object can be captured, or with None that what it holds decides."""
    write = writer.writer_for(type(value))
    if id(value) in writer.numbers or type(value) in ATOMS:
        return True
    if write is write_stream and (left_out.stream_name(value) or left_out.is_a_log(value)):
        return True
    if write is write_other or write is write_stream:
        return bool(_name_of_other(value) or (not is_handle(type(value)) and pickling.reduce(value))) or (
            None if _is_builtin_method(value) else False
        )
    return None if write in _HOLDERS else True


def _refuse(writer: Writer, value: Any) -> Node:
    cls = type(value)
    name = cls.__name__ if module_of(cls) == "builtins" else f"{module_of(cls)}.{cls.__name__}"
    raise Unfit(f"is a {name}, whose state cannot be captured. {ADVICE}")


# What is left out.


def write_left_out(writer: Writer, value: Any) -> Node:
    cls = type(value)
    if writer.keeps_pixels and surfaces.is_surface(cls) and surfaces.is_open(value):
        return surfaces.write_surface(writer, value)
    if left_out.is_lone_patch(value):
        return write_with_own_pickling(writer, value)
    writer.find_twin()
    if isinstance(value, logging.Logger):
        return ["left out", "logger", value.name]
    if module_of(cls).startswith("pygame") and writer.keeps_pixels:
        return ["left out", "clock" if cls.__name__ == "Clock" else "pygame", None]
    return ["left out", cls.__name__ if module_of(cls) == "_thread" else None, None]


def _only_left_out(writer: Writer, items: Any) -> bool:
    """Say whether these are all renderers, such as a list of sprites that is None at first."""
    for item in items:
        if type(item) in ATOMS or not shape_of(type(item)).left_out or module_of(type(item)) == "_thread":
            return False
        if (writer.keeps_pixels and surfaces.is_surface(type(item))) or left_out.is_lone_patch(item):
            return False
    return bool(items)


def read_left_out(reader: Reader, _: str, kind: str | None, name: str | None) -> Any:
    twin = reader.twin(reader.at)
    if twin is not MISSING:
        return twin
    if kind == "logger":
        return logging.getLogger(name)
    if kind == "pygame" and surfaces.is_made_in_play(reader) and surfaces.may_be_observed(reader.layers[-1]):
        raise Unfit(
            "is a font or a sound that `reset` or `step` makes, and this env lacks. "
            "Reset the env first, or make it in the constructor"
        )
    if kind == "clock":
        return names.find_named("pygame.time:Clock")()
    return _LOCKS[kind]() if kind in _LOCKS else None


def write_stream(writer: Writer, value: Any) -> Node:
    if name := left_out.stream_name(value):
        return ["named", f"sys:{name}"]
    if not left_out.is_a_log(value):
        return write_other(writer, value)
    writer.find_twin()
    encoding = getattr(value, "encoding", None)
    return ["log", None if value.closed else os.path.abspath(value.name), encoding]


def read_log(reader: Reader, _: str, path: str | None, encoding: str | None) -> Any:
    """Return the env's own open file, or else go on with the one that was saved."""
    twin = reader.twin(reader.at)
    if left_out.is_a_log(twin) and twin.closed == (path is None):
        return twin
    try:
        file = open(path or os.devnull, "a" if encoding else "ab", encoding=encoding)  # noqa: SIM115
    except OSError as error:
        raise Unfit(f"is a log that cannot be opened here ({error}). Open it in the constructor") from None
    if path is None:
        file.close()
    return file


# Containers.


def write_list(writer: Writer, value: Any) -> Node:
    if type(value) is list and _only_left_out(writer, value):
        return write_left_out(writer, value)
    return ["list", writer.items(list.__iter__(value))]


def write_tuple(writer: Writer, value: Any) -> Node:
    holder, kind, _ = writer.edges[writer.at][-1]
    writer.nested += kind == ITEM and issubclass(type(writer.objects[holder]), tuple)
    return ["tuple", writer.items(tuple.__iter__(value))]


def write_set(writer: Writer, value: Any) -> Node:
    base: Any = set if isinstance(value, set) else frozenset
    if base is frozenset and any(
        type(type(each).__hash__) is FunctionType and not isinstance(each, enum.Enum) for each in value
    ):
        writer.nested += MAX_NESTED + 1
    return [base.__name__, writer.items(base.__iter__(value), UNKNOWN)]


def write_deque(writer: Writer, value: Any) -> Node:
    return ["deque", writer.items(deque.__iter__(value)), value.maxlen]


def write_dict(writer: Writer, value: Any) -> Node:
    if type(value) is dict and _only_left_out(writer, value.values()):
        return write_left_out(writer, value)
    ordered = isinstance(value, OrderedDict)
    pairs = [*(OrderedDict.items(value) if ordered else dict.items(value))]
    keys = writer.items([key for key, _ in pairs], UNKNOWN)
    items = [
        writer.value(item, ITEM, key) if type(key) in ATOMS else writer.value(item, UNKNOWN, "[...]")
        for key, item in pairs
    ]
    if isinstance(value, defaultdict):
        return ["defaultdict", keys, items, writer.hold(value.default_factory, "default_factory")]
    return ["ordereddict" if ordered else "dict", keys, items]


def read_container(reader: Reader, *node: Any) -> Any:
    value = EMPTY[node[0]]()
    reader.unfilled[reader.at] = partial(_fill_container, reader, value, *node)
    return value


def _fill_container(reader: Reader, value: Any, kind: str, first: list[Any], *rest: Any) -> None:
    """Fill it through its built-in class, so that no method of a subclass is run."""
    if kind == "list":
        list.extend(value, reader.values(first))
    elif kind == "deque":
        deque.__init__(value, reader.values(first), rest[0])
    else:
        keys, items = reader.values(first), reader.values(rest[0]) if rest else []
        if kind == "defaultdict":
            object.__setattr__(value, "default_factory", reader.value(rest[1]))
        insert = partial(_insert, value, kind, keys, items)
        if _hashes_contents(first, keys):
            reader.when_complete(partial(_insert_or_wait, reader, insert))
        else:
            insert()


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


def _insert_or_wait(reader: Reader, insert: Callable[[], None]) -> None:
    try:
        insert()
    except (AttributeError, LookupError, TypeError):  # A key holds this container, so is not complete.
        reader.last.append(insert)


def read_frozenset(reader: Reader, _: str, saved: list[Any]) -> Any:
    members = reader.values(saved)
    return frozenset(reader.completed(saved) if _hashes_contents(saved, members) else members)


def write_small(writer: Writer, value: Any) -> Node:
    name = SMALL_NAMES[type(value)]
    if name in ("time", "datetime") and value.fold:
        return write_other(writer, value)
    if name in ("bytearray", "array.array"):
        writer.regions.append((writer.at, None, np.frombuffer(value, np.uint8)))
    return ["small", name, writer.items(SMALL[name].split(value), UNKNOWN)]


def write_iterator(writer: Writer, value: Any) -> Node:
    _, (source,), *position = value.__reduce__()
    return ["iterator", writer.value(source), position[0] if position else None]


def read_iterator(reader: Reader, _: str, source: Any, position: int | None) -> Any:
    sequence = reader.value(source)
    base: Any = next((each for each in (list, tuple, range, str, bytes) if isinstance(sequence, each)), None)
    if base is None:
        raise Unfit(f"is an iterator over a {type(sequence).__name__}. {ADVICE}")
    iterator = base.__iter__(sequence)
    if position is not None:
        reader.when_complete(partial(iterator.__setstate__, position))  # Its list is still empty.
    return iterator


def write_weakref(writer: Writer, value: Any) -> Node:
    # By its callback, a WeakSet forgets an object that has gone.
    callback = [writer.hold(value.__callback__, "__callback__")] if value.__callback__ is not None else []
    return ["weakref", writer.value(value(), UNKNOWN, "()"), *callback]


def write_proxy(writer: Writer, value: Any) -> Node:
    try:
        return ["proxy", writer.value(value.__repr__.__self__)]  # A proxy has no other way to its object.
    except ReferenceError:
        return ["proxy", None]


def read_weak(reader: Reader, kind: str, saved: Any, callback: Any = None) -> Any:
    target = reader.value(saved)
    make = weakref.ref if kind == "weakref" else weakref.proxy
    return make(set()) if target is None else make(target, reader.value(callback))


CONTAINERS: dict[type, Write] = {
    list: write_list,
    tuple: write_tuple,
    set: write_set,
    frozenset: write_set,
    deque: write_deque,
    dict: write_dict,
    OrderedDict: write_dict,
    defaultdict: write_dict,
}
_HOLDERS = {
    *CONTAINERS.values(),
    write_object,
    code_nodes.write_function,
    code_nodes.write_cell,
    code_nodes.write_method,
    code_nodes.write_partial,
}
