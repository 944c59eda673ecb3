"""About the least that our architecture can cost in Python: its processes and sockets, and nothing else.

There are no checks, rewards, flags, infos, deadlines or recovery. A message is a batch's number, a slot's
number and raw bytes. What these loops lose against the limit, tuning zmqvec's own code cannot win back.
"""

import contextlib
import itertools
import mmap
import multiprocessing
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import lz4.block
import numpy as np
import zmq

from benchmarks.hosts import CORES
from benchmarks.loops import Run, stepping
from benchmarks.workloads import PONG, Workload, draw_actions
from zmqvec.envs.shortcuts import add_shortcuts
from zmqvec.protocol.compression import decompress
from zmqvec.protocol.extensions import FRAME_MIN_BYTES

HEAD = 8  # Bytes, so that what follows is aligned.
CHUNK = 1 << 17
SPIN_SECONDS = 0.003

_send, _recv, _get = zmq.backend.Socket.send, zmq.backend.Socket.recv, zmq.backend.Socket.get
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)


def _fork(stack: contextlib.ExitStack, function: Callable[..., None], *arguments: Any) -> socket.socket:
    """Run a function in a child, which gets one end of a socket first. Return the other."""
    ours, theirs = socket.socketpair()
    process = multiprocessing.get_context("fork").Process(target=function, args=(theirs, *arguments))
    with theirs:
        process.start()
    stack.callback(process.kill)
    return stack.enter_context(ours)


def _runner(link: socket.socket, workload: Workload, slots: np.ndarray, pack: Callable[..., bytes]) -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    envs = [workload.make() for _ in slots[0]]
    space, ended = envs[0].action_space, [False] * len(envs)
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
        for _ in range(3):
            env.step(space.sample())
        add_shortcuts(env)
    poll = select.poll()
    poll.register(link, select.POLLIN)
    while True:
        end = time.monotonic() + SPIN_SECONDS
        while not poll.poll(0) and time.monotonic() < end:
            os.sched_yield()
        request = link.recv(CHUNK)
        actions, out = np.ndarray((len(envs), *space.shape), space.dtype, request, HEAD), slots[request[1]]
        for number, env in enumerate(envs):
            if ended[number]:
                out[number], _ = env.reset()
                ended[number] = False
            else:
                out[number], _, terminated, truncated, _ = env.step(actions[number])
                ended[number] = terminated or truncated
        link.sendall(request[:HEAD] + pack(out))


def _relay(parent: socket.socket, links: list[socket.socket], slots: np.ndarray) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    router = zmq.Context().socket(zmq.ROUTER)
    router.setsockopt(zmq.USE_FD, listener.fileno())
    router.bind(address)
    parent.sendall(address.encode())
    poll, by_fd = select.epoll(), {link.fileno(): link for link in links}
    for fd in (router.fileno(), *by_fd):
        poll.register(fd, select.POLLIN)
    while True:
        while _get(router, _EVENTS) & _POLLIN:
            client, request = _recv(router), _recv(router)
            links[request[0]].sendall(request)
        for fd, _ in poll.poll():
            if link := by_fd.get(fd):
                reply = link.recv(CHUNK)
                _send(router, client, _MORE)
                if len(reply) > HEAD:
                    _send(router, reply)
                else:
                    _send(router, reply, _MORE)
                    _send(router, slots[reply[0], reply[1]], 0, False)


class _Runners(contextlib.ExitStack):
    """One for each core, with an equal share of the envs and two slots of shared memory."""

    def __init__(self, workload: Workload, *, remote: bool) -> None:
        super().__init__()
        with contextlib.closing(workload.make()) as env:
            space, count = env.observation_space, min(len(CORES), workload.num_envs)
            self.rows = workload.num_envs // count
            actions = draw_actions(env.action_space, count * self.rows)
        self.actions = actions.reshape(len(actions), count, -1)
        self.heads = [[bytes([batch, slot]).ljust(HEAD) for slot in (0, 1)] for batch in range(count)]
        self.size = self.rows * space.sample().nbytes
        memory = np.frombuffer(mmap.mmap(-1, count * 2 * self.size), space.dtype)
        self.slots = memory.reshape(count, 2, self.rows, *space.shape)
        self._shrinks = remote and workload == PONG
        self._inline = remote and self.size < FRAME_MIN_BYTES
        self.links = [_fork(self, _runner, workload, slots, self._pack) for slots in self.slots]

    def _pack(self, out: np.ndarray) -> bytes:
        if self._shrinks:
            return lz4.block.compress(out, store_size=False)
        return out.tobytes() if self._inline else b""

    def receive(self, dealer: zmq.Socket) -> tuple[bytes, Any]:
        reply = _recv(dealer)
        if self._shrinks:
            return reply, decompress(reply[HEAD:], self.size)
        return reply, reply[HEAD:] if self._inline else _recv(dealer, 0, False)


@contextlib.contextmanager
def direct(workload: Workload) -> Iterator[Run]:
    """Step all batches at once, over Unix sockets and shared memory."""
    with _Runners(workload, remote=False) as runners:
        links, turns = runners.links, itertools.cycle(zip(*runners.heads, strict=True))

        def step(actions: np.ndarray) -> None:
            for link, head, own in zip(links, next(turns), actions, strict=True):
                link.send(head + own.tobytes())
            for link in reversed(links):
                link.recv(HEAD)

        yield stepping(step, runners.actions, len(links) * runners.rows)


@contextlib.contextmanager
def tcp_ready(workload: Workload) -> Iterator[Run]:
    """Step whichever batch has answered, through a DEALER, a ROUTER and a relay."""
    with _Runners(workload, remote=True) as runners:
        address = _fork(runners, _relay, runners.links, runners.slots).recv(CHUNK).decode()
        context = zmq.Context()
        runners.callback(context.destroy, 0)
        dealer, heads, rows = context.socket(zmq.DEALER), runners.heads, itertools.cycle([*runners.actions])
        dealer.connect(address)

        def run(seconds: float) -> float:
            replies, start = 0, time.perf_counter()
            for head, own in zip(heads, next(rows), strict=True):
                _send(dealer, head[0] + own.tobytes())
            while (elapsed := time.perf_counter() - start) < seconds:
                reply, _obs = runners.receive(dealer)
                _send(dealer, heads[reply[0]][1 - reply[1]] + next(rows)[reply[0]].tobytes())
                replies += 1
            for _ in heads:
                runners.receive(dealer)
            return replies * runners.rows / elapsed

        yield run
