"""The C++ worker as a Python user meets it."""

import contextlib
import json
import re
import runpy
import select
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zmqvec
from tests.heavy import cpp
from tests.support.tools import need_module

pytestmark = pytest.mark.timeout(600)  # The first test to need a program builds it.

ZMQVEC = [sys.executable, "-c", "from zmqvec.cli.app import main; main()"]
make_twin = runpy.run_path(str(cpp.TWIN))["make_env"]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def twins(num_envs, mode=AutoresetMode.NEXT_STEP, **kwargs):
    return contextlib.closing(SyncVectorEnv([lambda: make_twin(**kwargs)] * num_envs, autoreset_mode=mode))


def assert_same(remote, local):
    assert data_equivalence(remote, local, exact=True), f"{remote}\ndiffers from\n{local}"


@pytest.fixture(scope="module")
def cpp_worker():
    with cpp.worker() as running:
        yield running.address


@pytest.fixture(scope="module")
def python_worker():
    command = [*ZMQVEC, "serve", f"cartpole={cpp.TWIN}:make_env", "--bind", "tcp://127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0) as process:
        try:
            output = b""
            while not (found := re.search(rb"(tcp://127\.0\.0\.1:\d+)\D", output)):
                assert select.select([process.stdout], [], [], 60)[0], output
                output += (more := process.stdout.read(4096))
                assert more, output
            yield found[1].decode()
        finally:
            process.terminate()
            try:
                process.communicate(timeout=30)
            finally:
                process.kill()


@pytest.mark.parametrize("program", ["cartpole_worker", "probe_worker"])
def test_passes_the_conformance_checks(program):
    # With little room, so that the checks can fill the worker.
    with cpp.worker("--max-envs", 64, "--max-batches", 8, program=program, sanitize=True) as running:
        run(*ZMQVEC, "check", running.address)


def test_passes_the_conformance_checks_with_keys(tmp_path):
    run(*ZMQVEC, "keygen", tmp_path / "keys")
    with cpp.worker("--keys", tmp_path / "keys") as running:
        run(*ZMQVEC, "check", running.address, "--keys", tmp_path / "keys")
        with pytest.raises(zmqvec.RefusedError):
            zmqvec.connect(running.address)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_one_vector_env_spans_cpp_and_python(cpp_worker, python_worker, mode):
    workers = [zmqvec.Remote(cpp_worker, num_envs=5), zmqvec.Remote(python_worker, num_envs=3)]
    kwargs = {"max_episode_steps": 25}
    rng = np.random.default_rng(0)
    ends = np.zeros((2, 8), int)
    with (
        zmqvec.connect(workers, autoreset_mode=mode, env_kwargs=kwargs) as remote,
        twins(8, mode, **kwargs) as local,
    ):
        assert remote.single_observation_space == local.single_observation_space
        assert remote.single_action_space == local.single_action_space
        assert_same(remote.reset(seed=7), local.reset(seed=7))
        for _ in range(400):
            actions = rng.integers(2, size=8)
            result = local.step(actions)
            assert_same(remote.step(actions), result)
            ends += result[2:4]
            if mode is AutoresetMode.DISABLED and (done := result[2] | result[3]).any():
                assert_same(*(envs.reset(options={"reset_mask": done}) for envs in (remote, local)))
    assert ends.all(), "each env should have both terminated and been truncated"


def test_kwargs_options_and_frames_match_the_twin(cpp_worker):
    with (
        zmqvec.connect(cpp_worker, num_envs=2, render_mode="rgb_array", env_kwargs={"gravity": 3}) as remote,
        twins(2, render_mode="rgb_array", gravity=3) as local,
    ):
        options = {"angle": np.float32(-0.125)}
        assert_same(*(envs.reset(seed=2**64 - 2, options=options) for envs in (remote, local)))
        for _ in range(5):
            assert_same(*(envs.step(np.array([0, 1])) for envs in (remote, local)))
        frames = remote.render()
        assert_same(frames, local.render())
        assert not np.array_equal(*frames)
        with pytest.raises(zmqvec.EnvError, match="the action must be 0 or 1, got 5") as caught:
            remote.step(np.array([0, 5]))
        assert list(caught.value.env_ids) == [1]


def test_nested_spaces_reach_the_env_and_come_back():
    with (
        cpp.worker(program="probe_worker", sanitize=True) as running,
        zmqvec.connect(
            running.address, env="echo", num_envs=3, autoreset_mode=AutoresetMode.SAME_STEP
        ) as envs,
    ):
        envs.action_space.seed(0)
        assert envs.reset(options={"level": 4})[1]["level"].tolist() == [4, 4, 4]
        for step in (1, 2):
            actions = envs.action_space.sample()
            obs, *_, infos = envs.step(actions)
            assert obs in envs.observation_space
            assert_same(obs["action"], actions)
            assert (obs["camera"] == step).all() and (infos["steps"] == step).all()
        obs, *_, infos = envs.step(actions)
        assert not obs["camera"].any()
        final = infos["final_obs"][2]
        assert final in envs.single_observation_space
        assert final["steps"] == 3
        assert_same(final["action"][1]["move"], actions[1]["move"][2])


def test_restart_truncates_the_episodes_of_a_killed_worker_alone(python_worker):
    actions = np.array([0, 1, 0, 1])
    with cpp.worker() as first, twins(4) as local:
        workers = [zmqvec.Remote(first.address, num_envs=2), zmqvec.Remote(python_worker, num_envs=2)]
        with zmqvec.connect(workers, on_failure="restart") as remote:
            remote.reset(seed=3)
            local.reset(seed=3)
            before = remote.step(actions)[0]
            local.step(actions)
            first.process.kill()
            first.process.wait(30)

            with cpp.worker(bind=first.address):
                obs, rewards, terminations, truncations, infos = remote.step(actions)
                assert truncations.tolist() == infos["worker_failure"].tolist() == [True, True, False, False]
                assert rewards.tolist() == [0, 0, 1, 1] and not terminations.any()
                assert_same(obs, np.concatenate([before[:2], local.step(actions)[0][2:]]))
                assert remote.step(actions)[1].tolist() == [0, 0, 1, 1]  # The autoreset.
                assert remote.step(actions)[1].tolist() == [1, 1, 1, 1]
                remote.close()


def test_ppo_learns_on_the_cpp_worker(cpp_worker):
    need_module("torch")
    output = run(sys.executable, cpp.ROOT / "client" / "ppo.py", "--workers", cpp_worker)
    assert json.loads(output.splitlines()[-1])["mean_return"] > 150  # A random policy gets about 22.
