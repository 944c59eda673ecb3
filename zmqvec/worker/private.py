"""The private worker of `make_vec`: a child process that lives exactly as long as its parent wants it."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import tempfile
from typing import NoReturn

from zmqvec.protocol.limits import MIB
from zmqvec.runner import forkserver
from zmqvec.runner.counters import MAX_RUNNERS
from zmqvec.transport.unix_connection import UnixConnection
from zmqvec.worker.logs import Writer
from zmqvec.worker.server import Worker
from zmqvec.worker.settings import Served, Settings

ORPHAN_GRACE = 2.0  # For envs to close when their trainer was killed.
_MAX_FOLDER_CHARS = 80  # A socket's path is short.


def main(sock: socket.socket) -> NoReturn:
    sock.set_inheritable(False)
    parent = UnixConnection(sock, MIB)
    # This interpreter is fresh, so a fork of it makes the forkserver without a second round of imports.
    near, far = socket.socketpair()
    if os.fork() == 0:
        near.close()
        os.setpgid(0, 0)
        forkserver.main(far)
    far.close()
    logging.getLogger("zmqvec.worker").setLevel(logging.CRITICAL)  # The client reports what matters.
    with contextlib.suppress(EOFError), contextlib.closing(Writer()) as writer:
        _serve(parent, near, writer)
    near.close()
    os.wait()
    os._exit(0)


def _serve(parent: UnixConnection, near: socket.socket, writer: Writer) -> None:
    while not (orders := parent.receive()):
        pass
    base = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(
        prefix="zmqvec-", dir=base if len(base) < _MAX_FOLDER_CHARS else "/tmp"
    ) as folder:
        settings = Settings(
            [Served("private", "")],
            bind=f"ipc://{folder}/worker",
            max_envs=1 << 30,
            max_runners=MAX_RUNNERS,
            max_message_mb=orders[0][1]["max_message_mb"],
            private=True,
        )
        with Worker(settings, echo=writer.write, forkserver=near) as worker, worker.stopping_on_signals():
            worker.batches.supervisor.tell_forkserver({"op": "folder", "path": folder})
            parent.control({"address": worker.listener.address})

            def on_parent_gone() -> None:
                parent.close()
                worker.stop()
                for process in worker.batches.supervisor.processes.values():
                    worker.batches.supervisor.stop(process, ORPHAN_GRACE)

            parent.watch(worker.poller, on_parent_gone)
            worker.run()
