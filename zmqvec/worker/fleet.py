"""The worker's side of its runner processes: starting them through the nursery, and hearing of their end."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from zmqvec.transport.local import LocalLink
from zmqvec.transport.memory import shared_file
from zmqvec.transport.poller import Poller
from zmqvec.wire.limits import MIB, Limits
from zmqvec.worker import processes
from zmqvec.worker.counters import TABLE_BYTES, Counters
from zmqvec.worker.output import Echo, Output
from zmqvec.worker.settings import Served

_EXIT_SECONDS = 1.0  # For a runner that closed its link to end by itself.
_NURSERY_EXIT_SECONDS = 5.0

logger = logging.getLogger("zmqvec.worker")


@dataclass(eq=False)
class Process:
    key: int
    slot: int
    size: int
    link: LocalLink
    output: Output
    pid: int | None = None
    kill_at: float = math.inf
    leaving: bool = False  # It was told to exit, or killed.


class Fleet:
    """Args:
    on_message: Gets a runner, and the tag and content of each message from it.
    on_exit: Gets a runner that has ended, how it did, and its last lines.
    nursery: The socket of a nursery that is running already.
    """

    def __init__(
        self,
        poller: Poller,
        limits: Limits,
        on_message: Callable[[Process, int, Any], None],
        on_exit: Callable[[Process, str, str], None],
        *,
        echo: Echo | None = None,
        nursery: socket.socket | None = None,
    ) -> None:
        self.processes: dict[int, Process] = {}
        self._poller, self._limits, self._echo = poller, limits, echo
        self._on_message, self._on_exit = on_message, on_exit
        self._table = shared_file(TABLE_BYTES)
        self.counters = Counters(self._table)
        self._keys = itertools.count()
        self._nursery_process: subprocess.Popen | None = None
        self._nursery: LocalLink | None = None
        self._connect_nursery(nursery)

    def _connect_nursery(self, sock: socket.socket | None = None) -> LocalLink:
        if sock is None:
            self._nursery_process, sock = processes.start_python("zmqvec.worker.nursery")
        self._nursery = link = LocalLink(sock, MIB)
        link.watch(self._poller, partial(self._read_nursery, link))
        return link

    def tell_nursery(self, order: dict[str, Any], fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(EOFError):  # Reading from it reports that.
            (self._nursery or self._connect_nursery()).control(order, fds)

    def start(self, served: Served, size: int) -> Process:
        """Start a runner in the lowest free slot. Raises OSError if descriptors have run out."""
        taken = {process.slot for process in self.processes.values()}
        key, slot = next(self._keys), next(n for n in itertools.count() if n not in taken)
        self.counters.writer(slot)(0, 0, 0)
        order = {"op": "spawn", "key": key, "slot": slot, "environ": served.slot_environ(slot)}
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            near, far = socket.socketpair()
            ours.enter_context(near)
            fds, pipes = [theirs.enter_context(far).fileno()], {}
            for stream in (1, 2):
                pipes[stream], write_end = os.pipe()
                ours.callback(os.close, pipes[stream])
                theirs.callback(os.close, write_end)
                fds.append(write_end)
            self.tell_nursery(
                order | {"max_message_bytes": self._limits.max_message_bytes}, [*fds, self._table]
            )
            ours.pop_all()
        link = LocalLink(near, self._limits.max_message_bytes)
        process = self.processes[key] = Process(
            key, slot, size, link, Output(self._poller, pipes, slot, self._echo)
        )
        link.watch(self._poller, partial(self._read, process))
        return process

    def tell(self, process: Process, order: dict[str, Any], fds: Sequence[int] = ()) -> None:
        if not process.link.closed:
            with contextlib.suppress(EOFError):  # Reading from it reports that.
                process.link.control(order, fds)

    def stop(self, process: Process, grace: float) -> None:
        """Have a runner close its envs and exit, and kill it if that takes over `grace` seconds."""
        if not process.leaving and grace:
            self.tell(process, {"op": "exit"})
        process.leaving = True
        process.kill_at = min(process.kill_at, time.monotonic() + grace)
        if not grace:
            self.tick(process.kill_at)

    def tick(self, now: float) -> None:
        for process in self.processes.values():
            if now >= process.kill_at:
                process.kill_at, process.leaving = math.inf, True
                self.tell_nursery({"op": "kill", "key": process.key})

    def _read(self, process: Process) -> None:
        if process.link.closed:
            return
        try:
            messages = process.link.receive()
        except EOFError:
            process.link.close()
            if not process.leaving:
                process.kill_at = time.monotonic() + _EXIT_SECONDS
            return
        for tag, message in messages:
            self._on_message(process, tag, message)

    def _read_nursery(self, link: LocalLink) -> None:
        try:
            reports = [] if link.closed else link.receive()
        except EOFError:
            logger.error("the process that starts runners ended, and its runners with it")
            self._close_nursery()
            for process in list(self.processes.values()):
                if process.pid:
                    processes.kill_group(process.pid)
                self._bury(process, "lost its parent process")
            return
        for _, report in reports:
            process = self.processes[report["key"]]
            if report["op"] == "started":
                process.pid = report["pid"]
            else:
                self._bury(process, processes.describe_exit(report["code"]))

    def _bury(self, process: Process, how: str) -> None:
        for _ in range(256):  # Its last reply may still be in the socket.
            self._read(process)
        process.link.close()
        del self.processes[process.key]
        self._on_exit(process, how, process.output.finish())

    def _close_nursery(self) -> None:
        if self._nursery:
            self._nursery.close()
            self._nursery = None
        if self._nursery_process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._nursery_process.wait(_NURSERY_EXIT_SECONDS)

    def close(self) -> None:
        """Kill whatever still runs."""
        self._close_nursery()
        for process in self.processes.values():
            process.link.close()
            process.output.finish()
        os.close(self._table)
