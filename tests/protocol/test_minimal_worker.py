"""What `zmqvec check` cannot show of the minimal worker: its flags, keys, processes and leases."""

import os
import random
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import zmq
from gymnasium.utils.env_checker import data_equivalence

import zmqvec
from server import minimal_worker as minimal
from tests.support.worker_programs import MINIMAL_WORKER, QUICK_MINIMAL_WORKER, listening
from tests.support.workers import wait_until
from zmqvec.transport.keys import add_client, client_keys, generate


def opened(worker, num_envs):
    """Return a function that sends requests to a new batch, and the reply to its `open`."""
    batch, ids = os.urandom(16), iter(range(100))

    def ask(op, **fields):
        request = {"v": 1, "op": op, "id": next(ids), "batch": batch, **fields}
        return minimal.decode(minimal.unpack(worker.answer([minimal.pack(request)])))

    return ask, ask("open", num_envs=num_envs)


def counter_worker(**options):
    return minimal.Worker(minimal.Factory("tests.support.protocol_envs:OldCounter"), share=True, **options)


class Untidy(gym.Env):
    """Uses the global generators and a class variable. The action 2 raises, and 3 ends its process."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (3,), np.float64), gym.spaces.Discrete(2)
    calls = 0

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        if action == 2:
            raise KeyError("no such lever")
        if action == 3:
            os._exit(7)
        return self.observe(), float(action), Untidy.calls % 5 == 0, False, {"calls": Untidy.calls}

    def observe(self):
        Untidy.calls += 1
        return np.array([Untidy.calls, random.random(), np.random.random()])


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    generate(folder := tmp_path_factory.mktemp("keys"))
    return folder


@pytest.fixture(scope="module")
def address(keys):
    with listening(sys.executable, MINIMAL_WORKER, f"{__name__}:Untidy", "--keys", keys) as address:
        yield address


def test_each_env_runs_as_if_alone(address, keys):
    with zmqvec.connect(address, num_envs=2, keys=keys) as envs:
        unseeded = envs.reset()[0]
        assert (unseeded[0, 1:] != unseeded[1, 1:]).all()
        observations = [envs.reset(seed=3)[0], *(envs.step(np.array([0, 1]))[0] for _ in range(8))]
    for row, seed in enumerate((3, 4)):
        own, numpy_s = random.Random(seed), np.random.RandomState(seed)
        expected = [[calls, own.random(), numpy_s.random()] for calls in range(2, 11)]
        assert [each[row].tolist() for each in observations] == expected


def test_an_envs_error_and_its_crash_are_reported_and_spare_the_worker(address, keys):
    with pytest.raises(zmqvec.EnvError, match="takes no arguments"):
        zmqvec.connect(address, keys=keys, render_mode="rgb_array")
    with zmqvec.connect(address, num_envs=2, keys=keys) as envs:
        envs.reset()
        with pytest.raises(zmqvec.EnvError, match="no such lever") as caught:
            envs.step(np.array([0, 2]))
        assert list(caught.value.env_ids) == [1]
        envs.reset()
        with pytest.raises(zmqvec.WorkerLostError, match="ended with 7"):
            envs.step(np.array([3, 0]))
        assert envs.reset()[0][:, 0].tolist() == [1, 1]


def test_only_allowed_keys_get_in_and_each_only_to_its_own_batches(address, keys, tmp_path):
    generate(tmp_path)
    shutil.copy(keys / "server.key", tmp_path)
    for stranger in (None, tmp_path):
        with pytest.raises(zmqvec.RefusedError):
            zmqvec.connect(address, keys=stranger)

    def ask(socket, op, number):
        socket.send(minimal.pack({"v": 1, "op": op, "id": number, "batch": bytes(16), "num_envs": 1}))
        return minimal.unpack(socket.recv()).get("error", {}).get("code")

    with zmq.Context() as context, context.socket(zmq.REQ) as owner, context.socket(zmq.REQ) as guest:
        for socket, folder in ((owner, keys), (guest, add_client(keys, "guest"))):
            socket.linger, socket.rcvtimeo = 0, 30_000
            client_keys(folder).apply(socket)
            socket.connect(address)
        assert ask(owner, "open", 0) is None
        assert (ask(guest, "reset", 1), ask(guest, "close", 2)) == ("unknown_batch", None)
        assert ask(owner, "reset", 1) is None
        (keys / "authorized" / "guest.key").unlink()
        wait_until(lambda: ask(guest, "hello", 0) == "unauthorized", "the key to be revoked")


def test_rollout_in_one_process_equals_gymnasium_s():
    local = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    with (
        listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as address,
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


def test_a_container_is_no_flag(monkeypatch):
    ask, _ = opened(minimal.Worker(minimal.Factory(f"{__name__}:Untidy"), share=True), 1)
    ask("reset")
    monkeypatch.setattr(Untidy, "step", lambda env, _: (env.observe(), 0.0, (False, False), False, {}))
    assert "one bool as `terminated`" in ask("step", actions=np.array([0]))["error"]["message"]


def test_batch_gives_up_its_room_only_once_its_lease_has_run_out():
    worker = counter_worker(max_envs=2, lease=60)
    first, _ = opened(worker, 2)
    [batch] = worker.batches.values()
    assert opened(worker, 1)[1]["error"]["code"] == "full"
    batch.last_used -= 61
    assert worker.renew({"batches": list(worker.batches), "key": b""}) == {"unknown": []}
    assert opened(worker, 1)[1]["error"]["code"] == "full"
    batch.last_used -= 61
    assert "error" not in opened(worker, 1)[1]
    assert first("reset")["error"]["code"] == "unknown_batch"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("NoSuchEnv-v0 --insecure", "no callable and no registered id"),
        ("tests.support.protocol_envs:every_space --insecure", "this worker has no OneOf space"),
        ("CartPole-v1 --insecure --bind 127.0.0.1", "--bind takes tcp://HOST:PORT"),
        ("CartPole-v1", "pass --keys DIR, a folder from `zmqvec keygen DIR`; or --insecure"),
        ("CartPole-v1 --keys docs", "cannot read the keys in docs"),
    ],
)
def test_mistakes_in_the_command_are_explained(arguments, message):
    command = [sys.executable, MINIMAL_WORKER, "--bind", "localhost:*", *arguments.split()]
    result = subprocess.run(
        command, cwd=MINIMAL_WORKER.parents[1], capture_output=True, text=True, timeout=60
    )
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
