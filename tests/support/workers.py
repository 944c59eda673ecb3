"""Real workers for tests: `zmqvec serve` in a process of its own, on a port that the OS chooses."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SNAPSHOT_KEY = ROOT / "tests/support/snapshot.key"
# The flags of a worker that lets its clients set any argument or attribute, and take snapshots.
TRUSTING = ("--allow-kwarg=all", "--allow-attr=all", "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY)
_ANY_PORT = "tcp://127.0.0.1:0"


def wait_until(condition, what="the condition", timeout=30.0):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


class Worker:
    """A context manager. `address` is where it listens, and `log` is what it has written so far.

    By default its port stays ours until `stop`. So after a kill it can start there again, and meanwhile its
    clients reach no other test's worker.
    """

    def __init__(self, *arguments, bind=_ANY_PORT, env=None, module="zmqvec", **popen):
        self._arguments = ["-m", module, "serve", *map(str, arguments)]
        self._popen = {"cwd": ROOT, "env": {**os.environ, **(env or {})}, **popen}
        self._free_port = lambda: None
        self.address = self._reserve_port() if bind == _ANY_PORT else bind
        self.start()

    def _reserve_port(self):
        reservation = socket.socket()  # It never listens, so the worker can bind beside it.
        self._free_port = weakref.finalize(self, reservation.close)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{reservation.getsockname()[1]}"

    def start(self):
        """Start it; after the first time, on the address that it had."""
        bind = ["--bind", self.address] if self.address else []
        command = [sys.executable, *self._arguments, *bind]
        self.process = process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            **self._popen,
        )
        self._lines = lines = []

        def read():
            with process.stdout:
                for line in process.stdout:
                    lines.append(line)  # noqa: PERF402, RUF100

        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()
        try:
            wait_until(
                lambda: "listening on" in self.log or not self._reader.is_alive(), "the worker to listen", 60
            )
            found = re.search(r'listening on ([^\s"]+)', self.log)
            assert found, f"the worker ended with status {process.wait()}:\n{self.log}"
        except BaseException:
            self.kill()
            raise
        self.address = found[1]

    @property
    def log(self):
        return "".join(self._lines)

    def forget_log(self):
        self._lines.clear()

    @property
    def pid(self):
        return self.process.pid

    def kill(self):
        self.process.kill()
        self.process.wait(30)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.kill()
            self._free_port()
        self._reader.join(10)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
