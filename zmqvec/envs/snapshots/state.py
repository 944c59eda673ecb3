"""Capturing one env's state as data, and restoring it in place into another env that was built the same way.

The data may set any attribute of the env and reaches C code in its engine, so it must come from a trusted
source: check its seal before `prepare`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import msgpack
from gymnasium.wrappers import RecordEpisodeStatistics

from zmqvec.envs.shortcuts import add_shortcuts, wrappers
from zmqvec.envs.snapshots.classes import own_dict
from zmqvec.envs.snapshots.engines import watch_engines
from zmqvec.envs.snapshots.errors import ADVICE, SnapshotError
from zmqvec.envs.snapshots.identity import check_identity, identify, remember
from zmqvec.envs.snapshots.paths import MISSING
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.seeding import reseed, seed_generators
from zmqvec.envs.snapshots.writer import Writer

__all__ = [
    "MISSING",
    "Captured",
    "Prepared",
    "SnapshotError",
    "capture",
    "inner_envs",
    "prepare",
    "reseed",
    "seed_generators",
    "watch",
]

FORMAT = 1
_BIG_INT = 1  # The msgpack extension for an integer of more than 64 bits.


class Captured(NamedTuple):
    data: bytes  # Two msgpack values: the format's version, and a map.
    parts: dict[str, bytes]  # Large pieces that rarely change, each named by a hash of its content.


class Prepared:
    """A state that has been checked and built for one env. `extra` holds the values captured with it."""

    def __init__(self, layers: list[Any], reader: Reader) -> None:
        self._layers, self._reader = layers, reader
        self.extra = reader.run()

    def apply(self) -> None:
        """Change the env, once. Only an env's own `__restore__` can make this fail, with SnapshotError."""
        self._reader.apply()
        for layer in self._layers:
            if isinstance(layer, RecordEpisodeStatistics):
                layer.episode_start_time = time.perf_counter()
        add_shortcuts(self._layers[0])


def watch(env: Any, kwargs: dict[str, Any]) -> None:
    """Note what could not be told later. Call this as soon as an env is built."""
    remember(_layers(env)[-1], kwargs)
    watch_engines()


def capture(
    env: Any, extra: dict[str, Any], kwargs: dict[str, Any], held: Mapping[int, Any] = {}
) -> Captured:
    """Return the state of `env` and its wrappers, with `extra`.

    Args:
        kwargs: What the env was built with.
        held: By `id`, a key of plain data for each object that belongs to a module's or a class's variable.
    """
    layers = _layers(env)
    writer = Writer(layers, extra)
    writer.run()
    state = {
        "env": identify(layers, kwargs),
        "gymnasium": gymnasium.__version__,
        "nodes": writer.nodes,
        "places": writer.places,
        "held": writer.keys_among(held),
    }
    try:
        data = msgpack.packb(state, default=_pack_big_int, unicode_errors="surrogatepass")
    except (TypeError, ValueError) as error:
        raise SnapshotError(f"cannot take a snapshot: {error}. {ADVICE}") from error
    return Captured(msgpack.packb(FORMAT) + data, writer.parts)


def prepare(
    env: Any,
    captured: Captured,
    kwargs: dict[str, Any],
    find: Callable[[Any], Any] | None = None,
    twin: Any = None,
) -> Prepared:
    """Check a state against `env` and build its values, changing nothing. Raises SnapshotError.

    Args:
        find: Is given a key of `capture`'s `held`, with tuples for lists. What it returns stands for that
            object, untouched. If that is MISSING, the object is built like any other.
        twin: What this env has now in the place of `extra`.
    """
    layers, data = _layers(env), memoryview(captured.data)
    try:
        if FORMAT < data[0] < 128:  # Such a number is one byte of msgpack.
            raise SnapshotError(
                f"the snapshot has format {data[0]}, and this zmqvec reads up to {FORMAT}. Upgrade zmqvec"
            )
        if data[0] != FORMAT:
            raise ValueError("it does not start with a format's version")
        state = msgpack.unpackb(
            data[1:], ext_hook=_unpack_big_int, strict_map_key=False, unicode_errors="surrogatepass"
        )
        same = state["gymnasium"] == gymnasium.__version__
        check_identity(state["env"], identify(layers, kwargs), same_gymnasium=same)
        newer = () if same else ("gymnasium.",)
        return Prepared(layers, Reader(layers, state, captured.parts, newer, find, twin))
    except SnapshotError:
        raise
    except Exception as error:  # Wrong data can fail in any step of building a value.
        raise SnapshotError(
            f"the snapshot is damaged or does not fit this env ({type(error).__name__}: {error}). "
            "Use another copy of it, with the code that was saved"
        ) from error


def inner_envs(env: Any) -> list[Any]:
    """Return `env` and the envs of other libraries that it adapts, which have generators of their own."""
    found = [env]
    for each in found:
        for value in own_dict(each).values():
            is_env = hasattr(type(value), "step") and hasattr(type(value), "reset")
            if is_env and not any(value is other for other in found):
                found.append(value)
    return found


def _layers(env: Any) -> list[Any]:
    outer = [*wrappers(env)]
    return [*outer, outer[-1].env if outer else env]


def _pack_big_int(value: Any) -> msgpack.ExtType:
    if type(value) is not int:
        raise TypeError(f"a {type(value).__name__} is where only data can be")
    return msgpack.ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


def _unpack_big_int(code: int, data: bytes) -> int:
    if code != _BIG_INT:
        raise ValueError(f"unknown extension {code}")
    return int.from_bytes(data, "little", signed=True)
