"""Waiting on many descriptors, each with a callback."""

from __future__ import annotations

import select
import selectors
from collections.abc import Callable
from typing import Any

Callback = Callable[[], object]


def waiter(fd: int) -> Callable[[float], list[Any]]:
    """Return a function that waits some milliseconds for `fd` alone, and is true if that can be read."""
    if not hasattr(select, "poll"):
        return lambda milliseconds: select.select([fd], [], [], milliseconds / 1000)[0]
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return poll.poll


class Poller:
    """Remove a descriptor before closing it. A callback can still run once after its removal."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._callbacks: dict[int, Callback] = {}
        # `selectors` takes three times as long as the call beneath it, so we make that call ourselves.
        self._epoll = getattr(self._selector, "_selector", None) if hasattr(select, "epoll") else None

    def add(self, fd: int, callback: Callback) -> None:
        self._selector.register(fd, selectors.EVENT_READ)
        self._callbacks[fd] = callback

    def watch_writes(self, fd: int, watch: bool) -> None:
        self._selector.modify(fd, selectors.EVENT_READ | (selectors.EVENT_WRITE if watch else 0))

    def remove(self, fd: int) -> None:
        self._selector.unregister(fd)
        del self._callbacks[fd]

    def wait(self, timeout: float) -> list[Callback]:
        """Return the callbacks of the descriptors that are ready."""
        callbacks = self._callbacks
        if self._epoll is None:
            return [callbacks[key.fd] for key, _ in self._selector.select(timeout)]
        events = self._epoll.poll(timeout, len(callbacks) or 1)
        return [callbacks[fd] for fd, _ in events] if events else events

    def close(self) -> None:
        self._selector.close()
        self._callbacks.clear()
