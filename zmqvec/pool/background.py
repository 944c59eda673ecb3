"""The one thread in which a vector env talks to its workers about anything but steps.

It renews leases, searches for workers and asks about memory. Each of those is a job that never blocks, so a
silent worker holds up no other job. What can block without a deadline belongs in `lookups`.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from concurrent.futures import Future
from typing import Any, TypeVar

import zmq

from zmqvec.transport.exchange import Job, wait
from zmqvec.transport.shortage import SYSTEM_ERRORS

T = TypeVar("T")

_JOIN_SECONDS = 2.0
_POLL_SECONDS = 0.02  # Nothing interrupts a wait for sockets, so a new job may start this late.

logger = logging.getLogger("zmqvec")


class Background:
    """The thread starts with the first job. While none can be had, `tick` gives the jobs their turns.

    Attributes:
        trouble: Why there is no thread, if one is needed.
    """

    def __init__(self) -> None:
        self.trouble: str | None = None
        self._jobs: dict[Job[Any], Future[Any]] = {}
        self._thread: threading.Thread | None = None
        self._woken, self._closed = threading.Event(), False

    def start(self, job: Job[T]) -> Future[T | None]:
        """Begin a job. One that fails brings None, and the next may do better."""
        self._jobs[job] = future = Future[T | None]()
        self.wake()
        self._start_thread()
        return future

    def wake(self) -> None:
        """Give each job a turn soon, since what one waits for has changed."""
        self._woken.set()

    def tick(self) -> None:
        if self._jobs and not self._start_thread():
            self._advance()

    def _start_thread(self) -> bool:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="zmqvec-pool", daemon=True)
            try:
                thread.start()
                self._thread, self.trouble = thread, None
            except RuntimeError as error:
                self.trouble = f"{error}; raise the limit with `ulimit -u`"
        return self._thread is not None

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._closed:
                break
            sockets, until = self._advance()
            if not sockets:
                self._woken.wait(None if until == math.inf else until - time.monotonic())
            elif not self._woken.is_set():
                try:
                    wait(sockets, min(until, time.monotonic() + _POLL_SECONDS))
                except SYSTEM_ERRORS:  # The jobs find their replies without a poll, too.
                    self._woken.wait(_POLL_SECONDS)
        self._cancel()

    def _advance(self) -> tuple[list[zmq.Socket], float]:
        """Give each job a turn, and return what they wait for."""
        sockets, until = list[zmq.Socket](), math.inf
        for job in self._jobs.copy():
            try:
                own, due = next(job)
            except StopIteration as end:
                self._jobs.pop(job).set_result(end.value)
            except Exception as error:  # A shortage, or a pool's `addresses`, which is someone else's code.
                logger.debug("a question to the workers failed, and will be asked again: %r", error)
                self._jobs.pop(job).set_result(None)
            else:
                sockets, until = sockets + own, min(until, due)
        return sockets, until

    def _cancel(self) -> None:
        while self._jobs:
            self._jobs.popitem()[0].close()

    def close(self) -> None:
        self._closed = True
        self.wake()
        if self._thread is None:
            self._cancel()
        elif self._thread is not threading.current_thread():  # The garbage collector may close an env there.
            self._thread.join(_JOIN_SECONDS)
