"""A walk over all that an object holds, at any depth. It accepts any object, and runs none of its code."""

from __future__ import annotations

import gc
import logging
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Env

from zmqvec.envs.snapshots import left_out, paths
from zmqvec.envs.snapshots.classes import ATOMS, own_dict, shape_of
from zmqvec.isolation.objects import MISSING

# What these hold belongs to the whole process, or is a part of them.
_NOT_ENTERED = (
    *(type, ModuleType, FrameType, logging.Logger, logging.Handler, threading.Thread, np.generic),
    *(np.random.BitGenerator, np.random.RandomState, np.random.SeedSequence, random.Random),
)

Path = tuple[Any, Any] | None  # The holder's path, and the step from it.


def walk(roots: list[Any], enter: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[Path, Any]]:
    """Yield each object once, breadth first, with a path that is the same in every process."""
    seen = set(map(id, roots))
    kept = [*roots]  # So that no `id` is reused.
    yield from (level := [((None, index), root) for index, root in enumerate(roots)])
    queue: list[tuple[Path, Any]] = [*level]
    for path, value in queue:
        for step, item in _held_by(value) if enter(value) else ():
            if type(item) not in ATOMS and id(item) not in seen:
                seen.add(id(item))
                kept.append(item)
                queue.append(((path, step), item))
                yield queue[-1]


def _held_by(value: Any) -> Iterable[tuple[Any, Any]]:
    cls = type(value)
    if cls is list or cls is tuple:
        return () if ATOMS.issuperset(map(type, value)) else enumerate(value)
    if cls is dict:
        return _entries(value)
    if issubclass(cls, _NOT_ENTERED):
        return ()
    if issubclass(cls, np.ndarray):
        return enumerate(np.asarray(value).flat) if value.dtype.kind == "O" else ()
    if issubclass(cls, np.random.Generator):
        return [("bits", value.bit_generator)]
    if cls is FunctionType:
        if "<" not in value.__code__.co_name + value.__qualname__:
            return ()  # It is a module's or a class's own, and so are its defaults.
        return enumerate([value.__closure__, value.__defaults__, value.__kwdefaults__])
    if cls is BuiltinFunctionType:
        return [("self", value.__self__)]
    if cls is GeneratorType:
        return sorted(value.gi_frame.f_locals.items()) if value.gi_frame else ()
    if cls is weakref.ref:
        return [("()", value())]
    return _held_by_object(value)


def _held_by_object(value: Any) -> list[tuple[Any, Any]]:
    cls, own = type(value), own_dict(value)
    shape = shape_of(cls)
    skipped = left_out.OF_LAYERS if issubclass(cls, Env) else ()
    found: list[tuple[Any, Any]] = [(name, own[name]) for name in sorted(own, key=str) if name not in skipped]
    slots = [(name, paths.follow(value, paths.ATTRIBUTE, name)) for name in shape.slots]
    found += [(name, item) for name, item in slots if item is not MISSING]
    if issubclass(cls, dict):
        found += _entries(value)
    elif issubclass(cls, set | frozenset):
        found += [("member", item) for item in value]
    elif issubclass(cls, list | tuple | deque):
        found += enumerate(value)
    elif shape.base is None:
        found += enumerate(item for item in gc.get_referents(value) if item is not own)
    return found


def _entries(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    pairs = [*dict.items(mapping)]
    if ATOMS.issuperset(type(key) for key, _ in pairs):
        return pairs
    return [*enumerate(item for pair in pairs for item in pair)]
