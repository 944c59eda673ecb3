"""What envs print: it holds up no step, and the latest of it is never lost."""

import os
import signal

import gymnasium as gym
import psutil
import pytest

import zmqvec
from tests.support.faulty_envs import ended
from tests.support.workers import Worker, wait_until

MIB = 1 << 20


class Printer(gym.Env):
    """Action 0 prints a mebibyte, and action 1 its last words."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        print("x" * (MIB - 1), flush=True)
        if action:
            print("the solver gave up", flush=True)
            os._exit(3)
        return 0, 0.0, False, False, {}


def test_an_env_that_prints_steps_on_beside_a_frozen_worker_and_its_last_words_are_kept():
    with Worker(f"{__name__}:Printer") as worker, zmqvec.connect(worker.address, 1, timeout=20) as envs:
        envs.reset()
        (batch,) = envs.stats()
        assert batch["path"] == "direct"
        forkserver = psutil.Process(batch["pid"]).parent()
        before = forkserver.memory_info().rss
        worker.process.send_signal(signal.SIGSTOP)
        for _ in range(64):
            envs.step([0])
        assert forkserver.memory_info().rss - before < 16 * MIB
        envs.step_async([1])
        wait_until(lambda: ended(batch["pid"]), "the runner to end")
        worker.process.send_signal(signal.SIGCONT)
        with pytest.raises(zmqvec.WorkerLostError, match=r"(?s)status 3.*the solver gave up"):
            envs.step_wait()
        wait_until(lambda: "were dropped while the worker was frozen" in worker.log, "the log")


def test_a_flood_of_output_arrives_whole(capfd):
    with zmqvec.make_vec(Printer, 2, processes=2) as envs:
        envs.reset()
        for _ in range(8):
            envs.step([0, 0])
    assert len(capfd.readouterr().out) == 16 * MIB
