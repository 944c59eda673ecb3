"""Envs that let two real cores stand for a pool of machines, and others for trying moves.

A `Machine` is a folder with a lock file for each core. Envs find it in the variable `SIMULATED_MACHINE`,
so it is no part of their state, and an env that moves uses its new worker's.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.support.faulty_envs import Walk
from tests.support.workers import SNAPSHOT_KEY, Worker


class Machine(Worker):
    """A worker of the envs here, with `cores` of its own for `Busy` to hold."""

    def __init__(self, folder, *arguments, cores=2, envs=("Busy",), **options):
        self._folder = Path(folder)
        self._folder.mkdir()
        for core in range(cores):
            (self._folder / f"core{core}").touch()
        self.slow_down(1)
        names = [f"{__name__}:{name}" for name in envs]
        flags = "--cores", cores, "--allow-snapshots", "--allow-kwarg", "all", "--allow-attr", "all"
        flags += "--snapshot-key", SNAPSHOT_KEY
        super().__init__(*names, *flags, *arguments, env={"SIMULATED_MACHINE": str(folder)}, **options)

    def slow_down(self, factor):
        (self._folder / "next").write_text(str(factor))
        (self._folder / "next").replace(self._folder / "slowness")


@contextlib.contextmanager
def machines(folder, count, *arguments, **options):
    """Start `count` machines at once, and yield them."""
    with contextlib.ExitStack() as stack:

        def start(number):
            return stack.enter_context(Machine(Path(folder, f"machine{number}"), *arguments, **options))

        with ThreadPoolExecutor() as starter:
            started = list(starter.map(start, range(count)))
        yield started


def shares(envs, workers):
    """Return how many envs each of `workers` has."""
    counts = Counter(row["worker"] for row in envs.stats() for _ in row["env_ids"])
    return [counts[worker.address] for worker in workers]


def total(envs, key):
    return sum(row[key] for row in envs.stats())


@contextlib.contextmanager
def _locks(folder):
    """Yield descriptors of the queue and of the cores. If they were kept, snapshots would take them along."""
    opened = [os.open(path, os.O_RDONLY) for path in (folder, *Path(folder).glob("core*"))]
    try:
        yield opened[0], opened[1:]
    finally:
        for descriptor in opened:
            os.close(descriptor)


def _take(cores):
    while True:
        for core in cores:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(core, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return core
        time.sleep(0.0002)


class Busy(Walk):
    """Each step holds a core of its `Machine` for `seconds`, times the machine's slowness. It uses no CPU.

    Outside a machine, as in the `SyncVectorEnv` that it is compared with, it does not wait.
    """

    def __init__(self, seconds=0.0, length=None, opaque=False):
        super().__init__(length=length)
        self._seconds = seconds
        self.engine = (step for step in range(1)) if opaque else None  # This leaves it without snapshots.

    def step(self, action):
        if self._seconds and (folder := os.environ.get("SIMULATED_MACHINE")):
            seconds = self._seconds * float(Path(folder, "slowness").read_text())
            with _locks(folder) as (queue, cores):
                fcntl.flock(queue, fcntl.LOCK_EX)  # Only the first in the queue looks for a free core.
                core = _take(cores)
                fcntl.flock(queue, fcntl.LOCK_UN)
                time.sleep(seconds)
                fcntl.flock(core, fcntl.LOCK_UN)
        return super().step(action)


class Leaky(Busy):
    """Its process loses `megabytes` at every reset."""

    def __init__(self, megabytes=0, **kwargs):
        super().__init__(**kwargs)
        self._megabytes = megabytes

    def reset(self, *, seed=None, options=None):
        if self._megabytes:  # A thread holds them, since a snapshot would take a module's list along.
            holder = threading.Timer(3600, len, [b"x" * (self._megabytes << 20)])
            holder.daemon = True
            holder.start()
        return super().reset(seed=seed, options=options)


class Forgetful(Walk):
    """Its own snapshot leaves out `gain`."""

    def __snapshot__(self):
        return {name: getattr(self, name, None) for name in ("_steps", "_end", "_position")}

    def __restore__(self, state):
        vars(self).update(state)


class Dice(Walk):
    """Draws from NumPy's global generator, which its reset seeds."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.push(np.random.random())
        return super().step(action)
