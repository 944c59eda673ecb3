"""pymunk's worlds, saved as the calls that made them.

Its own pickles lose the order of contacts and the solver's corrections, so a copy soon drifts. Its C library
is deterministic, though. So each public call that changes an object is recorded, and a restore makes the same
calls again. Objects that have met in a call share a `World`, which has their record.
"""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from zmqvec.envs.snapshots.classes import own_dict
from zmqvec.envs.snapshots.errors import ADVICE, Unfit
from zmqvec.envs.snapshots.names import loaded, module_of, name_of
from zmqvec.envs.snapshots.paths import UNKNOWN
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.writer import Node, Writer
from zmqvec.isolation.imports import after_import

_MAX_BYTES = 4 << 20  # About 150,000 calls, which take a second or two to make again.
_READ_ONLY = re.compile(r"_(?!_init__)|get_|each_|copy|debug|velocity_at|(?!shape_).*query|.*_to_|.*collide")
_RETURNS_NEW = re.compile(r"\.(static_body|create_\w+)$")
_PHASES = ("begin", "pre_solve", "post_solve", "separate")
_MEMBER, _NAMED = 1, 2  # msgpack extensions.
_PLACE, HANDLERS = "_recorded_in", "_recorded_handlers"  # Attributes of pymunk's objects.

_numbers = itertools.count()
_calls: dict[str, Callable[..., Any]] = {}  # By name, each of which records itself.
_private: set[str] = {_PLACE}  # The attributes that pymunk sets for itself.
_classes: tuple[type, ...] = ()
_running = threading.local()  # Its `world` is that of the call in progress.


class World:
    def __init__(self) -> None:
        self.record = bytearray()
        self.members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.fault: str | None = None  # Why the record would not give the same world.

    def join(self, member: Any, number: int) -> None:
        own_dict(member)[_PLACE] = self, number
        self.members[number] = member

    def merged(self, other: World) -> World:
        """Return one world with both. Their calls have not met, so either's may come first."""
        large, small = sorted((self, other), key=lambda each: -len(each.record))
        large.record += small.record
        large.fault = large.fault or small.fault
        for number, member in [*small.members.items()]:
            large.join(member, number)
        return large


def is_member(cls: type) -> bool:
    return any(name_of(base) == "pymunk._pickle:PickleMixin" for base in cls.__mro__)


def place_of(member: Any) -> tuple[World, int]:
    """Return an object's world and its number there, or raise Unfit."""
    world, number = own_dict(member).get(_PLACE, (None, 0))
    fault = world.fault if world else "that was made before the env, or by a pymunk older than 7"
    if fault or not world:
        raise Unfit(f"is part of a pymunk world {fault}, which cannot be captured exactly. {ADVICE}")
    return world, number


def attributes_of(member: Any) -> dict[str, Any]:
    """Return the attributes that others have given one of pymunk's objects."""
    return {name: item for name, item in own_dict(member).items() if name not in _private}


def replay(record: bytes, classes: dict[int, type]) -> dict[int, Any]:
    """Make the calls again, and return the objects by number. `classes` has those of the living ones."""
    watch_pymunk()
    importlib.import_module("pymunk")
    members: dict[int, Any] = {}

    def unpack(code: int, data: bytes) -> Any:
        found = msgpack.unpackb(data, ext_hook=unpack)
        return members[found] if code == _MEMBER else loaded(found[0])(*found[1:])

    for name, made, arguments, keywords in _unpacker(record, unpack):
        if name.endswith(".__init__"):
            cls = classes.get(made) or loaded(name.removesuffix(".__init__"))
            members[made] = object.__new__(cls)
            arguments.insert(0, members[made])
        elif name.endswith(".on_collision"):
            keywords = {key: _ignore if key in _PHASES and item else item for key, item in keywords.items()}
        result = _calls[name](*arguments, **keywords)
        if _RETURNS_NEW.search(name):
            members[made] = result
    return members


def set_handlers(space: Any) -> None:
    """Give a space its collision handlers, which were silent while its calls were made again."""
    for keywords in [*own_dict(space).get(HANDLERS, {}).values()]:
        _calls["pymunk.space:Space.on_collision"](space, **keywords)


def _unpacker(record: bytes, hook: Any) -> msgpack.Unpacker:
    unpacker = msgpack.Unpacker(ext_hook=hook, max_buffer_size=len(record) + 1)
    unpacker.feed(record)
    return unpacker


def _ignore(*_: Any) -> None:
    pass


# Recording.


@functools.cache
def watch_pymunk() -> None:
    """Make pymunk's classes record their calls, from now on or once it is imported."""
    after_import("pymunk", _record_calls)


