"""Waking all of a table's runners with one system call, and its owner with one more. Linux only.

A ring is only a hint to look at the table: a dead runner never counts down, and a late one may ring early.
Other systems ring over each runner's own connection.
"""

from __future__ import annotations

import os
import platform
import select
import threading
from collections.abc import Sequence

HAS_DOORBELL = hasattr(os, "eventfd") and hasattr(select, "epoll")
NEEDS_FENCE = platform.machine().lower() not in ("x86_64", "amd64")  # Those keep writes, and reads, in order.


def memory_fence() -> None:
    """Keep this thread's earlier use of shared memory ahead of its later use, if `NEEDS_FENCE`."""
    lock = threading.Lock()  # Releasing a lock and then taking it orders both.
    lock.acquire()
    lock.release()
    lock.acquire()


class Doorbell:
    """Three eventfds, new or from the table's owner. `start` and `finish` are never read: watch for edges.

    The owner rings `start`. `countdown` is a semaphore, which it first sets to one less than the number of
    runners that it awaits. So the one that finds it empty is the last, and rings `finish`.
    """

    def __init__(self, fds: Sequence[int] = ()) -> None:
        self.fds = [*fds]
        try:
            for flags in (0, os.EFD_SEMAPHORE, 0)[len(fds) :]:
                self.fds.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | flags))
        except OSError:
            self.close()
            raise
        self.start, self._countdown, self.finish = self.fds

    def expect(self, runners: int) -> None:
        """Have only the last of two or more runners ring."""
        os.eventfd_write(self._countdown, runners - 1)

    def ring_runners(self) -> None:
        os.eventfd_write(self.start, 1)

    def ring_owner(self, *, counted: bool) -> None:
        if counted:
            try:
                os.eventfd_read(self._countdown)
                return
            except BlockingIOError:
                pass
        os.eventfd_write(self.finish, 1)

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())
