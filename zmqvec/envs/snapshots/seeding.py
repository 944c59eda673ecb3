"""Finding every random generator that an object holds, at any depth, and seeding each in place.

A generator's seed follows from the given seed and the path to it, so it is the same in every process, and
does not depend on which other generators exist yet.
"""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from gymnasium import Env, Space

from zmqvec.envs.snapshots import holdings
from zmqvec.envs.snapshots.classes import own_dict
from zmqvec.envs.snapshots.engines import codec_for
from zmqvec.envs.snapshots.generators import is_global
from zmqvec.isolation.per_class import per_class

_GENERATORS = (np.random.BitGenerator, np.random.RandomState, np.random.SeedSequence, random.Random)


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


def seed_variables(variables: dict[str, Any], seed: int) -> None:
    """Seed every generator that an env's module and class variables hold, given their values by name."""
    _seed_all([variables], seed, None)


def _seed_all(roots: list[Any], seed: int, main: Any) -> None:
    main = main.bit_generator if isinstance(main, np.random.Generator) else main
    by_path = defaultdict(list)
    for path, found in holdings.walk(roots):
        if _is_generator(type(found)) and found is not main and not is_global(found):
            by_path[_text(path)].append(found)
        elif _is_yet_to_make_one(found):  # It would take fresh entropy.
            own_dict(found)["_np_random"] = np.random.default_rng(0)
    for text, group in by_path.items():
        # The members of a set share a path, and their order differs between processes.
        for index, found in enumerate(sorted(group, key=_state_text) if len(group) > 1 else group):
            name = f"{seed} {text} {index}".encode("utf-8", "surrogatepass")
            _seed(found, xxhash.xxh3_64_intdigest(name) >> 1)
    if _is_generator(type(main)) and not is_global(main):
        _seed(main, seed)


def _is_yet_to_make_one(value: Any) -> bool:
    cls = type(value)
    lazy = issubclass(cls, Space | Env) and getattr(cls, "_np_random", None) is None  # Not a wrapper.
    return lazy and own_dict(value).get("_np_random") is None


@per_class
def _is_generator(cls: type) -> bool:
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    return issubclass(cls, (*_GENERATORS, of_torch)) or codec_for(cls) is not None


def _seed(rng: Any, seed: int) -> None:
    if codec := codec_for(type(rng)):
        codec.reseed(rng, seed)
    elif isinstance(rng, np.random.BitGenerator | np.random.SeedSequence):
        rng.__init__(seed)  # type: ignore[misc]  # Setting its state would leave what `spawn` draws on.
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


def _text(path: holdings.Path) -> str:
    steps = []
    while path is not None:
        path, step = path
        steps.append(repr(step))
    return " ".join(steps)
