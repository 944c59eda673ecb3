"""The worker's one loop."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from zmqvec.runner.output import Echo
from zmqvec.runner.processes import raise_descriptor_limit
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import SYSTEM_ERRORS, explain, explained
from zmqvec.worker.batches import Batches
from zmqvec.worker.cores import count_spinners
from zmqvec.worker.handlers import Handlers
from zmqvec.worker.listener import Listener
from zmqvec.worker.settings import Settings

_TICK_SECONDS = 0.25
_REQUESTS_PER_TURN = 32  # Then runners' replies get their turn, so a flood delays no one for long.
_AWAY_SECONDS = 0.5  # A tick this late means that the worker was frozen, or its clock jumped.
_KILL_SECONDS = 1.0  # After the grace period, for killed runners to be reported.

logger = logging.getLogger("zmqvec.worker")


class Worker:
    """A context manager, which listens from the start and leaves nothing behind at the end."""

    def __init__(
        self, settings: Settings, *, echo: Echo | None = None, forkserver: socket.socket | None = None
    ) -> None:
        raise_descriptor_limit()
        self._settings = settings
        self._stops = 0
        self._give_up = math.inf  # When a shutdown stops waiting for runners.
        self._quiet_until = 0.0
        self._lock = threading.Lock()  # Held except while waiting, so another thread can take a report.
        with explained(OSError, "cannot start the worker"), contextlib.ExitStack() as stack:
            self.poller = stack.enter_context(contextlib.closing(Poller()))
            self.listener = stack.enter_context(contextlib.closing(Listener(settings, self.poller)))
            self.batches = Batches(settings, self.poller, self.listener, echo, forkserver)
            stack.callback(self.batches.close_all)
            self.handlers = Handlers(settings, self.listener, self.batches)
            self._spinners = min(self.handlers.cores, count_spinners())
            self._waker, self._woken = (stack.enter_context(end) for end in socket.socketpair())
            self._waker.setblocking(False)
            self.poller.add(self._woken.fileno(), self._on_wake)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def report(self) -> dict[str, Any]:
        """Return the status as a stranger sees it. Safe in other threads."""
        with self._lock:
            return self.handlers.status.report(may_see=lambda owner: owner is None)

    def stop(self, *_: object) -> None:
        """Shut down in good order, or at a second call at once. Safe in signal handlers and threads."""
        self._stops += 1
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def _on_hangup(self, *_: object) -> None:
        if not self._stops:  # A terminal that closes may send two, and systemd one after its SIGTERM.
            self.stop()

    def _on_wake(self) -> None:
        self._woken.recv(4096)

    @contextlib.contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        handlers = {signal.SIGTERM: self.stop, signal.SIGINT: self.stop}
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Not under nohup, nor if the program uses it.
            handlers[signal.SIGHUP] = self._on_hangup
        if threading.current_thread() is not threading.main_thread():
            handlers.clear()
        previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, on_tick: Callable[[], None] = lambda: None) -> None:
        """Serve until stopped. No error in one piece of work ends it, or keeps the next from its turn."""
        batches, next_tick, pause = self.batches, time.monotonic(), 0.0
        while True:
            callbacks = self.poller.wait(pause)
            with self._lock:
                for callback in callbacks:
                    try:
                        callback()
                    except Exception as error:
                        self._survive(error)
                now = time.monotonic()
                try:
                    if now >= next_tick:
                        late, next_tick = now - next_tick, now + _TICK_SECONDS
                        self._tick(now, late)
                        on_tick()
                    if self._stops and not batches.draining:
                        self._drain(now)
                    if now >= batches.peers.due:
                        batches.peers.tick(now)
                except Exception as error:
                    self._survive(error)
                # Last, since any send can swallow the signal that a request has come.
                pause = 0 if self._serve_requests() else min(max(batches.peers.due - now, 0), _TICK_SECONDS)
                if batches.draining and (
                    not batches.supervisor.processes or now > self._give_up or self._stops > 1
                ):
                    return

    def _tick(self, now: float, late: float) -> None:
        if late > _AWAY_SECONDS:
            self.batches.excuse(late, now)
            self._give_up += late
        self.listener.allowed.reload()
        self.listener.admit()
        self.batches.tick(now)
        self.batches.peers.tick(now)
        self.batches.supervisor.counters.crowded = len(self.batches.live) > self._spinners
        self.handlers.status.tick(now)

    def _drain(self, now: float) -> None:
        grace = self._settings.shutdown_seconds
        logger.info("shutting down; %d batches have %g s to finish", len(self.batches.live), grace)
        self._give_up = now + grace + _KILL_SECONDS
        self.batches.drain(now)

    def _serve_requests(self) -> bool:
        for _ in range(_REQUESTS_PER_TURN):
            try:
                if (incoming := self.listener.receive()) is None:
                    return False
                self.handlers.handle(incoming)
            except Exception as error:
                self._survive(error)
        return True

    def _survive(self, error: Exception) -> None:
        """Log an error that nothing else has handled, at most once a second."""
        if (now := time.monotonic()) < self._quiet_until:
            return
        self._quiet_until = now + 1
        if isinstance(error, SYSTEM_ERRORS):
            logger.error("dropped some work, and went on: %s", explain(error))
        else:
            logger.error("dropped some work after an internal error; please report this", exc_info=error)
