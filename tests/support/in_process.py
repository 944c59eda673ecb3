"""A worker, its runners and a client in one thread. Tables and Unix sockets are real; ZeroMQ is left out."""

import contextlib
import itertools
import socket
from collections import deque
from types import SimpleNamespace
from unittest import mock

from zmqvec.client import batch_state
from zmqvec.client.links import per_batch, remote, router
from zmqvec.client.options import Remote
from zmqvec.pool.opening import assemble
from zmqvec.pool.placement import Share
from zmqvec.runner.counters import Counts
from zmqvec.runner.main import Runner
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import CONTROL, UnixConnection
from zmqvec.worker import batches, handlers
from zmqvec.worker.listener import Incoming

_COUNTERS = SimpleNamespace(
    read=lambda slot: Counts(), writer=lambda slot: lambda *_: None, busy_since=lambda slot: [0.0]
)


def _run_ready(poller):
    """Run the callbacks that are due, and tell whether there were any."""
    callbacks = poller.wait(0)
    for callback in callbacks:
        callback()
    return bool(callbacks)


class Process:
    """A real runner, with the worker's end of its connection in `link`."""

    slot, pid, leaving = 0, None, False

    def __init__(self, limits, size):
        near, far = socket.socketpair()
        self.size, self.link = size, UnixConnection(near, limits.max_message_bytes)
        self._far = UnixConnection(far, limits.max_message_bytes, takes_fds=True)
        self.runner = Runner(self._far, limits, _COUNTERS, 0)

    @property
    def memory(self):
        """The bytes of the table that the runner has mapped."""
        return self.runner._rows._table.memory

    @property
    def table(self):
        return self.runner._rows._table

    def run_ready(self):
        return _run_ready(self.runner._poller)

    def close(self):
        """End the runner, and return its reports of the envs that it closed."""
        self.runner._running = False
        self.runner.run()  # With nothing left to do, it closes what it has.
        unread = []
        with contextlib.suppress(EOFError):
            while messages := self.link.receive():
                unread += messages
        for each in (self.runner._poller, self._far, self.link):
            each.close()
        return [message for tag, message in unread if tag == CONTROL and message["op"] == "closed"]


class Supervisor:
    counters = _COUNTERS

    def __init__(self, poller, limits, on_message, on_exit, **_):
        self.processes, self.stopped = {}, deque()
        self._poller, self._limits, self._on_message, self._on_exit = poller, limits, on_message, on_exit

    def start(self, environ, size):
        process = Process(self._limits, size)
        process.link.watch(self._poller, lambda: self._read(process))
        return self.processes.setdefault(process, process)

    def _read(self, process):
        for message in [] if process.link.closed else process.link.receive():
            self._on_message(process, *message)

    def tell(self, process, order, fds=()):
        process.link.control(order, fds)

    def stop(self, process, grace):
        if self.processes.pop(process, None):
            self.stopped.append((process, process.close()))

    def report_exits(self):
        while self.stopped:
            process, reports = self.stopped.popleft()
            for report in reports:
                self._on_message(process, CONTROL, report)
            self._on_exit(process, "exited", "")

    def close(self):
        for process in self.processes:
            process.close()


class Worker:
    """Its messages pile up in `replies`. It takes direct connections only with `direct`."""

    def __init__(self, settings, *, direct=False):
        self.replies, self._poller = [], Poller()
        self.after_runners = lambda: None  # Called when runners have worked, before anyone looks at that.
        listener = SimpleNamespace(
            allowed=SimpleNamespace(names={}, in_doubt=set()),
            send=lambda _, frames: self.replies.append([*map(bytes, frames)]),
        )
        with mock.patch.multiple(batches, Supervisor=Supervisor, HAS_DIRECT=direct):
            self._batches = batches.Batches(settings, self._poller, listener, None, None)
        self._handlers = handlers.Handlers(settings, listener, self._batches)

    @property
    def processes(self):
        return [*self._batches.supervisor.processes]

    def send(self, frames):
        self._handlers.handle(Incoming((b"client",), None, [*map(bytes, frames)]))

    def settle(self):
        """Work until there is nothing left to do, and return the messages that have been sent."""
        while True:
            self._batches.supervisor.report_exits()
            if worked := sum(process.run_ready() for process in self.processes):
                self.after_runners()
            if not _run_ready(self._poller) and not worked:
                replies, self.replies = self.replies, []
                return replies

    def ask(self, frames):
        self.send(frames)
        return self.settle()

    def close(self):
        self._batches.close_all()
        self._poller.close()


class Connection:
    """Stands for a client's ZeroMQ connection to `worker`, which needs only `send` and `settle`."""

    unchecked, down_since, dialing_since = True, None, None

    def __init__(self, worker, on_message):
        self._worker, self._on_message = worker, on_message

    def send(self, key, frames, now, timeout):
        self._worker.send(frames() if callable(frames) else frames)

    def drain(self):
        for frames in self._worker.settle():
            self._on_message(frames)
        return True

    def unreachable(self, *_):
        return False

    settle = expect_back = tick = close = unreachable


def batch_id(number):
    """Return the id of the batch that `client` opens as its first, its second, and so on from 0."""
    return bytes([ord("A") + number]) * 16


@contextlib.contextmanager
def client(worker, offer, env, num_envs, options):
    """Give a vector env whose messages are the same each time. It finds no new worker for a lost batch."""
    names, nothing = map(batch_id, itertools.count()), lambda: None
    share = Share(Remote("ipc://nowhere"), offer, offer.entry(env), num_envs)
    with (
        mock.patch.object(
            per_batch, "ZmqConnection", lambda *_, on_message, **__: Connection(worker, on_message)
        ),
        mock.patch.object(router, "Search", lambda *_: SimpleNamespace(search=nothing, close=nothing)),
        mock.patch.object(batch_state, "os", SimpleNamespace(urandom=lambda _: next(names))),
        mock.patch.object(remote, "_step_ids", itertools.count(1)),
    ):
        envs = assemble([[share]], options, SimpleNamespace(keys=None, client="test"))
        try:
            yield envs
        finally:
            envs.close(terminate=True)
