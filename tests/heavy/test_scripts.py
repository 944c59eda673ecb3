"""The scripts in client/, run as a user runs them, against two TCP workers."""

import json
import os
import subprocess
import sys

import gymnasium as gym
import pytest

from tests.support.tools import need_module
from tests.support.worker_programs import ROOT, ZMQVEC, listening

SCRIPTS = {"ppo.py": "torch", "sb3_ppo.py": "stable_baselines3", "evaluate.py": "zmqvec"}

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def workers():
    serve = [*ZMQVEC, "serve", "CartPole-v1"]
    with listening(*serve) as first, listening(*serve) as second:
        yield f"{first},{second}"


def run(script, *args):
    need_module(SCRIPTS[script])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ZMQVEC_")}
    command = [sys.executable, ROOT / "client" / script, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=500, env=environment)


def lines_of(script, *args):
    done = run(script, *args)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("script", ["ppo.py", "sb3_ppo.py"])
def test_ppo_learns_cartpole_on_two_workers(script, workers):
    result = json.loads(lines_of(script, "--workers", workers)[-1])
    assert result["workers"] == 2
    assert result["mean_return"] > 400


@pytest.mark.parametrize("script", ["ppo.py", "sb3_ppo.py"])
def test_ppo_runs_without_workers_and_scores_low_untrained(script):
    result = json.loads(lines_of(script, "--steps", "64", "--num-envs", "2")[-1])
    assert (result["steps"], result["workers"]) == (64, 1)
    assert 0 < result["mean_return"] < 400


def play_alone(task):
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(**task)
    total, done = 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(int(obs[2] + obs[3] > 0))
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("count", [2, 17], ids=["fewer tasks than envs", "more"])
def test_evaluate_gives_each_task_the_return_of_a_single_env(workers, tmp_path, count):
    tasks = [{"seed": seed, "options": {"low": -0.02 * seed, "high": 0.02 * seed}} for seed in range(count)]
    path = tmp_path / "tasks.json"
    path.write_text(json.dumps(tasks))
    lines = lines_of("evaluate.py", "--workers", workers, "--num-envs", "7", "--tasks", path)
    *results, summary = map(json.loads, lines)
    returns = list(map(play_alone, tasks))
    expected = [{"task": task, "return": total, "length": total} for task, total in enumerate(returns)]
    assert sorted(results, key=lambda result: result["task"]) == expected
    assert summary == {"mean_return": pytest.approx(sum(returns) / count), "tasks": count}


def test_evaluate_runs_with_no_arguments():
    assert json.loads(lines_of("evaluate.py")[-1])["tasks"] == 32


@pytest.mark.parametrize("text", ["{", "[]", '[{"sed": 1}]'])
def test_evaluate_names_a_bad_task_file(tmp_path, text):
    (tmp_path / "tasks.json").write_text(text)
    done = run("evaluate.py", "--tasks", tmp_path / "tasks.json")
    assert done.returncode == 1
    assert "tasks.json" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_workers_refusal_is_shown_without_a_traceback(script, workers):
    done = run(script, "--workers", workers, "--env", "Pendulum-v1")
    assert done.returncode == 1
    assert "Pendulum-v1" in done.stderr and "Traceback" not in done.stderr
