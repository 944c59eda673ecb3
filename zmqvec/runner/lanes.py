"""Requests in a batch with threads. Each thread runs its envs' shares in order, and waits for no other."""

from __future__ import annotations

import contextlib
import math
import socket
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from functools import partial

from zmqvec.envs.parts import PartMaker, Share
from zmqvec.envs.single import EnvBatch
from zmqvec.errors import ProtocolError
from zmqvec.shm.mailboxes import MOST_PATIENCE, Mailbox, Order
from zmqvec.transport.poller import Callback, Poller

# For all of a batch's envs these run as one, since they are checked, or change the process, as a whole.
_UNDIVIDED = ("load", "restore")


@dataclass(eq=False)
class _Running:
    order: Order
    shares: dict[futures.Future[None], Share]  # Those that are yet to be sent.
    since: float
    seconds: float = 0.0  # The longest that a finished share has taken.
    deferred: bool = False  # Its cell is free, and each share goes as it finishes.


class Lanes:
    """It lives in the runner's own thread, which alone reads requests and sends parts.

    Args:
        on_progress: Called before anything is sent.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        parts: PartMaker,
        batch: EnvBatch,
        poller: Poller,
        on_progress: Callable[[], None],
    ) -> None:
        self._mailbox, self._parts, self._batch = mailbox, parts, batch
        self._poller, self._on_progress = poller, on_progress
        self.busy: list[_Running] = []
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        poller.add(self._woken.fileno(), self._on_wake)

    def start(self, order: Order) -> None:
        for running in self.busy:
            self._defer(running)
        try:
            share = self._parts.read(order.message, order.block)
        except ProtocolError as error:
            self._mailbox.answer(order, self._parts.refusal(error))
            return
        header, is_whole = share.header, len(share.envs) == self._batch.size
        # A policy acts for all its envs at once, and each of its steps is divided among the threads.
        if header.op == "replay" or header.has_policy or (header.op in _UNDIVIDED and is_whole):
            self.finish()
            self._parts.run(share, reuse=True)
            self._on_progress()
            self._mailbox.answer(order, self._parts.encode(share))
            return
        threads, positions = self._batch.threads, dict[int, list[int]]()
        for position, env in enumerate(share.envs):
            positions.setdefault(env % threads.count, []).append(position)
        self.busy.append(running := _Running(order, {}, time.monotonic()))
        for thread, own in positions.items():
            part = share.only(own)
            running.shares[future := threads.submit(thread, partial(self._parts.run, part))] = part
            future.add_done_callback(self._wake)

    def _wake(self, _: object) -> None:
        with contextlib.suppress(OSError):  # It is awake already, or closed.
            self._waker.send(b".")

    def _on_wake(self) -> None:
        if self._woken.fileno() >= 0:
            self._woken.recv(4096)
            self._deliver()

    def busy_since(self) -> float:
        return self.busy[0].since

    def wait(self) -> list[Callback]:
        """Return what is ready in the runner's poller, and meanwhile keep to the requests' patience."""
        last = self.busy[-1]  # All others are deferred.
        left = last.since + min(last.order.patience, MOST_PATIENCE) - time.monotonic()
        if not last.deferred and not left > 0 and len(last.shares) > 1:
            self._defer(last)
            self._deliver()
            return []
        return self._poller.wait(left if left > 0 and not last.deferred else None)

    def _defer(self, running: _Running) -> None:
        if not running.deferred:
            running.deferred = True
            with contextlib.suppress(EOFError):  # Reading from the owner reports that.
                self._mailbox.defer(running.order)
            self._wake(None)

    def _deliver(self) -> None:
        """Send what has finished. A thread's shares finish in order, so they are looked at from the last."""
        finished = [[f for f in running.shares if f.done()] for running in reversed(self.busy)]
        self._on_progress()
        for running, done in zip(self.busy[:], reversed(finished), strict=True):
            if running.deferred or len(done) == len(running.shares):
                with contextlib.suppress(EOFError):  # Reading from the owner reports that.
                    self._send(running, done)

    def _send(self, running: _Running, done: list[futures.Future[None]]) -> None:
        shares = [running.shares.pop(future) for future in done]
        if not running.shares:
            self.busy.remove(running)
        for future in done:
            future.result()  # Such as an env's SystemExit, which ends the runner.
        if not running.deferred and (whole := self._parts.merge(shares)):
            self._mailbox.answer(running.order, self._parts.encode(whole))
            return
        self._defer(running)
        for share in shares:
            last, running.seconds = (
                not running.shares and share is shares[-1],
                max(running.seconds, share.seconds),
            )
            share.seconds = running.seconds if last else math.nan
            self._mailbox.send(running.order, self._parts.encode(share), last=last)

    def finish(self) -> None:
        """Return once all threads are at rest. The owner's deadline bounds this, since it ends the runner."""
        while self.busy:
            self._defer(self.busy[-1])
            futures.wait([f for running in self.busy for f in running.shares], None, futures.FIRST_COMPLETED)
            self._deliver()

    def close(self) -> None:
        self.finish()
        self._poller.remove(self._woken.fileno())
        self._waker.close()
        self._woken.close()
