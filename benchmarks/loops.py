"""The timed loops. Each holds a step's result during the next step, as a training loop does."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Run = Callable[[float], float]  # Steps for about that many seconds, and returns env steps per second.


def stepping(step: Callable[[Any], Any], actions: Any, env_steps: int | None = None) -> Run:
    """Call `step` with each row of `actions`. A call makes `env_steps` steps, by default one for each env."""
    rows = itertools.cycle(list(actions))
    per_call = env_steps or len(actions[0])

    def run(seconds: float) -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            _result = step(next(rows))
            calls += 1
        return calls * per_call / elapsed

    return run


def first_ready(envs: Any, actions: np.ndarray) -> Run:
    """Send new actions to whichever envs `recv` returns. Steps unfinished at the end are not counted."""
    rows = itertools.cycle(list(actions))

    def run(seconds: float) -> float:
        steps, ids, start = 0, np.arange(envs.num_envs), time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            envs.send(next(rows)[ids], ids)
            result = envs.recv()
            ids = result[-1]
            steps += len(ids)
        if busy := envs.num_envs - len(ids):
            envs.recv(min_envs=busy)
        return steps / elapsed

    return run
