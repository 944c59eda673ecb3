"""What `zmqvec check` cannot show of the minimal worker: its command line, old envs, errors and leases."""

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import zmqvec
from server import minimal_worker as minimal
from tests.support.worker_programs import MINIMAL_WORKER, listening


def opened(worker, num_envs):
    """Return a function that sends requests to a new batch, and the reply to its `open`."""
    batch, ids = os.urandom(16), iter(range(100))

    def ask(op, **fields):
        request = {"v": 1, "op": op, "id": next(ids), "batch": batch, **fields}
        return minimal.decode(minimal.unpack(worker.answer([minimal.pack(request)])))

    return ask, ask("open", num_envs=num_envs)


def counter_worker(**options):
    return minimal.Worker(minimal.Factory("tests.support.protocol_envs:OldCounter"), **options)


def test_rollout_equals_gymnasium_s():
    local = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    with (
        listening(sys.executable, MINIMAL_WORKER, "CartPole-v1") as address,
        zmqvec.connect(address, num_envs=3) as envs,
    ):
        assert envs.single_observation_space == local.single_observation_space
        assert data_equivalence(envs.reset(seed=3), local.reset(seed=3), exact=True)
        for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
            assert data_equivalence(envs.step(actions), local.step(actions), exact=True)


def test_old_done_flag_becomes_termination_or_truncation():
    ask, _ = opened(counter_worker(), 3)
    assert ask("reset", seeds=[10, 20, 30])["obs"].tolist() == [[10], [20], [30]]
    reply = ask("step", actions=np.array([0, 1, 2]))
    assert reply["terminations"].tolist() == [False, True, False]
    assert reply["truncations"].tolist() == [False, False, True]
    assert reply["infos"][0] == {"TimeLimit.truncated": False, "handle": "range(0, 2)"}


def test_error_in_an_env_is_reported_and_a_reset_recovers():
    ask, _ = opened(counter_worker(), 2)
    ask("reset")
    error = ask("step", actions=np.array([0, 3]))["error"]
    assert (error["code"], error["envs"], error["type"]) == ("env_error", [1], "KeyError")
    assert "no such lever" in error["traceback"]
    assert ask("step", actions=np.array([0, 0]))["error"]["code"] == "needs_reset"
    ask("reset")
    assert ask("step", actions=np.array([0, 0]))["rewards"].tolist() == [1, 1]


def test_batch_gives_up_its_room_only_once_its_lease_has_run_out():
    worker = counter_worker(max_envs=2, lease=60)
    first, _ = opened(worker, 2)
    [batch] = worker.batches.values()
    assert opened(worker, 1)[1]["error"]["code"] == "full"
    batch.last_used -= 61
    assert worker.renew({"batches": list(worker.batches)}) == {"unknown": []}
    assert opened(worker, 1)[1]["error"]["code"] == "full"
    batch.last_used -= 61
    assert "error" not in opened(worker, 1)[1]
    assert first("reset")["error"]["code"] == "unknown_batch"


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "sim1"])
def test_address_beyond_loopback_needs_insecure(host):
    with pytest.raises(ValueError, match="--insecure"):
        minimal.endpoint(f"tcp://{host}:5555", insecure=False)
    assert minimal.endpoint(f"{host}:0", insecure=True) == f"tcp://{host}:*"


@pytest.mark.parametrize(
    ("env", "bind", "message"),
    [
        ("NoSuchEnv-v0", "localhost:*", "no callable and no registered id"),
        ("tests.support.protocol_envs:every_space", "127.0.0.1:0", "this worker has no OneOf space"),
        ("CartPole-v1", "127.0.0.1", "--bind takes tcp://HOST:PORT"),
    ],
)
def test_mistakes_in_the_command_are_explained(env, bind, message):
    command = [sys.executable, MINIMAL_WORKER, env, "--bind", bind]
    result = subprocess.run(
        command, cwd=MINIMAL_WORKER.parents[1], capture_output=True, text=True, timeout=60
    )
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
