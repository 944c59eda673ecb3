"""`zmqvec run --policy`."""

import json
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import zmqvec
from tests.support import games
from tests.support.operating import command, report
from tests.support.policies import model_for
from tests.support.tool_env import TOOL, Tool
from tests.support.tools import need_module
from tests.support.workers import Worker, wait_until
from zmqvec.adapters.pettingzoo import AgentRows


@pytest.fixture
def saved(tmp_path):
    def save(envs, **options):
        (path := tmp_path / "model.onnx").write_bytes(model_for(envs, **options))
        return path

    return save


def evaluate(*arguments):
    result = command("run", "--json", "--seed", 5, *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_each_envs_first_episodes_count_wherever_the_model_runs(saved):
    path = saved(gym.make("CartPole-v1"), recurrent=True)
    with zmqvec.make_vec("CartPole-v1", 3, processes=0) as envs:
        envs.reset(seed=5)
        found = envs.rollout(zmqvec.Policy(path), 1000).episodes
    first = np.concatenate([found[found["env"] == env][:count] for env, count in enumerate((4, 3, 3))])
    expected = {"episodes": 10, "episodes_wanted": 10, "policy": str(path), "bottleneck": None}
    expected |= {"mean_return": first["return"].mean(), "mean_length": first["length"].mean()}
    expected |= {"min_return": first["return"].min(), "max_return": first["return"].max()}

    with Worker("CartPole-v1", "--allow-policies") as allowing, Worker("CartPole-v1") as refusing:
        for workers in ("", allowing.address, refusing.address):
            summary, errors = evaluate(
                "--policy", path, "--episodes", 10, "--num-envs", 3, "--workers", workers
            )
            assert {key: summary[key] for key in expected} == pytest.approx(expected)
            assert sum(each["num_envs"] for each in summary["by_worker"]) == 3
            assert "--allow-policies" in errors if workers == refusing.address else not errors


def test_a_games_agents_share_a_model_or_one_plays_them_all(saved):
    flags = ("tests.support.games:alike", "--num-envs", 2, "--episodes", 2, "--policy")
    with zmqvec.make_vec(games.alike, 2, processes=0) as envs:
        for players in (AgentRows(envs), envs):
            path = saved(players)
            players.reset(seed=5)
            rollout = players.rollout(zmqvec.Policy(path), 8)
            rewards = rollout.rewards.reshape(8, 2, 4)
            ends = (rewards == 0).all(2).argmax(0)  # Only the step that resets a game pays nobody.
            expected = np.mean([rewards[:end, game].sum(0) for game, end in enumerate(ends)], 0)
            summary, _ = evaluate(*flags, path)
            assert summary["mean_return"] == pytest.approx(expected) and summary["mean_length"] == ends.mean()


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("Acrobot-v1", "does not fit the env: the model's `obs` is float32 [envs, 4]"),
        ("tests.support.games:alike", "does not fit each agent"),
        ("tests.support.games:poker", "turn-based"),
    ],
)
def test_a_model_that_does_not_fit_gets_one_line(saved, env, words):
    result = command("run", env, "--num-envs", 1, "--policy", saved(gym.make("CartPole-v1")))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert words in result.stderr


def test_a_missing_extra_is_named(saved):
    code = "import sys; sys.modules['onnxruntime'] = None; from zmqvec.cli.app import main; main()"
    line = [sys.executable, "-c", code, "run", "--policy", saved(Tool())]
    result = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert "--policy needs" in result.stderr and "zmqvec[policy]" in result.stderr


def test_a_video_has_a_frame_for_each_step_up_to_the_limit(saved, tmp_path):
    need_module("imageio_ffmpeg")
    import imageio.v2

    flags = ("--steps", 6, "--episodes", 4, "--num-envs", 4, "--video", tmp_path / "film.mp4")
    result = command("run", TOOL, "--policy", saved(Tool()), *flags)
    assert (result.returncode, result.stderr) == (0, "") and "none finished" in result.stdout
    with imageio.v2.get_reader(tmp_path / "film.mp4") as reader:
        blues = [frame[15, 20, 2] for frame in reader.iter_data()]
    assert np.allclose(blues, range(20, 140, 20), atol=9)


def test_ctrl_c_reports_the_rounds_so_far(saved):
    with Worker("CartPole-v1", "--num-envs", 3, "--allow-policies") as worker:
        line = [sys.executable, "-m", "zmqvec", "run", "--workers", worker.address, "--json", "--seed", "0"]
        line += ["--episodes", "100000000", "--policy", saved(gym.make("CartPole-v1"))]
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_until(lambda: any(batch["steps"] > 20_000 for batch in report(worker)["batches"]))
            finally:
                process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=30)
    assert (process.returncode, err) == (130, "")
    assert (count := json.loads(out)["episodes"]) and count % 3 == 0
