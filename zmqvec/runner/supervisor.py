"""The worker's side of its runners: starting them through the forkserver, and hearing of their end."""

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

from zmqvec.protocol.limits import MIB, Limits
from zmqvec.runner import processes
from zmqvec.runner.counters import TABLE_BYTES, Counters, Counts
from zmqvec.runner.output import Echo, Output
from zmqvec.shm.files import shared_file
from zmqvec.transport.poller import Poller
from zmqvec.transport.shortage import explain
from zmqvec.transport.unix_connection import UnixConnection

_EXIT_SECONDS = 1.0  # For a runner that closed its link to end by itself.
_FORKSERVER_EXIT_SECONDS = 5.0
_MOST_TICK_SECONDS = 0.5  # After a longer one, the runners may have been frozen with the worker.

logger = logging.getLogger("zmqvec.worker")


@dataclass(eq=False)
class Process:
    key: int
    slot: int
    size: int
    link: UnixConnection
    output: Output
    far_end: socket.socket  # Open until the forkserver has it: macOS may flush a socket that no one holds.
    pid: int | None = None
    kill_at: float = math.inf
    leaving: bool = False  # It was told to exit, or killed.
    fault: str | None = None  # Why the worker killed it, if that was for trouble of the worker's own.
    in_policy: tuple[float, float] = (0.0, 0.0)  # When its policy began its work, and how long that was seen.


class Supervisor:
    """Starts, hears and ends one worker's runners.

    Args:
        on_message: Gets a runner, and the tag and content of each message from it.
        on_exit: Gets a runner that has ended, how it did, and its last lines.
        forkserver: The socket of a forkserver that is running already.
        policy_seconds: On a shared worker that runs policies, how long one may work at a time.
    """

    def __init__(
        self,
        poller: Poller,
        limits: Limits,
        on_message: Callable[[Process, int, Any], None],
        on_exit: Callable[[Process, str, str], None],
        echo: Echo | None = None,
        forkserver: socket.socket | None = None,
        policy_seconds: float = math.inf,
    ) -> None:
        self.processes: dict[int, Process] = {}
        self.records: int | None = None  # The socket that runners send their log records to, if any.
        self.on_forkserver_end: Callable[[], None] = lambda: None
        self._policy_seconds, self._ticked = policy_seconds, 0.0
        self._poller, self._limits, self._echo = poller, limits, echo
        self._on_message, self._on_exit = on_message, on_exit
        self._table = shared_file(TABLE_BYTES)
        self.counters = Counters(self._table)
        self._keys = itertools.count()
        self._forkserver_process: subprocess.Popen | None = None
        self._forkserver: UnixConnection | None = None
        self._connect_forkserver(forkserver)

    def _connect_forkserver(self, sock: socket.socket | None = None) -> UnixConnection:
        if sock is None:
            self._forkserver_process, sock = processes.start_python("zmqvec.runner.forkserver")
        self._forkserver = link = UnixConnection(sock, MIB)
        link.watch(self._poller, partial(self._read_forkserver, link))
        if self._policy_seconds < math.inf:
            self.tell_forkserver({"op": "import_onnx"})
        return link

    def tell_forkserver(self, order: dict[str, Any], fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(EOFError):  # Reading from it reports that.
            (self._forkserver or self._connect_forkserver()).control(order, fds)

    def start(self, environ: Callable[[int], dict[str, str]], size: int) -> Process:
        """Start a runner in the lowest free slot, with `environ(slot)`. Raises OSError if it cannot."""
        taken = {process.slot for process in self.processes.values()}
        key, slot = next(self._keys), next(n for n in itertools.count() if n not in taken)
        self.counters.writer(slot)(*Counts())
        self.counters.busy_since(slot)[0] = self.counters.in_policy(slot)[0] = 0.0
        order = {"op": "spawn", "key": key, "slot": slot, "environ": environ(slot)}
        order["max_message_bytes"] = self._limits.max_message_bytes
        with contextlib.ExitStack() as ours:
            near, far = map(ours.enter_context, socket.socketpair())
            self.tell_forkserver(order, [far.fileno(), self._table])
            ours.pop_all()
        link = UnixConnection(near, self._limits.max_message_bytes)
        process = self.processes[key] = Process(key, slot, size, link, Output(slot, self._echo), far)
        link.watch(self._poller, partial(self._read, process))
        if self.records is not None:
            self.tell(process, {"op": "records"}, [self.records])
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

    def give_up(self, process: Process, error: Exception) -> None:
        """Kill a runner one of whose messages could not be handled, so that only its batch fails."""
        if not isinstance(error, MemoryError | OSError):
            logger.error("an internal error; please report this", exc_info=error)
        process.fault = f"was stopped, because in its worker {explain(error)}"
        process.link.close()
        self.stop(process, 0)

    def tick(self, now: float) -> None:
        passed, self._ticked = min(max(now - self._ticked, 0), _MOST_TICK_SECONDS), now
        for process in self.processes.values():
            if since := self.counters.in_policy(process.slot)[0]:
                self._time_policy(process, since, passed)
            if now >= process.kill_at:
                process.kill_at, process.leaving = math.inf, True
                self.tell_forkserver({"op": "kill", "key": process.key})

    def _time_policy(self, process: Process, since: float, passed: float) -> None:
        """Only a kill stops onnxruntime inside one op."""
        seconds = process.in_policy[1] + passed if since == process.in_policy[0] else 0.0
        process.in_policy = since, seconds
        if seconds > self._policy_seconds and not process.leaving:
            limit = f"`--max-policy-seconds` of {self._policy_seconds:g}"
            process.fault, process.kill_at = (
                f"was stopped, because its policy passed the worker's {limit}",
                0.0,
            )

    def _read(self, process: Process) -> None:
        if process.link.closed:
            return
        try:
            for tag, message in process.link.receive():
                self._on_message(process, tag, message)
        except EOFError:
            process.link.close()
            if not process.leaving:
                process.kill_at = time.monotonic() + _EXIT_SECONDS
        except Exception as error:
            self.give_up(process, error)

    def _read_forkserver(self, link: UnixConnection) -> None:
        try:
            reports = [] if link.closed else link.receive()
        except EOFError:
            logger.error("the process that starts runners ended, and its runners with it")
            self._close_forkserver()
            self.on_forkserver_end()
            for process in list(self.processes.values()):
                if process.pid:
                    processes.kill_group(process.pid)
                self._report_exit(process, "lost its parent process")
            return
        for _, report in reports:
            process = self.processes[report["key"]]
            if report["op"] == "output":
                process.output.add(report["stream"], report["data"], report["dropped"])
            elif report["op"] == "started":
                process.pid = report["pid"]
                process.far_end.close()
            else:
                self._report_exit(process, processes.describe_exit(report["code"]))

    def _report_exit(self, process: Process, how: str) -> None:
        for _ in range(256):  # Its last reply may still be in the socket.
            self._read(process)
        process.link.close()
        process.far_end.close()
        del self.processes[process.key]
        self._on_exit(process, process.fault or how, process.output.finish())

    def _close_forkserver(self) -> None:
        if self._forkserver:
            self._forkserver.close()
            self._forkserver = None
        if self._forkserver_process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._forkserver_process.wait(_FORKSERVER_EXIT_SECONDS)

    def close(self) -> None:
        """Kill whatever still runs."""
        self._close_forkserver()
        for process in self.processes.values():
            process.link.close()
            process.far_end.close()
            process.output.finish()
        os.close(self._table)
