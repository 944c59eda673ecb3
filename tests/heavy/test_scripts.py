"""The scripts in client/, run as a user runs them, against two TCP workers."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support.proxy import Proxy
from tests.support.tools import need_module
from tests.support.worker_programs import ROOT, ZMQVEC, listening
from tests.support.workers import SNAPSHOT_KEY, Worker, wait_until

SCRIPTS = {"ppo.py": "torch", "sb3_ppo.py": "stable_baselines3", "evaluate.py": "zmqvec", "plan.py": "zmqvec"}
ALLOWED = ["--allow-policies", "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY]
QUEUES = pytest.mark.parametrize("queue", [[], ["--no-queue"]], ids=["queued", "not queued"])

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def workers():
    serve = [*ZMQVEC, "serve", "CartPole-v1", *ALLOWED]
    with listening(*serve) as first, listening(*serve) as second:
        yield f"{first},{second}"


def launch(script, *args):
    """Return the arguments for `subprocess`."""
    need_module(SCRIPTS[script])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ZMQVEC_")}
    return {"args": [sys.executable, ROOT / "client" / script, *args], "text": True, "env": environment}


def run(script, *args):
    return subprocess.run(**launch(script, *args), capture_output=True, timeout=500)


def lines_of(script, *args):
    done = run(script, *args)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def return_far_away(workers, *args):
    """Run ppo.py with two workers behind a round trip of 20 ms."""
    with Proxy(workers[0], 0.02) as first, Proxy(workers[1], 0.02) as second:
        done = run("ppo.py", "--workers", f"{first.address},{second.address}", "--no-direct", *args)
    assert done.returncode == 0 and "the policy runs in this process" not in done.stderr, done.stderr
    assert min(first.replies.carried, second.replies.carried) > 500_000, "the steps went another way"
    return json.loads(done.stdout.splitlines()[-1])["mean_return"]


@QUEUES
def test_ppo_solves_cartpole_on_two_distant_workers(workers, queue):
    assert return_far_away(workers.split(","), *queue) > 475


def test_sb3s_ppo_learns_cartpole_on_two_workers(workers):
    result = json.loads(lines_of("sb3_ppo.py", "--workers", workers)[-1])
    assert result["workers"] == 2
    assert result["mean_return"] > 400


@QUEUES
def test_ppo_learns_halfcheetah_on_two_distant_workers(queue):
    """An untrained policy stands still, for a return of about 0."""
    need_module("mujoco")
    serve = ["HalfCheetah-v5", "--cores", 1, *ALLOWED]
    with Worker(*serve) as first, Worker(*serve) as second:
        assert return_far_away([first.address, second.address], "--steps", "64000", *queue) > 300


def test_ppo_bootstraps_a_time_limit_and_a_lost_step_and_leaves_out_what_is_not_valid():
    need_module("torch")
    import torch

    ppo = runpy.run_path(str(ROOT / "client" / "ppo.py"))
    agent = ppo["Agent"](gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2))
    normaliser, agent.critic = agent.normaliser, torch.nn.Identity()
    normaliser.forward = lambda inputs: inputs  # So an observation is its own value.
    settings = ppo["Settings"](3, 1, 1, 0.0, gamma=0.5, gae_lambda=0.5, reward_scale=1.0)
    # The columns: an env that terminates in step 1, one that is truncated in it, and one that is lost in it.
    obs = torch.tensor([4.0, 8, 16, 32]).repeat(3, 1).T[..., None]
    valid = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 0, 0]]).bool()
    terminations, truncations = torch.zeros(2, 3, 3).bool()
    terminations[1, 0] = truncations[1, 1] = truncations[1, 2] = True
    outputs = {"logprob": -torch.arange(9.0).view(3, 3)}
    rollout = zmqvec.Rollout(
        obs, torch.zeros(3, 3), valid.float(), terminations, truncations, outputs, valid, [], None, {}, {}, 0
    )
    _, _, logprobs, advantages, targets = ppo["samples_of"](rollout, agent, settings)
    assert logprobs.tolist() == [0, -1, -2, -3, -4]
    assert advantages.tolist() == [1 - 7 / 4, 1 + 1 / 4, 1, 1 - 8, 1]
    assert (targets - advantages).tolist() == [4, 4, 4, 8, 8]
    normaliser.update(torch.tensor([[0.0], [50.0]]))
    seen = [4, 4, 4, 8, 8, 0, 50]
    assert (normaliser.mean.item(), normaliser.variance.item()) == pytest.approx(
        (np.mean(seen), np.var(seen))
    )


@pytest.mark.parametrize("script", ["ppo.py", "sb3_ppo.py"])
def test_ppo_runs_without_workers_and_scores_low_untrained(script):
    result = json.loads(lines_of(script, "--steps", "64", "--num-envs", "2")[-1])
    assert (result["steps"], result["workers"]) == (64, 1)
    assert 0 < result["mean_return"] < 400


def test_ppo_falls_back_on_restart_where_workers_cannot_replay():
    with Worker("CartPole-v1", module="tests.support.altered_worker", env={"WORKER_LACKS": "run"}) as worker:
        done = run("ppo.py", "--steps", "64", "--num-envs", "2", "--workers", worker.address)
    assert done.returncode == 0 and "Using --on-failure restart" in done.stderr, done.stderr


@QUEUES
def test_ppo_killed_with_its_workers_resumes_on_another_layout_to_the_same_weights(tmp_path, queue):
    env, folder = f"{ROOT}/tests/support/trainer_envs.py:normalised_cartpole", tmp_path / "run"
    flags = ["--num-envs", "7", "--steps", "6720", "--checkpoint-every", "3", *queue]
    undisturbed = json.loads(lines_of("ppo.py", *flags, "--env", env)[-1])
    flags += ["--checkpoint", folder, "--resume"]
    serve = [env, *ALLOWED]

    def updates_saved():
        return min((int(each.stem) for each in folder.glob("*.snapshot")), default=0)

    with Worker(*serve, "--cores", 1) as first, Worker(*serve, "--cores", 1) as second:
        workers = f"{first.address},{second.address}"
        with subprocess.Popen(
            **launch("ppo.py", *flags, "--workers", workers), stderr=subprocess.PIPE
        ) as ppo:
            try:
                wait_until(lambda: updates_saved() >= 3 or ppo.poll() is not None, "a checkpoint", 300)
            finally:
                ppo.kill()
            first.kill(), second.kill()
            assert ppo.wait() == -signal.SIGKILL, ppo.stderr.read()
    assert 3 <= updates_saved() < 30
    shutil.copytree(folder, tmp_path / "copy")
    with Worker(*serve, "--cores", 3) as worker:
        resumed = run("ppo.py", *flags, "--workers", worker.address)
    here = run("ppo.py", *flags, "--checkpoint", tmp_path / "copy", "--env", env, "--trust")
    for done in (resumed, here):
        assert done.returncode == 0 and "resuming after update" in done.stderr, done.stderr
        result = json.loads(done.stdout.splitlines()[-1])
        assert (result["weights"], result["mean_return"]) == (
            undisturbed["weights"],
            undisturbed["mean_return"],
        )
    assert sorted(each.name for each in folder.glob("[!.]*")) == ["30.snapshot", "trainer.pt"]


def test_ppo_refuses_a_checkpoint_that_it_would_overwrite_or_cannot_go_on_from(tmp_path, monkeypatch):
    need_module("torch")
    monkeypatch.delenv("ZMQVEC_WORKERS", raising=False)
    script = runpy.run_path(str(ROOT / "client" / "ppo.py"))

    def ppo(*args):
        flags = ["--steps", "64", "--num-envs", "2", "--checkpoint", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", ["ppo.py", *flags, *args])
        script["main"]()

    ppo()
    with pytest.raises(SystemExit, match="Pass --resume"):
        ppo()
    with pytest.raises(SystemExit, match="--seed 0"):
        ppo("--resume", "--seed", "1")
    for flag in ("--no-queue", "--checkpoint-every=3"):
        with pytest.raises(SystemExit, match="--checkpoint-every 10"):
            ppo("--resume", flag)
    for name in ("1.snapshot", "trainer.pt"):
        for size in (200, 0):
            os.truncate(tmp_path / name, size)
            with pytest.raises(SystemExit, match="cannot resume"):
                ppo("--resume")


def test_planning_with_clones_balances_the_pole(workers):
    lines = lines_of("plan.py", "--steps", "80", "--num-envs", "12", "--horizon", "40", "--workers", workers)
    assert json.loads(lines[-1]) == {"mean_return": 80, "steps": 80}  # Random moves last about 22 steps.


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
