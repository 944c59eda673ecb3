"""Gymnasium's registry in a runner of `make_vec`: the ids as the caller has them."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, parse_env_id

from zmqvec.isolation.imports import ImportWatcher
from zmqvec.runner import factory_pickles
from zmqvec.runner.factory_pickles import Pickled


class CallersRegistry:
    """It is made in the caller, and installed in a runner."""

    def __init__(self) -> None:
        self._modules = {name for name in [*sys.modules] if name not in sys.stdlib_module_names}
        self._specs: dict[str, Pickled] = {}
        for name, spec in gym.registry.items():
            # An id that cannot be sent matters only if it is used, and is then reported as unknown.
            with contextlib.suppress(Exception):
                points = {
                    kind: _from_main(getattr(spec, kind)) for kind in ("entry_point", "vector_entry_point")
                }
                self._specs[name] = factory_pickles.dump(replace(spec, **points))

    def install(self) -> None:
        warnings.filterwarnings("ignore", message=".*Overriding environment.*already in registry")
        gym.registry.update({name: _UnreadSpec(name, pickled) for name, pickled in self._specs.items()})
        _read_specs()
        ImportWatcher(_keeping_specs, self._modules)


def _from_main(entry_point: Any) -> Any:
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        return getattr(sys.modules["__main__"], entry_point.partition(":")[2])
    return entry_point


@contextlib.contextmanager
def _keeping_specs(_: object) -> Iterator[None]:
    """A package registers its ids again when a runner imports it, and would undo the caller's changes."""
    before = dict(gym.registry)
    yield
    gym.registry.update(before)
    _read_specs()


def _read_specs() -> None:
    """Read the specs that need no import, and those with code of `__main__`.

    A pickled function brings the caller's values of its globals, so it must not arrive after an env's code
    has had the chance to change those.
    """
    for spec in [each for each in gym.registry.values() if type(each) is _UnreadSpec]:
        modules, data = spec.pickled
        if b"__main__" in data or all(name in sys.modules for name in modules):
            with contextlib.suppress(Exception):  # Using the id will report it.
                vars(spec)


class _UnreadSpec(EnvSpec):
    """Becomes the real spec when it is first used. Unpickling that may import a whole simulator."""

    def __init__(self, env_id: str, pickled: Pickled) -> None:
        self.id, self.pickled = env_id, pickled
        self.namespace, self.name, self.version = parse_env_id(env_id)

    def __getattribute__(self, name: str) -> Any:
        if name not in ("id", "namespace", "name", "version", "pickled"):
            spec = factory_pickles.load(self.pickled)
            self.__dict__, self.__class__ = vars(spec), type(spec)
        return object.__getattribute__(self, name)
