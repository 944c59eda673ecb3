"""Finding every random generator that an object holds, at any depth, and seeding each in place.

A generator's seed follows from the given seed and the path to it, so it is the same in every process, and
does not depend on which other generators exist yet. The walk accepts any object, captured or not.
"""

from __future__ import annotations

import gc
import logging
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import xxhash
from gymnasium import Env, Space

from zmqvec.envs.snapshots import left_out, paths
from zmqvec.envs.snapshots.caches import per_class
from zmqvec.envs.snapshots.classes import ATOMS, own_dict, shape_of
from zmqvec.envs.snapshots.engines import codec_for
from zmqvec.envs.snapshots.generators import is_global

_GENERATORS = (np.random.BitGenerator, np.random.RandomState, np.random.SeedSequence, random.Random)
# What these hold belongs to the whole process.
_NOT_ENTERED = (type, ModuleType, FrameType, logging.Logger, logging.Handler, threading.Thread, np.generic)

_Path = tuple[Any, Any] | None  # The holder's path, and the step from it.


def reseed(env: Any, seed: int, also: Iterable[Any] = ()) -> None:
    """Seed every generator of an env, its wrappers and the objects in `also`, without a reset.

    `np_random` gets exactly `seed`, and each other one a stream of its own. The global ones are left alone.
    """
    inner = getattr(env, "unwrapped", env)
    main = getattr(inner, "np_random", None)  # Gymnasium makes it when it is first asked for.
    _seed_all([inner, env, *also], seed, main)
    if "_np_random_seed" in own_dict(inner):
        own_dict(inner)["_np_random_seed"] = seed


def seed_generators(holder: Any, seed: int) -> None:
    """Seed every generator that any object holds. One that it has as `np_random` gets exactly `seed`."""
    own = own_dict(holder)
    _seed_all([holder], seed, own.get("np_random") or own.get("_np_random"))


def _seed_all(roots: list[Any], seed: int, main: Any) -> None:
    main = main.bit_generator if isinstance(main, np.random.Generator) else main
    by_path = defaultdict(list)
    for path, found in _find(roots):
        if found is not main:
            by_path[_text(path)].append(found)
    for text, group in by_path.items():
        # The members of a set share a path, and their order differs between processes.
        for index, found in enumerate(sorted(group, key=_state_text) if len(group) > 1 else group):
            name = f"{seed} {text} {index}".encode("utf-8", "surrogatepass")
            _seed(found, xxhash.xxh3_64_intdigest(name) >> 1)
    if _is_generator(type(main)) and not is_global(main):
        _seed(main, seed)


def _find(roots: list[Any]) -> Iterator[tuple[_Path, Any]]:
    queue: list[tuple[_Path, Any]] = [((None, index), root) for index, root in enumerate(roots)]
    seen = set(map(id, roots))
    for path, value in queue:
        if _is_generator(type(value)):
            if is_global(value):
                continue
            yield path, value
        for step, item in _held_by(value):
            if type(item) not in ATOMS and id(item) not in seen:
                seen.add(id(item))
                queue.append(((path, step), item))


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
    if issubclass(cls, _GENERATORS):
        return ()
    if cls is FunctionType:
        return _held_by_function(value)
    if cls is BuiltinFunctionType:
        return [("self", value.__self__)]
    if cls is GeneratorType:
        return sorted(value.gi_frame.f_locals.items()) if value.gi_frame else ()
    if cls is weakref.ref:
        return [("()", value())]
    return _held_by_object(value)


def _held_by_function(function: FunctionType) -> Iterable[tuple[Any, Any]]:
    if "<" not in function.__code__.co_name + function.__qualname__:
        return ()  # It is a module's or a class's own, and so are its defaults.
    return enumerate([function.__closure__, function.__defaults__, function.__kwdefaults__])


def _held_by_object(value: Any) -> list[tuple[Any, Any]]:
    cls, own = type(value), own_dict(value)
    shape = shape_of(cls)
    # A wrapper has a property of this name.
    if issubclass(cls, Space | Env) and (own.get("_np_random") or getattr(cls, "_np_random", None)) is None:
        own["_np_random"] = np.random.default_rng(0)  # Or its first use would take fresh entropy.
    skipped = left_out.OF_LAYERS if issubclass(cls, Env) else ()
    found = [(name, own[name]) for name in sorted(own, key=str) if name not in skipped]
    found += [(name, paths.follow(value, paths.ATTRIBUTE, name)) for name in shape.slots]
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


@per_class
def _is_generator(cls: type) -> bool:
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    return issubclass(cls, (*_GENERATORS, of_torch)) or codec_for(cls) is not None


def _seed(rng: Any, seed: int) -> None:
    if codec := codec_for(type(rng)):
        codec.reseed(rng, seed)
    elif isinstance(rng, np.random.BitGenerator | np.random.SeedSequence):
        type(rng).__init__(rng, seed)  # Setting its state would leave what `spawn` draws on.
    elif isinstance(rng, np.random.RandomState):
        words = [(seed >> shift) & 0xFFFFFFFF for shift in range(0, seed.bit_length(), 32)]
        if isinstance(bits := rng._bit_generator, np.random.MT19937):
            rng.seed(seed if seed < 1 << 32 else words)
        else:
            rng.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(rng, random.Random):
        rng.seed(seed)
    else:
        rng.manual_seed(seed % (1 << 64))


def _state_text(rng: Any) -> str:
    if isinstance(rng, np.random.RandomState):
        return repr(rng.get_state(legacy=False))
    if type(rng) is random.Random:
        return repr(rng.getstate())
    return repr(getattr(rng, "state", None))


def _text(path: _Path) -> str:
    steps = []
    while path is not None:
        path, step = path
        steps.append(repr(step))
    return " ".join(steps)
