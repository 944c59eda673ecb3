"""About the least that zmqvec's design can cost in Python: a table, its doorbell, and one message per step.

There is no protocol, and there are no checks, deadlines, infos or recovery. What these loops lose against the
barrier, tuning zmqvec's Python cannot win back.

A step is rows of one table in shared memory. The table's owner writes the actions and rings the doorbell, and
each runner steps its envs into its own rows. The owner is the caller on the direct path, and a worker process
over TCP. Every handover passes through a system call, which orders memory, so no atomics are needed.
"""

import contextlib
import math
import mmap
import multiprocessing
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import zmq

from benchmarks.hosts import CORES
from benchmarks.loops import Run, stepping
from benchmarks.workloads import Workload, draw_actions
from zmqvec.envs.shortcuts import add_shortcuts
from zmqvec.protocol.compression import Compressor, decompress

BUFFERS = 2  # The caller holds one step's observations while the runners write the next.
# A batch's observations of this size get a frame of their own, and may be compressed.
LARGE_BYTES = 16 * 1024
SPIN_SECONDS = 0.003
RESULT = np.dtype([("reward", np.float64), ("terminated", bool), ("truncated", bool)], align=True)

# pyzmq's Python wrappers and enums cost more than sending a small frame does.
_send, _recv, _MORE = zmq.backend.Socket.send, zmq.backend.Socket.recv, int(zmq.SNDMORE)


def _shared(dtype: Any, *shape: int) -> np.ndarray:
    """Return zeros that forked children share."""
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


class Doorbell:
    """Starts all runners with one system call, and wakes the owner once, when the last has finished."""

    def __init__(self, runners: int) -> None:
        self._others = runners - 1
        self._start = os.eventfd(0)
        self._countdown = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK)
        self._done = os.eventfd(0)

    def ring_and_wait(self) -> None:
        if self._others:
            os.eventfd_write(self._countdown, self._others)
        os.eventfd_write(self._start, 1)
        os.eventfd_read(self._done)

    def rings(self) -> Iterator[None]:
        """Yield to a runner at each ring. No one reads the eventfd: each write is an edge for every epoll."""
        epoll = select.epoll()
        epoll.register(self._start, select.EPOLLIN | select.EPOLLET)
        while True:
            end = time.monotonic() + SPIN_SECONDS
            while not epoll.poll(0 if time.monotonic() < end else None, 1):
                os.sched_yield()
            yield

    def count_down(self) -> None:
        try:
            os.eventfd_read(self._countdown)
        except BlockingIOError:  # The runner that finds the semaphore empty is the last.
            os.eventfd_write(self._done, 1)

    def close(self) -> None:
        for fd in (self._start, self._countdown, self._done):
            os.close(fd)


