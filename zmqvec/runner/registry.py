"""Gymnasium's registry in a runner of `make_vec`: the ids as the caller has them."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym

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
        ImportWatcher(self._keeping_specs, self._modules.__contains__)
        self._register(self._specs)

    def _register(self, names: Iterable[str]) -> None:
        for name in filter(self._specs.get, names):
            with contextlib.suppress(Exception):
                gym.registry[name] = factory_pickles.load(self._specs[name])

    @contextlib.contextmanager
    def _keeping_specs(self, _: object) -> Iterator[None]:
        """A package registers its ids again when a runner imports it, which would undo the caller's changes.

        Those specs are unpickled anew, so that their functions get the globals of the package itself.
        """
        before = dict(gym.registry)
        yield
        self._register([name for name, spec in before.items() if gym.registry.get(name) is not spec])


def _from_main(entry_point: Any) -> Any:
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        return getattr(sys.modules["__main__"], entry_point.partition(":")[2])
    return entry_point
