"""Waiting on many descriptors, each with a callback."""

from __future__ import annotations

import selectors
from collections.abc import Callable

Callback = Callable[[], None]


class Poller:
    """Remove a descriptor before closing it. A callback can still run once after its removal."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def add(self, fd: int, callback: Callback) -> None:
        self._selector.register(fd, selectors.EVENT_READ, callback)

    def watch_writes(self, fd: int, watch: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if watch else 0)
        self._selector.modify(fd, events, self._selector.get_key(fd).data)

    def remove(self, fd: int) -> None:
        self._selector.unregister(fd)

    def wait(self, timeout: float | None) -> list[Callback]:
        """Return the callbacks of the descriptors that are ready."""
        return [key.data for key, _ in self._selector.select(timeout)]

    def close(self) -> None:
        self._selector.close()
