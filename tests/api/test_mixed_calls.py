"""Random runs of every kind of call, at sizes on both sides of each threshold, against plain envs."""

import os
import random
import signal

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import zmqvec
from tests.support.faulty_envs import WALK, Walk, ended
from tests.support.reference import MODES, assert_same
from tests.support.workers import Worker, wait_until

COUNT = 5  # In batches of 3 and 2.
# Floats in an observation: both batches pack them, neither packs nor pools them, one does each, both pool.
SIZES = [2, 682, 800, 1023, 1500]
CALLS = ["step"] * 12 + ["list", "subset", "many", "send", "reset", "attribute", "kill"]


@pytest.fixture(scope="module")
def worker():
    with Worker(WALK, "--allow-kwarg", "all") as worker:
        yield worker


class Run:
    def __init__(self, envs, size, length, mode, rng):
        self.envs, self.rng, self.kept = envs, rng, []
        self.plain = [SyncVectorEnv([lambda: Walk(size, length)], autoreset_mode=mode) for _ in range(COUNT)]
        self.reset(range(COUNT))

    def check(self, got, expected):
        """Half of the results are kept for the end, and the caller writes into the others."""
        assert_same(tuple(got), expected)
        if self.rng.random() < 0.5:
            self.kept.append((tuple(got), expected))
        else:
            got[0][:] = -1

    def expected(self, actions, ids):
        steps = [self.plain[env].step(actions[row : row + 1])[:4] for row, env in enumerate(ids)]
        return tuple(map(np.concatenate, zip(*steps, strict=True)))

    def actions(self, count=COUNT):
        return np.array(self.rng.choices(range(3), k=count))

    def some(self):
        return self.rng.sample(range(COUNT), self.rng.randint(1, COUNT))

    def step(self, convert=np.array):
        actions = self.actions()
        self.check(self.envs.step(convert(actions))[:4], self.expected(actions, range(COUNT)))

    def list(self):
        self.step(list)

    def subset(self):
        actions = self.actions(len(ids := self.some()))
        self.check(self.envs.step(actions, env_ids=ids)[:4], self.expected(actions, ids))

    def many(self):
        actions = np.array([self.actions() for _ in range(3)])
        turns = [self.expected(turn, range(COUNT)) for turn in actions]
        self.check(self.envs.step_many(actions)[:4], tuple(map(np.stack, zip(*turns, strict=True))))

    def send(self):
        self.envs.send(actions := self.actions())
        left = COUNT
        while left:
            *got, _, ids = self.envs.recv()
            self.check(got, self.expected(actions[ids], ids))
            left -= len(ids)

    def reset(self, ids=None):
        ids, seed = [*(ids or self.some())], self.rng.randrange(1000)
        obs = np.concatenate([self.plain[env].reset(seed=seed + env)[0] for env in ids])
        self.check(self.envs.reset(seed=seed, env_ids=ids)[:1], (obs,))

    def attribute(self):
        assert self.envs.get_attr("gain") == (1.0,) * COUNT

    def kill(self):
        os.kill(pid := self.rng.choice(self.envs.stats())["pid"], signal.SIGKILL)
        wait_until(lambda: ended(pid))
        self.step()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "tcp"])
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_any_run_of_calls_equals_the_reference(worker, size, direct, mode):
    rng = random.Random(f"{size} {direct} {mode}")
    length = rng.randint(9, 20)
    options = {"env_kwargs": {"size": size, "length": length}, "autoreset_mode": mode, "direct": direct}
    with zmqvec.connect(
        worker.address, COUNT, processes=2, on_failure="replay", max_restarts=99, **options
    ) as envs:
        run = Run(envs, size, length, MODES[mode], rng)
        for _ in range(120):
            getattr(run, rng.choice(CALLS))()
        assert sum(row["truncated"] for row in envs.stats()) == 0
    for got, expected in run.kept:
        assert_same(got, expected)
