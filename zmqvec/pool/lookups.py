"""Looking names up in threads. `getaddrinfo` has no deadline, so no caller ever waits for it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

_MOST_THREADS = 128
_MOST_NAMES = 100_000

T = TypeVar("T")


@dataclass
class Lookup(Generic[T]):
    """What is known of one name.

    Attributes:
        value: The latest answer. It outlasts a failure, since workers run on while their name server is down.
        error: Why the latest look-up failed, if it did.
        asked_at: When the latest look-up that has ended began.
    """

    value: T | None = None
    error: Exception | None = None
    asked_at: float = -math.inf
    running: bool = False


class Lookups(Generic[T]):
    """Any thread may use it. A name has at most one look-up under way, however long that hangs."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Lookup[T]] = {}
        self._lock, self._threads = threading.Lock(), 0

    def get(self, name: Hashable, look_up: Callable[[], T], since: float) -> Lookup[T]:
        """Return what is known now, and start a look-up if the latest began before `since`."""
        with self._lock:
            if name not in self._known and len(self._known) >= _MOST_NAMES:
                del self._known[next(iter(self._known))]
            known = self._known.setdefault(name, Lookup())
            if known.asked_at < since and not known.running and self._threads < _MOST_THREADS:
                thread = threading.Thread(
                    target=self._run, args=(name, look_up), name="zmqvec-lookup", daemon=True
                )
                try:
                    thread.start()
                    known.running, self._threads = True, self._threads + 1
                except RuntimeError as error:
                    known.error = OSError(f"{error}; raise the limit with `ulimit -u`")
            return known

    def _run(self, name: Hashable, look_up: Callable[[], T]) -> None:
        result = Lookup[T](asked_at=time.monotonic())
        try:
            result.value = look_up()
        except Exception as error:  # A pool's `addresses` is someone else's code.
            result.error = error
        with self._lock:
            if result.error:
                result.value = self._known.get(name, result).value
            self._known[name], self._threads = result, self._threads - 1
