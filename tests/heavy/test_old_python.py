"""server/minimal_worker.py on a real Python 3.8, with Gymnasium and with old Gym."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.tools import missing
from tests.support.worker_programs import MINIMAL_WORKER, ROOT, ZMQVEC, listening
from zmqvec.transport.keys import generate

pytestmark = pytest.mark.timeout(900)

LIBRARIES = {"gymnasium": "gymnasium==1.1.1", "gym": "gym==0.17.3"}
OLD_GYM_ROLLOUT = """
import gym, json
env = gym.make("CartPole-v1")
env.seed(5)
rows, done = [[env.reset().tolist(), False]], False
for t in range(100):
    obs, _, done, _ = (env.reset(), 0, False, {}) if done else env.step(t // 3 % 2)
    rows.append([obs.tolist(), done])
print(json.dumps(rows))
"""


def output(*command, timeout=60):
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def find_python38():
    candidates = [os.environ.get("ZMQVEC_TEST_PYTHON38"), shutil.which("python3.8")]
    if shutil.which("pyenv"):
        candidates += sorted(Path(output("pyenv", "root").strip()).glob("versions/3.8*/bin/python"))
    for python in filter(None, candidates):
        # A pyenv shim is on the PATH even if it cannot run.
        version = subprocess.run([python, "--version"], capture_output=True, text=True, timeout=60).stdout
        if version.startswith("Python 3.8."):
            return python
    return missing("Python 3.8 (set ZMQVEC_TEST_PYTHON38 to its path)")


def python38_with(library):
    """Return the Python of a virtual environment, which later runs reuse."""
    folder, packages = (
        ROOT / "build" / f"python38-{library}",
        ["pyzmq", "numpy", "msgpack", LIBRARIES[library]],
    )
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not (python.exists() and stamp.exists() and stamp.read_text().split() == packages):
        output(find_python38(), "-m", "venv", "--clear", folder, timeout=200)
        output(python, "-m", "pip", "install", "--quiet", *packages, timeout=600)
        stamp.write_text("\n".join(packages))
    return python


@pytest.mark.parametrize(
    ("library", "env"),
    [
        ("gymnasium", "CartPole-v1"),
        ("gymnasium", "tests.support.protocol_envs:nested"),
        ("gym", "CartPole-v1"),
        ("gym", "Blackjack-v0"),
        ("gym", "gym.envs.classic_control:PendulumEnv"),
    ],
)
def test_passes_zmqvec_check(library, env, tmp_path):
    generate(tmp_path)
    # Without --share, the checks would spend half a minute on starting processes.
    with listening(python38_with(library), MINIMAL_WORKER, env, "--share", "--keys", tmp_path) as address:
        report = json.loads(output(*ZMQVEC, "check", address, "--keys", tmp_path, "--json", timeout=300))
    assert report["failed"] == 0
    assert report["passed"] >= 70


def test_gymnasium_rollout_equals_a_local_one():
    local = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    python = python38_with("gymnasium")
    with (
        listening(python, MINIMAL_WORKER, "CartPole-v1", "--insecure") as address,
        zmqvec.connect(address, num_envs=4) as envs,
    ):
        np.testing.assert_array_equal(envs.reset(seed=5)[0], local.reset(seed=5)[0])
        for actions in np.random.default_rng(0).integers(2, size=(200, 4)):
            for remote, expected in zip(envs.step(actions)[:4], local.step(actions)[:4], strict=True):
                np.testing.assert_allclose(remote, expected, atol=1e-6)  # The two NumPys may round sin apart.


def test_old_gym_rollout_equals_that_of_the_env_itself():
    python = python38_with("gym")
    (start, _), *steps = json.loads(output(python, "-c", OLD_GYM_ROLLOUT))
    assert any(done for _, done in steps)
    with (
        listening(python, MINIMAL_WORKER, "CartPole-v1", "--insecure") as address,
        zmqvec.connect(address, num_envs=2) as envs,
    ):
        np.testing.assert_array_equal(envs.reset(seed=5)[0][0], np.float32(start))
        for t, (expected, done) in enumerate(steps):
            obs, _, terminations, _, _ = envs.step(np.full(2, t // 3 % 2))
            np.testing.assert_array_equal(obs[0], np.float32(expected))
            assert terminations[0] == done
