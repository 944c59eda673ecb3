"""Envs with the faults that `zmqvec doctor` is there to find."""

import ctypes
import os
import time

import gymnasium as gym
import numpy as np

from tests.support.captured_envs import Plain


class OneWorld(Plain):
    """Its engine is the C library's generator, of which a process has one."""

    def start(self):
        ctypes.CDLL(None).srand(int(self.np_random.integers(1000)))

    def advance(self, action):
        return ctypes.CDLL(None).rand()


class GlobalGenerator(Plain):
    def advance(self, action):
        return np.random.random()


class Counting(Plain):
    total = 0

    def advance(self, action):
        Counting.total += 1
        return Counting.total


class InALibrary(Plain):
    """It keeps a count in a module that is taken to have no state of an env's, and reports it with a time."""

    def step(self, action):
        os.count = getattr(os, "count", 0) + 1
        return *super().step(action)[:4], {"count": os.count, "time": time.time_ns()}


class SetOrder(Plain):
    def advance(self, action):
        return int("".join(set("0123456789")))


class Unseeded(Plain):
    def advance(self, action):
        return time.time_ns() % 10**9


class Generating(Plain):
    def start(self):
        self.world = (self.np_random.random() for _ in range(99))

    def advance(self, action):
        return next(self.world)


class Ending(Plain):
    def advance(self, action):
        print("my last words", flush=True)
        if self.how == "hang":
            time.sleep(600)
        os._exit(3) if self.how == "exit" else {}["missing"]


def normalised():
    print("not JSON")
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
