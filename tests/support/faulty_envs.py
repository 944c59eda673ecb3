"""Small envs that fail on demand, in whichever process they run."""

import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

WALK = "tests.support.faulty_envs:Walk"


def ended(pid):
    """A zombie counts, since a container's first process may never reap it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Trap:
    """A file that makes one of an env's steps go wrong. Give the env `trap=trap.path`."""

    def __init__(self, path):
        self.path = str(path)
        self._file, self._mark = Path(path), Path(f"{path}.sprung")

    def set(self, kind, step, times=1):
        """`kind` is "raise", "abort", "hang", or "wait", which blocks until `release`.

        `step` counts from 1 in each episode, and 0 is the constructor.
        """
        self._file.write_text("")
        self._mark.unlink(missing_ok=True)
        self._file.write_text(f"{kind} {step} {times}")

    def release(self):
        self._file.unlink()

    def sprung(self):
        return self._mark.exists()

    def spring(self, step):
        try:
            kind, due, times = self._file.read_text().split()
        except (FileNotFoundError, ValueError):  # Not set, or being set.
            return
        # An env that read back a file of its own would have no snapshots, so the count is the mark's size.
        count = self._mark.stat().st_size if self.sprung() else 0
        if int(due) != step or (kind != "wait" and count >= int(times)):
            return
        with self._mark.open("a") as mark:
            mark.write(".")
        if kind == "raise":
            raise ValueError("the solver diverged")
        if kind == "abort":
            print("contact buffer overflow", flush=True)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        if kind == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.kill(os.getpid(), signal.SIGSTOP)  # No thread runs, as when compiled code keeps the GIL.
        while self._file.exists():
            time.sleep(0.005)


class Walk(gym.Env):
    """A random walk. Every step draws a number, so a step that is lost or run twice shows ever after.

    Args:
        size: The observation is the step's number in its episode, then the position `size - 1` times.
        length: Steps in an episode; by default 2 to 8, at random.
        noisy: It also draws from the system's entropy, so it cannot be replayed.
        children: It starts two processes, one of them in a session of its own.
        closed: A file that gets a line when the env is closed.
        trap: The path of a `Trap`.
    """

    def __init__(self, size=2, length=None, noisy=False, children=False, closed=None, trap=None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = gym.spaces.Discrete(3)
        self.gain = 1.0
        self._length, self._noisy, self._closed = length, noisy, closed
        self._trap = Trap(trap) if trap else None
        self.child_pids = []
        if children:
            self._children = [
                subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)
            ]
            self.child_pids = [child.pid for child in self._children]
        if self._trap:
            self._trap.spring(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._end = 0, self._length or self.np_random.integers(2, 9)
        self._position = (options or {}).get("start", 0.0) + self.np_random.random()
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        if self._trap:
            self._trap.spring(self._steps)
        self._position += self.gain * (action - 1) + self.np_random.random()
        if self._noisy:
            self._position += np.random.default_rng().random()
        return self._observe(), float(self._position), bool(self._steps == self._end), False, {}

    def push(self, distance):
        self._position += distance

    def math_threads(self):
        """Return the number of threads after some matrix work, and the variable that PyTorch reads."""
        np.ones((300, 300)) @ np.ones((300, 300))
        return psutil.Process().num_threads(), os.environ.get("OMP_NUM_THREADS")

    def close(self):
        if self._closed:
            with open(self._closed, "a") as file:
                print(os.getpid(), file=file)

    def _observe(self):
        obs = np.full(self.observation_space.shape, self._position)
        obs[0] = self._steps
        return obs


def minigrid():
    """Its obstacles move at random. The mission is left out, as its space is no class of Gymnasium's."""
    env = gym.make("minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0")
    return gym.wrappers.FilterObservation(env, ["direction", "image"])
