"""Capturing one env's state as data, and restoring it in place into another env that was built the same way.

The data may set any attribute of the env and reaches C code in its engine, so it must come from a trusted
source: check its seal before `prepare`.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import msgpack
from gymnasium.wrappers import RecordEpisodeStatistics

from zmqvec.envs.shortcuts import add_shortcuts, wrappers
from zmqvec.envs.snapshots import holdings, kinds, pymunk_calls
from zmqvec.envs.snapshots.classes import own_dict
from zmqvec.envs.snapshots.engines import watch_engines
from zmqvec.envs.snapshots.errors import ADVICE, SnapshotError
from zmqvec.envs.snapshots.identity import Built, as_built, check_identity, identify, remember
from zmqvec.envs.snapshots.outside import forbid_outside, outside_state, watch_env
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.seeding import reseed, seed_generators
from zmqvec.envs.snapshots.writer import Writer

__all__ = [
    "Captured",
    "Prepared",
    "SnapshotError",
    "before_building",
    "capture",
    "forbid_outside",
    "inner_envs",
    "outside_state",
    "prepare",
    "reseed",
    "seed_generators",
    "watch",
]

FORMAT = 2  # Format 1 is a part of it, but for the node `space`.
_NEAREST = 200
_tried: set[str] = set()  # Classes that have been rebuilt by their own pickling.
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
        """Change the env, once. Little but an env's own `__restore__` can raise SnapshotError here."""
        try:
            self._reader.apply()
        finally:
            self._reader.release()
        for layer in self._layers:
            if isinstance(layer, RecordEpisodeStatistics):
                layer.episode_start_time = time.perf_counter()
        add_shortcuts(self._layers[0])


def before_building() -> None:
    """Start to note what engines do in an env's constructor."""
    pymunk_calls.watch_pymunk()


def watch(env: Any, kwargs: dict[str, Any]) -> None:
    """Note what could not be told later. Call this as soon as an env is built."""
    layers = _layers(env)
    # Only the objects nearest to the env, since a large one would take long.
    near = holdings.walk(layers[::-1], lambda each: not _is_large(each))
    held = [each for _, each in itertools.islice(near, _NEAREST)]
    remember(layers, kwargs, held)
    watch_env([*layers[:-1], *inner_envs(layers[-1])], layers[-1], held)
    watch_engines()


def capture(
    env: Any, extra: dict[str, Any], kwargs: dict[str, Any], held: Mapping[int, Any] = {}
) -> Captured:
    """Return the state of `env` and its wrappers, with `extra`, or raise SnapshotError.

    Args:
        kwargs: What the env was built with.
        held: By `id`, a key of plain data for each object that belongs to a module's or a class's variable.
    """
    layers = _layers(env)
    built = as_built(layers, kwargs)
    writer = Writer(layers, extra, held, built, kinds.writer_for)
    state = {"env": identify(layers, built), "gymnasium": gymnasium.__version__, **kinds.write_state(writer)}
    if cause := outside_state(env):
        raise SnapshotError(
            f"cannot take a snapshot: the env {cause}, so it has state outside itself. {ADVICE}"
        )
    try:
        data = msgpack.packb(state, default=_pack_big_int, unicode_errors="surrogatepass")
    except (TypeError, ValueError) as error:
        raise SnapshotError(f"cannot take a snapshot: {error}. {ADVICE}") from error
    captured = Captured(msgpack.packb(FORMAT) + data, writer.parts)
    if writer.is_intricate or not writer.rebuilt <= _tried:
        _try_reading(layers, captured, writer, extra, built)
    return captured


def _try_reading(
    layers: list[Any], captured: Captured, writer: Writer, extra: dict[str, Any], built: Built
) -> None:
    """Build a state once, since only that shows whether a class's own pickling works."""
    state = _unpack(captured.data)
    state["held"] = {number: number for number in state["held"]}
    reader = Reader(layers, state, captured.parts, (), writer.object_at, extra, built, kinds.READERS)
    try:
        reader.run()
    except Exception as error:
        cause = error.__context__ if isinstance(error, SnapshotError) and error.__context__ else error
        why = (
            "it is nested too deeply" if isinstance(cause, RecursionError) else str(cause).partition(". ")[0]
        )
        raise SnapshotError(
            f"cannot take a snapshot: `{writer.path(reader.at)}` could not be restored ({why}). {ADVICE}"
        ) from error
    finally:
        reader.release()
    _tried.update(writer.rebuilt)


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
        if not 1 <= data[0] <= FORMAT:
            raise ValueError("it does not start with a format's version")
        state = _unpack(data)
        own = identify(layers, built := as_built(layers, kwargs))
        same = state["gymnasium"] == gymnasium.__version__
        check_identity(state["env"], own, same_gymnasium=same)
        newer = () if same else ("gymnasium.",)
        reader = Reader(layers, state, captured.parts, newer, find, twin, built, kinds.READERS)
        return Prepared(layers, reader)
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


def _is_large(value: Any) -> bool:
    return issubclass(type(value), gymnasium.Space) or (
        type(value) in (list, tuple, dict, set) and len(value) > 50
    )


def _unpack(data: Any) -> dict[str, Any]:
    content = memoryview(data)[1:]
    return msgpack.unpackb(
        content, ext_hook=_unpack_big_int, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _pack_big_int(value: Any) -> msgpack.ExtType:
    if type(value) is not int:
        raise TypeError(f"a {type(value).__name__} is where only data can be")
    return msgpack.ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


def _unpack_big_int(code: int, data: bytes) -> int:
    if code != _BIG_INT:
        raise ValueError(f"unknown extension {code}")
    return int.from_bytes(data, "little", signed=True)