def _record_calls(pymunk: Any) -> None:
    global _classes
    if int(pymunk.version.partition(".")[0]) < 7:
        return
    _classes = (pymunk.Space, pymunk.Body, pymunk.Shape, pymunk.Constraint)
    subclasses = [*pymunk.Shape.__subclasses__(), *pymunk.Constraint.__subclasses__()]
    for cls in (*_classes, *(each for each in subclasses if each.__module__.startswith("pymunk."))):
        for name, member in [*vars(cls).items()]:
            function = getattr(member, "fset", None) or getattr(member, "__func__", member)
            if not inspect.isfunction(function):
                continue
            _private.update(each for each in function.__code__.co_names if each.startswith("_"))
            if isinstance(member, property):
                setattr(cls, name, member.setter(_recording(f"{name_of(cls)}.{name}", function)))
            elif name == "__setstate__":
                setattr(cls, name, _spoiling(function, "that was copied or unpickled"))
            elif not _READ_ONLY.match(name):
                call = _recording(f"{name_of(cls)}.{name}", function)
                setattr(cls, name, staticmethod(call) if isinstance(member, staticmethod) else call)
    getter = pymunk.Space.static_body.fget  # It makes the body when it is first asked for.
    first = _recording("pymunk.space:Space.static_body", getter)
    pymunk.Space.static_body = property(lambda space: space._static_body or first(space), doc=getter.__doc__)
    for name, member in [*vars(pymunk.Arbiter).items()]:
        if isinstance(member, property) and member.fset:
            setattr(
                pymunk.Arbiter, name, member.setter(_spoiling(member.fset, "whose contacts were changed"))
            )
    batch: Any = importlib.import_module("pymunk.batch")
    batch.set_space_bodies = _spoiling(batch.set_space_bodies, "that `pymunk.batch` has changed")


def _recording(name: str, function: Any) -> Any:
    makes, returns_new = name.endswith(".__init__"), bool(_RETURNS_NEW.search(name))

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if outer := getattr(_running, "world", None):
            if not _called_by_pymunk():
                outer.fault = "that a callback has changed"
            return function(*arguments, **keywords)
        made = next(_numbers) if makes or returns_new else 0
        if name.endswith(".on_collision"):
            world = _note(name, made, arguments[:1], _note_handler(function, arguments, keywords))
        else:
            world = _note(name, made, arguments[makes:], keywords)
        if makes:
            world.join(arguments[0], made)
        _running.world = world
        try:
            result = function(*arguments, **keywords)
        except BaseException:
            world.fault = "in which a call has raised"
            raise
        finally:
            _running.world = None
        if returns_new:
            world.join(result, made)
        return result

    _calls[name] = call
    return call


def _note(name: str, made: int, arguments: Any, keywords: dict[str, Any]) -> World:
    """Record a call, in the world that its arguments form together."""
    members, fault = [], None

    def pack(value: Any) -> Any:
        nonlocal fault
        if isinstance(value, _classes) and _PLACE in own_dict(value):
            members.append(value)
            return msgpack.ExtType(_MEMBER, msgpack.packb(own_dict(value)[_PLACE][1]))
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if module_of(type(value)).startswith("pymunk.") and isinstance(value, tuple | enum.Enum):
            fields = [name_of(type(value)), *(value if isinstance(value, tuple) else [value.value])]
            return msgpack.ExtType(_NAMED, msgpack.packb(fields, default=pack))
        if isinstance(value, tuple | list) or type(value).__name__ == "Vector2":
            return [*value]
        fault = f"whose `{name.rpartition(':')[2]}` was given a {type(value).__name__}"
        return None

    data = msgpack.packb([name, made, [*arguments], keywords], default=pack, strict_types=True)
    world = own_dict(members[0])[_PLACE][0] if members else World()
    for member in members[1:]:
        if (other := own_dict(member)[_PLACE][0]) is not world:
            world = world.merged(other)
    if len(world.record) > _MAX_BYTES:
        fault = "that has lived too long (make a new Space in `reset`)"
    world.fault = world.fault or fault
    if world.fault:
        world.record.clear()
    else:
        world.record += data
    return world


def _note_handler(function: Any, arguments: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Keep the callbacks on the space, where they are captured. Return the arguments without them."""
    space, *_ = (given := inspect.signature(function).bind(*arguments, **keywords).arguments).values()
    given = {key: item for key, item in given.items() if item is not space}
    plain = {
        key: bool(item) or None if key in _PHASES else item for key, item in given.items() if key != "data"
    }
    handlers = own_dict(space).setdefault(HANDLERS, {})
    handlers.pop(key := repr(plain), None)
    handlers[key] = given
    return plain


def _spoiling(function: Any, fault: str) -> Any:
    @functools.wraps(function)
    def call(first: Any, *arguments: Any, **keywords: Any) -> Any:
        result = function(first, *arguments, **keywords)
        for each in (first, getattr(first, "_space", None)):
            if _PLACE in own_dict(each):
                own_dict(each)[_PLACE][0].fault = fault
        return result

    return call


def _called_by_pymunk() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__setattr__":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("pymunk.")


# Nodes.


def write_member(writer: Writer, member: Any) -> Node:
    world, number = place_of(member)
    saved = writer.attributes(attributes_of(member))
    return ["pymunk", writer.value(world, UNKNOWN, ""), number, saved]


def read_member(reader: Reader, _: str, world: Any, number: int, saved: dict[str, Any]) -> Any:
    member = reader.value(world)[number]
    if HANDLERS in saved:
        reader.last.append(functools.partial(set_handlers, member))
    return reader.with_attributes(member, saved)


def write_world(writer: Writer, world: World) -> Node:
    members = [*world.members.items()]
    found = [
        [number, writer.class_name(type(each)), writer.value(each, UNKNOWN, "[...]")]
        for number, each in members
    ]
    return ["pymunk world", bytes(world.record), found]


def read_world(reader: Reader, _: str, record: bytes, members: list[Any]) -> Any:
    reader.unfilled[reader.at] = functools.partial(reader.values, [each[2] for each in members])
    return replay(record, {number: reader.finder.find_class(name) for number, name, _ in members})
