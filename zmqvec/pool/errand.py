"""Asking workers something in a thread, so that no step waits for the answer."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_JOIN_SECONDS = 2.0

logger = logging.getLogger("zmqvec")


class Errand(Generic[T]):
    """Runs one piece of work at a time. One that fails brings nothing, and the next may do better."""

    def __init__(self, name: str) -> None:
        self.cancelled = threading.Event()  # The work should look at this often.
        self._name = name
        self._thread: threading.Thread | None = None
        self._result: T | None = None

    @property
    def busy(self) -> bool:
        return self._result is not None or bool(self._thread and self._thread.is_alive())

    def start(self, work: Callable[[], T]) -> bool:
        """Begin the work, and tell whether a thread could be had for it."""

        def run() -> None:
            try:
                self._result = work()
            except Exception as error:  # A shortage, or a pool's `addresses`, which is someone else's code.
                logger.debug("%s failed, and will be tried again: %r", self._name, error)

        self._thread = threading.Thread(target=run, name=self._name, daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._thread = None
        return self._thread is not None

    def take(self) -> T | None:
        """Return what the work has brought, once."""
        if (result := self._result) is not None:
            self._result = None
        return result

    def close(self) -> None:
        self.cancelled.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