class Table:
    """The columns of a step, with a row for each env, and one batch of rows for each core."""

    def __init__(self, workload: Workload) -> None:
        with contextlib.closing(workload.make()) as env:
            self.action_space, obs_space = env.action_space, env.observation_space
        rows = workload.num_envs
        runners = min(len(CORES), rows)
        self.batches = [slice(*ends) for ends in pairwise(rows * n // runners for n in range(runners + 1))]
        self.doorbell = Doorbell(runners)
        self.sequence = memoryview(_shared(np.int64, 1))  # The step's number, which also picks its buffer.
        self.actions = _shared(self.action_space.dtype, rows, *self.action_space.shape)
        self.obs = _shared(obs_space.dtype, BUFFERS, rows, *obs_space.shape)
        self.results = _shared(RESULT, rows)
        self.is_large = self.obs[0, self.batches[0]].nbytes >= LARGE_BYTES
        # Each batch's observations as an LZ4 block, and its size, which is 0 if they did not shrink enough.
        self.blocks = _shared(np.uint8, runners, max(self.obs[0, each].nbytes for each in self.batches))
        self.block_sizes = memoryview(_shared(np.int64, runners))

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Step every batch, and return the observations, which stay as they are during the next step."""
        self.actions[:] = actions
        self.sequence[0] += 1
        self.doorbell.ring_and_wait()
        return self.obs[self.sequence[0] % BUFFERS]


def _runner(table: Table, batch: int, workload: Workload, compress: bool) -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    rows, compressor = table.batches[batch], Compressor("auto")
    envs = [workload.make() for _ in range(rows.start, rows.stop)]
    for seed, env in enumerate(envs, rows.start):
        env.reset(seed=seed)
        for _ in range(3):  # Gymnasium's checking wrappers can be skipped only after the first steps.
            env.step(env.action_space.sample())
        add_shortcuts(env)
        env.reset(seed=seed)
    buffers, actions, ended = list(table.obs[:, rows]), table.actions[rows], [False] * len(envs)
    rewards, terminations, truncations = (table.results[name][rows] for name in RESULT.names)
    for _ in table.doorbell.rings():
        obs = buffers[table.sequence[0] % BUFFERS]
        terminations[:] = truncations[:] = False
        for row, action in enumerate(actions.copy()):  # An env may keep its action.
            if ended[row]:
                obs[row], rewards[row], ended[row] = envs[row].reset()[0], 0.0, False
                continue
            obs[row], rewards[row], terminated, truncated, _ = envs[row].step(action)
            if terminated or truncated:
                terminations[row], truncations[row], ended[row] = terminated, truncated, True
        if compress:
            block = compressor.compress(obs.reshape(-1).view(np.uint8)) or b""
            table.blocks[batch].data[: len(block)] = block
            table.block_sizes[batch] = len(block)
        table.doorbell.count_down()


def _worker(table: Table, listener: socket.socket, address: str) -> None:
    """Answer each request, which is the actions, with the results and then the observations.

    Small observations share the results' frame. Large ones follow as one frame, or as a block for each batch.
    """
    router = zmq.Context().socket(zmq.ROUTER)
    router.setsockopt(zmq.USE_FD, listener.fileno())
    router.bind(address)
    while True:
        client, request = _recv(router), _recv(router)
        obs = table.step(np.ndarray(table.actions.shape, table.actions.dtype, request))
        _send(router, client, _MORE)
        if not table.is_large:
            _send(router, table.results.tobytes() + obs.tobytes())
            continue
        _send(router, table.results.tobytes(), _MORE)
        if all(table.block_sizes):
            router.send_multipart(
                [block[:size] for block, size in zip(table.blocks, table.block_sizes, strict=True)]
            )
        else:
            _send(router, obs, 0, False)


def _fork(stack: contextlib.ExitStack, function: Callable[..., None], *arguments: Any) -> None:
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    stack.callback(process.join)
    stack.callback(process.kill)


def _start_runners(stack: contextlib.ExitStack, workload: Workload, *, remote: bool) -> Table:
    table = Table(workload)
    stack.callback(table.doorbell.close)
    for batch in range(len(table.batches)):
        _fork(stack, _runner, table, batch, workload, remote and table.is_large)
    return table


def _timed(step: Callable[[np.ndarray], Any], table: Table) -> Run:
    actions = draw_actions(table.action_space, len(table.actions))
    step(actions[0])  # This waits until the runners have built their envs.
    return stepping(step, actions)


@contextlib.contextmanager
def direct(workload: Workload) -> Iterator[Run]:
    """The caller owns the table."""

    def step(actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return table.step(actions), table.results.copy()

    with contextlib.ExitStack() as stack:
        table = _start_runners(stack, workload, remote=False)
        yield _timed(step, table)


@contextlib.contextmanager
def tcp(workload: Workload) -> Iterator[Run]:
    """A worker owns the table, and the caller uses only its shapes. A step is one request and one reply."""

    def step(actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _send(dealer, actions.tobytes())
        head = _recv(dealer)
        results = np.frombuffer(head, RESULT, workload.num_envs)
        if not table.is_large:
            return np.ndarray(shape, dtype, head, results.nbytes), results
        frames = dealer.recv_multipart(copy=False)
        if len(frames[0]) == table.obs[0].nbytes:
            return np.ndarray(shape, dtype, frames[0]), results
        full_sizes = [table.obs[0, rows].nbytes for rows in table.batches]
        data = decompress(b"".join(frames), [*map(len, frames)], full_sizes)
        return np.ndarray(shape, dtype, data), results

    with contextlib.ExitStack() as stack:
        table = _start_runners(stack, workload, remote=True)
        shape, dtype = table.obs.shape[1:], table.obs.dtype
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            # As in a zmqvec worker: congestion control that paces its packets is slow on loopback.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
            _fork(stack, _worker, table, listener, address)
        context = zmq.Context()
        stack.callback(context.destroy, 0)
        dealer = context.socket(zmq.DEALER)
        dealer.connect(address)
        yield _timed(step, table)
