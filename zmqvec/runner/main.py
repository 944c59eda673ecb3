"""The runner: the process that hosts one batch, for its worker or for an attached client.

Control messages from the worker: `serve` (expect an `open`), `memory` (the worker's slot pool), `attach` (a
client's socket and pool), `release` (forget the client, keep the envs) and `exit`. To the worker: `opened` or
`failed`, ahead of the reply to `open`; `detached` (the client's link closed); `released`.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import select
import socket
from typing import Any

import numpy as np

from zmqvec.envs.attributes import Access
from zmqvec.envs.batch import Batch
from zmqvec.envs.replies import Places
from zmqvec.envs.session import Session
from zmqvec.protocol.limits import Limits
from zmqvec.runner.counters import Counters
from zmqvec.runner.spin import Spinner
from zmqvec.table.buffers import pooled_leaves
from zmqvec.transport.unix_connection import CONTROL, NO_SLOT, UnixConnection

Window = list[tuple[np.ndarray, Places]]  # For each slot: all of it, and our rows of each leaf.


class Runner:
    def __init__(self, worker: UnixConnection, limits: Limits, counters: Counters, slot: int) -> None:
        self._worker, self._limits, self._counters = worker, limits, counters
        self._count = counters.writer(slot)
        self._client: UnixConnection | None = None
        self._session = Session(limits, Access())
        self._batch: Batch | None = None
        self._window: Window = []
        self._poll = select.poll()
        self._poll.register(worker.socket, select.POLLIN)
        self._running = True

    def run(self) -> None:
        spinner, worker_fd = Spinner(self._poll), self._worker.socket.fileno()
        try:
            while self._running:
                ready = spinner.wait(may_spin=not self._counters.crowded)
                # The client comes first, so that a request already sent is answered before an `exit`.
                if self._client and (len(ready) > 1 or ready[0][0] != worker_fd):
                    self._serve_client(self._client)
                    if len(ready) == 1:
                        continue
                for tag, message in self._worker.receive():
                    if tag == CONTROL:
                        self._obey(message)
                    else:
                        self._answer(self._worker, tag, message)
        except EOFError:
            pass  # The worker is gone.
        finally:
            self._detach()
            if self._batch:
                self._batch.close()

    def _serve_client(self, client: UnixConnection) -> None:
        try:
            for tag, message in client.receive():
                if tag == CONTROL:
                    raise EOFError
                self._answer(client, tag, message)
        except EOFError:
            self._detach()
            self._worker.control({"op": "detached"})

    def _answer(self, link: UnixConnection, tag: int, frames: list[Any]) -> None:
        session = self._session
        root, buffers = self._window[tag] if 0 <= tag < len(self._window) else (None, None)
        was_open = session.opened
        reply = session.handle(frames, buffers)
        self._count(session.steps, session.requests, session.seconds)
        if not was_open:
            self._batch = batch = session.batch
            if batch and session.opened:
                sizes = pooled_leaves([leaf.row_bytes for leaf in batch.observations.leaves], batch.size)
                self._worker.control({"op": "opened", "leaves": list(sizes.items())})
            else:
                self._worker.control({"op": "failed"})
        link.send(reply, NO_SLOT, root)

    def _obey(self, order: dict[str, Any]) -> None:
        match order["op"]:
            case "serve":
                access = Access(order["allow_attrs"], order["private"])
                self._session = Session(
                    self._limits,
                    access,
                    lambda: pickle.loads(order["recipe"]),
                    native=order["native"],
                    batch=self._batch,
                )
            case "memory":
                self._map(order["window"])
            case "attach":
                self._attach(order["window"])
            case "release":
                self._detach()
                spoilt = self._session.changed or self._session.last_failure is not None
                self._session = Session(self._limits, Access())  # The old one holds the client's memory.
                self._worker.control({"op": "released", "reusable": not spoilt})
            case "exit":
                self._running = False

    def _attach(self, window: Any) -> None:
        sock = socket.socket(fileno=self._worker.fds.popleft())
        self._client = client = UnixConnection(sock, self._limits.max_message_bytes)
        self._poll.register(sock, select.POLLIN)
        self._session.go_direct()
        self._window = []
        if window is not None:
            # Without a usable pool, observations simply go through the socket.
            with contextlib.suppress(LookupError, OSError, OverflowError, TypeError, ValueError):
                self._map(window)
        with contextlib.suppress(EOFError):  # The next read reports it.
            client.control({"op": "attached"})

    def _map(self, window: dict[str, Any]) -> None:
        fd = self._worker.fds.popleft()
        try:
            size = window["slot_bytes"]
            memory = np.frombuffer(mmap.mmap(fd, window["slots"] * size), np.uint8)
        finally:
            os.close(fd)
        assert self._batch is not None
        leaves, rows = self._batch.observations.leaves, self._batch.size
        self._window = [
            (root, {number: leaves[number].view(root, start, rows) for number, start in window["leaves"]})
            for root in memory.reshape(-1, size)[:1024]
        ]

    def _detach(self) -> None:
        self._window = []
        if self._client:
            self._poll.unregister(self._client.socket)
            self._client.close()
            self._client = None
