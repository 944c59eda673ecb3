"""A TCP proxy on loopback that makes a link slow, narrow, silent or broken.

    with Proxy(worker.address) as proxy, zmqvec.connect(proxy.address, direct=False) as envs:
        proxy.silence(requests=False)  # The next request is run, and its reply is lost.

`Proxy` runs in threads of the caller. `proxy_process` runs one outside it, so that a benchmark's client does
not share its GIL with the link.
"""

import contextlib
import queue
import select
import socket
import subprocess
import sys
import threading
import time

HOST = "127.0.0.1"
CHUNK_BYTES = 1 << 16
QUEUED_CHUNKS = 64


class Wire:
    """One direction of the link. All connections share its bandwidth."""

    def __init__(self, delay, bits_per_second):
        self.delay = delay
        self.bits_per_second = bits_per_second
        self.carried = 0  # Bytes passed on.
        self.dropped = 0  # Bytes lost to `Proxy.silence`.
        self._free_at = 0.0
        self._lock = threading.Lock()

    def book(self, size):
        """Take the wire for `size` bytes, and return when they reach the other end."""
        with self._lock:
            self.carried += size
            self._free_at = max(self._free_at, time.monotonic())
            if self.bits_per_second:
                self._free_at += 8 * size / self.bits_per_second
            return self._free_at + self.delay

    def drop(self, size):
        with self._lock:
            self.dropped += size


class Connection:
    """A client's socket joined to one of our own to the worker."""

    def __init__(self, client, worker, requests, replies):
        self.silent = set()
        self.ended = threading.Event()
        self._sockets = (client, worker)
        self._replies = replies
        self._threads = []
        for source, sink, wire in ((client, worker, requests), (worker, client, replies)):
            source.settimeout(None)
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            chunks = queue.Queue(QUEUED_CHUNKS)
            self._threads.append(
                threading.Thread(target=self._read, args=(source, wire, chunks), daemon=True)
            )
            self._threads.append(threading.Thread(target=self._write, args=(sink, chunks), daemon=True))
        for thread in self._threads:
            thread.start()

    def cut(self):
        self.ended.set()
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        for thread in self._threads:
            thread.join(5)
        for sock in self._sockets:
            sock.close()

    def _read(self, source, wire, chunks):
        with contextlib.suppress(OSError):
            while data := source.recv(CHUNK_BYTES):
                if wire in self.silent:
                    wire.drop(len(data))
                else:
                    chunks.put((wire.book(len(data)), data))
        # Silence hides a worker's end from the client too. A client's end always frees the connection.
        if wire is self._replies and wire in self.silent:
            self.ended.wait()
        chunks.put(None)

    def _write(self, sink, chunks):
        while chunk := chunks.get():
            due, data = chunk
            if not self.ended.wait(max(0.0, due - time.monotonic())):
                with contextlib.suppress(OSError):  # The reader of that socket ends the connection.
                    sink.sendall(data)
        self.cut()


class Proxy:
    """Forwards `address` to `target`, a loopback address such as "tcp://127.0.0.1:5555".

    `round_trip` seconds are added, half in each direction, and each direction is held to `bits_per_second`.
    `target` may be reassigned, for a worker that came back on another port. `requests` and `replies` count
    the bytes `carried` and `dropped`, and `accepted` the connections. A fault is in force when its method
    returns.
    """

    def __init__(self, target, round_trip=0.0, bits_per_second=None):
        self.target = target
        self.requests = Wire(round_trip / 2, bits_per_second)
        self.replies = Wire(round_trip / 2, bits_per_second)
        self.accepted = 0
        self._connections = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._refuse_until = 0.0
        self._reservation = _bind(0)  # Never listens: it keeps the port ours while we refuse.
        self.port = self._reservation.getsockname()[1]
        self.address = f"tcp://{HOST}:{self.port}"
        self._listener = self._listen()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def cut(self):
        """End every open connection, as both ends can see. New ones work."""
        with self._lock:
            for connection in self._connections:
                connection.cut()

    def silence(self, requests=True, replies=True):
        """Lose all further bytes of the open connections, in the chosen directions. New ones work."""
        wires = [wire for wire, chosen in ((self.requests, requests), (self.replies, replies)) if chosen]
        with self._lock:
            for connection in self._connections:
                connection.silent.update(wires)

    def refuse(self, seconds=float("inf")):
        """Refuse new connections for `seconds`, or until `accept`. Open ones go on."""
        with self._lock:
            self._refuse_until = time.monotonic() + seconds
            self._stop_listening()

    def accept(self):
        """Take new connections again."""
        with self._lock:
            self._listener = self._listener or self._listen()

    def close(self):
        self._closed.set()
        self.refuse()
        self._thread.join(5)
        self._reservation.close()
        for connection in self._connections:
            connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _listen(self):
        listener = _bind(self.port)
        listener.setblocking(False)
        listener.listen(128)
        return listener

    def _stop_listening(self):
        if self._listener:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone waits for `select` to let go.
            self._listener.close()
            self._listener = None

    def _run(self):
        while not self._closed.is_set():
            listener = self._listener
            with contextlib.suppress(OSError, ValueError):  # `refuse` closed it under us.
                select.select([listener] if listener else [], [], [], 0.2 if listener else 0.01)
            with self._lock:
                for connection in [each for each in self._connections if each.ended.is_set()]:
                    self._connections.remove(connection)
                    connection.close()
                if self._listener:
                    self._forward_one()
                elif time.monotonic() >= self._refuse_until:
                    self._listener = self._listen()

    def _forward_one(self):
        try:
            client, _ = self._listener.accept()
        except OSError:
            return
        host, _, port = self.target.removeprefix("tcp://").rpartition(":")
        try:
            worker = socket.create_connection((host, int(port)), timeout=5)
        except OSError:
            client.close()
            return
        self._connections.append(Connection(client, worker, self.requests, self.replies))
        self.accepted += 1


def _bind(port):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind((HOST, port))
    return sock


@contextlib.contextmanager
def proxy_process(target, round_trip=0.0, bits_per_second=None):
    """Run a `Proxy` in a process of its own, and yield its address."""
    command = [sys.executable, __file__, target, str(round_trip), str(bits_per_second or 0)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not select.select([process.stdout], [], [], 30)[0] or not (line := process.stdout.readline()):
                raise RuntimeError("the proxy process did not start")
            yield line.strip()
        finally:
            process.kill()


if __name__ == "__main__":
    with Proxy(sys.argv[1], float(sys.argv[2]), float(sys.argv[3])) as running:
        print(running.address, flush=True)
        sys.stdin.read()  # Ends with the parent, however that ends.
