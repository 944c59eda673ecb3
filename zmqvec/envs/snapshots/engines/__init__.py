"""Codecs for simulators whose state Python cannot see. Each is imported only once its engine has been."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from zmqvec.envs.snapshots.caches import per_class

_MODULES: dict[str, str] = {}  # By the package that an object's class is from.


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

    def load(self, twin: Any, saved: Any, source: Loading) -> Callable[[], None]:
        """Check everything, or raise Unfit. Returns what changes `twin`."""
        raise NotImplementedError

    def memory(self, value: Any) -> np.ndarray | None:
        """Return the object's bytes, if an env may hold arrays that are views of them."""
        return None

    def reseed(self, value: Any, seed: int) -> None:
        """Seed the object's generator, if it has one."""


@per_class
def codec_for(cls: type) -> Codec | None:
    for base in cls.__mro__:
        if module := _MODULES.get(str(base.__module__).partition(".")[0]):
            codecs = importlib.import_module(f"{__name__}.{module}").CODECS
            if base in codecs:
                return codecs[base]
    return None
