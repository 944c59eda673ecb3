"""client/raw_client.py drives a worker with nothing of ours."""

import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np

from tests.support.broken_workers import Tampered, replied, serving
from tests.support.worker_programs import ROOT, ZMQVEC, listening

WITHOUT_ZMQVEC = "import runpy, sys; sys.modules['zmqvec'] = None; runpy.run_path('client/raw_client.py')"


def raw_client(address):
    command = [sys.executable, "-c", WITHOUT_ZMQVEC, address]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)


def test_rewards_equal_gymnasium_s():
    with listening(*ZMQVEC, "serve", "CartPole-v1") as address:
        result = raw_client(address)
    local = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    local.reset(seed=0)
    rewards = sum(local.step(row)[1] for row in np.random.default_rng(0).integers(2, size=(100, 4)))
    assert result.stdout == f"rewards of 100 steps: {rewards.tolist()}\n", result.stderr


def test_refusal_is_shown():
    with serving(Tampered()) as address:
        result = raw_client(address)
    assert result.returncode == 1
    assert result.stderr.startswith("open: 'unsupported'")


def test_a_workers_pickle_is_not_loaded():
    objects = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": pickle.dumps([1])}
    with serving(Tampered(**replied("hello", software=lambda _: objects))) as address:
        assert "may unpickle" in raw_client(address).stderr
