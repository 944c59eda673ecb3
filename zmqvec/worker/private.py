"""The private worker of `make_vec`: a child process that lives exactly as long as its parent wants it."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import tempfile
from functools import partial
from typing import NoReturn

import zmq

from zmqvec.protocol.limits import MIB
from zmqvec.runner import caller, forkserver, processes  # noqa: F401  Each runner unpickles from `caller`.
from zmqvec.runner.counters import MAX_RUNNERS
from zmqvec.transport.unix_connection import UnixConnection
from zmqvec.worker.listener import Listener
from zmqvec.worker.logs import Writer
from zmqvec.worker.server import Worker
from zmqvec.worker.settings import Served, Settings

ORPHAN_GRACE = 2.0  # For envs to begin to close when their trainer was killed.
_MAX_FOLDER_BYTES = 80  # A socket's path is short.


def main(sock: socket.socket) -> NoReturn:
    sock.set_inheritable(False)
    parent = UnixConnection(sock, MIB, takes_fds=True)
    # This interpreter is fresh, so a fork of it makes the forkserver without a second round of imports.
    if processes.MAY_FORK:
        near, far = socket.socketpair()
        if os.fork() == 0:
            near.close()
            os.setpgid(0, 0)
            forkserver.main(far)
        far.close()
    else:
        _process, near = processes.start_python(forkserver.__name__)
    logging.getLogger("zmqvec.worker").setLevel(logging.CRITICAL)  # The client reports what matters.
    with contextlib.suppress(EOFError), contextlib.closing(Writer()) as writer:
        _serve(parent, near, writer)
    near.close()
    os.wait()
    os._exit(0)


def _serve(parent: UnixConnection, near: socket.socket, writer: Writer) -> None:
    while not (orders := parent.receive()):
        pass
    with _new_folder() as folder:
        settings = Settings(
            [Served("private", "")],
            bind=f"ipc://{folder}/worker",
            max_envs=1 << 30,
            max_runners=MAX_RUNNERS,
            private=True,
            **orders[0][1],
        )
        with Worker(settings, echo=writer.write, forkserver=near) as worker, worker.stopping_on_signals():
            supervisor = worker.batches.supervisor
            supervisor.tell_forkserver({"op": "folder", "path": folder})
            supervisor.records = parent.fds.popleft() if parent.fds else None
            parent.control({"address": worker.listener.address})

            def stop() -> None:
                """End, as the parent has said or is gone. If it has said so, it waits for no env."""
                grace = ORPHAN_GRACE
                with contextlib.suppress(EOFError):
                    if not parent.closed and parent.receive():
                        grace = 0
                if not parent.closed:
                    parent.close()
                    worker.stop()
                    for process in supervisor.processes.values():
                        supervisor.stop(process, grace)

            parent.watch(worker.poller, stop)
            supervisor.on_forkserver_end = stop  # Only the parent can start runners as they were.
            worker.run(partial(_keep_folder, folder, worker.listener))


def _new_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that only this user can enter, with a path that a socket can have."""
    with contextlib.suppress(OSError):
        base = tempfile.gettempdir()
        if base.isprintable() and len(os.fsencode(base)) < _MAX_FOLDER_BYTES:
            return tempfile.TemporaryDirectory(prefix="zmqvec-", dir=base)
    return tempfile.TemporaryDirectory(prefix="zmqvec-", dir="/tmp")


def _keep_folder(folder: str, listener: Listener) -> None:
    """Put the socket back if a cleaner of temporary files has removed it."""
    if not os.path.lexists(f"{folder}/worker"):
        with contextlib.suppress(OSError, zmq.ZMQError):  # The next tick tries again.
            os.makedirs(folder, 0o700, exist_ok=True)
            found = os.lstat(folder)
            if found.st_uid == os.geteuid() and not found.st_mode & 0o077:
                listener.bind_again()
