"""Waiting on many descriptors, each with a callback."""

from __future__ import annotations

import select
import selectors
import time
from collections.abc import Callable
from typing import Any

Callback = Callable[[], object]


class Poller:
    """Remove a descriptor before closing it. A callback can still run once after its removal."""

    def __init__(self) -> None:
        self._callbacks: dict[int, Callback] = {}
        # `selectors` takes three times as long as epoll itself, and cannot watch for edges.
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._selector = selectors.SelectSelector() if self._epoll else selectors.DefaultSelector()

    def add(self, fd: int, callback: Callback, *, edges: bool = False) -> None:
        """Call back while `fd` can be read, or with `edges`, which needs Linux, once after each write."""
        if self._epoll:
            self._epoll.register(fd, select.EPOLLIN | (select.EPOLLET if edges else 0))
        else:
            self._selector.register(fd, selectors.EVENT_READ)
        self._callbacks[fd] = callback

    def watch_writes(self, fd: int, watch: bool) -> None:
        if self._epoll:
            self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if watch else 0))
        else:
            self._selector.modify(fd, selectors.EVENT_READ | (selectors.EVENT_WRITE if watch else 0))

    def remove(self, fd: int) -> None:
        (self._epoll or self._selector).unregister(fd)
        del self._callbacks[fd]

    def wait(self, timeout: float | None) -> list[Callback]:
        """Return the callbacks of the descriptors that are ready."""
        callbacks = self._callbacks
        if self._epoll is None:
            if not callbacks and timeout is not None:  # Windows refuses to wait on nothing.
                time.sleep(timeout)
                return []
            return [callbacks[key.fd] for key, _ in self._selector.select(timeout)]
        events: Any = self._epoll.poll(timeout, len(callbacks) or 1)
        if len(events) == 1:
            return [callbacks[events[0][0]]]
        return [callbacks[fd] for fd, _ in events] if events else events

    def fileno(self) -> int:
        """Return a descriptor that can be read whenever `wait` would return something. Windows has none."""
        watched: Any = self._epoll or self._selector
        return int(watched.fileno())

    def close(self) -> None:
        (self._epoll or self._selector).close()
        self._callbacks.clear()
