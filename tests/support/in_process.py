"""A worker, its runners and a client in one thread. Mailboxes and Unix sockets are real; ZeroMQ is not."""

import contextlib
import itertools
import math
import socket
from collections import deque
from concurrent import futures
from types import SimpleNamespace
from unittest import mock

from zmqvec.client import lifecycle
from zmqvec.client.links import v1
from zmqvec.client.options import Remote
from zmqvec.client.workers import Workers
from zmqvec.errors import ProtocolError
from zmqvec.pool import opening
from zmqvec.pool.placement import Share
from zmqvec.runner.counters import Counts
from zmqvec.runner.main import Runner
from zmqvec.shm.mailboxes import BadMailboxesError
from zmqvec.transport.poller import Poller
from zmqvec.transport.unix_connection import CONTROL, UnixConnection
from zmqvec.worker import batches, handlers, peers
from zmqvec.worker.listener import Incoming

TOKEN = b"t" * 16  # Of a worker's first group.
_IDLE_POLLS = 8
_COUNTERS = SimpleNamespace(
    read=lambda slot: Counts(),
    writer=lambda slot: lambda *_: None,
    busy_since=lambda slot: [0.0],
    in_policy=lambda slot: [0.0],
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

    def run_ready(self):
        worked = _run_ready(self.runner._poller)
        while (lanes := self.runner._lanes) and lanes.busy:
            futures.wait([each for running in lanes.busy for each in running.shares])
            lanes._deliver()
        return worked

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

    def __init__(self, poller, limits, on_message, on_exit, *_, **__):
        self.processes, self.stopped = {}, deque()
        self._poller, self._limits, self._on_message, self._on_exit = poller, limits, on_message, on_exit

    def start(self, environ, size):
        process = Process(self._limits, size)
        process.link.watch(self._poller, lambda: self._read(process))
        return self.processes.setdefault(process, process)

    def _read(self, process):
        try:
            for message in [] if process.link.closed else process.link.receive():
                self._on_message(process, *message)
        except ProtocolError:
            self.stop(process, 0)

    def run_ready(self):
        """Let each runner work, and tell whether any had something to do."""
        worked = False
        for process in [*self.processes]:
            try:
                worked |= process.run_ready()
            except BadMailboxesError:  # That ends a runner whose owner is the worker.
                self.stop(process, 0)
                worked = True
        return worked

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
        self.replies, self._poller, self.turns = [], Poller(), 0
        tokens = (number.to_bytes(16, "big") for number in itertools.count(int.from_bytes(TOKEN, "big")))
        self._tokens = SimpleNamespace(urandom=lambda _: next(tokens))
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

    def kill(self, runner):
        self._batches.supervisor.stop(self.processes[runner], 0)

    def settle(self):
        """Work until there is nothing left to do, and return the messages that have been sent."""
        supervisor, groups = self._batches.supervisor, self._batches.peers
        with mock.patch.object(peers, "os", self._tokens):
            while True:
                supervisor.report_exits()
                if worked := supervisor.run_ready():
                    self.after_runners()
                if _run_ready(self._poller) or worked or supervisor.stopped:
                    self.turns += 1
                elif groups.due < math.inf:
                    groups.tick(groups.due)
                else:
                    replies, self.replies = self.replies, []
                    return replies

    def ask(self, frames):
        self.send(frames)
        return self.settle()

    def close(self):
        self._batches.close_all()
        self._poller.close()


class SilenceError(Exception):
    """The client waits for something that will never come. In real life its deadline would end that."""


class Connection:
    """Stands for a client's ZeroMQ connection to `worker`, which needs only `send`, `settle` and `turns`."""

    unchecked, down_since, dialing_since = True, None, None

    def __init__(self, worker, on_message):
        self._worker, self._on_message, self._idle = worker, on_message, 0

    def send(self, key, frames, now, timeout):
        self._idle = 0
        self._worker.send(frames() if callable(frames) else frames)

    def drain(self):
        turns, replies = self._worker.turns, self._worker.settle()
        self._idle = 0 if replies or turns != self._worker.turns else self._idle + 1
        if self._idle > _IDLE_POLLS:
            self._idle = 0
            raise SilenceError
        for frames in replies:
            self._on_message(frames)
        return True

    def unreachable(self, *_):
        return False

    settle = expect_back = tick = close = unreachable


class _OneWorker(Workers):
    """A lost batch opens again where it was."""

    inline, directory = False, None

    def serve(self, client=None):
        pass

    start_watching = serve


def batch_id(number):
    """Return the id of the batch that `client` opens as its first, its second, and so on from 0."""
    return bytes([(ord("A") + number) % 256]) * 16


@contextlib.contextmanager
def client(worker, offer, env, num_envs, options):
    """Give a vector env whose messages are the same each time. Its calls may raise SilenceError."""
    names = map(batch_id, itertools.count())
    share = Share(Remote("ipc://nowhere"), offer, offer.entry(env), num_envs)
    with (
        mock.patch.object(v1, "ZmqConnection", lambda *_, on_message, **__: Connection(worker, on_message)),
        mock.patch("zmqvec.client.client._STRAGGLER_SECONDS", 0),
        mock.patch.object(opening, "PoolWorkers", lambda *_: _OneWorker()),
        mock.patch.object(lifecycle, "os", SimpleNamespace(urandom=lambda _: next(names))),
    ):
        envs = opening.open_vector([[share]], options, SimpleNamespace(keys=None, client="test"))
        try:
            yield envs
        finally:
            with contextlib.suppress(SilenceError):
                envs.close(terminate=True)
