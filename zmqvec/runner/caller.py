"""What the runners of `make_vec` get from its caller. They unpickle these without importing the client."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from zmqvec.envs.factories import Target
from zmqvec.isolation.callers import CallersValues
from zmqvec.runner import factory_pickles, processes, records
from zmqvec.runner.registry import CallersRegistry


class Sent:
    """What a fresh interpreter gets of the caller: factories, `sys.argv`, log levels and the env registry."""

    def __init__(self, targets: list[Target]) -> None:
        self._targets, self._levels = targets, records.Levels()
        self._pickles: dict[tuple[int, ...], factory_pickles.Pickled] = {}
        authkey = bytes(multiprocessing.current_process().authkey)  # For a Manager's proxies.
        self._caller = WhenLoaded(_enter, [*sys.argv], self._levels, authkey, CallersRegistry())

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


def _enter(argv: list[str], levels: records.Levels, authkey: bytes, registry: CallersRegistry) -> None:
    """Runs in a runner."""
    sys.argv[:] = argv
    levels.apply()
    multiprocessing.current_process().authkey = authkey
    registry.install()


def _load(levels: records.Levels, pickled: factory_pickles.Pickled) -> list[Target]:
    """Runs in a runner."""
    targets = factory_pickles.load(pickled)
    levels.apply()  # Again, as the caller set them after its own imports too.
    return targets


def _callers_values() -> CallersValues:
    """Runs in a runner."""
    return CallersValues(records.ask, may_fork=processes.MAY_FORK)
