"""Random generators as data."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from zmqvec.envs.snapshots.errors import Unfit
from zmqvec.envs.snapshots.paths import UNKNOWN
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.writer import Node, Writer
from zmqvec.isolation.generators import NUMPY, PYTHON, torch_generator

BIT_GENERATORS = {
    cls.__name__: cls
    for cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}
# These belong to the process, so an env that holds one goes on holding it.
GLOBALS: dict[str, Any] = {"numpy": NUMPY, "random": PYTHON}


def save_bits(bits: Any) -> list[Any]:
    sequence = bits._seed_seq  # `spawn` draws on it. It has a public name only from NumPy 1.25.
    return [_pack(bits.state), save_sequence(sequence) if type(sequence) is np.random.SeedSequence else None]


def load_bits(state: Any, sequence: Any) -> Any:
    state = _unpack(state)
    # NumPy indexes its buffers with these positions, and does not check them.
    if not 0 <= state["state"].get("pos", 0) <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
        raise Unfit("is a random generator whose position is out of range")
    bits = BIT_GENERATORS[state["bit_generator"]](0 if sequence is None else load_sequence(*sequence))
    bits.state = state
    return bits


def save_sequence(sequence: np.random.SeedSequence) -> list[Any]:
    entropy, key = np.asarray(sequence.entropy, object).tolist(), [*map(int, sequence.spawn_key)]
    entropy = [*map(int, entropy)] if isinstance(entropy, list) else int(entropy)
    return [entropy, key, sequence.pool_size, sequence.n_children_spawned]


def load_sequence(entropy: Any, key: list[int], pool_size: int, spawned: int) -> np.random.SeedSequence:
    if pool_size > 1024:
        raise Unfit("is a seed sequence whose pool is too large")
    return np.random.SeedSequence(entropy, spawn_key=key, pool_size=pool_size, n_children_spawned=spawned)


def _pack(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _pack(item) for key, item in state.items()}
    return [state.dtype.str, state.tobytes()] if isinstance(state, np.ndarray) else state


def _unpack(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _unpack(item) for key, item in state.items()}
    return np.frombuffer(state[1], state[0]) if isinstance(state, list) else state


def subspaces(space: Space) -> list[Space]:
    """Return a space and all inside it, each of which has a generator of its own."""
    found = [space]
    for each in found:
        if type(each) is spaces.Box or type(each) is spaces.Discrete:
            continue
        for value in vars(each).values():
            items = value.values() if isinstance(value, dict) else value if type(value) is tuple else [value]
            found += [item for item in items if isinstance(item, Space)]
    return found


def is_global(rng: Any) -> bool:
    """Tell whether this is a generator of the whole process, or the source of its bits."""
    return any(rng is each for each in (PYTHON, NUMPY, NUMPY._bit_generator, torch_generator() or NUMPY))


# Nodes.


def write_generator(writer: Writer, value: np.random.Generator) -> Node:
    return ["generator", writer.value(value.bit_generator, UNKNOWN, ".bit_generator")]


def write_bits(writer: Writer, value: Any) -> Node:
    return ["bits", *save_bits(value)]


def write_sequence(writer: Writer, value: np.random.SeedSequence) -> Node:
    return ["seed sequence", *save_sequence(value)]


def write_random_state(writer: Writer, value: Any) -> Node:
    if value is GLOBALS["numpy"]:
        return ["global generator", "numpy"]
    state = value.get_state(legacy=False)
    return ["random state", writer.value(value._bit_generator), state["has_gauss"], state["gauss"]]


def read_random_state(reader: Reader, _: str, saved: Any, has_gauss: int, gauss: float) -> Any:
    bits = bits_of(reader, saved)
    rng = np.random.RandomState(bits)
    rng.set_state({**bits.state, "has_gauss": has_gauss, "gauss": gauss})
    return rng


def bits_of(reader: Reader, saved: Any) -> Any:
    if not isinstance(bits := reader.value(saved), np.random.BitGenerator):
        raise ValueError("a generator has no source of bits")
    return bits


def write_random(writer: Writer, value: random.Random) -> Node:
    if value is GLOBALS["random"]:
        return ["global generator", "random"]
    return ["random", *value.getstate()]


def read_random(reader: Reader, _: str, version: int, words: list[int], gauss: float | None) -> Any:
    rng = random.Random(0)
    rng.setstate((version, tuple(words), gauss))
    return rng
