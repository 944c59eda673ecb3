"""The process that forks runners, reads what they print, and buries them.

It has NumPy and Gymnasium imported, no threads and no ZeroMQ sockets, so a runner starts in milliseconds and
inherits nothing. However the worker ends, this process kills every runner and what they started.
Away from Linux, each runner is a new interpreter instead: see `processes.MAY_FORK`.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import shutil
import signal
import socket
import sys
import time
import traceback
from typing import Any, NoReturn

import numpy as np

from zmqvec.protocol.limits import MIB, Limits
from zmqvec.runner import processes
from zmqvec.runner.counters import Counters
from zmqvec.runner.main import Runner
from zmqvec.runner.output import Forwarder
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import UnixConnection

_LAST_REAP_SECONDS = 2.0


class _Forkserver:
    def __init__(self, sock: socket.socket) -> None:
        self._link = UnixConnection(sock, MIB, takes_fds=True)
        self._keys: dict[int, int] = {}  # The worker's key for each runner, by pid.
        self._folder: str | None = None
        self._wakeup, self._poller = os.pipe(), Poller()
        self._output = Forwarder(self._poller, self._link)

    def run(self) -> None:
        processes.adopt_orphans()
        processes.raise_descriptor_limit()
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        # A service manager may send SIGTERM to every process; the worker alone decides what follows.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        gc.freeze()  # Or each runner's first collection would copy all the pages that it shares with us.
        self._poller.add(self._wakeup[0], self._on_signal)
        self._link.watch(self._poller, self._on_orders)  # A frozen worker must block nothing here.
        try:
            while True:
                for callback in self._poller.wait(None):
                    callback()
                self._output.forward()
        except EOFError:
            pass
        finally:
            self._end_all()

    def _on_signal(self) -> None:
        os.read(self._wakeup[0], 4096)
        for key, code in self._reap():
            self._report_exit(key, code)

    def _report_exit(self, key: int, code: int) -> None:
        self._output.finish(key)
        self._link.control({"op": "exited", "key": key, "code": code})

    def _on_orders(self) -> None:
        for _, order in self._link.receive():
            self._obey(order)

    def _obey(self, order: dict[str, Any]) -> None:
        if order["op"] == "folder":
            self._folder = order["path"]
        elif order["op"] == "import_onnx":  # That takes a third of a second, which each runner is spared.
            with contextlib.suppress(Exception):  # The first rollout will try again, and report it.
                importlib.import_module("onnx")
            gc.freeze()
        elif order["op"] == "kill":
            for pid, key in self._keys.items():
                if key == order["key"]:
                    processes.kill_group(pid)
        elif len(self._link.fds) < 2:  # The system drops those for which we have no room.
            while self._link.fds:
                os.close(self._link.fds.pop())
            self._report_exit(order["key"], 1)
        else:
            self._spawn(order, [self._link.fds.popleft() for _ in range(2)])

    def _spawn(self, order: dict[str, Any], fds: list[int]) -> None:
        """Start a runner with `fds`, which are its link and the table of counters."""
        try:
            for stream in (1, 2):
                fds.insert(stream, self._output.add_pipe(order["key"], stream))
            pid = os.fork() if processes.MAY_FORK else _start_interpreter(order, fds)
            if pid == 0:
                with contextlib.suppress(OSError):  # No error may lead a fork back into our loop.
                    self._poller.close()
                self._become_runner(order, *fds, *self._wakeup, *self._output.fds)
        except OSError as error:
            if len(fds) > 2:  # It has a pipe.
                os.write(fds[-2], f"cannot start a process: {error}\n".encode())
            self._report_exit(order["key"], 1)
        else:
            self._keys[pid] = order["key"]
            self._link.control({"op": "started", "key": order["key"], "pid": pid})
        finally:
            for fd in fds:
                os.close(fd)

    @staticmethod
    def _become_runner(
        order: dict[str, Any], link: int, out: int, err: int, table: int, *unused: int
    ) -> NoReturn:
        code = 1
        try:
            os.setpgid(0, 0)
            processes.die_with_parent()
            processes.mark_descendants()
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            os.dup2(out, 1)
            os.dup2(err, 2)
            counters = Counters(table)
            for fd in (out, err, table, *unused):
                os.close(fd)
            if sys.version_info >= (3, 14):
                faulthandler.enable(2, c_stack=False)  # Its many lines would push out the env's last words.
            else:
                faulthandler.enable(2)
            os.environ.update(order["environ"])
            np.random.seed()  # Every fork would otherwise draw the same numbers.
            if hasattr(os, "SCHED_BATCH"):
                # A woken runner then waits its turn, so its caller can first wake the other runners.
                with contextlib.suppress(OSError):
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            limits = Limits(max_message_bytes=order["max_message_bytes"])
            worker = UnixConnection(socket.socket(fileno=link), limits.max_message_bytes, takes_fds=True)
            Runner(worker, limits, counters, order["slot"]).run()
            code = 0
        except SystemExit as stop:
            print(f"the env called sys.exit({stop.code!r})", file=sys.stderr)
            code = stop.code if isinstance(stop.code, int) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            processes.finish(code)

    def _reap(self) -> list[tuple[int, int]]:
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = found
                if pid in self._keys:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(pid, signal.SIGKILL)
                    ended.append((self._keys.pop(pid), os.waitstatus_to_exitcode(status)))
        deadline = time.monotonic() + _LAST_REAP_SECONDS
        while (strays := self._strays()) and time.monotonic() < deadline:
            for pid in strays:
                processes.kill_group(pid)
                os.waitpid(pid, os.WNOHANG)
            time.sleep(0.001)
        return ended

    def _strays(self) -> list[int]:
        """Return the orphans that we adopted and whose runner is dead."""
        orphans = set(processes.children()) - set(self._keys)
        return [pid for pid in orphans if processes.marked_by(pid).isdisjoint(self._keys)]

    def _end_all(self) -> None:
        deadline = time.monotonic() + _LAST_REAP_SECONDS
        for pid in self._keys:
            processes.kill_group(pid)
        while self._keys and time.monotonic() < deadline:
            self._reap()
            time.sleep(0.001)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def _start_interpreter(order: dict[str, Any], fds: list[int]) -> int:
    """Start a runner without a fork of this process, and return its pid."""
    code = (
        "import json, os, sys; sys.path[:], order, fds = json.loads(os.environ.pop('ZMQVEC_RUNNER')); "
        f"from {__name__} import _Forkserver; "
        "os.set_inheritable(fds[0], False); _Forkserver._become_runner(order, *fds)"
    )
    for fd in fds:
        os.set_inheritable(fd, True)
    return os.posix_spawn(
        sys.executable,
        [sys.executable, "-u", "-c", code],
        dict(os.environ, ZMQVEC_RUNNER=json.dumps([sys.path, order, fds])),
        file_actions=[(os.POSIX_SPAWN_DUP2, fds[2], 2)],  # So that a failed start is explained.
    )


def main(sock: socket.socket) -> NoReturn:
    try:
        sock.set_inheritable(False)
        _Forkserver(sock).run()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
