"""Gymnasium's own vector envs, the limit and the barrier. Nothing here imports zmqvec."""

import contextlib
import itertools
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.hosts import CORES, REPLY_SECONDS, hosted, together
from benchmarks.loops import Run, stepping
from benchmarks.workloads import Workload, draw_actions

CACHE_LINE_BYTES = 128


@contextlib.contextmanager
def gymnasium_env(kind: type[Any], workload: Workload) -> Iterator[Run]:
    with contextlib.closing(kind([workload.make] * workload.num_envs)) as envs:
        envs.reset(seed=0)
        yield stepping(envs.step, draw_actions(envs.single_action_space, envs.num_envs))


sync_env = partial(gymnasium_env, gym.vector.SyncVectorEnv)
async_env = partial(gymnasium_env, gym.vector.AsyncVectorEnv)


@contextlib.contextmanager
def limit(workload: Workload) -> Iterator[Run]:
    """One pinned process on each core steps its share of the envs into an array, and talks to no one."""
    with hosted(partial(_free_share, workload, number) for number in range(_processes(workload))) as hosts:
        yield lambda seconds: sum(together(hosts, seconds))


@contextlib.contextmanager
def barrier(workload: Workload) -> Iterator[Run]:
    """The limit's processes wait for each other after every step, which no `step` can avoid."""
    count = _processes(workload)
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(count * CACHE_LINE_BYTES)
        with hosted(partial(_waiting_share, workload, number, file.name) for number in range(count)) as hosts:
            yield lambda seconds: sum(together(hosts, seconds))


def _processes(workload: Workload) -> int:
    return min(len(CORES), workload.num_envs)


def _build_share(workload: Workload, share: int) -> tuple[Callable[[np.ndarray], None], np.ndarray]:
    """Pin this process and build its share of the envs. Return their step, and their actions."""
    os.sched_setaffinity(0, {CORES[share]})
    ids = np.array_split(np.arange(workload.num_envs), _processes(workload))[share].tolist()
    envs = [workload.make() for _ in ids]
    observations = np.stack([env.reset(seed=seed)[0] for env, seed in zip(envs, ids, strict=True)])
    ended = [False] * len(envs)

    def step(actions: np.ndarray) -> None:
        for number, env in enumerate(envs):
            if ended[number]:  # A reset takes the place of a step, as in the vector envs' default mode.
                observations[number], _ = env.reset()
                ended[number] = False
            else:
                observations[number], _, terminated, truncated, _ = env.step(actions[number])
                ended[number] = terminated or truncated

    return step, draw_actions(envs[0].action_space, workload.num_envs)[:, ids]


@contextlib.contextmanager
def _free_share(workload: Workload, share: int) -> Iterator[Run]:
    yield stepping(*_build_share(workload, share))


@contextlib.contextmanager
def _waiting_share(workload: Workload, share: int, path: str) -> Iterator[Run]:
    """Step in time with the other shares, by spinning on one word for each in the file at `path`.

    A word is twice the number of meetings that its share has come to. Share 0 adds one to end a turn, so all
    stop after the same step.
    """
    step, actions = _build_share(workload, share)
    rows, meetings = itertools.cycle(list(actions)), itertools.count(2, 2)
    with open(path, "r+b") as file:
        words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")[:: CACHE_LINE_BYTES // 8]

    def meet(end: float) -> bool:
        """Wait for all the shares, and tell whether the turn goes on."""
        meeting, now = next(meetings), time.perf_counter()
        words[share] = meeting + (share == 0 and now >= end)
        while min(words) < meeting:
            if time.perf_counter() > now + REPLY_SECONDS:
                raise TimeoutError("another process never came to the barrier")
        return words[0] != meeting + 1

    def run(seconds: float) -> float:
        meet(float("inf"))
        steps, start, going = 0, time.perf_counter(), True
        while going:
            step(next(rows))
            steps, going = steps + 1, meet(start + seconds)
        return steps * actions.shape[1] / (time.perf_counter() - start)

    yield run
