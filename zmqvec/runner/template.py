"""`inherit=True`: a fork of the caller that only waits, so that every runner can start from one moment.

The private worker is a fork of it, and so are the worker's replacements. It ends when its link closes.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import multiprocessing.process
import multiprocessing.util
import os
import select
import signal
import socket
import stat
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from zmqvec.errors import WorkerLostError
from zmqvec.isolation.generators import SeedsGiven
from zmqvec.protocol.limits import MIB
from zmqvec.runner import processes
from zmqvec.transport.sockets import dealer_addresses
from zmqvec.transport.unix_connection import UnixConnection

Main = Callable[[socket.socket], object]

_RECEIPT_SECONDS = 5
_random_state: Any = None  # Of `numpy.random` if the caller has seeded it, in the template and its forks.
_callers: list[object] = []  # What a fork gave up. Freeing it would run the caller's destructors here too.


class Template:
    """The caller's handle on it. `main` is what each of its forks runs, with a socket to the caller.

    Args:
        prepare: Runs once in the template, before any fork of it.
    """

    def __init__(self, main: Main, prepare: Callable[[], None]) -> None:
        processes.flush_streams()  # Or every fork would print the rest again.
        ours, theirs = socket.socketpair()
        self._link = UnixConnection(ours, MIB)  # It closes itself in the child.
        with theirs:
            self._pid = _fork_without_garbage()
            if self._pid == 0:
                _run_and_exit(lambda sock: _serve(sock, main, prepare), theirs)

    def fork(self) -> socket.socket:
        """Start a process that runs `main`, and return the socket to it."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._link.control({}, [theirs.fileno()])
                # On macOS, a socket arrives dead if its sender closes it before it has been received.
                poll = select.poll()
                poll.register(self._link.socket, select.POLLIN)
                if poll.poll(_RECEIPT_SECONDS * 1000):
                    self._link.receive()
            except EOFError:
                ours.close()
                raise WorkerLostError(
                    "the copy of this process that inherit=True made was killed; make a new vector env"
                ) from None
        return ours

    def wait(self, timeout: float) -> None:
        """Let it end after its forks, as `Popen.wait` does. It starts no more."""
        self._link.close()
        deadline = time.monotonic() + timeout
        with contextlib.suppress(ChildProcessError):  # The program may reap its children itself.
            while not os.waitpid(self._pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired("template", timeout)
                time.sleep(0.001)

    def kill(self) -> None:
        processes.kill_group(self._pid)


def _fork_without_garbage() -> int:
    """Fork, so that the child never collects an object of the caller's."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        if (pid := os.fork()) == 0:
            gc.freeze()
        return pid
    finally:
        if collecting:
            gc.enable()


def _run_and_exit(main: Main, sock: socket.socket) -> NoReturn:
    """A fork must never return into the caller's program."""
    try:
        main(sock)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(sock: socket.socket, main: Main, prepare: Callable[[], None]) -> None:
    _leave_caller()
    prepare()
    processes.MAY_FORK = True  # On any system, since the caller asked for forks and only they have its state.
    link = UnixConnection(sock, MIB, takes_fds=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps our forks.
    with contextlib.suppress(EOFError):
        while True:
            for _ in link.receive():
                with socket.socket(fileno=link.fds.popleft()) as theirs, contextlib.suppress(OSError):
                    link.control({})  # The receipt.
                    if os.fork() == 0:
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        _run_and_exit(main, theirs)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # For all of them. Each ends when its own link to the caller closes.


def _leave_caller() -> None:
    """Give up what is the caller's to do: its signals, its input and its work at exit."""
    global _random_state
    os.setsid()
    processes.skip_earlier_exit_hooks()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        _callers.append(signal.signal(number, signal.SIG_DFL))
    _random_state = None if "numpy" in SeedsGiven.unseeded() else np.random.get_state(legacy=False)
    with open(os.devnull, "rb") as nothing:
        # Replaced and not closed, since the objects that own these numbers live on.
        for fd in (0, *_of_other_vector_envs()):
            os.dup2(nothing.fileno(), fd, inheritable=fd == 0)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _of_other_vector_envs() -> list[int]:
    """Return the descriptors of their mailboxes and ZeroMQ connections. Other links close themselves."""
    peers = {each.path or (each.host, each.port) for each in dealer_addresses()}
    found = []
    for fd in map(int, os.listdir("/dev/fd") if peers else ()):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                peer = _peer(fd)
                if (peer[:2] if isinstance(peer, tuple) else peer) in peers:
                    found.append(fd)
            elif os.readlink(f"/dev/fd/{fd}").startswith("/memfd:zmqvec"):
                found.append(fd)
    return found


def _peer(fd: int) -> Any:
    """Return a socket's peer. A default timeout would change its blocking mode, which the caller shares."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        with socket.socket(fileno=os.dup(fd)) as sock:
            return sock.getpeername()
    finally:
        socket.setdefaulttimeout(timeout)


def enter_runner() -> None:
    """Make a runner what a child of `multiprocessing` is, whose queues, locks and proxies then work."""
    util: Any = multiprocessing.util
    if _random_state:
        np.random.seed(0)  # So that `SeedsGiven` takes it for seeded.
        np.random.set_state(_random_state)
    for registry in (multiprocessing.process._children, util._finalizer_registry):  # type: ignore[attr-defined]
        _callers.append(registry.copy())
        registry.clear()
    util._run_after_forkers()
    atexit.register(util._exit_function)
