"""`zmqvec run`, and how the commands fail."""

import importlib.metadata
import json
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from tests.support.operating import command, quick_command, report
from tests.support.tool_env import TOOL
from tests.support.tools import need_module
from tests.support.worker_programs import QUICK_MINIMAL_WORKER, listening
from tests.support.workers import Worker, wait_until


@pytest.fixture(scope="module")
def worker():
    with Worker("CartPole-v1", "--num-envs", 3) as worker:
        yield worker


def test_version():
    assert command("--version").stdout == f"zmqvec {importlib.metadata.version('zmqvec')}\n"


def test_help_gives_each_command_a_whole_sentence():
    lines = quick_command("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert len(lines) >= 7
    assert [line for line in lines if line.endswith("...") or not line.endswith(".")] == []


def test_run_reports_the_episodes_that_gymnasium_sees(worker):
    envs = gym.make_vec("CartPole-v1", 3, "sync", wrappers=[gym.wrappers.RecordEpisodeStatistics])
    envs.action_space.seed(5)
    envs.reset(seed=5)
    for _ in range(100):
        envs.step(envs.action_space.sample())
    returns = [value for env in envs.envs for value in env.return_queue]
    lengths = [value for env in envs.envs for value in env.length_queue]
    expected = {"env_steps": 300, "episodes": len(returns), "mean_length": np.mean(lengths)}
    expected |= {"mean_return": np.mean(returns), "min_return": min(returns), "max_return": max(returns)}

    flags = ("run", "--steps", 100, "--seed", 5, "--json")
    for result in (command(*flags, "--num-envs", 3), command(*flags, env={"ZMQVEC_WORKERS": worker.address})):
        summary = json.loads(result.stdout)
        assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert summary["workers"] == worker.address and report(worker)["envs"][0]["steps"] >= 300


def test_run_prints_a_summary():
    result = command("run", "--steps", 50, "--native", "--on-failure", "restart")
    assert (result.returncode, result.stderr) == (0, "")
    assert all(text in result.stdout for text in ("16 x CartPole-v1", "800 in all", "steps/s", "mean"))
    assert all(text in result.stdout for text in ("\na step ", " the private worker ", "\nlimit ", "\ntry "))


def test_run_names_the_env_that_the_workers_serve(worker):
    assert "3 x CartPole-v1 in " in command("run", "--steps", 2, "--workers", worker.address).stdout
    with listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as without_status:
        result = command("run", "--steps", 2, "--json", "--workers", without_status)
    assert json.loads(result.stdout)["env"] == "CartPole-v1"


def test_run_and_status_say_which_loop_is_in_use():
    need_module("zmqvec.envs._compiled_loop")
    python = {"ZMQVEC_LOOP": "python"}

    def loop_of_run(*workers):
        result = command("run", "--steps", 2, "--json", env={"ZMQVEC_WORKERS": ",".join(workers)})
        return json.loads(result.stdout).get("loop", "left out")

    assert loop_of_run() == "compiled"
    assert "loop      python" in command("run", "--steps", 2, env=python).stdout
    with (
        Worker("CartPole-v1", env={"ZMQVEC_LOOP": ""}) as compiled,
        Worker("CartPole-v1", env=python) as twin,
        listening(*QUICK_MINIMAL_WORKER, "CartPole-v1") as silent,
    ):
        assert (report(compiled)["loop"], report(twin)["loop"]) == ("compiled", "python")
        assert "python loop" in quick_command("status", twin.address).stdout
        assert loop_of_run(twin.address) == "python"
        assert loop_of_run(twin.address, compiled.address) == "mixed"
        assert loop_of_run(silent) == "left out"


def test_json_stays_clean_when_the_env_prints():
    result = command("run", "tests.support.tool_env:noisy", "--steps", 2, "--num-envs", 2, "--json")
    assert json.loads(result.stdout)["mean_return"] is None and "a banner" in result.stderr


def test_ctrl_c_reports_the_steps_so_far(worker):
    line = [sys.executable, "-m", "zmqvec", "run", "--workers", worker.address, "--steps", "100000000"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: any(batch["steps"] > 100 for batch in report(worker)["batches"]))
        finally:
            process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, err) == (130, "") and "steps/s" in out
    wait_until(lambda: not report(worker)["batches"])


def test_video_has_a_frame_for_each_step(tmp_path):
    need_module("imageio_ffmpeg")
    import imageio.v2

    result = command("run", TOOL, "--steps", 6, "--num-envs", 4, "--video", tmp_path / "a film.mp4")
    assert (result.returncode, result.stderr) == (0, "")
    with imageio.v2.get_reader(tmp_path / "a film.mp4") as reader:
        frames, fps = np.array(list(reader.iter_data()), int), reader.get_meta_data()["fps"]
    assert fps == 10 and frames.shape[1] >= 62 and frames.shape[2] >= 90
    expected = [[200, 0, 20 * step] for step in range(1, 7)]
    assert np.allclose(frames[:, 15, 20], expected, atol=9) and np.allclose(
        frames[:, -15, -20], expected, atol=9
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run CartPol-v1", "Did you mean CartPole-v1"),
        ("run --on-failure retry", "restart"),
        ("run --keys keys", "--workers"),
        ("run --video no/such/folder.mp4", "folder"),
        ("run --policy no/such/model.onnx", "cannot read no/such/model.onnx"),
        ("run --policy Makefile", "not an ONNX model"),
        ("serve", "name an env"),
        ("serve CartPole-v1 --lease soon", "--lease must be a finite number"),
        ("serve --config tests", "cannot read the config file"),
        ("status", "ZMQVEC_WORKERS"),
        ("watch", "ZMQVEC_WORKERS"),
        ("status localhost:99999", "the port must be"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = quick_command(*arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert message in result.stderr


def test_serve_checks_a_name_without_running_its_code(tmp_path):
    (tmp_path / "broken_sim.py").write_text("raise RuntimeError('no licence')")
    with Worker("broken_sim:make", "b=broken_sim.py:make", cwd=tmp_path) as worker:
        result = command("run", "b", "--workers", worker.address)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "no licence" in result.stderr and "broken_sim.py:1" in result.stderr
