"""Codecs for simulators whose state Python cannot see. Each is imported only once its engine has been."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from zmqvec.isolation.per_class import per_class

# By the name of an engine's package, which a codec's own name starts with: the module that has its `CODECS`.
_MODULES = {"ale_py": "ale", "dm_control": "dm_control", "mujoco": "mujoco"}

Change = Callable[[], None]


class Saving(Protocol):
    def add_part(self, content: Any) -> str:
        """Keep a large piece that rarely changes, and return its name."""

    def hold(self, value: Any, name: str) -> Any:
        """Capture a value that the object has as this attribute, and return what stands for it."""


class Loading(Protocol):
    def part(self, name: str) -> bytes: ...

    def value(self, saved: Any) -> Any: ...


class Codec:
    """Saves one kind of object, and restores it into the one that another env has in its place."""

    name: str  # Stored in states, so it never changes.

    def save(self, value: Any, out: Saving) -> Any:
        """Return plain msgpack data, and change nothing."""
        raise NotImplementedError

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        """Check everything, or raise Unfit. Returns `twin` or a new object, and what will change it.

        `twin` is None if the env has no such object yet.
        """
        raise NotImplementedError

    def arrays(self, value: Any) -> dict[str, np.ndarray]:
        """Return the object's own arrays, of which an env may hold views."""
        return {}

    def reseed(self, value: Any, seed: int) -> None:
        """Seed the object's generator, if it has one."""


def _codecs(package: str) -> dict[type, Codec]:
    if package not in _MODULES or package not in sys.modules:
        return {}
    return importlib.import_module(f"{__name__}.{_MODULES[package]}").CODECS


@per_class
def codec_for(cls: type) -> Codec | None:
    for base in cls.__mro__:
        if codec := _codecs(str(getattr(base, "__module__", "")).partition(".")[0]).get(base):
            return codec
    return None


def codec_named(name: str) -> Codec | None:
    return next((codec for codec in _codecs(name.partition(".")[0]).values() if codec.name == name), None)


def watch_engines() -> None:
    """Start to note what an engine will not tell later. Call this after building envs and before stepping."""
    _codecs("ale_py")
