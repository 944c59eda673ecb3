"""What the runners of `make_vec` get from its caller. They unpickle these without importing the client."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from zmqvec.envs.factories import Target
from zmqvec.isolation.callers import CallersValues
from zmqvec.runner import factory_pickles, processes, records


class Sent:
    """What a fresh interpreter gets of the caller: factories, `sys.argv`, log levels and the env registry."""

    def __init__(self, targets: list[Target]) -> None:
        self._targets, self._levels = targets, records.Levels()
        self._pickles: dict[tuple[int, ...], factory_pickles.Pickled] = {}
        specs = {}
        for name, spec in gym.registry.items():
            # An id that cannot be sent matters only if it is used, and is then reported as unknown.
            with contextlib.suppress(Exception):
                points = {
                    kind: _from_main(getattr(spec, kind)) for kind in ("entry_point", "vector_entry_point")
                }
                specs[name] = factory_pickles.dump(replace(spec, **points))
        authkey = bytes(multiprocessing.current_process().authkey)  # For a Manager's proxies.
        self._caller = WhenLoaded(_enter, [*sys.argv], self._levels, authkey, specs)

    def fields(self, ids: range) -> dict[str, Any]:
        """Return the fields of `open` for the batch with these envs."""
        key = tuple(map(id, targets := self._targets[ids.start : ids.stop]))
        try:
            if key not in self._pickles:
                self._pickles[key] = factory_pickles.dump(targets)
        except Exception as error:  # Pickling runs the objects' own code.
            raise TypeError(
                f"an env factory cannot be sent to its process: {error}. Create such objects inside the "
                "factory, or pass inherit=True or processes=0"
            ) from error
        load = partial(_load, self._levels, self._pickles[key])
        return {"caller": self._caller, "load_factories": load, "callers_values": _callers_values}


class WhenLoaded:
    """Calls a function as it is unpickled, and so before any later value of its message imports env code."""

    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _enter(
    argv: list[str], levels: records.Levels, authkey: bytes, specs: dict[str, factory_pickles.Pickled]
) -> None:
    """Runs in a runner."""
    sys.argv[:] = argv
    levels.apply()
    multiprocessing.current_process().authkey = authkey
    # A package registers its ids again when a runner imports it.
    warnings.filterwarnings("ignore", message=".*Overriding environment.*already in registry")
    for name, blob in specs.items():
        with contextlib.suppress(Exception):
            gym.registry[name] = factory_pickles.load(blob)


def _from_main(entry_point: Any) -> Any:
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        return getattr(sys.modules["__main__"], entry_point.partition(":")[2])
    return entry_point


def _load(levels: records.Levels, pickled: factory_pickles.Pickled) -> list[Target]:
    """Runs in a runner."""
    targets = factory_pickles.load(pickled)
    levels.apply()  # Again, as the caller set them after its own imports too.
    return targets


def _callers_values() -> CallersValues:
    """Runs in a runner."""
    return CallersValues(records.ask, may_fork=processes.MAY_FORK)
