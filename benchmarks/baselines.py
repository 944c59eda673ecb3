"""Gymnasium's own vector envs, and the limit. Nothing here imports zmqvec."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.hosts import CORES, hosted, together
from benchmarks.loops import Run, stepping
from benchmarks.workloads import Workload, draw_actions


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
    shares = np.array_split(np.arange(workload.num_envs), min(len(CORES), workload.num_envs))
    openers = [
        partial(_share, workload, ids.tolist(), core) for ids, core in zip(shares, CORES, strict=False)
    ]
    with hosted(openers) as hosts:
        yield lambda seconds: sum(together(hosts, seconds))


@contextlib.contextmanager
def _share(workload: Workload, ids: list[int], core: int) -> Iterator[Run]:
    os.sched_setaffinity(0, {core})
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

    yield stepping(step, draw_actions(envs[0].action_space, workload.num_envs)[:, ids])
